"""Copy the labels and the imagery around them into the cache, a tile at a time."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np
from dask.base import tokenize
from dask.system import CPU_COUNT

from xchm.bars import progress_bar
from xchm.errors import LabelError
from xchm.grid import Grid, Window, shifted, tight_window, widen, window_shape
from xchm.imagery.pixels import Windows
from xchm.imagery.slots import Slot, filled_days
from xchm.training.cache import IMAGERY, Cache
from xchm.training.sites import Site

CONTEXT = 12  # Pixels of imagery around the labels.
_MOST_READS = 8


@dataclass(frozen=True, eq=False)
class Patch:
    """A ``window`` of one site in one period. Its arrays are in a cache, its labels in ``parts``.

    Those are "all" and, once they are split, "training", "validation" and "test".
    """

    name: str
    imagery: str
    site: int
    period: int
    window: Window
    grid: Grid
    days: np.ndarray

    def pixels(self, cache: Cache) -> np.ndarray:
        """int16 (date, band, y, x). On disk a pixel's series is in one piece, for small crops."""
        return cache.load(self.imagery).transpose(2, 3, 0, 1)

    def load(self, cache: Cache, part: str) -> np.ndarray:
        return cache.load(f"{self.name}.{part}.npy")

    def save(self, cache: Cache, part: str, values: np.ndarray) -> None:
        cache.save(f"{self.name}.{part}.npy", values)


@dataclass(frozen=True, eq=False)
class Gathered:
    """``min_slots`` is the fewest that a pixel may fill. ``digest`` is of the pixels."""

    patches: list[Patch]
    min_slots: int
    digest: str


def cache_key(sites: Sequence[Site]) -> str:
    return tokenize([(site.cube.grid.bounds, site.cube.grid.shape) for site in sites])


def gather(
    cache: Cache,
    sites: Sequence[Site],
    bands: Sequence[str],
    slots: Sequence[Slot],
    min_slots: int | None = None,
) -> Gathered:
    readers = [Windows(site.cube, bands, site.rankings) for site in sites]
    patches = [
        patch
        for index, (site, reader) in enumerate(zip(sites, readers, strict=True))
        for patch in _copy_labels(cache, site, index, reader, slots)
    ]
    _copy_imagery(cache, patches, readers)
    digest, histogram = hashlib.sha256(), np.zeros(len(slots) + 1, np.int64)
    for patch in patches:
        digest.update(cache.load(patch.imagery).data)
        filled = np.count_nonzero(patch.pixels(cache)[:, 0], axis=0)
        patch.save(cache, "filled", filled.astype(np.uint16))
        histogram += np.bincount(
            filled[np.isfinite(patch.load(cache, "all"))], None, len(histogram)
        )
    typical = 1 + np.searchsorted(histogram[1:].cumsum(), histogram[1:].sum() / 2)
    min_slots = min_slots or max(int(typical) // 2, 1)
    if not histogram[min_slots:].any():
        raise LabelError(
            f"The cube is missing on every date, or has fewer than {min_slots}, wherever the "
            "reference has values. Check the cube's mask, or load imagery for the reference's area."
        )
    usable = [patch for patch in patches if _drop_unseen(cache, patch, min_slots)]
    return Gathered(usable, min_slots, digest.hexdigest())


def _copy_labels(
    cache: Cache, site: Site, index: int, reader: Windows, slots: Sequence[Slot]
) -> Iterator[Patch]:
    days = [filled_days(ranking, slots) for ranking in site.rankings]
    for number, (tile, values) in enumerate(site.labels.tiles()):
        tight = tight_window(np.isfinite(values))
        window, inside = widen(shifted(tight, tile), CONTEXT, site.cube.grid.shape)
        labels = np.full(window_shape(window), np.nan, np.float32)
        labels[inside] = values[tight]
        for period in range(len(days)):
            name = f"{index}.{period}.{number}"
            patch = Patch(
                name, name + ".npy", index, period, window, site.cube.grid[window], days[period]
            )
            if reader.archive:  # Only a catalogue's items name their pixels beyond doubt.
                # A map's identity leaves out which items are skipped, so that it can resume.
                key = tokenize(reader.identity, reader.archive.passes, period, window)
                patch = replace(patch, imagery=key + IMAGERY)
            patch.save(cache, "all", labels)
            yield patch


def _copy_imagery(cache: Cache, patches: Sequence[Patch], readers: Sequence[Windows]) -> None:
    def size(patch: Patch) -> int:
        return 2 * len(readers[0].recipe.bands) * len(patch.days) * int(np.prod(patch.grid.shape))

    def source(patch: Patch) -> tuple[int, int]:
        return patch.site, patch.period

    def is_whole(patch: Patch) -> bool:
        path = cache.folder / patch.imagery
        return path.name.endswith(IMAGERY) and path.exists() and path.stat().st_size > size(patch)

    missing = sorted((patch for patch in patches if not is_whole(patch)), key=source)
    total = sum(map(size, missing))
    step = min(CPU_COUNT, _MOST_READS)
    cache.reserve(total)
    with progress_bar("Reading", total=total, unit="B", unit_scale=True, delay=2) as bar:
        for (site, period), group in groupby(missing, source):
            waiting = list(group)
            for some in (waiting[start : start + step] for start in range(0, len(waiting), step)):
                found = readers[site].read(period, [patch.window for patch in some])
                for patch in some:
                    cache.save(patch.imagery, found.pop(0).transpose(2, 3, 0, 1))
                    bar.update(size(patch))


def _drop_unseen(cache: Cache, patch: Patch, min_slots: int) -> bool:
    """Whether any label is left."""
    labels = np.where(patch.load(cache, "filled") >= min_slots, patch.load(cache, "all"), np.nan)
    patch.save(cache, "all", labels)
    return bool(np.isfinite(labels).any())
