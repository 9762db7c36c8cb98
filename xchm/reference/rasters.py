"""Open reference rasters in any CRS and resolution, and aggregate them onto a grid."""

import atexit
import gc
import math
import os
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product
from typing import Any

import numpy as np
import xarray as xr

from xchm.core.files import open_file, public_name, suffix_of, user_path
from xchm.core.georeference import north_up
from xchm.core.grid import Grid
from xchm.core.raster_files import FileMask, file_mask, rotated_transform, unrotate
from xchm.core.windows import Window, spans
from xchm.errors import LabelError
from xchm.reference.labels import (
    LEAST_COVER,
    LabelOptions,
    Labels,
    block_quantile,
    has_format,
    no_overlap,
    note_outside,
    tiles_under,
)
from xchm.reference.quantities import UnitConverter, common_units, vertical_units
from xchm.reference.spreadsheets import TEXTS

_SUFFIXES = ".tif", ".tiff", ".img", ".asc", ".jp2", ".nc", ".zarr", ".xyz"
# The first line of an ASCII grid, or of gridded XYZ without a header.
_GRID_TEXT = re.compile(rb"(?i)\s*(ncols\s|(-?\d+(\.\d*)?[ \t,;]+){2}-?\d+(\.\d*)?\s*\n)")
_NODATA = "_FillValue", "nodata", "missing_value"
_SOURCE_SIDE = 2048  # About this many pixels a side of the reference are in memory at a time.

Extent = tuple[int, int, int, int]  # The top, bottom, left and right edges, in pixels.


class RasterSource:
    """The label source for a raster, or the tiles of one."""

    options = "crs", "layer"

    def accepts(self, part: Any, options: LabelOptions) -> bool:
        if isinstance(part, str) and _holds_raster(part, options.layer):
            return True
        is_xarray = isinstance(part, xr.DataArray | xr.Dataset)
        return is_xarray or has_format(part, _SUFFIXES, "rasterio")

    def read(self, parts: Sequence[Any], grid: Grid, options: LabelOptions) -> Labels:
        return raster_labels([open_raster(part, options, grid) for part in parts], grid, options)

    def extents(self, parts: Sequence[Any], options: LabelOptions) -> list[Grid]:
        return [open_raster(part, options, None).grid for part in parts]


def _holds_raster(name: str, layer: str | None) -> bool:
    """Look into a text file or a GeoPackage, which may hold either a raster or points."""
    if suffix_of(name) in TEXTS:
        with suppress(OSError), open_file(name) as file:
            return bool(_GRID_TEXT.match(file.read(200)))
    elif suffix_of(name) == ".gpkg" and (tables := _geopackage_rasters(name)):
        import pyogrio
        from pyogrio.errors import DataSourceError

        with suppress(DataSourceError):
            layers = dict(pyogrio.list_layers(name).tolist())
            has_points = any("Point" in str(kind) for kind in layers.values())
            return layer not in layers and (layer in tables or not has_points)
        return True
    return False


@dataclass(frozen=True, eq=False)
class ReferenceRaster:
    """A north-up raster with its grid, which is read one window at a time.

    ``missing`` is one more nodata value, besides those that the raster declares.
    """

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
        """Say whether `read` would return the stored values unchanged."""
        attrs = self.values.attrs
        marked = any(np.isfinite(np.float32(attrs.get(key))) for key in _NODATA)
        scaled = attrs.get("scale_factor", 1) != 1 or attrs.get("add_offset")
        return not (marked or scaled or self.mask) and self.missing is None

    def read(self, window: Window) -> np.ndarray:
        """Read a window in its true scale, with NaN for nodata and masked pixels."""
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


