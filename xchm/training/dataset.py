"""What the training labels and their imagery are like, from a sample."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

from xchm.networks.inputs import log_pixels
from xchm.training.cache import CONTEXT, Cache, Patch
from xchm.training.sampler import thin_dates
from xchm.training.split import BlockSplit
from xchm.uncertainty import applicability
from xchm.uncertainty.applicability import Applicability

_LABELS, _SPECTRA = 100_000, 200_000
_NEARBY = 15  # The side in pixels over which density is taken.

_SAMPLES = 8000
_DRAWS = 65
_BRIGHTNESS = 0.1  # By about this share, the dates of another year may be lighter or darker.


@dataclass(frozen=True, eq=False)
class Statistics:
    """``density`` is the labelled share of the pixels around a label, on average."""

    scaling: tuple[tuple[float, ...], tuple[float, ...]]
    mean: float
    std: float
    lowest: float
    percentiles: np.ndarray
    density: float


def describe(cache: Cache, split: BlockSplit) -> Statistics:
    from scipy.ndimage import uniform_filter

    total, generator = sum(split.counts.values()), np.random.default_rng(0)
    values, spectra, densities, lowest = [], [], [], np.inf
    for patch, count in split.counts.items():
        labels, centres = patch.load(cache, "training"), patch.load(cache, "centres")
        some = generator.permutation(centres)[: -(-count * _LABELS // total)]
        values.append(labels.flat[some])
        lowest = min(lowest, float(np.nanmin(labels)))
        labelled = np.zeros(labels.shape, np.float32)
        labelled.flat[centres] = 1
        densities.append(uniform_filter(labelled, _NEARBY).flat[some])
        few = some[: -(-count * _SPECTRA // (total * len(patch.days)))]
        rows, columns = np.unravel_index(few, labels.shape)
        series = patch.pixels(cache)[:, :, rows, columns].transpose(0, 2, 1)
        spectra.append(series[series[..., 0] > 0])
    logs = log_pixels(torch.from_numpy(np.concatenate(spectra))).numpy().astype(np.float64)
    sample = np.concatenate(values).astype(np.float64)
    return Statistics(
        scaling=(tuple(logs.mean(0).tolist()), tuple(logs.std(0).clip(min=0.01).tolist())),
        mean=float(sample.mean()),
        std=float(sample.std()) or 1.0,
        lowest=lowest,
        percentiles=np.percentile(sample, np.arange(101)),
        density=float(np.concatenate(densities).mean() - 1 / _NEARBY**2),
    )


def familiar_imagery(cache: Cache, counts: Mapping[Patch, int], min_slots: int) -> Applicability:
    """With all dates, and with as few as the model accepts in the light of other years."""
    from scipy.ndimage import maximum_filter

    generator, total, spectra, cells = np.random.default_rng(0), sum(counts.values()), [], 0
    for patch, count in counts.items():
        corner, labelled = patch.grid.corner, np.nonzero(np.isfinite(patch.load(cache, "all")))
        means = applicability.cell_means(patch.pixels(cache), corner)
        near = np.zeros(means.shape[2:], bool)
        rows, columns = applicability.cells_of(patch.grid.shape, corner)
        near[rows[labelled[0]], columns[labelled[1]]] = True
        means = means[:, :, maximum_filter(near, 2 * (CONTEXT // applicability.CELL) - 1)]
        cells, slots = cells + means.shape[2], len(means)
        for draw in range(_DRAWS if slots > 1 else 1):
            kept = int(generator.integers(min(min_slots, slots - 1), slots)) if draw else slots
            dates = thin_dates(slots, kept, draw % 2 == 1, generator)
            wanted = -(-_SAMPLES * count // (total * (_DRAWS if slots > 1 else 1)))
            some = generator.permutation(means.shape[2])[:wanted]
            found, seen = applicability.describe(means[:, :, some][dates])
            light = generator.normal(0, _BRIGHTNESS if draw else 0, len(some))
            spectra.append((found + light)[:, seen])
    return applicability.fit_applicability(np.concatenate(spectra, 1), cells)
