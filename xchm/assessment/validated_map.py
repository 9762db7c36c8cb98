"""A map, checked, with what it knows about its errors.

Pixels come from the current Dask scheduler, and are worked on here. So a cluster's workers need
not see the reference or the polygons.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, partial
from itertools import pairwise, product
from os import getpid
from typing import Any

import numpy as np
import xarray as xr

from xchm.core.display import progress_bar
from xchm.core.files import temporary_folder
from xchm.core.georeference import north_up, require_grid
from xchm.core.grid import Grid
from xchm.core.parallel import on_cluster, small_gdal_cache, thread_count
from xchm.core.validation import LANDSCAPE, SIMULATED, is_height
from xchm.core.windows import Window
from xchm.errors import XchmError
from xchm.imagery.origins import sliceable
from xchm.mapping.attributes import WITHHELD, ErrorRecord, withheld_footprint
from xchm.mapping.edits import EditCheck
from xchm.model.footprint import Footprint

SIDE = 1024
_MOST_THREADS = 16


def targets_of(data: Any) -> list[str]:
    """Those that a map of several still holds."""
    names = str(data.attrs.get("targets", "")).split() if isinstance(data, xr.Dataset) else []
    return [name for name in names if {name, f"{name}_variance"} <= data.keys()]


def one_target(data: Any, verb: str, target: str | None) -> Any:
    """The map as a model of this target alone would have made it."""
    names = targets_of(data) or [_target_of(data, verb)]
    if target not in names and (target is not None or len(names) > 1):
        raise XchmError(f"{verb} takes one of the map's {names}. Name it with target=.")
    data = _decoded(data)
    if "targets" not in data.attrs:
        return data
    name = target or names[0]
    own = {key.removeprefix(f"{name}."): value for key, value in data.attrs.items()}
    data = data.drop_vars(
        [other + end for other in set(names) - {name} for end in ("", "_variance")]
    )
    data = data.rename({f"{name}_variance": "variance"})
    data.attrs = {k: v for k, v in own.items() if "." not in k and k != "targets"} | {
        "target": name
    }
    return data


def _decoded(data: xr.Dataset) -> xr.Dataset:
    """Exports leave nodata values in the pixels, and the CRS among the variables."""
    coded = [name for name in data if np.isfinite(data[name].attrs.get("_FillValue", np.nan))]
    data = data.assign(xr.decode_cf(data[coded]).data_vars) if coded else data
    return data.set_coords(data.keys() & {"spatial_ref"})


def _target_of(data: Any, verb: str) -> str:
    name = data.attrs.get("target") if isinstance(data, xr.Dataset) else None
    if not name or not {name, "variance"} <= data.keys() or "residual_quantiles" not in data.attrs:
        raise XchmError(f"{verb} needs a whole map from predict or open_map, with its attributes.")
    return str(name)


def edit_check(data: xr.Dataset, grid: Grid | None) -> EditCheck:
    name = str(data.attrs["target"])
    about = data[name].attrs
    of_trees = is_height(name) and about.get("units") == "m"
    return EditCheck.of(data.attrs, grid, float(about.get("valid_min", -np.inf)), of_trees)


def checked_estimate(data: xr.Dataset) -> xr.DataArray:
    """Give a map's estimate through its `EditCheck`, lazily if the map is lazy."""
    try:
        grid = north_up(data)[1]
    except ValueError:  # Single pixels were picked from the map.
        grid = None
    pair = data[[data.attrs["target"], "variance"]].unify_chunks()
    estimate = pair[str(data.attrs["target"])]
    variance = pair["variance"].broadcast_like(estimate).transpose(*estimate.dims)
    check = edit_check(data, grid)
    if estimate.chunks and variance.chunks:
        return estimate.copy(
            data=estimate.data.map_blocks(check, variance.data, meta=estimate.data)
        )
    return estimate.copy(data=check(estimate.values, variance.values))


def flag_share(flag: Any) -> Any:
    """A coarsened map holds shares of a flag, and a reprojected one holds 255 outside."""
    return np.where(flag <= 1, flag, 0)


