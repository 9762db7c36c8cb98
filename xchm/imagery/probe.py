"""Read a small sample of a cube, the same for any chunking."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import xarray as xr

from xchm.grid import Window

_SIDE = 128
# Dark over vegetation or water, and seldom negative.
_DARK_FIRST = ("B10", "B04", "B11", "B12", "B03")


def on_cluster() -> bool:
    from dask.base import get_scheduler

    return hasattr(getattr(get_scheduler(), "__self__", None), "scheduler")


def read_metadata(coords: Mapping[str, xr.Variable]) -> dict[str, np.ndarray]:
    """``.chunk()`` makes coordinates lazy too. They are tiny, so no pool is started for them."""
    options = {} if on_cluster() else {"scheduler": "synchronous"}
    loaded = xr.Dataset(coords).compute(**options)
    return {name: loaded.variables[name].values for name in coords}


def dark_bands(bands: Sequence[str]) -> list[str]:
    return list(dict.fromkeys([b for b in _DARK_FIRST if b in bands] + list(bands)))[:3]


def windows(shape: tuple[int, ...]) -> list[Window]:
    """Up to nine windows, the middle one first. They cover a small cube whole."""

    def along(size: int) -> list[slice]:
        if size <= 2 * _SIDE:
            return [slice(0, size)]
        starts = (round(size * share - _SIDE / 2) for share in (1 / 2, 1 / 6, 5 / 6))
        return [slice(max(start, 0), start + _SIDE) for start in starts]

    return [(rows, columns) for rows in along(shape[-2]) for columns in along(shape[-1])]


def read(
    layers: Mapping[str, xr.Variable], steps: Sequence[int], window: Window
) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
    """Each step's window, read in growing batches, as callers often stop at the first."""
    start, count = 0, 2
    while batch := list(steps[start : start + count]):
        cut = {name: layer[:, *window][batch] for name, layer in layers.items()}
        loaded = xr.Dataset(cut).compute()
        for i, step in enumerate(batch):
            yield step, {name: loaded.variables[name].values[i] for name in layers}
        start, count = start + count, min(4 * count, 128)
