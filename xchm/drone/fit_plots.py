"""``fit_plots``: a model with error bars from a few field plots."""

from dataclasses import fields
from inspect import signature
from typing import Any

import numpy as np

from xchm.core.validation import check_keywords
from xchm.core.windows import Window
from xchm.drone.field_plots import Targets
from xchm.drone.methods import PlotSettings, check_method, learn_all, make_learner
from xchm.drone.plot_dataset import (
    FOLDS,
    PlotDataset,
    PlotSplit,
    assign_folds,
    cross_validation_splits,
    open_plot_dataset,
)
from xchm.drone.plot_model import PIXELS_A_CELL, PlotModel, map_grid
from xchm.model.footprint import Footprint, Region
from xchm.model.spec import SPLIT, PlotSpec, PlotTarget
from xchm.networks.registry import PlotMethod
from xchm.uncertainty.calibration import calibrate, fit_spread
from xchm.uncertainty.correlogram import fit_correlation
from xchm.uncertainty.metrics import scores

_SETTINGS = {field.name for field in fields(PlotSettings)}
_READING = set(list(signature(open_plot_dataset).parameters)[4:])
KEYWORDS = frozenset(_SETTINGS | _READING)

_APART = 10**8
_PLOTS_A_BLOCK = 5  # Neighbouring plots err alike.


def fit_plots(
    ortho: Any,
    /,
    plots: Any,
    *,
    targets: Targets,
    size: float | None = None,
    method: PlotMethod = "forest",
    **keywords: Any,
) -> PlotModel:
    """Learn what was measured in field plots from a drone's orthophoto.

    The scores and error bars come from five-fold cross-validation, and the model from all plots,
    of which the networks keep a fifth to validate on.

    Parameters
    ----------
    ortho
        An orthophoto or its path, or a list of them, one a site.
    plots
        Points or polygons: a CSV, Excel or vector file, or a DataFrame. Cells may be empty.
    targets
        The columns to learn, or ``{"variable": "column"}``.
    size
        The side in metres of the square around each plot's centre. By default it is the
        polygons' own, or 1 for points.
    method
        "forest", "autoencoder" or "pseudolabel": models A, B and C of Kröber et al. (2023).
    bands
        The bands in the file's order, if it doesn't say: "red", "green", "blue", "nir", "alpha"
        or "other".
    units
        By target, if its column's name doesn't say. A target called height becomes metres.
    crs, layer
        The plots' CRS, if it is neither stated, degrees nor the orthophoto's; their sheet or layer.
    skip_outside
        Leave out plots that no orthophoto shows, with a warning that names them.
    seed, device
        As for `fit`.
    max_steps, unlabelled
        For the networks: steps in each stage of training, and the most unlabelled tiles.
    trials, pretrained
        For "pseudolabel": runs of t-SNE a batch, and a folder that stands in for the model hub.

    Examples
    --------
    >>> ortho, plots = xchm.sample.meadow(metres=5, pixel=0.1, plots=20)
    >>> list(ortho.chm.predict(ortho.chm.fit_plots(plots, targets="biomass")))
    ['biomass', 'variance', 'unfamiliar']
    """
    from xchm.drone.features import plant_levels

    check_method(method)
    dataset, settings = prepare_study(ortho, plots, targets, size, keywords)
    everything = np.ones(len(dataset.places), bool)
    folds = assign_folds(dataset, everything, np.random.default_rng(settings.seed))
    splits = [
        *cross_validation_splits(dataset, folds),
        PlotSplit(folds > 0, folds == 0, ~everything),
    ]
    learn, estimates = make_learner(method, dataset, settings), np.empty_like(dataset.labels)
    for split, fitted in zip(splits, learn_all(method, learn, dataset, splits), strict=True):
        estimates[split.test] = np.maximum(fitted.estimates[split.test], dataset.floors)

    found = tuple(calibrated(dataset, i, column) for i, column in enumerate(estimates.T))
    scores = {
        f"{target.name}, {SPLIT}": _cross_scores(dataset, i, estimates[:, i], folds)
        for i, target in enumerate(found)
    }
    colours, resampled = np.nanmean(dataset.tiles, (2, 3)).astype(float), dataset.orthophotos[0]
    margin = np.ptp(colours, axis=0) / 2
    spec = PlotSpec(
        method=method,
        bands=dataset.bands,  # type: ignore[arg-type]
        size=dataset.size,
        side=dataset.side,
        white=resampled.white,
        brightness=resampled.photo.brightness,
        levels=plant_levels(dataset.tiles, dataset.bands),  # type: ignore[arg-type]
        familiar=tuple(
            zip((colours.min(0) - margin).tolist(), (colours.max(0) + margin).tolist(), strict=True)
        ),
        targets=found,
        simulated=dataset.simulated,
        scores=scores,
        training={"seed": int(settings.seed), "plots": len(folds), **fitted.chosen},
        trained_on=_footprint(dataset),
    )
    return PlotModel(spec, fitted.weights)


