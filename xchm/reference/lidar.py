"""Turn LiDAR point clouds of any size into canopy heights on a grid.

The points are sorted into tiles on disk. Once the last file that touches a tile has been read, the
tile is normalised by its terrain, cleaned of isolated returns, gridded and deleted.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from xchm.core.display import notice, progress_bar
from xchm.core.files import temporary_folder
from xchm.core.grid import Grid
from xchm.core.parallel import thread_pool
from xchm.core.windows import Window, window_shape
from xchm.errors import LabelError, list_some, warn
from xchm.reference.labels import (
    MOST_THREADS,
    LabelOptions,
    Labels,
    TileIndex,
    block_quantile,
    has_format,
    no_overlap,
    note_outside,
    tile_window,
    tiles_under,
)
from xchm.reference.las import BUILT, GROUND, PointCloud, Returns, open_point_clouds
from xchm.reference.points import Pixels, pixel_positions, sparse_labels
from xchm.reference.quantities import UnitConverter, metres_only

_TILE_METRES = 320
# A point in a tile's file. Its position is in metres from the tile's top left corner.
POINT_RECORD = np.dtype([("down", "f4"), ("across", "f4"), ("z", "f4"), ("kind", "u1")])

_CELLS = 0.5, 1.0, 2.0, 5.0  # The resolutions of the canopy height model, in metres.
_POINTS_PER_CELL = 2.5  # Fewer would leave many cells empty.

GROUND_RADIUS = 30.0  # How far from a point the ground is looked for, in metres.
_TERRAIN_STEP = 1.0  # The resolution of the terrain model, in metres.
_FLOOR_CELL = 20.0  # Where no ground is marked, the lowest point in such a cell stands for it.

_ISOLATION = 8.0  # In metres. It grows with the cell, as sparse points lie further apart.
_MOST_NEIGHBOURS = 2  # A bird may give two or three returns.
_LOWEST_ISOLATED = 2.0  # A return below this height is not in the air.


class LidarSource:
    """The label source for LAS and LAZ point clouds."""

    options = "crs", "cell"

    def accepts(self, part: Any, options: LabelOptions) -> bool:
        return has_format(part, (".las", ".laz"), "laspy")

    def read(self, parts: Sequence[Any], grid: Grid, options: LabelOptions) -> Labels:
        return lidar_labels(open_point_clouds(parts, options), grid, options)

    def extents(self, parts: Sequence[Any], options: LabelOptions) -> list[PointCloud]:
        return open_point_clouds(parts, options)


def lidar_labels(files: Sequence[PointCloud], grid: Grid, options: LabelOptions) -> Labels:
    """Make a canopy height model from the files of a survey, and aggregate it onto the grid."""
    if not metres_only(grid.crs):
        raise LabelError("A point cloud needs a grid in metres. Reproject the cube to UTM.")
    first = files[0]
    windows = {file: window for file in files if file.count and (window := _window(file, grid))}
    if not windows:
        hint = "" if first.crs else "It states no CRS: pass it, as crs='EPSG:2154'."
        raise no_overlap(first, grid, hint)
    _report_outside([file for file in files if file not in windows], list(windows))
    default_cell = _default_cell(list(windows), grid)
    cell, radius = options.cell or default_cell, max(_ISOLATION, 3 * default_cell)
    side = max(round(_TILE_METRES / grid.pixel_width), 1)
    last_file = {tile: file for file in windows for tile in tiles_under([windows[file]], side)}
    pixels, counts, total = [], Counter[str](), sum(file.count for file in windows)
    with (
        temporary_folder("points") as folder,
        progress_bar("Reading points", total=total, unit="", unit_scale=True, delay=2) as bar,
        thread_pool("points", MOST_THREADS) as pool,
    ):
        tiles = _PointTiles(folder, grid, side, radius)
        finish = partial(_label_tile, tiles, cell, UnitConverter("m", 1.0, options))
        for file in windows:
            for returns in file.chunks():
                tiles.add(returns, file.crs)
                bar.update(len(returns.x))
                counts["kept"] += len(returns.x)
            # After the last file all tiles are ready, even those outside a header's wrong bounds.
            is_last = file is next(reversed(windows))
            ready = [tile for tile in tiles.waiting() if is_last or last_file.get(tile) is file]
            for tile_counts, found in pool.map(finish, ready):
                counts.update(tile_counts)
                if found is not None:
                    pixels.append(found)
    _report_points(counts, total)
    if not pixels:
        raise no_overlap(first, grid)
    rows, columns, values = (np.concatenate(part) for part in zip(*pixels, strict=True))
    order = np.argsort(rows, kind="stable")
    return sparse_labels(grid, (rows[order], columns[order], values[order]), "m", cell=cell)


def _label_tile(
    tiles: _PointTiles, cell: float, converter: UnitConverter, tile: TileIndex
) -> tuple[dict[str, int], Pixels | None]:
    """Return a tile's counts of points by their fate, and its labelled pixels."""
    grid, points = tiles.grid, tiles.take(tile)
    rows, columns = window_shape(window := tile_window(tile, grid, tiles.side))
    own = (points["down"] >= 0) & (points["down"] < rows * grid.pixel_height)
    own &= (points["across"] >= 0) & (points["across"] < columns * grid.pixel_width)
    counts = {"on the grid": int(own.sum())}
    if not own.any():
        return counts, None
    if (heights := _above_ground(points)) is None:
        return counts | dict.fromkeys(("without ground", "unclassified"), int(own.sum())), None
    counts["without ground"] = int(np.isnan(heights[own]).sum())
    heights = converter(heights)
    isolated = _isolated(points, heights, tiles.radius)
    heights[isolated], counts["isolated"] = np.nan, int(own[isolated].sum())

    factor = max(round(grid.pixel_width / cell), 1)
    size = grid.pixel_height / factor, grid.pixel_width / factor
    canopy = _highest(points, heights, size, (rows * factor, columns * factor))
    values = block_quantile(canopy, factor, converter.options.quantile)
    down, across = np.nonzero(np.isfinite(values))
    return counts, (down + window[0].start, across + window[1].start, values[down, across])


