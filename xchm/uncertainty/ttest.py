"""The Bayesian correlated t-test (Benavoli et al. 2017, JMLR 18, no. 77)."""

import numpy as np


def posterior(differences: np.ndarray, folds: int) -> tuple[np.ndarray, np.ndarray, int]:
    """The centre, scale and degrees of Student's t for the mean along the last axis.

    The splits of cross-validation share training data, so their mean is less sure than it looks.
    """
    count = differences.shape[-1]
    variance = differences.var(-1, ddof=1) * (1 / count + 1 / (folds - 1))
    return differences.mean(-1), np.sqrt(variance), count - 1


def chances(centre: np.ndarray, scale: np.ndarray, degrees: int, rope: np.ndarray) -> np.ndarray:
    """That the mean lies below, within and above ±``rope``, along a new first axis."""
    from scipy.special import stdtr

    below, above = (stdtr(degrees, (s * centre - rope) / scale.clip(min=1e-30)) for s in (-1, 1))
    return np.array([below, 1 - below - above, above])
