"""Find where the values of a layer come from, to read them directly and to identify them.

Any operation on a Dask array changes its name, so an unchanged name proves that nothing was edited.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from xchm.core import internals
from xchm.core.parallel import thread_pool

if TYPE_CHECKING:
    from xchm.imagery.stac.archive import ArchiveLayer


STAC_PREFIX = "xchm-stac-"
_FILE_DETAILS = "name", "size", "ETag", "etag", "mtime"  # What object stores tell of a file.


def stac_layer(layer: xr.Variable) -> ArchiveLayer | None:
    """Give the layer as `open_stac` made it, or None if it has been edited."""
    return internals.wrapped_array(layer, STAC_PREFIX)


def sliceable(layer: xr.Variable) -> Any:
    """Give an array that reads only the window asked for, or None if Dask must compute it."""
    if layer.chunks is not None:
        return internals.wrapped_array(layer, internals.OPENED_FILE_PREFIX)
    return layer if is_lazy_file(layer) else layer.values


def is_lazy_file(layer: xr.Variable) -> bool:
    """Say whether the layer was opened without Dask, and is not yet read."""
    return layer.chunks is None and not internals.is_in_memory(layer)


def steps_per_chunk(layer: xr.Variable) -> int:
    """Count the time steps that the layer's file keeps in one chunk."""
    depth = layer.encoding.get("preferred_chunks", {}).get("time", 1)
    return 1 if internals.is_in_memory(layer) else int(np.max(depth))


def layer_tokens(layers: Iterable[xr.Variable]) -> list[str]:
    """Give a hash for each layer, which is the same in any process until the values change.

    Values in memory are hashed. Files are not read, but are known by their names and times.
    """
    with thread_pool("hash") as pool:
        return list(pool.map(_layer_token, layers))


def _layer_token(layer: xr.Variable) -> str:
    from dask.base import tokenize

    if layer.chunks:
        files = [_zarr_token(array) for array in internals.source_zarr_arrays(layer)]
        return tokenize(layer.data.name, files) if any(files) else layer.data.name
    if not is_lazy_file(layer):
        steps = (np.ascontiguousarray(step).view(np.uint8) for step in layer.values)
        return tokenize(b"".join(map(internals.hash_bytes, steps)), layer.dtype.str, layer.shape)
    source = Path(layer.encoding.get("source", ""))
    if source.is_file():
        return tokenize(str(source.resolve()), source.stat().st_mtime_ns, layer.shape)
    return tokenize(layer, *map(_zarr_token, internals.source_zarr_arrays(layer)))


def _zarr_token(array: Any) -> str:
    """Hash the sizes and times of a Zarr array's files. The text is empty for other arrays.

    xarray names an array by the time of the store's folder, which stays as it was when chunks
    are rewritten in place.
    """
    from dask.base import tokenize

    if array is None:
        return ""
    store, path = array.store, array.path
    if hasattr(store, "root"):
        found = [(str(file), file.stat()) for file in sorted(Path(store.root, path).rglob("*"))]
        return tokenize(str([(name, facts.st_size, facts.st_mtime_ns) for name, facts in found]))
    if hasattr(store, "fs") and "http" not in str(store.fs.protocol):  # The web has no listings.
        listed = internals.list_zarr_files(array)
        details = [[listed[name].get(key) for key in _FILE_DETAILS] for name in sorted(listed)]
        return tokenize(str(details))
    return ""
