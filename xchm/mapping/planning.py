"""What a map will cost, before it is made."""

import os
import time
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

import numpy as np
import xarray as xr

from xchm.grid import window_shape
from xchm.mapping.devices import borrowed
from xchm.mapping.graph import Job
from xchm.mapping.predict import check_job
from xchm.mapping.running import thread_count
from xchm.mapping.tile import load_ensemble
from xchm.model import Model

_TRIAL_DATES, _TRIAL_SIDE = 4, 128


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
        from xchm.imagery.stac.survey import survey

        slots, size = survey(archive, recipe, [(tile.period, tile.window) for tile in tiles])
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


def _seconds_a_pixel_and_date(job: Job) -> tuple[float, str]:
    from xchm.networks.devices import choose_device

    laps = []
    with borrowed(job.device) as name:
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
