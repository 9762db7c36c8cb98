"""Open a reference raster without reading its pixels."""

import atexit
import gc
import os
import warnings
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import xarray as xr

from xchm.errors import LabelError
from xchm.files import public_name, suffix_of, user_path
from xchm.grid import Grid, Window, north_up
from xchm.grid.masks import FileMask, file_mask
from xchm.grid.rotation import rotated_transform, turned
from xchm.reference.reading import Reading
from xchm.reference.units import vertical_units

_NODATA = "_FillValue", "nodata", "missing_value"


@dataclass(frozen=True, eq=False)
class Raster:
    """``missing`` is a value that stands for none, besides those that the raster declares."""

    values: xr.DataArray
    grid: Grid
    name: str
    mask: FileMask | None = None
    missing: float | None = None

    @property
    def units(self) -> str | None:
        tags = {str(key).lower(): value for key, value in self.values.attrs.items()}
        stated = str(tags.get("units") or tags.get("unit") or "").strip()
        return stated or vertical_units(self.grid.crs)

    @property
    def is_decoded(self) -> bool:
        """Whether `read` would give the values as they are."""
        attrs = self.values.attrs
        marked = any(np.isfinite(np.float32(attrs.get(key))) for key in _NODATA)
        scaled = attrs.get("scale_factor", 1) != 1 or attrs.get("add_offset")
        return not (marked or scaled or self.mask) and self.missing is None

    def read(self, window: Window) -> np.ndarray:
        values = _decode(self.values, self.name, window)
        if self.missing is not None:
            values[values == self.missing] = np.nan
        if self.mask:
            values[self.mask.hidden(self.grid[window])] = np.nan
        return values


def _decode(raster: xr.DataArray, name: str, window: Window) -> np.ndarray:
    attrs = raster.attrs
    try:
        values = raster[window].values.astype(np.float32)
    except OSError as error:
        raise LabelError(f"Part of {name} can't be read. Copy the file again.") from error
    for key in _NODATA:
        values[values == np.float32(attrs.get(key))] = np.nan
    return values * attrs.get("scale_factor", 1) + attrs.get("add_offset", 0)


def open_raster(source: Any, reading: Reading, grid: Grid | None) -> Raster:
    is_open = isinstance(source, xr.DataArray | xr.Dataset)
    name = "the reference" if is_open else public_name(source)
    raster = source if is_open else _open_file(source, reading.layer)
    if isinstance(raster, xr.Dataset):
        raster = raster.set_coords([name for name in raster if not raster[name].ndim])
        if len(raster) != 1:
            raise LabelError(f"The reference has the variables {list(raster)}. Select one.")
        raster = next(iter(raster.values())).assign_attrs(raster.attrs)
    if transform := rotated_transform(raster):
        raster = _turned(_one_layer(raster, name), transform, name)
    try:
        raster, own, _ = north_up(raster)
    except ValueError as error:
        raise LabelError(f"The reference {error}") from None
    mask = file_mask(raster, own)
    if mask and mask.alpha and raster.sizes.get("band") == 2:
        raster = raster.isel(band=0)
    raster, crs = _one_layer(raster, name), reading.crs_or(own.crs)
    if crs is None:
        if not (grid and np.array_equal(own.x, grid.x) and np.array_equal(own.y, grid.y)):
            raise LabelError(f"There is no CRS in {name}. Pass it, as crs='EPSG:2154'.")
        crs = grid.crs  # It was made on the cube's own coordinates.
    elif crs.is_engineering and grid and crs != grid.crs:
        raise LabelError(
            f"The CRS of {name} is a local one ({crs.name}), so its place on Earth is unknown. "
            "Find the true CRS. Pass it, as crs='EPSG:2154'."
        )
    return Raster(raster, replace(own, crs=crs), name, mask)


def _one_layer(raster: xr.DataArray, name: str) -> xr.DataArray:
    raster = raster.squeeze(
        [dim for dim in raster.dims if raster.sizes[dim] == 1 and dim not in ("y", "x")]
    )
    if raster.ndim != 2:
        raise LabelError(f"There are the sizes {dict(raster.sizes)} in {name}. Select one layer.")
    return raster.transpose("y", "x")


def _turned(raster: xr.DataArray, transform: Any, name: str) -> xr.DataArray:
    values, grid = turned(partial(_decode, raster, name), raster.shape, transform, None)
    decoded = {*_NODATA, "scale_factor", "add_offset"}
    attrs = {key: value for key, value in raster.attrs.items() if key not in decoded}
    result = xr.DataArray(values, {"y": grid.y, "x": grid.x}, ("y", "x"), raster.name, attrs)
    return result.rio.write_crs(raster.rio.crs) if raster.rio.crs else result


def raster_tables(path: str) -> list[str]:
    """Name the rasters in a GeoPackage."""
    import rasterio

    try:
        with warnings.catch_warnings(action="ignore"), rasterio.open(path) as file:
            listed = [name.rpartition(":")[2] for name in file.subdatasets]
            return listed or [file.tags().get("IDENTIFIER", "")]
    except OSError:
        return []


@cache
def _collect_at_exit() -> None:
    """A rasterio file that is collected while Python shuts down prints an empty error."""
    atexit.register(gc.collect)


def _open_file(source: Any, layer: str | None) -> xr.DataArray | xr.Dataset:
    import rioxarray
    from rasterio.errors import RasterioError

    _collect_at_exit()
    path = user_path(source) if isinstance(source, str | os.PathLike) else source
    options: dict[str, Any] = {"mask_and_scale": True, "cache": False}
    suffix = suffix_of(path) if isinstance(path, str) else ""
    if suffix == ".gpkg" and len(tables := raster_tables(path)) > 1:
        if layer not in tables:
            raise LabelError(f"{public_name(path)} holds {tables}. Pick one with layer=.")
        options["table"] = layer
    try:
        if suffix in (".nc", ".zarr"):
            return xr.open_dataset(path, cache=False)  # GDAL misses the axes of many of these.
        raster = rioxarray.open_rasterio(path, parse_coordinates=False, **options)
    except OSError, RasterioError:
        advice = "Check that it exists and that GDAL can read it."
        if suffix in (".xyz", ".txt", ".csv"):
            advice = (
                "Three numbers a line must form a regular grid, row by row. For scattered points, "
                "save it as CSV with a header such as x,y,height."
            )
        raise LabelError(f"Can't open {public_name(path)} as a raster. {advice}") from None
    if isinstance(raster, list):
        raise LabelError("The reference file holds several grids. Open it and pass one variable.")
    place = raster.rio.transform()
    if place.b or place.d:  # Its coordinates would take more memory than its pixels.
        return raster
    x, y = (np.arange(raster.sizes[axis]) + 0.5 for axis in "xy")
    return raster.assign_coords(x=place.c + place.a * x, y=place.f + place.e * y)
