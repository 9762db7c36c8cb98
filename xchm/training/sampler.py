"""Draw random crops from the cache, and change them as another year's imagery would differ."""

import functools
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from xchm.networks.inputs import InputTile, Scalings, missing_value
from xchm.networks.registry import TrainingDefaults
from xchm.training.cache import Cache, Part, Patch
from xchm.training.config import TrainingConfig

_CUT_CROPS = 0.15
_FEWEST_TO_SHIFT = 4

Counts = Mapping[Patch, int]  # The training labels in each patch.


class Batch(NamedTuple):
    """Crops, whose number is the first axis of every array. ``labels`` are (crop, y, x)."""

    inputs: InputTile
    labels: np.ndarray


class _Source(NamedTuple):
    """A patch's arrays. ``centres`` are the flat indices of its training labels."""

    centres: np.ndarray
    labels: np.ndarray
    arrays: list[np.ndarray]


class CropSampler:
    """Draws batches. Crops are never flipped or turned: the direction of shadows tells height."""

    def __init__(
        self, counts: Counts, scalings: Scalings, config: TrainingConfig, defaults: TrainingDefaults
    ) -> None:
        self.scalings, self.config, self.defaults = scalings, config, defaults
        self.dates = max(len(patch.days) for patch in counts)
        self.shape = [min(config.crop, max(p.grid.shape[axis] for p in counts)) for axis in (0, 1)]
        by_days: defaultdict[bytes, dict[Patch, int]] = defaultdict(dict)
        for patch, count in counts.items():
            by_days[patch.days.tobytes()][patch] = count
        self._all = _WeightedSampler(counts)
        self._by_days = {days: _WeightedSampler(alike) for days, alike in by_days.items()}

    def draw(self, cache: Cache, generator: Generator) -> Batch:
        def chance(share: float) -> bool:
            return self.config.augment and generator.random() < share

        @functools.cache
        def source(patch: Patch) -> _Source:
            centres, labels = patch.load(cache, Part.CENTRES), patch.load(cache, Part.TRAINING)
            return _Source(centres, labels, patch.arrays(cache))

        dates, crops = self.dates, self.config.batch
        if dates > 1 and chance(self.defaults.thinned):
            dates = int(generator.integers(dates // 2, dates))
        arrays = [self._blank(dates, number) for number in range(len(self.scalings))]
        days = np.zeros((crops, dates), np.float32)
        labels = np.full((crops, *self.shape), np.nan, np.float32)
        for crop in range(crops):
            patch, groups = self._all.draw(generator), [array[crop] for array in arrays]
            slots = len(patch.days)
            kept = thin_dates(slots, min(dates, slots), generator.random() < 1 / 3, generator)
            days[crop, : len(kept)] = patch.days[kept]
            if slots >= _FEWEST_TO_SHIFT and chance(self.defaults.shifted):
                kept = (kept + generator.choice([-1, 1])) % slots  # An early or a late year.
            _fill(source(patch), kept, groups, labels[crop], generator)
            if chance(self.defaults.pasted):  # A new edge between two real stands.
                other = self._by_days[patch.days.tobytes()].draw(generator)
                box = tuple(_random_span(size, generator) for size in self.shape)
                inside = [group[:, :, *box] for group in groups]
                _fill(source(other), kept, inside, labels[crop][box], generator)
            if chance(_CUT_CROPS):
                _cut_swath(groups[0], generator)
        return Batch(InputTile.from_stored(arrays, days), labels)

    def _blank(self, dates: int, group: int) -> np.ndarray:
        """Make a group's (crop, date, channel, y, x), all missing, with channels last in memory."""
        scaling, dtype = self.scalings[group], np.dtype(np.float32 if group else np.int16)
        shape = self.config.batch, 1 if scaling.static else dates, *self.shape, len(scaling.mean)
        return np.full(shape, missing_value(dtype), dtype).transpose(0, 1, 4, 2, 3)


class _WeightedSampler:
    """Draws patches in proportion to their labels."""

    def __init__(self, counts: Counts) -> None:
        self.patches, self.ends = list(counts), np.cumsum(list(counts.values()))

    def draw(self, generator: Generator) -> Patch:
        return self.patches[np.searchsorted(self.ends, generator.integers(self.ends[-1]), "right")]


def thin_dates(dates: int, kept: int, in_a_run: bool, generator: Generator) -> np.ndarray:
    """Keep scattered dates, as when scenes are missing, or a run of them, as when a season is."""
    if in_a_run:
        return np.sort((generator.integers(dates) + np.arange(kept)) % dates)
    return np.sort(generator.permutation(dates)[:kept])


def _fill(
    source: _Source,
    dates: np.ndarray,
    groups: list[np.ndarray],
    labels: np.ndarray,
    generator: Generator,
) -> None:
    """Fill a crop's groups and labels with the ground around a random label."""
    chosen = source.centres[generator.integers(len(source.centres))]
    centre = np.unravel_index(chosen, source.labels.shape)
    window = tuple(map(_span_around, centre, labels.shape, source.labels.shape, strict=True))
    height, width = source.labels[window].shape
    labels[:height, :width] = source.labels[window]
    for group, array in zip(groups, source.arrays, strict=True):
        own = dates if len(array) > 1 else [0]
        group[: len(own), :, :height, :width] = array[:, :, *window][own]


def _span_around(centre: np.intp, side: int, size: int) -> slice:
    start = max(min(int(centre) - side // 2, size - side), 0)
    return slice(start, start + side)


def _random_span(size: int, generator: Generator) -> slice:
    length = generator.integers(-(-size // 4), -(-3 * size // 4) + 1)
    start = generator.integers(size - length + 1)
    return slice(start, start + length)


def _cut_swath(pixels: np.ndarray, generator: Generator) -> None:
    """Blank one side of a line on a quarter of the dates, as an orbit's edge does."""
    dates, _, height, width = pixels.shape
    y, x = np.ogrid[:height, :width]
    across, down = generator.normal(size=2)
    beyond = (x - generator.uniform(0, width)) * across + (y - generator.uniform(0, height)) * down
    pixels[generator.permutation(dates)[: dates // 4]] *= beyond > 0
