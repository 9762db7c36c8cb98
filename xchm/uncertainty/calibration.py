"""From the ensemble's variance to the error that it really makes."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

import msgspec
import numpy as np

_PIXELS_A_BIN = 250
_MOST_BINS = 40
_QUANTILES = 401
_SHRINKAGE = 0.2


class Calibration(msgspec.Struct, frozen=True):
    """A rising map from ``raw`` to ``calibrated`` variance, and what is left of the errors.

    ``residual_quantiles`` are those of (reference - estimate) / σ, evenly spaced from 0 to 1.
    """

    raw: tuple[float, ...]
    calibrated: tuple[float, ...]
    residual_quantiles: tuple[float, ...]

    def __post_init__(self) -> None:
        if len(self.raw) != len(self.calibrated) or min(*self.raw, *self.calibrated, 1, 1) <= 0:
            raise ValueError("the calibration needs pairs of positive variances")
        for values in self.raw, self.calibrated, self.residual_quantiles:
            if not values or any(a > b for a, b in pairwise(values)):
                raise ValueError("the calibration's values must rise")

    def __call__(self, variance: np.ndarray) -> np.ndarray:
        """Past the fitted range the ratio holds, so that strange imagery still gets wide bars."""
        log_ratio = np.log(self.calibrated) - np.log(self.raw)
        return variance * np.exp(np.interp(np.log(variance), np.log(self.raw), log_ratio))


def calibrate(variance: np.ndarray, residual: np.ndarray, blocks: int) -> Calibration:
    """Fit an isotonic map from variance to squared error, on pixels of held-out ``blocks``.

    The paper matches σ to the mean absolute error, which makes a Gaussian's σ 20% too small.
    Pixels are pooled first: alone, the most certain one would set the smallest variance.
    """
    from sklearn.isotonic import IsotonicRegression

    variance, residual = variance.astype(np.float64), residual.astype(np.float64)
    count = int(np.clip(len(variance) // _PIXELS_A_BIN, 1, _MOST_BINS))
    bins = np.array_split(np.argsort(variance), count)
    raw = np.array([variance[pixels].mean() for pixels in bins])
    squared = np.array([np.square(residual[pixels]).mean() for pixels in bins])
    # Bare ground may have no error at all in a few blocks, which it can't keep up elsewhere.
    squared += _SHRINKAGE * (raw * np.mean(squared / raw) - squared)
    isotonic = IsotonicRegression(y_min=1e-6 * raw[0]).fit(raw, squared)
    knots = tuple(raw.tolist()), tuple(np.maximum.accumulate(isotonic.predict(raw)).tolist())
    standardised = residual / np.sqrt(Calibration(*knots, (0.0,))(variance))
    quantiles = np.quantile(standardised, _widened(np.linspace(0, 1, _QUANTILES), blocks))
    return Calibration(*knots, tuple(quantiles.tolist()))


def _widened(probabilities: np.ndarray, blocks: int) -> np.ndarray:
    """Allow for a new place being unlike the few held out: a block's errors are one sample.

    Conformal prediction raises the level by (n + 1) / n for n samples. We stop at halving the
    tails, or high levels would rest on the single worst pixel.
    """
    level = np.abs(2 * probabilities - 1)
    raised = np.minimum(level * (blocks + 1) / blocks, (1 + level) / 2)
    return 0.5 + np.sign(probabilities - 0.5) * raised / 2


def interval_factors(residual_quantiles: Sequence[float], level: float) -> tuple[float, float]:
    """The multiples of σ, one each side of the estimate, that hold ``level`` of the errors."""
    grid = np.linspace(0, 1, len(residual_quantiles))
    low, high = np.interp([(1 - level) / 2, (1 + level) / 2], grid, residual_quantiles)
    return min(float(low), 0.0), max(float(high), 0.0)
