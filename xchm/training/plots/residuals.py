"""Error bars and scores from plots that their models never saw."""

import numpy as np

from xchm.model.plot_spec import PlotTarget
from xchm.training.plots.study import Study
from xchm.uncertainty.calibration import calibrate
from xchm.uncertainty.correlation import fit_correlation
from xchm.uncertainty.metrics import scores
from xchm.uncertainty.spread import fit_spread

_APART = 10**8
_PLOTS_A_BLOCK = 5  # Neighbouring plots err alike.


def calibrated(study: Study, target: int, estimates: np.ndarray) -> PlotTarget:
    """From each plot's held-out estimate, or NaN."""
    labels, (name, units) = study.labels[:, target], list(study.units.items())[target]
    known = np.flatnonzero(np.isfinite(estimates + labels))
    estimates, labels, places = estimates[known], labels[known], study.places[known]
    spread = fit_spread(estimates, labels - estimates)
    calibration = calibrate(np.stack([estimates, spread(estimates), labels]), known)
    cells = np.rint(places.centres / (study.side / 2)) + _APART * places.photos[:, None]
    blocks = np.lexsort(cells.T).argsort() // _PLOTS_A_BLOCK
    errors = (labels - estimates) / np.sqrt(calibration(spread(estimates)))
    correlation = fit_correlation(errors, np.column_stack([blocks, cells]), study.size / 2)
    floored = bool(study.floors[target] == 0)
    ceiling = 100.0 if units == "%" and np.nanmax(study.labels[:, target]) <= 100 else None
    return PlotTarget(name, units, floored, spread, calibration, correlation, ceiling)


def scored(target: PlotTarget, estimates: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """NaN where there are too few plots to tell."""
    known = np.isfinite(estimates + labels)
    estimates, labels = estimates[known], labels[known]
    found = scores(estimates, target.variance(estimates), labels, target.calibration.residuals)
    varies = len(labels) > 2 and np.ptp(labels) and np.ptp(estimates)
    plots = found.pop("pixels")
    return found | {
        "r": float(np.corrcoef(estimates, labels)[0, 1]) if varies else np.nan,
        "plots": plots,
    }
