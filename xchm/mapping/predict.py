"""A lazy map from a cube and a model."""

import os
from collections.abc import Sequence
from typing import Any, Literal

import xarray as xr

from xchm.errors import ModelError, XchmError
from xchm.imagery.cube import inspect
from xchm.imagery.pixels import Windows
from xchm.imagery.slots import filled_days, rank_passes, split_periods
from xchm.mapping.describe import describe
from xchm.mapping.devices import check_device
from xchm.mapping.graph import Job, lazy_layers
from xchm.mapping.matching import check_coverage, check_match
from xchm.mapping.tiling import tile_shape
from xchm.model import Model
from xchm.model.plots import PlotModel
from xchm.options import OPTIONS


def predict(
    data: Any,
    model: Model | str | os.PathLike[str] | None = None,
    *,
    precision: Literal["auto", "exact"] = "auto",
    device: str | None = None,
    period: Literal["year", "all"] | None = None,
    chunks: int | tuple[int, int] | None = None,
    bands: Sequence[str] | None = None,
) -> xr.Dataset:
    """Map the model's target and its calibrated variance, lazily.

    Parameters
    ----------
    model
        A `Model`, a path or a URL. By default, ``xchm.set_options(model=...)`` or
        ``$XCHM_MODEL``.
    precision
        "auto" trims the halo and may use 16-bit arithmetic, as far as ``fit`` measured that the
        model tolerates. "exact" is true float32 with the full halo.
    device
        "cpu", "cuda" or "cuda:1". By default, each worker uses a GPU if it has one.
    period
        For a cube longer than a year: "year" maps each calendar year, and "all" fills one
        year's slots from all years.
    chunks
        The map's tile size in pixels, or one for y and x. By default 512, or less to keep every
        core busy.
    bands
        For an orthophoto that doesn't name its bands, as for `fit_plots`.

    Returns
    -------
    The target (``height``), ``variance``, its parts ``aleatoric`` and ``epistemic``, ``n_obs``
    and ``unfamiliar``, on the cube's grid. A pixel with too few observations is NaN.

    A model from `fit_plots` maps an orthophoto or its path, on pixels an eighth of a plot wide.
    With several targets, each has its ``<target>_variance``.

    Examples
    --------
    >>> list(cube.chm.predict(model))
    ['height', 'variance', 'aleatoric', 'epistemic', 'n_obs', 'unfamiliar']
    """
    if isinstance(model := find_any_model(model), PlotModel):
        from xchm.mapping.ortho import map_ortho

        if period is not None:
            raise XchmError("period= is for Sentinel-2 series, and this model maps an orthophoto.")
        _check_running(precision, device)
        return map_ortho(data, model, bands, device, chunks)
    if bands is not None:
        raise XchmError("bands= is for orthophotos. A cube's bands go by their variables' names.")
    job = check_job(data, model, precision, device, period, chunks)
    return describe(lazy_layers(job), job)


def check_job(
    data: xr.Dataset | xr.DataArray,
    model: Model | str | os.PathLike[str] | None,
    precision: str,
    device: str | None,
    period: str | None,
    chunks: int | tuple[int, int] | None,
) -> Job:
    _check_running(precision, device)
    model = find_model(model)
    cube = inspect(data)
    check_match(cube, model.spec)
    periods = split_periods(cube.passes, period)
    rankings = [rank_passes(passes, model.spec.slots) for passes in periods.values()]
    check_coverage(cube, model.spec, rankings)
    tile = tile_shape(cube.grid.shape, chunks)
    windows = Windows(cube, model.spec.bands, rankings)
    years = [year for year in periods if year is not None]
    days = [filled_days(ranking, model.spec.slots) for ranking in rankings]
    return Job(cube, model, windows, days, years, tile, precision == "exact", device)


def _check_running(precision: str, device: str | None) -> None:
    if precision not in ("auto", "exact"):
        raise XchmError(f"precision= must be 'auto' or 'exact'; got {precision!r}.")
    check_device(device)


def find_model(model: Model | str | os.PathLike[str] | None) -> Model:
    if isinstance(model := find_any_model(model), PlotModel):
        raise ModelError(
            "This takes a model of Sentinel-2 series, and got one from fit_plots. Such a model "
            "only predicts; to add plots, fit it anew."
        )
    return model


def find_any_model(model: Model | str | os.PathLike[str] | None) -> Model:
    model = model or OPTIONS["model"] or os.environ.get("XCHM_MODEL")
    if isinstance(model, str | os.PathLike):
        return Model.load(model)
    if not isinstance(model, Model):
        raise ModelError(
            f"This needs a Model, or its path or URL; got {type(model).__name__}. Train one "
            "with model = ds.chm.fit('lidar_chm.tif'). Then pass it, or set "
            "xchm.set_options(model=...) or $XCHM_MODEL."
        )
    return model
