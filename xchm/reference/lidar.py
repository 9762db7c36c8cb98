"""Point clouds of any size, aggregated onto a grid.

Points are sorted into tiles on disk. A tile is finished, and its file removed, as soon as the
last cloud that touches it has been read.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from xchm.core.display import notice, progress_bar
from xchm.core.files import temporary_folder
from xchm.core.grid import Grid
from xchm.core.windows import Window, window_shape
from xchm.errors import LabelError, list_some, warn
from xchm.reference.labels import (
    MOST_THREADS,
    LabelOptions,
    Labels,
    Place,
    block_quantile,
    has_format,
    no_overlap,
    note_outside,
    places_in,
    tile_at,
)
from xchm.reference.las import BUILT, GROUND, PointCloud, Returns, open_point_clouds
from xchm.reference.points import SparseLabels, pixel_positions
from xchm.reference.quantities import UnitConverter, metres_only

_TILE_METRES = 320
_CELLS = 0.5, 1.0, 2.0, 5.0
_POINTS_A_CELL = 2.5  # Fewer would leave many cells empty.
_ISOLATION = 8.0  # Metres. It grows with the cell, as points are further apart in sparse clouds.

REACH = 30.0  # How far from a point the ground is looked for, in metres.
RECORD = np.dtype([("down", "f4"), ("across", "f4"), ("z", "f4"), ("kind", "u1")])
_TERRAIN_STEP = 1.0
_FLOOR_CELL = 20.0
_MOST_COMPANIONS = 2  # A bird may give two or three returns.
_LOWEST_ISOLATED = 2.0


class LidarSource:
    """The label source for LAS and LAZ point clouds."""

    options = "crs", "cell"

    def accepts(self, part: Any, options: LabelOptions) -> bool:
        return has_format(part, (".las", ".laz"), "laspy")

    def read(self, parts: Sequence[Any], grid: Grid, options: LabelOptions) -> Labels:
        return lidar_labels(open_point_clouds(parts, options), grid, options)

    def extents(self, parts: Sequence[Any], options: LabelOptions) -> list[PointCloud]:
        return open_point_clouds(parts, options)


def lidar_labels(clouds: Sequence[PointCloud], grid: Grid, options: LabelOptions) -> Labels:
    from dask.system import CPU_COUNT

    if not metres_only(grid.crs):
        raise LabelError("A point cloud needs a grid in metres. Reproject the cube to UTM.")
    windows = {cloud: window for cloud in clouds if cloud.count and (window := _reach(cloud, grid))}
    if not windows:
        hint = "" if clouds[0].crs else "It states no CRS: pass it, as crs='EPSG:2154'."
        raise no_overlap(clouds[0].bounds, clouds[0].crs or grid.crs, grid, hint)
    _report_outside([cloud for cloud in clouds if cloud not in windows], list(windows))
    natural_cell = _cell_for(list(windows), grid)
    cell, radius = options.cell or natural_cell, max(_ISOLATION, 3 * natural_cell)
    side = max(round(_TILE_METRES / grid.pixel_width), 1)
    last_reader = {place: cloud for cloud, w in windows.items() for place in places_in([w], side)}
    converter, pixels, counts = UnitConverter("m", 1.0, options), [], Counter[str]()
    total = sum(cloud.count for cloud in windows)
    with (
        temporary_folder("points") as folder,
        progress_bar("Reading points", total=total, unit="", unit_scale=True, delay=2) as bar,
        ThreadPoolExecutor(min(CPU_COUNT, MOST_THREADS), "xchm-points") as pool,
    ):
        tiles = _Tiles(folder, grid, side, radius)

        def finish(place: Place) -> tuple[dict[str, int], tuple[np.ndarray, ...] | None]:
            points, window = tiles.take(place), tile_at(place, grid, side)
            rows, columns = window_shape(window)
            own = (points["down"] >= 0) & (points["down"] < rows * grid.pixel_height)
            own &= (points["across"] >= 0) & (points["across"] < columns * grid.pixel_width)
            tally = {"on the grid": int(own.sum())}
            if not own.any():
                return tally, None
            if (heights := above_ground(points)) is None:
                return tally | dict.fromkeys(("groundless", "unclassed"), int(own.sum())), None
            tally["groundless"] = int(np.isnan(heights[own]).sum())
            heights = converter(heights)
            heights[lone := isolated(points, heights, radius)] = np.nan
            tally["isolated"] = int(own[lone].sum())
            return tally, _pixels(points, heights, window, grid, cell, options)

        for cloud in windows:
            for returns in cloud.chunks():
                tiles.add(returns, cloud)
                bar.update(len(returns.x))
                counts["kept"] += len(returns.x)
            # The last cloud also takes what a header with stale bounds left behind.
            done = [p for p in tiles.waiting() if last_reader.get(p) is cloud]
            ready = tiles.waiting() if cloud is next(reversed(windows)) else done
            for tally, found in pool.map(finish, ready):
                counts.update(tally)
                if found is not None:
                    pixels.append(found)
    if counts["unclassed"] > counts["on the grid"] / 2:
        raise LabelError(
            "The point cloud holds elevations, and no points are classed as ground (class 2). "
            "Classify or normalise it first, as with PDAL's filters.smrf or lidR."
        )
    _report_points(counts, total)
    if not pixels:
        raise no_overlap(clouds[0].bounds, clouds[0].crs or grid.crs, grid)
    rows, columns, values = (np.concatenate(part) for part in zip(*pixels, strict=True))
    order = np.argsort(rows, kind="stable")
    source = SparseLabels(rows[order], columns[order], values[order])
    return Labels(grid, source.places, source, "m", cell=cell)


def _report_outside(outside: Sequence[PointCloud], used: Sequence[PointCloud]) -> None:
    note_outside([cloud.name for cloud in outside], len(outside) + len(used))
    if odd := [
        cloud for cloud in outside if cloud.count and cloud.crs not in {c.crs for c in used}
    ]:
        warn(
            f"Some tiles state another CRS than those on the cube ({odd[0].crs.name}), and so lie "
            f"outside it: {list_some(cloud.name for cloud in odd)}. "
            "If they belong to the same survey, "
            "pass its CRS as crs=."
        )


def _report_points(counts: Counter[str], total: int) -> None:
    if total > counts["kept"] or counts["isolated"]:
        notice(
            f"Of {total:,} points, {total - counts['kept']:,} are classed as noise, wires or "
            f"pylons, and {counts['isolated']:,} are isolated in the air. They are left out."
        )
    if counts["groundless"]:
        warn(
            f"{counts['groundless']:,} of {counts['on the grid']:,} points have no ground point "
            f"(class 2) within {REACH:g} m, so their heights are unknown and they give no labels."
        )


def _reach(cloud: PointCloud, grid: Grid) -> Window | None:
    corners, margin = _corners(cloud, grid), REACH / grid.pixel_width + 1
    low, high = np.clip([corners.min(1) - margin, corners.max(1) + margin], 0, grid.shape).astype(
        int
    )
    return (slice(low[0], high[0]), slice(low[1], high[1])) if (low < high).all() else None


def _cell_for(clouds: Sequence[PointCloud], grid: Grid) -> float:
    areas = [np.ptp(_corners(cloud, grid), 1).prod() * grid.pixel_width**2 for cloud in clouds]
    density = np.median([c.count / max(area, 1) for c, area in zip(clouds, areas, strict=True)])
    return next((cell for cell in _CELLS if density * cell**2 >= _POINTS_A_CELL), _CELLS[-1])


def _corners(cloud: PointCloud, grid: Grid) -> np.ndarray:
    """Rows and columns."""
    x, y = np.array(list(product(cloud.bounds[::2], cloud.bounds[1::2]))).T
    return np.array(pixel_positions(x, y, cloud.crs, grid))


@dataclass(frozen=True, eq=False)
class _Tiles:
    folder: Path
    grid: Grid
    side: int
    radius: float  # Within which `isolated` looks for other points.

    def add(self, returns: Returns, cloud: PointCloud) -> None:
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
        """Every point goes to its own tile, and those near an edge to the neighbours too."""
        own = np.floor(position / self.side)
        within = position - own * self.side
        yield np.arange(len(is_ground)), own
        margin = np.where(is_ground, REACH, self.radius) / self.grid.pixel_width
        low, high = within < margin, within >= self.side - margin
        edge = np.flatnonzero((low | high).any(0))
        near = {-1: low[:, edge], 0: np.ones((2, len(edge)), bool), 1: high[:, edge]}
        for down, across in product(near, near):
            if down or across:
                chosen = edge[near[down][0] & near[across][1]]
                yield chosen, own[:, chosen] + [[down], [across]]

    def waiting(self) -> list[Place]:
        names = (path.name.split("_") for path in self.folder.iterdir())
        return sorted((int(row), int(column)) for row, column in names)

    def take(self, place: Place) -> np.ndarray:
        path = self.folder / "{}_{}".format(*place)
        points = np.fromfile(path, RECORD)
        path.unlink()
        return points


def above_ground(points: np.ndarray) -> np.ndarray | None:
    """Each point's height, or None for raw elevations among which no ground is marked."""
    ground = points[np.isin(points["kind"], GROUND)]
    floor = np.abs((ground if len(ground) else _lowest(points, _FLOOR_CELL))["z"])
    if not len(ground):
        heights = points["z"] if np.quantile(floor, 0.25) < 1 else None
    elif np.median(floor) < 0.25 and np.quantile(floor, 0.99) < 1:
        heights = points["z"]
    else:
        heights = points["z"] - _terrain(_lowest(ground, _TERRAIN_STEP / 2), points)
    return None if heights is None else np.where(np.isin(points["kind"], BUILT), 0, heights)