def open_raster(source: Any, options: LabelOptions, grid: Grid | None) -> ReferenceRaster:
    """Open one layer with a known CRS. A raster on the coordinates of ``grid`` may lack its CRS."""
    is_open = isinstance(source, xr.DataArray | xr.Dataset)
    name = f"the {options.called}" if is_open else public_name(source)
    raster = source if is_open else _open_file(source, options.layer)
    if isinstance(raster, xr.Dataset):
        raster = raster.set_coords([name for name in raster if not raster[name].ndim])
        if len(raster) != 1:
            raise LabelError(f"The {options.called} has the variables {list(raster)}. Select one.")
        raster = next(iter(raster.values())).assign_attrs(raster.attrs)
    if transform := rotated_transform(raster):
        raster = _unrotated(_one_layer(raster, name), transform, name)
    try:
        raster, own, _ = north_up(raster)
    except ValueError as error:
        raise LabelError(f"The {options.called} {error}") from None
    mask = file_mask(raster, own)
    if mask and mask.alpha and raster.sizes.get("band") == 2:
        raster = raster.isel(band=0)
    raster, crs = _one_layer(raster, name), options.crs_or(own.crs)
    # Only a reference has the keyword crs=.
    fix = "Pass it, as crs='EPSG:2154'."
    if options.called != "reference":
        fix = "Set it, as .rio.write_crs('EPSG:2154')."
    if crs is None:
        if not (grid and np.array_equal(own.x, grid.x) and np.array_equal(own.y, grid.y)):
            raise LabelError(f"There is no CRS in {name}. {fix}")
        crs = grid.crs  # It was made on the cube's own coordinates.
    elif crs.is_engineering and grid and crs != grid.crs:
        raise LabelError(
            f"The CRS of {name} is a local one ({crs.name}), so its place on Earth is unknown. "
            f"Find the true CRS. {fix}"
        )
    return ReferenceRaster(raster, replace(own, crs=crs), name, mask)


def _open_file(source: Any, layer: str | None) -> xr.DataArray | xr.Dataset:
    import rioxarray
    from rasterio.errors import RasterioError

    _collect_at_exit()
    path = user_path(source) if isinstance(source, str | os.PathLike) else source
    opening: dict[str, Any] = {"mask_and_scale": True, "cache": False}
    suffix = suffix_of(path) if isinstance(path, str) else ""
    if suffix == ".gpkg" and len(tables := _geopackage_rasters(path)) > 1:
        if layer not in tables:
            raise LabelError(f"{public_name(path)} holds {tables}. Pick one with layer=.")
        opening["table"] = layer
    try:
        if suffix in (".nc", ".zarr"):
            return xr.open_dataset(path, cache=False)  # GDAL misses the axes of many of these.
        raster = rioxarray.open_rasterio(path, parse_coordinates=False, **opening)
    except OSError, RasterioError:
        advice = "Check that it exists and that GDAL can read it."
        if suffix in (".xyz", ".txt", ".csv"):
            advice = (
                "Three numbers a line must form a regular grid, row by row. For scattered points, "
                "save it as CSV with a header such as x,y,height."
            )
        raise LabelError(f"Can't open {public_name(path)} as a raster. {advice}") from None
    if isinstance(raster, list):
        raise LabelError(f"{public_name(path)} holds several grids. Open it and pass one variable.")
    affine = raster.rio.transform()
    if affine.b or affine.d:
        return raster  # A rotated raster's coordinates would take more memory than its pixels.
    x, y = (np.arange(raster.sizes[axis]) + 0.5 for axis in "xy")
    return raster.assign_coords(x=affine.c + affine.a * x, y=affine.f + affine.e * y)


@cache
def _collect_at_exit() -> None:
    """Free files before Python shuts down. A rasterio file freed later prints an empty error."""
    atexit.register(gc.collect)


def _geopackage_rasters(path: str) -> list[str]:
    """List the names of the rasters in a GeoPackage."""
    import rasterio

    try:
        with warnings.catch_warnings(action="ignore"), rasterio.open(path) as file:
            listed = [name.rpartition(":")[2] for name in file.subdatasets]
            return listed or [file.tags().get("IDENTIFIER", "")]
    except OSError:
        return []


def _one_layer(raster: xr.DataArray, name: str) -> xr.DataArray:
    single = [dim for dim, size in raster.sizes.items() if size == 1 and dim not in ("y", "x")]
    raster = raster.squeeze(single)
    if raster.ndim != 2:
        raise LabelError(f"There are the sizes {dict(raster.sizes)} in {name}. Select one layer.")
    return raster.transpose("y", "x")


