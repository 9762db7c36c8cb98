"""``fit_plots``: a model with error bars from a few field plots."""

from dataclasses import fields
from inspect import signature
from typing import Any

import numpy as np

from xchm.grid import Window
from xchm.mapping.ortho import PIXELS_A_CELL, map_grid
from xchm.model.footprint import Footprint, Region
from xchm.model.plot_spec import SPLIT, PlotSpec
from xchm.model.plots import PlotModel
from xchm.networks.dimensions import PlotMethod
from xchm.reference.plots import Targets
from xchm.reference.rasterize import check_keywords
from xchm.training.plots.folds import FOLDS, Split, deal, rotate
from xchm.training.plots.learner import Settings, check_method, learn_all, make_learner
from xchm.training.plots.residuals import calibrated, scored
from xchm.training.plots.study import Study, open_study

_SETTINGS = {field.name for field in fields(Settings)}
_READING = set(list(signature(open_study).parameters)[4:])
KEYWORDS = frozenset(_SETTINGS | _READING)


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
    from xchm.networks.plots.features import plant_levels

    check_method(method)
    study, settings = prepare_study(ortho, plots, targets, size, keywords)
    everything = np.ones(len(study.places), bool)
    folds = deal(study, everything, np.random.default_rng(settings.seed))
    splits = [*rotate(study, folds), Split(folds > 0, folds == 0, ~everything)]
    learn, estimates = make_learner(method, study, settings), np.empty_like(study.labels)
    for split, fitted in zip(splits, learn_all(method, learn, study, splits), strict=True):
        estimates[split.test] = np.maximum(fitted.estimates[split.test], study.floors)

    found = tuple(calibrated(study, i, column) for i, column in enumerate(estimates.T))
    scores = {
        f"{target.name}, {SPLIT}": _cross_scores(study, i, estimates[:, i], folds)
        for i, target in enumerate(found)
    }
    colours, lens = np.nanmean(study.tiles, (2, 3)).astype(float), study.lenses[0]
    margin = np.ptp(colours, axis=0) / 2
    spec = PlotSpec(
        method=method,
        bands=study.bands,  # type: ignore[arg-type]
        size=study.size,
        side=study.side,
        white=lens.white,
        brightness=lens.photo.brightness,
        levels=plant_levels(study.tiles, study.bands),  # type: ignore[arg-type]
        familiar=tuple(
            zip((colours.min(0) - margin).tolist(), (colours.max(0) + margin).tolist(), strict=True)
        ),
        targets=found,
        simulated=study.simulated,
        scores=scores,
        training={"seed": int(settings.seed), "plots": len(folds), **fitted.chosen},
        trained_on=_footprint(study),
    )
    return PlotModel(spec, fitted.weights)


def prepare_study(
    ortho: Any, plots: Any, targets: Targets, size: float | None, keywords: dict[str, Any]
) -> tuple[Study, Settings]:
    check_keywords(keywords, KEYWORDS)
    settings, reading = (
        {k: v for k, v in keywords.items() if k in own} for own in (_SETTINGS, _READING)
    )
    checked = Settings(**settings)
    return open_study(ortho, plots, targets, size, **reading), checked


def _cross_scores(
    study: Study, target: int, estimates: np.ndarray, folds: np.ndarray
) -> dict[str, float]:
    """Each fold's intervals come from the other folds' errors. A file's JSON can't hold NaN."""
    labels = study.labels[:, target]
    overall, inside = scored(calibrated(study, target, estimates), estimates, labels), 0.0
    for own in (folds == fold for fold in range(FOLDS)):
        bars = calibrated(study, target, np.where(own, np.nan, estimates))
        part = scored(bars, estimates[own], labels[own])
        inside += np.nan_to_num(part["coverage_90"] * part["plots"])
    overall["coverage_90"] = inside / overall["plots"]
    return {name: float(np.nan_to_num(value)) for name, value in overall.items()}


def _footprint(study: Study) -> Footprint:
    regions, reach = [], PIXELS_A_CELL
    for number, lens in enumerate(study.lenses):
        masks: list[tuple[Window, np.ndarray]] = []
        for centre in study.places.centres[study.places.photos == number] * 2 * reach / study.side:
            rows, columns = (slice(max(round(at - reach), 0), round(at + reach)) for at in centre)
            masks.append(
                (
                    (rows, columns),
                    np.ones((rows.stop - rows.start, columns.stop - columns.start), bool),
                )
            )
        if masks:
            regions.append(Region.of(map_grid(lens, study.side), "", masks))
    return Footprint(tuple(regions))
