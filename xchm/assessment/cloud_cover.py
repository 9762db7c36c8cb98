"""How cloudy the observations behind each pixel were."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any, Literal
from uuid import uuid4

import numpy as np
import xarray as xr

from xchm.errors import CubeError
from xchm.imagery.cube import Cube, inspect_cube
from xchm.imagery.prepare import prepare_cube
from xchm.imagery.slots import Ranking, rank_acquisitions, split_periods
from xchm.mapping.predict import check_match
from xchm.model.model import Model, find_model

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
        one_each = [[found.steps] for found in acquisitions]
        slots = rank_acquisitions(acquisitions, spec.slots) if spec else one_each
        layers[year] = _mean_over_slots(percent, seen, slots)
    result = layers.get(None)
    if result is None:
        result = xr.concat(list(layers.values()), "year").assign_coords(year=list(layers))
    result = result.reset_coords(drop=True).assign_coords(cube.grid.coords()).rename("cloud_cover")
    result.attrs = {"long_name": "cloud cover", "units": "%", "grid_mapping": "spatial_ref"}
    return (result if on_dask else result.compute()).isel(given.flips)


def _on_dask(cube: Cube, band: str) -> Cube:
    """Chunk a cube, so that one time step is decoded at a time.

    Dask copies each array, so only the layers that are needed are kept.
    """
    cloud_layers = [name for name in _TO_PERCENT if name in cube.layers]
    used = {cube.bands[0], band, *(cloud_layers[:1] or _DETECTOR_BANDS)}
    chunks = {"time": 1, "y": _CHUNK, "x": _CHUNK}
    layers = {n: v.chunk(chunks, name=uuid4().hex) for n, v in cube.layers.items() if n in used}
    return replace(cube, layers=layers)


def _mean_over_slots(percent: xr.DataArray, seen: xr.DataArray, slots: Ranking) -> xr.DataArray:
    """Average over the slots. Each slot takes its first acquisition that saw the pixel."""
    total = count = xr.zeros_like(percent.isel(time=0, drop=True).reset_coords(drop=True))
    for acquisitions in filter(None, slots):
        chosen: Any = np.nan
        for (step,) in reversed(acquisitions):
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
    enlarge = {axis: np.arange(size) // stride for axis, size in sizes.items()}
    return cube[_DETECTOR_BANDS[0]].copy(data=detect(*bands).isel(enlarge).data)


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
