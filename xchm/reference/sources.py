"""Turn any reference into labels on a grid, through the label source that can read it.

A reference is first expanded into its parts: the files in a folder, a pattern or a zip file, or
the objects in a list. The registered source that accepts those parts then reads them.
"""

import glob
import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import fields, replace
from pathlib import Path
from typing import Any, Protocol, runtime_checkable
from zipfile import BadZipFile

import numpy as np
import xarray as xr

from xchm.core.display import notice
from xchm.core.files import public_name, suffix_of, user_path, zip_members
from xchm.core.geometry import is_hidden, vector_files
from xchm.core.georeference import require_grid
from xchm.core.grid import Bounds, Grid
from xchm.core.raster_files import is_large, lazy_array
from xchm.errors import CubeError, LabelError, XchmError, list_some
from xchm.reference.gedi import GediSource
from xchm.reference.labels import LabelOptions, Labels
from xchm.reference.lidar import LidarSource
from xchm.reference.point_tables import TableSource
from xchm.reference.rasters import RasterSource

KEYWORDS = frozenset(field.name for field in fields(LabelOptions)) - {"as_stated", "called"}

# The last is asked first. So rasters can claim those text files and GeoPackages that hold a grid.
_BUILT_IN: dict[str, LabelSource] = {
    "tables": TableSource(),
    "GEDI granules": GediSource(),
    "point clouds": LidarSource(),
    "rasters": RasterSource(),
}
SOURCES = dict(_BUILT_IN)

# A path, a folder, a pattern, an open object, or a list of these.
Reference = Any


def rasterize(
    data: xr.Dataset | xr.DataArray,
    /,
    reference: Reference,
    *,
    target: str = "height",
    units: str | None = None,
    aggregate: str = "mean",
    ceiling: float | None = None,
    crs: Any = None,
    column: str | None = None,
    layer: str | None = None,
    cell: float | None = None,
    rh: int | None = None,
    sensitivity: float = 0.9,
    power_beams: bool = False,
    night: bool = False,
    slack: float | None = None,
) -> xr.DataArray:
    """Put a reference on a grid, to show the labels that `fit` would train on.

    Parameters
    ----------
    data : Dataset or DataArray
        A cube, a map or any raster. Only its grid is used.
    reference : path, open object or list
        A raster, a LAS or LAZ point cloud, a GEDI L2A granule or a table of points, in any CRS.
        A path may name a file, a folder or a pattern. `register_label_source` adds other kinds.
    target : str, default "height"
        The name of the quantity.
    units : str, default None
        The units of the reference, if it does not state them. Heights are converted to metres.
    aggregate : str, default "mean"
        How the values within a pixel are combined: "mean", "max", "median", or a percentile such
        as "p95".
    ceiling : float, default None
        Labels above this value are dropped as outliers. The paper uses 40 m in Switzerland.
    crs : str, int or CRS, default None
        The CRS of the reference. It overrides the CRS that the reference states.
    column : str, default None
        The column of a table that holds the values. By default it is found by its name.
    layer : str, default None
        The sheet or layer to read, if the file has several.
    cell : float, default None
        For a point cloud, the side in metres of the cells whose highest points ``aggregate``
        combines. By default it is from 0.5 to 5, depending on the density of the points.
    rh : int, default None
        For GEDI, the percentile of relative height. By default it is 98, or the only one that a
        table has.
    sensitivity : float, default 0.9
        For GEDI, shots with a lower sensitivity are dropped.
    power_beams : bool, default False
        For GEDI, whether to keep only the shots of the full-power beams.
    night : bool, default False
        For GEDI, whether to keep only the shots that were taken at night.
    slack : float, default None
        The error of the labels' positions in metres, which training allows for. By default it is
        10 for GEDI, and 0 for all others.

    Returns
    -------
    DataArray
        The labels, with NaN where a pixel has none. They are lazy on a grid of over 4096² pixels.

    Examples
    --------
    >>> import pandas as pd
    >>> plots = pd.DataFrame({"x": [380_045], "y": [5_429_995], "Height (ft)": [100]})
    >>> labels = cube.chm.rasterize(plots)
    >>> int(labels.count()), round(float(labels.max()), 2), labels.units
    (1, 30.48, 'm')
    """
    options = LabelOptions(**LabelOptions.given_in(locals()))
    _, grid, flips = require_grid(data, "cube", CubeError)
    labels = grid_labels(reference, grid, options)
    values = lazy_array(labels.read, grid.shape) if is_large(grid.shape) else labels.read_all()
    stated = {"units": labels.units, "cell": labels.cell, "rh": labels.rh}
    attrs = {key: value for key, value in stated.items() if value is not None}
    return grid.raster(values, flips, options.target, {"aggregate": options.aggregate} | attrs)


