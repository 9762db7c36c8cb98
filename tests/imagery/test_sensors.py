"""A group of inputs from outside the package goes through ``fit``, the file and ``predict``."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import xchm
from tests.helpers import QUICK, assert_same_map
from xchm import CubeError, XchmError
from xchm.imagery import sensors
from xchm.imagery.cube import inspect_cube


class Radar:
    """A simulated sensor with its own dates, whose signal rises with the height."""

    transform = "log"

    def __init__(self, height):
        self.height = height.reset_coords(drop=True)

    def open(self, like):
        times = pd.date_range(like.time.values[0], like.time.values[-1], freq="12D")
        power = 0.02 + self.height.sel(x=like.x, y=like.y).expand_dims(time=times) / 100
        return like.drop_vars("time").assign(vv=power.chunk(time=3, x=17))


class Layer:
    transform = "linear"

    def __init__(self, make):
        self.open = make


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(sensors, "_SENSORS", {})


def exact(cube, model, **options):
    return cube.chm.predict(model, precision="exact", **options).compute()


@pytest.mark.parametrize("architecture", ["attention", "convlstm"])
def test_a_model_learns_from_another_sensor_and_opens_it_by_itself(scene, tmp_path, architecture):
    cube, height = scene
    # The optical bands show another forest, so only the radar can tell the height.
    cube = cube.roll(x=22, y=18)
    xchm.register_sensor("radar", Radar(height))
    options = {"architecture": architecture, "members": 1, "max_steps": 50, "crop": 10}
    cube.chm.fit(height, covariates=["radar"], **options).save(tmp_path / "model")
    model = xchm.Model.load(tmp_path / "model")
    result, without = exact(cube, model, chunks=999), cube.chm.fit(height, **options)
    assert result.inputs == "sentinel-2 radar"
    assert model.scores["held-out blocks"]["mae"] < 0.5 * without.scores["held-out blocks"]["mae"]
    assert_same_map(exact(cube, model, chunks=13), result)
    assert_same_map(exact(cube.sortby("y"), model).sortby("y", ascending=False), result)
    assert "input: radar; vv" in repr(model)
    assert "radar" in model._repr_html_()


def test_each_group_has_its_own_dates_and_each_pixel_its_best_step(scene):
    cube, height = scene
    times = pd.DatetimeIndex(cube.time.values)

    def series(like):
        # Each step holds its own number. The one that is best for slot 1 has a hole.
        when = [times[1], times[1] + pd.Timedelta(days=10), times[2]]
        steps = xr.DataArray([0.0, 1, 2], {"time": when}) + 0 * like.y + 0 * like.x
        return like.drop_vars("time").assign(step=steps.where((steps > 0) | (like.x > like.x[0])))

    xchm.register_sensor("series", Layer(series))
    xchm.register_sensor("static", Layer(lambda like: like.assign(z=like.y + 0 * like.x)))
    model = cube.chm.fit(height, covariates=["series", "static"], **QUICK)
    assert [bool(group.slots) for group in model.spec.inputs] == [True, True, False]

    given = inspect_cube(cube.drop_isel(time=2))
    slots = model.spec.slots
    covariates = [sensors.open_covariate(name, given, slots) for name in ("series", "static")]
    ranking = sensors.rank_acquisitions(given.acquisitions, slots)
    reader = sensors.InputReader(given, ["B04"], slots, {None: ranking}, covariates)
    window = slice(0, 1), slice(0, 2)
    (optical,), (steps, static) = (
        reader.read_optical(0, [window]),
        reader.read_covariates(0, window),
    )
    assert optical.any((1, 2, 3)).tolist() == [True, True, False, True, True, True]
    expected = np.full((6, 2), np.nan)
    expected[1], expected[2] = (1, 0), 2
    np.testing.assert_array_equal(steps[:, 0, 0], expected)
    assert static.shape == (1, 1, 1, 2)


def test_calibration_fine_tuning_plans_stores_and_clusters_take_it(scene, client, tmp_path):
    cube, height = scene
    xchm.register_sensor("radar", Radar(height))
    model = cube.chm.fit(height[:, :30], covariates=["radar"], **QUICK)
    for made in cube.chm.calibrate(model, height), cube.chm.fit(height, init=model, max_steps=1):
        assert made.spec.inputs[1] == model.spec.inputs[1]
    assert cube.chm.plan(model, chunks=22).tiles == 4
    lazy = cube.chm.predict(model, precision="exact", chunks=22)
    lazy.chm.to_zarr(tmp_path / "map.zarr")
    assert_same_map(xchm.open_map(tmp_path / "map.zarr"), lazy.compute(scheduler="synchronous"))
    xchm.register_sensor("radar", Radar(height + 1))
    with pytest.raises(FileExistsError, match="another map"):
        cube.chm.predict(model, precision="exact", chunks=22).chm.to_zarr(tmp_path / "map.zarr")


def test_a_covariate_that_is_absent_or_changed_is_refused_or_flagged(scene):
    cube, height = scene
    layer = height.assign_attrs(units="m").to_dataset(name="z")
    xchm.register_sensor("terrain", Layer(lambda _: layer))
    model = cube.chm.fit(height, covariates=["terrain"], **QUICK)
    before = exact(cube, model).unfamiliar

    for changed, message in [
        (layer.rename(z="depth"), "now gives a static layer of depth"),
        (layer.assign(z=layer.z.assign_attrs(units="ft")), "in m from terrain.*in ft"),
        (layer.expand_dims(time=cube.time.values), "now gives a time series"),
        (layer.assign_coords(x=layer.x + 10), "must lie on the cube's grid"),
        (layer.expand_dims(band=2), "'band'.*one variable for each channel"),
        (layer.drop_vars("z"), "gives no variable"),
    ]:
        xchm.register_sensor("terrain", Layer(lambda _, changed=changed: changed))
        with pytest.raises(CubeError, match=message):
            cube.chm.predict(model)

    holed = layer.z.where(layer.x > layer.x[9], -9999).assign_attrs(_FillValue=-9999)
    xchm.register_sensor("terrain", Layer(lambda _: holed))
    after = exact(cube, model).unfamiliar
    assert after[:, :10].all()
    assert not before[:, :10].all()
    xr.testing.assert_equal(after[:, 10:], before[:, 10:])

    sensors._SENSORS.clear()
    with pytest.raises(CubeError, match="register_sensor"):
        cube.chm.predict(model)
    with pytest.raises(XchmError, match=r"covariates=.*init="):
        cube.chm.fit(height, init=model, covariates=[])


@pytest.mark.parametrize("covariates", [["radar", "radar"], {"radar": 1}, [None]])
def test_covariates_are_names_that_stand_once(scene, covariates):
    xchm.register_sensor("radar", Radar(scene[1]))
    with pytest.raises(XchmError, match="each registered sensor once"):
        scene[0].chm.fit(scene[1], covariates=covariates, **QUICK)
