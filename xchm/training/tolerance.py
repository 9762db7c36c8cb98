"""Measure which short cuts a trained ensemble tolerates, in units of its own σ."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import product
from typing import NamedTuple

import numpy as np

from xchm.grid import spans
from xchm.model import Target
from xchm.networks.architectures import Ensemble
from xchm.training.blocks import Block
from xchm.training.cache import Cache
from xchm.training.holdout import Map, Predictor
from xchm.uncertainty.calibration import Calibration
from xchm.uncertainty.mixture import Mixture

# The budget of precision="auto" is a mean of 0.02 σ, a 99.9th percentile of 0.15 σ and 0.5% of
# the MAE. Each short cut gets a share, with room for imagery unlike the sample.
_WORST_SEAM = 0.03
_MEAN_ROUNDING, _WORST_ROUNDING, _MAE_CHANGE = 0.01, 0.075, 0.0025
_SIDE = 56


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
    exact: Predictor,
    rounded: Sequence[Predictor],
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
