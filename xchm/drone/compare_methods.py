"""Compare the methods for field plots as Kröber et al. (2023) do in their Table 1 and Fig. 3."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from xchm.core.validation import SIMULATED, check_choice
from xchm.drone.field_plots import Targets
from xchm.drone.fit_plots import calibrate_target, prepare_dataset, score_estimates
from xchm.drone.methods import learn_all, make_learner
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

REPEATS = 2  # The cross-validation is run this many times.
# The region of practical equivalence between two MAEs, in standard deviations of the labels.
ROPE = 0.05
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
    site_column: str | None = None,
    bands: Sequence[str] | None = None,
    units: Mapping[str, str] | None = None,
    crs: Any = None,
    layer: str | None = None,
    skip_outside: bool = False,
    seed: int = 0,
    device: str | None = None,
    max_steps: int | None = None,
    unlabelled: int | None = None,
    trials: int = 10,
    pretrained: str | os.PathLike[str] | None = None,
) -> xr.Dataset:
    """Score methods on the same ten spatially stratified splits, and test their differences.

    Parameters
    ----------
    ortho : path, DataArray, Dataset or list
        An orthophoto, or a list with one for each site.
    plots : path or DataFrame
        The field plots as points or polygons, in a CSV, Excel or vector file. Cells may be empty.
    targets : str, list of str or dict
        The columns to learn, or ``{"variable": "column"}``.
    methods : list of str, default ("forest", "autoencoder", "pseudolabel")
        The methods to compare. They are models A, B and C of Kröber et al. (2023).
    size : float, default None
        The side in metres of the square around each plot's centre. By default it is that of the
        polygons, or 1 for points.
    hold_out : str, int or bool, default True
        The site that no split trains on: the number of its orthophoto, counted from 1, or its
        name in ``site_column``. True takes the last site, if there are several. False takes none.
    site_column : str, default None
        The column that names each plot's site. By default each orthophoto is one site.
    bands : list of str, default None
        The bands in the file's order, if it does not name them: "red", "green", "blue", "nir",
        "alpha" or "other".
    units : dict, default None
        Each target's units, if its column does not state them. A target called height is
        converted to metres.
    crs : str, int or CRS, default None
        The CRS of the plots, if it is not stated, and is neither degrees nor the orthophoto's.
    layer : str, default None
        The sheet or layer that holds the plots, if the file has several.
    skip_outside : bool, default False
        Whether to leave out plots that no orthophoto shows, with a warning that names them.
    seed : int, default 0
        The seed for the splits and for training.
    device : str, default None
        Where the networks train, such as "cpu" or "cuda". By default it is a GPU, if there is one.
    max_steps : int, default None
        For the networks, the number of steps in each stage of training.
    unlabelled : int, default None
        For the networks, the largest number of unlabelled tiles. By default it is 2,000 for
        "autoencoder" and 10,000 for "pseudolabel".
    trials : int, default 10
        For "pseudolabel", the number of runs of t-SNE for each batch of tiles.
    pretrained : path, default None
        For "pseudolabel", a folder with the pretrained weights. By default they are downloaded.

    Returns
    -------
    Dataset
        The scores ``mae``, ``rmse``, ``r`` and ``coverage_90``, by ``target`` and ``model``, which
        is the method. ``*_std`` is a score's standard deviation over the splits, ``split_*`` its
        value in each split, and ``site_*`` its value at the held-out site. ``p_better``,
        ``p_equivalent`` and ``p_worse`` are the probabilities that the MAE is lower than that of
        the ``other`` model, within ``rope`` of it, or higher. ``baseline_mae`` is the error of
        always predicting the mean.

    Examples
    --------
    >>> ortho, plots = xchm.sample.meadow(metres=5, pixel=0.1, plots=20)
    >>> table = ortho.chm.compare_methods(plots, targets="cover", methods=["forest"])
    >>> dict(table.split_mae.sizes)
    {'target': 1, 'model': 1, 'split': 10}
    """
    methods = [methods] if isinstance(methods, str) else list(dict.fromkeys(methods))
    for method in methods or [""]:  # An empty list is refused too.
        check_choice("method", method, PLOT_METHODS)
    dataset, settings = prepare_dataset(ortho, plots, targets, size, locals())
    site = _held_out_site(dataset, hold_out)
    dataset.check_labels(~site)
    splits = _repeated_splits(dataset, site, np.random.default_rng(settings.seed))
    # All are set up first, so that no training is wasted if one of them cannot start.
    learners = {method: make_learner(method, dataset, settings) for method in methods}
    scores = []
    for method, learn in learners.items():
        estimates = [fitted.estimates for fitted in learn_all(method, learn, dataset, splits)]
        by_target = enumerate(np.moveaxis(np.maximum(estimates, dataset.floors), -1, 0))
        scores.append([_scores(dataset, i, values, splits, site) for i, values in by_target])
    return _with_tests(_score_table(scores, methods, dataset, splits, site))


def _held_out_site(dataset: PlotDataset, hold_out: str | int | bool) -> np.ndarray:
    """Mark the plots of the site that is held out, if any."""
    names = sorted(set(dataset.sites.tolist()), key=lambda name: (len(name), name))
    if hold_out is False or (hold_out is True and len(names) == 1):
        return np.zeros(len(dataset.sites), bool)
    name = names[-1] if hold_out is True else str(hold_out)
    if name not in names:
        raise XchmError(f"hold_out= takes one of the sites {names}, or False; got {hold_out!r}.")
    return dataset.sites == name


def _repeated_splits(
    dataset: PlotDataset, site: np.ndarray, generator: np.random.Generator
) -> list[PlotSplit]:
    """Make the splits of all repeats. None of them learns from ground at the held-out site."""
    splits = []
    for _ in range(REPEATS):
        for split in cross_validation_splits(dataset, assign_folds(dataset, ~site, generator)):
            learning, test = split.training | split.validation, split.test
            if site.any():
                split = split_without_overlap(dataset, learning, split.validation, test | site)
            splits.append(split._replace(test=test))
    return splits


def _scores(
    dataset: PlotDataset,
    target: int,
    estimates: np.ndarray,
    splits: Sequence[PlotSplit],
    site: np.ndarray,
) -> list[list[list[float]]]:
    """Score one target, as (split, test plots or held-out site, score).

    A split's intervals are calibrated on the test plots of the other splits in the same repeat.
    """
    found = []
    for number, split in enumerate(splits):
        first, others = number - number % FOLDS, np.full(len(site), np.nan)
        for fold in set(range(first, first + FOLDS)) - {number}:
            others[splits[fold].test] = estimates[fold, splits[fold].test]
        calibration = calibrate_target(dataset, target, others)
        own, labels = estimates[number], dataset.labels[:, target]
        parts = (score_estimates(calibration, own[at], labels[at]) for at in (split.test, site))
        found.append([[part[name] for name in _SCORES] for part in parts])
    return found


def _score_table(
    scores: Any, methods: list[str], dataset: PlotDataset, splits: list[PlotSplit], site: np.ndarray
) -> xr.Dataset:
    """Arrange the scores in a Dataset, with their means and deviations over the splits."""
    # A dimension called "method" would be taken for the keyword of xarray's sel.
    coords = {"target": list(dataset.units), "model": methods, "split": np.arange(len(splits))}
    found = xr.DataArray(scores, dims=("model", "target", "split", "plots", "score"))
    found = found.transpose("target", ...).assign_coords(coords | {"score": list(_SCORES)})
    at_test, at_site = (found.isel(plots=i).to_dataset("score") for i in (0, 1))
    parts = {"{}": at_test.mean("split"), "{}_std": at_test.std("split", ddof=1)}
    parts["split_{}"] = at_test
    if site.any():
        parts |= {"site_{}": at_site.mean("split"), "site_{}_std": at_site.std("split", ddof=1)}
    attrs = {"held_out_site": str(dataset.sites[site][0])} if site.any() else {}
    named = {form.format(score): part[score] for form, part in parts.items() for score in _SCORES}
    table, labels = xr.Dataset(named, attrs=attrs), dataset.labels
    errors = [labels[s.test] - np.nanmean(labels[s.training | s.validation], 0) for s in splits]
    table["baseline_mae"] = "target", np.nanmean(np.abs(np.concatenate(errors)), 0)
    table["rope"] = "target", ROPE * np.nanstd(labels[~site], 0, ddof=1)
    table.coords["units"] = "target", [units or "" for units in dataset.units.values()]
    about = f"{REPEATS} times {FOLDS} spatially stratified folds of {np.count_nonzero(~site)} plots"
    table.attrs |= {"xchm_table": "methods", "split": about}
    return table.assign_attrs({SIMULATED: 1}) if dataset.simulated else table


def _with_tests(table: xr.Dataset) -> xr.Dataset:
    """Add a Bayesian correlated t-test of the MAE for each pair of methods."""
    differences = table["split_mae"] - table["split_mae"].rename(model="other")
    dims = "target", "model", "other"
    centre, scale, degrees = posterior(differences.transpose(*dims, "split").values, FOLDS)
    chances = rope_probabilities(centre, scale, degrees, table["rope"].values[:, None, None])
    tests = {"difference": centre, "difference_scale": scale}
    tests |= zip(("p_better", "p_equivalent", "p_worse"), chances, strict=True)
    table = table.assign({name: (dims, values) for name, values in tests.items()})
    return table.assign_coords(other=table["model"].values)


def posterior(differences: np.ndarray, folds: int) -> tuple[np.ndarray, np.ndarray, int]:
    """Return the centre, scale and degrees of freedom of Student's t for the mean difference.

    The mean is along the last axis. The splits of a cross-validation share training data, so their
    mean is less certain than that of independent samples.
    """
    count = differences.shape[-1]
    variance = differences.var(-1, ddof=1) * (1 / count + 1 / (folds - 1))
    return differences.mean(-1), np.sqrt(variance), count - 1


def rope_probabilities(
    centre: np.ndarray, scale: np.ndarray, degrees: int, rope: np.ndarray
) -> np.ndarray:
    """Stack the probabilities that the mean lies below, within and above ±``rope``."""
    from scipy.special import stdtr

    below, above = (stdtr(degrees, (s * centre - rope) / scale.clip(min=1e-30)) for s in (-1, 1))
    return np.array([below, 1 - below - above, above])