@runtime_checkable
class LabelSource(Protocol):
    """A reader for one kind of reference. It needs no base class, only these three members.

    ``options`` names the keywords of `rasterize` that the source uses, besides ``target``,
    ``units``, ``aggregate``, ``ceiling`` and ``slack``, which apply to every source.

    A source may also have a method ``extents(parts, options)``, which returns objects with
    ``bounds`` and a ``crs``. The command line then finds the area of the imagery by itself.
    """

    @property
    def options(self) -> Collection[str]: ...

    def accepts(self, part: Any, options: LabelOptions, /) -> bool:
        """Say whether this source reads a part of a reference: an object, or a path as a string."""

    def read(self, parts: Sequence[Any], grid: Grid, options: LabelOptions, /) -> Reference:
        """Return the data within ``grid.bounds`` in ``grid.crs``, as any other reference."""


def register_label_source(name: str, source: LabelSource) -> None:
    """Add a kind of reference, which every function that takes a reference can then read.

    The source that was registered last is asked first whether it accepts a reference. Options of
    the source's own are attributes of the reference object that the user passes.

    Parameters
    ----------
    name : str
        The name of this kind of data in messages. A source of yours with this name is replaced.
    source : LabelSource
        An object with ``options``, ``accepts(part, options)`` and ``read(parts, grid, options)``.
        ``read`` returns any other reference, in any CRS: a DataFrame of points, a DataArray, or
        the paths of files that it has downloaded. xchm checks, converts and grids the values.

    Returns
    -------
    None

    Examples
    --------
    >>> import pandas as pd
    >>> class Mast:
    ...     options = ()
    ...     def accepts(self, part, options):
    ...         return isinstance(part, str) and part == "our mast"
    ...     def read(self, parts, grid, options):
    ...         return pd.DataFrame({"x": [380_045], "y": [5_429_995], "height": [31]})
    >>> register_label_source("masts", Mast())
    >>> float(cube.chm.rasterize("our mast").max())
    31.0
    """
    if name in _BUILT_IN:
        raise XchmError(f"xchm has its own label source called {name!r}. Choose another name.")
    if isinstance(source, type) or not isinstance(source, LabelSource):
        raise XchmError(f"Pass an object with options, accepts() and read(); got {source!r}.")
    if unknown := sorted(set(source.options) - KEYWORDS):
        raise XchmError(
            f"The options {unknown} are not among {', '.join(sorted(KEYWORDS))}. Make a source's "
            "own options attributes of its reference object."
        )
    SOURCES.pop(name, None)
    SOURCES[name] = source


def grid_labels(reference: Reference, grid: Grid, options: LabelOptions) -> Labels:
    """Read a reference onto a grid. What one source returns is read by the next that accepts it."""
    sources = dict(SOURCES)
    while not isinstance(reference, Labels):
        name, parts = _find_source(reference, options, sources)
        source = sources.pop(name)  # It may accept what it returns, and must not read that again.
        options = options.restricted_to(source.options)
        reference = source.read(parts, grid, options)
    slack = reference.slack if options.slack is None else options.slack
    return replace(reference, ceiling=options.ceiling, slack=slack)


