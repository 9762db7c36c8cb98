import numpy as np
import pytest
import xarray as xr

import xchm
from tests.helpers import QUICK, uncalibrated
from xchm import XchmError
from xchm.core.georeference import north_up


@pytest.fixture(scope="module")
def start():
    cube, height = xchm.sample.forest(128, dates=4, seed=2)
    model = cube.chm.fit(height, architecture="attention", members=2, max_steps=120)
    return model, cube, height


@pytest.fixture(scope="module")
def elsewhere():
    """Trees are taller here for the same looks."""
    cube, height = xchm.sample.forest(128, dates=4, seed=2, year=2024)
    return cube.assign_coords(x=cube.x + 50_000), (1.4 * height).assign_coords(x=cube.x + 50_000)


def test_fine_tuning_beats_both_the_start_and_starting_afresh(start, elsewhere, tmp_path):
    (model, _, _), (cube, height) = start, elsewhere
    model.save(tmp_path / "start")
    tuned = cube.chm.fit(height[:, :32], init=tmp_path / "start", max_steps=40)
    afresh = cube.chm.fit(height[:, :32], architecture="attention", members=2, max_steps=40)
    errors = [
        abs(cube.chm.predict(m).height - height)[:, 40:].mean() for m in (tuned, model, afresh)
    ]
    assert errors[0] < 0.9 * min(errors[1:])
    assert tuned.spec.training["init"] == model.identity
    for field in "architecture", "members", "bands", "scalings", "slots":
        assert getattr(tuned.spec, field) == getattr(model.spec, field)
    assert uncalibrated(tuned.spec.target) == uncalibrated(model.spec.target)


def test_fine_tuning_that_only_harms_keeps_the_start(start):
    model, cube, height = start
    tuned = cube.chm.fit(height, init=model, members=1, max_steps=3, learning_rate=1)
    assert all(np.array_equal(tuned.weights[name], model.weights[name]) for name in tuned.weights)


def test_calibrating_widens_the_intervals_and_keeps_the_map(start, elsewhere):
    (model, _, _), (cube, height) = start, elsewhere
    calibrated = cube.chm.calibrate(model, height[:64])
    before, after = (cube.chm.predict(m).compute() for m in (model, calibrated))
    xr.testing.assert_equal(before.height, after.height)
    covered = []
    for bounds in before.chm.interval(0.9), after.chm.interval(0.9):
        covered.append(((bounds.lower <= height) & (height <= bounds.upper))[64:].mean())
    assert covered[0] < 0.7 < 0.82 < covered[1] < 0.97
    assert calibrated.scores["held-out blocks"]["mae"] > model.scores["held-out blocks"]["mae"]


def test_calibrating_leaves_out_what_was_trained_on(start):
    model, cube, height = start
    pixels = cube.chm.calibrate(model, height).scores["held-out blocks"]["pixels"]
    assert 0.04 < pixels / height.size < 0.09
    # Another simulated landscape has the same coordinates, and is new ground.
    other, labels = xchm.sample.forest(128, dates=4, seed=3)
    assert other.chm.calibrate(model, labels).scores["held-out blocks"]["pixels"] > 5 * pixels


def test_bad_calls_name_the_fix(start):
    model, cube, height = start
    trained = height.where(model.spec.trained_on.covers(north_up(cube)[1]))
    biomass = cube.chm.fit(height, target="biomass", units="t/ha", **QUICK)
    for call, message in [
        (lambda: cube.chm.fit(height, init=model, architecture="mean"), "Leave one of them out"),
        (lambda: cube.drop_vars("B04").chm.fit(height, init=model), "needs the bands B04"),
        (lambda: cube.chm.fit(height, init=3), "needs a Model"),
        (lambda: cube.chm.calibrate(model, trained), "trained on these labels"),
        (lambda: cube.isel(time=[0]).chm.calibrate(model, height), "validated down to 2"),
        (lambda: cube.chm.calibrate(biomass, height), "in m, and the model in t/ha"),
    ]:
        with pytest.raises(XchmError, match=message):
            call()
    with pytest.raises(TypeError, match="aggregate"):
        cube.chm.calibrate(model, height, aggregate="max")
