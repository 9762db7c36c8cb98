"""Turn the outputs of an ensemble into a variance and intervals that match the real errors."""

from itertools import pairwise
from typing import NamedTuple

import msgspec
import numpy as np

_PROBABILITIES = np.linspace(0, 1, 201)
_PIXELS_PER_BIN, _MOST_BINS = 250, 40  # For the variance.
_PIXELS_PER_GROUP, _MOST_GROUPS = 400, 6  # For the residuals' quantiles.
_POOLED_SHARE = 0.3  # A group covers few blocks, so its quantiles move towards those of all pixels.
_SAMPLES_PER_BLOCK = 25  # A block's errors are correlated, so they count as at most this many.
_GAUSSIAN_SAMPLES, _EARLIER_SAMPLES = 30, 300  # The weights of the two kinds of prior.
_PRIOR_PLOTS = 30  # With this many plots, the fitted slope of σ counts half.


class Mixture(NamedTuple):
    """An ensemble's mean, its members' mean variance, and the variance between their means."""

    mean: np.ndarray
    aleatoric: np.ndarray
    epistemic: np.ndarray

    @property
    def variance(self) -> np.ndarray:
        return self.aleatoric + self.epistemic


def mix(means: np.ndarray, log_variances: np.ndarray) -> Mixture:
    """Combine the members of an ensemble, which lie along the first axis.

    >>> [float(part) for part in mix(np.array([1.0, 3.0]), np.log([2.0, 4.0]))]
    [2.0, 3.0, 1.0]
    """
    return Mixture(means.mean(0), np.exp(log_variances).mean(0), means.var(0))


class Calibration(msgspec.Struct, frozen=True):
    """A rising function from ``raw`` to ``calibrated`` variance, and the errors' distribution."""

    raw: tuple[float, ...]
    calibrated: tuple[float, ...]
    residuals: Residuals

    def __post_init__(self) -> None:
        smallest = min([*self.raw, *self.calibrated], default=1)
        if len(self.raw) != len(self.calibrated) or smallest <= 0:
            raise ValueError("the calibration needs pairs of positive variances")
        for values in self.raw, self.calibrated:
            if not values or any(a > b for a, b in pairwise(values)):
                raise ValueError("the calibration's values must rise")

    def __call__(self, variance: np.ndarray) -> np.ndarray:
        return _interpolate_ratio(variance, self.raw, self.calibrated)

    def undo(self, variance: np.ndarray) -> np.ndarray:
        """Give the raw variance that a calibrated one came from."""
        return _interpolate_ratio(variance, self.calibrated, self.raw)


