"""Users' polygons, on a grid."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from xchm.core.geometry import open_shapes
from xchm.core.grid import Grid, check_convertible
from xchm.core.windows import Window
from xchm.errors import XchmError

_POLYGONAL = -1, 3, 6, 7  # Shapely's numbers for none, polygons, multipolygons and collections.
_LONGEST_EDGE = 1000  # Metres. Straight edges bend in another CRS.
_METRES_A_RADIAN = 6.4e6


@dataclass(frozen=True, eq=False)
class Zones:
    """``table`` is the user's, and ``shapes`` its valid polygons as (column, row)."""

    table: Any
    shapes: np.ndarray
    grid: Grid

    @classmethod
    def of(cls, polygons: Any, grid: Grid, keyword: str, layer: str | None = None) -> Zones:
        import shapely

        table = open_shapes(polygons, keyword, layer=layer, map_crs=grid.crs)
        shapes, kinds = table.geometry, shapely.get_type_id(table.geometry.values)
        if (odd := ~np.isin(kinds, _POLYGONAL) & ~shapes.is_empty).any():
            raise XchmError(
                f"Row {shapes.index[odd][0]} is a {shapes[odd].iloc[0].geom_type}, which has no "
                "area. Drop such rows, or give them one with .buffer()."
            )
        if shapes.crs != grid.crs:
            check_convertible(shapes.crs, grid.crs)
            unit = shapes.crs.axis_info[0].unit_conversion_factor
            step = _LONGEST_EDGE / unit / (_METRES_A_RADIAN if shapes.crs.is_geographic else 1)
            long = shapely.length(shapes.values) > step
            plausible = shapely.length(shapes.values) < 1e6 * step
            shapes = shapes.copy()
            shapes[long & plausible] = shapes[long & plausible].segmentize(step).values
            shapes = shapes.to_crs(grid.crs)
        pixels = shapely.transform(
            np.asarray(shapes.values), lambda x, y: grid.locate(x, y)[::-1], interleaved=False
        )
        pixels[~np.isfinite(shapely.bounds(pixels)).all(1)] = None
        invalid = ~shapely.is_valid(pixels)
        pixels[invalid] = shapely.make_valid(
            pixels[invalid], method="structure", keep_collapsed=False
        )
        for row in np.flatnonzero(shapely.get_type_id(pixels) == _POLYGONAL[-1]):
            pixels[row] = shapely.buffer(pixels[row], 0)  # Its parts may overlap, or be lines.
        return cls(table, shapely.orient_polygons(pixels), grid)

    def within(self, windows: dict[Any, Window]) -> dict[Any, np.ndarray]:
        """The rows that touch each window, where any does."""
        import shapely

        boxes = [shapely.box(x.start, y.start, x.stop, y.stop) for y, x in windows.values()]
        places, rows = shapely.STRtree(self.shapes).query(boxes, "intersects")
        if not len(rows):
            edges = (
                ", ".join(f"{e:.8g}" for e in b)
                for b in (self.table.total_bounds, self.grid.bounds)
            )
            raise XchmError(
                "No polygon overlaps the map: they span ({}) in {crs}, and the map ({}). Check "
                "their CRS.".format(*edges, crs=self.table.crs.name)
            )
        found, starts = np.unique(places, return_index=True)
        keys = list(windows)
        return {keys[i]: some for i, some in zip(found, np.split(rows, starts[1:]), strict=True)}
