"""The shape of the errors that are left after calibration. Intervals come from it."""

import msgspec
import numpy as np

_PROBABILITIES = np.linspace(0, 1, 201)
_PIXELS_A_GROUP, _MOST_GROUPS = 400, 6
_POOLED_SHARE = 0.3  # A group lies in fewer blocks than all, so it leans on the others.


class Residuals(msgspec.Struct, frozen=True):
    """Quantiles of (reference - estimate) / σ, evenly from 0 to 1, at each of some ``estimates``.

    Errors are peaked on bare ground, skewed upwards in young stands and nearly Gaussian in old.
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
        """The multiples of σ that hold ``level`` of the errors, as (below or above, estimate)."""
        low, high = self._at(np.array([1 - level, 1 + level]) / 2).T
        return np.array([low.clip(max=0), high.clip(min=0)])

    def less(self, other: Residuals) -> Residuals:
        """Of the standardised difference of two independent errors."""
        middles = (_PROBABILITIES[1:] + _PROBABILITIES[:-1]) / 2
        differences = np.subtract.outer(self._at(middles), other._at(middles)) / 2**0.5
        return Residuals.of(np.zeros(1), np.quantile(differences, _PROBABILITIES))

    def blended(self, other: Residuals, own_share: float) -> Residuals:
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
    count = int(np.clip(len(estimate) // _PIXELS_A_GROUP, 1, _MOST_GROUPS))
    edges = np.quantile(estimate, np.arange(1, count) / count)
    group = np.searchsorted(edges, estimate)  # Equal estimates, such as zeros, stay together.
    members, wide = [group == number for number in np.unique(group)], _widened(blocks)
    own = np.array([np.quantile(standardised[chosen], wide) for chosen in members])
    quantiles = own + _POOLED_SHARE * (np.quantile(standardised, wide) - own)
    return Residuals.of(np.array([np.median(estimate[chosen]) for chosen in members]), quantiles)


def _widened(blocks: int) -> np.ndarray:
    """Allow for a new place being unlike the few held out: a block's errors are one sample.

    Conformal prediction raises the level by (n + 1) / n for n samples. We stop at halving the
    tails, or high levels would rest on the single worst pixel.
    """
    level = np.abs(2 * _PROBABILITIES - 1)
    raised = np.minimum(level * (blocks + 1) / blocks, (1 + level) / 2)
    return 0.5 + np.sign(_PROBABILITIES - 0.5) * raised / 2
