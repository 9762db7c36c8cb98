"""Slope and aspect by Horn's method, as ``gdaldem`` has them."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from xchm.assessment.covariates import open_layer
from xchm.errors import XchmError
from xchm.grid import Window, located, widen
from xchm.grid.ground import pixel_metres
from xchm.grid.lazy import is_large, lazily
from xchm.reference.raster import Raster
from xchm.reference.units import metres_in, metres_only

Dem = xr.DataArray | xr.Dataset | str | os.PathLike[str]
_LOWEST, _HIGHEST = -9000, 1e30  # Beyond these, untagged nodata.


def slope(data: Dem, /, *, units: str | None = None) -> xr.DataArray:
    """Degrees from the horizontal, of a DEM in any CRS. NaN at its edges and around its holes.

    ``units`` are the elevations', if they aren't metres and the DEM doesn't say. The result is
    lazy for a DEM on Dask or of over 4096² pixels.
    """
    dem = open_layer(data, "DEM")
    stated, crs = units or dem.units, dem.grid.crs
    assert crs is not None
    if stated is None and crs.is_projected and not metres_only(crs):
        raise XchmError(
            f"The DEM's CRS counts in {crs.axis_info[0].unit_name}, and it doesn't say what its "
            "elevations are in. Pass units='ft' or units='m'."
        )
    if (factor := metres_in(stated or "m")) is None:
        raise XchmError(f"Elevations can't be in {stated!r}. Pass units='m' or units='ft'.")
    return _terrain(data, dem, partial(_slope, factor), "slope", {})


def aspect(data: Dem, /) -> xr.DataArray:
    """The direction that a DEM faces, in degrees clockwise from its grid's north.

    Flat ground has none, and is NaN. Otherwise it is like `slope`.
    """
    return _terrain(data, open_layer(data, "DEM"), _aspect, "aspect", {"period": 360.0})


def _slope(factor: float, south: np.ndarray, east: np.ndarray) -> np.ndarray:
    return np.degrees(np.arctan(factor * np.sqrt(south**2 + east**2)))


def _aspect(south: np.ndarray, east: np.ndarray) -> np.ndarray:
    degrees = np.degrees(np.arctan2(-east, south)).astype(np.float32) % 360
    return np.where((south == 0) & (east == 0), np.nan, degrees % 360)


def _terrain(
    data: Any, dem: Raster, measure: Callable[..., np.ndarray], name: str, attrs: dict[str, Any]
) -> xr.DataArray:
    source = partial(_window, dem, pixel_metres(dem.grid), measure)
    values = lazily(source, dem.grid.shape)
    if not (dem.values.chunks or is_large(dem.grid.shape)):
        values = values.compute(scheduler="threads")
    about = {"long_name": name, "units": "degree", **attrs}
    flips = {} if isinstance(data, str | os.PathLike) else located(data, "DEM")[2]
    return dem.grid.raster(values, flips, name, about)


def _window(
    dem: Raster, sizes: np.ndarray, measure: Callable[..., np.ndarray], window: Window
) -> np.ndarray:
    wide, inner = widen(window, 1, dem.grid.shape)
    z = dem.read(wide)
    z = np.pad(np.where((z > _LOWEST) & (z < _HIGHEST), z, np.nan), 1, constant_values=np.nan)
    # In gdaldem's order: on nearly flat ground, the aspect depends on how these sums round.
    rows, columns = (
        z[:, :-2] + z[:, 1:-1] + z[:, 1:-1] + z[:, 2:],
        z[:-2] + z[1:-1] + z[1:-1] + z[2:],
    )
    height, width = 8 * sizes[:, wide[0], None].astype(np.float32)
    south, east = (rows[2:] - rows[:-2]) / height, (columns[:, 2:] - columns[:, :-2]) / width
    return np.where(np.isnan(z[1:-1, 1:-1]), np.nan, measure(south, east))[inner].astype(np.float32)
