"""Write one layer of a map as a cloud-optimised GeoTIFF."""

from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from xxhash import xxh3_64_digest

from xchm.errors import StoreError
from xchm.grid import Grid, north_up, spans
from xchm.imagery.sources import sliceable
from xchm.mapping.record import FOOTPRINT

_BLOCK = 512
_GDAL_CACHE = 64 * 2**20
_OPTIONS = {"bigtiff": "if_safer", "num_threads": "all_cpus"}
# The default resampling, cubic, overshoots into negative heights and variances.
_COG = {
    "driver": "COG",
    "compress": "deflate",
    "predictor": "yes",
    "overview_resampling": "average",
}
Span = tuple[int, int]


def write_geotiff(data: xr.Dataset, variable: str, index: tuple[int, ...], path: Path) -> None:
    """The COG driver would hold all of a file in memory, so a tiled one is written and copied.

    GDAL can close a file on a full disk without an error, so the copy is read back.
    """
    import rasterio
    import rasterio.shutil
    from rasterio._err import CPLE_BaseError
    from rasterio.errors import RasterioError

    layer, plain, hashes = data[variable], path.with_suffix(".plain"), {}
    profile = _profile(north_up(layer)[1], layer)
    try:
        with rasterio.Env(GDAL_CACHEMAX=_GDAL_CACHE):
            with rasterio.open(plain, "w", **profile, **_OPTIONS) as file:
                for window, block in _blocks(layer, index, profile["dtype"]):
                    file.write(block, 1, window=window)
                    hashes[window] = _hash(block)
                file.set_band_description(1, variable)
                file.set_band_unit(1, str(layer.attrs.get("units", "")))
                tags = {str(key): str(value) for key, value in data.attrs.items()}
                file.update_tags(**{key: tags[key] for key in tags if key != FOOTPRINT})
            rasterio.shutil.copy(plain, path, **_COG, **_OPTIONS)
            with rasterio.open(path, num_threads="all_cpus") as file:
                whole = all(_hash(file.read(1, window=w)) == hashes[w] for w in hashes)
        cause = "" if whole else "it reads back differently"
    except (CPLE_BaseError, RasterioError) as error:
        cause = str(error)
    if cause:
        raise StoreError(
            f"Can't write {path} ({cause}). If the disk is full, make room and repeat the call, "
            "or choose another place."
        )
    plain.unlink()


def _hash(block: np.ndarray) -> bytes:
    """GDAL doesn't keep the bits of a NaN, nor a zero's sign, in a block that has nothing else."""
    return xxh3_64_digest(np.where(block == block, block + 0, 1).data)


def _blocks(
    layer: xr.DataArray, index: tuple[int, ...], dtype: np.dtype
) -> Iterator[tuple[tuple[Span, ...], np.ndarray]]:
    """North up."""
    _, grid, flips = north_up(layer)
    values = sliceable(layer.variable)
    for window in product(*(spans(size, 4 * _BLOCK) for size in grid.shape)):
        source = (
            slice(size - span.stop, size - span.start) if axis in flips else span
            for axis, span, size in zip("yx", window, grid.shape, strict=True)
        )
        block = np.asarray(values[*index, *source])[*(flips.get(a, slice(None)) for a in "yx")]
        yield tuple((s.start, s.stop) for s in window), np.ascontiguousarray(block, dtype)


def _profile(grid: Grid, layer: xr.DataArray) -> dict[str, Any]:
    dtype = np.dtype(np.uint8) if layer.dtype == bool else layer.dtype
    return {
        "driver": "GTiff",
        "height": grid.shape[0],
        "width": grid.shape[1],
        "count": 1,
        "dtype": dtype,
        "nodata": layer.attrs.get("_FillValue", np.nan if dtype.kind == "f" else None),
        "crs": grid.crs,
        "transform": grid.transform,
        "tiled": True,
        "blockxsize": _BLOCK,
        "blockysize": _BLOCK,
        "compress": "zstd",
        "zstd_level": 1,
    }
