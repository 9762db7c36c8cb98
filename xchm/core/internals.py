"""Every use of a private or undocumented name of Dask, xarray, Zarr, Numba and rasterio.

A new release of these libraries may change such a name without notice. The tests of this module
then fail, and only this module needs repair. Each library is imported only when it is needed.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import numpy as np
    import xarray as xr

# The name of a Dask array from xarray's open_zarr or open_dataset begins with this.
OPENED_FILE_PREFIX = "open_dataset-"
# dask.array.from_array keeps its input in the graph under this prefix and the array's name.
_INPUT_PREFIX = "original-"


def is_in_memory(variable: xr.Variable) -> bool:
    """Say whether xarray holds the values in memory, and not in a file or in a Dask graph."""
    return variable._in_memory


def wrapped_array(variable: xr.Variable, prefix: str) -> Any:
    """Give the array that ``dask.array.from_array`` wrapped under a name with this prefix.

    The result is None if the variable is not on Dask, or if it was edited afterwards.
    """
    if variable.chunks is None or not variable.data.name.startswith(prefix):
        return None
    key = _INPUT_PREFIX + variable.data.name
    return variable.data.dask.layers.get(key, {}).get(key)


def source_zarr_arrays(variable: xr.Variable) -> list[Any]:
    """Give the Zarr array behind each source of a lazy variable, and None for any other file."""
    if variable.chunks is None:
        return [_unwrap_zarr(variable._data)]
    layers = variable.data.dask.layers
    keys = (key for key in sorted(layers) if key.startswith(_INPUT_PREFIX + OPENED_FILE_PREFIX))
    return [_unwrap_zarr(layers[key].get(key)) for key in keys]


def _unwrap_zarr(array: Any) -> Any:
    from xarray.backends.zarr import ZarrArrayWrapper

    while not isinstance(array, ZarrArrayWrapper):
        if (array := getattr(array, "array", None)) is None:
            return None
    return array.get_array()


def list_zarr_files(array: Any) -> dict[str, dict[str, Any]]:
    """List the files of a Zarr array in an fsspec store, with the details of each file."""
    from zarr.core.sync import sync

    # The store's file system is asynchronous, and belongs to the event loop of Zarr.
    return sync(array.store.fs._find(f"{array.store.path}/{array.path}", detail=True))


def hash_bytes(content: np.ndarray) -> bytes:
    """Hash an array of bytes. Unlike ``tokenize``, this can run in several threads at once."""
    from dask.hashing import hash_buffer

    return hash_buffer(content)


def needs_cluster(graph: Any) -> bool:
    """Say whether a Dask graph has persisted chunks or peer-to-peer rechunking.

    Such tasks can run only on the scheduler of dask.distributed.
    """
    return any(map(_is_from_distributed, graph.layers.values()))


def _is_from_distributed(layer: Mapping[Any, Any]) -> bool:
    makers: list[Any] = [type(layer)]
    if tasks := getattr(layer, "mapping", None):
        # A layer may be huge, and its first and last task show what made it.
        for task in next(iter(tasks.values())), next(reversed(tasks.values())):
            makers += [type(task), getattr(task, "func", None)]
    return any(str(getattr(maker, "__module__", "")).startswith("distributed") for maker in makers)


def stamp_numba_cache(compiled: Any, stamp: str) -> None:
    """Make a compiled function's cache valid for this stamp, and not for its file's time."""
    compiled._cache._cache_file._source_stamp = stamp


def numba_instructions() -> list[str]:
    """List the instruction sets that Numba compiles for, such as "+avx2"."""
    from numba.core.registry import cpu_target

    return cpu_target.target_context.codegen().magic_tuple()[2].split(",")


def numba_code_helpers() -> Any:
    """Give Numba's helpers for writing LLVM code."""
    from numba.core import cgutils

    return cgutils


def gdal_error() -> type[Exception]:
    """Give the class of the errors that rasterio passes on from GDAL."""
    from rasterio._err import CPLE_BaseError

    return CPLE_BaseError
