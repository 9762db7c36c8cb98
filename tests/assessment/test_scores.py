from functools import partial
from inspect import signature

import dask
import geopandas as gpd
import numpy as np
import pandas as pd
import pytest
import rioxarray
import scoringrules
import shapely
import xarray as xr
from affine import Affine
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

import xchm
from tests.helpers import TRANSFORM, made_map, raster
from xchm import LabelError, XchmError
from xchm.assessment import validated_map
from xchm.core.georeference import north_up
from xchm.uncertainty.binning import Binning, fine_bins, histogram


@pytest.fixture(autouse=True)
def _small_windows(monkeypatch):
    monkeypatch.setattr(validated_map, "SIDE", 32)


@pytest.fixture(scope="module")
def case():
    generator = np.random.default_rng(0)
    truth, sigma = generator.uniform(0, 40, (70, 90)), generator.uniform(1.5, 6, (70, 90))
    estimate = (truth + 0.5 + sigma * generator.normal(size=truth.shape)).clip(0)
    estimate[:9, :40], truth[50:, 60:] = np.nan, np.nan
    out = made_map(estimate, sigma**2, unfamiliar=truth > 30)
    return out, raster(truth.astype(np.float32))


def known(out, truth):
    both = out.height.notnull().values & truth.notnull().values
    return [layer.values[both].astype(float) for layer in (out.height, out.variance**0.5, truth)]


def test_scores_equal_those_of_other_libraries(case):
    out, truth = case
    estimate, sigma, labels = known(*case)
    expected = {
        "count": len(labels),
        "mae": metrics.mean_absolute_error(labels, estimate),
        "rmse": metrics.root_mean_squared_error(labels, estimate),
        "r2": metrics.r2_score(labels, estimate),
        "bias": np.mean(estimate - labels),
        "crps": scoringrules.crps_normal(labels, estimate, sigma).mean(),
        "nll": scoringrules.logs_normal(labels, estimate, sigma).mean(),
        "unfamiliar": np.mean(labels > 30),
    }
    for level in 50, 68, 90, 95:
        bounds = out.chm.interval(level / 100).where(truth.notnull())
        inside = (bounds.lower <= truth) & (truth <= bounds.upper)
        expected[f"coverage_{level}"] = inside.sum().item() / len(labels)
        expected[f"width_{level}"] = (bounds.upper - bounds.lower).mean().item()
    result = out.chm.score(truth)
    assert {name: result[name].item() for name in expected} == pytest.approx(expected, rel=1e-5)


def test_the_calibration_error_is_the_papers_equation_5(case):
    estimate, sigma, labels = known(*case)
    score, table = case[0].chm.score(case[1]), case[0].chm.reliability(case[1])
    for stage, std in ("", sigma), ("_uncalibrated", sigma / 2**0.5):
        frame = pd.DataFrame({"std": std, "err": abs(labels - estimate)})
        bins = frame.groupby(pd.cut(std, 20), observed=True)
        ece = (bins.size() / len(frame) * abs(bins["err"].mean() - bins["std"].mean())).sum()
        assert score[f"ece{stage}"] == table[f"ece{stage}"] == pytest.approx(ece, rel=0.01)
        np.testing.assert_allclose(table[f"sigma{stage}"], bins["std"].mean(), rtol=0.01)
    np.testing.assert_allclose(table.rmse, table.sigma, rtol=0.2)
    assert table.coverage.sel(level=0.9) == score.coverage_90


def test_scores_by_class_and_the_scatter(case):
    estimate, _, labels = known(*case)
    table = case[0].chm.score(case[1], classes=[0, 10, 25, np.inf])
    groups = pd.Series(abs(estimate - labels)).groupby(np.digitize(labels, [10, 25]))
    np.testing.assert_allclose(table.mae, groups.mean())
    assert case[0].chm.score(case[1], classes="auto").lower.values.tolist() == [*range(0, 40, 5)]
    counts = case[0].chm.scatter(case[1])["count"]
    centres = counts.reference.values
    edges = np.append(centres, 2 * centres[-1] - centres[-2]) - (centres[1] - centres[0]) / 2
    np.testing.assert_array_equal(counts, np.histogram2d(labels, estimate, edges)[0])


