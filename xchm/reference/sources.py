"""Any reference on a cube's grid."""

import glob
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import fields, replace
from pathlib import Path
from typing import Any
from zipfile import BadZipFile

import numpy as np
import pandas as pd
import xarray as xr

from xchm.core.display import notice
from xchm.core.files import open_file, public_name, suffix_of, user_path, zip_members
from xchm.core.geometry import VECTORS, is_hidden, vector_files
from xchm.core.georeference import require_grid
from xchm.core.grid import Bounds, Grid
from xchm.core.raster_files import is_large, lazy_array
from xchm.core.validation import check_keywords
from xchm.errors import CubeError, LabelError, list_some
from xchm.reference.gedi import read_granule
from xchm.reference.labels import LabelOptions, Labels
from xchm.reference.las import open_point_clouds
from xchm.reference.lidar import lidar_labels
from xchm.reference.point_tables import read_points
from xchm.reference.points import Points, point_labels
from xchm.reference.rasters import open_raster, raster_labels, raster_tables
from xchm.reference.spreadsheets import SHEETS, TEXTS

KEYWORDS = frozenset(field.name for field in fields(LabelOptions)) - {"as_stated"}

# A path, a folder, a pattern, an open object, or a list of these.
Reference = Any

_SUFFIXES = {
    "rasters": (".tif", ".tiff", ".img", ".asc", ".jp2", ".nc", ".zarr", ".xyz"),
    "point clouds": (".las", ".laz"),
    "GEDI granules": (".h5", ".hdf5"),
    "tables": (*SHEETS, *TEXTS, *VECTORS, ".zip"),
}
_LIBRARIES = {"rasterio": "rasters", "laspy": "point clouds", "h5py": "GEDI granules"}
# The first line of an ASCII grid, or of gridded XYZ without a header.
_GRID_TEXT = re.compile(
    rb"\s*(ncols\s|(-?\d+(\.\d*)?[ \t,;]+){2}-?\d+(\.\d*)?\s*\n)", re.IGNORECASE
)


