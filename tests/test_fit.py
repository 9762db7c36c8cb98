import numpy as np
import pytest
import torch
import xarray as xr

import xchm
from tests.helpers import lively_network
from xchm import XchmError
from xchm.grid import north_up
from xchm.networks.cpu.engines import WinogradEngine
from xchm.networks.ensemble import CpuEnsemble
from xchm.training import member
from xchm.training.batches import Batches
from xchm.training.holdout import Predictor
from xchm.training.member import Schedule
from xchm.training.muon import orthogonalise
from xchm.training.sites import Site
from xchm.training.split import Block, split_blocks
from xchm.training.tolerance import find_seams, needed_halo, tolerates_rounding

QUICK = {"members": 1, "max_steps": 2}


def site_of(height, dates=8):
    """Each pixel holds its date's number."""
    pixels = np.arange(1, dates + 1, dtype=np.int16)[:, None, None, None]
    return Site(pixels * np.ones((2, *height.shape), np.int16), height.values, north_up(height)[1])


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
    assert yearly > 1.5 * pooled


def test_held_out_labels_are_never_trained_on_in_any_year(scene):
    sites = [site_of(scene[1]), site_of(scene[1][3:, 5:])]
    split = split_blocks(sites, np.random.default_rng(0))
    held_out = np.zeros(scene[1].shape, int)
    for block in split.validation + split.test:
        if block.site is sites[0]:
            held_out[block.window] += 1
    assert held_out.max() == 1
    assert 0.12 < held_out.mean() < 0.21
    np.testing.assert_array_equal(np.isnan(split.training[0].labels), held_out)
    np.testing.assert_array_equal(np.isnan(split.training[1].labels), held_out[3:, 5:])


def test_batches_drop_dates_down_to_half_and_keep_their_order(scene):
    batches, generator = Batches([site_of(scene[1])]), np.random.default_rng(0)
    draws = [batches.draw(generator)[0] for _ in range(60)]
    assert {pixels.shape[1] for pixels in draws} == {4, 5, 6, 7, 8}
    assert any((pixels == 0).any() for pixels in draws)
    for dates in (crop.max((1, 2, 3)) for pixels in draws for crop in pixels):
        assert (np.diff(dates[dates > 0]) > 0).all()


def test_the_rate_cools_to_zero_soon_after_validation_stalls():
    schedule = Schedule(1200)
    for check, error in enumerate([3, 2, 2.1, 2.2, 2.0, 2.3], 1):
        before = schedule.rate(100 * check)
        assert schedule.report(100 * check, error) == (check <= 2)
    assert schedule.last == 700
    assert [schedule.rate(600), schedule.rate(700)] == pytest.approx([before, 0])


def test_a_member_stops_early_and_keeps_its_best_weights(scene, model, monkeypatch):
    monkeypatch.setattr(member, "_CHECKS", 100)
    monkeypatch.setattr(member, "_PATIENCE", 1)
    errors, seen, progress = iter([1.0, 2.0, 3.0]), [], []
    job = member.Job(
        Batches([site_of(scene[1][:4, :4], dates=1)]),
        ((4.0, 4.0), (1.0, 1.0)),
        model.spec.target,
        500,
        torch.device("cpu"),
        lambda network: seen.append(network) or next(errors),
        progress.append,
    )
    network, steps = member.train_member(job, 0)
    assert (steps, sum(progress)) == (75, 500)
    assert network is seen[0]


def test_orthogonalising_evens_out_singular_values():
    matrix = torch.randn(40, 12, generator=torch.Generator().manual_seed(0)) * torch.arange(1, 13)
    values = torch.linalg.svdvals(orthogonalise(matrix))
    assert 0.6 < values.min() < values.max() < 1.25


def test_the_halo_follows_how_far_a_network_looks(scene, model):
    pixels = np.random.default_rng(0).integers(1, 5000, (12, 2, 36, 44), dtype=np.int16)
    blocks = [Block(Site(pixels, scene[1].values, None), (slice(0, 4), slice(0, 4)))]
    halos = []
    for recurrence in 0, 4:
        network = lively_network(2, 0).requires_grad_(False)
        network.gates.weight[:, 64:] *= recurrence
        ensemble = CpuEnsemble([network], ((7.0, 7.0), (1.0, 1.0)), WinogradEngine)
        seams = find_seams(ensemble, model.spec.target, blocks, map)
        halos.append(needed_halo(seams, 12, np.asarray))
    assert halos[0] <= 4 < 8 <= halos[1]
    assert needed_halo(seams, 12, lambda variance: np.full_like(variance, 1e8)) == 2


@pytest.mark.parametrize(("error", "tolerated"), [(1e-4, True), (0.05, False)])
def test_rounding_is_allowed_only_within_the_budget(scene, model, error, tolerated):
    def predictor(value):
        return Predictor(lambda *_: np.full((1, 2, 4, 4), value), model.spec.target, 0)

    blocks = [Block(site_of(scene[1]), (slice(0, 4), slice(0, 4)))]
    verdict = tolerates_rounding(predictor(0.0), predictor(error), blocks, model.spec.calibration)
    assert verdict == tolerated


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
        (lambda c, h: c.chm.fit(h, architecture="unet"), "'convlstm'"),
        (lambda c, h: c.chm.fit(h, target="variance"), "target="),
        (lambda c, h: c.chm.fit(h[:5, :5]), "Only 25 pixels"),
        (lambda c, h: c.chm.fit(h + 500), "implausible"),
        (lambda c, h: c.where(c.x < c.x[9]).chm.fit(h[:, 20:]), "missing on every date"),
        (lambda c, h: xchm.fit([c, c], [h]), "one reference a cube"),
        (lambda c, h: xchm.fit([c, c[["B04"]]], [h, h]), "same bands"),
    ],
)
def test_bad_calls_name_the_fix(scene, call, message):
    with pytest.raises(XchmError, match=message):
        call(*scene)


def test_too_much_imagery_is_refused(scene):
    with xchm.set_options(training_memory=1000), pytest.raises(XchmError, match="training_memory"):
        scene[0].chm.fit(scene[1])
