"""Divide the labels into blocks for training, for validation and for testing."""

from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from xchm.core.grid import Grid, transformer
from xchm.core.validation import check_range
from xchm.core.windows import Window, widen, window_shape
from xchm.errors import LabelError, XchmError
from xchm.model.footprint import Footprint, Region
from xchm.model.spec import Spec
from xchm.training.cache import Cache, Patch
from xchm.training.sites import Site

HELD_OUT = "validation", "test"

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
    """``areas`` are the user's own, by the part that they hold. ``buffer`` is in metres."""

    kind: str
    buffer: float | None = None
    areas: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, split: Any, buffer: float | None) -> SplitConfig:
        from xchm.core.geometry import read_area

        buffer = None if buffer is None else check_range("buffer", buffer, 0.0, 5000.0)
        if isinstance(split, str) and split.isalpha():
            if split not in ("blocks", "random"):
                raise XchmError(f"split= must be 'blocks', 'random' or polygons; got {split!r}.")
            return cls(split, buffer)
        named = split if isinstance(split, Mapping) and "type" not in split else {"test": split}
        if "test" not in named or named.keys() - HELD_OUT:
            raise XchmError(f"split= takes 'test' and perhaps 'validation'; got {list(named)}.")
        try:
            areas = {part: read_area(None, shapes) for part, shapes in named.items()}
        except XchmError as error:
            raise XchmError(str(error).replace("geometry=", "split=")) from None
        if not all(area and area.outlined for area in areas.values()):
            raise XchmError(f"split= must be 'blocks', 'random' or polygons; got {split!r}.")
        return cls("polygons", buffer, areas)

    def inside(self, part: str, grid: Grid) -> np.ndarray:
        from rasterio.features import geometry_mask

        assert grid.crs is not None
        if part not in self.areas:
            return np.zeros(grid.shape, bool)
        shape = self.areas[part].to(grid.crs.to_string())
        return geometry_mask([shape], grid.shape, grid.transform, invert=True)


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


class BlockGrid:
    """Numbers the blocks of ``side`` pixels. CRSs whose patches overlap use the first one's."""

    def __init__(self, patches: Sequence[Patch], side: int) -> None:
        self.side = side
        self._leaders = _leaders([patch.grid for patch in patches])

    @classmethod
    def fitted(cls, cache: Cache, patches: Sequence[Patch]) -> BlockGrid:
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


@dataclass(frozen=True, eq=False)
class BlockSplit:
    """``validation`` stops the training. ``counts`` are each patch's training labels."""

    kind: str
    counts: dict[Patch, int]
    validation: list[Block]
    test: list[Block]
    side: int
    buffer: int

    @property
    def keeps_test_apart(self) -> bool:
        """From the calibration too."""
        return self.kind in ("random", "polygons")


