"""A simulated cube and its true height."""

from typing import Any, Literal

import numpy as np
import xarray as xr

from xchm.errors import XchmError
from xchm.grid import Grid
from xchm.imagery.bands import BANDS
from xchm.imagery.coding import SCALE
from xchm.imagery.metadata import LANDSCAPE, SIMULATED
from xchm.imagery.prepare import prepare
from xchm.sample.landscape import FIELD, PIXEL, WATER, make_landscape
from xchm.sample.optics import observe

_WEST, _NORTH, _EPSG = 380_040, 5_430_000, 32633
_MOST_VALUES = 200_000_000


def forest(
    size: int | tuple[int, int] = 128,
    dates: int = 12,
    seed: int = 0,
    *,
    level: Literal["L1C", "L2A"] = "L2A",
    year: int = 2023,
    felled: Any = False,
) -> tuple[xr.Dataset, xr.DataArray]:
    """Simulate stands on hills through a year of seasons, snow, clouds and shadows.

    Returns a prepared cube of 10 m pixels and the true height. ``seed`` fixes the landscape;
    another ``year`` shows it in other weather, and with the trees ``felled`` where that mask says.
    L2A has 12 bands and ``SCL``; L1C has 13 and ``cloud_probability``. A model trained on it is
    refused on real imagery.

    Examples
    --------
    >>> cube, height = forest(size=24, dates=4)
    >>> dict(cube.sizes), height.units
    ({'time': 4, 'y': 24, 'x': 24}, 'm')
    """
    from pyproj import CRS

    rows, columns = np.broadcast_to(size, 2).tolist()
    if min(rows, columns) < 1 or not 1 <= dates <= 365:
        raise XchmError(f"size must be positive and dates from 1 to 365; got {size} and {dates}.")
    if rows * columns * max(dates, 4) > _MOST_VALUES:
        raise XchmError(
            f"A simulated scene is held in memory, up to {_MOST_VALUES:,} pixels × dates; got "
            f"{rows:,} by {columns:,} px and {dates} dates. Choose a smaller size."
        )
    land = make_landscape(np.random.default_rng(seed), (rows, columns))
    land.height[...] = np.where(felled, land.height.clip(max=0.3), land.height)
    land.cover[np.logical_and(felled, land.cover != WATER)] = FIELD
    weather = np.random.default_rng([seed, year])
    days = ((np.arange(dates) + 0.5) * 365 / dates).astype(int)
    numbers = np.empty((len(BANDS), dates, rows, columns), np.uint16)
    opacity, classes = np.empty((2, dates, rows, columns), np.uint8)
    for i, day in enumerate(days):
        image, cloud, classes[i] = observe(land, day, level, weather)
        numbers[:, i], opacity[i] = np.rint(image * SCALE).clip(min=1), np.rint(cloud * 100)
    layers: dict[str, np.ndarray] = dict(zip(BANDS, numbers, strict=True))
    if level == "L2A":
        del layers["B10"]
    layers |= {"SCL": classes} if level == "L2A" else {"cloud_probability": opacity}

    x, y = _WEST + PIXEL * (np.arange(columns) + 0.5), _NORTH - PIXEL * (np.arange(rows) + 0.5)
    place = Grid(CRS.from_epsg(_EPSG), x, y, PIXEL, PIXEL).coords()
    when: dict[str, Any] = {
        "time": np.datetime64(f"{year}-01-01T10:00", "ns") + days.astype("timedelta64[D]"),
        "eo:cloud_cover": ("time", 100 * (opacity > 15).mean((1, 2))),
    }
    variables = {name: (("time", "y", "x"), values) for name, values in layers.items()}
    facts = {SIMULATED: 1, LANDSCAPE: f"{rows} by {columns} px, seed {seed}"}
    cube = prepare(xr.Dataset(variables, when | place, facts), offset=0, level=level)
    attrs = {"long_name": "simulated canopy height", "units": "m", "grid_mapping": "spatial_ref"}
    height = xr.DataArray(land.height, place, ("y", "x"), "height", attrs | {SIMULATED: 1})
    return cube.assign_attrs(title="Simulated Sentinel-2 time series"), height
