"""Check that a Dataset is a whole map, and read it one window at a time.

The current Dask scheduler computes the pixels, and this process works on them. So the workers of
a cluster need no access to the reference or the polygons.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise, product
from typing import Any

import numpy as np
import xarray as xr

from xchm.core.display import progress_bar
from xchm.core.files import temporary_folder
from xchm.core.georeference import north_up, require_grid
from xchm.core.grid import Grid, pixel_metres
from xchm.core.parallel import (
    lasting_pool,
    on_cluster,
    small_gdal_cache,
    thread_count,
    waiting_pool,
)
from xchm.core.validation import CANOPY_HEIGHT, LANDSCAPE, SIMULATED
from xchm.core.windows import Window
from xchm.errors import XchmError
from xchm.imagery.layer_sources import sliceable
from xchm.mapping.attributes import WITHHELD, EditCheck, ErrorRecord, migrated, withheld_footprint
from xchm.mapping.tile import VARIANCES
from xchm.model.footprint import Footprint

SIDE = 1024  # A window is about this many pixels wide and high.
_MOST_THREADS = 16


@dataclass(frozen=True, eq=False)
class ValidatedMap:
    """A checked map of the one target ``name``. Its ``data`` is north up, with y and x last."""

    data: xr.Dataset
    grid: Grid
    name: str

    @classmethod
    def of(
        cls, data: Any, verb: str, target: str | None = None, years: bool = False
    ) -> ValidatedMap:
        """Check a map for the function ``verb``. ``years`` allows a map of several years."""
        data = one_target(data, verb, target)
        name = str(data.attrs["target"])
        data, grid, _ = require_grid(data, "map")
        allowed = ["y", "x", "year"] if years else ["y", "x"]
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
        """Give the estimate, its variance and the flag for unfamiliar imagery."""
        estimate = self.data[self.name].variable
        no_flags = xr.Variable(estimate.dims, np.broadcast_to(np.uint8(0), estimate.shape))
        flags = self.data.variables.get("unfamiliar", no_flags)
        return [estimate, self.data["variance"].variable, flags]

    @property
    def windows(self) -> list[Window]:
        return list(tiling(self.layers[0]).values())

    @property
    def pixel_hectares(self) -> float:
        return pixel_metres(self.grid).prod(0).mean() / 1e4

    @cached_property
    def check(self) -> EditCheck:
        return _edit_check(self.data, self.grid)

    @cached_property
    def footprint(self) -> Footprint | None:
        """Give the model's footprint, or None if the map withholds it and no model is set."""
        if WITHHELD in self.data.attrs:
            return withheld_footprint(str(self.data.attrs.get("model_id")))
        return self.errors.seen

    def seen(self, grid: Grid) -> np.ndarray:
        """Mark the pixels that the model was trained or calibrated on."""
        known = self.footprint or self.errors.seen
        return known.covers(grid, self.data.attrs.get(LANDSCAPE, ""))

    def table_attrs(self, kind: str) -> dict[str, Any]:
        """Give the attributes of a table about this map. `plot` picks a figure by ``kind``."""
        kept = {k: v for k, v in self.data.attrs.items() if k in ("model_id", SIMULATED)}
        return {"xchm_table": kind, "target": self.name, "units": self.units or "", **kept}


def targets_of(data: Any) -> list[str]:
    """Name the targets of a map that has several. Leave out those that the user has dropped."""
    names = str(data.attrs.get("targets", "")).split() if isinstance(data, xr.Dataset) else []
    return [name for name in names if {name, f"{name}_variance"} <= data.keys()]


def one_target(data: Any, verb: str, target: str | None) -> Any:
    """Give the map that a model with only this target would have made."""
    names = targets_of(data) or [_target_of(data, verb)]
    if target not in names and (target is not None or len(names) > 1):
        raise XchmError(f"{verb} takes one of the map's {names}. Name it with target=.")
    data = _decoded(data)
    if "targets" not in data.attrs:
        return data
    name = target or names[0]
    own = {key.removeprefix(f"{name}."): value for key, value in data.attrs.items()}
    ends = "", *(f"_{kind}" for kind in VARIANCES)
    others = {other + end for other in set(names) - {name} for end in ends} - {name}
    data = data.drop_vars(others, errors="ignore")
    data = data.rename({f"{name}_{kind}": kind for kind in VARIANCES if f"{name}_{kind}" in data})
    data.attrs = {key: value for key, value in own.items() if "." not in key and key != "targets"}
    data.attrs["target"] = name
    return data


def _target_of(data: Any, verb: str) -> str:
    name = data.attrs.get("target") if isinstance(data, xr.Dataset) else None
    if not name or not {name, "variance"} <= data.keys() or "residual_quantiles" not in data.attrs:
        raise XchmError(f"{verb} needs a whole map from predict or open_map, with its attributes.")
    return str(name)


def _decoded(data: xr.Dataset) -> xr.Dataset:
    """Undo what an export leaves: nodata values in the pixels, and the CRS as a variable."""
    with_nodata = [name for name in data if np.isfinite(data[name].attrs.get("_FillValue", np.nan))]
    data = data.assign(xr.decode_cf(data[with_nodata]).data_vars) if with_nodata else data
    return data.set_coords(data.keys() & {"spatial_ref"})


