"""Divide the labels into blocks for training, for validation and for testing."""

from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import shapely
from numpy.random import Generator
from scipy.ndimage import distance_transform_edt, maximum_filter

from xchm.core.geometry import read_area
from xchm.core.grid import Grid, transformer
from xchm.core.validation import check_range
from xchm.core.windows import Window, widen, window_shape
from xchm.errors import LabelError, XchmError
from xchm.model.footprint import Footprint
from xchm.model.spec import Spec
from xchm.training.cache import Cache, Part, Patch
from xchm.training.sites import Site

HELD_OUT = Part.VALIDATION, Part.TEST

_COLUMNS = 2**26
_BLOCKS_WANTED = 170
_SIDES = 4, 48  # The larger is the paper's tile.

FEWEST_LABELS = 100
_ONE_IN = {"blocks": 8, "random": 5, "polygons": 8, "calibration": 1}
_MOST_HELD_OUT = 1000  # Blocks. More would never be looked at.
_PAPERS_TILE = 48
_SPREAD = 1.5  # A label stands for the pixels within this many errors of its position.


@dataclass(frozen=True)
class SplitConfig:
    """What to hold out. ``areas`` are the user's polygons, and ``buffer`` is in metres."""

    kind: str
    buffer: float | None = None
    areas: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, split: Any, buffer: float | None) -> SplitConfig:
        buffer = None if buffer is None else check_range("buffer", buffer, 0.0, 5000.0)
        if isinstance(split, str) and split.isalpha():
            if split not in ("blocks", "random"):
                raise XchmError(f"split= must be 'blocks', 'random' or polygons; got {split!r}.")
            return cls(split, buffer)
        named = split if isinstance(split, Mapping) and "type" not in split else {"test": split}
        if "test" not in named or named.keys() - HELD_OUT:
            raise XchmError(f"split= takes 'test' and perhaps 'validation'; got {list(named)}.")
        areas = {part: read_area(None, shapes, keyword="split") for part, shapes in named.items()}
        if not all(area and area.is_polygon for area in areas.values()):
            raise XchmError(f"split= must be 'blocks', 'random' or polygons; got {split!r}.")
        return cls("polygons", buffer, areas)

    def inside(self, part: Part, grid: Grid) -> np.ndarray:
        from rasterio.features import geometry_mask

        assert grid.crs is not None
        if part not in self.areas:
            return np.zeros(grid.shape, bool)
        shape = self.areas[part].to(grid.crs.to_string())
        return geometry_mask([shape], grid.shape, grid.transform, invert=True)


@dataclass(frozen=True, eq=False)
class Block:
    """The tight window around one block's labels in one ``part`` of a patch."""

    patch: Patch
    part: Part
    window: Window
    number: int

    def labels(self, cache: Cache) -> np.ndarray:
        return self.patch.load(cache, self.part)[self.window]


def first_blocks(blocks: Sequence[Block], pixels: float) -> Sequence[Block]:
    """Take the first blocks that fit in this many pixels, counting a small halo."""
    windows = (widen(block.window, 2, block.patch.grid.shape)[0] for block in blocks)
    covered = np.cumsum([np.prod(window_shape(window)) for window in windows])
    return blocks[: int(np.searchsorted(covered, pixels)) + 1]


@dataclass(frozen=True, eq=False)
class BlockSplit:
    """The held-out blocks, in random order, and the number of training labels in each patch."""

    kind: str
    counts: dict[Patch, int]
    validation: list[Block]
    test: list[Block]
    side: int
    buffer: int

    @property
    def keeps_test_apart(self) -> bool:
        """Whether the test blocks are kept out of the calibration as well as the training."""
        return self.kind in ("random", "polygons")


