"""Store a map as cloud-optimised GeoTIFFs."""

import os
import re
from collections.abc import Iterator, Mapping
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr
from xxhash import xxh3_64_digest

from xchm.core.files import check_suffix
from xchm.core.georeference import north_up
from xchm.core.grid import Grid
from xchm.core.internals import gdal_error
from xchm.core.windows import spans
from xchm.errors import StoreError, XchmError, list_some, warn
from xchm.imagery.layer_sources import sliceable
from xchm.mapping.attributes import FOOTPRINT
from xchm.storage.folder import Folder, open_folder
from xchm.storage.layout import Layout, rasters_of, storable_map
from xchm.storage.zarr_store import open_map, write_map

_WORK = ".xchm-cog"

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


def to_cog(
    data: xr.Dataset | xr.DataArray,
    folder: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    storage_options: Mapping[str, Any] | None = None,
) -> list[str]:
    """Write one cloud-optimised GeoTIFF for each variable, and for each year if there are years.

    A lazy map is first stored as Zarr inside ``folder``. So the model runs once, and repeating
    the call resumes it. Memory does not depend on the map's size.

    Parameters
    ----------
    data : xarray.Dataset or xarray.DataArray
        A map from `predict`, or any other raster with a CRS.
    folder : str or path
        A path, or a URL such as "s3://bucket/maps".
    overwrite : bool, default False
        Whether to replace files of the same names. Other files are left alone.
    storage_options : dict, optional
        Credentials and other options for fsspec.

    Returns
    -------
    list of str
        The files, such as ``height.tif`` or ``height_2023.tif``.

    Examples
    --------
    >>> files = out[["height", "variance"]].chm.to_cog("maps")
    >>> [name.rpartition("/")[2] for name in files]
    ['height.tif', 'variance.tif']
    """
    data, target = storable_map(data), open_folder(folder, storage_options)
    check_cog_folder(data, target, overwrite)
    files, work = _files(data), open_folder(f"{target.url}/{_WORK}", storage_options)
    if others := [n for n in data if n not in rasters_of(data) and data[n].ndim]:
        warn(
            f"These variables are no rasters of numbers, and are not written: {list_some(others)}."
        )
    with work.locked():
        if any(sliceable(data[name].variable) is None for name in rasters_of(data)):
            store = open_folder(f"{work.url}/map.zarr", storage_options)
            write_map(store, Layout.of(data), overwrite, assume_same=False)
            data = open_map(store.url, storage_options=storage_options)
        with work.drafts() as drafts:
            for name, (variable, index) in files.items():
                write_geotiff(data, variable, index, drafts / name)
            check_cog_folder(data, target, overwrite)  # Another run may have finished meanwhile.
            target.remove(target.children() & files.keys())  # Old and new layers must never mix.
            for name in files:
                target.take(drafts / name, name)
        target.remove_tree(_WORK)
    return [f"{target}/{name}" for name in files]


def check_cog_folder(data: xr.Dataset, target: Folder, overwrite: bool) -> None:
    children = target.children()
    if "." in children:
        raise FileExistsError(f"{target} is a file. GeoTIFFs go into a folder.")
    if not children:
        check_suffix(target, (), "a folder of GeoTIFFs, one for each variable", "Name a folder.")
    if (taken := sorted(children & _files(data).keys())) and not overwrite:
        raise FileExistsError(
            f"{target} already has {', '.join(taken)}. Choose another folder, or pass "
            "overwrite=True."
        )


def _files(data: xr.Dataset) -> dict[str, tuple[str, tuple[int, ...]]]:
    files = {}
    for variable in rasters_of(data):
        leading = data[variable].dims[:-2]
        for index in np.ndindex(data[variable].shape[:-2]):
            labels = (str(data[dim].values[i])[:19] for dim, i in zip(leading, index, strict=True))
            name = re.sub(r"[^\w.-]", "-", "_".join([variable, *labels])) + ".tif"
            if name in files:
                raise XchmError(f"Two layers would both be {name}. Rename or drop one.")
            files[name] = variable, index
    return files


def write_geotiff(data: xr.Dataset, variable: str, index: tuple[int, ...], path: Path) -> None:
    """Write one layer, and read it back.

    The COG driver would hold all of a file in memory, so a tiled one is written and copied.
    GDAL can close a file on a full disk without an error, which is why the copy is read back.
    """
    import rasterio
    import rasterio.shutil
    from rasterio.errors import RasterioError

    layer, plain, hashes = data[variable], path.with_suffix(".plain"), {}
    _, grid, flips = north_up(layer)
    profile = _profile(grid, layer)
    try:
        with rasterio.Env(GDAL_CACHEMAX=_GDAL_CACHE):
            with rasterio.open(plain, "w", **profile, **_OPTIONS) as file:
                for window, block in _blocks(layer, index, profile["dtype"], flips):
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
    except (gdal_error(), RasterioError) as error:
        cause = str(error)
    if cause:
        raise StoreError(
            f"Can't write {path} ({cause}). If the disk is full, make room and repeat the call, "
            "or choose another place."
        )
    plain.unlink()


def _hash(block: np.ndarray) -> bytes:
    """Hash a block without the bits of NaNs and the signs of zeros, which GDAL may not keep."""
    return xxh3_64_digest(np.where(block == block, block + 0, 1).data) + xxh3_64_digest(
        (block == block).data
    )


def _blocks(
    layer: xr.DataArray, index: tuple[int, ...], dtype: np.dtype, flips: dict[str, slice]
) -> Iterator[tuple[tuple[Span, ...], np.ndarray]]:
    """Give the layer's windows and their values, north up."""
    values = sliceable(layer.variable)
    for window in product(*(spans(size, 4 * _BLOCK) for size in layer.shape[-2:])):
        source = (
            slice(size - span.stop, size - span.start) if axis in flips else span
            for axis, span, size in zip("yx", window, layer.shape[-2:], strict=True)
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