def prepare_study(
    ortho: Any, plots: Any, targets: Targets, size: float | None, keywords: dict[str, Any]
) -> tuple[PlotDataset, PlotSettings]:
    check_keywords(keywords, KEYWORDS)
    settings, label_options = (
        {k: v for k, v in keywords.items() if k in own} for own in (_SETTINGS, _READING)
    )
    checked = PlotSettings(**settings)
    return open_plot_dataset(ortho, plots, targets, size, **label_options), checked


def _cross_scores(
    dataset: PlotDataset, target: int, estimates: np.ndarray, folds: np.ndarray
) -> dict[str, float]:
    """Each fold's intervals come from the other folds' errors. A file's JSON can't hold NaN."""
    labels = dataset.labels[:, target]
    overall, inside = scored(calibrated(dataset, target, estimates), estimates, labels), 0.0
    for own in (folds == fold for fold in range(FOLDS)):
        bars = calibrated(dataset, target, np.where(own, np.nan, estimates))
        part = scored(bars, estimates[own], labels[own])
        inside += np.nan_to_num(part["coverage_90"] * part["plots"])
    overall["coverage_90"] = inside / overall["plots"]
    return {name: float(np.nan_to_num(value)) for name, value in overall.items()}


def _footprint(dataset: PlotDataset) -> Footprint:
    regions, reach = [], PIXELS_A_CELL
    for number, resampled in enumerate(dataset.orthophotos):
        masks: list[tuple[Window, np.ndarray]] = []
        for centre in (
            dataset.places.centres[dataset.places.photos == number] * 2 * reach / dataset.side
        ):
            rows, columns = (slice(max(round(at - reach), 0), round(at + reach)) for at in centre)
            masks.append(
                (
                    (rows, columns),
                    np.ones((rows.stop - rows.start, columns.stop - columns.start), bool),
                )
            )
        if masks:
            regions.append(Region.of(map_grid(resampled, dataset.side), "", masks))
    return Footprint(tuple(regions))


def calibrated(dataset: PlotDataset, target: int, estimates: np.ndarray) -> PlotTarget:
    """From each plot's held-out estimate, or NaN."""
    labels, (name, units) = dataset.labels[:, target], list(dataset.units.items())[target]
    known = np.flatnonzero(np.isfinite(estimates + labels))
    estimates, labels, places = estimates[known], labels[known], dataset.places[known]
    spread = fit_spread(estimates, labels - estimates)
    calibration = calibrate(np.stack([estimates, spread(estimates), labels]), known)
    cells = np.rint(places.centres / (dataset.side / 2)) + _APART * places.photos[:, None]
    blocks = np.lexsort(cells.T).argsort() // _PLOTS_A_BLOCK
    errors = (labels - estimates) / np.sqrt(calibration(spread(estimates)))
    correlation = fit_correlation(errors, np.column_stack([blocks, cells]), dataset.size / 2)
    floored = bool(dataset.floors[target] == 0)
    ceiling = 100.0 if units == "%" and np.nanmax(dataset.labels[:, target]) <= 100 else None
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
