"""Rasters in any CRS and resolution, aggregated onto a grid."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Any

import numpy as np

from xchm.errors import LabelError
from xchm.grid import Bounds, Grid, Window, spans
from xchm.reference.labels import (
    LEAST_COVER,
    Labels,
    block_quantile,
    no_overlap,
    note_outside,
    places_in,
)
from xchm.reference.raster import Raster
from xchm.reference.reading import Reading
from xchm.reference.units import Gauge, common_units

_SOURCE_SIDE = 2048  # About how much of the reference is in memory at a time.

Extent = tuple[int, int, int, int]  # Top, bottom, left and right.


@dataclass(frozen=True, eq=False)
class _Mosaic:
    """Tiles whose pixels line up with ``grid``, by their extents on it. The first lies on top."""

    grid: Grid
    tiles: dict[Extent, tuple[Raster, Gauge]]

    def read(self, extent: Extent) -> np.ndarray | None:
        top, bottom, left, right = extent
        values = None
        for (north, south, west, east), (raster, gauge) in self.tiles.items():
            rows = slice(max(top, north), min(bottom, south))
            columns = slice(max(left, west), min(right, east))
            if rows.start < rows.stop and columns.start < columns.stop:
                if values is None:
                    values = np.full((bottom - top, right - left), np.nan, np.float32)
                part = values[_moved(rows, top), _moved(columns, left)]
                raw = raster.read((_moved(rows, north), _moved(columns, west)))
                found = gauge(gauge.without_codes(raw))
                np.copyto(part, found, where=np.isnan(part))
        return values


def raster_labels(
    rasters: Sequence[Raster], grid: Grid, reading: Reading, nearest: bool = False
) -> Labels:
    """``nearest`` takes the value at each pixel's centre, in place of an aggregate."""
    # rasterio means to hide this from its in-memory rasters, in a way that fails between threads.
    warnings.filterwarnings("ignore", "Dataset has no geotransform", module="rasterio.warp")
    windows = {raster: window for raster in rasters if (window := _overlap(raster.grid, grid))}
    if not windows:
        raise no_overlap(rasters[0].grid.bounds, rasters[0].grid.crs, grid)
    note_outside([raster.name for raster in rasters if raster not in windows], len(rasters))
    declared = {raster.units for raster in rasters} - {None}
    shared = declared.pop() if len(declared) == 1 else None
    gauges = {
        raster: Gauge.of(raster.units or shared, reading, raster.grid.crs) for raster in windows
    }
    mosaics: list[_Mosaic] = []
    for raster, gauge in gauges.items():
        _place(raster, gauge, mosaics)
    units = common_units(gauge.units for gauge in gauges.values())
    source = partial(_read, mosaics, grid, reading.quantile, nearest)
    return Labels(grid, places_in(windows.values()), source, units)


def _lined_up(part: Grid, grid: Grid) -> Extent | None:
    if (corner := grid.offset_of(part)) is None:
        return None
    return corner[0], corner[0] + part.shape[0], corner[1], corner[1] + part.shape[1]


def _place(raster: Raster, gauge: Gauge, mosaics: list[_Mosaic]) -> None:
    own = raster.grid
    for mosaic in mosaics:
        if extent := _lined_up(own, mosaic.grid):
            if extent in mosaic.tiles:
                raise LabelError(
                    f"{mosaic.tiles[extent][0].name} and {raster.name} cover the same ground, so "
                    "they are not tiles of one map. Pass a pattern, such as 'tiles/*_chm.tif'."
                )
            mosaic.tiles[extent] = raster, gauge
            return
    mosaics.append(_Mosaic(own, {(0, own.shape[0], 0, own.shape[1]): (raster, gauge)}))


def _read(
    mosaics: list[_Mosaic], grid: Grid, quantile: float | None, nearest: bool, window: Window
) -> np.ndarray:
    target = grid[window]
    values = np.full(target.shape, np.nan, np.float32)
    for mosaic in mosaics:
        centre = target[slice(0, 1), slice(0, 1)]
        top, bottom, left, right = _edges(_bounds_in(centre, mosaic.grid), mosaic.grid)
        ratio = max(bottom - top, right - left, 1)  # The source's pixels across one of ours.
        # Samples on a turned grid must be denser, to meet every pixel.
        factor = int(np.ceil(ratio - 1e-6 if mosaic.grid.crs == grid.crs else 1.5 * ratio))
        side = max(_SOURCE_SIDE // factor, 1)
        for part in product(spans(target.shape[0], side), spans(target.shape[1], side)):
            how = (1, 0.5) if nearest else (factor, quantile)
            found = _aggregate(mosaic, target[part], *how)
            np.copyto(values[part], found, where=np.isnan(values[part]))
    return values


def _aggregate(mosaic: _Mosaic, target: Grid, factor: int, quantile: float | None) -> Any:
    from affine import Affine
    from rasterio.enums import Resampling
    from rasterio.warp import reproject

    same = _lined_up(target, mosaic.grid)
    top, _, left, _ = extent = same or _extent(target, mosaic.grid)
    if (values := mosaic.read(extent)) is None:
        return np.nan
    if same:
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


def _moved(span: slice, origin: int) -> slice:
    return slice(span.start - origin, span.stop - origin)


def _bounds_in(grid: Grid, other: Grid) -> Bounds:
    from rasterio.warp import transform_bounds

    same = grid.crs == other.crs
    return grid.bounds if same else transform_bounds(grid.crs, other.crs, *grid.bounds)


def _edges(bounds: Bounds, grid: Grid) -> np.ndarray:
    west, south, east, north = np.nan_to_num(bounds, posinf=1e9, neginf=-1e9)
    rows, columns = grid.locate(np.array([west, east]), np.array([north, south]))
    return np.concatenate([rows, columns])


def _extent(part: Grid, grid: Grid) -> Extent:
    """``part`` in the pixels of ``grid``, past its edges too."""
    top, bottom, left, right = _edges(_bounds_in(part, grid), grid)
    return int(top // 1), int(-(-bottom // 1)), int(left // 1), int(-(-right // 1))


def _clipped(extent: Extent, grid: Grid) -> Window | None:
    top, bottom, left, right = extent
    rows = slice(max(top, 0), min(bottom, grid.shape[0]))
    columns = slice(max(left, 0), min(right, grid.shape[1]))
    return (rows, columns) if rows.start < rows.stop and columns.start < columns.stop else None


def _overlap(source: Grid, grid: Grid) -> Window | None:
    # Cut the reference first: a continent's bounds don't transform into one UTM zone.
    nearby = _clipped(_extent(grid, source), source)
    return nearby and _clipped(_extent(source[nearby], grid), grid)
