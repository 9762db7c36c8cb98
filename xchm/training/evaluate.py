"""Run an ensemble on held-out blocks, to calibrate it, to score it, and to measure its tolerances.

The tolerances are the halo that it needs and the rounding that it allows, in units of its own σ.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from msgspec import structs
from numpy.random import Generator

from xchm.core.display import progress_bar
from xchm.core.parallel import on_cluster, thread_pool
from xchm.core.windows import spans, widen
from xchm.engines.devices import choose_device
from xchm.engines.select import Ensemble, build_ensemble
from xchm.model.spec import Scores, Target
from xchm.networks.inputs import InputTile, Scalings
from xchm.training.cache import Cache, Part
from xchm.training.dataset import LabelledDataset
from xchm.training.sampler import thin_dates
from xchm.training.split import Block, first_blocks
from xchm.uncertainty.calibration import Calibration, Mixture, calibrate
from xchm.uncertainty.correlogram import fit_correlation
from xchm.uncertainty.metrics import model_scores

_MOST_PIXELS, _ROUNDING_PIXELS = 150_000, 1_000
_APART = 10**8
_SPLIT_NAMES = {"random": "random tiles", "polygons": "test polygons"}
# The budget of precision="auto" is a mean of 0.02 σ, a 99.9th percentile of 0.15 σ and 0.5% of
# the MAE. Each short cut gets a share, with room for imagery unlike the sample.
_WORST_SEAM = 0.03
_MEAN_ROUNDING, _WORST_ROUNDING, _MAE_CHANGE = 0.01, 0.075, 0.0025
_SEAM_SIDE = 56

Blocks = Sequence[Block]


class Predictors(NamedTuple):
    """An ensemble in exact arithmetic and in each kind of 16-bit one, and how far it looks."""

    exact: Ensemble
    rounding: Sequence[Ensemble]
    receptive_radius: int
    radius_per_date: int


class Evaluation(NamedTuple):
    """``target`` has its calibration and correlation now."""

    target: Target
    scores: Scores
    halo: int
    tolerates_half: bool


def evaluate(predictors: Predictors, dataset: LabelledDataset, generator: Generator) -> Evaluation:
    """Calibrate and score what a learner has learnt, and measure which short cuts it tolerates."""
    validation, slots = dataset.split.validation, len(dataset.inputs[0].slots)
    full_halo = predictors.receptive_radius + predictors.radius_per_date * slots
    with progress_bar("Calibrating", total=3, unit="stage") as bar, thread_pool("score") as pool:
        predict = BlockPredictor(dataset.cache, predictors.exact, dataset.target, 2, pool.map)
        seams = find_seams(predict, validation)
        bar.update()

        with_halo = replace(predict, halo=needed_halo(seams, full_halo, np.asarray))
        target, found = _calibrate_and_score(with_halo, dataset, generator, None)
        bar.update()

        rounded = [replace(predict, ensemble=ensemble) for ensemble in predictors.rounding]
        blocks = first_blocks(validation, _ROUNDING_PIXELS)
        tolerates_half = tolerates_rounding(predict, rounded, blocks, target.calibration)
        bar.update()
    halo = needed_halo(seams, full_halo, target.calibration)
    return Evaluation(target, found, halo, tolerates_half)


def recalibrate(
    ensemble: Ensemble, dataset: LabelledDataset, halo: int, generator: Generator
) -> tuple[Target, Scores]:
    """Move a target's calibration as far as the new labels support, and score it on them."""
    with thread_pool("score") as pool:
        predict = BlockPredictor(dataset.cache, ensemble, dataset.target, halo, pool.map)
        return _calibrate_and_score(predict, dataset, generator, dataset.target)


def exact_ensemble(networks: Sequence[Any], scalings: Scalings, device: str | None) -> Ensemble:
    """Build the ensemble for this process, which may lack the GPUs of its cluster."""
    here = choose_device(None if on_cluster() and device != "cpu" else device)
    return build_ensemble(networks, scalings, here, half=False)


@dataclass(frozen=True, eq=False)
class BlockPredictor:
    """Predicts held-out blocks. ``map`` may be that of a thread pool."""

    cache: Cache
    ensemble: Ensemble
    target: Target
    halo: int
    map: Callable[..., Iterable[Any]] = map

    def __call__(self, blocks: Blocks, dates: Sequence[np.ndarray] | None = None) -> np.ndarray:
        """Give rows of the estimate, the raw variance and the label, over the labelled pixels."""
        chosen = [slice(None)] * len(blocks) if dates is None else dates
        return np.concatenate(list(self.map(self._block, blocks, chosen)), 1)

    def _block(self, block: Block, dates: np.ndarray | slice) -> np.ndarray:
        labels = block.labels(self.cache)
        window, keep = widen(block.window, self.halo, block.patch.grid.shape)
        tile = block.patch.tile(self.cache, window).on_dates(dates)
        mixture = self.target.mixture(self.ensemble(tile, keep)[:, :2])
        return np.stack([mixture.mean, mixture.variance, labels])[:, np.isfinite(labels)]