def _lowest(points: np.ndarray, cell: float) -> np.ndarray:
    points = points[np.argsort(points["z"], kind="stable")]
    down, across = ((points[axis] // cell).astype(np.int64) for axis in ("down", "across"))
    return points[np.unique(down * 2**20 + across, return_index=True)[1]]


def _terrain(ground: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Triangulated, and beyond the triangles the nearest ground; NaN if that is out of reach."""
    from scipy.ndimage import map_coordinates
    from scipy.spatial import Delaunay, KDTree, QhullError

    from xchm.reference.triangulation import draw

    known = np.stack([ground["down"], ground["across"]], 1).astype(np.float64)
    wanted = np.stack([points["down"], points["across"]]) / _TERRAIN_STEP
    first = np.floor(wanted.min(1, keepdims=True))
    shape = (wanted.max(1) - first[:, 0]).astype(int) + 2
    # A raster of the terrain has far fewer nodes than the cloud has points.
    surface, sides = np.full(shape, np.nan), np.full(shape, np.inf)
    with suppress(QhullError, ValueError):  # Too few points, or all in a line.
        places, triangles = known / _TERRAIN_STEP - first.T, Delaunay(known).simplices
        draw(places, ground["z"].astype(np.float64), triangles, surface, sides)
    # A node in a small triangle has ground within reach.
    if (doubtful := sides * _TERRAIN_STEP > REACH).any():
        nodes = (np.argwhere(doubtful) + first.T) * _TERRAIN_STEP
        distance, nearest = KDTree(known).query(nodes)
        found = np.where(np.isnan(surface[doubtful]), ground["z"][nearest], surface[doubtful])
        surface[doubtful] = np.where(distance > REACH, np.nan, found)
    return map_coordinates(surface, wanted - first, order=1)


def isolated(points: np.ndarray, heights: np.ndarray, radius: float) -> np.ndarray:
    """Give the indices of returns in the air, with at most two others within the radius."""
    from scipy.ndimage import maximum_filter, uniform_filter
    from scipy.spatial import KDTree

    known = np.flatnonzero(np.isfinite(heights))
    axes = [points["down"][known], points["across"][known], heights[known]]
    if not len(known):
        return known
    # All points in a block of 27 voxels lie within the radius of those in its middle voxel.
    # Counting them clears nearly every point, and only the rest need a search.
    side = radius / 12**0.5
    cells = [((axis - axis.min()) / side).astype(np.int32) for axis in axes]
    shape = [int(cell.max()) + 1 for cell in cells]
    voxels = (cells[0] * shape[1] + cells[1]) * shape[2] + cells[2]
    counts = np.bincount(voxels, minlength=np.prod(shape)).reshape(shape).astype(np.float32)
    sparse = (27 * uniform_filter(counts, 3, mode="constant") < _MOST_COMPANIONS + 1.5) & (
        counts > 0
    )
    suspects = np.flatnonzero(sparse.ravel()[voxels] & (axes[2] > _LOWEST_ISOLATED))
    if not len(suspects):
        return suspects
    near = maximum_filter(sparse, 9).ravel()[voxels]
    tree = KDTree(np.stack([axis[near] for axis in axes], 1), balanced_tree=False)
    places = np.stack([axis[suspects] for axis in axes], 1)
    distances, _ = tree.query(places, [_MOST_COMPANIONS + 2], distance_upper_bound=radius)
    return known[suspects[np.isinf(distances[:, 0])]]


def _pixels(
    points: np.ndarray,
    heights: np.ndarray,
    window: Window,
    grid: Grid,
    cell: float,
    options: LabelOptions,
) -> tuple[np.ndarray, ...]:
    """The labelled rows, columns and values."""
    factor = max(round(grid.pixel_width / cell), 1)
    rows, columns = window_shape(window)
    size = grid.pixel_height / factor, grid.pixel_width / factor
    fine = highest(points, heights, size, (rows * factor, columns * factor))
    values = block_quantile(fine, factor, options.quantile)
    down, across = np.nonzero(np.isfinite(values))
    return down + window[0].start, across + window[1].start, values[down, across]


def highest(
    points: np.ndarray, heights: np.ndarray, cell: tuple[float, float], shape: tuple[int, int]
) -> np.ndarray:
    """The highest point in each cell, NaN where there is none."""
    rows, columns = (
        np.floor(points[axis] / size + 1e-4).astype(np.int64)
        for axis, size in zip(("down", "across"), cell, strict=True)
    )
    inside = (rows >= 0) & (rows < shape[0]) & (columns >= 0) & (columns < shape[1])
    inside &= np.isfinite(heights)
    top = np.full(shape[0] * shape[1], -np.inf, np.float32)
    np.maximum.at(top, (rows * shape[1] + columns)[inside], heights[inside].astype(np.float32))
    return np.where(top > -np.inf, top.clip(min=0), np.nan).reshape(shape)