@dataclass(frozen=True, eq=False)
class ValidatedMap:
    """``data`` is north up, with y and x last."""

    data: xr.Dataset
    grid: Grid
    name: str

    @classmethod
    def of(
        cls, data: Any, verb: str, target: str | None = None, years: bool = False
    ) -> ValidatedMap:
        data = one_target(data, verb, target)
        name = str(data.attrs["target"])
        data, grid, _ = require_grid(data, "map")
        allowed = ["y", "x", *["year"] * years]
        others = [dim for dim in data[name].dims if dim not in allowed]
        if several := [dim for dim in others if data.sizes[dim] != 1]:
            raise XchmError(
                f"{verb} takes one map, and this has {data.sizes[several[0]]} along "
                f"{several[0]!r}. Select one with .sel({several[0]}=...)."
            )
        data = data.squeeze(others)
        in_order = all(v.dims[-2:] == ("y", "x") for v in data.values() if "y" in v.dims)
        return cls(data if in_order else data.transpose(..., "y", "x"), grid, name)

    @cached_property
    def errors(self) -> ErrorRecord:
        return ErrorRecord.from_attrs(self.data.attrs)

    @property
    def is_change(self) -> bool:
        return "error_correlation_between_maps" in self.data.attrs

    @property
    def units(self) -> str | None:
        return self.data[self.name].attrs.get("units")

    @property
    def floor(self) -> float:
        return float(self.data[self.name].attrs.get("valid_min", -np.inf))

    @property
    def ceiling(self) -> float:
        return float(self.data[self.name].attrs.get("valid_max", np.inf))

    @property
    def layers(self) -> list[xr.Variable]:
        """The estimate, its variance and the flag."""
        estimate = self.data[self.name].variable
        none = xr.Variable(estimate.dims, np.broadcast_to(np.uint8(0), estimate.shape))
        return [
            estimate,
            self.data["variance"].variable,
            self.data.variables.get("unfamiliar", none),
        ]

    @cached_property
    def check(self) -> EditCheck:
        return edit_check(self.data, self.grid)

    @cached_property
    def footprint(self) -> Footprint | None:
        """It is None if the map withholds its plots, and its model is not at hand."""
        if WITHHELD in self.data.attrs:
            return withheld_footprint(str(self.data.attrs.get("model_id")))
        return self.errors.seen

    def seen(self, grid: Grid) -> np.ndarray:
        """Where the model was trained or calibrated."""
        known = self.footprint or self.errors.seen
        return known.covers(grid, self.data.attrs.get(LANDSCAPE, ""))

    def table_attrs(self, kind: str) -> dict[str, Any]:
        """For a table made from this map. ``plot`` goes by its kind."""
        kept = {k: v for k, v in self.data.attrs.items() if k in ("model_id", SIMULATED)}
        return {"xchm_table": kind, "target": self.name, "units": self.units or "", **kept}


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


def map_windows[T, R](work: Callable[[T], R], windows: Sequence[T], title: str) -> Iterator[R]:
    """The results in order, with only a few of them held at a time."""
    threads = min(thread_count(), _MOST_THREADS * (1 + on_cluster()))
    pool, running = ThreadPoolExecutor(threads, "xchm-windows"), deque[Future[R]]()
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


@contextmanager
def computed(validated: ValidatedMap) -> Iterator[ValidatedMap]:
    """Not by ``to_zarr``: a cluster's workers can't write to this machine's disk."""
    import dask.array as da

    if all(sliceable(layer) is not None for layer in validated.layers):
        yield validated
        return
    layers = {str(n): v.variable for n, v in validated.data.items() if v.dims[-2:] == ("y", "x")}
    windows = list(tiling(validated.layers[0]).values())
    with temporary_folder("map") as folder:
        empty = {
            n: (v.dims, da.empty(v.shape, dtype=v.dtype, chunks=SIDE)) for n, v in layers.items()
        }
        xr.Dataset(empty).to_zarr(folder, compute=False, consolidated=False)
        parts = map_windows(partial(read, list(layers.values())), windows, "Mapping")
        for window, found in zip(windows, parts, strict=True):
            tile = {n: (v.dims, part) for (n, v), part in zip(layers.items(), found, strict=True)}
            region = dict(zip("yx", window, strict=True))
            xr.Dataset(tile).to_zarr(folder, region=region, consolidated=False)
        stored = xr.open_zarr(folder, consolidated=False)
        ready = {name: layer.copy(data=stored[name].data) for name, layer in layers.items()}
        yield ValidatedMap(validated.data.assign(ready), validated.grid, validated.name)
