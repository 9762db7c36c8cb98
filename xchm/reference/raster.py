"""Open a reference raster without reading its pixels."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from xchm.errors import LabelError
from xchm.files import public_name
from xchm.grid import Grid, Window, north_up
from xchm.reference.reading import Reading
from xchm.reference.units import vertical_units

_NODATA = "_FillValue", "nodata", "missing_value"


@dataclass(frozen=True, eq=False)
class Raster:
    values: xr.DataArray
    grid: Grid
    name: str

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
        return not marked and attrs.get("scale_factor", 1) == 1 and not attrs.get("add_offset")

    def read(self, window: Window) -> np.ndarray:
        attrs = self.values.attrs
        try:
            values = self.values[window].values.astype(np.float32)
        except OSError as error:
            raise LabelError(f"Part of {self.name} can't be read. Copy the file again.") from error
        for key in _NODATA:
            values[values == np.float32(attrs.get(key))] = np.nan
        return values * attrs.get("scale_factor", 1) + attrs.get("add_offset", 0)


def open_raster(source: Any, reading: Reading, grid: Grid | None) -> Raster:
    is_open = isinstance(source, xr.DataArray | xr.Dataset)
    name = "the reference" if is_open else public_name(source)
    raster = source if is_open else _open_file(source)
    if isinstance(raster, xr.Dataset):
        raster = raster.set_coords([name for name in raster if not raster[name].ndim])
        if len(raster) != 1:
            raise LabelError(f"The reference has the variables {list(raster)}. Select one.")
        raster = next(iter(raster.values())).assign_attrs(raster.attrs)
    try:
        raster, own, _ = north_up(raster)
    except ValueError as error:
        raise LabelError(f"The reference {error}") from None
    raster = raster.squeeze(
        [dim for dim in raster.dims if raster.sizes[dim] == 1 and dim not in ("y", "x")]
    )
    if raster.ndim != 2:
        raise LabelError(f"There are the sizes {dict(raster.sizes)} in {name}. Select one layer.")
    crs = reading.crs_or(own.crs)
    if crs is None:
        if not (grid and np.array_equal(own.x, grid.x) and np.array_equal(own.y, grid.y)):
            raise LabelError(f"There is no CRS in {name}. Pass it, as crs='EPSG:2154'.")
        crs = grid.crs  # It was made on the cube's own coordinates.
    return Raster(raster.transpose("y", "x"), replace(own, crs=crs), name)


def _open_file(path: Any) -> xr.DataArray | xr.Dataset:
    import rioxarray
    from rasterio.errors import RasterioError

    try:
        if isinstance(path, str) and Path(path).suffix.lower() in (".nc", ".zarr"):
            return xr.open_dataset(path, cache=False)  # GDAL misses the axes of many of these.
        raster = rioxarray.open_rasterio(path, mask_and_scale=True, cache=False)
    except OSError, RasterioError:
        raise LabelError(
            f"Can't open {public_name(path)} as a raster. Check that it exists and that GDAL can "
            "read it."
        ) from None
    if isinstance(raster, list):
        raise LabelError("The reference file holds several grids. Open it and pass one variable.")
    return raster
