"""Means of stands, with errors that allow for neighbours erring alike."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from xchm.assessment.summary import check_level
from xchm.assessment.validated_map import ValidatedMap, flag_share, read, tiling
from xchm.core.geometry import open_shapes
from xchm.core.grid import Grid, check_convertible
from xchm.core.windows import Window
from xchm.errors import XchmError

if TYPE_CHECKING:
    from geopandas import GeoDataFrame

    from xchm.assessment.zonal_sums import ZonalSums

COLUMNS = "mean", "std_error", "lower", "upper", "mapped", "unfamiliar"
_POLYGONAL = -1, 3, 6, 7  # Shapely's numbers for none, polygons, multipolygons and collections.
_LONGEST_EDGE = 1000  # Metres. Straight edges bend in another CRS.
_METRES_A_RADIAN = 6.4e6


def zonal(
    data: xr.Dataset,
    /,
    polygons: Any,
    *,
    level: float = 0.9,
    layer: str | None = None,
    target: str | None = None,
) -> GeoDataFrame:
    """Each polygon's mean, with an interval that allows for spatially correlated error.

    Pixels count by the share that the polygon covers. It works on a map of `change` too.

    Parameters
    ----------
    polygons
        A vector file, a GeoDataFrame, GeoJSON or shapely geometries, in any CRS.
    level
        The share of polygons whose true mean the interval should hold.
    layer
        The file's layer, if it has several.

    Returns
    -------
    The polygons' rows with ``mean``, ``std_error``, ``lower`` and ``upper``, which are of the
    share of the polygon that is ``mapped``, and the share of that which is ``unfamiliar``.

    Examples
    --------
    >>> from shapely import box
    >>> stand = box(379_940, 5_429_800, 380_140, 5_429_900)  # Half of it lies outside the map.
    >>> float(out.chm.zonal(stand).loc[0, "mapped"])
    0.5
    """
    check_level(level)
    validated = ValidatedMap.of(data, "zonal", target)
    zones = Zones.of(polygons, validated.grid, "polygons", layer)
    if taken := [name for name in zones.table.columns if str(name).lower() in COLUMNS]:
        raise XchmError(
            f"The polygons already have the columns {taken}. Drop them, or use .rename(columns=)."
        )
    return zones.table.assign(**stand_means(validated, zones, level))


def stand_means(validated: ValidatedMap, zones: Zones, level: float) -> dict[str, np.ndarray]:
    """`COLUMNS`."""
    import shapely

    def layers(window: Window) -> list[np.ndarray]:
        estimate, variance, flag = read(validated.layers, window)
        estimate = validated.check(estimate, variance)
        sigma = np.sqrt(np.where(np.isfinite(estimate) & (variance > 0), variance, np.nan))
        return [sigma, estimate, flag_share(flag)]

    sums = zones.sums(validated, layers)
    pixels = np.where(sums.pixels > 0, sums.pixels, np.nan)
    (mean, unfamiliar), error = sums.layers / pixels, np.sqrt(sums.variance) / pixels
    reach = validated.errors.correlation.factor(level) * error
    lower, upper = np.clip([mean - reach, mean + reach], validated.floor, validated.ceiling)
    mapped = np.nan_to_num(pixels / shapely.area(zones.shapes)).round(6)
    return dict(zip(COLUMNS, (mean, error, lower, upper, mapped, unfamiliar), strict=True))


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
        variables = list(windows)
        return {
            variables[i]: some for i, some in zip(found, np.split(rows, starts[1:]), strict=True)
        }

    def sums(
        self, validated: ValidatedMap, read: Callable[[Window], list[np.ndarray]]
    ) -> ZonalSums:
        from xchm.assessment.zonal_sums import sum_over_zones

        return sum_over_zones(
            validated, self.shapes, self.within(tiling(validated.layers[0])), read, 2
        )
