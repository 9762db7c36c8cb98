"""Make a lazy map from a cube and a model, or say what it would cost."""

import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, Literal, Protocol, runtime_checkable

import numpy as np
import xarray as xr

from xchm.core.parallel import thread_count
from xchm.core.validation import check_choice
from xchm.core.windows import window_shape
from xchm.errors import CubeError, XchmError
from xchm.imagery.cube import Cube, inspect_cube
from xchm.imagery.sensors import Covariate, InputReader, describe_channels, open_covariate
from xchm.imagery.slots import Ranking, rank_acquisitions, split_periods
from xchm.mapping.attributes import build_map, map_variables
from xchm.mapping.graph import MapJob, lazy_layers, tile_shape
from xchm.mapping.scheduling import assign_device, check_device
from xchm.mapping.tile import VARIANCES, Predictor
from xchm.model.model import Model, find_any_model, find_model
from xchm.model.spec import Spec
from xchm.networks.inputs import InputTile

_TRIAL_DATES, _TRIAL_SIDE = 4, 128


@runtime_checkable
class OrthophotoModel(Protocol):
    """A model of drone plots, which makes its own map."""

    def map_orthophoto(
        self, data: Any, bands: Sequence[str] | None, device: str | None, chunks: Any
    ) -> xr.Dataset: ...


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
    data : xarray.Dataset, xarray.DataArray, str or path
        A Sentinel-2 cube. A model from `fit_plots` takes an orthophoto or its path.
    model : Model, str or path, optional
        A model, or its path or URL. The default is the one that ``xchm.set_options(model=...)``
        or ``$XCHM_MODEL`` names.
    precision : {"auto", "exact"}, default "auto"
        "auto" trims the halo and may use 16-bit arithmetic, as far as ``fit`` measured that the
        model tolerates. "exact" uses true float32 and the full halo.
    device : str, optional
        "cpu", "cuda" or "cuda:1". By default, each worker uses a GPU if it has one.
    period : {"year", "all"}, optional
        A cube longer than a year needs this. "year" maps each calendar year, and "all" fills one
        year's slots from all years.
    chunks : int or (int, int), optional
        The size of the map's tiles in pixels. The default is 512, or less to keep every core busy.
    bands : list of str, optional
        The bands of an orthophoto that doesn't name them, as for `fit_plots`.

    Returns
    -------
    xarray.Dataset
        The target (such as ``height``), ``variance``, its parts ``aleatoric`` and ``epistemic``,
        ``n_obs`` and ``unfamiliar``, on the cube's grid. A pixel with too few observations is
        NaN. The pixels of an orthophoto's map are an eighth of a plot wide. With several targets,
        each has its own ``<target>_variance``.

    Examples
    --------
    >>> list(cube.chm.predict(model))
    ['height', 'variance', 'aleatoric', 'epistemic', 'n_obs', 'unfamiliar']
    """
    _check_running(precision, device)
    model = find_any_model(model)
    if isinstance(model, OrthophotoModel):
        if period is not None:
            raise XchmError("period= is for Sentinel-2 series, and this model maps an orthophoto.")
        return model.map_orthophoto(data, bands, device, chunks)
    if bands is not None:
        raise XchmError("bands= is for orthophotos. A cube's bands go by their variables' names.")

    job = _check_job(data, model, precision, device, period, chunks)
    variables = map_variables(model.spec.targets, VARIANCES, ("n_obs", "unfamiliar"))
    layers = lazy_layers(job, {name: variable.dtype for name, variable in variables.items()})
    return build_map(
        layers,
        variables,
        model,
        job.cube.grid,
        _provenance(job),
        source="simulated Sentinel-2 time series"
        if job.cube.simulated
        else "Sentinel-2 time series",
        simulated=job.cube.simulated,
        flips=job.cube.flips,
        years=job.years,
    )


def _check_running(precision: str, device: str | None) -> None:
    check_choice("precision", precision, ("auto", "exact"))
    check_device(device)


def _check_job(
    data: Any, model: Model, precision: str, device: str | None, period: str | None, chunks: Any
) -> MapJob:
    """Check everything that needs no pixels, so that a wrong call fails now."""
    cube, spec, exact = inspect_cube(data), model.spec, precision == "exact"
    check_match(cube, spec)
    periods = split_periods(cube.acquisitions, period)
    rankings = {year: rank_acquisitions(found, spec.slots) for year, found in periods.items()}
    check_coverage(cube, spec, list(rankings.values()))
    shape = tile_shape(cube.grid.shape, chunks)
    reader = InputReader(cube, spec.bands, spec.slots, rankings, open_covariates(cube, spec))
    predictor = Predictor(model, model.network_factory(), spec.tolerates_half and not exact)
    years = [year for year in periods if year is not None]
    return MapJob(cube, reader, predictor, years, shape, exact, device)


def check_match(cube: Cube, spec: Spec) -> None:
    """Refuse a cube that is unlike those that the model was trained on."""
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


def check_coverage(cube: Cube, spec: Spec, rankings: Sequence[Ranking]) -> None:
    """Refuse a cube with fewer dates than the model was validated on."""
    filled = max(sum(map(bool, ranking)) for ranking in rankings)
    if filled < spec.min_slots:
        raise CubeError(
            f"The cube's {len(cube.acquisitions)} dates fill {filled} of the model's "
            f"{len(spec.slots)} slots in the year, and it was validated down to {spec.min_slots}. "
            f"Load more dates between day {spec.slots[0][0]} and day {spec.slots[-1][1]} of the "
            "year, or fit a model on this season."
        )


def open_covariates(cube: Cube, spec: Spec) -> list[Covariate]:
    """Open the model's other inputs on the cube's grid, and check that they are as in training."""
    covariates = []
    for group in spec.inputs[1:]:
        found = open_covariate(group.sensor, cube, group.slots or spec.slots)
        if set(group.channels) <= set(found.channels):
            found = replace(found, data=found.data[list(group.channels)])
        wanted = describe_channels(group.channels, group.units, bool(group.slots))
        if found.description != wanted:
            raise CubeError(
                f"The model was trained on {wanted} from {group.sensor}, which now gives "
                f"{found.description}. Register the sensor that it was trained with."
            )
        covariates.append(replace(found, transform=group.transform))
    return covariates


def _provenance(job: MapJob) -> dict[str, Any]:
    cube, spec = job.cube, job.predictor.model.spec
    ranked = {steps for ranking in job.reader.rankings for slot in ranking for steps in slot}
    dates = (str(found.time)[:10] for found in cube.acquisitions if found.steps in ranked)
    return {
        "references": "Alagialoglou et al. 2022, doi:10.1109/TGRS.2022.3171407",
        "time_coverage_start": f"{str(cube.acquisitions[0].time)[:19]}Z",
        "time_coverage_end": f"{str(cube.acquisitions[-1].time)[:19]}Z",
        "model_architecture": spec.architecture,
        "model_members": spec.members,
        "precision": "exact" if job.exact else "auto",
        "inputs": " ".join(group.name for group in spec.inputs),
        "processing_level": cube.level,
        "dates": " ".join(dates),
        **cube.provenance,
    }


@dataclass(frozen=True)
class Plan:
    """What a map will cost. ``seconds`` is for computing alone, on cores like this machine's."""

    tiles: int
    tiles_with_imagery: int
    tile_shape: tuple[int, int]
    bytes_to_read: int
    seconds: float
    threads: int
    device: str

    def __repr__(self) -> str:
        from dask.utils import format_bytes

        threads = "1 thread" if self.threads == 1 else f"{self.threads} threads"
        hardware = f"{threads} like this machine's" if self.device == "cpu" else "one GPU"
        return (
            f"Tiles: {self.tiles:,} of {self.tile_shape[0]} by {self.tile_shape[1]} px, "
            f"{self.tiles_with_imagery:,} with imagery\n"
            f"Bytes to read: about {format_bytes(self.bytes_to_read)}\n"
            f"Estimated time: {timedelta(seconds=round(self.seconds))} on {hardware}, if reading "
            "keeps up"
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
    """Estimate the tiles, bytes and time that ``predict`` would take with the same arguments.

    It reads one file's header for each band, and times the model here for a moment.

    Parameters
    ----------
    data : xarray.Dataset or xarray.DataArray
        A Sentinel-2 cube.
    model : Model, str or path, optional
        The model, as for `predict`.
    precision : {"auto", "exact"}, default "auto"
        The arithmetic and the halo, as for `predict`.
    device : str, optional
        The device that is timed, as for `predict`.
    period : {"year", "all"}, optional
        How a cube longer than a year is mapped, as for `predict`.
    chunks : int or (int, int), optional
        The size of the map's tiles in pixels.

    Returns
    -------
    Plan
        It has ``tiles``, ``tiles_with_imagery``, ``tile_shape``, ``bytes_to_read`` (of Sentinel-2)
        and ``seconds``, and it prints as a short summary.

    Examples
    --------
    >>> cube.chm.plan(model, chunks=24).tiles
    4
    """
    _check_running(precision, device)
    model = find_model(model)
    job = _check_job(data, model, precision, device, period, chunks)
    tiles, optical = [tile for _, tile in job.tiles()], job.reader.optical
    if optical.archive:
        from xchm.imagery.stac.archive import estimate_download

        windows = [(tile.period, tile.window) for tile in tiles]
        slots, size = estimate_download(optical.archive, optical.plan, windows)
    else:
        slots = np.array([len(tile.dates.optical) for tile in tiles])
        ranked = (steps for ranking in job.reader.rankings for slot in ranking for steps in slot)
        size = sum(map(len, ranked)) * sum(job.cube.layers[b][0].nbytes for b in model.spec.bands)
    slots = np.where(slots >= model.spec.min_slots, slots, 0)
    # The halo shrinks from date to date, so about half of it is computed.
    pixels = [
        np.prod(np.minimum(np.add(window_shape(t.keep), t.halo), window_shape(t.window)))
        for t in tiles
    ]
    speed, chosen = _seconds_per_pixel_and_date(job)
    busy, threads = int(np.count_nonzero(slots)), thread_count() if chosen == "cpu" else 1
    seconds = speed * float(slots @ pixels) / max(min(threads, busy), 1)
    return Plan(len(tiles), busy, job.tile_shape, int(size), seconds, threads, chosen)


def _seconds_per_pixel_and_date(job: MapJob) -> tuple[float, str]:
    """Time the ensemble on a plain tile, and name the device that ran it."""
    from xchm.engines.devices import choose_device

    laps = []
    with assign_device(job.device) as name:
        device = str(choose_device(name))
        side = _TRIAL_SIDE if device == "cpu" else max(job.tile_shape)
        arrays = [
            np.full((_TRIAL_DATES, len(group.channels), side, side), 500, np.int16)
            for group in job.predictor.model.spec.inputs
        ]
        tile = InputTile.from_stored(arrays, np.ones(_TRIAL_DATES))
        ensemble = job.predictor.ensemble(device)
        for dates in 1, 1, _TRIAL_DATES:
            start = time.perf_counter()
            ensemble(tile.on_dates(slice(dates)), (slice(0, side), slice(0, side)))
            laps.append(time.perf_counter() - start)
    _warm_up, one_date, all_dates = laps
    each = max((all_dates - one_date) / (_TRIAL_DATES - 1), all_dates / _TRIAL_DATES / 2)
    return each / side**2, device
