"""Point clouds of any size, aggregated onto a grid.

Points are sorted into tiles on disk. A tile is finished, and its file removed, as soon as the
last cloud that touches it has been read.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np

from xchm.bars import progress_bar
from xchm.errors import LabelError
from xchm.files import scratch
from xchm.grid import Grid, Window, window_shape
from xchm.reference.canopy import REACH, RECORD, above_ground, highest
from xchm.reference.labels import (
    MOST_THREADS,
    Labels,
    Place,
    block_quantile,
    no_overlap,
    places_in,
    tile_at,
)
from xchm.reference.las import GROUND, Cloud, Returns
from xchm.reference.points import Scattered, pixel_positions
from xchm.reference.reading import Reading
from xchm.reference.units import Gauge, metres_only

_TILE_METRES = 320
_CELLS = 0.5, 1.0, 2.0, 5.0
_POINTS_A_CELL = 2.5  # Fewer would leave many cells empty.


def cloud_labels(clouds: Sequence[Cloud], grid: Grid, reading: Reading) -> Labels:
    from dask.system import CPU_COUNT

    if not metres_only(grid.crs):
        raise LabelError("A point cloud needs a grid in metres. Reproject the cube to UTM.")
    windows = {cloud: window for cloud in clouds if cloud.count and (window := _reach(cloud, grid))}
    if not windows:
        hint = "" if clouds[0].crs else "It states no CRS: pass it, as crs='EPSG:2154'."
        raise no_overlap(clouds[0].bounds, clouds[0].crs or grid.crs, grid, hint)
    cell = reading.cell or _cell_for(list(windows), grid)
    side = max(round(_TILE_METRES / grid.pixel_width), 1)
    last_reader = {place: cloud for cloud, w in windows.items() for place in places_in([w], side)}
    gauge, pixels, sorted_points, groundless = Gauge("m", 1.0, reading), [], 0, 0
    total = sum(cloud.count for cloud in windows)
    with (
        scratch("points") as folder,
        progress_bar("Reading points", total=total, unit="", unit_scale=True, delay=2) as bar,
        ThreadPoolExecutor(min(CPU_COUNT, MOST_THREADS), "xchm-points") as pool,
    ):
        tiles = _Tiles(folder, grid, side)

        def finish(place: Place) -> tuple[int, tuple[np.ndarray, ...] | None]:
            points, window = tiles.take(place), tile_at(place, grid, side)
            if (heights := above_ground(points)) is None:
                return len(points), None
            return len(points), _pixels(points, gauge(heights), window, grid, cell, reading)

        for cloud in windows:
            for returns in cloud.chunks():
                tiles.add(returns, cloud)
                bar.update(len(returns.x))
            # The last cloud also takes what a header with stale bounds left behind.
            done = [p for p in tiles.waiting() if last_reader.get(p) is cloud]
            ready = tiles.waiting() if cloud is next(reversed(windows)) else done
            for count, found in pool.map(finish, ready):
                sorted_points += count
                if found is None:
                    groundless += count
                else:
                    pixels.append(found)
    if groundless > sorted_points / 2:
        raise LabelError(
            "The point cloud holds elevations, and no points are classed as ground (class 2). "
            "Classify or normalise it first, as with PDAL's filters.smrf or lidR."
        )
    if not pixels:
        raise no_overlap(clouds[0].bounds, clouds[0].crs or grid.crs, grid)
    rows, columns, values = (np.concatenate(part) for part in zip(*pixels, strict=True))
    order = np.argsort(rows, kind="stable")
    source = Scattered(rows[order], columns[order], values[order])
    return Labels(grid, source.places, source, "m", cell=cell)


def _corners(cloud: Cloud, grid: Grid) -> np.ndarray:
    """Rows and columns."""
    x, y = np.array(list(product(cloud.bounds[::2], cloud.bounds[1::2]))).T
    return np.array(pixel_positions(x, y, cloud.crs, grid))


def _reach(cloud: Cloud, grid: Grid) -> Window | None:
    corners, margin = _corners(cloud, grid), REACH / grid.pixel_width + 1
    low, high = np.clip([corners.min(1) - margin, corners.max(1) + margin], 0, grid.shape).astype(
        int
    )
    return (slice(low[0], high[0]), slice(low[1], high[1])) if (low < high).all() else None


def _cell_for(clouds: Sequence[Cloud], grid: Grid) -> float:
    areas = [np.ptp(_corners(cloud, grid), 1).prod() * grid.pixel_width**2 for cloud in clouds]
    density = np.median([c.count / max(area, 1) for c, area in zip(clouds, areas, strict=True)])
    return next((cell for cell in _CELLS if density * cell**2 >= _POINTS_A_CELL), _CELLS[-1])


def _pixels(
    points: np.ndarray,
    heights: np.ndarray,
    window: Window,
    grid: Grid,
    cell: float,
    reading: Reading,
) -> tuple[np.ndarray, ...]:
    """The labelled rows, columns and values."""
    factor = max(round(grid.pixel_width / cell), 1)
    rows, columns = window_shape(window)
    size = grid.pixel_height / factor, grid.pixel_width / factor
    fine = highest(points, heights, size, (rows * factor, columns * factor))
    values = block_quantile(fine, factor, reading.quantile)
    down, across = np.nonzero(np.isfinite(values))
    return down + window[0].start, across + window[1].start, values[down, across]


@dataclass(frozen=True, eq=False)
class _Tiles:
    folder: Path
    grid: Grid
    side: int

    def add(self, returns: Returns, cloud: Cloud) -> None:
        position = np.array(pixel_positions(returns.x, returns.y, cloud.crs, self.grid))
        size = np.array([[self.grid.pixel_height], [self.grid.pixel_width]])
        counts = -(-np.array(self.grid.shape) // self.side)
        for chosen, tiles in self._destinations(position, np.isin(returns.kind, GROUND)):
            wanted = ((tiles >= 0) & (tiles < counts[:, None])).all(0)
            chosen, tiles = chosen[wanted], tiles[:, wanted].astype(np.int64)
            records = np.empty(len(chosen), RECORD)
            records["down"], records["across"] = (position[:, chosen] - tiles * self.side) * size
            records["z"], records["kind"] = returns.z[chosen], returns.kind[chosen]
            numbers = tiles[0] * counts[1] + tiles[1]
            order = np.argsort(numbers, kind="stable")
            found, starts = np.unique(numbers[order], return_index=True)
            for number, part in zip(found, np.split(records[order], starts)[1:], strict=True):
                with (self.folder / "{}_{}".format(*divmod(number, counts[1]))).open("ab") as file:
                    file.write(part.data)

    def _destinations(
        self, position: np.ndarray, is_ground: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Every point goes to its own tile, and ground near an edge to the neighbours too."""
        yield np.arange(len(is_ground)), position // self.side
        ground = np.flatnonzero(is_ground)
        own, within = np.divmod(position[:, ground], self.side)
        margin = REACH / self.grid.pixel_width
        near = {-1: within < margin, 0: within >= 0, 1: within >= self.side - margin}
        for down, across in product(near, near):
            if down or across:
                chosen = near[down][0] & near[across][1]
                yield ground[chosen], own[:, chosen] + [[down], [across]]

    def waiting(self) -> list[Place]:
        names = (path.name.split("_") for path in self.folder.iterdir())
        return sorted((int(row), int(column)) for row, column in names)

    def take(self, place: Place) -> np.ndarray:
        path = self.folder / "{}_{}".format(*place)
        points = np.fromfile(path, RECORD)
        path.unlink()
        return points
