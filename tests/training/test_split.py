import geopandas as gpd
import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy.ndimage import distance_transform_cdt

import xchm
from tests.helpers import QUICK, raster
from xchm import XchmError
from xchm.core.georeference import north_up
from xchm.model.footprint import Region
from xchm.training import dataset


@pytest.fixture(scope="module")
def wide():
    """It spans two tiles of the cache."""
    cube, height = xchm.sample.forest((60, 290), dates=2, seed=1)
    return cube[["B04", "B08"]], height


def parts_of(monkeypatch, like, *arguments, **keywords):
    """The model, and where each part has labels in any site."""
    found = {part: np.zeros(like.shape, bool) for part in ("training", "validation", "test")}
    split_labels = dataset.split_labels

    def watched(cache, sites, patches, *others):
        split = split_labels(cache, sites, patches, *others)
        for patch in patches:
            at = np.ix_(np.isin(like.y, patch.grid.y), np.isin(like.x, patch.grid.x))
            for part, mask in found.items():
                mask[at] |= np.isfinite(patch.load(cache, part))
        return split

    monkeypatch.setattr(dataset, "split_labels", watched)
    return xchm.fit(*arguments, **QUICK | keywords), *found.values()


def distance_to(mask):
    return distance_transform_cdt(~mask)


@pytest.mark.parametrize(("buffer", "pixels"), [(None, 1), (0, 0), (35, 4)])
def test_blocks_are_held_out_of_every_site_with_a_buffer(monkeypatch, wide, buffer, pixels):
    cube, height = wide
    sites = [cube, cube.isel(x=slice(5, None), y=slice(3, None))]
    model, training, validation, test = parts_of(monkeypatch, height, sites, height, buffer=buffer)
    assert not (validation & test).any()
    assert 0.09 < (validation | test).mean() < 0.16
    np.testing.assert_array_equal(training, distance_to(validation | test) > pixels)
    grid = north_up(cube)[1]
    np.testing.assert_array_equal(model.spec.calibrated_on.covers(grid), validation | test)
    np.testing.assert_array_equal(model.spec.trained_on.covers(grid), ~(validation | test))


def test_labels_in_test_polygons_touch_nothing_but_the_score(monkeypatch, wide, tmp_path):
    cube, height = wide
    west, south, _, north = height.rio.bounds()
    box = shapely.box(west + 2000, south, west + 2700, north)
    gpd.GeoSeries([box], crs=height.rio.crs).to_crs(4326).to_file(path := tmp_path / "test.gpkg")
    model, training, _, test = parts_of(monkeypatch, height, cube, height, split=path, buffer=50)
    assert test[:, 200:270].all()
    assert model.scores["test polygons"]["pixels"] == test.sum() == 60 * 70
    assert distance_to(test)[training].min() == 6
    other = cube.chm.fit(height + 20 * test, split={"test": path}, buffer=50, **QUICK)
    assert all(np.array_equal(model.weights[name], other.weights[name]) for name in model.weights)
    assert model.spec.target.calibration == other.spec.target.calibration
    assert other.scores["test polygons"]["bias"] < model.scores["test polygons"]["bias"] - 19
    with pytest.raises(XchmError, match=r"No label is left for test.*polygons"):
        cube.chm.fit(height[:, :100], split=path, **QUICK)


def test_a_label_of_doubtful_position_trains_its_neighbours(monkeypatch, wide):
    cube, height = wide
    shots = height[3::7, 3::7].to_dataframe("rh98").reset_index()[["x", "y", "rh98"]]
    model, training, validation, test = parts_of(monkeypatch, height, cube, shots)
    assert 7 < training.sum() / model.spec.training["labels"] <= 9
    assert validation.sum() + test.sum() + model.spec.training["labels"] <= len(shots)
    assert model.spec.target.rh == 98


def test_fine_tuning_scores_only_where_the_start_was_not_trained(monkeypatch, wide):
    cube, height = wide
    start = cube.chm.fit(height[:, :220], **QUICK)
    model, training, validation, test = parts_of(
        monkeypatch, height, cube, height, init=start, seed=5
    )
    seen = start.spec.trained_on.covers(grid := north_up(cube)[1])
    assert not (seen & (validation | test)).any()
    assert training[:, 220:].mean() > 0.6
    assert model.spec.trained_on.covers(grid)[seen | training].all()


@given(arrays(bool, (2, 6, 9)), st.integers(0, 4), st.integers(0, 9))
def test_a_region_is_the_union_of_its_masks(masks, top, left):
    grid, expected = north_up(raster(np.zeros((10, 18))))[1], np.zeros((10, 18), bool)
    windows = [(slice(0, 6), slice(0, 9)), (slice(top, top + 6), slice(left, left + 9))]
    for window, mask in zip(windows, masks, strict=True):
        expected[window] |= mask
    region = Region.of(grid, "", zip(windows, masks, strict=True))
    np.testing.assert_array_equal(region.covers(grid.padded(2)), np.pad(expected, 2))


def test_a_region_is_found_from_another_crs():
    inside = raster(np.float32(np.arange(40) < 15) * np.ones((40, 1)))
    region = Region.of(north_up(inside)[1], "", [((slice(0, 40),) * 2, inside.values == 1)])
    other = inside.rio.reproject(3035, resolution=7, nodata=0)
    assert (region.covers(north_up(other)[1]) == (other > 0.5)).mean() > 0.99


def test_sites_that_overlap_in_two_crss_hold_out_the_same_ground(wide, monkeypatch):
    cube, height = wide
    turned = cube.rio.reproject(32632, resolution=10)
    trained, split_labels = {}, dataset.split_labels

    def watched(cache, sites, patches, *others):
        split = split_labels(cache, sites, patches, *others)
        for patch in patches:
            for part in "training", "test":
                labels = patch.grid.raster(patch.load(cache, part), {}, part, {})
                mask = labels.rio.write_nodata(np.nan).rio.reproject_match(height).notnull().values
                trained[patch.site, part] = trained.get((patch.site, part), False) | mask
        return split

    monkeypatch.setattr(dataset, "split_labels", watched)
    xchm.fit([cube, turned], height, **QUICK, buffer=20)
    for site in 0, 1:
        assert trained[site, "test"].sum() > 500
        assert not (trained[site, "test"] & trained[1 - site, "training"]).any()
