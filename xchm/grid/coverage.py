"""The exact share of each pixel that a polygon covers."""

import math

import numpy as np

from xchm.compiled import kernel

_ROUNDING = 1e-9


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
