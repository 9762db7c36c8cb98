"""Score estimates against labels, from sums that can be collected one tile at a time."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from xchm.uncertainty.calibration import Residuals

LEVELS = 50, 68, 90, 95
_INTERVALS = [f"{kind}_{level}" for kind in ("coverage", "width") for level in LEVELS]
TERMS = (
    *("count", "estimate", "reference", "reference²", "bias", "mae", "error²"),
    *("sigma", "nll", "crps", "unfamiliar", *_INTERVALS),
)
_KEPT_IN_MODELS = "mae", "rmse", "bias", "coverage_90"


def model_scores(
    estimate: np.ndarray, variance: np.ndarray, labels: np.ndarray, residuals: Residuals
) -> dict[str, float]:
    """Give the scores that a model stores, over the pixels with an estimate and a label."""
    pixels = np.stack([estimate, variance, labels, np.zeros_like(labels)])
    pixels = pixels[:, np.isfinite(estimate) & np.isfinite(labels)]
    one_bin = np.zeros(pixels.shape[1], np.int32), 1
    found = from_sums(*sum_terms(pixels, [one_bin], residuals, -np.inf)).iloc[0]
    kept = {name: float(found[name]) for name in _KEPT_IN_MODELS}
    return kept | {"pixels": float(found["count"])}


def sum_terms(
    pixels: np.ndarray, bins: Sequence[tuple[np.ndarray, int]], residuals: Residuals, floor: float
) -> list[pd.DataFrame]:
    """Sum the `TERMS` of the scores, and give one table for each binning.

    ``pixels`` has the rows estimate, variance, label and unfamiliar. Each entry of ``bins`` has
    every pixel's bin or -1, and the number of bins. No interval reaches below ``floor``.
    """
    from xchm.uncertainty.kernels import add_terms

    starts = np.cumsum([0, *(count for _, count in bins)])
    rows = np.empty((len(bins), pixels.shape[1]), np.int32)
    for row, (numbers, _), start in zip(rows, bins, starts, strict=False):
        row[:] = np.where(numbers < 0, -1, numbers + int(start))
    factors = np.array([residuals.factors(level / 100) for level in LEVELS])
    sums = np.zeros((starts[-1], len(TERMS)))
    pixels = np.ascontiguousarray(pixels, np.float32)
    add_terms(sums, rows, pixels, np.array(residuals.estimates), factors, float(floor))
    return [pd.DataFrame(part, columns=TERMS) for part in np.split(sums, starts[1:])[:-1]]


def from_sums(sums: pd.DataFrame) -> pd.DataFrame:
    """Turn each row of sums into scores. The likelihood and the CRPS assume a Gaussian."""
    means = sums.div(sums["count"], axis=0)
    spread = means.pop("reference²") - means["reference"] ** 2
    squared = means.pop("error²")
    varies = spread > 1e-12 * means["reference"] ** 2
    r2 = 1 - squared / spread.where(varies)
    return means.assign(count=sums["count"].astype(np.int64), rmse=squared**0.5, r2=r2)


def calibration_error(by_sigma: pd.DataFrame) -> float:
    """Compute eq. 5 of Alagialoglou et al. (2022), from sums in bins whose ``value`` is σ."""
    return float((by_sigma["mae"] - by_sigma["value"]).abs().sum() / by_sigma["count"].sum())