def _unrotated(raster: xr.DataArray, transform: Any, name: str) -> xr.DataArray:
    """Resample a rotated raster onto a north-up grid."""
    values, grid = unrotate(partial(_decode, raster, name), raster.shape, transform, None)
    decoded = {*_NODATA, "scale_factor", "add_offset"}
    attrs = {key: value for key, value in raster.attrs.items() if key not in decoded}
    result = xr.DataArray(values, {"y": grid.y, "x": grid.x}, ("y", "x"), raster.name, attrs)
    return result.rio.write_crs(raster.rio.crs) if raster.rio.crs else result


def raster_labels(
    rasters: Sequence[ReferenceRaster], grid: Grid, options: LabelOptions, nearest: bool = False
) -> Labels:
    """Aggregate rasters onto a grid. With ``nearest``, a pixel takes the value at its centre."""
    # rasterio hides this warning for its in-memory rasters, but its way fails between threads.
    warnings.filterwarnings("ignore", "Dataset has no geotransform", module="rasterio.warp")
    windows = {raster: window for raster in rasters if (window := _overlap(raster.grid, grid))}
    if not windows:
        raise no_overlap(rasters[0].grid, grid, called=options.called)
    note_outside([raster.name for raster in rasters if raster not in windows], len(rasters))
    declared = {raster.units for raster in rasters} - {None}
    shared = declared.pop() if len(declared) == 1 else None
    converters = [UnitConverter.of(r.units or shared, options, r.grid.crs) for r in windows]
    mosaics: list[_Mosaic] = []
    for raster, converter in zip(windows, converters, strict=True):
        _add_to_mosaic(raster, converter, mosaics)
    units = common_units(converter.units for converter in converters)
    read = partial(_read_mosaics, mosaics, grid, options.quantile, nearest)
    return Labels(grid, tiles_under(windows.values()), read, units)


@dataclass(frozen=True, eq=False)
class _Mosaic:
    """Rasters whose pixels line up with ``grid``, keyed by their extents on it."""

    grid: Grid
    tiles: dict[Extent, tuple[ReferenceRaster, UnitConverter]]

    def read(self, extent: Extent) -> np.ndarray | None:
        """Read an extent, or return None if no raster touches it. The first raster lies on top."""
        top, bottom, left, right = extent
        values = None
        for (north, south, west, east), (raster, converter) in self.tiles.items():
            rows = slice(max(top, north), min(bottom, south))
            columns = slice(max(left, west), min(right, east))
            if rows.start < rows.stop and columns.start < columns.stop:
                if values is None:
                    values = np.full((bottom - top, right - left), np.nan, np.float32)
                part = values[_relative_to(rows, top), _relative_to(columns, left)]
                raw = raster.read((_relative_to(rows, north), _relative_to(columns, west)))
                found = converter(converter.without_codes(raw))
                np.copyto(part, found, where=np.isnan(part))
        return values


def _add_to_mosaic(
    raster: ReferenceRaster, converter: UnitConverter, mosaics: list[_Mosaic]
) -> None:
    """Add a raster to the mosaic that it lines up with, or start a new mosaic."""
    own = raster.grid
    for mosaic in mosaics:
        if extent := _aligned_extent(own, mosaic.grid):
            if extent in mosaic.tiles:
                raise LabelError(
                    f"{mosaic.tiles[extent][0].name} and {raster.name} cover the same ground, so "
                    "they are not tiles of one map. Pass a pattern, such as 'tiles/*_chm.tif'."
                )
            mosaic.tiles[extent] = raster, converter
            return
    mosaics.append(_Mosaic(own, {(0, own.shape[0], 0, own.shape[1]): (raster, converter)}))


