"""What the training labels and their imagery are like, from a sample."""

from dataclasses import dataclass

import numpy as np
import torch

from xchm.networks.scaling import log_pixels
from xchm.training.cache import Cache
from xchm.training.split import Split

_LABELS, _SPECTRA = 100_000, 200_000
_NEARBY = 15  # The side in pixels over which density is taken.


@dataclass(frozen=True, eq=False)
class Statistics:
    """``density`` is the labelled share of the pixels around a label, on average."""

    scaling: tuple[tuple[float, ...], tuple[float, ...]]
    mean: float
    std: float
    lowest: float
    percentiles: np.ndarray
    density: float


def describe(cache: Cache, split: Split) -> Statistics:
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
