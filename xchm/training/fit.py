"""From cubes and references to a calibrated model."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import xarray as xr
from msgspec import structs

from xchm.core.validation import check_keywords, check_range
from xchm.mapping.predict import check_coverage, check_match, find_model
from xchm.mapping.scheduling import check_device
from xchm.model.model import Model
from xchm.networks.registry import Architecture
from xchm.reference import sources
from xchm.reference.quantities import check_units
from xchm.reference.sources import KEYWORDS, Reference
from xchm.training import config as recipes
from xchm.training.config import TrainingConfig
from xchm.training.sites import (
    EnsembleConfig,
    label_options_for,
    open_sites,
    pair,
    plan_sites,
    rank_periods,
)

_DEFINITION = {"target", "aggregate", "cell", "rh"}


def fit(
    data: xr.Dataset | xr.DataArray | Sequence[xr.Dataset | xr.DataArray],
    /,
    reference: Reference,
    *,
    target: str | None = None,
    units: str | None = None,
    architecture: Architecture | None = None,
    members: int | None = None,
    dates: int | None = None,
    init: Model | str | os.PathLike[str] | None = None,
    split: Any = "blocks",
    max_steps: int | None = None,
    seed: int = 0,
    period: Literal["year", "all"] | None = None,
    device: str | None = None,
    cache: str | os.PathLike[str] | None = None,
    **keywords: Any,
) -> Model:
    """Train an ensemble on every band of the cube, and calibrate it on held-out labels.

    After a crash, repeat the call to resume. With a Dask client, members train on its workers.

    Parameters
    ----------
    reference
        A raster, a point cloud, GEDI shots or a table of points. `rasterize` shows the labels
        that it gives, and its keywords, such as ``aggregate`` and ``ceiling``, work here too.
        For several sites, call ``xchm.fit`` with a list of cubes and a list of references.
    target : default "height"
        The name of the map's variable.
    units
        What the reference is in, if it doesn't say. Heights are converted to metres.
    architecture : default "convlstm"
        Or "attention", which is many times faster, or "mean", an order-blind baseline.
    members : default 6
        The number of networks. Their disagreement is the epistemic variance.
    dates : default 40
        The most slots that the year is cut into.
    init
        A model to fine-tune. It gives the bands, and the defaults of the five above.
    split
        What is held out: scattered "blocks", the paper's "random" tiles, polygons to test in,
        or ``{"test": polygons, "validation": polygons}``.
    max_steps
        Training steps a member. By default from 100 to 10,000, by the number of labels. A member
        stops sooner if it gets worse.
    seed
        Fixes the split, the starting weights and the batches.
    period
        For a cube longer than a year: "year" pairs each calendar year with the labels, and
        "all" fills one year's slots from all years.
    device
        "cpu", "cuda" or "cuda:1". By default, all GPUs if there are any.
    cache
        A folder for the imagery around the labels and for checkpoints. By default, one in the
        temporary folder.

    Other Parameters
    ----------------
    buffer : float
        Metres around held-out ground that are not trained on. By default an eighth of a block.
    balance : float, default 0
        From 0 to 1: how much more the tallest labels count.
    recipe : {"default", "paper", "paper-mse"}
        Sets those below.
    optimizer : {"muon", "adam", "rmsprop"}
    loss : {"weighted", "nll", "mse"}
    sampling : {"slots", "random"}
        Dates spread over the season, or drawn at random.
    learning_rate, weight_decay : float
    crop, batch : int
        A training crop's side in pixels, and the crops in a step.
    augment, decay : bool, default True
        Whether dates are dropped and shifted, and whether the learning rate cools.

    Examples
    --------
    >>> tuned = cube.chm.fit(height, init=model, max_steps=2)
    >>> sorted(tuned.scores["held-out blocks"])
    ['bias', 'coverage_90', 'mae', 'pixels', 'rmse']
    """
    check_keywords(keywords, sources.KEYWORDS | recipes.KEYWORDS | {"recipe", "buffer"})
    keywords |= {"target": target, "units": units, "max_steps": max_steps}
    start = None if init is None else find_model(init)
    label_options = label_options_for(start, _among(keywords, sources.KEYWORDS))
    recipe = TrainingConfig.of(
        keywords.get("recipe", "default"), _among(keywords, recipes.KEYWORDS)
    )
    generator = np.random.default_rng(seed := check_range("seed", seed, 0, 2**63 - 1))
    check_device(device)

    from xchm.training.cache import cache_key, open_cache
    from xchm.training.learner import Stages
    from xchm.training.split import SplitConfig

    rule = SplitConfig.of(split, keywords.get("buffer"))
    cubes, references = pair(data, reference)
    design = EnsembleConfig.of(cubes, architecture, members, start)
    sites, slots = plan_sites(
        cubes, references, label_options, recipe, design, (dates, period), generator
    )
    with open_cache(cache, cache_key(sites)) as folder:
        return Stages(folder, sites, slots, design, label_options).run(rule, recipe, seed, device)


def _among(keywords: dict[str, Any], names: frozenset[str]) -> dict[str, Any]:
    return {name: value for name, value in keywords.items() if name in names}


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
    **keywords: Any,
) -> Model:
    """A model with the same weights, and the variance, intervals and scores of these labels.

    The reference is gridded as the model's target was defined, and pixels that the model was
    trained on are left out. The other arguments are those of `fit` and `rasterize`.
    """
    check_keywords(keywords, KEYWORDS - _DEFINITION)
    generator = np.random.default_rng(check_range("seed", seed, 0, 2**63 - 1))
    check_device(device)
    spec = (model := find_model(model)).spec
    cubes, references = pair(data, reference)
    rankings = [rank_periods(cube, spec.slots, period) for cube in cubes]
    for cube, ranked in zip(cubes, rankings, strict=True):
        check_match(cube, spec)
        check_coverage(cube, spec, ranked)
    sites = open_sites(cubes, references, rankings, label_options_for(model, keywords))
    check_units((site.labels.units for site in sites), spec.target.units, "model")

    from xchm.training.cache import cache_key, gather, open_cache
    from xchm.training.evaluate import BlockPredictor, calibrate_and_score, threads
    from xchm.training.learner import exact_ensemble
    from xchm.training.split import SplitConfig, footprints, split_labels

    with open_cache(cache, cache_key(sites)) as folder, threads() as map:
        patches = gather(folder, sites, spec.bands, spec.slots, spec.min_slots).patches
        split = split_labels(folder, sites, patches, SplitConfig("calibration"), spec, generator)
        ensemble = exact_ensemble(model.networks(), spec.scaling, device)
        predictor = BlockPredictor(folder, ensemble, spec.target, spec.halo, map)
        found = calibrate_and_score(predictor, split, spec.min_slots, generator, spec)
        _, calibrated_on = footprints(folder, sites, patches, split)
    changes = dict(zip(("calibration", "correlation", "scores"), found, strict=True))
    return replace(model, spec=structs.replace(spec, calibrated_on=calibrated_on, **changes))