def calibrate(
    rows: np.ndarray, blocks: np.ndarray, earlier: Calibration | None = None
) -> Calibration:
    """Fit an isotonic regression of squared error on variance, on held-out pixels.

    ``rows`` are the pixels' estimates, raw variances and labels. The result departs from the
    ``earlier`` calibration, or from none, only as far as the evidence of the ``blocks`` supports.
    The paper matches σ to the mean absolute error instead, which makes a Gaussian's σ 20% too
    small.
    """
    from sklearn.isotonic import IsotonicRegression

    estimate, raw, labels = rows.astype(np.float64)
    start = earlier or Calibration((1.0,), (1.0,), Residuals.gaussian())
    variance, squared = start(raw), np.square(labels - estimate)
    numbers = np.unique(blocks, return_inverse=True)[1]
    count = int(numbers.max()) + 1
    # Bin the pixels first. Otherwise the most certain one alone would set the smallest variance.
    bins = np.array_split(np.argsort(raw), np.clip(len(raw) // _PIXELS_PER_BIN, 1, _MOST_BINS))
    predicted = np.array([variance[pixels].mean() for pixels in bins])
    found = np.array([squared[pixels].mean() for pixels in bins])
    ratios = (squared[pixels] / mean for pixels, mean in zip(bins, predicted, strict=True))
    measured, shrunk = _variance_ratio(np.concatenate(list(ratios)), numbers[np.concatenate(bins)])
    curve = np.maximum.accumulate(IsotonicRegression().fit_transform(predicted, found)) / measured
    # Shrink the curve: bare ground may have no error in a few blocks, but it has some elsewhere.
    curve = predicted + 0.9 * count / (count + 3) * (curve - predicted)
    knots = np.unique([*start.undo(predicted), *(start.raw if earlier else ())])
    knots = knots[np.unique(np.linspace(0, len(knots) - 1, 2 * _MOST_BINS).astype(int))]
    values = np.maximum.accumulate(shrunk * _interpolate_ratio(start(knots), predicted, curve))
    standardised = (labels - estimate) / np.sqrt(_interpolate_ratio(raw, knots, values))
    residuals = fit_residuals(estimate, standardised, count)
    residuals = residuals.blended(start.residuals, data_weight(blocks, earlier is not None))
    return Calibration(tuple(knots.tolist()), tuple(values.tolist()), residuals)


def data_weight(blocks: np.ndarray, has_earlier: bool) -> float:
    """Give the weight of some pixels against the prior, from the number of each one's block."""
    samples = np.minimum(np.unique(blocks, return_counts=True)[1], _SAMPLES_PER_BLOCK).sum()
    return float(samples / (samples + (_EARLIER_SAMPLES if has_earlier else _GAUSSIAN_SAMPLES)))


def _variance_ratio(ratios: np.ndarray, numbers: np.ndarray) -> tuple[float, float]:
    """Give the mean ratio of squared error to variance, and that mean shrunk towards 1.

    The shrinkage is James and Stein's. Its noise comes from the spread between blocks, whose
    ``numbers`` are given for each pixel.
    """
    mean, sizes = max(float(ratios.mean()), 1e-6), np.bincount(numbers)
    excess = (np.bincount(numbers, ratios) / mean - sizes) / len(ratios)
    noise = max(np.sum(excess**2) * len(sizes) / max(len(sizes) - 1, 1), 2 / len(ratios))
    log = np.log(mean)
    return mean, float(np.exp(log * max(1 - noise / max(log**2, 1e-12), 0)))


def _interpolate_ratio(variance: np.ndarray, knots: object, values: object) -> np.ndarray:
    """Interpolate between knots. Beyond them the ratio is kept, so a large variance stays large."""
    start, end = np.log(np.array([knots, values]))
    return variance * np.exp(np.interp(np.log(variance), start, end - start))


class Residuals(msgspec.Struct, frozen=True):
    """The quantiles of (reference - estimate) / σ at each of a few ``estimates``.

    Their probabilities run evenly from 0 to 1. They depend on the estimate because errors are
    peaked on bare ground, skewed upwards in young stands, and nearly Gaussian in old stands.
    """

    estimates: tuple[float, ...]
    quantiles: tuple[tuple[float, ...], ...]

    def __post_init__(self) -> None:
        sizes = {len(row) for row in self.quantiles}
        if len(self.estimates) != len(self.quantiles) or len(sizes) != 1 or min(sizes) < 2:
            raise ValueError("the residuals need a row of quantiles for each estimate")
        if not all((np.diff(rising) >= 0).all() for rising in (self.estimates, self.quantiles)):
            raise ValueError("the residuals' estimates and quantiles must rise")

    @classmethod
    def of(cls, estimates: np.ndarray, quantiles: np.ndarray) -> Residuals:
        rows = np.maximum.accumulate(np.atleast_2d(quantiles).round(5), 1)
        return cls(tuple(np.array(estimates, float).tolist()), tuple(map(tuple, rows.tolist())))

    @classmethod
    def gaussian(cls) -> Residuals:
        from scipy.special import ndtri

        return cls.of(np.zeros(1), ndtri(_PROBABILITIES.clip(1e-4, 1 - 1e-4)))

    def factors(self, level: float) -> np.ndarray:
        """Give the multiples of σ that enclose ``level`` of the errors, as (side, estimate)."""
        low, high = self._at(np.array([1 - level, 1 + level]) / 2).T
        return np.array([low.clip(max=0), high.clip(min=0)])

    def minus(self, other: Residuals) -> Residuals:
        """Give the residuals of the standardised difference of two independent errors."""
        middles = (_PROBABILITIES[1:] + _PROBABILITIES[:-1]) / 2
        differences = np.subtract.outer(self._at(middles), other._at(middles)) / 2**0.5
        return Residuals.of(np.zeros(1), np.quantile(differences, _PROBABILITIES))

    def blended(self, other: Residuals, own_share: float) -> Residuals:
        """Give a weighted mean of these quantiles and the other's."""
        estimates = np.array(max(self.estimates, other.estimates, key=len))
        own, others = (
            np.array([np.interp(estimates, r.estimates, c) for c in r._at(_PROBABILITIES).T]).T
            for r in (self, other)
        )
        return Residuals.of(estimates, others + own_share * (own - others))

    def _at(self, probabilities: np.ndarray) -> np.ndarray:
        stored = np.linspace(0, 1, len(self.quantiles[0]))
        return np.array([np.interp(probabilities, stored, row) for row in self.quantiles])


def fit_residuals(estimate: np.ndarray, standardised: np.ndarray, blocks: int) -> Residuals:
    """Find the quantiles of standardised errors, in groups of pixels with similar estimates."""
    count = int(np.clip(len(estimate) // _PIXELS_PER_GROUP, 1, _MOST_GROUPS))
    edges = np.quantile(estimate, np.arange(1, count) / count)
    group = np.searchsorted(edges, estimate)  # Equal estimates, such as zeros, stay together.
    members, wide = [group == number for number in np.unique(group)], _widened(blocks)
    own = np.array([np.quantile(standardised[chosen], wide) for chosen in members])
    quantiles = own + _POOLED_SHARE * (np.quantile(standardised, wide) - own)
    return Residuals.of(np.array([np.median(estimate[chosen]) for chosen in members]), quantiles)


def _widened(blocks: int) -> np.ndarray:
    """Widen the probabilities, because a new place may differ from the few held-out blocks.

    Each block counts as one sample. Conformal prediction raises the level by (n + 1) / n for n
    samples. We at most halve the tails, or high levels would depend on the single worst pixel.
    """
    level = np.abs(2 * _PROBABILITIES - 1)
    raised = np.minimum(level * (blocks + 1) / blocks, (1 + level) / 2)
    return 0.5 + np.sign(_PROBABILITIES - 0.5) * raised / 2


class Spread(msgspec.Struct, frozen=True):
    """The σ at a few rising ``estimates``. It is linear between them, and constant beyond."""

    estimates: tuple[float, ...]
    sigmas: tuple[float, ...]

    def __post_init__(self) -> None:
        if len(self.estimates) != len(self.sigmas) or min(self.sigmas, default=0) <= 0:
            raise ValueError("the spread needs a positive σ for each estimate")

    def __call__(self, estimate: np.ndarray) -> np.ndarray:
        """Give the variance of each estimate."""
        return np.interp(estimate, self.estimates, self.sigmas) ** 2


def fit_spread(estimate: np.ndarray, errors: np.ndarray) -> Spread:
    """Fit σ as a line in the estimate. With few plots, the line stays nearly flat."""
    from scipy.optimize import nnls

    ends, sizes = np.array([estimate.min(), estimate.max()], float), np.abs(errors) + 1e-12
    share = (estimate - ends[0]) / (np.ptp(ends) or 1)
    line = nnls(np.stack([1 - share, share], 1), sizes)[0]
    line += (sizes.mean() - line) * _PRIOR_PLOTS / (_PRIOR_PLOTS + len(sizes))
    line *= np.sqrt(np.mean((sizes / np.interp(share, [0, 1], line)) ** 2))
    return Spread(tuple(ends.tolist()), tuple(line.tolist()))
