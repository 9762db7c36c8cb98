"""Find the grid and the CRS of an xarray object, whichever library loaded it."""

from contextlib import suppress
from dataclasses import replace
from itertools import chain
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import xarray as xr

from xchm.core.grid import Grid
from xchm.errors import XchmError

if TYPE_CHECKING:
    from pyproj import CRS


_AXES = {"x": ("x", "lon", "longitude", "easting"), "y": ("y", "lat", "latitude", "northing")}
# A bare 0 or NaN is the value of a grid mapping, not an EPSG code.
_NOT_A_CRS = "None", "", "0", "1", "nan", "0.0"
_CRS_ATTRIBUTES = (
    *("crs", "proj:code", "proj:epsg", "proj:wkt2", "epsg", "EPSG", "CRS", "crs_wkt"),
    *("spatial_ref", "horizontal_CRS_code"),
)


def north_up[Raster: (xr.Dataset, xr.DataArray)](
    raster: Raster,
) -> tuple[Raster, Grid, dict[str, slice]]:
    """Turn a raster north up. Give it with its grid, and the indexers that turn it back.

    An error is a plain ``ValueError`` that completes the sentence "The cube ...", so that the
    caller can say which input is meant.
    """
    raster = raster.rename(_axis_names(raster))
    flips = {
        axis: slice(None, None, -1)
        for axis, sign in (("x", 1), ("y", -1))
        if sign * (float(raster[axis][-1]) - float(raster[axis][0])) < 0
    }
    raster = raster.isel(flips)
    x, y = (raster[axis].values.astype(np.float64) for axis in "xy")
    width, height = _spacing(x, "x"), _spacing(y, "y")
    width = width or height or _stated_width(raster)
    if not width:
        raise ValueError("is one pixel of unknown size. Set it with .rio.write_transform().")
    height = height or width
    grid = Grid(_crs_of(raster), x, y, width, height)
    if _has_corner_coordinates(raster, grid):
        grid = replace(grid, x=x + width / 2, y=y - height / 2)
    return raster, grid, flips


def require_grid(
    data: Any, name: str, kind: type[XchmError] = XchmError
) -> tuple[Any, Grid, dict[str, slice]]:
    """Call `north_up`, and also require a CRS. Errors are of this ``kind``, and use ``name``."""
    if not isinstance(data, xr.Dataset | xr.DataArray):
        raise kind(
            f"The {name} must be an xarray object; got {type(data).__name__}. Open it first."
        )
    try:
        turned, grid, flips = north_up(data)  # type: ignore[type-var]
    except ValueError as error:
        raise kind(f"The {name} {error}") from None
    if grid.crs is None:
        raise kind(f"The {name} has no CRS. Set it with .rio.write_crs('EPSG:...').")
    return turned, grid, flips


def named_crs(crs: CRS) -> CRS:
    """Recover a well-known CRS that a program wrote as a local one, keeping only its name."""
    from pyproj import CRS
    from pyproj.exceptions import CRSError

    if crs.is_engineering:
        with suppress(CRSError):
            if (found := CRS(crs.name)).name == crs.name and found.is_projected:
                return found
    return crs


def _axis_names(raster: xr.Dataset | xr.DataArray) -> dict[Any, str]:
    """Give the renaming that calls the two spatial dimensions x and y."""
    names = {}
    for axis, aliases in _AXES.items():
        found = [dim for dim in raster.dims if str(dim).lower() in aliases]
        if len(found) != 1 or found[0] not in raster.coords:
            raise ValueError(
                f"has no {axis} dimension with coordinates; its dimensions are "
                f"{list(raster.dims)}. Name it with .rename() and .assign_coords()."
            )
        if not raster.sizes[found[0]]:
            raise ValueError(
                f"is empty along {axis}. Check the bounds and the order of the slice that cut it."
            )
        if found[0] != axis:
            names[found[0]] = axis
    return names


