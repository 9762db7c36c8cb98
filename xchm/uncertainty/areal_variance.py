"""The variance of a weighted sum of correlated pixels, exactly and in linear time.

Each part of the correlation decays by a fixed factor a row and a column. So the sum over all
pairs of pixels is a recursive filter, and two pieces of a zone meet only through their edges.
"""

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np

from xchm.core.jit import kernel


@kernel
def smoothed(values: np.ndarray, decay: np.ndarray) -> np.ndarray:
    """Each row becomes the sum of all rows, times each column's ``decay`` ** their distance."""
    result, below = values.copy(), np.zeros(values.shape[1])
    for row in range(1, len(values)):
        for column in range(len(below)):
            result[row, column] += decay[column] * result[row - 1, column]
    for row in range(len(values) - 2, -1, -1):
        for column in range(len(below)):
            below[column] = decay[column] * (below[column] + values[row + 1, column])
            result[row, column] += below[column]
    return result


@kernel
def variance_within(deviations: np.ndarray, decays: np.ndarray, shares: np.ndarray) -> float:
    """``deviations`` are weight × σ, and ``decays`` is (down or across, part)."""
    total = 0.0
    for part in range(len(shares)):
        vertical = smoothed(deviations, np.full(deviations.shape[1], decays[0, part]))
        for row in range(len(deviations)):
            left, pairs = 0.0, 0.0
            for column in range(deviations.shape[1]):
                own = deviations[row, column]
                pairs += vertical[row, column] * (own + 2 * left)
                left = decays[1, part] * (left + own)
            total += shares[part] * pairs
    return total


class EdgeSums(NamedTuple):
    """How a piece looks from outside along one axis, on which it spans ``first`` to ``last``.

    ``before`` and ``after`` are (pixel along the edge, part), from pixel ``offset``.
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
            fading = decay ** np.arange(values.shape[1])[:, None]
            last = first + values.shape[1] - 1
            return EdgeSums(first, last, offset, values @ fading, values @ fading[::-1])

        down = edges(deviations.T, top, left, decays[0])
        return cls(*tile, down, edges(deviations, left, top, decays[1]))


def variance_between(pieces: Sequence[ZonePart], decays: np.ndarray, shares: np.ndarray) -> float:
    """What pairs of pixels in different pieces add."""
    ordered = sorted(pieces, key=lambda piece: (piece.column, piece.row))
    columns = [list(group) for _, group in groupby(ordered, lambda piece: piece.column)]
    pairs = _between([[piece.across for piece in column] for column in columns], *decays[::-1])
    for column in columns:
        pairs += _between([[piece.down] for piece in column], *decays)
    return 2 * float(pairs @ shares)


def _between(lanes: list[list[EdgeSums]], onwards: np.ndarray, along: np.ndarray) -> np.ndarray:
    """Sweep over lanes that follow one another, carrying all that lies behind."""
    pairs, every = np.zeros(len(along)), [edges for lane in lanes for edges in lane]
    if len(lanes) == 1:
        return pairs
    start = min(edges.offset for edges in every)
    behind = np.zeros((max(e.offset + len(e.after) for e in every) - start, len(along)))
    position = min(edges.first for edges in every)
    for lane in lanes:
        felt, end = smoothed(behind, along), max(edges.last for edges in lane)
        behind *= onwards ** (end - position)
        for first, last, offset, before, after in lane:
            span = slice(offset - start, offset - start + len(after))
            pairs += (felt[span] * before).sum(0) * onwards ** (first - position)
            behind[span] += after * onwards ** (end - last)
        position = end
    return pairs