def is_tree_height(data: xr.Dataset) -> bool:
    """Say whether the target of a map with one target is the height of trees, in metres."""
    units = data[data.attrs["target"]].attrs.get("units")
    return migrated(data).attrs.get("quantity") == CANOPY_HEIGHT and units == "m"


def checked_estimate(data: xr.Dataset) -> xr.DataArray:
    """Give a map's estimate through its `EditCheck`, lazily if the map is lazy."""
    try:
        grid = north_up(data)[1]
    except ValueError:  # Single pixels were picked from the map.
        grid = None
    pair = data[[data.attrs["target"], "variance"]].unify_chunks()
    estimate = pair[str(data.attrs["target"])]
    variance = pair["variance"].broadcast_like(estimate).transpose(*estimate.dims)
    check = _edit_check(data, grid)
    if estimate.chunks and variance.chunks:
        lazy = estimate.data.map_blocks(check, variance.data, meta=estimate.data)
        return estimate.copy(data=lazy)
    return estimate.copy(data=check(estimate.values, variance.values))


def _edit_check(data: xr.Dataset, grid: Grid | None) -> EditCheck:
    floor = float(data[data.attrs["target"]].attrs.get("valid_min", -np.inf))
    return EditCheck.of(data.attrs, grid, floor, is_tree_height(data))


def flag_share(flag: Any) -> Any:
    """Give each pixel's flagged share. Coarsened maps hold fractions, and reprojected ones 255."""
    return np.where(flag <= 1, flag, 0)


def tiling(layer: xr.Variable) -> dict[tuple[int, int], Window]:
    """Give the windows by row and column. They hold whole chunks, so none is computed twice."""
    rows, columns = (enumerate(_spans(layer, axis)) for axis in "yx")
    return {(i, j): (down, across) for (i, down), (j, across) in product(rows, columns)}


def _spans(layer: xr.Variable, axis: str) -> list[slice]:
    size, edges = layer.sizes[axis], [0]
    chunks = layer.chunksizes.get(axis)
    for edge in np.cumsum(chunks).tolist() if chunks else range(0, size, SIDE):
        if edge - edges[-1] > 0.75 * SIDE and edge < size:
            edges.append(edge)
    return [slice(*pair) for pair in pairwise([*edges, size])]


def read_window(layers: Sequence[xr.Variable], window: Window) -> list[np.ndarray]:
    """Read a window of all layers together, so that a lazy map's model runs only once."""
    import dask
    from dask.base import get_scheduler

    parts: list[Any] = []
    for layer in layers:
        index = (*[slice(None)] * (layer.ndim - 2), *window)
        source = sliceable(layer)
        parts.append(layer.data[index] if source is None else np.asarray(source[index]))
    if all(isinstance(part, np.ndarray) for part in parts):
        return parts
    # Dask would give each of our threads a pool of its own.
    scheduler = get_scheduler(collections=[p for p in parts if dask.is_dask_collection(p)])
    on_threads = scheduler is dask.threaded.get
    shared = {"pool": lasting_pool("compute", thread_count())} if on_threads else {}
    return list(dask.compute(*parts, traverse=False, **shared))


def map_windows[T, R](work: Callable[[T], R], windows: Sequence[T], title: str) -> Iterator[R]:
    """Run ``work`` on threads and yield the results in order. Only a few are held at a time."""
    threads = min(thread_count(), 2 * _MOST_THREADS if on_cluster() else _MOST_THREADS)
    running = deque[Future[R]]()
    with small_gdal_cache(), waiting_pool("windows", threads, wait=False) as pool:
        for window in progress_bar(title, windows, unit="tile", delay=2):
            running.append(pool.submit(work, window))
            if len(running) > 2 * threads:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()


@contextmanager
def stored_temporarily(validated: ValidatedMap) -> Iterator[ValidatedMap]:
    """Compute a lazy map into a temporary folder, so that it can be read several times.

    This process writes the tiles, because a cluster's workers can't reach this machine's disk.
    """
    import dask.array as da

    if all(sliceable(layer) is not None for layer in validated.layers):
        yield validated
        return
    layers = {str(n): v.variable for n, v in validated.data.items() if v.dims[-2:] == ("y", "x")}
    windows = validated.windows
    with temporary_folder("map") as folder:
        empty = {
            n: (v.dims, da.empty(v.shape, dtype=v.dtype, chunks=SIDE)) for n, v in layers.items()
        }
        xr.Dataset(empty).to_zarr(folder, compute=False, consolidated=False)
        parts = map_windows(partial(read_window, list(layers.values())), windows, "Mapping")
        for window, found in zip(windows, parts, strict=True):
            tile = {n: (v.dims, part) for (n, v), part in zip(layers.items(), found, strict=True)}
            region = dict(zip("yx", window, strict=True))
            xr.Dataset(tile).to_zarr(folder, region=region, consolidated=False)
        stored = xr.open_zarr(folder, consolidated=False)
        ready = {name: layer.copy(data=stored[name].data) for name, layer in layers.items()}
        yield ValidatedMap(validated.data.assign(ready), validated.grid, validated.name)
