"""Compute a lazy map once, for work that goes through it several times."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import xarray as xr

from xchm.assessment.streaming import SIDE, read, sweep, tiling
from xchm.assessment.view import View
from xchm.files import scratch
from xchm.imagery.sources import sliceable


@contextmanager
def computed(view: View) -> Iterator[View]:
    """Not by ``to_zarr``: a cluster's workers can't write to this machine's disk."""
    import dask.array as da

    if all(sliceable(layer) is not None for layer in view.layers):
        yield view
        return
    layers = {str(n): v.variable for n, v in view.data.items() if v.dims[-2:] == ("y", "x")}
    windows = list(tiling(view.layers[0]).values())
    with scratch("map") as folder:
        empty = {
            n: (v.dims, da.empty(v.shape, dtype=v.dtype, chunks=SIDE)) for n, v in layers.items()
        }
        xr.Dataset(empty).to_zarr(folder, compute=False, consolidated=False)
        parts = sweep(partial(read, list(layers.values())), windows, "Mapping")
        for window, found in zip(windows, parts, strict=True):
            tile = {n: (v.dims, part) for (n, v), part in zip(layers.items(), found, strict=True)}
            region = dict(zip("yx", window, strict=True))
            xr.Dataset(tile).to_zarr(folder, region=region, consolidated=False)
        stored = xr.open_zarr(folder, consolidated=False)
        ready = {name: layer.copy(data=stored[name].data) for name, layer in layers.items()}
        yield View(view.data.assign(ready), view.grid, view.name)
