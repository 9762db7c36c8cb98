"""Turn a rotated raster north up, without reading it."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from xchm.grid.frames import Grid
from xchm.grid.lazy import lazily
from xchm.windows import Window


def rotated_transform(raster: xr.DataArray) -> Any:
    """Give the transform of a raster that has no x and y coordinates because it is rotated."""
    import rioxarray  # noqa: F401
    from affine import Affine

    if "x" in raster.indexes or not {"y", "x"} <= set(raster.dims):
        return None
    if {"xc", "yc"} <= raster.coords.keys() and min(raster["xc"].shape) > 1:
        # After a cut these still hold, and the stored transform does not.
        x, y = (raster[name].transpose("y", "x").values for name in ("xc", "yc"))
        steps = [
            ((v[0, -1] - v[0, 0]) / (v.shape[1] - 1), (v[-1, 0] - v[0, 0]) / (len(v) - 1))
            for v in (x, y)
        ]
        return Affine(*steps[0], x[0, 0], *steps[1], y[0, 0]) @ Affine.translation(-0.5, -0.5)
    transform = raster.rio.transform()
    return transform if transform.b or transform.d else None


def turned(
    read: Callable[[Window], np.ndarray], shape: tuple[int, ...], transform: Any, crs: Any
) -> tuple[Any, Grid]:
    """Give lazy values and their grid. Its pixels are half as wide, so that none is missed."""
    rows, columns = shape
    x, y = transform @ (np.array([0, columns, 0, columns]), np.array([0, 0, rows, rows]))
    size = min(np.hypot(transform.a, transform.d), np.hypot(transform.b, transform.e)) / 2
    across, down = (size * (np.arange(round(np.ptp(v) / size)) + 0.5) for v in (x, y))
    grid = Grid(crs, x.min() + across, y.max() - down, size, size)
    return lazily(partial(_nearest, read, shape, ~transform, grid), grid.shape), grid


def _nearest(
    read: Callable[[Window], np.ndarray], shape: Any, inverse: Any, grid: Grid, window: Window
) -> np.ndarray:
    part = grid[window]
    columns, rows = np.floor(inverse @ tuple(np.meshgrid(part.x, part.y))).astype(int)
    inside = (rows >= 0) & (rows < shape[0]) & (columns >= 0) & (columns < shape[1])
    values = np.full(part.shape, np.nan, np.float32)
    if inside.any():
        rows, columns = rows[inside], columns[inside]
        found = read((slice(rows.min(), rows.max() + 1), slice(columns.min(), columns.max() + 1)))
        values[inside] = found[rows - rows.min(), columns - columns.min()]
    return values
