from collections import Counter

import dask
import msgspec
import numpy as np
import pytest
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import xchm
import xchm.mapping.tile
from tests.helpers import (
    HEIGHT,
    assert_same_map,
    deviations,
    no_computing,
    paper_network,
    random_model,
)
from xchm import CubeError, Model, ModelError, XchmError
from xchm.engines import select
from xchm.engines.cpu import recurrence
from xchm.model.spec import LabelCredit


def exact(cube, model, **options):
    return cube.chm.predict(model, precision="exact", **options).compute()


def chunking(size):
    cuts = st.sets(st.integers(1, size - 1), max_size=3) if size > 1 else st.just(set())
    return cuts.map(lambda found: tuple(np.diff([0, *sorted(found), size]).tolist()))


def test_the_map_is_the_papers_ensemble(cube, model):
    small = cube.isel(y=slice(7), x=slice(9))
    bands = small[list(model.spec.bands)].to_dataarray().transpose("time", ...).values
    images = np.log(np.rint(bands * 1e4) + 100) - 7
    outputs = np.array([paper_network(network, images) for network in model.networks()])
    means, variances = 15 + 8 * outputs[:, 0], 64 * np.exp(outputs[:, 1])
    mean = means.mean(0)
    result = exact(small, model)
    np.testing.assert_allclose(result.height, mean.clip(0), atol=1e-3)
    # This model's calibration doubles the variance.
    np.testing.assert_allclose(result.variance / 2, (variances + means**2).mean(0) - mean**2, 1e-3)
    np.testing.assert_allclose(result.aleatoric / 2, variances.mean(0), 1e-3)
    np.testing.assert_allclose(result.aleatoric + result.epistemic, result.variance, 1e-6)


