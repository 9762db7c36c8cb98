"""Fill bins one tile at a time, even before the range of the values is known.

A tile's values go into fine bins, whose width is a power of ten. The fine bins of all tiles merge
exactly. At the end they are joined into the final bins.
"""

from dataclasses import dataclass
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from xchm.errors import XchmError

_MOST_BINS = 1000
_MOST_FINE_BINS = 20_000
_MOST_CLASSES = 32
_ROUND_STEPS = 1, 2, 5, 10
_ROUND_BINS = 12


@dataclass(frozen=True, eq=False)
class Binning:
    """A rule for bins: given ``edges``, ``count`` equal bins, or else classes or round edges.

    ``period`` is that of a circular value, such as aspect. ``whole`` numbers may be classes.
    """

    edges: np.ndarray | None = None
    count: int | None = None
    period: float | None = None
    whole: bool = False

    @classmethod
    def of(
        cls, bins: Any, keyword: str = "bins", period: float | None = None, whole: bool = False
    ) -> Binning:
        """Read the user's argument, which messages call by its ``keyword``."""
        is_count = isinstance(bins, Integral) and 0 < int(bins) <= _MOST_BINS
        if period and (bins is None or is_count):
            sectors = int(bins or 8)
            bins = (np.arange(sectors + 1) - 0.5) * period / sectors
        elif bins is None:
            return cls(whole=whole)
        elif is_count:
            return cls(count=int(bins))
        try:
            edges = np.array(bins, float)
        except TypeError, ValueError:
            edges = np.empty(0)
        if edges.ndim != 1 or not 1 < len(edges) <= _MOST_BINS + 1 or not all(np.diff(edges) > 0):
            raise XchmError(
                f"{keyword}= is a number from 1 to {_MOST_BINS}, or rising edges such as "
                f"[0, 10, 20, 50]; got {bins!r:.80}."
            )
        return cls(edges, period=period)

    def wrapped(self, values: np.ndarray) -> np.ndarray:
        """Move circular values by whole periods, to lie above the first edge."""
        if self.period and self.edges is not None and np.isfinite(start := self.edges[0]):
            return (values - start) % self.period + start
        return values

    def assign(self, values: np.ndarray) -> BinIndex:
        """Find each value's bin. As in NumPy, a bin holds its lower edge, and the last both."""
        if (edges := self.edges) is not None:
            places = np.searchsorted(edges[:-1], values, "right") - 1
            return BinIndex(np.where(values <= edges[-1], places, -1), np.arange(len(edges) - 1), 0)
        if self.whole:
            places, classes = pd.factorize(values)
            return BinIndex(places, classes.astype(np.int64), 0)
        return fine_bins(values)

    def finish(self, fine_sums: BinnedSums) -> tuple[pd.DataFrame, np.ndarray, np.ndarray]:
        """Give the final bins' sums, lower edges and upper edges. A class has equal edges."""
        fine = fine_sums.sums.index.get_level_values(0).to_numpy()
        if self.edges is not None:
            numbers, edges = fine, self.edges
        elif self.whole and len(fine) <= _MOST_CLASSES:
            return fine_sums.sums.reset_index(drop=True), fine.astype(float), fine.astype(float)
        else:
            first, span = fine[0], fine[-1] - fine[0] + 1
            if self.count:
                step, count = -(-span // self.count), self.count
            else:
                step = _round_step(span / _ROUND_BINS)
                first = first // step * step
                count = (fine[-1] - first) // step + 1
            numbers = (fine - first) // step
            edges = fine_sums.position(first + step * np.arange(count + 1))
        sums = fine_sums.sums.groupby(numbers).sum().reindex(range(len(edges) - 1), fill_value=0)
        return sums, edges[:-1], edges[1:]


class BinIndex(NamedTuple):
    """Each value's place in ``bins``, or -1. Fine bin n starts at n × base ** ``power``."""

    places: np.ndarray
    bins: np.ndarray
    power: int

    def sums(self, values: np.ndarray | None) -> np.ndarray:
        """Sum the values in each bin, or count them if ``values`` is None."""
        return np.bincount(self.places + 1, values, len(self.bins) + 1)[1:]


class BinnedSums(NamedTuple):
    """A table of sums, indexed by one or more levels of bins that are ``base ** power`` wide."""

    sums: pd.DataFrame
    power: int
    base: int = 10

    def merged(self, other: BinnedSums) -> BinnedSums:
        """Add two tables, in the coarser of their bins."""
        if other.sums.empty or self.sums.empty:
            return self if other.sums.empty else other
        power = max(self.power, other.power)
        sums = pd.concat([self._coarsened(power), other._coarsened(power)])
        levels = list(range(sums.index.nlevels))
        return BinnedSums(sums.groupby(level=levels).sum(), power, self.base)

    def _coarsened(self, power: int) -> pd.DataFrame:
        factor = min(self.base ** (power - self.power), 2**62)
        levels = map(self.sums.index.get_level_values, range(self.sums.index.nlevels))
        return self.sums.set_index([level // factor for level in levels])

    def position(self, bins: Any) -> Any:
        """Give the value at which each of these fine bins starts."""
        return _times_power(np.asarray(bins, float), self.power, self.base)

    def quantiles(self, probabilities: Any) -> np.ndarray:
        """Estimate each quantile by the mean ``value`` of the fine bin that holds it."""
        if self.sums.empty:
            return np.full(np.shape(probabilities), np.nan)
        counts, means = self.sums["count"].cumsum(), self.sums["value"] / self.sums["count"]
        return means.to_numpy()[counts.searchsorted(np.multiply(probabilities, counts.iloc[-1]))]


def fine_bins(values: np.ndarray, most: int = _MOST_FINE_BINS, base: int = 10) -> BinIndex:
    """Put values into the narrowest fine bins of which about ``most`` cover their range."""
    known = np.isfinite(values)
    if not known.any():
        return BinIndex(np.full(values.shape, -1), np.empty(0, np.int64), 0)
    some = values if known.all() else values[known]
    low, high = float(some.min()), float(some.max())
    span = max(high - low, 1e-3 * max(high, -low), 1e-20)
    power = int(np.ceil(np.log(span / most) / np.log(base)))
    first, last = np.floor(_times_power(np.array([low, high]), -power, base))
    places = np.floor(_times_power(values.astype(float), -power, base)) - first
    bins = np.arange(int(first), int(last) + 1)
    return BinIndex(np.where(known, places, -1).astype(np.int32), bins, power)


def histogram(
    values: np.ndarray, index: BinIndex, terms: dict[str, Any] | None = None
) -> BinnedSums:
    """Count the values in each bin, and sum them and any other ``terms``."""
    columns = {"count": None, **(terms or {})}
    sums = {name: index.sums(column) for name, column in columns.items()}
    return add_values(pd.DataFrame(sums), values, index)


def add_values(sums: pd.DataFrame, values: np.ndarray, index: BinIndex) -> BinnedSums:
    """Label a tile's sums with their bins, and add the sum of the binned ``value``."""
    sums = sums.assign(value=index.sums(values)).set_axis(index.bins)
    return BinnedSums(sums[sums["count"] > 0].sort_index(), index.power)


def _times_power(values: np.ndarray, power: int, base: int) -> np.ndarray:
    """Multiply by ``base ** power``. A negative power is inexact, so divide in that case.

    Otherwise rounding would move some values across an edge.
    """
    return values * float(base**power) if power >= 0 else values / float(base**-power)


def _round_step(least: float) -> int:
    """Give the smallest round step that is at least ``least``.

    >>> [_round_step(least) for least in (0.1, 3, 120, 999)]
    [1, 5, 200, 1000]
    """
    unit = 10 ** int(np.log10(max(least, 1)))
    return next(step * unit for step in _ROUND_STEPS if step * unit >= least)
