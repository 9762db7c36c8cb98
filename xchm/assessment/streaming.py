"""Go through rasters a window at a time, on every core.

Pixels come from the current Dask scheduler, and are worked on here. So a cluster's workers need
not see the reference or the polygons.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from itertools import pairwise, product
from os import getpid
from typing import Any

import numpy as np
import xarray as xr

from xchm.bars import progress_bar
from xchm.grid import Window
from xchm.imagery.probe import on_cluster
from xchm.imagery.sources import sliceable
from xchm.mapping.running import thread_count
from xchm.sharing import small_gdal_cache

SIDE = 1024
_MOST_THREADS = 16


def tiling(layer: xr.Variable) -> dict[tuple[int, int], Window]:
    """By row and column. Windows hold whole chunks, so that none is computed twice."""
    rows, columns = (enumerate(_spans(layer, axis)) for axis in "yx")
    return {(i, j): (down, across) for (i, down), (j, across) in product(rows, columns)}


def _spans(layer: xr.Variable, axis: str) -> list[slice]:
    size, edges = layer.sizes[axis], [0]
    chunks = layer.chunksizes.get(axis)
    for edge in np.cumsum(chunks).tolist() if chunks else range(0, size, SIDE):
        if edge - edges[-1] > 0.75 * SIDE and edge < size:
            edges.append(edge)
    return [slice(*pair) for pair in pairwise([*edges, size])]


def read(layers: Sequence[xr.Variable], window: Window) -> list[np.ndarray]:
    """Together, so that the layers of a lazy map share one run of the model."""
    import dask
    from dask.base import get_scheduler

    parts: list[Any] = []
    for layer in layers:
        index, source = (*[slice(None)] * (layer.ndim - 2), *window), sliceable(layer)
        parts.append(layer.data[index] if source is None else np.asarray(source[index]))
    if all(isinstance(part, np.ndarray) for part in parts):
        return parts
    # Dask would give each of our threads a pool of its own.
    threaded = get_scheduler(collections=[p for p in parts if dask.is_dask_collection(p)])
    shared = {"pool": _pool(thread_count(), getpid())} if threaded is dask.threaded.get else {}
    return list(dask.compute(*parts, traverse=False, **shared))


@cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, "xchm-compute")


def sweep[T, R](work: Callable[[T], R], windows: Sequence[T], title: str) -> Iterator[R]:
    """The results in order, with only a few of them held at a time."""
    threads = min(thread_count(), _MOST_THREADS * (1 + on_cluster()))
    pool, running = ThreadPoolExecutor(threads, "xchm-sweep"), deque[Future[R]]()
    counted = progress_bar(title, windows, unit="tile", delay=2)
    try:
        with small_gdal_cache():
            for window in counted:
                running.append(pool.submit(work, window))
                if len(running) > 2 * threads:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
