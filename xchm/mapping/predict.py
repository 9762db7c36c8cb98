"""A lazy map from a cube and a model."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Literal

import numpy as np
import xarray as xr

from xchm.core.parallel import thread_count
from xchm.core.windows import window_shape
from xchm.drone.plot_model import PlotModel
from xchm.errors import CubeError, ModelError, XchmError
from xchm.imagery.cube import Cube, inspect_cube
from xchm.imagery.readers import TileReader
from xchm.imagery.slots import Ranking, filled_days, rank_acquisitions, split_periods
from xchm.mapping.attributes import describe
from xchm.mapping.graph import MapJob, lazy_layers, tile_shape
from xchm.mapping.scheduling import assign_device, check_device
from xchm.mapping.tile import load_ensemble
from xchm.model.model import Model
from xchm.model.spec import Spec
from xchm.options import OPTIONS

_TRIAL_DATES, _TRIAL_SIDE = 4, 128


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
        from xchm.drone.plot_model import map_ortho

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
) -> MapJob:
    _check_running(precision, device)
    model = find_model(model)
    cube = inspect_cube(data)
    check_match(cube, model.spec)
    periods = split_periods(cube.acquisitions, period)
    rankings = [
        rank_acquisitions(acquisitions, model.spec.slots) for acquisitions in periods.values()
    ]
    check_coverage(cube, model.spec, rankings)
    tile = tile_shape(cube.grid.shape, chunks)
    windows = TileReader(cube, model.spec.bands, rankings)
    years = [year for year in periods if year is not None]
    days = [filled_days(ranking, model.spec.slots) for ranking in rankings]
    return MapJob(cube, model, windows, days, years, tile, precision == "exact", device)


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


def check_match(cube: Cube, spec: Spec) -> None:
    faults = []
    if missing := [band for band in spec.bands if band not in cube.bands]:
        faults.append(
            f"The model needs the bands {', '.join(missing)}, and the cube has only "
            f"{', '.join(cube.bands)}. Load them, or fit a model on the bands you have."
        )
    if cube.level != spec.level:
        faults.append(
            f"The model was trained on product level {spec.level}, and the cube is {cube.level}. "
            f"Load {spec.level} imagery, or fit a model on {cube.level}."
        )
    if not cube.has_resolution(spec.resolution):
        faults.append(
            f"The model's resolution is {spec.resolution:g} m, and the cube's "
            f"{cube.resolution:g} m. Load it with resolution={spec.resolution:g}."
        )
    if spec.simulated and not cube.simulated:
        faults.append(
            "The model was trained on simulated data, and would map real imagery wrongly. "
            "Fit a model on real labels with ds.chm.fit()."
        )
    if faults:
        raise CubeError("\n".join(faults))


def check_coverage(cube: Cube, spec: Spec, rankings: list[Ranking]) -> None:
    filled = max(sum(map(bool, ranking)) for ranking in rankings)
    if filled < spec.min_slots:
        raise CubeError(
            f"The cube's {len(cube.acquisitions)} dates fill {filled} of the model's "
            f"{len(spec.slots)} "
            f"slots in the year, and it was validated down to {spec.min_slots}. Load more dates "
            f"between day {spec.slots[0][0]} and day {spec.slots[-1][1]} of the year, or fit a "
            "model on this season."
        )


@dataclass(frozen=True)
class Plan:
    """``seconds`` is for computing alone, on ``threads`` cores like this machine's."""

    tiles: int
    tiles_with_imagery: int
    tile_shape: tuple[int, int]
    bytes_to_read: int
    seconds: float
    threads: int
    device: str

    def __repr__(self) -> str:
        from dask.utils import format_bytes

        on = f"{self.threads} thread{'s' * (self.threads > 1)} like this machine's"
        return (
            f"Tiles: {self.tiles:,} of {self.tile_shape[0]} by {self.tile_shape[1]} px, "
            f"{self.tiles_with_imagery:,} with imagery\n"
            f"Bytes to read: about {format_bytes(self.bytes_to_read)}\n"
            f"Estimated time: {timedelta(seconds=round(self.seconds))} on "
            f"{on if self.device == 'cpu' else 'one GPU'}, if reading keeps up"
        )


def plan(
    data: xr.Dataset | xr.DataArray,
    model: Model | str | os.PathLike[str] | None = None,
    *,
    precision: Literal["auto", "exact"] = "auto",
    device: str | None = None,
    period: Literal["year", "all"] | None = None,
    chunks: int | tuple[int, int] | None = None,
) -> Plan:
    """The tiles, bytes and time that ``predict`` would take with the same arguments.

    It reads one file's header a band, and times the model here for a moment.

    Examples
    --------
    >>> cube.chm.plan(model, chunks=24).tiles
    4
    """
    job = check_job(data, model, precision, device, period, chunks)
    tiles = [tile for _, tile in job.tiles()]
    recipe, archive = job.windows.recipe, job.windows.archive
    if archive:
        from xchm.imagery.stac.archive import estimate_download

        slots, size = estimate_download(
            archive, recipe, [(tile.period, tile.window) for tile in tiles]
        )
    else:
        slots = np.array([len(recipe.rankings[tile.period]) for tile in tiles])
        steps = sum(len(steps) for ranking in recipe.rankings for slot in ranking for steps in slot)
        size = steps * sum(job.cube.layers[band][0].nbytes for band in recipe.bands)
    slots = np.where(slots >= job.model.spec.min_slots, slots, 0)
    # The halo shrinks from date to date, so about half of it is computed.
    pixels = [
        np.prod(np.minimum(np.add(window_shape(t.keep), t.halo), window_shape(t.window)))
        for t in tiles
    ]
    speed, chosen = _seconds_a_pixel_and_date(job)
    busy, threads = int(np.count_nonzero(slots)), thread_count() if chosen == "cpu" else 1
    seconds = speed * float(slots @ pixels) / max(min(threads, busy), 1)
    return Plan(len(tiles), busy, job.tile_shape, int(size), seconds, threads, chosen)


def _seconds_a_pixel_and_date(job: MapJob) -> tuple[float, str]:
    from xchm.engines.devices import choose_device

    laps = []
    with assign_device(job.device) as name:
        device = str(choose_device(name))
        side = _TRIAL_SIDE if device == "cpu" else max(job.tile_shape)
        pixels = np.full((_TRIAL_DATES, len(job.model.spec.bands), side, side), 500, np.int16)
        ensemble = load_ensemble(job.model, device, job.half)
        for dates in 1, 1, _TRIAL_DATES:  # The first lap warms up, and the second is overhead.
            start = time.perf_counter()
            ensemble(pixels[:dates], np.ones(dates), (slice(0, side), slice(0, side)))
            laps.append(time.perf_counter() - start)
    each = max((laps[2] - laps[1]) / (_TRIAL_DATES - 1), laps[2] / _TRIAL_DATES / 2)
    return each / side**2, device
