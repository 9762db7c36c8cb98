"""Any reference on a cube's grid."""

from dataclasses import fields
from typing import Any

import numpy as np
import xarray as xr

from xchm.errors import CubeError, XchmError
from xchm.grid import located
from xchm.grid.lazy import is_large, lazily
from xchm.reference.labels import Labels
from xchm.reference.opening import Reference, open_labels
from xchm.reference.reading import Reading

KEYWORDS = frozenset(field.name for field in fields(Reading)) - {"as_stated"}


def rasterize(
    data: xr.Dataset | xr.DataArray, /, reference: Reference, **reading: Any
) -> xr.DataArray:
    """The labels that ``fit`` would train on, on the grid of a cube, a map or any raster.

    Pixels without a label are NaN. On a grid of over 4096² pixels, the result is lazy.

    Parameters
    ----------
    reference
        A raster, a LAS or LAZ point cloud, a GEDI L2A granule or a table of points, in any CRS:
        a path, a folder, a pattern, an open object, or a list of them.
    target : str, default "height"
        The quantity's name.
    units : str
        What the reference is in, if it doesn't say. Heights are converted to metres.
    aggregate : str, default "mean"
        How values within a pixel combine: "mean", "max", "median" or a percentile, as "p95".
    ceiling : float
        Pixels above it are dropped as outliers. The paper uses 40 m in Switzerland.
    crs
        The reference's CRS, if it doesn't say.
    column, layer : str
        A table's column of values, and its sheet or layer, where that is not obvious.
    cell : float
        Point clouds: the metres a side over which the highest point is taken, before
        ``aggregate``. By default from 0.5 to 5, by the density.
    rh : int, default 98
        GEDI: the relative height.
    sensitivity : float, default 0.9
        GEDI: the lowest that is kept.
    power_beams, night : bool, default False
        GEDI: keep only such shots.
    slack : float
        The labels' position error in metres, which training allows for. 10 for GEDI, else 0.

    Examples
    --------
    >>> import pandas as pd
    >>> plots = pd.DataFrame({"x": [380_045], "y": [5_429_995], "Height (ft)": [100]})
    >>> labels = cube.chm.rasterize(plots)
    >>> int(labels.count()), round(float(labels.max()), 2), labels.units
    (1, 30.48, 'm')
    """
    check_keywords(reading, KEYWORDS)
    how = Reading(**reading)
    _, grid, flips = located(data, "cube", CubeError)
    labels = open_labels(reference, grid, how)
    values = lazily(labels.read, grid.shape) if is_large(grid.shape) else _whole(labels)
    stated = {
        "units": labels.units,
        "aggregate": how.aggregate,
        "cell": labels.cell,
        "rh": labels.rh,
    }
    attrs = {key: value for key, value in stated.items() if value is not None}
    return grid.raster(values, flips, how.target, attrs)


def check_keywords(given: dict[str, Any], known: frozenset[str]) -> None:
    if unknown := sorted(given.keys() - known):
        raise XchmError(
            f"The keyword {unknown[0]}= is unknown. There are {', '.join(sorted(known))}."
        )


def _whole(labels: Labels) -> np.ndarray:
    values = np.full(labels.grid.shape, np.nan, np.float32)
    for window, part in labels.tiles():
        values[window] = part
    return values
