"""Label sources that are defined outside the package."""

import inspect
from dataclasses import dataclass, fields

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import xchm
from tests.helpers import QUICK, raster
from tests.reference.test_lidar import point_cloud
from xchm import LabelError, XchmError, register_label_source
from xchm.reference import sources
from xchm.reference.labels import LabelOptions

HEIGHTS = np.arange(64.0).reshape(8, 8) / 2
LIKE = raster(HEIGHTS)


@dataclass
class Inventory:
    """A stand-in for a service. ``spacing`` is an option of its own."""

    truth: xr.DataArray
    spacing: int = 1


class InventorySource:
    options = ()

    def accepts(self, part, options):
        return isinstance(part, Inventory)

    def read(self, parts, grid, options):
        west, _, east, _ = grid.bounds
        plots = [part.truth[:: part.spacing].sel(x=slice(west, east)) for part in parts]
        feet = pd.concat([plot.to_series() / 0.3048 for plot in plots])
        return feet.rename("height (ft)").reset_index()


class FileSource:
    """It reads the files with one suffix by a function, and keeps the options that it got."""

    def __init__(self, suffix, load, options=()):
        self.suffix, self.load, self.options = suffix, load, options

    def accepts(self, part, options):
        return isinstance(part, str) and part.endswith(self.suffix)

    def read(self, parts, grid, options):
        self.got = options
        return [self.load(part) for part in parts]


@pytest.fixture(autouse=True)
def _registry():
    before = dict(sources.SOURCES)
    register_label_source("inventories", InventorySource())
    yield
    sources.SOURCES.clear()
    sources.SOURCES.update(before)


def test_an_outside_source_feeds_rasterize_fit_and_score(scene):
    cube, height = scene
    labels = cube.chm.rasterize(Inventory(height, spacing=2))
    np.testing.assert_allclose(labels[::2], height[::2], rtol=1e-5)
    assert labels[1::2].isnull().all()
    model = cube.chm.fit(Inventory(height[:, :30]), **QUICK)
    out = cube.chm.predict(model).compute()
    score = out.chm.score(Inventory(height[:, 36:]))
    assert score["count"] == height[:, 36:].size
    assert score.mae == pytest.approx(float(abs(out.height - height)[:, 36:].mean()), rel=1e-4)


def test_a_source_reads_its_files_in_a_folder_and_returns_rasters(tmp_path):
    register_label_source("arrays", FileSource(".npy", lambda path: raster(np.load(path))))
    np.save(tmp_path / "a.npy", 100 * HEIGHTS)
    (tmp_path / "notes.txt").write_text("Flown in June")
    labels = xchm.rasterize(LIKE, tmp_path, units="cm", ceiling=20.2)
    np.testing.assert_allclose(labels, np.where(HEIGHTS > 20.2, np.nan, HEIGHTS), rtol=1e-6)
    with pytest.raises(LabelError, match="holds arrays and inventories"):
        xchm.rasterize(LIKE, [tmp_path, Inventory(LIKE)])


def test_a_source_is_chosen_by_name_and_gets_only_the_options_that_it_uses():
    register_label_source("services", source := FileSource("service", lambda _: LIKE, ["night"]))
    labels = xchm.rasterize(LIKE, "service", aggregate="max", night=True, crs=4326)
    np.testing.assert_allclose(labels, HEIGHTS)
    assert source.got == LabelOptions(aggregate="max", night=True)
    with pytest.raises(LabelError, match="bbox="):
        sources.lonlat_bounds("service", LabelOptions())


def test_a_source_may_return_a_file_that_it_would_accept(tmp_path):
    LIKE.rio.to_raster(tmp_path / "a.tif")
    register_label_source("mirrors", FileSource(".tif", lambda _: tmp_path / "a.tif"))
    np.testing.assert_allclose(xchm.rasterize(LIKE, "elsewhere.tif"), HEIGHTS)


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("rasters", InventorySource(), "another name"),
        ("ours", InventorySource, "Pass an object"),
        ("ours", len, "options, accepts"),
        ("ours", FileSource(".npy", np.load, ["year"]), "'year'.*reference object"),
    ],
)
def test_a_wrong_source_is_refused_when_it_is_registered(name, source, message):
    with pytest.raises(XchmError, match=message):
        register_label_source(name, source)


def test_rasterize_shows_every_option_with_its_default():
    expected = {field.name: field.default for field in fields(LabelOptions)}
    del expected["as_stated"], expected["called"]
    assert inspect.getfullargspec(xchm.rasterize).kwonlydefaults == expected


def test_rasters_point_clouds_and_tables_tell_their_extent():
    west, south, east, north = LIKE.rio.transform_bounds(4326)
    corners = pd.DataFrame({"lon": [west, east], "lat": [south, north], "height": 9})
    for reference in LIKE, point_cloud(), corners:  # The point cloud stops 20 m short in the south.
        found = sources.lonlat_bounds(reference, LabelOptions())
        np.testing.assert_allclose(found, [west, south, east, north], atol=2e-4, rtol=0)
