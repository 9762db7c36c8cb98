"""Train a model on cubes and references, or calibrate one on new labels.

A fit has three steps: build the dataset, learn from it, and then calibrate and score the result.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import xarray as xr
from msgspec import structs

from xchm.core.validation import check_range
from xchm.mapping.predict import check_coverage, check_match, open_covariates
from xchm.mapping.scheduling import check_device
from xchm.model.model import Model, find_model
from xchm.model.spec import Spec
from xchm.reference.labels import LabelOptions
from xchm.reference.quantities import check_units
from xchm.reference.sources import Reference
from xchm.training.config import TrainingConfig
from xchm.training.sites import (
    EnsembleConfig,
    choose_slots,
    label_options_for,
    open_sites,
    pair_with_references,
    rank_periods,
)


def fit(
    data: xr.Dataset | xr.DataArray | Sequence[xr.Dataset | xr.DataArray],
    /,
    reference: Reference,
    *,
    target: str | None = None,
    units: str | None = None,
    architecture: str | None = None,
    architecture_config: Mapping[str, Any] | None = None,
    members: int | None = None,
    dates: int | None = None,
    covariates: Sequence[str] | None = None,
    init: Model | str | os.PathLike[str] | None = None,
    split: Any = "blocks",
    buffer: float | None = None,
    max_steps: int | None = None,
    seed: int = 0,
    period: Literal["year", "all"] | None = None,
    device: str | None = None,
    cache: str | os.PathLike[str] | None = None,
    aggregate: str | None = None,
    ceiling: float | None = None,
    crs: Any = None,
    column: str | None = None,
    layer: str | None = None,
    cell: float | None = None,
    rh: int | None = None,
    sensitivity: float = 0.9,
    power_beams: bool = False,
    night: bool = False,
    slack: float | None = None,
    balance: float = 0.0,
    recipe: Literal["default", "paper", "paper-mse"] = "default",
    optimizer: Literal["muon", "adam", "rmsprop"] | None = None,
    loss: Literal["weighted", "nll", "mse"] | None = None,
    sampling: Literal["slots", "random"] | None = None,
    learning_rate: float | None = None,
    weight_decay: float | None = None,
    crop: int | None = None,
    batch: int | None = None,
    augment: bool | None = None,
    decay: bool | None = None,
) -> Model:
    """Train an ensemble on every band of the cube, and calibrate it on held-out labels.

    After a crash, repeat the call to resume. With a Dask client, members train on its workers.

    Parameters
    ----------
    data : xarray.Dataset, xarray.DataArray or list
        A Sentinel-2 cube. For several sites, call ``xchm.fit`` with a list of cubes and a list
        of references.
    reference : str, path, object or list
        A raster, a point cloud, GEDI shots or a table of points. `rasterize` shows the labels
        that it gives.
    target : str, default "height"
        The name of the map's variable.
    units : str, optional
        The units of the reference, if it doesn't state them. Heights are converted to metres.
    architecture : str, default "convlstm"
        The network. "attention" is many times faster, and "mean" is a baseline that ignores the
        order of the dates. `register_architecture` adds others.
    architecture_config : dict, optional
        Further arguments of the network's class, such as ``{"width": 32}``. At another width
        than their own, our networks run in plain PyTorch, which is several times slower.
    members : int, default 6
        The number of networks. Their disagreement is the epistemic variance.
    dates : int, default 40
        The largest number of slots that the year is cut into.
    covariates : list of str, optional
        Further inputs, by the names given to `register_sensor`.
    init : Model, str or path, optional
        A model to fine-tune. It gives the bands, and the defaults of the options above.
    split : {"blocks", "random"}, polygons or dict, default "blocks"
        What is held out: scattered blocks, the paper's random tiles, polygons to test in, or
        ``{"test": polygons, "validation": polygons}``.
    buffer : float, optional
        The metres around held-out ground that are not trained on. The default is an eighth of a
        block.
    max_steps : int, optional
        The training steps of each member. The default is from 100 to 10,000, by the number of
        labels. A member stops sooner if it gets worse.
    seed : int, default 0
        It fixes the split, the starting weights and the batches.
    period : {"year", "all"}, optional
        A cube longer than a year needs this. "year" pairs each calendar year with the labels,
        and "all" fills one year's slots from all years.
    device : str, optional
        "cpu", "cuda" or "cuda:1". By default, all GPUs are used if there are any.
    cache : str or path, optional
        A folder for the imagery around the labels and for checkpoints. The default is in the
        temporary folder.
    aggregate : str, default "mean"
        How the values within a pixel are combined, as in `rasterize`.
    ceiling : float, optional
        Pixels above this value are dropped as outliers.
    crs : str or CRS, optional
        The reference's CRS, if it doesn't state it.
    column, layer : str, optional
        A table's column of values, and its sheet or layer.
    cell : float, optional
        For point clouds, the side in metres over which the highest point is taken.
    rh : int, default 98
        For GEDI, the relative height.
    sensitivity : float, default 0.9
        For GEDI, the lowest sensitivity that is kept.
    power_beams, night : bool, default False
        For GEDI, whether only such shots are kept.
    slack : float, optional
        The labels' position error in metres. The default is 10 for GEDI, and otherwise 0.
    balance : float, default 0
        How much more the tallest labels count, from 0 to 1.
    recipe : {"default", "paper", "paper-mse"}, default "default"
        It sets the defaults of the options below.
    optimizer : {"muon", "adam", "rmsprop"}, default "muon"
        The optimiser.
    loss : {"weighted", "nll", "mse"}, default "weighted"
        The likelihood weighted by σ, the plain likelihood, or the squared error.
    sampling : {"slots", "random"}, default "slots"
        Whether the dates are spread over the season, or drawn at random.
    learning_rate, weight_decay : float, optional
        The defaults depend on the optimiser and the architecture.
    crop, batch : int, optional
        The side of a training crop in pixels, and the number of crops in a step. The defaults
        depend on how dense the labels are.
    augment, decay : bool, default True
        Whether dates are dropped and shifted, and whether the learning rate falls at the end.

    Returns
    -------
    Model
        The calibrated ensemble. Its ``scores`` are those on the held-out labels.

    Examples
    --------
    >>> tuned = cube.chm.fit(height, init=model, max_steps=2)
    >>> sorted(tuned.scores["held-out blocks"])
    ['bias', 'coverage_90', 'mae', 'pixels', 'rmse']
    """
    arguments = locals()
    start = None if init is None else find_model(init)
    label_options = label_options_for(start, LabelOptions.given_in(arguments))
    config = TrainingConfig.of(recipe, arguments)
    seed = check_range("seed", seed, 0, 2**63 - 1)
    check_device(device)

    # These bring Dask and PyTorch, so they come after the quick checks.
    from xchm.training.cache import open_cache
    from xchm.training.dataset import build_dataset, fit_dataset_applicability
    from xchm.training.evaluate import evaluate
    from xchm.training.learner import Learner, NetworkLearner
    from xchm.training.split import SplitConfig

    split_config = SplitConfig.of(split, buffer)
    cubes, references = pair_with_references(data, reference)
    ensemble = EnsembleConfig.of(cubes, architecture, architecture_config, members, start)
    slots, drawn = choose_slots(cubes, start, dates, config.sampling, seed)
    rankings = [rank_periods(cube, slots, period, drawn) for cube in cubes]
    layers = ensemble.open_covariates(cubes, covariates, slots)
    sites = open_sites(cubes, references, ensemble.bands, slots, rankings, layers, label_options)
    learner: Learner = NetworkLearner(ensemble, layers[0], config, device)

    generator = np.random.default_rng([seed, 1])
    with open_cache(cache, sites) as folder:
        dataset = build_dataset(folder, sites, slots, label_options, split_config, start, generator)
        learned = learner.learn(dataset, generator)
        evaluation = evaluate(learned.predictors, dataset, generator)
        trained_on, calibrated_on = dataset.footprints()
        spec = Spec(
            architecture=ensemble.architecture,
            architecture_config=ensemble.config,
            architecture_package=learned.package,
            members=ensemble.members,
            inputs=dataset.inputs,
            targets=(evaluation.target,),
            resolution=cubes[0].resolution,
            applicability=fit_dataset_applicability(dataset),
            receptive_radius=learned.predictors.receptive_radius,
            radius_per_date=learned.predictors.radius_per_date,
            halo=evaluation.halo,
            tolerates_half=evaluation.tolerates_half,
            simulated=any(cube.simulated for cube in cubes),
            scores=evaluation.scores,
            training={"seed": seed, "init": start and start.identity, **learned.record},
            trained_on=start.spec.trained_on | trained_on if start else trained_on,
            calibrated_on=calibrated_on,
        )
        for path in learned.checkpoints:
            path.unlink()
    return Model.from_members(spec, learned.members)


def calibrate(
    data: xr.Dataset | xr.DataArray | Sequence[xr.Dataset | xr.DataArray],
    /,
    model: Model | str | os.PathLike[str],
    reference: Reference,
    *,
    seed: int = 0,
    period: Literal["year", "all"] | None = None,
    device: str | None = None,
    cache: str | os.PathLike[str] | None = None,
    units: str | None = None,
    ceiling: float | None = None,
    crs: Any = None,
    column: str | None = None,
    layer: str | None = None,
    sensitivity: float = 0.9,
    power_beams: bool = False,
    night: bool = False,
    slack: float | None = None,
) -> Model:
    """Give a model the variance, intervals and scores of new labels. Its weights stay the same.

    The reference is gridded as the model's target was defined. Pixels that the model was trained
    on are left out.

    Parameters
    ----------
    data : xarray.Dataset, xarray.DataArray or list
        A Sentinel-2 cube, or a list of cubes with a list of references.
    model : Model, str or path
        The model to calibrate.
    reference : str, path, object or list
        The new labels, in any form that `rasterize` takes.
    seed : int, default 0
        It fixes which labels calibrate the model, and which score it.
    period : {"year", "all"}, optional
        How a cube longer than a year is used, as for `fit`.
    device : str, optional
        "cpu", "cuda" or "cuda:1". By default, a GPU is used if there is one.
    cache : str or path, optional
        A folder for the imagery around the labels, as for `fit`.
    units, column, layer : str, optional
        The reference's units, a table's column of values, and its sheet or layer.
    ceiling, slack : float, optional
        The largest label that is kept, and the labels' position error in metres.
    crs : str or CRS, optional
        The reference's CRS, if it doesn't state it.
    sensitivity : float, default 0.9
        For GEDI, the lowest sensitivity that is kept.
    power_beams, night : bool, default False
        For GEDI, whether only such shots are kept.

    Returns
    -------
    Model
        A new model. The one that was passed is not changed.

    Examples
    --------
    >>> local = cube.chm.calibrate(model, height[:, 32:])
    >>> local.identity == model.identity
    False
    """
    given = LabelOptions.given_in(locals())
    generator = np.random.default_rng(check_range("seed", seed, 0, 2**63 - 1))
    check_device(device)
    model = find_model(model)
    spec, (cubes, references) = model.spec, pair_with_references(data, reference)
    rankings = [rank_periods(cube, spec.slots, period) for cube in cubes]
    for cube, ranked in zip(cubes, rankings, strict=True):
        check_match(cube, spec)
        check_coverage(cube, spec, list(ranked.values()))
    layers, options = [open_covariates(c, spec) for c in cubes], label_options_for(model, given)
    sites = open_sites(cubes, references, spec.bands, spec.slots, rankings, layers, options)
    check_units((site.labels.units for site in sites), spec.target.units, "model")

    from xchm.training.cache import open_cache
    from xchm.training.dataset import build_calibration_dataset
    from xchm.training.evaluate import exact_ensemble, recalibrate

    with open_cache(cache, sites) as folder:
        dataset = build_calibration_dataset(folder, sites, spec, generator)
        ensemble = exact_ensemble(model.networks(), spec.scalings, device)
        target, scores = recalibrate(ensemble, dataset, spec.halo, generator)
        _, calibrated_on = dataset.footprints()
    targets = target, *spec.targets[1:]
    changed = structs.replace(spec, targets=targets, scores=scores, calibrated_on=calibrated_on)
    return replace(model, spec=changed)
