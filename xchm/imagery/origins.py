"""What lies under a cube's layers: whether they can be read directly, and what they are called.

A Dask array's name changes with any operation on it, so a name proves that nothing was edited.
"""

from __future__ import annotations

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

if TYPE_CHECKING:
    from xchm.imagery.stac.archive import ArchiveLayer


STAC_PREFIX = "xchm-stac-"
_FILE_PREFIX = "open_dataset-"  # Of xarray's open_zarr and open_dataset.
_VERSIONS = "name", "size", "ETag", "etag", "mtime"  # What object stores tell of a file.


def stac_layer(layer: xr.Variable) -> ArchiveLayer | None:
    """The layer as `open_stac` made it, or None if it has been edited."""
    return _original(layer, STAC_PREFIX)


def sliceable(layer: xr.Variable) -> Any:
    """An array that reads only the window asked for, or None if Dask must compute it."""
    if layer.chunks is not None:
        return _original(layer, _FILE_PREFIX)
    return layer if is_lazy_file(layer) else layer.values


def is_lazy_file(layer: xr.Variable) -> bool:
    """Opened without Dask, and not yet read."""
    return layer.chunks is None and not layer._in_memory


def stored_depth(layer: xr.Variable) -> int:
    """The time steps that its file keeps in one chunk."""
    depth = layer.encoding.get("preferred_chunks", {}).get("time", 1)
    return int(np.max(depth)) if not layer._in_memory else 1


def layer_tokens(layers: Iterable[xr.Variable]) -> list[str]:
    """The same in any process while the values are. Only values in memory are hashed."""
    from dask.system import CPU_COUNT

    with ThreadPoolExecutor(CPU_COUNT) as pool:
        return list(pool.map(_layer_token, layers))


def _layer_token(layer: xr.Variable) -> str:
    from dask.base import tokenize
    from dask.hashing import hash_buffer

    if layer.chunks:
        files = [_zarr_files(array) for array in _opened_arrays(layer.data.dask)]
        return tokenize(layer.data.name, files) if any(files) else layer.data.name
    if not is_lazy_file(layer):
        # Not through tokenize, which admits one thread at a time.
        hashes = [hash_buffer(np.ascontiguousarray(step).view(np.uint8)) for step in layer.values]
        return tokenize(b"".join(hashes), layer.dtype.str, layer.shape)
    source = Path(layer.encoding.get("source", ""))
    if source.is_file():
        return tokenize(str(source.resolve()), source.stat().st_mtime_ns, layer.shape)
    return tokenize(layer, _zarr_files(layer._data))


def _original(layer: xr.Variable, prefix: str) -> Any:
    """The array that ``dask.array.from_array`` was given, if the layer is only that."""
    if layer.chunks is None or not layer.data.name.startswith(prefix):
        return None
    key = f"original-{layer.data.name}"
    return layer.data.dask.layers.get(key, {}).get(key)


def _opened_arrays(graph: Any) -> list[Any]:
    keys = (key for key in sorted(graph.layers) if key.startswith(f"original-{_FILE_PREFIX}"))
    return [graph.layers[key].get(key) for key in keys]


def _zarr_files(array: Any) -> str:
    """Hash the sizes and times of a Zarr array's files. The text is empty for other arrays.

    xarray names an array by the time of the store's folder, which stays as it was when chunks
    are rewritten in place.
    """
    from dask.base import tokenize
    from xarray.backends.zarr import ZarrArrayWrapper

    while not isinstance(array, ZarrArrayWrapper):
        if (array := getattr(array, "array", None)) is None:
            return ""
    store, path = array.get_array().store, array.get_array().path
    if hasattr(store, "root"):
        found = [(str(file), file.stat()) for file in sorted(Path(store.root, path).rglob("*"))]
        return tokenize(str([(name, facts.st_size, facts.st_mtime_ns) for name, facts in found]))
    if hasattr(store, "fs") and "http" not in str(store.fs.protocol):  # The web has no listings.
        from zarr.core.sync import sync

        listed = sync(store.fs._find(f"{store.path}/{path}", detail=True))
        return tokenize(str([[listed[name].get(k) for k in _VERSIONS] for name in sorted(listed)]))
    return ""
