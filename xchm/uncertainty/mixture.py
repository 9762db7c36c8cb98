"""Combine the members' Gaussians, as in eqs. 2 to 4 of Alagialoglou et al. (2022)."""

from typing import NamedTuple

import numpy as np


class Mixture(NamedTuple):
    mean: np.ndarray
    aleatoric: np.ndarray
    epistemic: np.ndarray

    @property
    def variance(self) -> np.ndarray:
        return self.aleatoric + self.epistemic


def mix(means: np.ndarray, log_variances: np.ndarray) -> Mixture:
    """Members lie along the first axis.

    >>> [float(part) for part in mix(np.array([1.0, 3.0]), np.log([2.0, 4.0]))]
    [2.0, 3.0, 1.0]
    """
    return Mixture(means.mean(0), np.exp(log_variances).mean(0), means.var(0))
