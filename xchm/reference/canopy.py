"""From one tile's returns to a canopy height model. Positions are metres down and across."""

from contextlib import suppress

import numpy as np

from xchm.reference.las import BUILT, GROUND

REACH = 30.0  # How far from a point the ground is looked for, in metres.
RECORD = np.dtype([("down", "f4"), ("across", "f4"), ("z", "f4"), ("kind", "u1")])
_TERRAIN_STEP = 1.0
_FLOOR_CELL = 20.0
_MOST_COMPANIONS = 2  # A bird may give two or three returns.
_LOWEST_ISOLATED = 2.0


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


def _lowest(points: np.ndarray, cell: float) -> np.ndarray:
    points = points[np.argsort(points["z"], kind="stable")]
    down, across = ((points[axis] // cell).astype(np.int64) for axis in ("down", "across"))
    return points[np.unique(down * 2**20 + across, return_index=True)[1]]


def _terrain(ground: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Triangulated, and beyond the triangles the nearest ground; NaN if that is out of reach."""
    from scipy.ndimage import map_coordinates
    from scipy.spatial import Delaunay, KDTree, QhullError

    from xchm.reference.triangles import draw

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
