"""Sums over the pixels within given distances, in a time that does not depend on their pairs."""

import numpy as np

from xchm.compiled import kernel


def sums_within(
    positions: np.ndarray, weights: np.ndarray, centres: np.ndarray, radii: np.ndarray
) -> np.ndarray:
    """Of ``weights`` (pixel, kind), as (radius, centre, kind). A distance is rows plus columns.

    Turned by 45°, such a neighbourhood is a square: the difference of two half-open strips.

    >>> places = np.array([[0, 0], [1, 1], [0, 3]])
    >>> sums_within(places, np.ones((3, 1)), places[:1], np.arange(4)).ravel()
    array([1., 1., 2., 3.])
    """
    (u, v), (across, down) = ((p[:, 0] + p[:, 1], p[:, 0] - p[:, 1]) for p in (positions, centres))
    order, reach = np.argsort(u, kind="stable"), radii[:, None]
    levels, ranks = np.unique(v[order], return_inverse=True)
    ends, sides = (
        np.searchsorted(values, [middle - reach, middle + reach + 1]).reshape(2, -1)
        for values, middle in ((u[order], across), (levels, down))
    )
    turns = np.argsort(ends, None, kind="stable")
    sums = _strips(ranks, weights[order], len(levels), ends, sides, turns)
    return sums.reshape(len(radii), len(centres), -1)


@kernel
def _strips(
    ranks: np.ndarray,
    weights: np.ndarray,
    levels: int,
    ends: np.ndarray,
    sides: np.ndarray,
    turns: np.ndarray,
) -> np.ndarray:
    """Pixels enter a Fenwick tree one by one, and each square asks it at both of its ends."""
    squares, kinds = ends.shape[1], weights.shape[1]
    tree, sums, entered = np.zeros((levels + 1, kinds)), np.zeros((squares, kinds)), 0
    for turn in turns:
        end, square = turn // squares, turn % squares
        while entered < ends[end, square]:
            node = ranks[entered] + 1
            while node <= levels:
                for kind in range(kinds):
                    tree[node, kind] += weights[entered, kind]
                node += node & -node
            entered += 1
        for side in range(2):
            node, sign = sides[side, square], 1.0 if side == end else -1.0
            while node:
                for kind in range(kinds):
                    sums[square, kind] += sign * tree[node, kind]
                node -= node & -node
    return sums
