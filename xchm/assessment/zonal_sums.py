"""Sum layers over polygons, each pixel by its covered share, with the variance of that sum."""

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

_ROUNDING = 1e-9


class ZonalSums(NamedTuple):
    """A row a polygon. ``pixels`` is its area where σ is known."""

    pixels: np.ndarray
    layers: np.ndarray
    variance: np.ndarray


def sum_over_zones(
    validated: ValidatedMap,
    shapes: np.ndarray,
    members: dict[tuple[int, int], np.ndarray],
    read: Callable[[Window], list[np.ndarray]],
    count: int,
) -> ZonalSums:
    """``read`` gives σ, NaN for pixels to leave out, and ``count`` layers to sum."""
    windows, correlation = tiling(validated.layers[0]), validated.errors.correlation
    size = pixel_metres(validated.grid)[:, len(validated.grid.y) // 2]
    parts = correlation.decays(size), np.array(correlation.shares)
    waiting = np.bincount(np.concatenate(list(members.values())), minlength=len(shapes))
    is_cut = waiting > 1

    def work(tile: tuple[int, int]) -> tuple[np.ndarray, np.ndarray, dict[int, ZonePart]]:
        rows, window = members[tile], windows[tile]
        boxes = _boxes(shapes[rows], window)
        rows, boxes = (a[(boxes[:, 1::2] > boxes[:, ::2]).all(1)] for a in (rows, boxes))
        sums, pieces = np.zeros((len(rows), count + 2)), {}
        if len(rows):
            top, left = corner = boxes[:, ::2].min(0)
            bottom, right = boxes[:, 1::2].max(0)
            layers = np.array(read((slice(top, bottom), slice(left, right))), np.float32)
            facts = *_outlines(shapes[rows]), boxes, layers, corner
            _sum_all(sums, *facts, *parts)
            for i in np.flatnonzero(is_cut[rows]):
                deviations = _sum_one(np.zeros(count + 1), i, *facts)
                pieces[rows[i]] = ZonePart.of(tile, boxes[i, 0], boxes[i, 2], deviations, parts[0])
        return rows, sums, pieces

    totals, open_zones = np.zeros((len(shapes), count + 2)), defaultdict(list)
    results = map_windows(work, list(members), "Summing")
    for touched, (rows, sums, pieces) in zip(members.values(), results, strict=True):
        totals[rows] += sums
        waiting[touched] -= 1
        for row, piece in pieces.items():
            open_zones[row].append(piece)
        for row in touched[(waiting[touched] == 0) & is_cut[touched]]:
            if found := open_zones.pop(row, None):
                totals[row, -1] += variance_between(found, *parts)
    return ZonalSums(totals[:, 0], totals[:, 1:-1].T, totals[:, -1])


def _boxes(shapes: np.ndarray, window: Window) -> np.ndarray:
    """Top, bottom, left and right."""
    left, top, right, bottom = shapely.bounds(shapes).T
    edges = np.stack([np.floor(top), np.ceil(bottom), np.floor(left), np.ceil(right)], 1)
    low, high = np.repeat([(span.start, span.stop) for span in window], 2, 0).T
    return edges.clip(low, high).astype(np.int64)


def _outlines(shapes: np.ndarray) -> tuple[Any, ...]:
    """The points, where each ring starts among them, and each shape's first ring."""
    _, points, (rings, *groups) = shapely.to_ragged_array(shapes, include_z=False)
    firsts = groups[0] if len(groups) == 1 else groups[0][groups[1]]
    return points, rings.astype(np.int64), firsts.astype(np.int64)


@kernel
def _sum_one(
    sums: Any, i: int, points: Any, rings: Any, firsts: Any, boxes: Any, layers: Any, corner: Any
) -> np.ndarray:
    """Add shape ``i`` to ``sums``, and give its pixels' share × σ."""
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
def _sum_all(
    sums: Any,
    points: Any,
    rings: Any,
    firsts: Any,
    boxes: Any,
    layers: Any,
    corner: Any,
    decays: Any,
    shares: Any,
) -> None:
    for i in range(len(sums)):
        deviations = _sum_one(sums[i], i, points, rings, firsts, boxes, layers, corner)
        sums[i, -1] = variance_within(deviations, decays, shares)


@kernel
def coverage(points: np.ndarray, rings: np.ndarray, box: np.ndarray) -> np.ndarray:
    """Within ``box``: top, bottom, left and right, in whole pixels.

    ``points`` are (column, row), and ``rings`` where each closed ring starts and the last ends.
    Outlines run counter-clockwise in those coordinates, and holes the other way. Each edge adds
    or takes away all the area to its right, which is noted as steps and summed along the rows.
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
