"""A reference on a grid, read window by window."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from xchm.bars import notice
from xchm.errors import LabelError, some
from xchm.grid import Bounds, Grid, Window, window_shape

SIDE = 256  # Of the tiles that labels are found in.
LEAST_COVER = 0.5
MOST_THREADS = 8  # Each holds a tile's share of the reference.

Place = tuple[int, int]


@dataclass(frozen=True, eq=False)
class Labels:
    """``places`` are the rows and columns of the tiles that may hold a label.

    ``slack`` is the error of their positions in metres. ``cell`` and ``rh`` are as in `rasterize`.
    """

    grid: Grid
    places: set[Place]
    source: Callable[[Window], np.ndarray]
    units: str | None
    ceiling: float | None = None
    slack: float = 0.0
    cell: float | None = None
    rh: int | None = None
    of_points: bool = False

    def read(self, window: Window) -> np.ndarray:
        """float32, with NaN where there is no label."""
        if not self.places & places_in([window]):
            return np.full(window_shape(window), np.nan, np.float32)
        values = self.source(window)
        if self.ceiling is not None:
            values[values > self.ceiling] = np.nan
        return values

    def tiles(self) -> Iterator[tuple[Window, np.ndarray]]:
        """Those that hold a label; there is at least one."""
        from dask.system import CPU_COUNT

        windows = [tile_at(place, self.grid) for place in sorted(self.places)]
        threads, empty = min(CPU_COUNT, MOST_THREADS), True
        with ThreadPoolExecutor(threads, "xchm-labels") as pool:
            for start in range(0, len(windows), 4 * threads):
                some = windows[start : start + 4 * threads]
                for window, values in zip(some, pool.map(self.read, some), strict=True):
                    if np.isfinite(values).any():
                        empty = False
                        yield window, values
        if empty:
            raise LabelError(
                "The reference is missing (NaN or nodata) wherever it overlaps the cube. Check its "
                "nodata value, any mask and ceiling=, or pass a reference with values in this area."
            )


def tile_at(place: Place, grid: Grid, side: int = SIDE) -> Window:
    rows, columns = (
        slice(index * side, min((index + 1) * side, size))
        for index, size in zip(place, grid.shape, strict=True)
    )
    return rows, columns


def places_in(windows: Iterable[Window], side: int = SIDE) -> set[Place]:
    return {
        (row, column)
        for window in windows
        for row, column in product(*(range(s.start // side, -(-s.stop // side)) for s in window))
    }


def block_quantile(fine: np.ndarray, factor: int, quantile: float | None) -> np.ndarray:
    """Of each square of ``factor`` pixels, or its mean; NaN where too little of it is known."""
    rows, columns = fine.shape[0] // factor, fine.shape[1] // factor
    blocks = fine.reshape(rows, factor, columns, factor).swapaxes(1, 2).reshape(rows, columns, -1)
    count = np.isfinite(blocks).sum(-1, keepdims=True)
    if quantile is None:
        values = np.nansum(blocks, -1, keepdims=True) / count.clip(min=1)
    else:
        # NumPy's nanquantile loops over the pixels in Python.
        ranked, rank = np.sort(blocks, -1), quantile * (count - 1).clip(min=0)
        low, high = (
            np.take_along_axis(ranked, f(rank).astype(int), -1) for f in (np.floor, np.ceil)
        )
        values = low + (high - low) * (rank % 1)
    return np.where(count >= LEAST_COVER * factor**2, values, np.nan)[..., 0].astype(np.float32)


def note_outside(names: list[str], files: int) -> None:
    if names:
        notice(
            f"{len(names):,} of the reference's {files:,} files lie outside the cube, and are not "
            f"used: {some(names, 3)}."
        )


def no_overlap(bounds: Bounds, crs: Any, grid: Grid, hint: str = "") -> LabelError:
    def describe(edges: Bounds, crs: Any) -> str:
        return f"({', '.join(f'{edge:.8g}' for edge in edges)}) in {crs.name}"

    return LabelError(
        f"The reference does not overlap the cube: it spans {describe(bounds, crs)}, and the cube "
        f"{describe(grid.bounds, grid.crs)}. "
        + (hint or "Check both CRSs, or load imagery for the reference's area.")
    )
