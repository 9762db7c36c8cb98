"""A reference on a grid, and the options that say how it becomes labels."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields, replace
from itertools import product
from numbers import Real
from typing import Any

import numpy as np

from xchm.core.display import notice
from xchm.core.files import suffix_of
from xchm.core.grid import Bounds, Grid
from xchm.core.validation import check_target_name, is_height
from xchm.core.windows import Window, window_shape
from xchm.errors import LabelError, list_some

_RANGES = {"ceiling": (-1e30, 1e30), "cell": (0.1, 100), "sensitivity": (0, 1), "slack": (0, 50)}
_FOR_ALL_SOURCES = "target", "units", "aggregate", "ceiling", "slack", "as_stated"

SIDE = 256  # Of the tiles that labels are found in.
LEAST_COVER = 0.5
MOST_THREADS = 8  # Each holds a tile's share of the reference.

Place = tuple[int, int]


@dataclass(frozen=True)
class LabelOptions:
    """The keywords of `rasterize`, which documents them.

    ``as_stated`` is no keyword. It keeps the values in their own units, whatever the target's name.
    """

    target: str = "height"
    units: str | None = None
    aggregate: str = "mean"
    ceiling: float | None = None
    crs: Any = None
    column: str | None = None
    layer: str | None = None
    cell: float | None = None
    rh: int | None = None
    sensitivity: float = 0.9
    power_beams: bool = False
    night: bool = False
    slack: float | None = None
    as_stated: bool = False

    def __post_init__(self) -> None:
        check_target_name(self.target)
        if not re.fullmatch(r"mean|max|median|p(100|\d\d?(\.\d+)?)", str(self.aggregate)):
            raise LabelError(
                "aggregate= must be 'mean', 'max', 'median' or a percentile such as 'p95'; got "
                f"{self.aggregate!r}."
            )
        for key, (low, high) in _RANGES.items():
            value = getattr(self, key)
            if value is not None and not (isinstance(value, Real) and low <= float(value) <= high):
                raise LabelError(
                    f"{key}= must be a number from {low:g} to {high:g}; got {value!r}."
                )
        if self.rh is not None and self.rh not in range(101):
            raise LabelError(f"rh= must be a whole number from 0 to 100; got {self.rh!r}.")
        if self.crs is not None:
            self.crs_or(None)

    @property
    def is_height(self) -> bool:
        return self.target == "height" or (is_height(self.target) and not self.as_stated)

    @classmethod
    def given_in(cls, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """Pick the label options out of a verb's arguments, without those left at None."""
        names = (option.name for option in fields(cls))
        return {name: arguments[name] for name in names if arguments.get(name) is not None}

    def restricted_to(self, names: Collection[str]) -> LabelOptions:
        """Keep these options and those that apply to all sources, and reset the others."""
        return LabelOptions(**{name: getattr(self, name) for name in (*_FOR_ALL_SOURCES, *names)})

    def for_target_in(self, units: str | None) -> LabelOptions:
        """Read for a model or a map that exists. Its canopy_height may be in centimetres."""
        return replace(self, as_stated=units != "m")

    @property
    def quantile(self) -> float | None:
        """From 0 to 1, or None for the mean."""
        named = {"mean": None, "median": 0.5, "max": 1.0}
        return named[self.aggregate] if self.aggregate in named else float(self.aggregate[1:]) / 100

    def crs_or(self, declared: Any) -> Any:
        """``crs=`` overrides what a file says."""
        from pyproj import CRS
        from pyproj.exceptions import CRSError

        try:
            return declared if self.crs is None else CRS.from_user_input(self.crs)
        except CRSError:
            raise LabelError(f"crs={self.crs!r} is unknown. Use a code: 'EPSG:2154'.") from None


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

    def read_all(self) -> np.ndarray:
        """Read the labels of the whole grid."""
        values = np.full(self.grid.shape, np.nan, np.float32)
        for window, part in self.tiles():
            values[window] = part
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


def has_format(part: Any, suffixes: Collection[str], library: str) -> bool:
    """Say whether this is a path with one of the suffixes, or an object of the library."""
    if isinstance(part, str):
        return suffix_of(part) in suffixes
    return type(part).__module__.partition(".")[0] == library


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
            f"used: {list_some(names, 3)}."
        )


def no_overlap(bounds: Bounds, crs: Any, grid: Grid, hint: str = "") -> LabelError:
    def describe(edges: Bounds, crs: Any) -> str:
        return f"({', '.join(f'{edge:.8g}' for edge in edges)}) in {crs.name}"

    return LabelError(
        f"The reference does not overlap the cube: it spans {describe(bounds, crs)}, and the cube "
        f"{describe(grid.bounds, grid.crs)}. "
        + (hint or "Check both CRSs, or load imagery for the reference's area.")
    )
