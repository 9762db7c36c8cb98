"""A first variance for models that give none: field errors grow with what is measured."""

import msgspec
import numpy as np

_PLOTS_TO_TRUST = 30  # With this many, the fitted growth counts half.


class Spread(msgspec.Struct, frozen=True):
    """σ at some rising ``estimates``. It is linear between them, and level beyond."""

    estimates: tuple[float, ...]
    sigmas: tuple[float, ...]

    def __post_init__(self) -> None:
        if len(self.estimates) != len(self.sigmas) or min(self.sigmas, default=0) <= 0:
            raise ValueError("the spread needs a positive σ for each estimate")

    def __call__(self, estimate: np.ndarray) -> np.ndarray:
        return np.interp(estimate, self.estimates, self.sigmas) ** 2


def fit_spread(estimate: np.ndarray, errors: np.ndarray) -> Spread:
    from scipy.optimize import nnls

    ends, sizes = np.array([estimate.min(), estimate.max()], float), np.abs(errors) + 1e-12
    share = (estimate - ends[0]) / (np.ptp(ends) or 1)
    line = nnls(np.stack([1 - share, share], 1), sizes)[0]
    line += (sizes.mean() - line) * _PLOTS_TO_TRUST / (_PLOTS_TO_TRUST + len(sizes))
    line *= np.sqrt(np.mean((sizes / np.interp(share, [0, 1], line)) ** 2))
    return Spread(tuple(ends.tolist()), tuple(line.tolist()))
