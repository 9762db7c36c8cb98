"""A Dask array from a function that gives any window."""

from collections.abc import Callable
from typing import Any

import numpy as np

from xchm.windows import TILE, Window

_MOST_AT_ONCE = 4096**2


def is_large(shape: tuple[int, int]) -> bool:
    return shape[0] * shape[1] > _MOST_AT_ONCE


def lazily(read: Callable[[Window], np.ndarray], shape: tuple[int, int]) -> Any:
    import dask.array as da

    meta = np.empty((0, 0), np.float32)
    return da.from_array(_Sliceable(read, shape), 2 * TILE, name=False, fancy=False, meta=meta)


class _Sliceable:
    ndim, dtype = 2, np.dtype(np.float32)

    def __init__(self, read: Callable[[Window], np.ndarray], shape: tuple[int, int]) -> None:
        self.read, self.shape = read, shape

    def __getitem__(self, index: tuple[Any, Any]) -> np.ndarray:
        """Dask fuses later indexing into this call."""
        rows, columns = (
            np.arange(size)[part] for size, part in zip(self.shape, index, strict=True)
        )
        if not rows.size or not columns.size:
            return np.empty(rows.shape + columns.shape, self.dtype)
        window = slice(rows.min(), rows.max() + 1), slice(columns.min(), columns.max() + 1)
        return self.read(window)[rows - rows.min()][..., columns - columns.min()]
