"""Interpolate a triangulated surface on a raster.

SciPy is slower, as it calls LAPACK for each triangle.
This kernel has its own module so that Numba is imported only when a terrain model is needed.
"""

import math

import numpy as np

from xchm.core.jit import kernel

Array = np.ndarray

_ON_THE_EDGE = -1e-12


@kernel
def rasterize_triangles(
    corners: Array, heights: Array, triangles: Array, surface: Array, sides: Array
) -> None:
    """Give each node in a triangle its height, and a bound on that triangle's longest side.

    ``corners`` holds rows and columns. The results are written into ``surface`` and ``sides``.
    """
    height, width = surface.shape
    for i in range(len(triangles)):
        a, b, c = triangles[i, 0], triangles[i, 1], triangles[i, 2]
        y, x = corners[a, 0], corners[a, 1]
        by, bx, cy, cx = corners[b, 0] - y, corners[b, 1] - x, corners[c, 0] - y, corners[c, 1] - x
        area = by * cx - bx * cy
        if area == 0:
            continue
        top, bottom = y + min(0.0, by, cy), y + max(0.0, by, cy)
        left, right = x + min(0.0, bx, cx), x + max(0.0, bx, cx)
        for row in range(max(math.ceil(top), 0), min(math.floor(bottom) + 1, height)):
            for column in range(max(math.ceil(left), 0), min(math.floor(right) + 1, width)):
                to_b = ((row - y) * cx - (column - x) * cy) / area
                to_c = ((column - x) * by - (row - y) * bx) / area
                if min(to_b, to_c, 1 - to_b - to_c) >= _ON_THE_EDGE:
                    rise = to_b * (heights[b] - heights[a]) + to_c * (heights[c] - heights[a])
                    surface[row, column] = heights[a] + rise
                    sides[row, column] = bottom - top + right - left
