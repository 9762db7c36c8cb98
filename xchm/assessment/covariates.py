"""Compute slope, aspect and cloud cover: the rasters by which a map's errors are often binned."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, Literal
from uuid import uuid4

import numpy as np
import xarray as xr

from xchm.assessment.comparison import RasterLike, open_user_raster
from xchm.core.georeference import require_grid
from xchm.core.grid import pixel_metres
from xchm.core.raster_files import is_large, lazy_array
from xchm.core.windows import Window, widen
from xchm.errors import CubeError, XchmError
from xchm.imagery.cube import Cube, inspect_cube
from xchm.imagery.prepare import prepare_cube
from xchm.imagery.slots import rank_acquisitions, split_periods
from xchm.mapping.predict import check_match, find_model
from xchm.model.model import Model
from xchm.reference.quantities import metres_in, metres_only
from xchm.reference.rasters import ReferenceRaster

_LOWEST, _HIGHEST = -9000, 1e30  # Elevations beyond these are nodata without a tag.
_DETECTOR_BANDS = "B01", "B02", "B04", "B05", "B08", "B8A", "B09", "B10", "B11", "B12"
_DETECTOR_METRES = 60  # Three of the cloud detector's bands have this pixel size.
_CHUNK = 2048
# How each cloud layer's values become per cent. The first that a cube has is used.
_TO_PERCENT: dict[str, Callable[[Any], Any]] = {
    "SCL": lambda classes: (100 * classes.isin([8, 9, 10])).where(classes > 0),
    "cloud_probability": lambda percent: percent.where((percent >= 0) & (percent <= 100)),
    "CLP": lambda byte: byte / 2.55,
    "CLM": lambda mask: (100 * (mask == 1)).where(mask <= 1),
    "QA60": lambda bits: (100 * (bits // 1024 % 4 > 0)).where(bits.notnull()),
}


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
    return _terrain(data, dem, partial(_slope, factor), "slope", {})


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
    return _terrain(data, open_user_raster(data, "DEM"), _aspect, "aspect", {"period": 360.0})


def cloud_cover(
    data: xr.Dataset | xr.DataArray,
    /,
    model: Model | str | os.PathLike[str] | None = None,
    *,
    period: Literal["year", "all"] | None = None,
) -> xr.DataArray:
    """Compute each pixel's mean cloud cover, in per cent.

    It uses the first of these layers that the cube has: SCL (classes 8 to 10), a cloud
    probability, CLM and QA60. For L1C imagery with none of them, s2cloudless finds the probability.
    That needs the extra ``xchm[clouds]``.

    Parameters
    ----------
    data : xarray.Dataset or xarray.DataArray
        A Sentinel-2 cube.
    model : Model, path or URL, optional
        Count only the observations that this model uses, one for each date slot. By default all
        observations count.
    period : {"year", "all"}, optional
        "year" gives one layer for each year, and "all" gives one in total. The default is "all",
        or with a model the same as in `predict`.

    Returns
    -------
    xarray.DataArray
        The cloud cover, which is lazy if the cube is on Dask.

    Examples
    --------
    >>> cover = cube.chm.cloud_cover()
    >>> cover.dims, cover.units
    (('y', 'x'), '%')
    """
    given = inspect_cube(data)
    on_dask = any(layer.chunks for layer in given.layers.values())
    spec = None if model is None else find_model(model).spec
    if spec:
        check_match(given, spec)
    # All bands have the same gaps, except at a swath's very edge, so one band is enough.
    band = (spec.bands if spec else given.bands)[0]
    cube = inspect_cube(prepared := prepare_cube(given if on_dask else _on_dask(given, band)))
    percent = _cloud_percent(prepared, cube.level, cube.resolution).astype(np.float32)
    seen = prepared[band].notnull()
    layers = {}
    period = period or (None if spec else "all")
    for year, acquisitions in split_periods(cube.acquisitions, period).items():
        if spec:
            slots = rank_acquisitions(acquisitions, spec.slots)
        else:
            slots = [[found.steps] for found in acquisitions]
        layers[year] = _mean_over_slots(
            percent, seen, [[step for (step,) in slot] for slot in slots]
        )
    result = layers.get(None)
    if result is None:
        result = xr.concat(list(layers.values()), "year").assign_coords(year=list(layers))
    result = result.reset_coords(drop=True).assign_coords(cube.grid.coords()).rename("cloud_cover")
    result.attrs = {"long_name": "cloud cover", "units": "%", "grid_mapping": "spatial_ref"}
    return (result if on_dask else result.compute()).isel(given.flips)


def _slope(factor: float, south: np.ndarray, east: np.ndarray) -> np.ndarray:
    return np.degrees(np.arctan(factor * np.sqrt(south**2 + east**2)))


def _aspect(south: np.ndarray, east: np.ndarray) -> np.ndarray:
    degrees = np.degrees(np.arctan2(-east, south)).astype(np.float32) % 360
    return np.where((south == 0) & (east == 0), np.nan, degrees % 360)


def _terrain(
    data: Any,
    dem: ReferenceRaster,
    measure: Callable[..., np.ndarray],
    name: str,
    attrs: dict[str, Any],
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
    dem: ReferenceRaster, sizes: np.ndarray, measure: Callable[..., np.ndarray], window: Window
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


def _on_dask(cube: Cube, band: str) -> Cube:
    """Chunk a cube, so that one time step is decoded at a time.

    Dask copies each array, so only the layers that are needed are kept.
    """
    cloud_layers = [name for name in _TO_PERCENT if name in cube.layers]
    used = {cube.bands[0], band, *(cloud_layers[:1] or _DETECTOR_BANDS)}
    chunks = {"time": 1, "y": _CHUNK, "x": _CHUNK}
    layers = {n: v.chunk(chunks, name=uuid4().hex) for n, v in cube.layers.items() if n in used}
    return replace(cube, layers=layers)


def _mean_over_slots(
    percent: xr.DataArray, seen: xr.DataArray, slots: list[list[int]]
) -> xr.DataArray:
    """Average over the slots. Each slot takes its first acquisition that saw the pixel."""
    total = count = xr.zeros_like(percent.isel(time=0, drop=True).reset_coords(drop=True))
    for steps in filter(None, slots):
        chosen: Any = np.nan
        for step in reversed(steps):
            chosen = percent.variable[step].where(seen.variable[step], chosen)
        total, count = total + chosen.fillna(0), count + chosen.notnull()
    return (total / count.where(count > 0)).astype(np.float32)


def _cloud_percent(cube: xr.Dataset, level: str, resolution: float) -> xr.DataArray:
    """Give the cloud cover of each observation, from a cloud layer or else from the detector."""
    if name := next((name for name in _TO_PERCENT if name in cube), None):
        return _TO_PERCENT[name](cube[name])
    if level != "L1C" or not set(_DETECTOR_BANDS) <= cube.keys():
        raise CubeError(
            f"The cube has no cloud layer. Load one of {', '.join(_TO_PERCENT)} with the bands, or "
            f"for L1C all of {', '.join(_DETECTOR_BANDS)}."
        )
    _detector()  # If it is not installed, fail now and not when the result is computed.
    stride = max(round(_DETECTOR_METRES / resolution), 1)
    sizes = {axis: cube.sizes[axis] for axis in "yx"}
    middles = {
        axis: np.minimum(np.arange(0, size, stride) + stride // 2, size - 1)
        for axis, size in sizes.items()
    }
    bands = [cube[band].variable.isel(middles) for band in _DETECTOR_BANDS]
    detect = partial(xr.apply_ufunc, _detect, dask="parallelized", output_dtypes=[np.float32])
    enlarged = detect(*bands).isel(
        {axis: np.arange(size) // stride for axis, size in sizes.items()}
    )
    return cube[_DETECTOR_BANDS[0]].copy(data=enlarged.data)


def _detect(*bands: np.ndarray) -> np.ndarray:
    spectra = np.stack(bands, -1)
    known, percent = np.isfinite(spectra).all(-1), np.full(bands[0].shape, np.nan, np.float32)
    if known.any():
        probability = _detector().get_cloud_probability_maps(spectra[known][None, None])
        percent[known] = 100 * probability.ravel()
    return percent


@cache
def _detector() -> Any:
    try:
        from s2cloudless import S2PixelCloudDetector
    except ImportError:
        raise CubeError(
            "The cube has no cloud layer, and detecting clouds needs the extra xchm[clouds]. "
            "Run pip install '.[clouds]' in xchm's folder, or pip install s2cloudless."
        ) from None
    return S2PixelCloudDetector()
