"""Model how the correlation between two pixels' errors falls with their distance."""

import msgspec
import numpy as np

from xchm.uncertainty.calibration import data_weight

EVERYWHERE = 1e12  # The range of an error that a whole map shares.
_RANGES = np.array([0, 1.5, 4, 12, 36, 108])  # In pixels.
# Where labels are too sparse to show it, errors are taken to be well correlated.
_PRIOR = np.array([0, 0, 0.3, 0.3, 0.2, 0.1, 0.1])
_PRIOR_PAIRS, _PRIOR_BLOCKS = 10, 3  # The weight of that prior.
_FEWEST_DEGREES = 4
_MOST_ANCHORS = 12_000  # Only pairs with one of these randomly chosen pixels are counted.
_DISTANCES = np.unique(np.rint(np.geomspace(1, 512, 25)))


class Correlation(msgspec.Struct, frozen=True):
    """The sum of the terms ``shares`` × exp(-d / ``ranges``), fitted on a number of ``blocks``.

    The distance d is metres east plus metres north. With that distance, a recursive filter gives
    a stand's variance. A term with a range of 0 is uncorrelated noise.
    """

    ranges: tuple[float, ...]
    shares: tuple[float, ...]
    blocks: float

    def __post_init__(self) -> None:
        values = np.array([*self.ranges, *self.shares])
        if len(self.ranges) != len(self.shares) or len(values) > 32 or not (values >= 0).all():
            raise ValueError("the correlation needs up to 16 pairs of a range and a share")
        if abs(sum(self.shares) - 1) > 1e-3 or not self.blocks >= 1:
            raise ValueError("the correlation needs a block, and shares that add up to 1")

    def decays(self, metres: np.ndarray) -> np.ndarray:
        """Give the factor by which each term falls over each distance."""
        return _decays(metres, np.array(self.ranges))

    def __call__(self, metres: np.ndarray) -> np.ndarray:
        return self.decays(metres) @ np.array(self.shares)

    def t_quantile(self, level: float) -> float:
        """Give an interval's half-width in standard errors. Few blocks call for Student's t."""
        from scipy.special import stdtrit

        return float(stdtrit(max(self.blocks - 1, _FEWEST_DEGREES), (1 + level) / 2))


def fit_correlation(
    standardised: np.ndarray, places: np.ndarray, pixel: float, earlier: Correlation | None = None
) -> Correlation:
    """Fit the correlation to held-out errors over σ. ``places`` are their block, row and column.

    The errors are not centred, because a bias is an error that all pixels share. A few blocks can't
    rule out a bias, so its term is at least the variance of their mean.
    """
    from scipy.optimize import nnls

    z = standardised.clip(-4, 4).astype(np.float64)
    z /= np.sqrt(np.mean(z**2)) or 1
    ranges = np.append(_RANGES, EVERYWHERE / pixel)
    products, pairs, distances = _products(z, places[:, 1:])
    basis = _decays(distances, ranges)
    prior = earlier(distances * pixel) if earlier else basis @ _PRIOR
    found = (products + _PRIOR_PAIRS * prior) / (pairs + _PRIOR_PAIRS)
    # A few small blocks understate the correlation, so stay nearer to the prior with those.
    numbers, blocks = np.unique(places[:, 0], return_inverse=True)
    count = len(numbers)
    weight = min(data_weight(blocks, earlier is not None), count / (count + _PRIOR_BLOCKS))
    found = prior + weight * (found - prior)
    # The extra row makes the shares add up to 1. The last share is that of the common bias.
    shares = nnls(np.vstack([basis, np.full(len(ranges), 1e3)]), np.append(found, 1e3))[0]
    least_bias = np.sum(np.bincount(blocks, z) ** 2) / len(z) ** 2
    shares[-1] = bias = min(max(shares[-1], least_bias), 1)
    shares[:-1] *= (1 - bias) / (shares[:-1].sum() or 1)
    used = shares > 1e-6
    metres = ranges[used] * pixel
    return Correlation(tuple(metres.tolist()), tuple(shares[used].tolist()), float(count))


def _products(z: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, ...]:
    """Give each ring's correlation × its number of pairs, that number, and its radius."""
    from xchm.uncertainty.kernels import sums_within

    anchors = np.random.default_rng(0).permutation(len(z))[:_MOST_ANCHORS]
    radii, powers = np.append(0, _DISTANCES).astype(np.int64), z[:, None] ** np.arange(3)
    rings = np.diff(sums_within(positions, powers, positions[anchors], radii), axis=0)
    # Over each ring's pairs, sum anchor², anchor × neighbour, and neighbour².
    own, cross, other = np.einsum("rak,ak->kr", rings, powers[anchors, ::-1])
    pairs, edges = rings[..., 0].sum(1), radii + 0.5
    return 2 * cross * pairs / (own + other).clip(min=1e-9), pairs, (edges[:-1] + edges[1:]) / 2


def _decays(distances: np.ndarray, ranges: np.ndarray) -> np.ndarray:
    return np.exp(-np.divide.outer(distances, ranges.clip(min=1e-9)))
