"""Run an ensemble on held-out blocks, to calibrate it and to score it."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from dask.system import CPU_COUNT

from xchm.grid import widen
from xchm.model import Spec, Target
from xchm.networks.architectures import Ensemble
from xchm.training.batches import thin_dates
from xchm.training.blocks import Block, first_blocks
from xchm.training.cache import Cache
from xchm.training.split import Split
from xchm.uncertainty.calibration import Calibration, calibrate
from xchm.uncertainty.correlation import Correlation, fit_correlation
from xchm.uncertainty.metrics import scores

Map = Callable[..., Iterable[Any]]
_MOST_PIXELS = 150_000
_APART = 10**8
_SCORED = {"random": "random tiles", "polygons": "test polygons"}


@contextmanager
def threads() -> Iterator[Map]:
    pool = ThreadPoolExecutor(CPU_COUNT)
    try:
        yield pool.map
    finally:
        pool.shutdown(cancel_futures=True)


@dataclass(frozen=True, eq=False)
class Predictor:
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
    predict: Predictor,
    split: Split,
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