def split_labels(
    cache: Cache,
    sites: Sequence[Site],
    patches: Sequence[Patch],
    rule: SplitConfig,
    start: Spec | None,
    generator: np.random.Generator,
) -> BlockSplit:
    """Labels that the model at the ``start`` was trained on are never held out."""
    paper = rule.kind == "random"
    block_grid = BlockGrid(patches, _PAPERS_TILE) if paper else BlockGrid.fitted(cache, patches)
    for patch in patches:
        _mark(cache, patch, sites[patch.site].landscape, rule, start)
    every, new, spared = (
        block_grid.census(cache, patches, part) for part in ("all", "new", "spared")
    )
    if (count := every["size"].sum()) < FEWEST_LABELS:
        raise LabelError(
            f"Only {count} pixels have both a label and imagery. Training and calibration need "
            f"at least {FEWEST_LABELS}: pass a larger reference."
        )
    # On ground that the model knows, the blocks that it spared before are spared again.
    spared = spared.drop(new.index, errors="ignore")
    picks = [
        *_choose(new, len(new), rule, generator),
        *_choose(spared, len(every) - len(new), rule, generator),
    ]
    open_parts = [part for part in HELD_OUT if part not in rule.areas]
    chosen = {part: picks[i :: len(open_parts)] for i, part in enumerate(open_parts)}
    buffer = 0 if paper else max(block_grid.side // 8, 1)
    if rule.buffer is not None:
        buffer = int(np.ceil(rule.buffer / patches[0].grid.pixel_width - 1e-6))
    blocks: dict[str, list[Block]] = {part: [] for part in HELD_OUT}
    counts = {}
    for patch in patches:
        parts = _divide(
            cache, patch, block_grid, chosen, rule, buffer, sites[patch.site].labels.slack
        )
        for part in HELD_OUT:
            blocks[part] += block_grid.blocks(patch, part, parts[part])
        if len(parts["centres"]):
            counts[patch] = len(parts["centres"])
    _check_parts({**blocks, "training": counts}, rule, start)
    validation, test = (
        [found[i] for i in generator.permutation(len(found))] for found in blocks.values()
    )
    return BlockSplit(rule.kind, counts, validation, test, block_grid.side, buffer)


def footprints(
    cache: Cache, sites: Sequence[Site], patches: Sequence[Patch], split: BlockSplit
) -> tuple[Footprint, Footprint]:
    """What was trained on, with the buffers, and what was calibrated on."""
    calibrating = HELD_OUT[:1] if split.keeps_test_apart else HELD_OUT

    def mask(patch: Patch, parts: Sequence[str], without: Sequence[str]) -> np.ndarray:
        known = {part: np.isfinite(patch.load(cache, part)) for part in (*parts, *without)}
        return np.any([known[p] for p in parts], 0) & ~np.any([known[p] for p in without], 0)

    def footprint(parts: Sequence[str], without: Sequence[str] = ()) -> Footprint:
        regions = []
        for i, site in enumerate(sites):
            masks = ((p.window, mask(p, parts, without)) for p in patches if p.site == i)
            regions.append(Region.of(site.cube.grid, site.landscape, masks))
        return Footprint(tuple(regions))

    return footprint(["all"], HELD_OUT), footprint(calibrating)


def _mark(
    cache: Cache, patch: Patch, landscape: str, rule: SplitConfig, start: Spec | None
) -> None:
    """Store the labels that may be held out, and of those the ones that blocks may be drawn for."""
    trained, spared = (
        footprint.covers(patch.grid, landscape)
        for footprint in ((start.trained_on, start.calibrated_on) if start else [Footprint()] * 2)
    )
    fresh = np.where(trained, np.nan, patch.load(cache, "all"))
    drawn = rule.inside("test", patch.grid) | rule.inside("validation", patch.grid)
    patch.save(cache, "fresh", fresh)
    patch.save(cache, "new", np.where(drawn | spared, np.nan, fresh))
    patch.save(cache, "spared", np.where(drawn | ~spared, np.nan, fresh))


def _choose(
    census: pd.DataFrame, among: int, rule: SplitConfig, generator: np.random.Generator
) -> list[int]:
    """The rule's share of ``among`` blocks, spread over the labels' range."""
    if census.empty:
        return []
    places = (census["sum"] / census["size"]).sort_values(kind="stable").index.to_numpy()
    wanted = min(max(round(among / _ONE_IN[rule.kind]), 2), len(places))
    if rule.kind == "random":
        return list(generator.permutation(places)[:wanted])
    return [generator.choice(some) for some in np.array_split(places, min(wanted, _MOST_HELD_OUT))]


def _divide(
    cache: Cache,
    patch: Patch,
    block_grid: BlockGrid,
    chosen: Mapping[str, list[int]],
    rule: SplitConfig,
    buffer: int,
    slack: float,
) -> dict[str, np.ndarray]:
    """Store and give the patch's parts, and the flat indices of its training labels."""
    from scipy.ndimage import maximum_filter

    margin = buffer + 1  # Held-out ground may lie just outside the patch.
    around, inner = patch.grid.padded(margin), (slice(margin, -margin),) * 2
    places, labels = block_grid.places(around), patch.load(cache, "all")
    test = rule.inside("test", around) | np.isin(places, chosen.get("test", []))
    validation = rule.inside("validation", around) | np.isin(places, chosen.get("validation", []))
    fresh = patch.load(cache, "fresh")
    allowed = ~maximum_filter(test | validation, 2 * buffer + 1)[inner]
    training = np.where(allowed, labels, np.nan)
    spread = _spread(training, _SPREAD * slack / patch.grid.pixel_width)
    parts = {
        "test": np.where(test[inner], fresh, np.nan),
        "validation": np.where((validation & ~test)[inner], fresh, np.nan),
        "training": np.where(allowed & (patch.load(cache, "filled") > 0), spread, np.nan),
        "centres": np.flatnonzero(np.isfinite(training)).astype(np.int32),
    }
    for part, values in parts.items():
        patch.save(cache, part, values)
    return parts


def _spread(labels: np.ndarray, reach: float) -> np.ndarray:
    """A label that may lie in any of several pixels trains each of them."""
    from scipy.ndimage import distance_transform_edt

    if reach < 1 or np.isnan(labels).all():
        return labels
    distance, nearest = distance_transform_edt(np.isnan(labels), return_indices=True)
    return np.where(distance <= reach, labels[tuple(nearest)], np.nan)


def _check_parts(parts: Mapping[str, Sized], rule: SplitConfig, start: Spec | None) -> None:
    for part, found in parts.items():
        if len(found) or (part, rule.kind) == ("training", "calibration"):
            continue
        if rule.areas:
            fix = "Check that the polygons of split= cover some of the labels, and not all."
        elif start and part in HELD_OUT:
            fix = "The model was trained on these labels. Pass a reference with other ground too."
        elif rule.kind == "random":
            fix = f"It takes at least three tiles of {_PAPERS_TILE} px. Use split='blocks'."
        else:
            fix = "Pass a larger reference, or a smaller buffer=."
        raise LabelError(f"No label is left for {part}. {fix}")
