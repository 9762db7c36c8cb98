"""Measure which short cuts a trained ensemble tolerates, in units of its own σ."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product

import numpy as np

from xchm.grid import spans
from xchm.model import Target
from xchm.networks.convlstm import receptive_radius
from xchm.networks.ensemble import Ensemble
from xchm.training.holdout import Map, Predictor
from xchm.training.split import Block
from xchm.uncertainty.calibration import Calibration

# The budget of precision="auto" is a mean of 0.02 σ, a 99.9th percentile of 0.15 σ and 0.5% of
# the MAE. Each short cut gets a share, with room for imagery unlike the sample.
_WORST_SEAM = 0.03
_MEAN_ROUNDING, _WORST_ROUNDING, _MAE_CHANGE = 0.01, 0.075, 0.0025
_SIDE = 56


def measure_halo(
    ensemble: Ensemble, target: Target, blocks: Sequence[Block], slots: int, map: Map
) -> int:
    """Cut windows into quarters, and see how far from the cuts the map changes."""
    full = receptive_radius(slots)
    windows = [_pixels_around(block) for block in blocks[:2]]
    if len(windows) == 2 and np.array_equal(windows[0], windows[1]):
        windows.pop()
    reaches = map(lambda pixels: _reach_of_seams(ensemble, target, pixels), windows)
    return min(max(full if reach is None else reach + 1 for reach in reaches), full)


def _pixels_around(block: Block) -> np.ndarray:
    corner = [
        max(min((span.start + span.stop - _SIDE) // 2, size - _SIDE), 0)
        for span, size in zip(block.window, block.site.labels.shape, strict=True)
    ]
    return block.site.pixels[:, :, *(slice(start, start + _SIDE) for start in corner)]


def _reach_of_seams(ensemble: Ensemble, target: Target, pixels: np.ndarray) -> int | None:
    """None if the window is too small to show where they end."""
    height, width = pixels.shape[2:]
    middle = (height + 1) // 2, (width + 1) // 2

    def run(part: np.ndarray) -> np.ndarray:
        return ensemble(part, (slice(0, part.shape[2]), slice(0, part.shape[3])))

    outputs = run(pixels)
    whole = target.mixture(outputs)
    for window in product(spans(height, middle[0]), spans(width, middle[1])):
        outputs[:, :, *window] = run(pixels[:, :, *window])
    cut = target.mixture(outputs)
    sigma = np.sqrt(whole.variance)
    error = np.maximum(np.abs(cut.mean - whole.mean), np.abs(np.sqrt(cut.variance) - sigma)) / sigma
    y, x = np.ogrid[:height, :width]
    distance = np.minimum(np.abs(y - middle[0] + 0.5), np.abs(x - middle[1] + 0.5)) + 0.5
    reach = int(distance[error > _WORST_SEAM].max(initial=1))
    return reach if reach + 2 <= distance[pixels[:, 0].any(0)].max(initial=0) else None


def tolerates_rounding(
    exact: Predictor, rounded: Predictor, blocks: Sequence[Block], calibration: Calibration
) -> bool:
    (estimate, variance, labels), approximate = exact(blocks), rounded(blocks)[0]
    error = np.abs(approximate - estimate) / np.sqrt(calibration(variance))
    mae, approximate_mae = np.abs(estimate - labels).mean(), np.abs(approximate - labels).mean()
    return bool(
        error.mean() <= _MEAN_ROUNDING
        and np.quantile(error, 0.999) <= _WORST_ROUNDING
        and abs(approximate_mae - mae) <= _MAE_CHANGE * mae
    )