@pytest.mark.parametrize(
    "edit",
    [
        lambda out: out.chunk(y=13, x=50),
        lambda out: out.sortby("y").transpose("x", "y"),
        lambda out: out.drop_vars("unfamiliar").expand_dims(year=[2023]),
    ],
)
def test_how_a_map_is_held_does_not_show(case, edit):
    out, truth = case
    found, expected = (m.chm.score(truth).drop_vars("unfamiliar") for m in (edit(out), out))
    xr.testing.assert_allclose(found, expected)


def test_a_lazy_map_is_computed_once_and_only_under_the_labels(scene, model, monkeypatch, tmp_path):
    from xchm.mapping import graph

    tiles, real = [], graph.map_tile
    monkeypatch.setattr(graph, "map_tile", lambda *a: tiles.append(a[1].window) or real(*a))
    out, corner = scene[0].chm.predict(model, chunks=12), scene[1][:20, :10]
    lazy = out.chm.error_by(out.variance, corner, bins=3)
    assert 0 < len(tiles) <= 2
    out.chm.to_zarr(tmp_path / "map.zarr")
    out.to_netcdf(tmp_path / "map.nc")
    for stored in xchm.open_map(tmp_path / "map.zarr"), xr.load_dataset(tmp_path / "map.nc"):
        xr.testing.assert_allclose(stored.chm.error_by("variance", corner, bins=3), lazy)


def test_scoring_on_a_cluster(case, client):
    xr.testing.assert_allclose(
        case[0].chunk(40).persist().chm.score(case[1]), case[0].chm.score(case[1])
    )


def test_seen_pixels_are_left_out(trained):
    model = trained[0]
    cube, height = xchm.sample.forest(256, dates=6, seed=2)
    out = cube.isel(x=slice(190, 230), y=slice(40)).chm.predict(model).compute()
    assert out.chm.score(height)["count"] == 40 * 22
    assert "neither" in out.chm.score(height).split
    assert out.chm.score(height, include_seen=True)["count"] == 40 * 40
    turned = out.rio.reproject(3035, resolution=10)
    assert turned.chm.score(height)["count"] == pytest.approx(40 * 22, rel=0.05)
    with pytest.raises(LabelError, match="include_seen=True"):
        out.chm.score(height[:, :208])
    far = north_up(height.assign_coords(x=height.x + 9000))[1]
    assert not model.spec.trained_on.covers(far).any()


def test_a_reference_is_gridded_as_the_target_was(case):
    out = case[0].assign_attrs(target_definition='{"target": "height", "aggregate": "max"}')
    fine = np.kron(out.height.fillna(0), [[1, 0], [0, 0]])
    reference = raster(100 * fine, TRANSFORM @ Affine.scale(0.5), units="cm")
    assert out.chm.score(reference).mae < 1e-5
    assert out.chm.score(reference, aggregate="mean").mae > 10


def test_points_as_a_reference(case):
    out = case[0]
    points = gpd.points_from_xy(out.x[[50, 60]], out.y[[20, 65]], crs=32633)
    table = gpd.GeoDataFrame(
        {"height": out.height.values[[20, 65], [50, 60]] + [1, 3]}, geometry=points
    )
    assert out.chm.score(table.to_crs(4326)).bias == pytest.approx(-2, abs=1e-5)


@pytest.mark.parametrize("bins", [None, 7, [-1, 0.25, 0.7, np.inf]])
def test_error_by_equals_a_plain_grouping_and_survives_zarr(case, bins, tmp_path):
    out, truth = case
    values = np.random.default_rng(1).random(truth.shape, np.float32) ** 2
    values[:32, :32] *= 1e-3  # This window's fine bins are others.
    values[20:25] = np.nan
    table = out.chm.error_by(raster(values, units="%").rename("wet"), truth, bins=bins)
    error = (out.height - truth).values
    for row in table.to_dataframe().itertuples():
        chosen = (values >= row.lower) & (values < row.upper) & np.isfinite(error)
        assert row.count == chosen.sum()
        assert row.mae == pytest.approx(abs(error[chosen]).mean(), rel=1e-5)
        assert row.sigma == pytest.approx((out.variance.values[chosen] ** 0.5).mean(), rel=1e-5)
    assert table["count"].sum() == np.isfinite(error + values).sum()
    assert table.sizes["bin"] == {type(None): 10, int: 7, list: 3}[type(bins)]
    table.to_zarr(tmp_path / "table.zarr", zarr_format=2)
    xr.testing.assert_identical(xr.open_zarr(tmp_path / "table.zarr").load(), table)


