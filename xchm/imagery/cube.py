"""Check a user's cube, and work out what it holds, without reading its pixels in full."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from xchm.core.georeference import north_up
from xchm.core.grid import MOST_STRETCH, Grid, stretch
from xchm.core.validation import LANDSCAPE, SIMULATED
from xchm.errors import CubeError
from xchm.imagery.acquisitions import (
    Acquisition,
    ItemMetadata,
    merge_acquisitions,
    metadata_from_cube,
    metadata_from_items,
)
from xchm.imagery.radiometry import Radiometry, infer_radiometry
from xchm.imagery.sentinel2 import BANDS, find_layers, looks_like_landsat

# A scalar coordinate that marks a prepared cube: it outlives operations that drop attributes.
MARK = "xchm_prepared"
_SEARCH_FACTS = "stac_source", "stac_collection", "stac_items", "skipped_items", "skipped_causes"
_PROVENANCE = (*_SEARCH_FACTS, LANDSCAPE)
_LEVELS = ("L1C", "L2A")


@dataclass(frozen=True, eq=False)
class Cube:
    """A checked cube of Sentinel-2 imagery, whose pixels are not yet read.

    ``layers`` hold the user's own values as (time, y, x), turned north up. ``flips`` turns a result
    back to the user's directions. ``radiometry`` converts the values to reflectance.
    """

    layers: Mapping[str, xr.Variable]
    radiometry: Radiometry
    acquisitions: Sequence[Acquisition]
    grid: Grid
    flips: dict[str, slice]
    level: str
    simulated: bool
    provenance: Mapping[str, str]

    @property
    def bands(self) -> list[str]:
        return [name for name in self.layers if name in BANDS]

    @property
    def resolution(self) -> float:
        return self.grid.pixel_width

    def has_resolution(self, metres: float) -> bool:
        """Say whether the pixels have this size, within the 3% that reprojection may change it."""
        return bool(np.isclose(self.resolution, metres, rtol=0.03))


def inspect_cube(
    data: xr.Dataset | xr.DataArray, items: Any = None, offset: Any = None, level: str | None = None
) -> Cube:
    """Check everything that can be checked, reading at most a small sample of pixels."""
    if not isinstance(data, xr.Dataset | xr.DataArray):
        raise CubeError(f"A cube is an xarray Dataset or DataArray; got {type(data).__name__}.")
    try:
        data, grid, flips = north_up(data)  # type: ignore[type-var]
    except ValueError as error:
        raise CubeError(f"The cube {error}") from None
    _check_metres(grid)
    found = find_layers(_with_time_axis(data))
    layers = _as_series(found)
    first = next(iter(found.values()))
    attrs = {**(data[MARK].attrs if MARK in data.coords else {}), **first.attrs, **data.attrs}
    metadata = (
        metadata_from_cube(first, attrs) if items is None else metadata_from_items(first, items)
    )
    all_metadata = [meta for step in metadata for meta in step]
    _check_mission(layers, grid, all_metadata, attrs)
    level = infer_level(level, all_metadata, attrs, layers)
    from_stackstac = "epsg" in first.coords or "id" in first.coords
    origin = "stackstac" if from_stackstac else None
    if MARK in data.coords:
        origin = "prepared"
    times = first["time"].values
    ids = " ".join(meta.id for meta in all_metadata if meta.id)
    known = attrs | {"stac_items": ids or attrs.get("stac_items")}
    return Cube(
        layers=layers,
        radiometry=infer_radiometry(layers, times, metadata, offset, origin),
        acquisitions=merge_acquisitions(times, metadata),
        grid=grid,
        flips=flips,
        level=level,
        simulated=bool(attrs.get(SIMULATED)) or any(meta.simulated for meta in all_metadata),
        provenance={key: str(known[key]) for key in _PROVENANCE if known.get(key)},
    )


def infer_level(
    level: str | None,
    metadata: Sequence[ItemMetadata],
    attrs: Mapping[str, Any],
    layers: Collection[str],
) -> str:
    """Give "L1C" or "L2A", from the argument, the items, the attributes or the layers."""
    named = {meta.level for meta in metadata if meta.level}
    if len(named) > 1:
        raise CubeError("The cube mixes L1C and L2A items. Load one product level.")
    if level is not None:
        level = str(level).upper()
        if level not in _LEVELS:
            raise CubeError(f"level= must be 'L1C' or 'L2A'; got {level!r}.")
        if named - {level}:
            raise CubeError(f"level={level!r}, but the items are {named.pop()}. Leave level= out.")
        return level
    stated = str(attrs.get("processing_level")).upper()
    hints = [
        *named,
        *(name for name in _LEVELS if name[1:] in stated),
        *(name for name, layer in (("L1C", "B10"), ("L2A", "SCL")) if layer in layers),
    ]
    if not hints:
        raise CubeError(
            "Can't tell the cube's product level. Call .chm.prepare(level='L2A') for surface "
            "reflectance or level='L1C' for top of atmosphere, or pass its STAC items as items=. "
            "open_stac takes level= too."
        )
    return hints[0]


def _check_metres(grid: Grid) -> None:
    """Refuse a grid whose pixels are not squares in true metres."""
    if grid.crs is None:
        raise CubeError("The cube has no CRS. Set it with .rio.write_crs('EPSG:...').")
    fix = "Load it in UTM, or use .rio.reproject(cube.rio.estimate_utm_crs(), resolution=10)."
    unit = grid.crs.axis_info[0].unit_name
    if not grid.crs.is_projected or grid.crs.axis_info[0].unit_conversion_factor != 1:
        raise CubeError(f"The cube's CRS, {grid.crs.name}, counts in {unit}s, not metres. {fix}")
    if grid.pixel_width < 0.1:
        raise CubeError(
            f"The cube's pixels are {grid.pixel_width:.2g} wide, which looks like degrees, but its "
            f"CRS, {grid.crs.name}, is in metres. Set the true CRS with .rio.write_crs(). {fix}"
        )
    if not np.isclose(grid.pixel_width, grid.pixel_height, rtol=0.01):
        size = f"{grid.pixel_width:g} by {grid.pixel_height:g} m"
        raise CubeError(f"The cube's pixels are {size}, not square. {fix}")
    factor = stretch(grid.crs, grid.x.mean(), grid.y.mean())
    if MOST_STRETCH < abs(factor - 1) < np.inf:
        raise CubeError(f"{grid.crs.name} stretches metres by {factor:.2f} here. {fix}")


def _with_time_axis(data: xr.Dataset | xr.DataArray) -> xr.Dataset | xr.DataArray:
    """Give the data with a dimension called time, whose values are dates in UTC."""
    name = next((name for name in ("time", "t", "date") if name in data.coords), None)
    if name is None:
        raise CubeError(
            f"The cube has no 'time' coordinate; its dimensions are {list(data.dims)}. "
            "Add the dates with .assign_coords(time=...) or .expand_dims(time=...)."
        )
    if name != "time":
        data = data.rename({name: "time"})
    if not data["time"].ndim:
        data = data.expand_dims("time")
    elif data["time"].dims != ("time",):
        data = data.swap_dims({data["time"].dims[0]: "time"})
    values = data["time"].to_index()
    times = pd.to_datetime(values.astype(str), utc=True, format="ISO8601", errors="coerce")
    if values.dtype.kind in "iuf" or not len(values) or times.hasnans:
        raise CubeError(
            f"The cube's times must be dates, at least one; got {list(values[:3])}. "
            "Check the selection, or set them with .assign_coords(time=...)."
        )
    return data.assign_coords(time=times.tz_localize(None).as_unit("ns"))


def _as_series(found: Mapping[str, xr.DataArray]) -> dict[str, xr.Variable]:
    """Give each layer as (time, y, x). If any is on Dask, all get the same chunks."""
    dims = ("time", "y", "x")
    if wrong := {name: layer.dims for name, layer in found.items() if set(layer.dims) != set(dims)}:
        raise CubeError(
            f"Each band needs the dimensions {dims}; got {wrong}. Use .isel() or .drop_vars()."
        )
    layers = {name: layer.variable.transpose(*dims) for name, layer in found.items()}
    if any(layer.chunks for layer in layers.values()):
        unified = xr.Dataset(layers).unify_chunks()
        unified = unified.chunk(unified.chunksizes)
        return {name: unified.variables[name] for name in layers}
    return layers


def _check_mission(
    layers: Collection[str], grid: Grid, metadata: Sequence[ItemMetadata], attrs: Mapping[str, Any]
) -> None:
    """Refuse a cube that looks like Landsat, unless its metadata says that it is Sentinel-2."""
    stated = "sentinel" in str(attrs.get("platform")).lower() or "processing_level" in attrs
    if stated or "SCL" in layers or any(meta.level for meta in metadata):
        return
    if looks_like_landsat(layers, grid.pixel_width):
        raise CubeError(
            f"The cube has 30 m pixels and the bands {' '.join(layers)}, as Landsat has, whose "
            "bands are other wavelengths. Load Sentinel-2 instead. If this is Sentinel-2, say so "
            "with .assign_attrs(platform='sentinel-2')."
        )
