"""Draw a triangulated surface on a raster. SciPy would call LAPACK for each triangle."""

import math

import numpy as np

from xchm.core.jit import kernel

_ON_THE_EDGE = -1e-12


@kernel
def draw(
    places: np.ndarray,
    heights: np.ndarray,
    triangles: np.ndarray,
    surface: np.ndarray,
    sides: np.ndarray,
) -> None:
    """Give each node in a triangle its height, and a bound on that triangle's longest side.

    ``places`` are the corners' rows and columns.
    """
    for i in range(len(triangles)):
        a, b, c = triangles[i, 0], triangles[i, 1], triangles[i, 2]
        y, x = places[a, 0], places[a, 1]
        by, bx, cy, cx = places[b, 0] - y, places[b, 1] - x, places[c, 0] - y, places[c, 1] - x
        area = by * cx - bx * cy
        if area == 0:
            continue
        top, bottom = y + min(0.0, by, cy), y + max(0.0, by, cy)
        left, right = x + min(0.0, bx, cx), x + max(0.0, bx, cx)
        for row in range(max(math.ceil(top), 0), min(math.floor(bottom) + 1, len(surface))):
            for column in range(
                max(math.ceil(left), 0), min(math.floor(right) + 1, surface.shape[1])
            ):
                to_b = ((row - y) * cx - (column - x) * cy) / area
                to_c = ((column - x) * by - (row - y) * bx) / area
                if min(to_b, to_c, 1 - to_b - to_c) >= _ON_THE_EDGE:
                    rise = to_b * (heights[b] - heights[a]) + to_c * (heights[c] - heights[a])
                    surface[row, column] = heights[a] + rise
                    sides[row, column] = bottom - top + right - left
