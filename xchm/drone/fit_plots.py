"""Learn a model with error bars from a few field plots."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import fields
from inspect import getfullargspec
from typing import Any

import numpy as np

from xchm.core.validation import check_choice, quantity_of
from xchm.core.windows import window_shape
from xchm.drone import plot_dataset
from xchm.drone.field_plots import Targets, read_plots
from xchm.drone.methods import PlotSettings, learn_all, make_learner
from xchm.drone.plot_dataset import FOLDS, PlotDataset, PlotSplit
from xchm.drone.plot_model import PIXELS_PER_CELL, PlotModel, map_grid
from xchm.model.footprint import Footprint, Region
from xchm.model.spec import SPLIT, PlotSpec, Target
from xchm.networks.registry import PLOT_METHODS, PlotMethod
from xchm.uncertainty.calibration import calibrate, fit_spread
from xchm.uncertainty.correlogram import fit_correlation
from xchm.uncertainty.metrics import model_scores

_SETTINGS = {field.name for field in fields(PlotSettings)}
_READING = {"bands", "skip_outside", *getfullargspec(read_plots).kwonlyargs}
KEYWORDS = frozenset(_SETTINGS | _READING)

_APART = 10**8
_PLOTS_PER_BLOCK = 5  # Neighbouring plots err alike.


def fit_plots(
    ortho: Any,
    /,
    plots: Any,
    *,
    targets: Targets,
    size: float | None = None,
    method: PlotMethod = "forest",
    bands: Sequence[str] | None = None,
    units: Mapping[str, str] | None = None,
    crs: Any = None,
    layer: str | None = None,
    site_column: str | None = None,
    skip_outside: bool = False,
    seed: int = 0,
    device: str | None = None,
    max_steps: int | None = None,
    unlabelled: int | None = None,
    trials: int = 10,
    pretrained: str | os.PathLike[str] | None = None,
) -> PlotModel:
    """Learn what was measured in field plots from a drone's orthophoto.

    The scores and error bars come from five-fold cross-validation. The model comes from all
    plots, of which the networks keep a fifth to validate on.

    Parameters
    ----------
    ortho : xarray.DataArray, str, path or list
        An orthophoto or its path, or a list with one for each site.
    plots : str, path or DataFrame
        Points or polygons, in a CSV, Excel or vector file or in a table. Cells may be empty.
    targets : str, list of str or dict
        The columns to learn, or ``{"variable": "column"}``.
    size : float, optional
        The side in metres of the square around each plot's centre. The default is the polygons'
        own size, or 1 for points.
    method : {"forest", "autoencoder", "pseudolabel"}, default "forest"
        These are models A, B and C of Kröber et al. (2023).
    bands : list of str, optional
        The bands in the file's order, if it doesn't name them: "red", "green", "blue", "nir",
        "alpha" or "other".
    units : dict, optional
        Each target's units, if its column's name doesn't state them. Heights become metres.
    crs : str or CRS, optional
        The plots' CRS, if it is neither stated, nor degrees, nor that of the orthophoto.
    layer : str, optional
        The plots' sheet or layer.
    site_column : str, optional
        The column that names each plot's site.
    skip_outside : bool, default False
        Whether to leave out plots that no orthophoto shows, with a warning that names them.
    seed : int, default 0
        It fixes the folds, the starting weights and the batches.
    device : str, optional
        "cpu", "cuda" or "cuda:1", for the networks. By default, a GPU is used if there is one.
    max_steps, unlabelled : int, optional
        For the networks, the steps in each stage of training, and the most unlabelled tiles.
    trials : int, default 10
        For "pseudolabel", the runs of t-SNE for each batch.
    pretrained : str or path, optional
        For "pseudolabel", a folder of weights that stands in for the model hub.

    Returns
    -------
    Model
        A model that `predict` applies to an orthophoto.

    Examples
    --------
    >>> ortho, plots = xchm.sample.meadow(metres=5, pixel=0.1, plots=20)
    >>> list(ortho.chm.predict(ortho.chm.fit_plots(plots, targets="biomass")))
    ['biomass', 'variance', 'unfamiliar']
    """
    from xchm.drone.features import plant_levels

    check_choice("method", method, PLOT_METHODS)
    dataset, settings = prepare_dataset(ortho, plots, targets, size, locals())
    everything = np.ones(len(dataset.positions), bool)
    folds = plot_dataset.assign_folds(dataset, everything, np.random.default_rng(settings.seed))
    final = PlotSplit(folds > 0, folds == 0, ~everything)
    splits = [*plot_dataset.cross_validation_splits(dataset, folds), final]
    learn, estimates = make_learner(method, dataset, settings), np.empty_like(dataset.labels)
    for split, fitted in zip(splits, learn_all(method, learn, dataset, splits), strict=True):
        estimates[split.test] = np.maximum(fitted.estimates[split.test], dataset.floors)

    found = tuple(calibrate_target(dataset, i, column) for i, column in enumerate(estimates.T))
    scores = {
        f"{target.name}, {SPLIT}": _cross_scores(dataset, i, target, estimates[:, i], folds)
        for i, target in enumerate(found)
    }
    colours, resampled = np.nanmean(dataset.tiles, (2, 3)).astype(float), dataset.orthophotos[0]
    margin = np.ptp(colours, axis=0) / 2
    low, high = colours.min(0) - margin, colours.max(0) + margin
    spec = PlotSpec(
        method=method,
        bands=dataset.bands,  # type: ignore[arg-type]
        size=dataset.size,
        side=dataset.side,
        white=resampled.white,
        brightness=resampled.source.brightness,
        levels=plant_levels(dataset.tiles, dataset.bands),  # type: ignore[arg-type]
        familiar=tuple(zip(low.tolist(), high.tolist(), strict=True)),
        targets=found,
        simulated=dataset.simulated,
        scores=scores,
        training={"seed": int(settings.seed), "plots": len(folds), **fitted.chosen},
        trained_on=_footprint(dataset),
    )
    return PlotModel(spec, fitted.weights)


def prepare_dataset(
    ortho: Any, plots: Any, targets: Targets, size: float | None, arguments: Mapping[str, Any]
) -> tuple[PlotDataset, PlotSettings]:
    """Check the settings among a verb's arguments, and then read the plots with the others."""
    given = {name: arguments[name] for name in _SETTINGS if arguments[name] is not None}
    settings = PlotSettings(**given | {"seed": arguments["seed"]})  # A seed of None is refused.
    reading = {name: arguments[name] for name in _READING}
    return plot_dataset.open_plot_dataset(ortho, plots, targets, size, **reading), settings


