"""Random crops from the cache, changed as another year's imagery would be."""

import functools
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from xchm.training.cache import Cache, Patch
from xchm.training.config import TrainingConfig, TrainingDefaults

_CUT_CROPS = 0.15
_FEWEST_TO_SHIFT = 4

Generator = np.random.Generator


class Batch(NamedTuple):
    pixels: np.ndarray  # (crop, date, band, y, x)
    days: np.ndarray  # (crop, date)
    labels: np.ndarray  # (crop, y, x)


def thin_dates(dates: int, kept: int, in_a_run: bool, generator: Generator) -> np.ndarray:
    """Scattered dates, as when scenes are missing, or a run of them, as when a season is."""
    if in_a_run:
        return np.sort((generator.integers(dates) + np.arange(kept)) % dates)
    return np.sort(generator.permutation(dates)[:kept])


class _WeightedSampler:
    """Draws patches in proportion to their labels."""

    def __init__(self, counts: Mapping[Patch, int]) -> None:
        self.patches, self.ends = list(counts), np.cumsum(list(counts.values()))

    def draw(self, generator: Generator) -> Patch:
        return self.patches[np.searchsorted(self.ends, generator.integers(self.ends[-1]), "right")]


class CropSampler:
    """Crops are never flipped or turned: the direction of shadows tells height."""

    def __init__(
        self,
        counts: Mapping[Patch, int],
        bands: int,
        recipe: TrainingConfig,
        defaults: TrainingDefaults,
    ) -> None:
        self.recipe, self.defaults, self.bands = recipe, defaults, bands
        self.dates = max(len(patch.days) for patch in counts)
        self.shape = [min(recipe.crop, max(p.grid.shape[axis] for p in counts)) for axis in (0, 1)]
        by_days: defaultdict[bytes, dict[Patch, int]] = defaultdict(dict)
        for patch, count in counts.items():
            by_days[patch.days.tobytes()][patch] = count
        self._all, self._alike = (
            _WeightedSampler(counts),
            {k: _WeightedSampler(alike) for k, alike in by_days.items()},
        )

    def draw(self, cache: Cache, generator: Generator) -> Batch:
        def chance(share: float) -> bool:
            return self.recipe.augment and generator.random() < share

        @functools.cache
        def arrays(patch: Patch) -> tuple[np.ndarray, ...]:
            return patch.load(cache, "centres"), patch.load(cache, "training"), patch.pixels(cache)

        dates, crops = self.dates, self.recipe.batch
        if dates > 1 and chance(self.defaults.thinned):
            dates = int(generator.integers(dates // 2, dates))
        batch = Batch(
            np.zeros((crops, dates, *self.shape, self.bands), np.int16).transpose(0, 1, 4, 2, 3),
            np.zeros((crops, dates), np.float32),
            np.full((crops, *self.shape), np.nan, np.float32),
        )
        for pixels, days, labels in zip(*batch, strict=True):
            patch = self._all.draw(generator)
            slots = len(patch.days)
            kept = thin_dates(slots, min(dates, slots), generator.random() < 1 / 3, generator)
            days[: len(kept)] = patch.days[kept]
            if slots >= _FEWEST_TO_SHIFT and chance(self.defaults.shifted):
                kept = (kept + generator.choice([-1, 1])) % slots  # An early or a late year.
            _fill(arrays(patch), kept, pixels, labels, generator)
            if chance(self.defaults.pasted):  # A new edge between two real stands.
                other = self._alike[patch.days.tobytes()].draw(generator)
                box = tuple(_random_span(size, generator) for size in self.shape)
                _fill(arrays(other), kept, pixels[:, :, *box], labels[box], generator)
            if chance(_CUT_CROPS):
                _cut_swath(pixels, generator)
        return batch


def _fill(
    source: tuple[np.ndarray, ...],
    dates: np.ndarray,
    pixels: np.ndarray,
    labels: np.ndarray,
    generator: Generator,
) -> None:
    """With the ground around a random label."""
    centres, known, imagery = source
    centre = np.unravel_index(centres[generator.integers(len(centres))], known.shape)
    window = tuple(map(_span_around, centre, labels.shape, known.shape, strict=True))
    height, width = known[window].shape
    labels[:height, :width] = known[window]
    pixels[: len(dates), :, :height, :width] = imagery[:, :, *window][dates]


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
