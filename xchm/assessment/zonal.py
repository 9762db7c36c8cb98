"""Give the means of stands, with errors that allow for the correlation between pixels."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import shapely
import xarray as xr

from xchm.assessment.summary import check_level
from xchm.assessment.validated_map import ValidatedMap, flag_share, read_window, tiling
from xchm.core.geometry import open_shapes
from xchm.core.grid import Grid, check_convertible
from xchm.core.windows import Window
from xchm.errors import XchmError

if TYPE_CHECKING:
    from geopandas import GeoDataFrame

    from xchm.assessment.zonal_sums import LayerReader, ZonalSums

_COLUMNS = "mean", "std_error", "lower", "upper", "mapped", "unfamiliar"
_COLLECTION = 7  # Shapely's number for this type of geometry.
_POLYGONAL = -1, 3, 6, _COLLECTION  # The others are for none, polygons and multipolygons.
_LONGEST_EDGE = 1000  # Metres. Straight edges bend in another CRS.
_METRES_PER_RADIAN = 6.4e6


def zonal(
    data: xr.Dataset,
    /,
    polygons: Any,
    *,
    level: float = 0.9,
    layer: str | None = None,
    target: str | None = None,
) -> GeoDataFrame:
    """Give each polygon's mean, with an interval that allows for spatially correlated errors.

    Each pixel counts by the share of it that the polygon covers.

    Parameters
    ----------
    data : xarray.Dataset
        A map from `predict`, `open_map` or `change`.
    polygons : path, GeoDataFrame, GeoJSON or shapely geometries
        The stands, in any CRS. A file or a GeoDataFrame must state its CRS. Other shapes that state
        none are in degrees if their coordinates allow it, and otherwise in the map's CRS.
    level : float, default 0.9
        The share of polygons whose true mean should lie within the interval.
    layer : str, optional
        The file's layer, if it has several.
    target : str, optional
        The variable to use, if the map has several targets.

    Returns
    -------
    geopandas.GeoDataFrame
        The polygons' rows, with new columns. ``mapped`` is the share of the polygon that has
        values. ``mean``, ``std_error``, ``lower``, ``upper`` and the ``unfamiliar`` share describe
        that part.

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
    if taken := [name for name in zones.table.columns if str(name).lower() in _COLUMNS]:
        raise XchmError(
            f"The polygons already have the columns {taken}. Drop them, or use .rename(columns=)."
        )
    return zones.table.assign(**stand_means(validated, zones, level))


def stand_means(validated: ValidatedMap, zones: Zones, level: float) -> dict[str, np.ndarray]:
    """Compute the columns that `zonal` adds."""

    def read_layers(window: Window) -> list[np.ndarray]:
        estimate, variance, flag = read_window(validated.layers, window)
        estimate = validated.check(estimate, variance)
        sigma = np.sqrt(np.where(np.isfinite(estimate) & (variance > 0), variance, np.nan))
        return [sigma, estimate, flag_share(flag)]

    sums = zones.sums(validated, read_layers)
    pixels = np.where(sums.pixels > 0, sums.pixels, np.nan)
    mean, unfamiliar = sums.layers / pixels
    error = np.sqrt(sums.variance) / pixels
    margin = validated.errors.correlation.t_quantile(level) * error
    lower, upper = np.clip([mean - margin, mean + margin], validated.floor, validated.ceiling)
    mapped = np.nan_to_num(pixels / shapely.area(zones.shapes)).round(6)
    return dict(zip(_COLUMNS, (mean, error, lower, upper, mapped, unfamiliar), strict=True))


@dataclass(frozen=True, eq=False)
class Zones:
    """The user's ``table`` of polygons, and their mended ``shapes`` in pixels, as (column, row)."""

    table: Any
    shapes: np.ndarray

    @classmethod
    def of(cls, polygons: Any, grid: Grid, keyword: str, layer: str | None = None) -> Zones:
        """Open polygons and put them on a grid. Messages call them by their ``keyword``."""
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
            step = _LONGEST_EDGE / unit / (_METRES_PER_RADIAN if shapes.crs.is_geographic else 1)
            shapes, lengths = shapes.copy(), shapely.length(shapes.values)
            long = (step < lengths) & (lengths < 1e6 * step)  # A longer one is in a wrong CRS.
            shapes[long] = shapes[long].segmentize(step).values
            shapes = shapes.to_crs(grid.crs)
        pixels = shapely.transform(
            np.asarray(shapes.values), lambda x, y: grid.locate(x, y)[::-1], interleaved=False
        )
        pixels[~np.isfinite(shapely.bounds(pixels)).all(1)] = None
        invalid = ~shapely.is_valid(pixels)
        pixels[invalid] = shapely.make_valid(
            pixels[invalid], method="structure", keep_collapsed=False
        )
        for row in np.flatnonzero(shapely.get_type_id(pixels) == _COLLECTION):
            pixels[row] = shapely.buffer(pixels[row], 0)  # Its parts may overlap, or be lines.
        return cls(table, shapely.orient_polygons(pixels))

    def sums(self, validated: ValidatedMap, read_layers: LayerReader) -> ZonalSums:
        """Sum two layers over each polygon, as `sum_over_zones` describes."""
        from xchm.assessment.zonal_sums import sum_over_zones

        windows = tiling(validated.layers[0])
        boxes = [shapely.box(x.start, y.start, x.stop, y.stop) for y, x in windows.values()]
        places, rows = shapely.STRtree(self.shapes).query(boxes, "intersects")
        if not len(rows):
            theirs, ours = (
                ", ".join(f"{edge:.8g}" for edge in bounds)
                for bounds in (self.table.total_bounds, validated.grid.bounds)
            )
            raise XchmError(
                f"No polygon overlaps the map: they span ({theirs}) in {self.table.crs.name}, and "
                f"the map ({ours}). Check their CRS."
            )
        found, starts = np.unique(places, return_index=True)
        tiles = list(windows)
        members = {tiles[i]: r for i, r in zip(found, np.split(rows, starts[1:]), strict=True)}
        return sum_over_zones(validated, self.shapes, members, read_layers)
