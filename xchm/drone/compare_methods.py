"""``compare_methods``: the protocol of Kröber et al. (2023), for their Table 1 and Fig. 3."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from xchm.core.validation import SIMULATED
from xchm.drone.field_plots import Targets
from xchm.drone.fit_plots import calibrated, prepare_study, scored
from xchm.drone.methods import check_method, learn_all, make_learner
from xchm.drone.plot_dataset import (
    FOLDS,
    PlotDataset,
    PlotSplit,
    assign_folds,
    cross_validation_splits,
    split_without_overlap,
)
from xchm.errors import XchmError
from xchm.networks.registry import PLOT_METHODS

REPEATS, ROPE = 2, 0.05
_SCORES = "mae", "rmse", "r", "coverage_90"


def compare_methods(
    ortho: Any,
    /,
    plots: Any,
    *,
    targets: Targets,
    methods: Sequence[str] = PLOT_METHODS,
    size: float | None = None,
    hold_out: str | int | bool = True,
    **keywords: Any,
) -> xr.Dataset:
    """Score methods on the same ten spatially stratified splits, and test their differences.

    Arguments that are not listed are those of `fit_plots`.

    Parameters
    ----------
    hold_out
        The site that no split sees: its orthophoto's number from 1, or its name in the plots'
        ``site_column=``. By default it is the last, if there are several. False keeps all.

    Returns
    -------
    By ``target`` and ``model``, which is the method: ``mae``, ``rmse``, ``r`` and ``coverage_90``,
    each also as ``*_std`` over the splits, ``split_*`` for each, and ``site_*`` at the held-out
    site. By ``other`` model too: the chances ``p_better``, ``p_equivalent`` and ``p_worse`` that
    the MAE is lower, within ``rope`` of the other's, or higher. ``baseline_mae`` is the mean's.
    """
    methods = [methods] if isinstance(methods, str) else list(dict.fromkeys(methods))
    for method in methods or [""]:
        check_method(method)
    dataset, settings = prepare_study(ortho, plots, targets, size, keywords)
    site = _held_out(dataset, hold_out)
    dataset.check_labels(~site)
    generator = np.random.default_rng(settings.seed)
    splits = [
        s
        for _ in range(REPEATS)
        for s in cross_validation_splits(dataset, assign_folds(dataset, ~site, generator))
    ]
    if site.any():
        splits = [
            split_without_overlap(
                dataset, s.training | s.validation, s.validation, s.test | site
            )._replace(test=s.test)
            for s in splits
        ]
    # All are set up first, so that one that can't start wastes no training.
    learners = {method: make_learner(method, dataset, settings) for method in methods}
    scores = []
    for method, learn in learners.items():
        estimates = np.maximum(
            [fitted.estimates for fitted in learn_all(method, learn, dataset, splits)],
            dataset.floors,
        )
        scores.append(
            [
                _scores(dataset, i, estimates[..., i], splits, site)
                for i in range(len(dataset.units))
            ]
        )

    # A dimension called "method" would be taken for the keyword of xarray's sel.
    coords = {"target": list(dataset.units), "model": methods, "split": np.arange(len(splits))}
    found = xr.DataArray(scores, dims=("model", "target", "split", "ground", "score"))
    found = found.transpose("target", ...).assign_coords(coords | {"score": list(_SCORES)})
    tested, elsewhere = (found.isel(ground=i).to_dataset("score") for i in (0, 1))
    table = (
        tested.mean("split")
        .merge(_renamed(tested.std("split", ddof=1), "{}_std"))
        .merge(_renamed(tested, "split_{}"))
    )
    if site.any():
        table = table.merge(_renamed(elsewhere.mean("split"), "site_{}"))
        table = table.merge(_renamed(elsewhere.std("split", ddof=1), "site_{}_std"))
        table.attrs["held_out_site"] = str(dataset.sites[site][0])
    misses = [
        np.abs(dataset.labels[s.test] - np.nanmean(dataset.labels[s.training | s.validation], 0))
        for s in splits
    ]
    table["baseline_mae"] = "target", np.nanmean(np.concatenate(misses), 0)
    table["rope"] = "target", ROPE * np.nanstd(dataset.labels[~site], 0, ddof=1)
    table.coords["units"] = "target", [units or "" for units in dataset.units.values()]
    about = f"{REPEATS} times {FOLDS} spatially stratified folds of {np.count_nonzero(~site)} plots"
    attrs = {"xchm_table": "methods", "split": about} | (
        {SIMULATED: 1} if dataset.simulated else {}
    )
    return _with_tests(table).assign_attrs(attrs)


def _held_out(dataset: PlotDataset, hold_out: str | int | bool) -> np.ndarray:
    names = sorted(set(dataset.sites.tolist()), key=lambda name: (len(name), name))
    if hold_out is False or (hold_out is True and len(names) == 1):
        return np.zeros(len(dataset.sites), bool)
    name = names[-1] if hold_out is True else str(hold_out)
    if name not in names:
        raise XchmError(f"hold_out= takes one of the sites {names}, or False; got {hold_out!r}.")
    return dataset.sites == name


def _scores(
    dataset: PlotDataset,
    target: int,
    estimates: np.ndarray,
    splits: Sequence[PlotSplit],
    site: np.ndarray,
) -> list[list[list[float]]]:
    """(split, test plots or site, score). Intervals come from the repeat's other test plots."""
    found = []
    for number, split in enumerate(splits):
        first, others = number - number % FOLDS, np.full(len(site), np.nan)
        for fold in set(range(first, first + FOLDS)) - {number}:
            others[splits[fold].test] = estimates[fold, splits[fold].test]
        bars = calibrated(dataset, target, others)
        parts = (
            scored(bars, estimates[number, p], dataset.labels[p, target])
            for p in (split.test, site)
        )
        found.append([[part[name] for name in _SCORES] for part in parts])
    return found


def _renamed(table: xr.Dataset, pattern: str) -> xr.Dataset:
    return table.rename({name: pattern.format(name) for name in table})


def _with_tests(table: xr.Dataset) -> xr.Dataset:
    differences = table["split_mae"] - table["split_mae"].rename(model="other")
    dims = "target", "model", "other"
    centre, scale, degrees = posterior(differences.transpose(*dims, "split").values, FOLDS)
    better, equivalent, worse = chances(centre, scale, degrees, table["rope"].values[:, None, None])
    tests = {
        "difference": centre,
        "difference_scale": scale,
        "p_better": better,
        "p_equivalent": equivalent,
        "p_worse": worse,
    }
    return table.assign({name: (dims, values) for name, values in tests.items()}).assign_coords(
        other=table["model"].values
    )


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
