"""Read a raster file by windows: as a Dask array, with its mask, and turned north up."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import PurePath
from typing import Any
from xml.etree import ElementTree

import numpy as np
import xarray as xr

from xchm.core.georeference import with_variables
from xchm.core.grid import Grid
from xchm.core.windows import TILE, Window

_MOST_AT_ONCE = 4096**2


def is_large(shape: tuple[int, int]) -> bool:
    """Say whether a raster is too large to read in one piece."""
    return shape[0] * shape[1] > _MOST_AT_ONCE


def lazy_array(read: Callable[[Window], np.ndarray], shape: tuple[int, int]) -> Any:
    """Make a float32 Dask array from a function that reads a window."""
    import dask.array as da

    array, meta = SliceableArray(read, shape, np.float32), np.empty((0, 0), np.float32)
    return da.from_array(array, 2 * TILE, name=False, fancy=False, meta=meta)


class SliceableArray:
    """An array for Dask, whose values come from a function that reads one slice of each axis."""

    def __init__(self, read: Callable[..., np.ndarray], shape: tuple[int, ...], dtype: Any) -> None:
        self.read, self.shape, self.ndim, self.dtype = read, shape, len(shape), np.dtype(dtype)

    def __getitem__(self, key: Any) -> np.ndarray:
        """Read the smallest box around the key. Dask may merge later indexing into this call."""
        key = np.index_exp[key]
        axes = [index for index in key if index is not None]
        axes += [slice(None)] * (self.ndim - len(axes))
        picked = [np.arange(size)[index] for size, index in zip(self.shape, axes, strict=True)]
        if not all(np.size(axis) for axis in picked):
            return np.broadcast_to(self.dtype.type(0), self.shape)[key]
        values = self.read(tuple(slice(int(axis.min()), int(axis.max()) + 1) for axis in picked))
        within = (
            slice(None, None, index.step) if isinstance(index, slice) else axis - axis.min()
            for index, axis in zip(axes, picked, strict=True)
        )
        return values[tuple(index if index is None else next(within) for index in key)]


@dataclass(frozen=True, eq=False, repr=False)
class FileMask:
    """The pixels that a file hides by a mask or an alpha band, or that a mosaic leaves empty.

    An array from ``rioxarray.open_rasterio`` shows such pixels as numbers, mostly as zeros.
    ``source`` and ``options`` open the file. Its ``band`` has the mask, or is the alpha band.
    """

    source: str
    transform: Any
    band: int = 1
    alpha: bool = False
    options: dict[str, str] = field(default_factory=dict)

    def hidden(self, grid: Grid) -> np.ndarray:
        """Say which pixels of a part of the file's own grid are hidden."""
        import rasterio

        rows = ((grid.y - self.transform.f) // self.transform.e).astype(int)
        columns = ((grid.x - self.transform.c) // self.transform.a).astype(int)
        window = (rows.min(), rows.max() + 1), (columns.min(), columns.max() + 1)
        with rasterio.open(self.source, **self.options) as file:
            shown = (file.read if self.alpha else file.read_masks)(self.band, window=window)
        return shown[np.ix_(rows - rows.min(), columns - columns.min())] == 0


def file_mask(raster: xr.DataArray | xr.Dataset, grid: Grid) -> FileMask | None:
    """Find the mask of the file that a raster was opened from, if it still has that grid."""
    import rasterio
    from rasterio.enums import ColorInterp, MaskFlags

    parts = with_variables(raster)
    source = next((str(p.encoding["source"]) for p in parts if "source" in p.encoding), "")
    if not source or source.lower().endswith((".nc", ".zarr")):
        return None
    try:
        # Its warnings were given when the raster was opened.
        with warnings.catch_warnings(action="ignore"), rasterio.open(source) as file:
            if not _contains_grid(file, grid):
                return None
            if file.count == 2 and file.colorinterp[1] == ColorInterp.alpha:
                return FileMask(source, file.transform, 2, alpha=True)
            if file.mask_flag_enums[0] == [MaskFlags.per_dataset]:
                return FileMask(source, file.transform)
            if file.driver == "VRT" and file.nodata is None and (vrt := _with_nodata(file)):
                folder = {"ROOT_PATH": source.removesuffix(PurePath(source).name) or "."}
                return FileMask(vrt, file.transform, options=folder)
    except OSError:  # It was loaded, and its file has gone since.
        pass
    return None


def _contains_grid(file: Any, grid: Grid) -> bool:
    """Say whether the grid is a part of the file's own grid."""
    if not (file.count and file.transform.is_rectilinear):
        return False
    columns, rows = ~file.transform @ (grid.x[[0, -1]], grid.y[[0, -1]])
    return all(
        np.allclose(ends % 1, 0.5, atol=0.01)
        and round(abs(ends[1] - ends[0])) == count - 1
        and 0 < ends.min() <= ends.max() < size
        for ends, count, size in zip((rows, columns), grid.shape, file.shape, strict=True)
    )


def _with_nodata(file: Any) -> str | None:
    """Rewrite a mosaic's VRT so that GDAL fills the gaps between its tiles with NaN, not with 0."""
    root = ElementTree.fromstring(file.tags(ns="xml:VRT")["xml:VRT"])
    band = root.find("VRTRasterBand")
    if band is None or band.get("subClass", "VRTSourcedRasterBand") != "VRTSourcedRasterBand":
        return None
    band.set("dataType", "Float32")
    ElementTree.SubElement(band, "NoDataValue").text = "nan"
    return ElementTree.tostring(root, "unicode")


def rotated_transform(raster: xr.DataArray) -> Any:
    """Give the transform of a raster that has no x and y coordinates because it is rotated."""
    import rioxarray  # noqa: F401
    from affine import Affine

    if "x" in raster.indexes or not {"y", "x"} <= set(raster.dims):
        return None
    if {"xc", "yc"} <= raster.coords.keys() and min(raster["xc"].shape) > 1:
        # After a cut these still hold, and the stored transform does not.
        x, y = (raster[name].transpose("y", "x").values for name in ("xc", "yc"))
        steps = [
            ((v[0, -1] - v[0, 0]) / (v.shape[1] - 1), (v[-1, 0] - v[0, 0]) / (len(v) - 1))
            for v in (x, y)
        ]
        return Affine(*steps[0], x[0, 0], *steps[1], y[0, 0]) @ Affine.translation(-0.5, -0.5)
    transform = raster.rio.transform()
    return transform if transform.b or transform.d else None


def unrotate(
    read: Callable[[Window], np.ndarray], shape: tuple[int, ...], transform: Any, crs: Any
) -> tuple[Any, Grid]:
    """Resample a rotated raster to north up, and give the lazy values and their grid.

    The new pixels are half as wide, so that no pixel of the raster is missed.
    """
    rows, columns = shape
    x, y = transform @ (np.array([0, columns, 0, columns]), np.array([0, 0, rows, rows]))
    size = min(np.hypot(transform.a, transform.d), np.hypot(transform.b, transform.e)) / 2
    across, down = (size * (np.arange(round(np.ptp(v) / size)) + 0.5) for v in (x, y))
    grid = Grid(crs, x.min() + across, y.max() - down, size, size)
    return lazy_array(partial(_nearest, read, shape, ~transform, grid), grid.shape), grid


def _nearest(
    read: Callable[[Window], np.ndarray], shape: Any, inverse: Any, grid: Grid, window: Window
) -> np.ndarray:
    part = grid[window]
    columns, rows = np.floor(inverse @ tuple(np.meshgrid(part.x, part.y))).astype(int)
    inside = (rows >= 0) & (rows < shape[0]) & (columns >= 0) & (columns < shape[1])
    values = np.full(part.shape, np.nan, np.float32)
    if inside.any():
        rows, columns = rows[inside], columns[inside]
        found = read((slice(rows.min(), rows.max() + 1), slice(columns.min(), columns.max() + 1)))
        values[inside] = found[rows - rows.min(), columns - columns.min()]
    return values
