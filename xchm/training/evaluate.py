"""Run an ensemble on held-out blocks, to calibrate it and to score it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from dask.system import CPU_COUNT

from xchm.core.windows import spans, widen
from xchm.engines.select import Ensemble
from xchm.model.spec import Spec, Target
from xchm.training.cache import Cache
from xchm.training.sampler import thin_dates
from xchm.training.split import Block, BlockSplit, first_blocks
from xchm.uncertainty.calibration import Calibration, Mixture, calibrate
from xchm.uncertainty.correlogram import Correlation, fit_correlation
from xchm.uncertainty.metrics import scores

Map = Callable[..., Iterable[Any]]
_MOST_PIXELS = 150_000
_APART = 10**8
_SCORED = {"random": "random tiles", "polygons": "test polygons"}

# The budget of precision="auto" is a mean of 0.02 σ, a 99.9th percentile of 0.15 σ and 0.5% of
# the MAE. Each short cut gets a share, with room for imagery unlike the sample.
_WORST_SEAM = 0.03
_MEAN_ROUNDING, _WORST_ROUNDING, _MAE_CHANGE = 0.01, 0.075, 0.0025
_SIDE = 56


@contextmanager
def threads() -> Iterator[Map]:
    pool = ThreadPoolExecutor(CPU_COUNT)
    try:
        yield pool.map
    finally:
        pool.shutdown(cancel_futures=True)


@dataclass(frozen=True, eq=False)
class BlockPredictor:
    cache: Cache
    ensemble: Ensemble
    target: Target
    halo: int
    map: Map = map

    def __call__(
        self, blocks: Sequence[Block], dates: Sequence[np.ndarray] | None = None
    ) -> np.ndarray:
        """Rows of estimate, raw variance and label, over the labelled pixels."""
        chosen = [slice(None)] * len(blocks) if dates is None else dates
        return np.concatenate(list(self.map(self._block, blocks, chosen)), 1)

    def _block(self, block: Block, dates: np.ndarray | slice) -> np.ndarray:
        patch, labels = block.patch, block.labels(self.cache)
        window, keep = widen(block.window, self.halo, patch.grid.shape)
        pixels = np.array(patch.pixels(self.cache)[:, :, *window][dates], order="C")
        mixture = self.target.mixture(self.ensemble(pixels, patch.days[dates], keep))
        return np.stack([mixture.mean, mixture.variance, labels])[:, np.isfinite(labels)]


def calibrate_and_score(
    predict: BlockPredictor,
    split: BlockSplit,
    min_slots: int,
    generator: np.random.Generator,
    earlier: Spec | None = None,
) -> tuple[Calibration, Correlation, dict[str, dict[str, float]]]:
    """Test blocks are scored before they join the calibration. A user's own never join it."""
    apart, name = split.keeps_test_apart, _SCORED.get(split.kind, "held-out blocks")
    validation_blocks = first_blocks(split.validation, _MOST_PIXELS)
    test_blocks = split.test if apart else first_blocks(split.test, _MOST_PIXELS)
    validation, test = predict(validation_blocks), predict(test_blocks)
    start = earlier.calibration if earlier else None
    provisional = calibrate(validation, _places(predict.cache, validation_blocks)[:, 0], start)

    def score(rows: np.ndarray) -> dict[str, float]:
        return scores(rows[0], provisional(rows[1]), rows[2], provisional.residuals)

    some, dates = first_blocks(test_blocks, _MOST_PIXELS), []
    for i, block in enumerate(some):
        slots, filled = len(block.patch.days), block.patch.load(predict.cache, "filled")
        # Where clouds are masked, a pixel fills only some of the slots that are kept.
        typical = np.median(filled[block.window][np.isfinite(block.labels(predict.cache))])
        dates.append(thin_dates(slots, round(slots * min_slots / typical), i % 2 == 1, generator))
    report = {name: score(test), f"{name}, fewest slots": score(predict(some, dates))}
    rows, blocks = validation, list(validation_blocks)
    if not apart:
        rows, blocks = np.concatenate([validation, test], 1), [*blocks, *test_blocks]
    places = _places(predict.cache, blocks)
    calibration = calibrate(rows, places[:, 0], start)
    standardised = (rows[2] - rows[0]) / np.sqrt(calibration(rows[1]))
    pixel = blocks[0].patch.grid.pixel_width
    correlation = fit_correlation(
        standardised, places, pixel, earlier.correlation if earlier else None
    )
    return calibration, correlation, report


