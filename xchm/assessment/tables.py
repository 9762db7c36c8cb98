"""From tallies of errors to small Datasets."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from xchm.assessment.comparison import Comparison, Key
from xchm.assessment.view import View
from xchm.uncertainty.binning import Binning, Tally
from xchm.uncertainty.metrics import LEVELS, calibration_error, from_sums

SIGMA_BINS = 20
STAGES = "", "_uncalibrated"
# Each score's long name, and whether it has the target's units.
SCORES = {
    "count": ("pixels", False),
    "mae": ("mean absolute error", True),
    "rmse": ("root mean square error", True),
    "bias": ("mean of estimate less reference", True),
    "r2": ("coefficient of determination", False),
    "sigma": ("mean predicted standard deviation", True),
    "nll": ("negative log likelihood", False),
    "crps": ("continuous ranked probability score", True),
    **{f"coverage_{n}": (f"share within the {n}% interval", False) for n in LEVELS},
    **{f"width_{n}": (f"mean width of the {n}% interval", True) for n in LEVELS},
    "estimate": ("mean estimate", True),
    "reference": ("mean reference", True),
    "unfamiliar": ("share with unfamiliar imagery", False),
}
_ALL = SCORES | {"ece": ("expected calibration error", True)}


def sigma_keys(view: View, bins: Any = SIGMA_BINS) -> dict[str, Key]:
    """By `STAGES`."""
    binning, undo = Binning.of(bins), view.errors.calibration.undo
    sources = (lambda pixels: np.sqrt(pixels[1])), (lambda pixels: np.sqrt(undo(pixels[1])))
    return {n: Key(f, binning, "sigma", view.units) for n, f in zip(STAGES, sources, strict=True)}


def class_key(view: View, classes: Any) -> Key:
    binning = Binning.of(None if str(classes) in ("auto", "True") else classes, "classes")
    return Key(lambda pixels: pixels[2], binning, f"reference {view.name}", view.units)


def overall(
    comparison: Comparison, keys: Mapping[str, Key], tallies: Mapping[str, Tally]
) -> xr.Dataset:
    found = from_sums(tallies[""].sums.sum().to_frame().T)
    values = {name: found[name].iloc[0] for name in SCORES}
    for stage in STAGES:
        values[f"ece{stage}"] = calibration_error(keys[stage].binning.finish(tallies[stage])[0])
    return _described(xr.Dataset(values), comparison, "score")


def binned(comparison: Comparison, key: Key, tally: Tally) -> xr.Dataset:
    sums, lower, upper = key.binning.finish(tally)
    found = from_sums(sums)
    middle = np.add(*(np.where(np.isinf(a), b, a) for a, b in ((lower, upper), (upper, lower)))) / 2
    about: dict[str, Any] = {"long_name": key.name, "units": key.units or ""}
    about |= {"period": key.binning.period} if key.binning.period else {}
    coords = {"bin": ("bin", middle, about), "lower": ("bin", lower), "upper": ("bin", upper)}
    table = xr.Dataset({name: ("bin", found[name]) for name in SCORES}, coords)
    return _described(table, comparison, "error_by")


def reliability(
    comparison: Comparison, keys: Mapping[str, Key], tallies: Mapping[str, Tally]
) -> xr.Dataset:
    whole, parts = overall(comparison, keys, tallies), []
    for stage in STAGES:
        found = from_sums(keys[stage].binning.finish(tallies[stage])[0])
        parts.append(
            found.assign(sigma=found["value"])[["count", "sigma", "mae", "rmse"]].add_suffix(stage)
        )
    frame = pd.concat(parts, axis=1)
    table = xr.Dataset({name: ("bin", column) for name, column in frame.items()})
    table["coverage"] = "level", [whole[f"coverage_{level}"].item() for level in LEVELS]
    table = table.assign_coords(level=np.divide(LEVELS, 100)).assign(
        whole[["ece", "ece_uncalibrated"]]
    )
    return _described(table, comparison, "reliability")


def scatter(comparison: Comparison, tally: Tally) -> xr.Dataset:
    rows, columns = (tally.sums.index.get_level_values(level) for level in (0, 1))
    bins = np.arange(min(rows.min(), columns.min()), max(rows.max(), columns.max()) + 1)
    counts = np.zeros((len(bins), len(bins)), np.int64)
    counts[rows - bins[0], columns - bins[0]] = tally.sums["count"]
    axes = dict.fromkeys(("reference", "estimate"), tally.position(bins + 0.5))
    return _described(xr.Dataset({"count": (tuple(axes), counts)}, axes), comparison, "scatter")


def _described(table: xr.Dataset, comparison: Comparison, kind: str) -> xr.Dataset:
    for name, variable in table.items():
        if about := _ALL.get(str(name).removesuffix(STAGES[1])):
            units = comparison.view.units if about[1] else "1"
            variable.attrs = {"long_name": about[0], **({"units": units} if units else {})}
    return table.assign_attrs(comparison.attrs(kind))