def rasterize(
    data: xr.Dataset | xr.DataArray, /, reference: Reference, **label_options: Any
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
    check_keywords(label_options, KEYWORDS)
    how = LabelOptions(**label_options)
    _, grid, flips = require_grid(data, "cube", CubeError)
    labels = grid_labels(reference, grid, how)
    values = lazy_array(labels.read, grid.shape) if is_large(grid.shape) else _whole(labels)
    stated = {
        "units": labels.units,
        "aggregate": how.aggregate,
        "cell": labels.cell,
        "rh": labels.rh,
    }
    attrs = {key: value for key, value in stated.items() if value is not None}
    return grid.raster(values, flips, how.target, attrs)


def _whole(labels: Labels) -> np.ndarray:
    values = np.full(labels.grid.shape, np.nan, np.float32)
    for window, part in labels.tiles():
        values[window] = part
    return values


def grid_labels(reference: Reference, grid: Grid, label_options: LabelOptions) -> Labels:
    kind, parts = _classify(reference, label_options.layer)
    if kind == "rasters":
        labels = raster_labels(
            [open_raster(part, label_options, grid) for part in parts], grid, label_options
        )
    elif kind == "point clouds":
        labels = lidar_labels(open_point_clouds(parts, label_options), grid, label_options)
    else:
        labels = point_labels(_points(kind, parts, label_options, grid), grid, label_options)
    slack = labels.slack if label_options.slack is None else label_options.slack
    return replace(labels, ceiling=label_options.ceiling, slack=slack)


def lonlat_bounds(reference: Reference, label_options: LabelOptions) -> Bounds:
    from rasterio.warp import transform_bounds

    kind, parts = _classify(reference, label_options.layer)
    found: list[Any]
    if kind == "rasters":
        found = [open_raster(part, label_options, None).grid for part in parts]
    elif kind == "point clouds":
        found = open_point_clouds(parts, label_options)
    elif kind == "tables":
        found = [points for points in _points(kind, parts, label_options, None) if len(points.x)]
    else:
        raise LabelError("GEDI granules circle the globe. Name the region with bbox= or geometry=.")
    if not found or any(part.crs is None for part in found):
        raise LabelError("The reference has no points or no CRS. Name the region with bbox=.")
    edges = np.array([transform_bounds(part.crs, "EPSG:4326", *part.bounds) for part in found])
    return edges[:, 0].min(), edges[:, 1].min(), edges[:, 2].max(), edges[:, 3].max()


def _points(
    kind: str, parts: Sequence[Any], label_options: LabelOptions, grid: Grid | None
) -> Iterator[Points]:
    for part in parts:
        yield from (read_points if kind == "tables" else read_granule)(part, label_options, grid)


def _classify(reference: Reference, layer: str | None) -> tuple[str, list[Any]]:
    listed = reference if isinstance(reference, list | tuple) else [reference]
    parts = [part for entry in listed for part in _expand(entry, layer)]
    kinds = sorted({_kind(part, layer) for part in parts})
    if len(kinds) != 1:
        raise LabelError(
            f"A reference holds one kind of data, and this holds {' and '.join(kinds) or 'none'}. "
            "Pass a pattern such as 'lidar/*.laz', or give xchm.fit() each kind as its own site."
        )
    return kinds[0], parts


def _expand(entry: Any, layer: str | None) -> list[Any]:
    if not isinstance(entry, str | os.PathLike):
        return [entry]
    name = user_path(entry).rstrip("/")
    path = Path(name)
    if path.is_dir() and not _kind_by_suffix(name):
        files = _data_files(str(file) for file in path.rglob("*") if not file.is_dir())
    elif "://" in name or path.exists() or not glob.has_magic(name):
        files = _unzipped(name)
    else:
        return _data_files(glob.iglob(name, recursive=True))  # noqa: PTH207
    tables = {file for file in files if _kind(file, layer) == "tables"}
    if not 0 < len(tables) < len(files):
        return files
    notice(
        f"These are taken for the tiles' index or notes, and not used: "
        f"{list_some(sorted(tables), 3)}."
    )
    return [file for file in files if file not in tables]


def _data_files(names: Iterable[str]) -> list[str]:
    files = sorted(name for name in names if _kind_by_suffix(name) and not is_hidden(name))
    return [member for name in files for member in _unzipped(name)]


def _unzipped(name: str) -> list[str]:
    """Give a zip file's data files, at any depth. One of vector files stays whole, for layer=."""
    if suffix_of(name) != ".zip" or not Path(name).is_file():
        return [name]
    try:
        members = zip_members(name)
    except BadZipFile as error:
        raise LabelError(f"Can't open {public_name(name)} ({error}). Copy it again.") from None
    files = _data_files(members)
    only_tables = all(_kind(file, None) == "tables" for file in files)
    return [name] if only_tables and vector_files(members) else files


def _kind_by_suffix(name: str) -> str | None:
    return next((kind for kind, ends in _SUFFIXES.items() if suffix_of(name) in ends), None)


def _holds_raster(name: str, layer: str | None) -> bool:
    """Text files and GeoPackages may hold either rasters or points."""
    if suffix_of(name) in TEXTS:
        with suppress(OSError), open_file(name) as file:
            return bool(_GRID_TEXT.match(file.read(200)))
    elif suffix_of(name) == ".gpkg" and (tables := raster_tables(name)):
        import pyogrio
        from pyogrio.errors import DataSourceError

        with suppress(DataSourceError):
            layers = dict(pyogrio.list_layers(name).tolist())
            has_points = any("Point" in str(kind) for kind in layers.values())
            return layer not in layers and (layer in tables or not has_points)
        return True
    return False


def _kind(part: Any, layer: str | None) -> str:
    if isinstance(part, str):
        return "rasters" if _holds_raster(part, layer) else _kind_by_suffix(part) or "rasters"
    if isinstance(part, xr.DataArray | xr.Dataset | pd.DataFrame):
        return "tables" if isinstance(part, pd.DataFrame) else "rasters"
    if kind := _LIBRARIES.get(type(part).__module__.partition(".")[0]):
        return kind
    raise LabelError(
        "A reference is a raster, a point cloud, GEDI shots or a table of points, as a path or an "
        f"open object; got {type(part).__name__}."
    )