def _report_outside(outside: Sequence[PointCloud], used: Sequence[PointCloud]) -> None:
    note_outside([file.name for file in outside], len(outside) + len(used))
    if odd := [file for file in outside if file.count and file.crs not in {f.crs for f in used}]:
        warn(
            f"Some tiles state another CRS than those on the cube ({odd[0].crs.name}), and so lie "
            f"outside it: {list_some(file.name for file in odd)}. If they belong to the same "
            "survey, pass its CRS as crs=."
        )


def _report_points(counts: Counter[str], total: int) -> None:
    """Say how many points are left out and why. Refuse elevations with no ground among them."""
    if counts["unclassified"] > counts["on the grid"] / 2:
        raise LabelError(
            "The point cloud holds elevations, and no points are classed as ground (class 2). "
            "Classify or normalise it first, as with PDAL's filters.smrf or lidR."
        )
    if total > counts["kept"] or counts["isolated"]:
        notice(
            f"Of {total:,} points, {total - counts['kept']:,} are classed as noise, wires or "
            f"pylons, and {counts['isolated']:,} are isolated in the air. They are left out."
        )
    if without_ground := counts["without ground"]:
        warn(
            f"{without_ground:,} of {counts['on the grid']:,} points have no ground point "
            f"(class 2) within {GROUND_RADIUS:g} m, so their heights are unknown and they give "
            "no labels."
        )


def _window(file: PointCloud, grid: Grid) -> Window | None:
    """Find the window of the grid that a file's points can affect, if there is one."""
    corners, margin = _corners(file, grid), GROUND_RADIUS / grid.pixel_width + 1
    edges = corners.min(1) - margin, corners.max(1) + margin
    low, high = np.clip(edges, 0, grid.shape).astype(int)
    return (slice(low[0], high[0]), slice(low[1], high[1])) if (low < high).all() else None


def _default_cell(files: Sequence[PointCloud], grid: Grid) -> float:
    """Choose the smallest cell that holds enough points, at the files' median density."""
    areas = [np.ptp(_corners(file, grid), 1).prod() * grid.pixel_width**2 for file in files]
    density = np.median([f.count / max(area, 1) for f, area in zip(files, areas, strict=True)])
    return next((cell for cell in _CELLS if density * cell**2 >= _POINTS_PER_CELL), _CELLS[-1])


def _corners(file: PointCloud, grid: Grid) -> np.ndarray:
    """Return the rows and the columns of a file's four corners on the grid."""
    x, y = np.array(list(product(file.bounds[::2], file.bounds[1::2]))).T
    return np.array(pixel_positions(x, y, file.crs, grid))