@given(st.integers(1, 36), st.integers(2, 44), st.booleans(), st.data())
def test_chunked_equals_whole(cube, model, height, width, ascending, data):
    area = cube.isel(y=slice(height), x=slice(width))
    area = area.where((area.x > area.x[0] + 75) | (area.time != area.time[2]))
    whole = exact(area, model, chunks=999)
    if ascending:
        area, whole = area.sortby("y"), whole.sortby("y")
    chunks = {dim: data.draw(chunking(size), label=dim) for dim, size in area.sizes.items()}
    tile = tuple(data.draw(st.integers(max(size // 3, 1), size)) for size in (height, width))
    assert_same_map(exact(area.chunk(chunks), model, chunks=tile), whole)


def test_tiles_and_areas_smaller_than_the_halo(cube, model):
    area = cube.isel(y=slice(5), x=slice(12))
    assert_same_map(exact(area.chunk(1), model, chunks=2), exact(area, model, chunks=99))
    assert exact(cube.isel(y=[3], x=[4]), model).height.notnull().all()


def test_too_short_a_halo_would_show(cube, model, expected):
    assert deviations(cube.chm.predict(model, chunks=12).compute(), expected).max() > 0.01


def test_the_default_path_is_within_its_budget(trained):
    model, cube, truth = trained
    assert model.spec.tolerates_half
    result, reference = cube.chm.predict(model, chunks=24).compute(), exact(cube, model)
    errors = deviations(result, reference)
    assert errors.mean() <= 0.02
    assert np.quantile(errors, 0.999) <= 0.15
    maes = [float(abs(found.height - truth).mean()) for found in (result, reference)]
    assert maes[0] == pytest.approx(maes[1], rel=0.005)


def test_building_the_graph_computes_nothing(cube, model, monkeypatch):
    monkeypatch.setattr(recurrence.ConvLSTMEnsemble, "__call__", None)
    for source in cube, cube.chunk(time=1, x=10):
        with no_computing():
            result = source.chm.predict(model)
            result.chm.interval()
        assert all(dask.is_dask_collection(layer) for layer in result.values())


def test_the_input_is_read_once_and_the_model_built_once(cube, monkeypatch):
    reads, builds, build = Counter(), [], select.build_ensemble

    def counted(block, block_id=None):
        reads[block_id] += 1
        return block

    monkeypatch.setattr(select, "build_ensemble", lambda *a: builds.append(a) or build(*a))
    model, lazy = random_model(cube, members=3, halo=2), cube.chunk(time=2, x=20)
    lazy["B04"] = lazy.B04.copy(data=lazy.B04.data.map_blocks(counted, meta=lazy.B04.data._meta))
    lazy.chm.predict(model, chunks=16).compute()
    assert list(reads.values()) == [1] * 9
    lazy.chm.predict(model).compute()
    assert len(builds) == 1


def test_each_tile_runs_once_for_all_variables(cube, model, monkeypatch, tmp_path):
    runs, run = [], recurrence.ConvLSTMEnsemble.__call__
    monkeypatch.setattr(
        recurrence.ConvLSTMEnsemble, "__call__", lambda *a: runs.append(1) or run(*a)
    )
    result = cube.chunk(x=9).sortby("y").chm.predict(model, chunks=22)
    result.compute()
    result.chm.interval().compute()
    result.chm.to_zarr(tmp_path / "map.zarr")
    assert len(runs) == 3 * 4


def test_a_failed_read_fails_the_map(cube, model):
    def broken(block):
        raise OSError("unreadable")

    lazy = cube.chunk()
    lazy["B04"] = lazy.B04.copy(data=lazy.B04.data.map_blocks(broken, meta=lazy.B04.data._meta))
    with pytest.raises(OSError, match="unreadable"):
        lazy.chm.predict(model).compute()


@pytest.mark.usefixtures("client")
def test_a_cluster_of_processes_gives_the_same_map(cube, model, expected, tmp_path):
    assert_same_map(exact(cube, model, chunks=20), expected)
    lazy = cube.chunk(x=15).chm.predict(model, precision="exact", chunks=20)
    lazy.chm.to_zarr(tmp_path / "map.zarr")
    cube.chm.predict(model, device="cuda:7")  # The workers, not the client, need that GPU.
    assert_same_map(xchm.open_map(tmp_path / "map.zarr").compute(), expected)


def test_bands_are_matched_by_name_and_the_inputs_orientation_is_kept(cube, model, expected):
    odd = cube[["B11", "B08", "B04", "B03"]].rename(B04="red").assign(B12=cube.B11)
    odd = odd.sortby("y").sortby("x", ascending=False).transpose("x", "y", "time")
    result = exact(odd, model, chunks=16)
    assert_same_map(result, expected.sel(x=odd.x.values, y=odd.y.values))
    assert result.rio.transform() == result.rio.transform(recalc=True)


def test_an_empty_slot_is_skipped_and_too_few_give_nan(cube, model):
    without = exact(cube.drop_isel(time=2), model)
    assert_same_map(exact(cube.where(cube.time != cube.time[2]), model), without)
    assert (without.n_obs == 5).all()
    kept = xr.DataArray(np.arange(44) % 7, {"x": cube.x})
    result = exact(cube.where(xr.DataArray(np.arange(6), {"time": cube.time}) < kept), model)
    assert (result.n_obs == kept).all()
    for name in "height", "variance", "aleatoric", "epistemic":
        assert (result[name].notnull() == (kept >= 3)).all()


def test_height_is_never_negative(cube, model):
    low = random_model(cube, targets=(msgspec.structs.replace(HEIGHT, mean=0.0),))
    result = exact(cube, low)
    assert result.height.min() == result.chm.interval().lower.min() == 0 < result.height.max()


def test_several_years(cube, model, expected):
    later = cube.assign_coords(time=cube.time + np.timedelta64(731, "D"))
    between = cube.isel(time=[0]).assign_coords(time=[np.datetime64("2024-01-30", "ns")])
    long = xr.concat([cube, between, later], "time")
    with pytest.raises(CubeError, match="period='year'"):
        long.chm.predict(model)
    yearly = exact(long, model, period="year")
    assert yearly.year.values.tolist() == [2023, 2024, 2025]
    assert_same_map(yearly.sel(year=2025, drop=True), expected)
    assert yearly.height.sel(year=2024).isnull().all()
    halves = xr.concat([cube.isel(time=[0, 2, 4]), later.isel(time=[1, 3, 5])], "time")
    assert_same_map(exact(halves, model, period="all"), expected)


def test_a_year_without_a_usable_pass_is_nan(cube):
    summer = cube.isel(time=[2, 3])
    winter = cube.isel(time=[0]).assign_coords(time=[np.datetime64("2024-01-30", "ns")])
    result = exact(xr.concat([summer, winter], "time").chunk(), random_model(summer), period="year")
    assert result.n_obs.max(["y", "x"]).values.tolist() == [2, 0]
    assert result.height.notnull().all(["y", "x"]).values.tolist() == [True, False]


def test_the_map_describes_itself(cube, model, expected):
    assert list(expected) == ["height", "variance", "aleatoric", "epistemic", "n_obs", "unfamiliar"]
    assert (expected.height.units, expected.variance.units) == ("m", "m2")
    assert expected.height.standard_name == "canopy_height"
    assert expected.model_id == model.identity
    assert (expected.rio.crs, expected.rio.transform()) == (cube.rio.crs, cube.rio.transform())


def test_intervals_follow_the_stored_residuals(expected):
    bounds, sigma = expected.chm.interval(0.5), expected.variance**0.5
    tall = ((expected.height - 10) / 10).clip(0, 1)
    np.testing.assert_allclose(bounds.upper, expected.height + (1.5 - tall / 2) * sigma, 1e-5)
    lower = (expected.height - (1 + tall) * sigma).clip(0)
    np.testing.assert_allclose(bounds.lower, lower, atol=1e-5)
    with pytest.raises(XchmError, match="between 0 and 1"):
        expected.chm.interval(90)
    with pytest.raises(XchmError, match="whole map"):
        expected.height.chm.interval()


def test_the_default_model_comes_from_options_or_the_environment(
    cube, model, tmp_path, monkeypatch
):
    with pytest.raises(ModelError, match=r"chm\.fit.*XCHM_MODEL"):
        cube.chm.predict()
    model.save(tmp_path / "m")
    monkeypatch.setenv("XCHM_MODEL", str(tmp_path / "m"))
    other = Model(msgspec.structs.replace(model.spec, halo=1), model.weights)
    with xchm.set_options(model=other):
        assert cube.chm.predict().model_id == other.identity
    assert cube.chm.predict().model_id == model.identity != other.identity


def as_real(cube):
    return cube.drop_vars("xchm_prepared").drop_attrs(deep=False).chm.prepare(offset=0)


@pytest.mark.parametrize(
    ("spoil", "options", "message"),
    [
        (lambda cube: cube.drop_vars(["B04", "B11"]), {}, "needs the bands B04, B11"),
        (lambda cube: cube.chm.prepare(level="L1C"), {}, "level L2A, and the cube is L1C"),
        (lambda cube: cube.thin(x=2, y=2), {}, "resolution=10"),
        (lambda cube: cube.isel(time=[0, 1]), {}, "fill 2 of the model's 6 slots"),
        (as_real, {}, "trained on simulated data"),
        (lambda cube: cube, {"precision": "fast"}, "precision="),
        (lambda cube: cube, {"period": "month"}, "period="),
        (lambda cube: cube, {"chunks": 0}, "chunks="),
        (lambda cube: cube, {"device": "gpu"}, "Use 'cpu'"),
        (lambda cube: cube, {"device": f"cuda:{torch.cuda.device_count()}"}, "device='cpu'"),
    ],
)
def test_a_wrong_call_fails_at_the_call(cube, model, spoil, options, message):
    spoilt = spoil(cube)
    with pytest.raises(XchmError, match=message):
        spoilt.chm.predict(model, **options)


@pytest.mark.parametrize("architecture", ["convlstm", "attention"])
def test_each_of_several_targets_gets_its_own_layers_and_errors(cube, tmp_path, architecture):
    changes = {"name": "biomass", "units": "t/ha", "quantity": None, "mean": 100.0, "std": 50.0}
    credit = LabelCredit("inventory", "A forest service", "CC BY 4.0", "2020/2022")
    biomass = msgspec.structs.replace(HEIGHT, **changes, sources=(credit,))
    both = random_model(cube, 2, architecture, targets=(HEIGHT, biomass))
    both.save(tmp_path / "model")
    cube.chm.predict(tmp_path / "model", precision="exact").chm.to_zarr(tmp_path / "map.zarr")
    result = xchm.open_map(tmp_path / "map.zarr")
    assert "CC BY 4.0" in result.attrs["biomass.label_sources"]
    assert [key for key in result.attrs if "quantity" in key] == ["height.quantity"]
    for number, target in enumerate(both.spec.targets):
        own = slice(2 * number, 2 * number + 2)
        weights = {k: w[own] if ".output." in k else w for k, w in both.weights.items()}
        alone = exact(cube, Model(msgspec.structs.replace(both.spec, targets=(target,)), weights))
        np.testing.assert_allclose(result[target.name], alone[target.name], atol=1e-3)
        np.testing.assert_allclose(result[f"{target.name}_epistemic"], alone.epistemic, 0.01, 1e-3)
        bounds = result.chm.interval(target=target.name), alone.chm.interval()
        np.testing.assert_allclose(bounds[0].upper, bounds[1].upper, 1e-4)
        ratios = result.chm.epistemic_ratio(target=target.name), alone.chm.epistemic_ratio()
        xr.testing.assert_allclose(*ratios, rtol=0.01)
