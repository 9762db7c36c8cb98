"""Read all of a model's inputs: the Sentinel-2 cube, and covariates from other sensors.

Each sensor gives one group of channels. A group with dates fills its slots from its own
acquisitions, and all groups then share one axis of dates.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd
import xarray as xr

from xchm.core.georeference import require_grid
from xchm.core.windows import Window
from xchm.errors import CubeError, XchmError
from xchm.imagery.acquisitions import Acquisition
from xchm.imagery.cube import Cube
from xchm.imagery.readers import TileReader
from xchm.imagery.slots import YEAR, Ranking, Slot, filled_days, rank_acquisitions
from xchm.networks.inputs import TRANSFORMS, Transform


class Sensor(Protocol):
    """A source of covariates. `register_sensor` describes its two parts."""

    transform: Transform

    def open(self, like: xr.Dataset) -> xr.Dataset: ...


_SENSORS: dict[str, Sensor] = {}


def register_sensor(name: str, sensor: Sensor) -> None:
    """Make a source of further inputs available as ``fit(..., covariates=[name])``.

    A model that was trained with it opens it by itself, so register it again in each program
    that uses the stored model.

    Parameters
    ----------
    name : str
        The name that model files store.
    sensor : object
        Its method ``open(like)`` gets a Dataset with the cube's ``x``, ``y``, ``time`` and CRS.
        It returns a Dataset on that grid, lazy or not, with one variable for each channel and
        NaN where it is missing. The dimensions are (y, x), or (time, y, x) with the sensor's own
        dates. Its attribute ``transform`` is "linear", or "log" for positive values that span
        orders of magnitude.

    Examples
    --------
    >>> class Northing:
    ...     transform = "linear"
    ...
    ...     def open(self, like):
    ...         return like.assign(northing=like.y + 0 * like.x)
    >>> xchm.register_sensor("northing", Northing())
    >>> fitted = cube.chm.fit(height, covariates=["northing"], members=1, max_steps=2)
    >>> [group.name for group in fitted.spec.inputs]
    ['sentinel-2', 'northing']
    """
    if not isinstance(name, str) or name.split() != [name] or name == "sentinel-2":
        raise XchmError(f"{name!r:.80} can't name a sensor. Use one word other than 'sentinel-2'.")
    if getattr(sensor, "transform", None) not in TRANSFORMS or not hasattr(sensor, "open"):
        raise XchmError(
            f"A sensor needs a method open(like), and a transform from {list(TRANSFORMS)}."
        )
    _SENSORS[name] = sensor


@dataclass(frozen=True, eq=False)
class Covariate:
    """A sensor's data on a cube's grid, north up. A static one has no ``slots``."""

    name: str
    transform: Transform
    slots: tuple[Slot, ...]
    data: xr.Dataset

    @property
    def channels(self) -> tuple[str, ...]:
        return tuple(map(str, self.data))

    @property
    def units(self) -> str | None:
        stated = (str(layer.attrs.get("units", "")) for layer in self.data.values())
        return " ".join(stated).strip() or None

    @property
    def description(self) -> str:
        """All that must agree between the sites of a fit, and between a fit and a map."""
        return describe_channels(self.channels, self.units, bool(self.slots))

    def ranking(self, year: int | None) -> dict[Slot, list[int]]:
        """Rank its time steps for each slot that has any, in one year or in all."""
        steps = enumerate(self.data["time"].values)
        found = [Acquisition(time, (step,), np.nan) for step, time in steps]
        found = [one for one in found if year in (None, pd.Timestamp(one.time).year)]
        if not (found and any(ranking := rank_acquisitions(found, self.slots))):
            raise CubeError(
                f"The covariate {self.name} has no date in the model's slots"
                f"{f' in {year}' if year else ''}. Load a period that it covers."
            )
        pairs = zip(self.slots, ranking, strict=True)
        return {slot: [step for (step,) in ranked] for slot, ranked in pairs if ranked}


def describe_channels(channels: Sequence[str], units: str | None, has_dates: bool) -> str:
    kind = "time series" if has_dates else "static layer"
    return f"a {kind} of {', '.join(channels)} in {units or 'unstated units'}"


def open_covariate(name: str, cube: Cube, slots: tuple[Slot, ...]) -> Covariate:
    """Ask a registered sensor for the cube's area and period, and check what it gives."""
    if name not in _SENSORS:
        raise CubeError(
            f"The covariate {name!r:.80} is not one of the registered sensors, {list(_SENSORS)}. "
            "Call xchm.register_sensor() first."
        )
    times = [found.time for found in cube.acquisitions]
    like = xr.Dataset(coords={**cube.grid.coords(), "time": times})
    data, grid, _ = require_grid(_SENSORS[name].open(like), f"covariate {name}", CubeError)
    if isinstance(data, xr.DataArray):
        data = data.to_dataset(name=data.name or name)
    dims = {frozenset(layer.dims) for layer in data.values()}
    has_dates = dims == {frozenset(("time", "y", "x"))} and data["time"].dtype.kind == "M"
    if not (has_dates or dims == {frozenset("yx")}):
        raise CubeError(
            f"The covariate {name} gives {sorted(map(sorted, dims)) or 'no variable'}. Give one "
            "variable for each channel, all on (y, x), or all on (time, y, x) with dates as time."
        )
    if not grid.matches(cube.grid):
        raise CubeError(
            f"The covariate {name} must lie on the cube's grid. Use .rio.reproject_match(like)."
        )
    data = xr.decode_cf(data)  # This turns a declared nodata value into NaN.
    if not has_dates:
        data, slots = data.drop_vars("time", errors="ignore").expand_dims("time"), ()
    return Covariate(name, _SENSORS[name].transform, slots, data.transpose("time", "y", "x"))