def _read_mosaics(
    mosaics: list[_Mosaic], grid: Grid, quantile: float | None, nearest: bool, window: Window
) -> np.ndarray:
    """Aggregate the mosaics onto one window of the grid, in parts that fit in memory."""
    target = grid[window]
    values = np.full(target.shape, np.nan, np.float32)
    for mosaic in mosaics:
        top, bottom, left, right = _edges(target[:1, :1], mosaic.grid)
        ratio = max(bottom - top, right - left, 1)  # The source's pixels across one of ours.
        # Another CRS rotates the grid, so samples must be denser to meet every pixel.
        factor = int(np.ceil(ratio - 1e-6 if mosaic.grid.crs == grid.crs else 1.5 * ratio))
        side = max(_SOURCE_SIDE // factor, 1)
        sampling = (1, 0.5) if nearest else (factor, quantile)  # One sample is its own median.
        for part in product(spans(target.shape[0], side), spans(target.shape[1], side)):
            found = _aggregate(mosaic, target[part], *sampling)
            np.copyto(values[part], found, where=np.isnan(values[part]))
    return values


def _aggregate(mosaic: _Mosaic, target: Grid, factor: int, quantile: float | None) -> Any:
    """Resample a mosaic onto ``target``. A quantile is taken of ``factor``² samples per pixel."""
    from affine import Affine
    from rasterio.enums import Resampling
    from rasterio.warp import reproject

    aligned = _aligned_extent(target, mosaic.grid)
    top, _, left, _ = extent = aligned or _extent(target, mosaic.grid)
    if (values := mosaic.read(extent)) is None:
        return np.nan
    if aligned:
        return values
    origin = mosaic.grid.transform @ Affine.translation(left, top)
    warp = partial(
        reproject, src_transform=origin, src_crs=mosaic.grid.crs, dst_crs=target.crs, tolerance=0
    )
    if quantile is not None:
        fine = np.full(np.multiply(target.shape, factor), np.nan, np.float32)
        transform = target.transform @ Affine.scale(1 / factor)
        warp(values, fine, dst_transform=transform, dst_nodata=np.nan, tolerance=0.125)
        return block_quantile(fine, factor, quantile)
    sums = np.stack([np.nan_to_num(values), np.isfinite(values)])
    total, cover = means = np.zeros((2, *target.shape), np.float32)
    warp(sums, means, dst_transform=target.transform, resampling=Resampling.average)
    return np.divide(total, cover, out=np.full_like(total, np.nan), where=cover >= LEAST_COVER)


def _overlap(source: Grid, grid: Grid) -> Window | None:
    """Find the window of ``grid`` that ``source`` covers, if there is one."""
    # Cut the reference first: a continent's bounds don't transform into one UTM zone.
    nearby = _clipped(_extent(grid, source), source)
    return nearby and _clipped(_extent(source[nearby], grid), grid)


def _aligned_extent(part: Grid, grid: Grid) -> Extent | None:
    """Return the extent of ``part`` on ``grid``, or None if their pixels do not line up."""
    if (corner := grid.offset_of(part)) is None:
        return None
    return corner[0], corner[0] + part.shape[0], corner[1], corner[1] + part.shape[1]


def _extent(part: Grid, grid: Grid) -> Extent:
    """Return the pixels of ``grid`` that ``part`` touches, even beyond the grid's edges."""
    top, bottom, left, right = _edges(part, grid)
    return math.floor(top), math.ceil(bottom), math.floor(left), math.ceil(right)


def _edges(part: Grid, grid: Grid) -> np.ndarray:
    """Return the fractional top, bottom, left and right of ``part`` on ``grid``."""
    from rasterio.warp import transform_bounds

    same = part.crs == grid.crs
    bounds = part.bounds if same else transform_bounds(part.crs, grid.crs, *part.bounds)
    west, south, east, north = np.nan_to_num(bounds, posinf=1e9, neginf=-1e9)
    rows, columns = grid.locate(np.array([west, east]), np.array([north, south]))
    return np.concatenate([rows, columns])


def _clipped(extent: Extent, grid: Grid) -> Window | None:
    top, bottom, left, right = extent
    rows = slice(max(top, 0), min(bottom, grid.shape[0]))
    columns = slice(max(left, 0), min(right, grid.shape[1]))
    return (rows, columns) if rows.start < rows.stop and columns.start < columns.stop else None


def _relative_to(span: slice, origin: int) -> slice:
    return slice(span.start - origin, span.stop - origin)
