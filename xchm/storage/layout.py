"""How a Dataset is laid out in Zarr: its small files, and the chunks of each tile."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
import xarray as xr

from xchm.core.georeference import require_grid
from xchm.core.windows import STRIP, TILE
from xchm.errors import XchmError
from xchm.mapping.attributes import without_plots
from xchm.mapping.graph import lasting_name

TileIndex = tuple[int, int]


def storable_map(data: xr.Dataset | xr.DataArray) -> xr.Dataset:
    """Give the map the dimensions (..., y, x), and a transform that slicing has not left stale."""
    if "xchm_table" in getattr(data, "attrs", {}):
        raise XchmError("This is a table, not a map. Store it with xarray's own .to_zarr().")
    if isinstance(data, xr.DataArray):
        data = data.to_dataset(name=data.name or "values")
    turned, grid, flips = require_grid(data, "map")
    named = data if {"y", "x"} <= set(data.dims) else turned.isel(flips)
    data = named.assign_coords(grid.coords(flips)).transpose(..., "y", "x")
    if odd := [name for name in data.variables if not re.fullmatch(r"\w[^/\\]*", str(name))]:
        raise XchmError(f"The names {odd} can't be file names. Change them with .rename().")
    if not rasters_of(data):
        raise XchmError("The map has no numbers with the dimensions y and x to store.")
    data.attrs = without_plots(data.attrs)
    return data


def rasters_of(data: xr.Dataset) -> list[str]:
    spatial = (name for name in data if data[name].dims[-2:] == ("y", "x"))
    return [str(name) for name in spatial if data[name].dtype.kind in "biuf"]


@dataclass(frozen=True, eq=False)
class Layout:
    """``arrays`` are the rasters in even chunks, and ``rest`` is everything else, in memory."""

    arrays: Mapping[str, Any]
    rest: xr.Dataset
    stubs: Mapping[str, xr.Variable]

    @classmethod
    def of(cls, result: xr.Dataset | xr.DataArray) -> Layout:
        import dask.array as da

        data = storable_map(result)
        names = rasters_of(data)
        first = next((data[name].chunksizes for name in names if data[name].chunks), {})
        # Slicing leaves chunks ragged, and parallel writes to ragged chunks lose pixels.
        tile = {axis: max(first.get(axis, (TILE,))) for axis in "yx"}
        # GDAL reads the CRS from _CRS.
        crs = {"grid_mapping": "spatial_ref", "_CRS": {"wkt": data["spatial_ref"].attrs["crs_wkt"]}}
        arrays, stubs = {}, {}
        for name in names:
            layer = data[name].variable
            sizes = {dim: max(layer.chunksizes.get(dim, (1,))) for dim in layer.dims} | tile
            array = arrays[name] = layer.chunk(sizes).data
            nothing = da.empty(array.shape, chunks=-1, dtype=array.dtype)
            encoding = {"chunks": array.chunksize}
            attrs = layer.attrs | crs
            if attrs.get("nodata") != attrs.get("nodata"):  # JSON has no NaN.
                del attrs["nodata"]
            stubs[name] = xr.Variable(layer.dims, nothing, attrs, encoding)
        return cls(arrays, data.drop_vars(names).drop_encoding().compute(), stubs)

    @property
    def tile_shape(self) -> tuple[int, int]:
        return next(iter(self.arrays.values())).chunksize[-2:]

    def places(self) -> list[TileIndex]:
        """List the tiles, in the order in which they are best mapped."""
        rows, columns = next(iter(self.arrays.values())).numblocks[-2:]
        strip = max(STRIP // self.tile_shape[1], 1)
        return sorted(product(range(rows), range(columns)), key=lambda p: (p[1] // strip, p))

    def chunks(self, place: TileIndex) -> Iterator[tuple[str, tuple[int, ...], str]]:
        """Give the variable, the index and the file of each chunk of a tile."""
        for name, array in self.arrays.items():
            for leading in np.ndindex(array.numblocks[:-2]):
                index = *leading, *place
                yield name, index, f"{name}/{'.'.join(map(str, index))}"

    def small_files(self, attrs: Mapping[str, Any]) -> dict[str, bytes]:
        """Encode metadata and coordinates as xarray does. An attribute of None is left out."""
        from zarr.storage import MemoryStore

        files: dict[str, Any] = {}
        template = self.rest.assign(self.stubs)
        template.attrs = {k: v for k, v in (template.attrs | dict(attrs)).items() if v is not None}
        store: Any = MemoryStore(files)
        template.to_zarr(store, zarr_format=2, consolidated=True, compute=False, safe_chunks=False)
        return {name: content.to_bytes() for name, content in files.items()}

    def facts(self) -> dict[str, Any]:
        """Give what must agree for a run to resume another."""
        from dask.base import tokenize

        attrs, mapping = self.rest.attrs, self.rest["spatial_ref"].attrs
        names = {name: lasting_name(array.name) for name, array in self.arrays.items()}
        small = self.small_files({})
        described = json.loads(small.pop(".zattrs")) | {"skipped_items": None, "xchm_job": None}
        described.pop("skipped_causes", None)
        del small[".zmetadata"]
        facts = {
            "model": attrs.get("model_id"),
            "grid": [mapping["crs_wkt"], mapping["GeoTransform"], *map(self.rest.sizes.get, "yx")],
            "item list": str(attrs.get("stac_items") or attrs.get("dates", "")).split(),
            "tile size": self.tile_shape,
            "set of variables": {
                n: [a.shape, a.chunksize, a.dtype.str] for n, a in self.arrays.items()
            },
            "recipe": tokenize(names, small, json.dumps(described, sort_keys=True)),
        }
        return json.loads(json.dumps(facts))


def encode_chunk(metadata: bytes, values: np.ndarray) -> bytes:
    """Encode a chunk as its array's ``.zarray`` file says. Those at the edge are padded."""
    from numcodecs import get_codec

    array = json.loads(metadata)
    padding = [(0, full - size) for full, size in zip(array["chunks"], values.shape, strict=True)]
    padded = np.ascontiguousarray(np.pad(values, padding, "edge"), array["dtype"])
    return bytes(get_codec(array["compressor"]).encode(padded))


def decode_chunk(metadata: bytes, content: bytes) -> np.ndarray:
    """Undo `encode_chunk`, and keep the padding."""
    from numcodecs import get_codec

    array = json.loads(metadata)
    values = np.frombuffer(get_codec(array["compressor"]).decode(content), array["dtype"])
    return values.reshape(array["chunks"])
