"""`prepare`: convert a cube to reflectance, with one time step for each acquisition."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from xchm.core.grid import Grid
from xchm.core.validation import SIMULATED
from xchm.imagery.acquisitions import Acquisition
from xchm.imagery.cube import MARK, Cube, inspect_cube
from xchm.imagery.layer_sources import stac_layer
from xchm.imagery.sentinel2 import BANDS

_STANDARD_NAMES = {
    "L1C": "toa_bidirectional_reflectance",
    "L2A": "surface_bidirectional_reflectance",
}


def prepare(
    data: xr.Dataset | xr.DataArray,
    *,
    items: Any = None,
    offset: int | Sequence[int] | np.ndarray | xr.DataArray | None = None,
    level: str | None = None,
) -> xr.Dataset:
    """Convert a Sentinel-2 cube from any loader to reflectance, with one time step per pass.

    ``fit`` and ``predict`` do this themselves. Call it to look at the imagery that they use, or to
    state an offset or a product level that they refuse to guess. A cube on Dask stays lazy.

    Parameters
    ----------
    data : xarray.Dataset or xarray.DataArray
        This is the imagery, with a time dimension and bands named like "B04" or "red".
    items : iterable of pystac.Item or dict, default None
        Give the STAC items that the cube came from, if its loader dropped their metadata.
    offset : int or sequence of int, default None
        This digital number, 0 or 1000, is subtracted from the files' values. Give one number, or
        one for each time step. Any offset that stackstac applied is undone first. By default, the
        offset is found from the metadata or from dark pixels.
    level : {"L1C", "L2A"}, default None
        This is the product level. By default, it is found from the metadata or from the layers.

    Returns
    -------
    xarray.Dataset
        Each band is a float32 variable, with NaN where it is missing. Cloud layers are kept. All
        variables are (time, y, x) and north up, with a CRS and coordinates at the pixel centres.

    Examples
    --------
    >>> list(cube[["B08", "B04"]].rename(B04="red").chm.prepare())
    ['B04', 'B08']
    """
    return prepare_cube(inspect_cube(data, items, offset, level))


def prepare_cube(cube: Cube) -> xr.Dataset:
    """Convert a checked cube to the Dataset that `prepare` returns."""
    facts = {"processing_level": cube.level, SIMULATED: int(cube.simulated), **cube.provenance}
    layers = {name: _prepared_layer(cube, name) for name in cube.layers}
    return prepared_dataset(layers, cube.acquisitions, cube.grid, facts)


def prepared_dataset(
    layers: Mapping[str, xr.Variable],
    acquisitions: Sequence[Acquisition],
    grid: Grid,
    facts: Mapping[str, Any],
) -> xr.Dataset:
    """Give merged layers their coordinates and attributes. Empty facts are left out."""
    facts = {key: value for key, value in facts.items() if value}
    coords: dict[str, Any] = {
        "time": [found.time for found in acquisitions],
        **grid.coords(),
        MARK: ((), np.int8(1), facts),
    }
    covers = np.array([found.cloud_cover for found in acquisitions])
    if np.isfinite(covers).any():
        coords["eo:cloud_cover"] = ("time", covers)
    standard_name = _STANDARD_NAMES[facts["processing_level"]]
    band_attrs: dict[str, Any] = {"standard_name": standard_name, "units": "1"}
    band_attrs["nodata"] = np.nan  # Or rioxarray would fill the gaps of a merge with zeros.
    variables = {}
    for name, layer in layers.items():
        kept = {key: layer.attrs[key] for key in ("long_name", "nodata") if key in layer.attrs}
        attrs = (band_attrs if name in BANDS else kept) | {"grid_mapping": "spatial_ref"}
        variables[name] = xr.Variable(layer.dims, layer.data, attrs)
    return xr.Dataset(variables, coords, dict(facts))


def _prepared_layer(cube: Cube, name: str) -> xr.Variable:
    """Mosaic the time steps of each acquisition. A layer on Dask stays lazy."""
    layer = cube.layers[name]
    groups = [list(found.steps) for found in cube.acquisitions]
    already_merged = groups == [[i] for i in range(len(layer))]
    if already_merged and stac_layer(layer) and not cube.radiometry.offset.any():
        return layer
    if name in BANDS:
        merge = partial(cube.radiometry.mosaic_band, name)
        layers, dtype = [layer], np.dtype(np.float32)
    else:
        merge = partial(cube.radiometry.mosaic_clouds, cube.bands[0])
        layers, dtype = [layer, cube.layers[cube.bands[0]]], layer.dtype
    if layer.chunks is None:
        result = np.empty((len(groups), *cube.grid.shape), dtype)
        for i, steps in enumerate(groups):
            result[i] = merge(steps, *(source[steps].values for source in layers))
        return xr.Variable(layer.dims, result, layer.attrs)

    import dask.array as da
    from dask.base import tokenize

    order, sizes = np.concatenate(groups), tuple(map(len, groups))
    arrays = [source.data[order].rechunk({0: sizes}, method="tasks") for source in layers]
    # The name enters a map's identity. By default it would depend on the names in our code.
    facts = name, cube.bands[0], cube.radiometry.as_plain_data(), groups
    key = f"xchm-prepare-{tokenize(*facts, [array.name for array in arrays])}"
    chunks, meta = ((1,) * len(groups), *arrays[0].chunks[1:]), np.empty((0, 0, 0), dtype)
    merge_block = partial(_merge_block, merge, groups)
    lazy = da.map_blocks(merge_block, *arrays, chunks=chunks, meta=meta, name=key)
    return xr.Variable(layer.dims, lazy, layer.attrs)


def _merge_block(
    merge: Callable[..., np.ndarray],
    groups: list[list[int]],
    *blocks: np.ndarray,
    block_id: Any = None,
) -> np.ndarray:
    return merge(groups[block_id[0]], *blocks)[None]
