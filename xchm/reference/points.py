"""Put values that were measured at points, such as field plots and GEDI shots, onto a grid."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from xchm.core.display import notice
from xchm.core.grid import Bounds, Grid, check_convertible, transformer
from xchm.core.windows import Window, window_shape
from xchm.errors import LabelError, warn
from xchm.reference.labels import TILE_SIDE, LabelOptions, Labels, no_overlap
from xchm.reference.quantities import UnitConverter, common_units

GEDI_SLACK = 10.0  # The standard deviation of a shot's position, in metres.

Pixels = tuple[np.ndarray, np.ndarray, np.ndarray]  # Rows, columns and values.


@dataclass(frozen=True, eq=False)
class Points:
    """Positions with raw values, which ``converter`` brings into the target's units.

    Without a ``crs``, the positions are taken to be in the cube's. ``rh`` is set only for GEDI's
    heights.
    """

    x: np.ndarray
    y: np.ndarray
    values: np.ndarray
    crs: Any
    converter: UnitConverter
    rh: int | None = None

    @property
    def bounds(self) -> Bounds:
        return self.x.min(), self.y.min(), self.x.max(), self.y.max()


def point_labels(parts: Iterable[Points], grid: Grid, options: LabelOptions) -> Labels:
    """Aggregate the points within each pixel, and report those that are left out."""
    found, kinds, last, total, outside = [], set(), None, 0, 0
    for points in parts:
        if not len(points.x):
            continue
        last, (rows, columns) = points, pixel_positions(points.x, points.y, points.crs, grid)
        inside = on_grid(rows, columns, grid)
        total, outside = total + len(inside), outside + int((~inside).sum())
        if inside.any():
            kinds.add((points.converter.units, points.rh))
            pixels = [rows[inside].astype(np.int32), columns[inside].astype(np.int32)]
            found.append(pd.Series(points.converter(points.values[inside]), pixels).dropna())
    if last is None:
        raise LabelError("The reference has no usable point. Check its values and quality flags.")
    if not found:
        raise no_overlap(last, grid, _overlap_hint(last, grid))
    if len(metrics := {rh for _, rh in kinds if rh is not None}) > 1:
        raise LabelError(f"The tables mix GEDI's heights {sorted(metrics)}. Pick one with rh=.")
    if outside:
        notice(f"{outside:,} of the reference's {total:,} points lie outside the cube.")
    if impossible := total - outside - sum(map(len, found)):
        warn(f"{impossible:,} of {total:,} points have impossible values, and are left out.")
    groups = pd.concat(found).groupby(level=[0, 1])
    values = groups.mean() if options.quantile is None else groups.quantile(options.quantile)
    rh, units = next(iter(metrics), None), common_units(units for units, _ in kinds)
    slack = 0.0 if rh is None else GEDI_SLACK
    rows, columns = (values.index.get_level_values(level).to_numpy() for level in (0, 1))
    labelled = rows, columns, values.to_numpy()
    return sparse_labels(grid, labelled, units, slack=slack, rh=rh, of_points=True)


def _overlap_hint(points: Points, grid: Grid) -> str:
    """Guess why no point lies on the grid."""
    if on_grid(*pixel_positions(points.y, points.x, points.crs, grid), grid).any():
        return "Its two coordinates look swapped: exchange the columns' names."
    return "" if points.crs else "It states no CRS: pass it, as crs='EPSG:2154'."


def sparse_labels(grid: Grid, pixels: Pixels, units: str | None, **facts: Any) -> Labels:
    """Make labels of a few pixels, which are sorted by row. ``facts`` are fields of `Labels`."""
    tiles = pd.DataFrame({"row": pixels[0] // TILE_SIDE, "column": pixels[1] // TILE_SIDE})
    indices = set(tiles.drop_duplicates().itertuples(index=False, name=None))
    return Labels(grid, indices, partial(_read_pixels, pixels), units, **facts)


def _read_pixels(pixels: Pixels, window: Window) -> np.ndarray:
    near = slice(*np.searchsorted(pixels[0], [window[0].start, window[0].stop]))
    rows, columns, values = (part[near] for part in pixels)
    rows, columns = rows - window[0].start, columns - window[1].start
    result = np.full(window_shape(window), np.nan, np.float32)
    inside = (columns >= 0) & (columns < result.shape[1])
    result[rows[inside], columns[inside]] = values[inside]
    return result


def pixel_positions(x: np.ndarray, y: np.ndarray, crs: Any, grid: Grid) -> tuple[Any, Any]:
    """Convert positions to fractional rows and columns of the grid.

    A position that the grid's CRS cannot show is put far outside the grid.
    """
    assert grid.crs is not None
    if crs is not None and crs != grid.crs:
        check_convertible(crs, grid.crs)
        x, y = transformer(crs.to_2d().to_wkt(), grid.crs.to_wkt()).transform(x, y)
    x, y = (np.nan_to_num(axis, nan=1e12, posinf=1e12, neginf=1e12) for axis in (x, y))
    return grid.locate(x, y)


def on_grid(rows: np.ndarray, columns: np.ndarray, grid: Grid) -> np.ndarray:
    return (rows >= 0) & (rows < grid.shape[0]) & (columns >= 0) & (columns < grid.shape[1])