def _spacing(centres: np.ndarray, axis: str) -> float:
    """Give the distance between pixel centres, or 0 if there is only one."""
    if len(centres) == 1:
        return 0.0
    step = (centres[-1] - centres[0]) / (len(centres) - 1)
    # A tenth of a pixel allows for coordinates that were stored as float32.
    if not np.abs(centres - centres[0] - step * np.arange(len(centres))).max() < abs(step) / 10:
        raise ValueError(
            f"has unevenly spaced {axis} coordinates. Sort it with .sortby(), and mask with "
            ".where() without dropping rows or columns."
        )
    return float(abs(step))


def _crs_of(raster: xr.Dataset | xr.DataArray) -> CRS | None:
    from pyproj import CRS
    from pyproj.exceptions import CRSError

    parts = with_variables(raster)
    try:
        # A grid mapping comes first: reprojection leaves the other hints stale.
        if (mapping := _grid_mapping(raster)) is not None:
            return named_crs(CRS.from_cf(mapping))
        coords = {name: raster.coords[name] for name in _CRS_ATTRIBUTES if name in raster.coords}
        scalars = {name: coord.item() for name, coord in coords.items() if not coord.ndim}
        hints = [scalars.get("epsg")]
        for name in _CRS_ATTRIBUTES:
            hints += [*(part.attrs.get(name) for part in parts), scalars.get(name)]
        stated = next((hint for hint in hints if str(hint) not in _NOT_A_CRS), None)
        if isinstance(stated, Real):
            stated = int(float(stated))
        return None if stated is None else named_crs(CRS.from_user_input(stated))
    except CRSError as error:
        raise ValueError(f"has a CRS that can't be read ({error}). Use .rio.write_crs().") from None


def with_variables(raster: xr.Dataset | xr.DataArray) -> list[Any]:
    """List a raster and, if it is a Dataset, its variables. Any of them may hold metadata."""
    return [raster, *raster.data_vars.values()] if isinstance(raster, xr.Dataset) else [raster]


def _grid_mapping(raster: xr.Dataset | xr.DataArray) -> dict[str, Any] | None:
    variables = raster.variables if isinstance(raster, xr.Dataset) else raster.coords
    named = ((part.attrs | part.encoding).get("grid_mapping") for part in with_variables(raster))
    for name in chain(named, ("spatial_ref", "crs")):
        attrs = variables[name].attrs if name in variables else {}
        if attrs.keys() & {"crs_wkt", "spatial_ref", "grid_mapping_name"}:
            return dict(attrs)
    return None


def _loader_transform(raster: xr.Dataset | xr.DataArray) -> tuple[float, ...] | None:
    """Read stackstac's transform. After slicing it is stale, but still shows the pixel edges."""
    for part in with_variables(raster):
        transform = part.attrs.get("transform")
        if transform is not None and not isinstance(transform, str):
            return tuple(transform)
    return None


def _stated_width(raster: xr.Dataset | xr.DataArray) -> float:
    if terms := str((_grid_mapping(raster) or {}).get("GeoTransform", "")).split():
        return abs(float(terms[1]))
    return abs((_loader_transform(raster) or (0.0,))[0])


def _has_corner_coordinates(raster: xr.Dataset | xr.DataArray, grid: Grid) -> bool:
    """Say whether the coordinates are the pixels' top left corners, as stackstac's default is."""
    size = grid.pixel_width, grid.pixel_height
    if transform := _loader_transform(raster):
        width, _, west, _, _, north = transform[:6]
    elif "epsg" in raster.coords and grid.crs == raster.coords["epsg"].item():
        width, west, north = size[0], 0, 0  # Its attributes are gone, but it snaps to whole pixels.
    else:
        return False
    pixels = np.divide([grid.x[0] - west, grid.y[0] - north], size)
    return bool(np.isclose(size[0], width) and np.abs(pixels - pixels.round()).max() < 0.01)
