"""Slope and aspect by Horn's method, as ``gdaldem`` computes them."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from xchm.assessment.comparison import RasterLike, open_user_raster
from xchm.core.georeference import require_grid
from xchm.core.grid import pixel_metres
from xchm.core.raster_files import is_large, lazy_array
from xchm.core.windows import Window, widen
from xchm.errors import XchmError
from xchm.reference.quantities import metres_in, metres_only
from xchm.reference.rasters import ReferenceRaster

Measure = Callable[[np.ndarray, np.ndarray], np.ndarray]

_LOWEST, _HIGHEST = -9000, 1e30  # Elevations beyond these are nodata without a tag.


def slope(data: RasterLike, /, *, units: str | None = None) -> xr.DataArray:
    """Compute the slope of the terrain, in degrees from the horizontal.

    Parameters
    ----------
    data : xarray object or path
        A digital elevation model (DEM), in any CRS.
    units : str, optional
        The units of the elevations, such as "ft". By default they are those that the DEM states,
        or else metres.

    Returns
    -------
    xarray.DataArray
        The slope, which is NaN at the DEM's edges and around its holes. It is lazy if the DEM is
        on Dask or has over 4096² pixels.

    Examples
    --------
    >>> dem = 0 * height + height.x  # It rises to the east by one metre per metre.
    >>> round(float(dem.chm.slope().mean()))
    45
    """
    dem = open_user_raster(data, "DEM")
    stated, crs = units or dem.units, dem.grid.crs
    assert crs is not None
    if stated is None and crs.is_projected and not metres_only(crs):
        raise XchmError(
            f"The DEM's CRS counts in {crs.axis_info[0].unit_name}, and it doesn't say what its "
            "elevations are in. Pass units='ft' or units='m'."
        )
    if (factor := metres_in(stated or "m")) is None:
        raise XchmError(f"Elevations can't be in {stated!r}. Pass units='m' or units='ft'.")
    return _terrain(data, dem, partial(_slope, factor), "slope")


def aspect(data: RasterLike, /) -> xr.DataArray:
    """Compute the direction that the terrain faces, in degrees clockwise from the grid's north.

    Parameters
    ----------
    data : xarray object or path
        A digital elevation model (DEM), in any CRS.

    Returns
    -------
    xarray.DataArray
        The aspect, which is NaN on flat ground, at the DEM's edges and around its holes. It is
        lazy if the DEM is on Dask or has over 4096² pixels.

    Examples
    --------
    >>> dem = 0 * height + height.x  # It rises to the east, so it faces west.
    >>> round(float(dem.chm.aspect().mean()))
    270
    """
    return _terrain(data, open_user_raster(data, "DEM"), _aspect, "aspect", period=360.0)


def _slope(factor: float, south: np.ndarray, east: np.ndarray) -> np.ndarray:
    return np.degrees(np.arctan(factor * np.sqrt(south**2 + east**2)))


def _aspect(south: np.ndarray, east: np.ndarray) -> np.ndarray:
    degrees = np.degrees(np.arctan2(-east, south)).astype(np.float32) % 360
    return np.where((south == 0) & (east == 0), np.nan, degrees % 360)


def _terrain(
    data: Any, dem: ReferenceRaster, measure: Measure, name: str, **attrs: Any
) -> xr.DataArray:
    """Make a raster of ``measure``, a function of the DEM's gradients to the south and east."""
    source = partial(_terrain_window, dem, pixel_metres(dem.grid), measure)
    values = lazy_array(source, dem.grid.shape)
    if not (dem.values.chunks or is_large(dem.grid.shape)):
        values = values.compute(scheduler="threads")
    about = {"long_name": name, "units": "degree", **attrs}
    flips = {} if isinstance(data, str | os.PathLike) else require_grid(data, "DEM")[2]
    return dem.grid.raster(values, flips, name, about)


def _terrain_window(
    dem: ReferenceRaster, sizes: np.ndarray, measure: Measure, window: Window
) -> np.ndarray:
    """Apply ``measure`` to the gradients of one window, which are found by Horn's method."""
    wide, inner = widen(window, 1, dem.grid.shape)
    z = dem.read(wide)
    z = np.pad(np.where((z > _LOWEST) & (z < _HIGHEST), z, np.nan), 1, constant_values=np.nan)
    # Add in gdaldem's order: on nearly flat ground, the aspect depends on how these sums round.
    rows = z[:, :-2] + z[:, 1:-1] + z[:, 1:-1] + z[:, 2:]
    columns = z[:-2] + z[1:-1] + z[1:-1] + z[2:]
    height, width = 8 * sizes[:, wide[0], None].astype(np.float32)
    south, east = (rows[2:] - rows[:-2]) / height, (columns[:, 2:] - columns[:, :-2]) / width
    return np.where(np.isnan(z[1:-1, 1:-1]), np.nan, measure(south, east))[inner].astype(np.float32)
