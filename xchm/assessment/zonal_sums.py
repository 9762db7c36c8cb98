"""Sum layers over polygons, and give the variance of each sum.

Each pixel counts by the share of it that a polygon covers. This module imports Numba, which is
slow, so import it only when it is needed.
"""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import shapely

from xchm.assessment.validated_map import ValidatedMap, map_windows, tiling
from xchm.core.grid import pixel_metres
from xchm.core.jit import kernel
from xchm.core.windows import Window
from xchm.uncertainty.areal_variance import ZonePart, variance_between, variance_within

LayerReader = Callable[[Window], list[np.ndarray]]

_SUMS = 4  # For each shape: its pixels, two layers and the variance.
_ROUNDING = 1e-9


class ZonalSums(NamedTuple):
    """Each polygon's area in ``pixels`` with a known σ, its sums, and the variance of a sum."""

    pixels: np.ndarray
    layers: np.ndarray
    variance: np.ndarray


def sum_over_zones(
    validated: ValidatedMap, shapes: np.ndarray, members: dict[Any, np.ndarray], read: LayerReader
) -> ZonalSums:
    """Sum two layers over each shape, and find the variance of such a sum.

    ``members`` has the rows of the shapes that touch each tile of the map. ``read`` gives three
    layers of a window: σ, which is NaN for pixels to leave out, and the two layers to sum.
    """
    windows, correlation = tiling(validated.layers[0]), validated.errors.correlation
    size = pixel_metres(validated.grid)[:, len(validated.grid.y) // 2]
    decays, shares = correlation.decays(size), np.array(correlation.shares)
    tiles_left = np.bincount(np.concatenate(list(members.values())), minlength=len(shapes))
    is_cut = tiles_left > 1

    def work(tile: tuple[int, int]) -> tuple[np.ndarray, np.ndarray, dict[int, ZonePart]]:
        rows = members[tile]
        boxes = _boxes(shapes[rows], windows[tile])
        has_area = (boxes[:, 1::2] > boxes[:, ::2]).all(1)
        rows, boxes = rows[has_area], boxes[has_area]
        sums, parts = np.zeros((len(rows), _SUMS)), {}
        if len(rows):
            top, left = corner = boxes[:, ::2].min(0)
            bottom, right = boxes[:, 1::2].max(0)
            layers = np.array(read((slice(top, bottom), slice(left, right))), np.float32)
            inputs = *_outlines(shapes[rows]), boxes, layers, corner
            _sum_all(sums, inputs, decays, shares)
            for i in np.flatnonzero(is_cut[rows]):
                deviations = _sum_one(np.zeros(_SUMS), i, inputs)
                parts[rows[i]] = ZonePart.of(tile, boxes[i, 0], boxes[i, 2], deviations, decays)
        return rows, sums, parts

    totals, unfinished = np.zeros((len(shapes), _SUMS)), defaultdict(list)
    pixels, variance = totals[:, 0], totals[:, -1]
    results = map_windows(work, list(members), "Summing")
    for touched, (rows, sums, parts) in zip(members.values(), results, strict=True):
        totals[rows] += sums
        tiles_left[touched] -= 1
        for row, part in parts.items():
            unfinished[row].append(part)
        for row in touched[(tiles_left[touched] == 0) & is_cut[touched]]:
            if found := unfinished.pop(row, None):
                variance[row] += variance_between(found, decays, shares)
    return ZonalSums(pixels, totals[:, 1:-1].T, variance)


def _boxes(shapes: np.ndarray, window: Window) -> np.ndarray:
    """Give each shape's top, bottom, left and right within the window, in whole pixels."""
    left, top, right, bottom = shapely.bounds(shapes).T
    edges = np.stack([np.floor(top), np.ceil(bottom), np.floor(left), np.ceil(right)], 1)
    low, high = np.repeat([(span.start, span.stop) for span in window], 2, 0).T
    return edges.clip(low, high).astype(np.int64)


def _outlines(shapes: np.ndarray) -> tuple[Any, ...]:
    """Give all points, the first point of each ring, and the first ring of each shape."""
    _, points, (rings, *groups) = shapely.to_ragged_array(shapes, include_z=False)
    firsts = groups[0] if len(groups) == 1 else groups[0][groups[1]]
    return points, rings.astype(np.int64), firsts.astype(np.int64)


@kernel
def _sum_all(sums: np.ndarray, inputs: Any, decays: np.ndarray, shares: np.ndarray) -> None:
    for i in range(len(sums)):
        deviations = _sum_one(sums[i], i, inputs)
        sums[i, -1] = variance_within(deviations, decays, shares)


@kernel
def _sum_one(sums: np.ndarray, i: int, inputs: Any) -> np.ndarray:
    """Add shape ``i`` to ``sums``, and give each of its pixels' covered share × σ."""
    points, rings, firsts, boxes, layers, corner = inputs
    shares = coverage(points, rings[firsts[i] : firsts[i + 1] + 1], boxes[i])
    top, left = boxes[i, 0] - corner[0], boxes[i, 2] - corner[1]
    for row in range(shares.shape[0]):
        for column in range(shares.shape[1]):
            share, sigma = shares[row, column], layers[0, top + row, left + column]
            if share and np.isfinite(sigma):
                sums[0] += share
                for layer in range(1, len(layers)):
                    sums[layer] += share * layers[layer, top + row, left + column]
                shares[row, column] = share * sigma
            else:
                shares[row, column] = 0
    return shares


@kernel
def coverage(points: np.ndarray, rings: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Give the share that a polygon covers of each pixel in ``box`` (top, bottom, left, right).

    ``points`` are (column, row). ``rings`` has the start of each closed ring and the end of the
    last. Outlines run counter-clockwise in those coordinates, and holes run the other way. Each
    edge adds or removes all the area to its right. That is noted as steps, which are then summed
    along the rows.
    """
    height, width = box[1] - box[0], box[3] - box[2]
    steps = np.zeros((height, width + 2))
    for ring in range(len(rings) - 1):
        for i in range(rings[ring], rings[ring + 1] - 1):
            x0, y0 = points[i, 0] - box[2], points[i, 1] - box[0]
            x1, y1 = points[i + 1, 0] - box[2], points[i + 1, 1] - box[0]
            top, bottom = max(min(y0, y1), 0.0), min(max(y0, y1), height)
            if top >= bottom:
                continue
            slope, sign = (x1 - x0) / (y1 - y0), 1.0 if y1 < y0 else -1.0
            for row in range(int(top), math.ceil(bottom)):
                upper, lower = max(top, row), min(bottom, row + 1)
                a, b = x0 + slope * (upper - y0), x0 + slope * (lower - y0)
                _cross_row(steps[row], min(a, b), max(a, b), sign * (lower - upper))
    shares = np.empty((height, width))
    for row in range(height):
        share = 0.0
        for column in range(width):
            share += steps[row, column]
            shares[row, column] = share if share > _ROUNDING else 0.0
    return shares


@kernel
def _cross_row(steps: np.ndarray, west: float, east: float, rise: float) -> None:
    """Note the steps of an edge that runs from ``west`` to ``east`` within one row."""
    width = len(steps) - 2
    if east - west < _ROUNDING:
        place = min(max(west, 0.0), width)
        steps[int(place)] += rise * (1 - place % 1)
        steps[int(place) + 1] += rise * (place % 1)
        return
    rate = rise / (east - west)
    steps[0] += rate * max(min(east, 0.0) - west, 0.0)
    for column in range(int(max(west, 0.0)), math.ceil(min(east, width))):
        start, stop = max(west, column), min(east, column + 1)
        part, middle = rate * (stop - start), (start + stop) / 2 - column
        steps[column] += part * (1 - middle)
        steps[column + 1] += part * middle
