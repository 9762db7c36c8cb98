import numpy as np
import pandas as pd
import pytest
import torch
import xarray as xr
from affine import Affine

import xchm
from tests.helpers import QUICK, assert_same_map, raster, uncalibrated
from xchm import XchmError


def test_a_fit_learns_and_its_intervals_hold_beside_its_labels(trained):
    model, cube, truth = trained
    result = cube.chm.predict(model).compute()
    bounds = result.chm.interval(0.9)
    assert abs(result.height - truth).mean() < 0.6 * abs(truth - truth.mean()).mean()
    assert 0.8 < ((bounds.lower <= truth) & (truth <= bounds.upper)).mean() < 0.97
    assert result.epistemic.min() > 0
    assert model.spec.min_slots == 3
    assert (
        model.scores["held-out blocks"]["mae"]
        < model.scores["held-out blocks, fewest slots"]["mae"]
    )
    assert "simulated" in repr(model)


@pytest.mark.parametrize("architecture", ["attention", "mean"])
def test_other_architectures_learn_store_and_tile(tmp_path, architecture):
    cube, height = xchm.sample.forest(128, dates=4, seed=2)
    model = cube.chm.fit(height[:, :96], architecture=architecture, members=2, max_steps=80)
    model.save(tmp_path / "model")
    strip, truth = cube.isel(x=slice(98, None)), height[:, 98:]
    result = strip.chm.predict(tmp_path / "model", precision="exact", chunks=999).compute()
    assert abs(result.height - truth).mean() < 0.7 * abs(truth - truth.mean()).mean()
    assert_same_map(strip.chm.predict(model, precision="exact", chunks=19).compute(), result)
    assert result.model_architecture == architecture


def test_sparse_points_train_about_as_well_as_the_raster():
    cube, height = xchm.sample.forest(128, dates=4, seed=2)
    points = height[:, :96].to_dataframe().reset_index().sample(600, random_state=0)
    errors = []
    for reference in height[:, :96], points[["x", "y", "height"]]:
        model = cube.chm.fit(reference, architecture="attention", members=1, max_steps=100)
        errors.append(float(abs(cube.chm.predict(model).height - height)[:, 98:].mean()))
    assert errors[1] < 1.25 * errors[0]
    assert model.spec.training["batch"] > 6


def test_balance_raises_the_tallest_trees():
    cube, height = xchm.sample.forest(64, dates=2, seed=2)
    biases = []
    for balance in 0, 1:
        model = cube.chm.fit(height, **QUICK | {"max_steps": 40}, balance=balance)
        error = cube.chm.predict(model).height.compute() - height
        biases.append(error.where(height > height.quantile(0.9)).mean())
    assert biases[0] < -1
    assert biases[1] > biases[0] / 2


def test_the_seed_alone_decides_the_model(scene):
    cube, height = scene
    state = torch.get_rng_state()
    first = cube.chm.fit(height, members=2, max_steps=3)
    assert torch.equal(state, torch.get_rng_state())
    again = cube.sortby("y").chunk(x=9).chm.fit(height, members=2, max_steps=3)
    assert first.identity == again.identity
    assert first.identity != cube.chm.fit(height, members=2, max_steps=3, seed=1).identity


def test_several_sites_with_holes_a_named_target_and_fewer_slots(scene):
    cube, height = scene
    other, labels = xchm.sample.forest((12, 50), dates=9, seed=4)
    sparse = height.where(np.random.default_rng(0).random(height.shape) < 0.1)
    options = {"target": "change", "units": "t/ha", "dates": 3, **QUICK}
    model = xchm.fit([cube, other[list(cube)]], [sparse - 100, labels - 100], **options)
    result = cube.chm.predict(model).compute()
    assert (result.change < 0).all()
    assert (result.change.units, result.variance.units) == ("t/ha", "(t/ha)^2")
    assert len(model.spec.slots) == result.n_obs.max() == 3


def test_a_masked_cube_and_constant_labels(scene):
    cube, height = scene
    masked = cube.where(np.random.default_rng(0).random(cube.B04.shape) < 0.4)
    model = masked.chm.fit(height * 0 + 7, **QUICK)
    result = masked.chm.predict(model).compute()
    assert model.spec.min_slots == 1
    assert abs(result.height - 7).max() < 1
    assert result.variance.min() > 0