def test_untagged_nodata_gets_no_bin_on_dask_either(case):
    out, truth = case
    values = np.random.default_rng(1).random(truth.shape, np.float32)
    values[:9], values[9:20], values[20:25] = -999, -3.4e38, 3.4e38
    table = out.chm.error_by(raster(np.where(abs(values) < 1, values, np.nan)), truth)
    for by in raster(values), raster(values).chunk(40):
        xr.testing.assert_allclose(out.chm.error_by(by, truth), table)


def test_classes_and_directions_are_not_averaged(case, tmp_path):
    out, truth = case
    stripes, fine = np.arange(180 * 140).reshape(140, 180) % 2, TRANSFORM @ Affine.scale(0.5)
    classes = np.where(np.arange(180) < 91, 11100, 31000) + 0 * stripes
    raster(classes.astype(np.int32), fine).rio.to_raster(tmp_path / "cover.tif")
    table = out.chm.error_by(tmp_path / "cover.tif", truth)
    assert table.bin.values.tolist() == [11100, 31000]
    assert table.bin.long_name == "cover"
    masked = rioxarray.open_rasterio(tmp_path / "cover.tif", masked=True)
    for held in masked, masked.compute(), masked.chunk(50):
        xr.testing.assert_equal(out.chm.error_by(held, truth), table)
    shares = out.chm.error_by(masked.copy(data=masked.values / 1e5), truth)
    assert shares.upper[0] == pytest.approx(0.12)
    north = raster(350.0 + 15 * stripes, fine).rename("aspect") % 360
    table = out.chm.error_by(north, truth)
    assert table.bin.values.tolist() == [*range(0, 360, 45)]
    assert table["count"][0] == len(known(*case)[0])


@given(st.lists(st.lists(st.floats(-1e6, 1e6, width=32), max_size=9), min_size=1, max_size=4))
def test_sums_of_tiles_merge_into_bins_that_hold_every_value(tiles):
    tiles = [np.float32([*tile, np.nan]) for tile in [*tiles, [0.5]]]
    merged = histogram(tiles[0], fine_bins(tiles[0]))
    for tile in tiles[1:]:
        merged = merged.merged(histogram(tile, fine_bins(tile)))
    sums, lower, upper = Binning().finish(merged)
    expected = np.histogram(np.concatenate(tiles).astype(float), [*lower, upper[-1]])[0]
    assert sums["count"].tolist() == expected.tolist()
    assert expected.sum() == sum(len(tile) - 1 for tile in tiles)


def test_wrong_calls_name_the_fix(case):
    out, truth = case
    years = out.expand_dims(year=[2022, 2023])
    for message, call in {
        r"\.sel\(year=": lambda: years.chm.score(truth),
        "whole map": lambda: out.height.chm.score(truth),
        "damaged": lambda: out.assign_attrs(correlation_shares=[2]).chm.score(truth),
        "rising edges": lambda: out.chm.error_by(truth, truth, bins=[3, 1]),
        "within the bins": lambda: out.chm.error_by(truth, truth, bins=[100, 200]),
        "raster does not overlap the map": lambda: out.chm.error_by(
            truth.assign_coords(x=truth.x + 1e4), truth
        ),
        "Can't open slope.tif": lambda: out.chm.error_by("slope.tif", truth),
        "map is NaN": lambda: out.chm.score(truth[:5, :5]),
    }.items():
        with dask.config.set(scheduler="synchronous"), pytest.raises(XchmError, match=message):
            call()
    with pytest.raises(TypeError, match="Did you mean 'aggregate'"):
        out.chm.score(truth, agregate="max")


@pytest.mark.parametrize(
    "verb", ["score", "reliability", "error_by", "scatter", "score_objects", "plot", "report"]
)
def test_each_verb_shows_and_uses_the_label_options(case, verb, tmp_path):
    out, truth = case
    first = {
        "error_by": [truth],
        "score_objects": [shapely.box(*out.rio.bounds())],
        "report": [tmp_path / "report.html"],
    }.get(verb, [])
    call = partial(getattr(out.chm, verb), *first, truth)
    shown = signature(getattr(xchm, verb)).parameters
    names = "units aggregate ceiling crs column layer cell rh sensitivity power_beams night slack"
    assert set(names.split()) <= shown.keys()
    assert all(parameter.kind != parameter.VAR_KEYWORD for parameter in shown.values())
    for name in "aggregate", "ceiling", "crs", "cell", "rh", "sensitivity", "slack":
        with pytest.raises(LabelError, match=f"{name}="):
            call(**{name: "wrong"})
