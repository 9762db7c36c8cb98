"""Random crops with random dates left out."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from xchm.training.sites import Site

CROPS = 6
SIDE = 20
_THINNED_BATCHES = 0.5
_CUT_CROPS = 0.15


def thin_dates(dates: int, kept: int, in_a_run: bool, generator: np.random.Generator) -> np.ndarray:
    """Scattered dates, as when scenes are missing, or a run of them, as when a season is."""
    if in_a_run:
        return np.sort((generator.integers(dates) + np.arange(kept)) % dates)
    return np.sort(generator.permutation(dates)[:kept])


class Batches:
    """Crops are never flipped or turned: the direction of shadows tells height."""

    def __init__(self, sites: Sequence[Site]) -> None:
        self.sites = sites
        self.labelled = [np.flatnonzero(np.isfinite(site.labels)) for site in sites]
        self.size = sum(map(len, self.labelled))
        self.dates = max(len(site.pixels) for site in sites)
        self.shape = [min(SIDE, max(site.labels.shape[axis] for site in sites)) for axis in (0, 1)]

    def draw(self, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """Pixels (crop, date, band, y, x) and labels (crop, y, x)."""
        dates = self.dates
        if dates > 1 and generator.random() < _THINNED_BATCHES:
            dates = int(generator.integers(dates // 2, dates))
        pixels = np.zeros((CROPS, dates, self.sites[0].pixels.shape[1], *self.shape), np.int16)
        labels = np.full((CROPS, *self.shape), np.nan, np.float32)
        shares = [len(labelled) / self.size for labelled in self.labelled]
        for crop, index in enumerate(generator.choice(len(shares), CROPS, p=shares)):
            site = self.sites[index]
            centre = np.unravel_index(generator.choice(self.labelled[index]), site.labels.shape)
            rows, columns = map(_span_around, centre, self.shape, site.labels.shape)
            count = min(dates, len(site.pixels))
            kept = thin_dates(len(site.pixels), count, generator.random() < 1 / 3, generator)
            height, width = site.labels[rows, columns].shape
            labels[crop, :height, :width] = site.labels[rows, columns]
            pixels[crop, :count, :, :height, :width] = site.pixels[kept, :, rows, columns]
            if generator.random() < _CUT_CROPS:
                _cut_swath(pixels[crop], generator)
        return pixels, labels


def _span_around(centre: np.intp, side: int, size: int) -> slice:
    start = max(min(int(centre) - side // 2, size - side), 0)
    return slice(start, start + side)


def _cut_swath(pixels: np.ndarray, generator: np.random.Generator) -> None:
    """Blank one side of a line on a quarter of the dates, as an orbit's edge does."""
    dates, _, height, width = pixels.shape
    y, x = np.ogrid[:height, :width]
    across, down = generator.normal(size=2)
    beyond = (x - generator.uniform(0, width)) * across + (y - generator.uniform(0, height)) * down
    pixels[generator.permutation(dates)[: dates // 4]] *= beyond > 0