def _cross_scores(
    dataset: PlotDataset, target: int, calibrated: Target, estimates: np.ndarray, folds: np.ndarray
) -> dict[str, float]:
    """Score each fold with intervals from the other folds' errors. JSON can't hold NaN."""
    labels = dataset.labels[:, target]
    overall, inside = score_estimates(calibrated, estimates, labels), 0.0
    for own in (folds == fold for fold in range(FOLDS)):
        bars = calibrate_target(dataset, target, np.where(own, np.nan, estimates))
        part = score_estimates(bars, estimates[own], labels[own])
        inside += np.nan_to_num(part["coverage_90"] * part["plots"])
    overall["coverage_90"] = inside / overall["plots"]
    return {name: float(np.nan_to_num(value)) for name, value in overall.items()}


def _footprint(dataset: PlotDataset) -> Footprint:
    regions, reach, places = [], PIXELS_PER_CELL, dataset.positions
    centres = places.centres * 2 * reach / dataset.side  # In the map's pixels.
    for number, resampled in enumerate(dataset.orthophotos):
        masks = []
        for centre in centres[places.orthophoto_numbers == number]:
            rows, columns = (slice(max(round(at - reach), 0), round(at + reach)) for at in centre)
            masks.append(((rows, columns), np.ones(window_shape((rows, columns)), bool)))
        if masks:
            regions.append(Region.of(map_grid(resampled, dataset.side), "", masks))
    return Footprint(tuple(regions))


def calibrate_target(dataset: PlotDataset, target: int, estimates: np.ndarray) -> Target:
    """Calibrate a target from each plot's held-out estimate, which may be NaN."""
    labels, (name, units) = dataset.labels[:, target], list(dataset.units.items())[target]
    known = np.flatnonzero(np.isfinite(estimates + labels))
    estimates, labels, places = estimates[known], labels[known], dataset.positions[known]
    spread = fit_spread(estimates, labels - estimates)
    calibration = calibrate(np.stack([estimates, spread(estimates), labels]), known)
    cells = np.rint(places.centres / (dataset.side / 2))
    cells += _APART * places.orthophoto_numbers[:, None]
    blocks = np.lexsort(cells.T).argsort() // _PLOTS_PER_BLOCK
    errors = (labels - estimates) / np.sqrt(calibration(spread(estimates)))
    correlation = fit_correlation(errors, np.column_stack([blocks, cells]), dataset.size / 2)
    ceiling = 100.0 if units == "%" and np.nanmax(dataset.labels[:, target]) <= 100 else None
    return Target(
        name=name,
        units=units,
        quantity=quantity_of(name, units),
        non_negative=bool(dataset.floors[target] == 0),
        maximum=ceiling,
        spread=spread,
        calibration=calibration,
        correlation=correlation,
    )


def score_estimates(target: Target, estimates: np.ndarray, labels: np.ndarray) -> dict[str, float]:
    """Score estimates. A score is NaN where there are too few plots to tell."""
    known = np.isfinite(estimates + labels)
    estimates, labels = estimates[known], labels[known]
    variances = target.variance(estimates)
    found = model_scores(estimates, variances, labels, target.calibration.residuals)
    varies = len(labels) > 2 and np.ptp(labels) and np.ptp(estimates)
    found["r"] = float(np.corrcoef(estimates, labels)[0, 1]) if varies else np.nan
    found["plots"] = found.pop("pixels")
    return found
