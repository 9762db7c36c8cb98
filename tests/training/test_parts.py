from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.engines.checks import factory, lively_network
from xchm.core.georeference import north_up
from xchm.engines.select import build_ensemble
from xchm.networks.inputs import Scaling
from xchm.training.cache import Cache, Part, Patch
from xchm.training.config import TrainingConfig
from xchm.training.evaluate import BlockPredictor, find_seams, needed_halo, tolerates_rounding
from xchm.training.optim import loss, orthogonalise
from xchm.training.sampler import CropSampler
from xchm.training.split import Block
from xchm.training.trainer import Schedule

SCALINGS = [Scaling((7.0, 7.0), (1.0, 1.0))]
CORNER = slice(0, 4), slice(0, 4)


@pytest.fixture
def store(tmp_path, scene):
    """Puts pixels in a cache under the scene's heights."""

    def patch_of(pixels):
        cache, (_, grid, _) = Cache(tmp_path, ""), north_up(scene[1])
        patch = Patch("p", ("p.npy",), 0, 0, None, grid, np.arange(1.0, len(pixels) + 1))
        cache.save("p.npy", pixels.astype(np.int16).transpose(2, 3, 0, 1))
        patch.save(cache, Part.TRAINING, np.float32(pixels[0, -1]))
        patch.save(cache, Part.CENTRES, np.arange(scene[1].size))
        return cache, patch

    return patch_of


def draws(store, **changes):
    """The first band holds the date's number, and the second the label."""
    dates, labels = np.arange(1, 9)[:, None, None], np.arange(1, 36 * 44 + 1).reshape(36, 44)
    cache, patch = store(np.stack(np.broadcast_arrays(dates, labels), 1))
    batches = CropSampler(
        {patch: 1},
        SCALINGS,
        replace(TrainingConfig(crop=20, batch=6), **changes),
        factory("attention", 2).training_defaults,
    )
    drawn = (batches.draw(cache, np.random.default_rng(step)) for step in range(60))
    return [(inputs.optical.values, inputs.days, labels) for inputs, labels in drawn]


def test_batches_drop_and_shift_dates_and_keep_labels_on_their_pixels(store):
    batches, shifts, pasted = draws(store), set(), 0
    assert {pixels.shape[1] for pixels, _, _ in batches} == {4, 5, 6, 7, 8}
    assert any((pixels == 0).any() for pixels, _, _ in batches)
    for pixels, days, labels in (crop for batch in batches for crop in zip(*batch, strict=True)):
        np.testing.assert_array_equal(pixels[:, 1].max(0), labels)
        assert (np.diff(days) > 0).all()
        dates = pixels[:, 0].max((1, 2))
        (shift,) = set((dates - days)[dates > 0] % 8)
        shifts.add(shift)
        pasted += (np.diff(labels) != 1).any()
    assert shifts == {0, 1, 7}
    assert 120 < pasted < 240


def test_without_augmenting_crops_are_as_stored(store):
    for pixels, days, labels in draws(store, augment=False):
        assert (pixels[:, :, 0] == days[..., None, None]).all()
        assert pixels.shape[1] == 8
        assert (np.diff(labels) == 1).all()


def test_the_losses_over_known_labels():
    output, labels = torch.tensor([[[[1.0, 2, 9]], [[0, 2, 9]]]]), torch.tensor([[[2, 4, np.nan]]])
    first, second, even = 0.5 * 1, 0.5 * (4 / np.e**2 + 2), torch.zeros(1, 1, 3)
    assert loss("nll", output, labels, even).item() == pytest.approx((first + second) / 2)
    weighted = (first + np.e * second) / (1 + np.e)
    assert loss("weighted", output, labels, even).item() == pytest.approx(weighted)
    thrice = torch.tensor([[[1.0, 3, 1]]]).log()
    assert loss("mse", output, labels, thrice).item() == pytest.approx((1 + 3 * 4) / 4)


def test_the_rate_cools_to_zero_soon_after_validation_worsens():
    schedule, verdicts = Schedule.of(1200), []
    for error in np.nan, 3, 2, 2.01, 2.1, 2.2, np.inf, 2.3:
        schedule.step += 100
        before = schedule.rate
        verdicts.append(schedule.report(error, noise=0.01))
    assert verdicts == [False, True, True, True, False, False, False, False]
    assert (schedule.last, schedule.best, schedule.rate) == (900, 2, pytest.approx(before))
    schedule.step = 900
    assert (schedule.rate, schedule.is_over) == (0, True)


@pytest.mark.parametrize("shape", [(40, 12), (12, 40)])
def test_orthogonalising_evens_out_singular_values(shape):
    scales = torch.linspace(1, 12, shape[1])
    matrix = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * scales
    values = torch.linalg.svdvals(orthogonalise(matrix))
    assert 0.6 < values.min() < values.max() < 1.25


def test_the_halo_follows_how_far_a_network_looks(store, model):
    cache, patch = store(np.random.default_rng(0).integers(1, 5000, (12, 2, 36, 44)))
    halos = []
    for recurrence in 0, 4:
        network = lively_network(2, 0).requires_grad_(False)
        network.gates.weight[:, 64:] *= recurrence
        ensemble = build_ensemble([network], SCALINGS, torch.device("cpu"), False)
        blocks = [Block(patch, Part.TRAINING, CORNER, 0)]
        seams = find_seams(BlockPredictor(cache, ensemble, model.spec.target, 0), blocks)
        halos.append(needed_halo(seams, 14, np.asarray))
    assert halos[0] <= 4 < 8 <= halos[1]
    assert needed_halo(seams, 14, lambda variance: np.full_like(variance, 1e8)) == 2


@pytest.mark.parametrize(("error", "tolerated"), [(1e-4, True), (0.05, False)])
def test_rounding_is_allowed_only_within_the_budget(store, model, error, tolerated):
    cache, patch = store(np.full((1, 2, 36, 44), 9))

    def predictor(value):
        return BlockPredictor(cache, lambda *_: np.full((1, 2, 4, 4), value), model.spec.target, 0)

    blocks = [Block(patch, Part.TRAINING, CORNER, 0)]
    rounded = [predictor(0.0), predictor(error)]
    verdict = tolerates_rounding(predictor(0.0), rounded, blocks, model.spec.target.calibration)
    assert verdict == tolerated