@dataclass(frozen=True, eq=False)
class _PointTiles:
    """Points on disk, in one file for each tile of ``side`` pixels."""

    folder: Path
    grid: Grid
    side: int
    radius: float  # How far from a return its neighbours are looked for, in metres.

    def add(self, returns: Returns, crs: Any) -> None:
        """Append returns to the files of the tiles that need them."""
        position = np.array(pixel_positions(returns.x, returns.y, crs, self.grid))
        size = np.array([[self.grid.pixel_height], [self.grid.pixel_width]])
        counts = -(-np.array(self.grid.shape) // self.side)
        for chosen, tiles in self._destinations(position, np.isin(returns.kind, GROUND)):
            wanted = ((tiles >= 0) & (tiles < counts[:, None])).all(0)
            chosen, tiles = chosen[wanted], tiles[:, wanted].astype(np.int64)
            records = np.empty(len(chosen), POINT_RECORD)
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
        """Yield points and their tiles: each point's own, and the next ones if near an edge."""
        own = np.floor(position / self.side)
        within = position - own * self.side
        yield np.arange(len(is_ground)), own
        margin = np.where(is_ground, GROUND_RADIUS, self.radius) / self.grid.pixel_width
        low, high = within < margin, within >= self.side - margin
        edge = np.flatnonzero((low | high).any(0))
        near = {-1: low[:, edge], 0: np.ones((2, len(edge)), bool), 1: high[:, edge]}
        for down, across in product(near, near):
            if down or across:
                chosen = edge[near[down][0] & near[across][1]]
                yield chosen, own[:, chosen] + [[down], [across]]

    def waiting(self) -> list[TileIndex]:
        """List the tiles that have points on disk."""
        names = (path.name.split("_") for path in self.folder.iterdir())
        return sorted((int(row), int(column)) for row, column in names)

    def take(self, tile: TileIndex) -> np.ndarray:
        """Read a tile's points, and delete its file."""
        path = self.folder / "{}_{}".format(*tile)
        points = np.fromfile(path, POINT_RECORD)
        path.unlink()
        return points


def _above_ground(points: np.ndarray) -> np.ndarray | None:
    """Return each point's height, or None for raw elevations among which no ground is marked."""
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
    """Keep the lowest point in each cell."""
    points = points[np.argsort(points["z"], kind="stable")]
    down, across = ((points[axis] // cell).astype(np.int64) for axis in ("down", "across"))
    return points[np.unique(down * 2**20 + across, return_index=True)[1]]


def _terrain(ground: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Interpolate the elevation of the ground under each point, by triangulation.

    Outside the triangles, the nearest ground point is used. The result is NaN if that is out of
    reach.
    """
    from scipy.ndimage import map_coordinates
    from scipy.spatial import Delaunay, KDTree, QhullError

    from xchm.reference.triangulation import rasterize_triangles

    known = np.stack([ground["down"], ground["across"]], 1).astype(np.float64)
    wanted = np.stack([points["down"], points["across"]]) / _TERRAIN_STEP
    first = np.floor(wanted.min(1, keepdims=True))
    shape = (wanted.max(1) - first[:, 0]).astype(int) + 2
    # A raster of the terrain has far fewer nodes than there are points.
    surface, sides = np.full(shape, np.nan), np.full(shape, np.inf)
    with suppress(QhullError, ValueError):  # Too few points, or all in a line.
        positions, triangles = known / _TERRAIN_STEP - first.T, Delaunay(known).simplices
        rasterize_triangles(positions, ground["z"].astype(np.float64), triangles, surface, sides)
    # A node in a small triangle has ground within reach.
    if (doubtful := sides * _TERRAIN_STEP > GROUND_RADIUS).any():
        nodes = (np.argwhere(doubtful) + first.T) * _TERRAIN_STEP
        distance, nearest = KDTree(known).query(nodes)
        found = np.where(np.isnan(surface[doubtful]), ground["z"][nearest], surface[doubtful])
        surface[doubtful] = np.where(distance > GROUND_RADIUS, np.nan, found)
    return map_coordinates(surface, wanted - first, order=1)


def _isolated(points: np.ndarray, heights: np.ndarray, radius: float) -> np.ndarray:
    """Return the indices of returns in the air that have at most two others within the radius."""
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
    in_block = 27 * uniform_filter(counts, 3, mode="constant")
    sparse = (in_block < _MOST_NEIGHBOURS + 1.5) & (counts > 0)
    suspects = np.flatnonzero(sparse.ravel()[voxels] & (axes[2] > _LOWEST_ISOLATED))
    if not len(suspects):
        return suspects
    near = maximum_filter(sparse, 9).ravel()[voxels]
    tree = KDTree(np.stack([axis[near] for axis in axes], 1), balanced_tree=False)
    positions = np.stack([axis[suspects] for axis in axes], 1)
    distances, _ = tree.query(positions, [_MOST_NEIGHBOURS + 2], distance_upper_bound=radius)
    return known[suspects[np.isinf(distances[:, 0])]]


def _highest(
    points: np.ndarray, heights: np.ndarray, cell: tuple[float, float], shape: tuple[int, int]
) -> np.ndarray:
    """Return the height of the highest point in each cell, or NaN where there is none."""
    rows, columns = (
        np.floor(points[axis] / size + 1e-4).astype(np.int64)
        for axis, size in zip(("down", "across"), cell, strict=True)
    )
    inside = (rows >= 0) & (rows < shape[0]) & (columns >= 0) & (columns < shape[1])
    inside &= np.isfinite(heights)
    top = np.full(shape[0] * shape[1], -np.inf, np.float32)
    np.maximum.at(top, (rows * shape[1] + columns)[inside], heights[inside].astype(np.float32))
    return np.where(top > -np.inf, top.clip(min=0), np.nan).reshape(shape)
