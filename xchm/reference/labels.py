"""Labels on a grid, the options that say how a reference becomes labels, and shared helpers."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, fields, replace
from itertools import batched, product
from numbers import Real
from typing import Any

import numpy as np

from xchm.core.display import notice
from xchm.core.files import suffix_of
from xchm.core.grid import Grid
from xchm.core.parallel import thread_pool
from xchm.core.validation import check_target_name, is_height
from xchm.core.windows import Window, window_shape
from xchm.errors import LabelError, list_some

_RANGES = {"ceiling": (-1e30, 1e30), "cell": (0.1, 100), "sensitivity": (0, 1), "slack": (0, 50)}
_FOR_ALL_SOURCES = "target", "units", "aggregate", "ceiling", "slack", "as_stated"

TILE_SIDE = 256  # Labels are read in tiles of this many pixels.
LEAST_COVER = 0.5  # A pixel gets a label only if this share of it is known.
MOST_THREADS = 8  # Each thread holds one tile of the reference in memory.

TileIndex = tuple[int, int]  # A tile's row and column among the tiles.


@dataclass(frozen=True)
class LabelOptions:
    """The keywords of `rasterize`, which documents them.

    Two fields are not keywords. ``as_stated`` keeps the values in their own units, even if the
    target's name is that of a height. ``called`` names a raster in messages, such as "DEM".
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
    called: str = "reference"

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
        """Say whether the values are tree heights, which are converted to metres and checked."""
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
        """Keep the units of an existing model or map, whose canopy_height may be in centimetres."""
        return replace(self, as_stated=units != "m")

    @property
    def quantile(self) -> float | None:
        """Give ``aggregate`` as a quantile from 0 to 1, or None for the mean."""
        named = {"mean": None, "median": 0.5, "max": 1.0}
        return named[self.aggregate] if self.aggregate in named else float(self.aggregate[1:]) / 100

    def crs_or(self, declared: Any) -> Any:
        """Return the user's ``crs=`` if there is one, and otherwise the declared CRS."""
        from pyproj import CRS
        from pyproj.exceptions import CRSError

        try:
            return declared if self.crs is None else CRS.from_user_input(self.crs)
        except CRSError:
            raise LabelError(f"crs={self.crs!r} is unknown. Use a code: 'EPSG:2154'.") from None


@dataclass(frozen=True, eq=False)
class Labels:
    """A reference on a grid, which is read one window at a time.

    ``tile_indices`` are the tiles that may hold a label. ``of_points`` says that the labels come
    from single points, such as plots or GEDI shots. ``ceiling``, ``slack``, ``cell`` and ``rh`` are
    as in `rasterize`.
    """

    grid: Grid
    tile_indices: set[TileIndex]
    read_window: Callable[[Window], np.ndarray]
    units: str | None
    ceiling: float | None = None
    slack: float = 0.0
    cell: float | None = None
    rh: int | None = None
    of_points: bool = False

    def read(self, window: Window) -> np.ndarray:
        """Read a window as float32, with NaN where there is no label."""
        if not self.tile_indices & tiles_under([window]):
            return np.full(window_shape(window), np.nan, np.float32)
        values = self.read_window(window)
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
        """Yield each tile that holds a label, and raise an error if none does."""
        windows = [tile_window(tile, self.grid) for tile in sorted(self.tile_indices)]
        empty = True
        with thread_pool("labels", MOST_THREADS) as pool:
            for batch in batched(windows, 4 * MOST_THREADS, strict=False):
                for window, values in zip(batch, pool.map(self.read, batch), strict=True):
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


def tile_window(tile: TileIndex, grid: Grid, side: int = TILE_SIDE) -> Window:
    top, left = (index * side for index in tile)
    return slice(top, min(top + side, grid.shape[0])), slice(left, min(left + side, grid.shape[1]))


def tiles_under(windows: Iterable[Window], side: int = TILE_SIDE) -> set[TileIndex]:
    """Find the tiles that any of the windows touches."""
    ranges = ([range(s.start // side, -(-s.stop // side)) for s in window] for window in windows)
    return {tile for rows, columns in ranges for tile in product(rows, columns)}


def block_quantile(fine: np.ndarray, factor: int, quantile: float | None) -> np.ndarray:
    """Reduce each square of ``factor`` pixels to its quantile, or to its mean if that is None.

    The result is NaN where too little of the square is known.
    """
    rows, columns = fine.shape[0] // factor, fine.shape[1] // factor
    blocks = fine.reshape(rows, factor, columns, factor).swapaxes(1, 2).reshape(rows, columns, -1)
    count = np.isfinite(blocks).sum(-1, keepdims=True)
    if quantile is None:
        values = np.nansum(blocks, -1, keepdims=True) / count.clip(min=1)
    else:
        # NumPy's nanquantile loops over the pixels in Python.
        ranked, rank = np.sort(blocks, -1), quantile * (count - 1).clip(min=0)
        low = np.take_along_axis(ranked, np.floor(rank).astype(int), -1)
        high = np.take_along_axis(ranked, np.ceil(rank).astype(int), -1)
        values = low + (high - low) * (rank % 1)
    return np.where(count >= LEAST_COVER * factor**2, values, np.nan)[..., 0].astype(np.float32)


def note_outside(names: list[str], files: int) -> None:
    """Tell the user which of the reference's files lie outside the cube."""
    if names:
        notice(
            f"{len(names):,} of the reference's {files:,} files lie outside the cube, and are not "
            f"used: {list_some(names, 3)}."
        )


def no_overlap(extent: Any, grid: Grid, hint: str = "", called: str = "reference") -> LabelError:
    """Make the error for a reference outside the cube. ``extent`` has its bounds and CRS."""

    def describe(area: Any) -> str:
        crs: Any = area.crs or grid.crs
        return f"({', '.join(f'{edge:.8g}' for edge in area.bounds)}) in {crs.name}"

    owner = "cube" if called == "reference" else "map"
    return LabelError(
        f"The {called} does not overlap the {owner}: it spans {describe(extent)}, and the "
        f"{owner} {describe(grid)}. "
        + (hint or f"Check both CRSs, or load imagery for the {called}'s area.")
    )
