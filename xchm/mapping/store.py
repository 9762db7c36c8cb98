"""Maps in Zarr."""

from __future__ import annotations

import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import xarray as xr

from xchm.errors import XchmError
from xchm.files import is_taken, public_name, staged
from xchm.grid import north_up
from xchm.mapping.describe import MAP_FORMAT
from xchm.mapping.predict import TILE
from xchm.options import OPTIONS


def to_zarr(
    data: xr.Dataset | xr.DataArray, store: str | os.PathLike[str], *, overwrite: bool = False
) -> None:
    """Compute a map into a Zarr folder that xarray, rioxarray and GDAL open with its CRS.

    The folder appears only when the map is whole. ``overwrite`` replaces an earlier Zarr store,
    and never any other folder.
    """
    from tqdm.dask import TqdmCallback

    if not isinstance(store, str | os.PathLike) or "://" in os.fspath(store):
        raise XchmError("to_zarr writes to a folder. Pass its path, and copy it to a bucket later.")
    path = Path(store).expanduser()
    if is_taken(path) and not any((path / name).exists() for name in (".zgroup", "zarr.json")):
        raise FileExistsError(f"{store} already exists and is no Zarr store. Choose another name.")
    if isinstance(data, xr.DataArray):
        data = data.to_dataset(name=data.name or "values")
    storable = _storable(data)
    progress: Any = (
        TqdmCallback(desc="Mapping", unit="task") if OPTIONS["progress"] else nullcontext()
    )
    with staged(store, overwrite) as draft, progress:
        storable.to_zarr(draft, zarr_format=2, consolidated=True)


def _storable(data: xr.Dataset) -> xr.Dataset:
    try:
        turned, grid, flips = north_up(data)
    except ValueError as error:
        raise XchmError(f"The map {error}") from None
    if grid.crs is None:
        raise XchmError("The map has no CRS. Set it with .rio.write_crs('EPSG:...').")
    data = turned.isel(flips)
    # Slicing leaves the transform stale and the chunks ragged, and parallel writes to ragged
    # chunks lose pixels.
    data = data.drop_encoding().assign_coords(grid.coords(flips)).transpose(..., "y", "x")
    for name, variable in data.data_vars.items():
        if {"x", "y"} <= set(variable.dims):
            sizes = variable.chunksizes or dict.fromkeys("yx", (TILE,))
            variable = variable.chunk({dim: max(sizes.get(dim, (1,))) for dim in variable.dims})
            # GDAL reads the CRS from _CRS.
            variable.attrs.update(grid_mapping="spatial_ref", _CRS={"wkt": grid.crs.to_wkt()})
            data[name] = variable
    return data


def open_map(store: str | os.PathLike[str]) -> xr.Dataset:
    """Open a stored map lazily."""
    try:
        data = xr.open_zarr(store)
    except FileNotFoundError:
        raise XchmError(f"No map at {public_name(store)}. Pass a folder from to_zarr().") from None
    if data.attrs.get("xchm_format", MAP_FORMAT) != MAP_FORMAT:
        raise XchmError(
            f"The map has format {data.attrs['xchm_format']!r}, and this xchm reads {MAP_FORMAT}. "
            "Upgrade xchm."
        )
    for variable in data.data_vars.values():
        variable.attrs.pop("_CRS", None)  # NetCDF and GeoTIFF writers can't store a dict.
    return data