class DateAxis(NamedTuple):
    """The dates of one period, which are the slots that any group fills.

    ``optical`` are the dates that Sentinel-2 fills. ``steps`` has for each covariate and date the
    time steps, from the best to the worst.
    """

    days: np.ndarray
    optical: list[int]
    steps: list[list[list[int]]]

    def align_optical(self, optical: np.ndarray) -> np.ndarray:
        """Put Sentinel-2's (slot, band, y, x) on this axis."""
        if len(optical) == len(self.days):
            return optical
        aligned = np.zeros((len(self.days), *optical.shape[1:]), optical.dtype)
        aligned[self.optical] = optical
        return aligned

    def align_covariates(self, covariates: Sequence[np.ndarray]) -> list[np.ndarray]:
        """Put each covariate's (step, channel, y, x) on this axis."""
        return list(map(_composite, covariates, self.steps, strict=True))


def _composite(values: np.ndarray, steps: list[list[int]]) -> np.ndarray:
    """Give each pixel, on each date, its best step that has all channels."""
    dates = np.full((len(steps), *values.shape[1:]), np.nan, np.float32)
    for date, ranked in zip(dates, steps, strict=True):
        for step in reversed(ranked):
            np.copyto(date, values[step], where=np.isfinite(values[step]).all(0))
    return dates


class InputReader:
    """Reads windows of all groups. ``rankings`` are the cube's, by year or under None."""

    def __init__(
        self,
        cube: Cube,
        bands: Sequence[str],
        slots: Sequence[Slot],
        rankings: Mapping[int | None, Ranking],
        covariates: Sequence[Covariate] = (),
    ) -> None:
        self.bands, self.rankings, self.covariates = bands, list(rankings.values()), covariates
        self.optical = TileReader(cube, bands, self.rankings)
        self.axes: list[DateAxis] = []
        self.arrays: list[list[Any]] = []  # For each period, each covariate's steps in Dask.
        for year, ranking in rankings.items():
            self._add_period(year, [s for s, ranked in zip(slots, ranking, strict=True) if ranked])

    def _add_period(self, year: int | None, filled: list[Slot]) -> None:
        import dask.array as da

        rankings = [found.ranking(year) if found.slots else {} for found in self.covariates]
        dates = list(dict.fromkeys([*filled, *(slot for ranking in rankings for slot in ranking)]))
        if dates != filled:
            start = next(found.slots[0][0] for found in self.covariates if found.slots)
            dates.sort(key=lambda slot: (slot[0] - start) % YEAR)
        arrays, steps = [], []
        for covariate, ranking in zip(self.covariates, rankings, strict=True):
            ranked = [ranking.get(slot, []) for slot in dates] if covariate.slots else [[0]]
            used = sorted({step for some in ranked for step in some})
            channels = [layer.chunk().data[used] for layer in covariate.data.values()]
            arrays.append(da.stack(channels, 1).astype(np.float32))
            steps.append([[used.index(step) for step in some] for some in ranked])
        days = filled_days([[(0,)]] * len(dates), dates) if dates else np.empty(0)
        self.axes.append(DateAxis(days, [dates.index(slot) for slot in filled], steps))
        self.arrays.append(arrays)

    def covariate_nodes(self, period: int, window: Window, graph: dict[Any, Any]) -> list[Any]:
        """Add tasks that cut a window from ``arrays`` to a graph, and give their results."""
        from dask.task_spec import TaskRef

        nodes = []
        for array in self.arrays[period]:
            block = array[:, :, *window].rechunk(-1)
            for name in block.dask.layers.keys() - array.dask.layers.keys():
                graph.update(block.dask.layers[name])
            nodes.append(TaskRef((block.name, 0, 0, 0, 0)))
        return nodes

    def read_optical(self, period: int, windows: Sequence[Window]) -> list[np.ndarray]:
        """Read Sentinel-2 now, and give each window's (date, band, y, x)."""
        return list(map(self.axes[period].align_optical, self.optical.read(period, windows)))

    def read_covariates(self, period: int, window: Window) -> list[np.ndarray]:
        """Read now, and give each covariate's (date, channel, y, x)."""
        blocks = [array[:, :, *window].compute() for array in self.arrays[period]]
        return self.axes[period].align_covariates(blocks)