def split_labels(
    cache: Cache,
    sites: Sequence[Site],
    patches: Sequence[Patch],
    config: SplitConfig,
    start: Spec | None,
    generator: Generator,
) -> BlockSplit:
    """Hold out blocks, but never labels that the model at the ``start`` was trained on."""
    paper = config.kind == "random"
    block_grid = BlockGrid(patches, _PAPERS_TILE) if paper else BlockGrid.fitted(cache, patches)
    for patch in patches:
        _mark_candidates(cache, patch, sites[patch.site].landscape, config, start)
    every, new, held_out = (
        block_grid.totals(cache, patches, part)
        for part in (Part.LABELS, Part.NEW, Part.ONCE_HELD_OUT)
    )
    if (count := every["size"].sum()) < FEWEST_LABELS:
        raise LabelError(
            f"Only {count} pixels have both a label and imagery. Training and calibration need "
            f"at least {FEWEST_LABELS}: pass a larger reference."
        )
    # On ground that the model knows, the blocks that it held out before are held out again.
    held_out = held_out.drop(new.index, errors="ignore")
    picks = [
        *_choose(new, len(new), config, generator),
        *_choose(held_out, len(every) - len(new), config, generator),
    ]
    open_parts = [part for part in HELD_OUT if part not in config.areas]
    chosen = {part: picks[i :: len(open_parts)] for i, part in enumerate(open_parts)}
    buffer = 0 if paper else max(block_grid.side // 8, 1)
    if config.buffer is not None:
        buffer = int(np.ceil(config.buffer / patches[0].grid.pixel_width - 1e-6))
    blocks: dict[Part, list[Block]] = {part: [] for part in HELD_OUT}
    counts = {}
    for patch in patches:
        parts = _divide(
            cache, patch, block_grid, chosen, config, buffer, sites[patch.site].labels.slack
        )
        for part in HELD_OUT:
            blocks[part] += block_grid.blocks(patch, part, parts[part])
        if len(parts[Part.CENTRES]):
            counts[patch] = len(parts[Part.CENTRES])
    _check_parts({**blocks, Part.TRAINING: counts}, config, start)
    validation, test = (
        [found[i] for i in generator.permutation(len(found))] for found in blocks.values()
    )
    return BlockSplit(config.kind, counts, validation, test, block_grid.side, buffer)


def _mark_candidates(
    cache: Cache, patch: Patch, landscape: str, config: SplitConfig, start: Spec | None
) -> None:
    """Store the labels that may be held out, and of those the ones that blocks may be drawn for."""
    trained, held_out = (
        footprint.covers(patch.grid, landscape)
        for footprint in ((start.trained_on, start.calibrated_on) if start else [Footprint()] * 2)
    )
    unseen = np.where(trained, np.nan, patch.load(cache, Part.LABELS))
    drawn = config.inside(Part.TEST, patch.grid) | config.inside(Part.VALIDATION, patch.grid)
    patch.save(cache, Part.UNSEEN, unseen)
    patch.save(cache, Part.NEW, np.where(drawn | held_out, np.nan, unseen))
    patch.save(cache, Part.ONCE_HELD_OUT, np.where(drawn | ~held_out, np.nan, unseen))


def _choose(
    totals: pd.DataFrame, among: int, config: SplitConfig, generator: Generator
) -> list[int]:
    """Choose the split's share of ``among`` blocks, spread over the labels' range."""
    if totals.empty:
        return []
    numbers = (totals["sum"] / totals["size"]).sort_values(kind="stable").index.to_numpy()
    wanted = min(max(round(among / _ONE_IN[config.kind]), 2), len(numbers))
    if config.kind == "random":
        return list(generator.permutation(numbers)[:wanted])
    return [generator.choice(some) for some in np.array_split(numbers, min(wanted, _MOST_HELD_OUT))]


def _divide(
    cache: Cache,
    patch: Patch,
    block_grid: BlockGrid,
    chosen: Mapping[Part, list[int]],
    config: SplitConfig,
    buffer: int,
    slack: float,
) -> dict[Part, np.ndarray]:
    """Store and give the patch's parts, and the flat indices of its training labels."""
    margin = buffer + 1  # Held-out ground may lie just outside the patch.
    around, inner = patch.grid.padded(margin), (slice(margin, -margin),) * 2
    numbers, labels = block_grid.numbers(around), patch.load(cache, Part.LABELS)
    test = config.inside(Part.TEST, around) | np.isin(numbers, chosen.get(Part.TEST, []))
    validation = config.inside(Part.VALIDATION, around) | np.isin(
        numbers, chosen.get(Part.VALIDATION, [])
    )
    unseen = patch.load(cache, Part.UNSEEN)
    allowed = ~maximum_filter(test | validation, 2 * buffer + 1)[inner]
    training = np.where(allowed, labels, np.nan)
    spread = _spread_labels(training, _SPREAD * slack / patch.grid.pixel_width)
    parts = {
        Part.TEST: np.where(test[inner], unseen, np.nan),
        Part.VALIDATION: np.where((validation & ~test)[inner], unseen, np.nan),
        Part.TRAINING: np.where(allowed & (patch.load(cache, Part.N_OBS) > 0), spread, np.nan),
        Part.CENTRES: np.flatnonzero(np.isfinite(training)).astype(np.int32),
    }
    for part, values in parts.items():
        patch.save(cache, part, values)
    return parts


def _spread_labels(labels: np.ndarray, reach: float) -> np.ndarray:
    """Copy each label to the pixels in which it may really lie, so that it trains each."""
    if reach < 1 or np.isnan(labels).all():
        return labels
    distance, nearest = distance_transform_edt(np.isnan(labels), return_indices=True)
    return np.where(distance <= reach, labels[tuple(nearest)], np.nan)


def _check_parts(parts: Mapping[Part, Sized], config: SplitConfig, start: Spec | None) -> None:
    for part, found in parts.items():
        if len(found) or (part, config.kind) == (Part.TRAINING, "calibration"):
            continue
        if config.areas:
            fix = "Check that the polygons of split= cover some of the labels, and not all."
        elif start and part in HELD_OUT:
            fix = "The model was trained on these labels. Pass a reference with other ground too."
        elif config.kind == "random":
            fix = f"That split needs at least three tiles of {_PAPERS_TILE} px. Use split='blocks'."
        else:
            fix = "Pass a larger reference, or a smaller buffer=."
        raise LabelError(f"No label is left for {part}. {fix}")


class BlockGrid:
    """Numbers the blocks of ``side`` pixels. CRSs whose patches overlap use the first one's."""

    def __init__(self, patches: Sequence[Patch], side: int) -> None:
        self.side = side
        self._shared_systems = _shared_systems([patch.grid for patch in patches])

    @classmethod
    def fitted(cls, cache: Cache, patches: Sequence[Patch]) -> BlockGrid:
        """Find the largest blocks of which the labels, dense or sparse, fill about 170."""
        side = _SIDES[1]
        for _ in range(3):
            numbers = len(cls(patches, side).totals(cache, patches))
            if numbers >= _BLOCKS_WANTED:
                break
            side = max(int(side * (numbers / _BLOCKS_WANTED) ** 0.5), _SIDES[0])
        return cls(patches, side)

    def numbers(self, grid: Grid) -> np.ndarray:
        """Give the number of each pixel's block."""
        own = _crs_of(grid)
        (top, left), (height, width) = grid.corner, grid.shape
        pixels: Any = np.ogrid[top : top + height, left : left + width]
        if (shared := self._shared_systems[own]) != own:
            x, y = transformer(own, shared).transform(*np.meshgrid(grid.x, grid.y))
            pixels = np.floor(np.array([-y, x]) / grid.pixel_width + 0.25).astype(np.int64)
        rows, columns = (axis // self.side % _COLUMNS for axis in pixels)
        return (list(self._shared_systems).index(shared) * _COLUMNS + rows) * _COLUMNS + columns

    def totals(
        self, cache: Cache, patches: Sequence[Patch], part: Part = Part.LABELS
    ) -> pd.DataFrame:
        """Give for each block the ``size`` and the ``sum`` of its labels."""
        tables = []
        for patch in patches:
            known = np.isfinite(labels := patch.load(cache, part))
            groups = pd.Series(labels[known], dtype=float).groupby(self.numbers(patch.grid)[known])
            tables.append(groups.agg(["size", "sum"]))
        return pd.concat(tables).groupby(level=0).sum()

    def blocks(self, patch: Patch, part: Part, labels: np.ndarray) -> Iterator[Block]:
        rows, columns = np.nonzero(np.isfinite(labels))
        pixels = pd.DataFrame({"row": rows, "column": columns})
        edges = pixels.groupby(self.numbers(patch.grid)[rows, columns]).agg(["min", "max"])
        for number, top, bottom, left, right in edges.itertuples(name=None):
            yield Block(patch, part, (slice(top, bottom + 1), slice(left, right + 1)), number)


def _shared_systems(grids: Sequence[Grid]) -> dict[str, str]:
    """Give for each CRS the first one whose ground it shares, even through others."""
    from scipy.sparse.csgraph import connected_components

    systems = list(dict.fromkeys(map(_crs_of, grids)))
    if len(systems) == 1:
        return {systems[0]: systems[0]}
    ground: dict[str, list[Any]] = {system: [] for system in systems}
    for grid in grids:
        edges = transformer(_crs_of(grid), "EPSG:4326").transform_bounds(*grid.bounds)
        ground[_crs_of(grid)].append(shapely.box(*edges))
    shapes = np.array([shapely.union_all(boxes) for boxes in ground.values()])
    meet = np.array([shapely.intersects(shape, shapes) for shape in shapes])
    groups = connected_components(meet)[1].tolist()
    return {own: systems[groups.index(group)] for own, group in zip(systems, groups, strict=True)}


def _crs_of(grid: Grid) -> str:
    assert grid.crs is not None
    return grid.crs.srs
