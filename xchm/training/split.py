"""Divide the labels into those for training, for validation and for testing."""

from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass

import numpy as np
import pandas as pd

from xchm.errors import LabelError
from xchm.model import Spec
from xchm.model.footprint import Footprint, Region
from xchm.training.blocks import Block, Lattice
from xchm.training.cache import Cache
from xchm.training.patches import Patch
from xchm.training.rule import HELD_OUT, Rule
from xchm.training.sites import Site

FEWEST_LABELS = 100
_ONE_IN = {"blocks": 8, "random": 5, "polygons": 8, "calibration": 1}
_MOST_HELD_OUT = 1000  # Blocks. More would never be looked at.
_PAPERS_TILE = 48
_SPREAD = 1.5  # A label stands for the pixels within this many errors of its position.


@dataclass(frozen=True, eq=False)
class Split:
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
    rule: Rule,
    start: Spec | None,
    generator: np.random.Generator,
) -> Split:
    """Labels that the model at the ``start`` was trained on are never held out."""
    paper = rule.kind == "random"
    lattice = Lattice(patches, _PAPERS_TILE) if paper else Lattice.fitted(cache, patches)
    for patch in patches:
        _mark(cache, patch, sites[patch.site].landscape, rule, start)
    every, new, spared = (lattice.census(cache, patches, part) for part in ("all", "new", "spared"))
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
    buffer = 0 if paper else max(lattice.side // 8, 1)
    if rule.buffer is not None:
        buffer = int(np.ceil(rule.buffer / patches[0].grid.pixel_width - 1e-6))
    blocks: dict[str, list[Block]] = {part: [] for part in HELD_OUT}
    counts = {}
    for patch in patches:
        parts = _divide(cache, patch, lattice, chosen, rule, buffer, sites[patch.site].labels.slack)
        for part in HELD_OUT:
            blocks[part] += lattice.blocks(patch, part, parts[part])
        if len(parts["centres"]):
            counts[patch] = len(parts["centres"])
    _check_parts({**blocks, "training": counts}, rule, start)
    validation, test = (
        [found[i] for i in generator.permutation(len(found))] for found in blocks.values()
    )
    return Split(rule.kind, counts, validation, test, lattice.side, buffer)


def footprints(
    cache: Cache, sites: Sequence[Site], patches: Sequence[Patch], split: Split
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


def _mark(cache: Cache, patch: Patch, landscape: str, rule: Rule, start: Spec | None) -> None:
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
    census: pd.DataFrame, among: int, rule: Rule, generator: np.random.Generator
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
    lattice: Lattice,
    chosen: Mapping[str, list[int]],
    rule: Rule,
    buffer: int,
    slack: float,
) -> dict[str, np.ndarray]:
    """Store and give the patch's parts, and the flat indices of its training labels."""
    from scipy.ndimage import maximum_filter

    margin = buffer + 1  # Held-out ground may lie just outside the patch.
    around, inner = patch.grid.padded(margin), (slice(margin, -margin),) * 2
    places, labels = lattice.places(around), patch.load(cache, "all")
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


def _check_parts(parts: Mapping[str, Sized], rule: Rule, start: Spec | None) -> None:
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
