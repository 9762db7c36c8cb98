"""From the ensemble's variance to the error that it really makes."""

from itertools import pairwise

import msgspec
import numpy as np

from xchm.uncertainty.residuals import Residuals, fit_residuals

_PIXELS_A_BIN = 250
_MOST_BINS = 40
_SAMPLES_A_BLOCK = 25  # A block's pixels err alike, and count for no more than this many.
# The samples that a Gaussian is worth, and an earlier calibration.
_GAUSSIAN_WORTH, _EARLIER_WORTH = 30, 300


class Calibration(msgspec.Struct, frozen=True):
    """A rising map from ``raw`` to ``calibrated`` variance, and what is left of the errors."""

    raw: tuple[float, ...]
    calibrated: tuple[float, ...]
    residuals: Residuals

    def __post_init__(self) -> None:
        if len(self.raw) != len(self.calibrated) or min(*self.raw, *self.calibrated, 1, 1) <= 0:
            raise ValueError("the calibration needs pairs of positive variances")
        for values in self.raw, self.calibrated:
            if not values or any(a > b for a, b in pairwise(values)):
                raise ValueError("the calibration's values must rise")

    def __call__(self, variance: np.ndarray) -> np.ndarray:
        return _follow(variance, self.raw, self.calibrated)

    def undo(self, variance: np.ndarray) -> np.ndarray:
        return _follow(variance, self.calibrated, self.raw)


def _follow(variance: np.ndarray, knots: object, values: object) -> np.ndarray:
    """Past the knots the ratio holds, so that strange imagery still gets wide bars."""
    start, end = np.log(np.array([knots, values]))
    return variance * np.exp(np.interp(np.log(variance), start, end - start))


def trust(blocks: np.ndarray, has_earlier: bool) -> float:
    """The weight of these pixels, by their blocks' numbers, against what was known before."""
    samples = np.minimum(np.unique(blocks, return_counts=True)[1], _SAMPLES_A_BLOCK).sum()
    return float(samples / (samples + (_EARLIER_WORTH if has_earlier else _GAUSSIAN_WORTH)))


def calibrate(
    rows: np.ndarray, blocks: np.ndarray, earlier: Calibration | None = None
) -> Calibration:
    """Fit an isotonic map from variance to squared error, on held-out pixels.

    ``rows`` are their estimate, raw variance and label. It moves from the ``earlier`` calibration,
    or from none, only as far as their ``blocks`` bear out. The paper matches σ to the mean
    absolute error, which makes a Gaussian's σ 20% too small.
    """
    from sklearn.isotonic import IsotonicRegression

    estimate, raw, labels = rows.astype(np.float64)
    start = earlier or Calibration((1.0,), (1.0,), Residuals.gaussian())
    variance, squared = start(raw), np.square(labels - estimate)
    numbers = np.unique(blocks, return_inverse=True)[1]
    count = int(numbers.max()) + 1
    # Pixels are pooled first: alone, the most certain one would set the smallest variance.
    bins = np.array_split(np.argsort(raw), np.clip(len(raw) // _PIXELS_A_BIN, 1, _MOST_BINS))
    claimed, found = (np.array([v[pixels].mean() for pixels in bins]) for v in (variance, squared))
    ratios = (squared[pixels] / mean for pixels, mean in zip(bins, claimed, strict=True))
    measured, supported = _scales(np.concatenate(list(ratios)), numbers[np.concatenate(bins)])
    curve = np.maximum.accumulate(IsotonicRegression().fit_transform(claimed, found)) / measured
    # Bare ground may have no error at all in a few blocks, which it can't keep up elsewhere.
    curve = claimed + 0.9 * count / (count + 3) * (curve - claimed)
    knots = np.unique([*start.undo(claimed), *(start.raw if earlier else ())])
    knots = knots[np.unique(np.linspace(0, len(knots) - 1, 2 * _MOST_BINS).astype(int))]
    values = np.maximum.accumulate(supported * _follow(start(knots), claimed, curve))
    standardised = (labels - estimate) / np.sqrt(_follow(raw, knots, values))
    residuals = fit_residuals(estimate, standardised, count)
    residuals = residuals.blended(start.residuals, trust(blocks, earlier is not None))
    return Calibration(tuple(knots.tolist()), tuple(values.tolist()), residuals)


def _scales(ratios: np.ndarray, numbers: np.ndarray) -> tuple[float, float]:
    """The mean of squared error over variance, and what is left of it beyond its own noise.

    That is James and Stein's estimate, with the noise taken from the spread between blocks.
    """
    mean, sizes = max(float(ratios.mean()), 1e-6), np.bincount(numbers)
    excess = (np.bincount(numbers, ratios) / mean - sizes) / len(ratios)
    noise = max(np.sum(excess**2) * len(sizes) / max(len(sizes) - 1, 1), 2 / len(ratios))
    log = np.log(mean)
    return mean, float(np.exp(log * max(1 - noise / max(log**2, 1e-12), 0)))
