"""Square blocks on the map's own grid, so that a place is the same in all its sites and years."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from xchm.grid import Grid, Window, transformer, widen, window_shape
from xchm.training.cache import Cache
from xchm.training.patches import Patch

_COLUMNS = 2**26
_BLOCKS_WANTED = 170
_SIDES = 4, 48  # The larger is the paper's tile.


@dataclass(frozen=True, eq=False)
class Block:
    """The tight window around one place's labels in one ``part`` of a patch."""

    patch: Patch
    part: str
    window: Window
    place: int

    def labels(self, cache: Cache) -> np.ndarray:
        return self.patch.load(cache, self.part)[self.window]


def first_blocks(blocks: Sequence[Block], pixels: float) -> Sequence[Block]:
    """As many of the (shuffled) blocks as this many pixels' work allows, a small halo included."""
    windows = (widen(block.window, 2, block.patch.grid.shape)[0] for block in blocks)
    covered = np.cumsum([np.prod(window_shape(window)) for window in windows])
    return blocks[: int(np.searchsorted(covered, pixels)) + 1]


class Lattice:
    """Numbers the blocks of ``side`` pixels. CRSs whose patches overlap use the first one's."""

    def __init__(self, patches: Sequence[Patch], side: int) -> None:
        self.side = side
        self._leaders = _leaders([patch.grid for patch in patches])

    @classmethod
    def fitted(cls, cache: Cache, patches: Sequence[Patch]) -> Lattice:
        """The largest blocks of which the labels, dense or sparse, fill about 170."""
        side = _SIDES[1]
        for _ in range(3):
            places = len(cls(patches, side).census(cache, patches))
            if places >= _BLOCKS_WANTED:
                break
            side = max(int(side * (places / _BLOCKS_WANTED) ** 0.5), _SIDES[0])
        return cls(patches, side)

    def places(self, grid: Grid) -> np.ndarray:
        """Each pixel's block."""
        own = _system(grid)
        (top, left), (height, width) = grid.corner, grid.shape
        pixels: Any = np.ogrid[top : top + height, left : left + width]
        if (leader := self._leaders[own]) != own:
            x, y = transformer(own, leader).transform(*np.meshgrid(grid.x, grid.y))
            pixels = np.floor(np.array([-y, x]) / grid.pixel_width + 0.25).astype(np.int64)
        rows, columns = (axis // self.side % _COLUMNS for axis in pixels)
        return (list(self._leaders).index(leader) * _COLUMNS + rows) * _COLUMNS + columns

    def census(self, cache: Cache, patches: Sequence[Patch], part: str = "all") -> pd.DataFrame:
        """By block, the ``size`` and the ``sum`` of its labels."""
        tables = []
        for patch in patches:
            known = np.isfinite(labels := patch.load(cache, part))
            groups = pd.Series(labels[known], dtype=float).groupby(self.places(patch.grid)[known])
            tables.append(groups.agg(["size", "sum"]))
        return pd.concat(tables).groupby(level=0).sum()

    def blocks(self, patch: Patch, part: str, labels: np.ndarray) -> Iterator[Block]:
        rows, columns = np.nonzero(np.isfinite(labels))
        pixels = pd.DataFrame({"row": rows, "column": columns})
        edges = pixels.groupby(self.places(patch.grid)[rows, columns]).agg(["min", "max"])
        for place, top, bottom, left, right in edges.itertuples(name=None):
            yield Block(patch, part, (slice(top, bottom + 1), slice(left, right + 1)), place)


def _leaders(grids: Sequence[Grid]) -> dict[str, str]:
    """For each CRS, the first whose ground it shares, directly or through others."""
    import shapely
    from scipy.sparse.csgraph import connected_components

    systems = list(dict.fromkeys(map(_system, grids)))
    if len(systems) == 1:
        return {systems[0]: systems[0]}
    ground: dict[str, list[Any]] = {system: [] for system in systems}
    for grid in grids:
        edges = transformer(_system(grid), "EPSG:4326").transform_bounds(*grid.bounds)
        ground[_system(grid)].append(shapely.box(*edges))
    shapes = np.array([shapely.union_all(boxes) for boxes in ground.values()])
    meet = np.array([shapely.intersects(shape, shapes) for shape in shapes])
    groups = connected_components(meet)[1].tolist()
    return {own: systems[groups.index(group)] for own, group in zip(systems, groups, strict=True)}


def _system(grid: Grid) -> str:
    assert grid.crs is not None
    return grid.crs.srs
