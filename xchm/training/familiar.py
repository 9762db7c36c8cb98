"""Learn what the imagery around the labels looks like."""

from collections.abc import Mapping

import numpy as np

from xchm.training.batches import thin_dates
from xchm.training.cache import Cache
from xchm.training.patches import CONTEXT, Patch
from xchm.uncertainty import familiarity
from xchm.uncertainty.familiarity import Familiarity

_SAMPLES = 8000
_DRAWS = 65
_BRIGHTNESS = 0.1  # By about this share, the dates of another year may be lighter or darker.


def familiar_imagery(cache: Cache, counts: Mapping[Patch, int], min_slots: int) -> Familiarity:
    """With all dates, and with as few as the model accepts in the light of other years."""
    from scipy.ndimage import maximum_filter

    generator, total, spectra, cells = np.random.default_rng(0), sum(counts.values()), [], 0
    for patch, count in counts.items():
        corner, labelled = patch.grid.corner, np.nonzero(np.isfinite(patch.load(cache, "all")))
        means = familiarity.cell_means(patch.pixels(cache), corner)
        near = np.zeros(means.shape[2:], bool)
        rows, columns = familiarity.cells_of(patch.grid.shape, corner)
        near[rows[labelled[0]], columns[labelled[1]]] = True
        means = means[:, :, maximum_filter(near, 2 * (CONTEXT // familiarity.CELL) - 1)]
        cells, slots = cells + means.shape[2], len(means)
        for draw in range(_DRAWS if slots > 1 else 1):
            kept = int(generator.integers(min(min_slots, slots - 1), slots)) if draw else slots
            dates = thin_dates(slots, kept, draw % 2 == 1, generator)
            wanted = -(-_SAMPLES * count // (total * (_DRAWS if slots > 1 else 1)))
            some = generator.permutation(means.shape[2])[:wanted]
            found, seen = familiarity.describe(means[:, :, some][dates])
            light = generator.normal(0, _BRIGHTNESS if draw else 0, len(some))
            spectra.append((found + light)[:, seen])
    return familiarity.fit_familiarity(np.concatenate(spectra, 1), cells)