def _calibrate_and_score(
    predict: BlockPredictor, dataset: LabelledDataset, generator: Generator, earlier: Target | None
) -> tuple[Target, Scores]:
    """Score the test blocks before they join the calibration. A user's own never join it."""
    split, cache, apart = dataset.split, dataset.cache, dataset.split.keeps_test_apart
    validation_blocks = first_blocks(split.validation, _MOST_PIXELS)
    test_blocks = split.test if apart else first_blocks(split.test, _MOST_PIXELS)
    validation, test = predict(validation_blocks), predict(test_blocks)
    start = earlier.calibration if earlier else None
    provisional = calibrate(validation, _positions(cache, validation_blocks)[:, 0], start)

    def score(rows: np.ndarray) -> dict[str, float]:
        estimate, variance, labels = rows
        return model_scores(estimate, provisional(variance), labels, provisional.residuals)

    some, name = first_blocks(test_blocks, _MOST_PIXELS), _SPLIT_NAMES.get(split.kind)
    name, fewest = name or "held-out blocks", _fewest_dates(dataset, some, generator)
    found = {name: score(test), f"{name}, fewest slots": score(predict(some, fewest))}

    rows, blocks = validation, list(validation_blocks)
    if not apart:
        rows, blocks = np.concatenate([validation, test], 1), [*blocks, *test_blocks]
    positions, (estimate, variance, labels) = _positions(cache, blocks), rows
    calibration = calibrate(rows, positions[:, 0], start)
    standardised = (labels - estimate) / np.sqrt(calibration(variance))
    pixel, prior = blocks[0].patch.grid.pixel_width, earlier.correlation if earlier else None
    correlation = fit_correlation(standardised, positions, pixel, prior)
    return structs.replace(dataset.target, calibration=calibration, correlation=correlation), found


def _fewest_dates(
    dataset: LabelledDataset, blocks: Blocks, generator: Generator
) -> list[np.ndarray]:
    """Draw for each block as few dates as the model accepts."""
    cache, dates = dataset.cache, []
    for i, block in enumerate(blocks):
        slots, n_obs = len(block.patch.days), block.patch.load(cache, Part.N_OBS)
        # Where clouds are masked, a pixel fills only some of the slots that are kept.
        typical = np.median(n_obs[block.window][np.isfinite(block.labels(cache))])
        kept = round(slots * dataset.cached.min_slots / typical)
        dates.append(thin_dates(slots, kept, i % 2 == 1, generator))
    return dates


def _positions(cache: Cache, blocks: Blocks) -> np.ndarray:
    """Give each labelled pixel's block, row and column. Other sites and years lie far away."""
    found = []
    for block in blocks:
        patch, (rows, columns) = block.patch, np.nonzero(np.isfinite(block.labels(cache)))
        top, left = patch.grid[block.window].corner
        top, left = top + patch.site * _APART, left + patch.period * _APART
        found.append([np.full(len(rows), block.number), rows + top, columns + left])
    return np.concatenate(found, 1).T


class Seams(NamedTuple):
    """A window mapped whole and in quarters. ``distance`` is to the cuts, 0 without imagery."""

    whole: Mixture
    cut: Mixture
    distance: np.ndarray


def find_seams(predict: BlockPredictor, blocks: Blocks) -> list[Seams]:
    """Map the ground around the first two blocks, whole and cut into four."""
    tiles = [_tile_around(predict.cache, block) for block in blocks[:2]]
    if len(tiles) == 2 and np.array_equal(tiles[0].optical.values, tiles[1].optical.values):
        tiles.pop()
    return list(predict.map(partial(_cut_in_four, predict), tiles))


def needed_halo(
    seams: Sequence[Seams], full: int, calibrate: Callable[[np.ndarray], np.ndarray]
) -> int:
    """Reach one pixel past the last seam, or take the full halo if no window shows its end."""
    halo = 0
    for whole, cut, distance in seams:
        sigma = np.sqrt(calibrate(whole.variance))
        changes = np.abs([cut.mean - whole.mean, np.sqrt(calibrate(cut.variance)) - sigma])
        reach = int(distance[(changes > _WORST_SEAM * sigma).any(0)].max(initial=1))
        halo = max(halo, reach + 1 if reach + 2 <= distance.max() else full)
    return min(halo, full)


def _tile_around(cache: Cache, block: Block) -> InputTile:
    top, left = (
        max(min((span.start + span.stop - _SEAM_SIDE) // 2, size - _SEAM_SIDE), 0)
        for span, size in zip(block.window, block.patch.grid.shape, strict=True)
    )
    return block.patch.tile(cache, (slice(top, top + _SEAM_SIDE), slice(left, left + _SEAM_SIDE)))


def _cut_in_four(predict: BlockPredictor, tile: InputTile) -> Seams:
    def run(part: InputTile) -> np.ndarray:
        return predict.ensemble(part, (slice(0, part.shape[0]), slice(0, part.shape[1])))

    (height, width), outputs = tile.shape, run(tile)
    middle, whole = ((height + 1) // 2, (width + 1) // 2), predict.target.mixture(outputs)
    for window in product(spans(height, middle[0]), spans(width, middle[1])):
        outputs[:, :, *window] = run(tile[window])
    y, x = np.ogrid[:height, :width]
    distance = np.minimum(np.abs(y - middle[0] + 0.5), np.abs(x - middle[1] + 0.5)) + 0.5
    return Seams(whole, predict.target.mixture(outputs), distance * tile.optical.valid.any(0))


def tolerates_rounding(
    exact: BlockPredictor, rounded: list[BlockPredictor], blocks: Blocks, calibration: Calibration
) -> bool:
    """Say whether every kind of rounding stays within its share of the error budget."""
    estimate, variance, labels = exact(blocks)
    approximate = np.stack([predict(blocks)[0] for predict in rounded])
    error = np.abs(approximate - estimate) / np.sqrt(calibration(variance))
    mae, approximate_mae = np.abs(estimate - labels).mean(), np.abs(approximate - labels).mean(1)
    mean, worst = error.mean(1).max(), np.quantile(error, 0.999, 1).max()
    keeps_mae = np.abs(approximate_mae - mae).max() <= _MAE_CHANGE * mae
    return bool(mean <= _MEAN_ROUNDING and worst <= _WORST_ROUNDING and keeps_mae)
