"""What training minimises."""

from __future__ import annotations

import numpy as np
from torch import Tensor

_RAREST = 0.02
_NO_WEIGHT = -1e30


def loss(kind: str, output: Tensor, labels: Tensor, log_weights: Tensor) -> Tensor:
    """Averaged over the pixels whose label is not NaN. "nll" is the paper's eq. 1.

    The plain likelihood learns to neglect pixels that it finds hard, so "weighted" weights each
    by its σ (Seitzer et al. 2022, arXiv:2203.09168).
    """
    known = labels.isfinite()  # Masked, not selected: a GPU would have to report how many.
    mean, log_variance = output.where(known[:, None], 0).unbind(1)
    losses = (labels.where(known, 0) - mean).square()
    if kind != "mse":
        losses = 0.5 * (losses * (-log_variance).exp() + log_variance)
    if kind == "weighted":
        log_weights = log_weights + 0.5 * log_variance.detach()
    return losses.flatten() @ log_weights.where(known, _NO_WEIGHT).flatten().softmax(0)


def tall_weights(labels: np.ndarray, percentiles: np.ndarray, balance: float) -> np.ndarray:
    """The log of (the share of labels that are taller) ** -balance, flat below the median.

    >>> np.exp(tall_weights(np.array([0.0, 50, 90, 100]), np.arange(101), 1)).round()
    array([ 2.,  2., 10., 50.], dtype=float32)
    """
    taller = 1 - np.searchsorted(percentiles, labels) / 100
    return (-balance * np.log(taller.clip(_RAREST, 0.5))).astype(np.float32)
