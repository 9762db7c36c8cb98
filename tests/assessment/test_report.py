"""Figures, the report and the model's HTML."""

import base64
import io
from html.parser import HTMLParser

import geopandas as gpd
import matplotlib
import numpy as np
import pytest
import shapely
import xarray as xr
from matplotlib import pyplot
from msgspec.structs import replace

import xchm
from tests.helpers import made_map, raster
from xchm import XchmError
from xchm.assessment import map_figures, validated_map
from xchm.cli import main

matplotlib.use("agg")
NASTY = r'<script>alert("x")</script> $\frac{ & {{7*7}}'


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    pyplot.close("all")


@pytest.fixture(scope="module")
def stands(scene):
    west, south, *_ = scene[1].rio.bounds()
    boxes = [shapely.box(west + x, south, west + x + 100, south + 200) for x in (0, 150, 9000)]
    return gpd.GeoDataFrame({NASTY: [NASTY, None, "far"]}, geometry=boxes, crs=32633)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_a_maps_picture_samples_its_pixels_north_up(monkeypatch):
    monkeypatch.setattr(validated_map, "SIDE", 16)
    monkeypatch.setattr(map_figures, "_MOST_PIXELS", 20)
    out = made_map(np.arange(50.0 * 45).reshape(50, 45) / 100, 4)
    figure = out.sortby("y").chm.plot(out.height + 1)
    shown = [axes.images[0].get_array() for axes in figure.axes if axes.images]
    np.testing.assert_array_equal(shown[0], out.height[::3, ::3])
    np.testing.assert_allclose([shown[1].mean(), shown[3].mean()], [2, 1], 1e-5)


def test_every_table_plots_after_a_trip_through_zarr(scene, expected, stands, tmp_path):
    height, chm = scene[1], expected.chm
    years = xr.concat([expected, expected.where(False)], "year").assign_coords(year=[2022, 2023])
    tables = [
        *(verb(height) for verb in (chm.score, chm.reliability, chm.scatter)),
        chm.score(height, classes=[0, 5, np.inf]),
        chm.error_by(height.chm.aspect(), height),
        chm.error_by("n_obs", height),
        chm.score_objects(stands, height),
        *(verb(m) for verb in (xchm.summary, xchm.epistemic_ratio) for m in (expected, years)),
    ]
    for i, table in enumerate(tables):
        table.attrs["units"] = NASTY
        table.to_zarr(tmp_path / f"{i}.zarr", zarr_format=2)
        xr.testing.assert_identical(stored := xr.open_zarr(tmp_path / f"{i}.zarr"), table)
        figure = stored.chm.plot()
        figure.canvas.draw()
        assert all(axes.has_data() for axes in figure.axes)
    assert sum(len(axes.images) for axes in years.chm.plot().axes) == 6
    assert height.chm.slope().chm.plot().axes[0].get_title() == "Slope, degree"


def test_a_report_is_whole_in_itself_and_keeps_text_as_text(
    scene, model, stands, monkeypatch, tmp_path
):
    from xchm.mapping import graph

    (cube, height), tiles, real = scene, [], graph.map_tile
    monkeypatch.setattr(graph, "map_tile", lambda *a: tiles.append(a) or real(*a))
    out, flat = cube.chm.predict(model, chunks=24), 0 * height
    path = out.chm.report(
        tmp_path / "r.html", height, dem=flat, clouds=cube, stands=stands, title=NASTY
    )
    assert 0 < len(tiles) <= 4  # No tile is computed twice.
    page = Page(path.read_text("utf-8"))
    assert "script" not in page.tags
    assert page.text.count(NASTY) == 4
    assert len(page.links) == 8
    for link in page.links:
        picture = base64.b64decode(link.removeprefix("data:image/png;base64,"))
        assert pyplot.imread(io.BytesIO(picture)).std() > 0.05
    mean = out.chm.zonal(stands)["mean"][0]
    for fact in f"{out.chm.score(height).mae:.3g}", f"{mean:.3g}", "simulated", "value of aspect":
        assert fact in page.text
    with pytest.raises(FileExistsError, match="overwrite"):
        out.chm.report(path)
    with pytest.raises(XchmError, match="none of the map's dates"):
        out.chm.report(path, height, clouds=xchm.sample.forest(8, 2, year=2020)[0], overwrite=True)
    with pytest.raises(XchmError, match="need a reference"):
        out.chm.report(tmp_path / "other.html", dem=flat)
    with pytest.raises(XchmError, match="need a reference"):
        out.chm.report(tmp_path / "other.html", night=True)


def test_the_report_command(scene, expected, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    years = xr.concat([expected, expected], "year").assign_coords(year=[2022, 2023])
    years.assign(unfamiliar=0 * years.unfamiliar + 1).chm.to_zarr("map.zarr")
    raster(100 * scene[1].values, scene[1].rio.transform()).rio.to_raster("cm.tif")
    assert main(["report", "map.zarr"]) == 0
    assert "In 2023, the imagery of 100%" in Page((tmp_path / "report.html").read_text()).text
    arguments = ["report", "map.zarr", "cm.tif", "--units", "cm", "--overwrite"]
    assert main(arguments) == 1
    assert "--year" in capsys.readouterr().err
    assert main([*arguments, "--year", "2023"]) == 0
    assert f"{expected.chm.score(scene[1]).rmse:.3g}" in (tmp_path / "report.html").read_text()


def test_a_models_html(trained):
    model = trained[0]
    spec = replace(model.spec, targets=(replace(model.spec.target, units=NASTY),))
    page = Page(xchm.Model(spec, model.weights)._repr_html_())
    assert "script" not in page.tags
    assert NASTY in page.text
    assert f"{model.scores['held-out blocks']['mae']:.2f}" in page.text


def test_the_predict_command_says_when_the_imagery_is_foreign(trained, tmp_path, capsys):
    model, cube, _ = trained
    model.save(tmp_path / "model")
    for name, imagery in {"home": cube, "away": cube.assign(B11=3 * cube.B11)}.items():
        imagery.to_netcdf(source := tmp_path / f"{name}.nc")
        paths = "--source", source, "-m", tmp_path / "model", "-o", tmp_path / name
        assert main(["predict", "-q", *map(str, paths)]) == 0
        assert ("unlike the model's" in capsys.readouterr().err) == (name == "away")
