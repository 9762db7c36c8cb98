"""Hold out scattered square blocks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np

from xchm.errors import LabelError
from xchm.grid import Window
from xchm.training.sites import Site

FEWEST_LABELS = 100
_ONE_IN = 6
_BLOCKS_WANTED = 170
_SIDES = 4, 48  # The larger is the paper's tile.


@dataclass(frozen=True, eq=False)
class Block:
    site: Site
    window: Window

    @property
    def labels(self) -> np.ndarray:
        return self.site.labels[self.window]


@dataclass(frozen=True, eq=False)
class Split:
    """``training`` is the sites without the held-out labels. ``validation`` stops the training."""

    training: list[Site]
    validation: list[Block]
    test: list[Block]
    side: int


def split_blocks(sites: Sequence[Site], generator: np.random.Generator) -> Split:
    """One block in six, spread over the range of the labels, and shuffled."""
    count = sum(int(np.isfinite(site.labels).sum()) for site in sites)
    side = int(np.clip((count / _BLOCKS_WANTED) ** 0.5, *_SIDES))
    places = _places(sites, side)
    if count < FEWEST_LABELS or len(places) < _ONE_IN:
        raise LabelError(
            f"Only {count} pixels have both a label and imagery. Training and calibration need "
            f"at least {FEWEST_LABELS}: pass a larger reference."
        )
    places.sort(key=lambda place: float(np.nanmean(place[0].labels)))
    strata = np.array_split(np.arange(len(places)), max(round(len(places) / _ONE_IN), 2))
    held_out = [places[generator.choice(stratum)] for stratum in strata]
    training = {site: Site(site.pixels, site.labels.copy(), site.grid) for site in sites}
    for place in held_out:
        for block in place:
            training[block.site].labels[block.window] = np.nan

    def shuffled(part: list[list[Block]]) -> list[Block]:
        return [block for i in generator.permutation(len(part)) for block in part[i]]

    return Split(list(training.values()), shuffled(held_out[::2]), shuffled(held_out[1::2]), side)


def _places(sites: Sequence[Site], side: int) -> list[list[Block]]:
    """Blocks lie on the map's own grid, so that a place is held out in all its years at once."""
    places = defaultdict(list)
    for site in sites:
        grid = site.grid
        rows = _runs(np.floor(-grid.y / grid.pixel_height + 0.25) // side)
        columns = _runs(np.floor(grid.x / grid.pixel_width + 0.25) // side)
        crs = str(grid.crs and grid.crs.name)
        for (i, row), (j, column) in product(rows, columns):
            block = Block(site, (row, column))
            if np.isfinite(block.labels).any():
                places[crs, i, j].append(block)
    return list(places.values())


def _runs(indices: np.ndarray) -> list[tuple[float, slice]]:
    edges = [0, *(np.flatnonzero(np.diff(indices)) + 1).tolist(), len(indices)]
    return [(indices[start], slice(start, stop)) for start, stop in pairwise(edges)]
