"""Means of stands, with errors that allow for neighbours erring alike."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from xchm.assessment.summary import check_level
from xchm.assessment.validated_map import ValidatedMap, flag_share, read
from xchm.assessment.zones import Zones
from xchm.core.windows import Window
from xchm.errors import XchmError

if TYPE_CHECKING:
    from geopandas import GeoDataFrame

COLUMNS = "mean", "std_error", "lower", "upper", "mapped", "unfamiliar"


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
    view = ValidatedMap.of(data, "zonal", target)
    zones = Zones.of(polygons, view.grid, "polygons", layer)
    if taken := [name for name in zones.table.columns if str(name).lower() in COLUMNS]:
        raise XchmError(
            f"The polygons already have the columns {taken}. Drop them, or use .rename(columns=)."
        )
    return zones.table.assign(**stand_means(view, zones, level))


def stand_means(view: ValidatedMap, zones: Zones, level: float) -> dict[str, np.ndarray]:
    """`COLUMNS`."""
    import shapely

    from xchm.assessment.zonal_sums import sum_over_zones

    def layers(window: Window) -> list[np.ndarray]:
        estimate, variance, flag = read(view.layers, window)
        estimate = view.check(estimate, variance)
        sigma = np.sqrt(np.where(np.isfinite(estimate) & (variance > 0), variance, np.nan))
        return [sigma, estimate, flag_share(flag)]

    sums = sum_over_zones(view, zones, layers, 2)
    pixels = np.where(sums.pixels > 0, sums.pixels, np.nan)
    (mean, unfamiliar), error = sums.layers / pixels, np.sqrt(sums.variance) / pixels
    reach = view.errors.correlation.factor(level) * error
    lower, upper = np.clip([mean - reach, mean + reach], view.floor, view.ceiling)
    mapped = np.nan_to_num(pixels / shapely.area(zones.shapes)).round(6)
    return dict(zip(COLUMNS, (mean, error, lower, upper, mapped, unfamiliar), strict=True))
