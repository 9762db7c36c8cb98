"""New error bars for a model, from new labels."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import xarray as xr
from msgspec import structs

from xchm.mapping.devices import check_device
from xchm.mapping.matching import check_coverage, check_match
from xchm.mapping.predict import find_model
from xchm.model import Model
from xchm.reference.opening import Reference
from xchm.reference.rasterize import KEYWORDS, check_keywords
from xchm.reference.units import check_units
from xchm.training.plan import reading_for
from xchm.training.recipe import check_range
from xchm.training.rule import Rule
from xchm.training.sites import open_sites, pair, rank_periods

_DEFINITION = {"target", "aggregate", "cell", "rh"}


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
    sites = open_sites(cubes, references, rankings, reading_for(model, keywords))
    check_units((site.labels.units for site in sites), spec.target.units, "model")

    from xchm.training.cache import open_cache
    from xchm.training.holdout import Predictor, calibrate_and_score, threads
    from xchm.training.measure import exact_ensemble
    from xchm.training.patches import cache_key, gather
    from xchm.training.split import footprints, split_labels

    with open_cache(cache, cache_key(sites)) as folder, threads() as map:
        patches = gather(folder, sites, spec.bands, spec.slots, spec.min_slots).patches
        split = split_labels(folder, sites, patches, Rule("calibration"), spec, generator)
        ensemble = exact_ensemble(model.networks(), spec.scaling, device)
        predictor = Predictor(folder, ensemble, spec.target, spec.halo, map)
        found = calibrate_and_score(predictor, split, spec.min_slots, generator, spec)
        _, calibrated_on = footprints(folder, sites, patches, split)
    changes = dict(zip(("calibration", "correlation", "scores"), found, strict=True))
    return replace(model, spec=structs.replace(spec, calibrated_on=calibrated_on, **changes))
