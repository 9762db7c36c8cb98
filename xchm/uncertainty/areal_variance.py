"""Compute the variance of a weighted sum of correlated pixels, exactly and in linear time.

Each term of the correlation falls by a fixed factor per row and per column. So the sum over all
pairs of pixels is a recursive filter, and two parts of a zone interact only through their edges.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from xchm.core.jit import kernel


@kernel
def variance_within(deviations: np.ndarray, decays: np.ndarray, shares: np.ndarray) -> float:
    """Give the variance of the sum over one array of ``deviations``, each a pixel's weight × σ.

    ``decays`` has the shape (down or across, term), and ``shares`` has each term's share.
    """
    total = 0.0
    for term in range(len(shares)):
        vertical = _smoothed(deviations, np.full(deviations.shape[1], decays[0, term]))
        for row in range(len(deviations)):
            left, pairs = 0.0, 0.0
            for column in range(deviations.shape[1]):
                own = deviations[row, column]
                pairs += vertical[row, column] * (own + 2 * left)
                left = decays[1, term] * (left + own)
            total += shares[term] * pairs
    return total


class EdgeSums(NamedTuple):
    """A part's deviations, summed along one axis with weights that fall away from an edge.

    On that axis, the part spans the pixels ``first`` to ``last``. ``before`` and ``after`` are the
    sums at those two edges, as (pixel along the edge, term). They start at pixel ``offset``.
    """

    first: int
    last: int
    offset: int
    before: np.ndarray
    after: np.ndarray


class ZonePart(NamedTuple):
    """The part of a zone in the tile with this ``row`` and ``column``."""

    row: int
    column: int
    down: EdgeSums
    across: EdgeSums

    @classmethod
    def of(
        cls, tile: tuple[int, int], top: int, left: int, deviations: np.ndarray, decays: np.ndarray
    ) -> ZonePart:
        def edges(values: np.ndarray, first: int, offset: int, decay: np.ndarray) -> EdgeSums:
            weights = decay ** np.arange(values.shape[1])[:, None]
            last = first + values.shape[1] - 1
            return EdgeSums(first, last, offset, values @ weights, values @ weights[::-1])

        down = edges(deviations.T, top, left, decays[0])
        return cls(*tile, down, edges(deviations, left, top, decays[1]))


def variance_between(parts: Sequence[ZonePart], decays: np.ndarray, shares: np.ndarray) -> float:
    """Give the variance that is added by the pairs of pixels in different parts of a zone."""
    down, across = decays
    ordered = sorted(parts, key=lambda part: (part.column, part.row))
    columns = [list(group) for _, group in groupby(ordered, lambda part: part.column)]
    pairs = _between([[part.across for part in column] for column in columns], across, down)
    for column in columns:
        pairs += _between([[part.down] for part in column], down, across)
    return 2 * float(pairs @ shares)


def _between(strips: list[list[EdgeSums]], onwards: np.ndarray, along: np.ndarray) -> np.ndarray:
    """Sum over the pairs in different strips, taking them in order with a running sum.

    ``onwards`` is the decay from strip to strip, and ``along`` is the decay within one.
    """
    pairs, every = np.zeros(len(along)), [edges for strip in strips for edges in strip]
    if len(strips) == 1:
        return pairs
    start = min(edges.offset for edges in every)
    behind = np.zeros((max(e.offset + len(e.after) for e in every) - start, len(along)))
    position = min(edges.first for edges in every)
    for strip in strips:
        filtered, end = _smoothed(behind, along), max(edges.last for edges in strip)
        behind *= onwards ** (end - position)
        for first, last, offset, before, after in strip:
            span = slice(offset - start, offset - start + len(after))
            pairs += (filtered[span] * before).sum(0) * onwards ** (first - position)
            behind[span] += after * onwards ** (end - last)
        position = end
    return pairs


@kernel
def _smoothed(values: np.ndarray, decay: np.ndarray) -> np.ndarray:
    """Replace each row by the sum of all rows, weighted by a column's ``decay`` ** distance."""
    result, below = values.copy(), np.zeros(values.shape[1])
    for row in range(1, len(values)):
        for column in range(len(below)):
            result[row, column] += decay[column] * result[row - 1, column]
    for row in range(len(values) - 2, -1, -1):
        for column in range(len(below)):
            below[column] = decay[column] * (below[column] + values[row + 1, column])
            result[row, column] += below[column]
    return result
