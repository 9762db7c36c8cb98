"""The pixels that a model has seen labels for, so that they can be left out of its scores."""

import zlib
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import numpy as np
from msgspec import Struct, structs

from xchm.core.grid import Grid, transformer
from xchm.core.windows import Window
from xchm.errors import ModelError

_ROW = 2**32  # A pixel's number is its row times this, plus its column.
_MOST_RUNS = 2**21
_LEAST_TRACT = 400  # Pixels.
_INVALID = "The model's footprint is invalid. Pass a file from model.save()."


class Region(Struct, frozen=True):
    """Pixels of one grid. ``landscape`` is empty but for simulated scenes.

    ``runs`` holds the numbers at which runs of pixels start and stop, as differences in
    little-endian int64, deflated.
    """

    crs: str
    landscape: str
    west: float
    north: float
    pixel_width: float
    pixel_height: float
    runs: bytes

    @classmethod
    def of(cls, grid: Grid, landscape: str, masks: Iterable[tuple[Window, np.ndarray]]) -> Region:
        """Join masks, which may overlap. Past two million runs, the smallest gaps are closed."""
        assert grid.crs is not None
        found = [np.empty(0, np.int64)]
        for window, mask in masks:
            rows, columns = np.nonzero(np.diff(mask, axis=1, prepend=False, append=False))
            found.append((rows + window[0].start) * _ROW + columns + window[1].start)
        starts, stops = np.sort(np.concatenate(found).reshape(-1, 2), 0).T
        gaps = starts[1:] - stops[:-1]
        widest = np.sort(np.argsort(-gaps)[: min(np.count_nonzero(gaps > 0), _MOST_RUNS - 1)])
        inner = np.stack([stops[widest], starts[widest + 1]], 1).ravel()
        steps = np.diff(np.concatenate([starts[:1], inner, stops[-1:]]), prepend=0).astype("<i8")
        west, _, _, north = grid.bounds
        size = float(grid.pixel_width), float(grid.pixel_height)
        return cls(grid.crs.to_string(), landscape, west, north, *size, zlib.compress(steps.data))

    def covers(self, grid: Grid) -> np.ndarray | bool:
        assert grid.crs is not None
        edges, crs = _edges(self.runs), _name(grid.crs)
        x, y, bounds = grid.x, grid.y[:, None], grid.bounds
        if crs != self.crs:
            bounds = _transformer(crs, self.crs).transform_bounds(*bounds)
        rows, columns = self._locate(np.array(bounds[::2]), np.array(bounds[:0:-2]))
        starts = np.arange(rows[0] - 1, min(rows[1], edges.max(initial=0) // _ROW) + 2) * _ROW
        first, last = (
            np.searchsorted(edges, starts + c, "right") for c in np.add(columns, [-1, 1])
        )
        if not ((first != last) | (first % 2 == 1)).any():
            return False  # Most of a map lies far from any label.
        if crs != self.crs:
            x, y = _transformer(crs, self.crs).transform(*np.meshgrid(x, y))
        rows, columns = self._locate(x, y)
        return np.searchsorted(edges, rows * _ROW + columns, "right") % 2 == 1

    def _locate(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        pixels = (self.north - y) / self.pixel_height, (x - self.west) / self.pixel_width
        rows, columns = (np.floor(np.nan_to_num(p).clip(-1, 2**30)).astype(int) for p in pixels)
        return rows, columns


class Footprint(Struct, frozen=True):
    regions: tuple[Region, ...] = ()

    def __or__(self, other: Footprint) -> Footprint:
        return Footprint(tuple(dict.fromkeys(self.regions + other.regions)))

    def without_plots(self) -> Footprint:
        """Keep the regions that cover whole tracts, as LiDAR does, and drop scattered ones."""
        grids = defaultdict(list)
        for region in self.regions:
            grids[structs.replace(region, runs=b"")].append(region)
        tracts = (group for group in grids.values() if _is_tract(group))
        kept = {region for group in tracts for region in group}
        return Footprint(tuple(region for region in self.regions if region in kept))

    def covers(self, grid: Grid, landscape: str = "") -> np.ndarray:
        """Say whether each pixel's centre lies in it."""
        inside = np.zeros(grid.shape, bool)
        for region in self.regions:
            if region.landscape == landscape or "" in (region.landscape, landscape):
                inside |= region.covers(grid)
        return inside


def _is_tract(regions: list[Region]) -> bool:
    """Say whether regions of one grid, taken together, cover a whole tract.

    A random split cuts a tract into short runs, which is why the regions are joined.
    A tract fills much of its bounding box, or a fair part of it in runs longer than a plot.
    """
    starts, stops = np.concatenate([_edges(region.runs) for region in regions]).reshape(-1, 2).T
    if (pixels := (stops - starts).sum()) < _LEAST_TRACT:
        return False
    box = (np.ptp(starts // _ROW) + 1) * ((stops % _ROW).max() - (starts % _ROW).min())
    return bool(pixels > 0.4 * box or (pixels > 0.05 * box and pixels > 8 * len(starts)))


def _transformer(source: str, target: str) -> Any:
    from pyproj.exceptions import ProjError

    try:
        return transformer(source, target)
    except ProjError:
        raise ModelError(_INVALID) from None


@lru_cache(16)
def _name(crs: Any) -> str:
    return str(crs.to_string())  # It may search PROJ's database.


@lru_cache(16)
def _edges(runs: bytes) -> np.ndarray:
    try:
        return np.frombuffer(zlib.decompressobj().decompress(runs, 16 * _MOST_RUNS), "<i8").cumsum()
    except zlib.error, ValueError:
        raise ModelError(_INVALID) from None
