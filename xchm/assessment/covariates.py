"""Slope, aspect and cloud cover, by which errors can be analysed."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, Literal
from uuid import uuid4

import numpy as np
import xarray as xr

from xchm.assessment.comparison import open_user_raster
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

Dem = xr.DataArray | xr.Dataset | str | os.PathLike[str]
_LOWEST, _HIGHEST = -9000, 1e30  # Beyond these, untagged nodata.

DETECTOR_BANDS = "B01", "B02", "B04", "B05", "B08", "B8A", "B09", "B10", "B11", "B12"
_DETECTOR_METRES = 60  # Three of its bands are no finer.
_CHUNK = 2048
# From each layer's values to per cent, in order of preference.
_PERCENT: dict[str, Callable[[Any], Any]] = {
    "SCL": lambda classes: (100 * classes.isin([8, 9, 10])).where(classes > 0),
    "cloud_probability": lambda percent: percent.where((percent >= 0) & (percent <= 100)),
    "CLP": lambda byte: byte / 2.55,
    "CLM": lambda mask: (100 * (mask == 1)).where(mask <= 1),
    "QA60": lambda bits: (100 * (bits // 1024 % 4 > 0)).where(bits.notnull()),
}


def slope(data: Dem, /, *, units: str | None = None) -> xr.DataArray:
    """Degrees from the horizontal, of a DEM in any CRS. NaN at its edges and around its holes.

    ``units`` are the elevations', if they aren't metres and the DEM doesn't say. The result is
    lazy for a DEM on Dask or of over 4096² pixels.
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


def aspect(data: Dem, /) -> xr.DataArray:
    """The direction that a DEM faces, in degrees clockwise from its grid's north.

    Flat ground has none, and is NaN. Otherwise it is like `slope`.
    """
    return _terrain(data, open_user_raster(data, "DEM"), _aspect, "aspect", {"period": 360.0})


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
    source = partial(_window, dem, pixel_metres(dem.grid), measure)
    values = lazy_array(source, dem.grid.shape)
    if not (dem.values.chunks or is_large(dem.grid.shape)):
        values = values.compute(scheduler="threads")
    about = {"long_name": name, "units": "degree", **attrs}
    flips = {} if isinstance(data, str | os.PathLike) else require_grid(data, "DEM")[2]
    return dem.grid.raster(values, flips, name, about)


def _window(
    dem: ReferenceRaster, sizes: np.ndarray, measure: Callable[..., np.ndarray], window: Window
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


def cloud_cover(
    data: xr.Dataset | xr.DataArray,
    /,
    model: Model | str | os.PathLike[str] | None = None,
    *,
    period: Literal["year", "all"] | None = None,
) -> xr.DataArray:
    """Each pixel's mean cloud cover in per cent. A cube on Dask stays lazy.

    It comes from the first that the cube has of SCL (classes 8 to 10), a cloud probability, CLM
    and QA60. For L1C without any, s2cloudless finds the probability: install ``xchm[clouds]``.

    Parameters
    ----------
    model
        Count only the observations that this model uses, one a slot. By default, all.
    period
        "year" gives one layer a year. With a model, it is as in `predict`.
    """
    given = inspect_cube(data)
    on_dask = any(layer.chunks for layer in given.layers.values())
    spec = None if model is None else find_model(model).spec
    if spec:
        check_match(given, spec)
    # Bands share their gaps but for a swath's last pixels, so one stands for all.
    band = (spec.bands if spec else given.bands)[0]
    cube = inspect_cube(prepared := prepare_cube(given if on_dask else _on_dask(given, band)))
    percent = _percent(prepared, cube.level, cube.resolution).astype(np.float32)
    seen = prepared[band].notnull()
    layers = {}
    for year, acquisitions in split_periods(
        cube.acquisitions, period or (None if spec else "all")
    ).items():
        slots = (
            rank_acquisitions(acquisitions, spec.slots)
            if spec
            else [[found.steps] for found in acquisitions]
        )
        layers[year] = _mean(percent, seen, [[step for (step,) in slot] for slot in slots])
    result = layers.get(None)
    if result is None:
        result = xr.concat(list(layers.values()), "year").assign_coords(year=list(layers))
    result = result.reset_coords(drop=True).assign_coords(cube.grid.coords()).rename("cloud_cover")
    result.attrs = {"long_name": "cloud cover", "units": "%", "grid_mapping": "spatial_ref"}
    return (result if on_dask else result.compute()).isel(given.flips)


def _on_dask(cube: Cube, band: str) -> Cube:
    """So that a step at a time is decoded. Dask copies an array, so it gets only those in use."""
    used = {cube.bands[0], band, *([n for n in _PERCENT if n in cube.layers][:1] or DETECTOR_BANDS)}
    chunks = {"time": 1, "y": _CHUNK, "x": _CHUNK}
    layers = {n: v.chunk(chunks, name=uuid4().hex) for n, v in cube.layers.items() if n in used}
    return replace(cube, layers=layers)


def _mean(percent: xr.DataArray, seen: xr.DataArray, slots: list[list[int]]) -> xr.DataArray:
    """Of each slot's first pass that saw the pixel."""
    total = count = xr.zeros_like(percent.isel(time=0, drop=True).reset_coords(drop=True))
    for steps in filter(None, slots):
        chosen: Any = np.nan
        for step in reversed(steps):
            chosen = percent.variable[step].where(seen.variable[step], chosen)
        total, count = total + chosen.fillna(0), count + chosen.notnull()
    return (total / count.where(count > 0)).astype(np.float32)


def _percent(cube: xr.Dataset, level: str, resolution: float) -> xr.DataArray:
    if name := next((name for name in _PERCENT if name in cube), None):
        return _PERCENT[name](cube[name])
    if level != "L1C" or not set(DETECTOR_BANDS) <= cube.keys():
        raise CubeError(
            f"The cube has no cloud layer. Load one of {', '.join(_PERCENT)} with the bands, or "
            f"for L1C all of {', '.join(DETECTOR_BANDS)}."
        )
    _detector()
    stride = max(round(_DETECTOR_METRES / resolution), 1)
    sizes = {axis: cube.sizes[axis] for axis in "yx"}
    middles = {
        axis: np.minimum(np.arange(0, size, stride) + stride // 2, size - 1)
        for axis, size in sizes.items()
    }
    bands = [cube[band].variable.isel(middles) for band in DETECTOR_BANDS]
    detect = partial(xr.apply_ufunc, _detect, dask="parallelized", output_dtypes=[np.float32])
    spread = detect(*bands).isel({axis: np.arange(size) // stride for axis, size in sizes.items()})
    return cube[DETECTOR_BANDS[0]].copy(data=spread.data)


def _detect(*bands: np.ndarray) -> np.ndarray:
    spectra = np.stack(bands, -1)
    known, percent = np.isfinite(spectra).all(-1), np.full(bands[0].shape, np.nan, np.float32)
    if known.any():
        percent[known] = (
            100 * _detector().get_cloud_probability_maps(spectra[known][None, None]).ravel()
        )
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
