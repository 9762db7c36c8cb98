"""How alike the errors of two pixels are, by their distance."""

import msgspec
import numpy as np

from xchm.uncertainty.calibration import data_weight

EVERYWHERE = 1e12  # The range of an error that a whole map shares.
_RANGES = np.array([0, 1.5, 4, 12, 36, 108])  # In pixels.
# Where labels are too sparse to show it, errors are taken to be well correlated.
_PRIOR = np.array([0, 0, 0.3, 0.3, 0.2, 0.1, 0.1])
_PRIOR_PAIRS, _PRIOR_BLOCKS = 10, 3  # What that assumption is worth.
_FEWEST_DEGREES = 4
_MOST_ANCHORS = 12_000  # Pixels whose pairs are counted.
_DISTANCES = np.unique(np.rint(np.geomspace(1, 512, 25)))


class Correlation(msgspec.Struct, frozen=True):
    """The sum of ``shares`` × exp(-d / ``ranges``), where d is metres east plus metres north.

    With that distance, a stand's variance is a recursive filter. A range of 0 is noise.
    It was learnt on so many ``blocks``.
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
        """By what factor each part falls over each distance."""
        return _decays(metres, np.array(self.ranges))

    def __call__(self, metres: np.ndarray) -> np.ndarray:
        return self.decays(metres) @ np.array(self.shares)

    def t_quantile(self, level: float) -> float:
        """The standard errors each side of a mean. Student's t, as they rest on few blocks."""
        from scipy.special import stdtrit

        return float(stdtrit(max(self.blocks - 1, _FEWEST_DEGREES), (1 + level) / 2))


def _decays(distances: np.ndarray, ranges: np.ndarray) -> np.ndarray:
    return np.exp(-np.divide.outer(distances, ranges.clip(min=1e-9)))


def fit_correlation(
    standardised: np.ndarray, places: np.ndarray, pixel: float, earlier: Correlation | None = None
) -> Correlation:
    """From held-out pixels' errors over σ. ``places`` are their block, row and column.

    Errors are not centred: a bias is an error that all pixels share. No few blocks can rule one
    out, so that part is at least the variance of their mean.
    """
    from scipy.optimize import nnls

    z = standardised.clip(-4, 4).astype(np.float64)
    z /= np.sqrt(np.mean(z**2)) or 1
    ranges = np.append(_RANGES, EVERYWHERE / pixel)
    products, pairs, distances = _products(z, places[:, 1:])
    basis = _decays(distances, ranges)
    prior = earlier(distances * pixel) if earlier else basis @ _PRIOR
    found = (products + _PRIOR_PAIRS * prior) / (pairs + _PRIOR_PAIRS)
    # Few small blocks understate the correlation.
    blocks, count = np.unique(places[:, 0], return_inverse=True)[1], len(np.unique(places[:, 0]))
    weight = min(data_weight(blocks, earlier is not None), count / (count + _PRIOR_BLOCKS))
    found = prior + weight * (found - prior)
    shares = nnls(np.vstack([basis, np.full(len(ranges), 1e3)]), np.append(found, 1e3))[0]
    unknown = np.sum(np.bincount(blocks, z) ** 2) / len(z) ** 2
    shares[-1] = shared = min(max(shares[-1], unknown), 1)
    shares[:-1] *= (1 - shared) / (shares[:-1].sum() or 1)
    used = [tuple(values[shares > 1e-6].tolist()) for values in (ranges * pixel, shares)]
    return Correlation(used[0], used[1], float(count))


def _products(z: np.ndarray, positions: np.ndarray) -> tuple[np.ndarray, ...]:
    """By distance: the pairs' correlation times their number, that number, and the distance."""
    from xchm.uncertainty.kernels import sums_within

    some = np.random.default_rng(0).permutation(len(z))[:_MOST_ANCHORS]
    radii, powers = np.append(0, _DISTANCES).astype(np.int64), z[:, None] ** np.arange(3)
    rings = np.diff(sums_within(positions, powers, positions[some], radii), axis=0)
    # Each power of an anchor's error, with the power of its neighbours' that makes a square.
    squares = np.einsum("rak,ak->kr", rings, powers[some, ::-1])
    pairs, edges = rings[..., 0].sum(1), radii + 0.5
    return (
        2 * squares[1] * pairs / (squares[0] + squares[2]).clip(min=1e-9),
        pairs,
        (edges[:-1] + edges[1:]) / 2,
    )