def lonlat_bounds(reference: Reference, options: LabelOptions) -> Bounds:
    """Find the longitudes and latitudes that a reference spans."""
    from rasterio.warp import transform_bounds

    name, parts = _find_source(reference, options, SOURCES)
    if not (extents := getattr(SOURCES[name], "extents", None)):
        raise LabelError(f"{name} can span the globe. Name the region with bbox= or geometry=.")
    found = extents(parts, options)
    if not found or any(part.crs is None for part in found):
        raise LabelError("The reference has no points or no CRS. Name the region with bbox=.")
    edges = np.array([transform_bounds(part.crs, "EPSG:4326", *part.bounds) for part in found])
    return edges[:, 0].min(), edges[:, 1].min(), edges[:, 2].max(), edges[:, 3].max()


def _find_source(
    reference: Reference, options: LabelOptions, sources: Mapping[str, LabelSource]
) -> tuple[str, list[Any]]:
    """Return the name of the one source that reads a reference, and the reference's parts."""
    listed = reference if isinstance(reference, list | tuple) else [reference]
    parts = [part for entry in listed for part in _expand(entry, options)]
    names = sorted({_source_of(part, options, sources) for part in parts})
    if len(names) != 1:
        raise LabelError(
            f"A reference holds one kind of data, and this holds {' and '.join(names) or 'none'}. "
            "Pass a pattern such as 'lidar/*.laz', or give xchm.fit() each kind as its own site."
        )
    return names[0], parts


def _source_of(
    part: Any, options: LabelOptions, sources: Mapping[str, LabelSource] = SOURCES
) -> str:
    """Name the source that accepts one part of a reference."""
    for name in reversed(list(sources)):
        if sources[name].accepts(part, options):
            return name
    if isinstance(part, str):
        return "rasters"  # GDAL reads many more formats than we list.
    raise LabelError(
        "A reference is a raster, a point cloud, GEDI shots or a table of points, as a path or an "
        f"open object; got {type(part).__name__}."
    )


def _expand(entry: Any, options: LabelOptions) -> list[Any]:
    """List the data files in a folder, a pattern or a zip file. Anything else is one part."""
    if not isinstance(entry, str | os.PathLike):
        return [entry]
    name = user_path(entry).rstrip("/")
    path = Path(name)
    if path.is_dir() and not _is_data(name, options):
        files = _data_files((str(file) for file in path.rglob("*") if not file.is_dir()), options)
    elif "://" in name or path.exists() or not glob.has_magic(name):
        files = _unzipped(name, options)
    else:
        return _data_files(glob.iglob(name, recursive=True), options)  # noqa: PTH207
    tables = {file for file in files if _source_of(file, options) == "tables"}
    if not 0 < len(tables) < len(files):
        return files
    unused = list_some(sorted(tables), 3)
    notice(f"These are taken for the tiles' index or notes, and not used: {unused}.")
    return [file for file in files if file not in tables]


def _data_files(names: Iterable[str], options: LabelOptions) -> list[str]:
    files = sorted(name for name in names if not is_hidden(name) and _is_data(name, options))
    return [member for name in files for member in _unzipped(name, options)]


def _is_data(name: str, options: LabelOptions) -> bool:
    return any(source.accepts(name, options) for source in SOURCES.values())


def _unzipped(name: str, options: LabelOptions) -> list[str]:
    """List a zip file's data files, at any depth. A zip of vector files stays whole, for layer=."""
    if suffix_of(name) != ".zip" or not Path(name).is_file():
        return [name]
    try:
        members = zip_members(name)
    except BadZipFile as error:
        raise LabelError(f"Can't open {public_name(name)} ({error}). Copy it again.") from None
    files, any_layer = _data_files(members, options), replace(options, layer=None)
    only_tables = all(_source_of(file, any_layer) == "tables" for file in files)
    return [name] if only_tables and vector_files(members) else files