def _places(cache: Cache, blocks: Sequence[Block]) -> np.ndarray:
    """Each labelled pixel's block, row and column. Other sites and years lie far away."""
    found = []
    for block in blocks:
        patch, (rows, columns) = block.patch, np.nonzero(np.isfinite(block.labels(cache)))
        top, left = patch.grid[block.window].corner
        place = np.full(len(rows), block.place)
        found.append(
            [place, rows + top + patch.site * _APART, columns + left + patch.period * _APART]
        )
    return np.concatenate(found, 1).T


class Seams(NamedTuple):
    """A window mapped whole and in quarters. ``distance`` is to the cuts, 0 without imagery."""

    whole: Mixture
    cut: Mixture
    distance: np.ndarray


def find_seams(
    cache: Cache, ensemble: Ensemble, target: Target, blocks: Sequence[Block], map: Map
) -> list[Seams]:
    windows = [_pixels_around(cache, block) for block in blocks[:2]]
    if len(windows) == 2 and np.array_equal(windows[0], windows[1]):
        windows.pop()
    days = [block.patch.days for block in blocks[: len(windows)]]
    return list(map(partial(_cut_in_four, ensemble, target), windows, days))


def needed_halo(
    seams: Sequence[Seams], full: int, calibrate: Callable[[np.ndarray], np.ndarray]
) -> int:
    """One pixel past the last seam, or the full halo if a window is too small to show its end."""
    halo = 0
    for whole, cut, distance in seams:
        sigma = np.sqrt(calibrate(whole.variance))
        changes = np.abs([cut.mean - whole.mean, np.sqrt(calibrate(cut.variance)) - sigma])
        reach = int(distance[(changes > _WORST_SEAM * sigma).any(0)].max(initial=1))
        halo = max(halo, reach + 1 if reach + 2 <= distance.max() else full)
    return min(halo, full)


def _pixels_around(cache: Cache, block: Block) -> np.ndarray:
    corner = [
        max(min((span.start + span.stop - _SIDE) // 2, size - _SIDE), 0)
        for span, size in zip(block.window, block.patch.grid.shape, strict=True)
    ]
    window = (slice(start, start + _SIDE) for start in corner)
    return np.array(block.patch.pixels(cache)[:, :, *window], order="C")


def _cut_in_four(ensemble: Ensemble, target: Target, pixels: np.ndarray, days: np.ndarray) -> Seams:
    height, width = pixels.shape[2:]
    middle = (height + 1) // 2, (width + 1) // 2

    def run(part: np.ndarray) -> np.ndarray:
        return ensemble(part, days, (slice(0, part.shape[2]), slice(0, part.shape[3])))

    outputs = run(pixels)
    whole = target.mixture(outputs)
    for window in product(spans(height, middle[0]), spans(width, middle[1])):
        outputs[:, :, *window] = run(pixels[:, :, *window])
    y, x = np.ogrid[:height, :width]
    distance = np.minimum(np.abs(y - middle[0] + 0.5), np.abs(x - middle[1] + 0.5)) + 0.5
    return Seams(whole, target.mixture(outputs), distance * pixels[:, 0].any(0))


def tolerates_rounding(
    exact: BlockPredictor,
    rounded: Sequence[BlockPredictor],
    blocks: Sequence[Block],
    calibration: Calibration,
) -> bool:
    estimate, variance, labels = exact(blocks)
    approximate = np.stack([predict(blocks)[0] for predict in rounded])
    error = np.abs(approximate - estimate) / np.sqrt(calibration(variance))
    mae, approximate_mae = np.abs(estimate - labels).mean(), np.abs(approximate - labels).mean(1)
    return bool(
        error.mean(1).max() <= _MEAN_ROUNDING
        and np.quantile(error, 0.999, 1).max() <= _WORST_ROUNDING
        and np.abs(approximate_mae - mae).max() <= _MAE_CHANGE * mae
    )
