"""Run an ensemble on held-out blocks, to calibrate it and to score it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xchm.grid import widen
from xchm.model import Target
from xchm.networks.ensemble import Ensemble
from xchm.training.batches import thin_dates
from xchm.training.split import Block, Split
from xchm.uncertainty.calibration import Calibration, calibrate
from xchm.uncertainty.metrics import scores

Map = Callable[..., Iterable[Any]]
_MOST_PIXELS = 100_000


def first_blocks(blocks: Sequence[Block], pixels: int) -> Sequence[Block]:
    """Enough of the (shuffled) blocks to cover this many pixels."""
    covered = np.cumsum([block.labels.size for block in blocks])
    return blocks[: int(np.searchsorted(covered, pixels)) + 1]


@dataclass(frozen=True, eq=False)
class Predictor:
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
        window, keep = widen(block.window, self.halo, block.site.labels.shape)
        mixture = self.target.mixture(self.ensemble(block.site.pixels[dates, :, *window], keep))
        rows = np.stack([mixture.mean, mixture.variance, block.labels])
        return rows[:, np.isfinite(block.labels)]


def calibrate_and_score(
    predict: Predictor, split: Split, min_slots: int, generator: np.random.Generator
) -> tuple[Calibration, dict[str, dict[str, float]]]:
    """The test blocks are scored before they join the calibration, so that scores don't flatter."""
    validation_blocks = first_blocks(split.validation, _MOST_PIXELS)
    test_blocks = first_blocks(split.test, _MOST_PIXELS)
    validation, test = predict(validation_blocks), predict(test_blocks)
    provisional = _calibrate(validation, validation_blocks)

    def score(rows: np.ndarray) -> dict[str, float]:
        return scores(rows[0], provisional(rows[1]), rows[2], provisional.residual_quantiles)

    report = {"held-out blocks": score(test)}
    dates = []
    for i, block in enumerate(test_blocks):
        slots = len(block.site.pixels)
        # Where clouds are masked, a pixel fills only some of the slots that are kept.
        filled = np.count_nonzero(block.site.pixels[:, 0, *block.window], axis=0)
        typical = np.median(filled[np.isfinite(block.labels)])
        dates.append(thin_dates(slots, round(slots * min_slots / typical), i % 2 == 1, generator))
    report["held-out blocks, fewest slots"] = score(predict(test_blocks, dates))
    both = np.concatenate([validation, test], 1)
    return _calibrate(both, [*validation_blocks, *test_blocks]), report


def _calibrate(rows: np.ndarray, blocks: Sequence[Block]) -> Calibration:
    return calibrate(rows[1], rows[2] - rows[0], len(blocks))