def test_a_long_cube_needs_a_period(scene):
    cube, height = scene
    later = cube.assign_coords(time=cube.time + np.timedelta64(365, "D"))
    long = xr.concat([cube, later], "time")
    with pytest.raises(XchmError, match="period="):
        long.chm.fit(height, **QUICK)
    pooled, yearly = (
        long.chm.fit(height, period=period, **QUICK).scores["held-out blocks"]["pixels"]
        for period in ("all", "year")
    )
    assert yearly == 2 * pooled


def test_the_definition_is_stored_and_reused(scene):
    cube, height = scene
    stripes = np.kron(height, [[0.5, 1], [0.5, 0.5]]) * 100
    fine = raster(stripes, height.rio.transform() @ Affine.scale(0.5), units="cm")
    model = cube.chm.fit(fine, aggregate="max", ceiling=30, **QUICK)
    target = model.spec.target
    assert (target.definition, target.ceiling, target.units) == ("max", 30, "m")
    assert target.mean == pytest.approx(height.where(height <= 30).mean().item(), rel=0.1)
    tuned = cube.chm.fit(fine, init=model, max_steps=1)
    assert uncalibrated(tuned.spec.target) == uncalibrated(target)
    again, direct = (cube.chm.calibrate(model, labels).scores for labels in (fine, height))
    assert again["held-out blocks"] == pytest.approx(direct["held-out blocks"], rel=1e-4)


@pytest.mark.parametrize(
    ("recipe", "optimiser", "settings"),
    [
        ("paper", torch.optim.RMSprop, {"lr": 1e-4, "weight_decay": 1e-4}),
        ("paper-mse", torch.optim.Adam, {"lr": 1e-3, "weight_decay": 0}),
    ],
)
def test_the_papers_recipes(monkeypatch, recipe, optimiser, settings):
    seen, step = [], optimiser.step
    monkeypatch.setattr(
        optimiser, "step", lambda o: seen.append(dict(o.param_groups[0])) or step(o)
    )
    cube, height = xchm.sample.forest(100, dates=12, seed=0)
    model = cube.chm.fit(height, recipe=recipe, split="random", dates=3, **QUICK)
    assert [{name: group[name] for name in settings} for group in seen] == [settings] * 2
    training = model.spec.training
    assert [training[name] for name in ("crop", "batch", "block_side", "buffer")] == [48, 16, 48, 0]
    assert "random tiles" in model.scores
    result = cube.chm.predict(model).compute()
    assert (np.ptp(result.aleatoric.values) == 0) == (recipe == "paper-mse")
    other = cube.chm.fit(height, sampling="random", dates=3, seed=1, **QUICK)
    assert len(model.spec.slots) == len(other.spec.slots) == 3
    assert model.spec.slots != other.spec.slots


def test_progress_shows_the_time_left(scene, capsys):
    with xchm.set_options(progress=True):
        scene[0].chm.fit(scene[1], **QUICK)
    shown = capsys.readouterr().err
    assert "2/2" in shown
    assert "<00:00" in shown


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda c, h: c.chm.fit(h, members=0), "members="),
        (lambda c, h: c.chm.fit(h, max_steps=1.5), "max_steps="),
        (lambda c, h: c.chm.fit(h, architecture="unet"), "'convlstm', 'attention', 'mean'"),
        (lambda c, h: c.chm.fit(h, loss="huber"), "'mse'"),
        (lambda c, h: c.chm.fit(h, split="tiles"), "'blocks', 'random'"),
        (lambda c, h: c.chm.fit(h, split="absent.gpkg"), "absent.gpkg can't be read"),
        (lambda c, h: c.chm.fit(h, buffer=900), "smaller buffer="),
        (lambda c, h: c.chm.fit(h, target="variance"), "target="),
        (lambda c, h: c.chm.fit(h[:5, :5]), "Only 25 pixels"),
        (lambda c, h: c.chm.fit(h + 500), "implausible"),
        (lambda c, h: c.where(c.x < c.x[9]).chm.fit(h[:, 20:]), "missing on every date"),
        (lambda c, h: c.chm.fit([h, pd.DataFrame()]), "one kind"),
        (lambda c, h: xchm.fit([c, c], [h]), "one reference for each cube"),
        (lambda c, h: xchm.fit([c, c[["B04"]]], [h, h]), "same bands"),
        (lambda c, h: xchm.fit([c, c], [h, h.assign_attrs(units="t")], target="t"), "one unit"),
    ],
)
def test_bad_calls_name_the_fix(scene, call, message):
    with pytest.raises(XchmError, match=message):
        call(*scene)


def test_a_misspelt_option_is_refused_with_the_right_name(scene):
    with pytest.raises(TypeError, match=r"optimiser.*optimizer"):
        scene[0].chm.fit(scene[1], optimiser="adam")
