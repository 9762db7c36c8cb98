"""Tell what kind of reference the user has given, and open it."""

import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from xchm.errors import LabelError
from xchm.files import user_path
from xchm.grid import Bounds, Grid
from xchm.reference.clouds import cloud_labels
from xchm.reference.gedi import read_granule
from xchm.reference.labels import Labels
from xchm.reference.las import open_cloud
from xchm.reference.mosaic import raster_labels
from xchm.reference.points import Points, point_labels
from xchm.reference.raster import open_raster
from xchm.reference.reading import Reading
from xchm.reference.survey import VECTORS, read_points
from xchm.reference.tables import SHEETS, TEXTS

# A path, a folder, a pattern, an open object, or a list of these.
Reference = Any

_SUFFIXES = {
    "rasters": (".tif", ".tiff", ".img", ".asc", ".jp2", ".nc", ".zarr"),
    "point clouds": (".las", ".laz"),
    "GEDI granules": (".h5", ".hdf5"),
    "tables": SHEETS + TEXTS + VECTORS,
}
_LIBRARIES = {"rasterio": "rasters", "laspy": "point clouds", "h5py": "GEDI granules"}


def open_labels(reference: Reference, grid: Grid, reading: Reading) -> Labels:
    kind, parts = _classify(reference)
    if kind == "rasters":
        labels = raster_labels([open_raster(part, reading, grid) for part in parts], grid, reading)
    elif kind == "point clouds":
        labels = cloud_labels([open_cloud(part, reading) for part in parts], grid, reading)
    else:
        labels = point_labels(_points(kind, parts, reading, grid), grid, reading)
    slack = labels.slack if reading.slack is None else reading.slack
    return replace(labels, ceiling=reading.ceiling, slack=slack)


def lonlat_bounds(reference: Reference, reading: Reading) -> Bounds:
    from rasterio.warp import transform_bounds

    kind, parts = _classify(reference)
    found: list[Any]
    if kind == "rasters":
        found = [open_raster(part, reading, None).grid for part in parts]
    elif kind == "point clouds":
        found = [open_cloud(part, reading) for part in parts]
    elif kind == "tables":
        found = [points for points in _points(kind, parts, reading, None) if len(points.x)]
    else:
        raise LabelError("GEDI granules circle the globe. Name the region with bbox= or geometry=.")
    if not found or any(part.crs is None for part in found):
        raise LabelError("The reference has no points or no CRS. Name the region with bbox=.")
    edges = np.array([transform_bounds(part.crs, "EPSG:4326", *part.bounds) for part in found])
    return edges[:, 0].min(), edges[:, 1].min(), edges[:, 2].max(), edges[:, 3].max()


def _points(
    kind: str, parts: Sequence[Any], reading: Reading, grid: Grid | None
) -> Iterator[Points]:
    for part in parts:
        yield from (
            [read_points(part, reading)] if kind == "tables" else read_granule(part, reading, grid)
        )


def _classify(reference: Reference) -> tuple[str, list[Any]]:
    listed = reference if isinstance(reference, list | tuple) else [reference]
    parts = [part for entry in listed for part in _expand(entry)]
    kinds = sorted({_kind(part) for part in parts})
    if len(kinds) != 1:
        raise LabelError(
            f"A reference holds one kind of data, and this holds {' and '.join(kinds) or 'none'}. "
            "Pass a pattern such as 'lidar/*.laz', or give xchm.fit() each kind as its own site."
        )
    return kinds[0], parts


def _expand(entry: Any) -> list[Any]:
    if not isinstance(entry, str | os.PathLike):
        return [entry]
    name = user_path(entry).rstrip("/")
    path = Path(name)
    if path.is_dir() and not _kind_by_suffix(name):
        files = _data_files(str(file) for file in path.rglob("*") if not file.is_dir())
        # Tiles often come with an index or notes.
        return [file for file in files if _kind(file) != "tables"] or files
    if "://" in name or path.exists() or not glob.has_magic(name):
        return [name]
    return _data_files(glob.iglob(name, recursive=True))  # noqa: PTH207


def _data_files(names: Iterator[str]) -> list[str]:
    hidden = ".", "~$"  # Left by macOS and Excel.
    return sorted(n for n in names if _kind_by_suffix(n) and not Path(n).name.startswith(hidden))


def _kind_by_suffix(name: str) -> str | None:
    return next((kind for kind, ends in _SUFFIXES.items() if name.lower().endswith(ends)), None)


def _kind(part: Any) -> str:
    if isinstance(part, str):
        return _kind_by_suffix(part) or "rasters"
    if isinstance(part, xr.DataArray | xr.Dataset | pd.DataFrame):
        return "tables" if isinstance(part, pd.DataFrame) else "rasters"
    if kind := _LIBRARIES.get(type(part).__module__.partition(".")[0]):
        return kind
    raise LabelError(
        "A reference is a raster, a point cloud, GEDI shots or a table of points, as a path or an "
        f"open object; got {type(part).__name__}."
    )
