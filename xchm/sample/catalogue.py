"""Store a simulated cube as a provider would: COGs of digital numbers, with STAC items."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
import xarray as xr

from xchm.errors import CubeError
from xchm.grid import Grid, north_up
from xchm.imagery.bands import BANDS
from xchm.imagery.coding import SCALE
from xchm.imagery.metadata import OFFSET, SIMULATED, SIMULATED_ITEM

if TYPE_CHECKING:
    import pystac


def write_items(cube: xr.Dataset, folder: str | os.PathLike[str]) -> list[pystac.Item]:
    """Write a cube from `forest` into a new folder, with one item a date.

    Every second item has a newer processing baseline and the +1000 offset, as in real archives.
    """
    if not cube.attrs.get(SIMULATED):
        raise CubeError("write_items invents metadata, so pass a cube from xchm.sample.forest().")
    cube, grid, _ = north_up(cube)
    root = Path(folder).resolve()
    root.mkdir(parents=True)
    return [_write_item(cube.isel(time=i), grid, root, i % 2 == 1) for i in range(len(cube.time))]


def _write_item(scene: xr.Dataset, grid: Grid, root: Path, with_offset: bool) -> pystac.Item:
    import pystac
    import rasterio
    from pystac.extensions.projection import ProjectionExtension
    from rasterio.warp import transform_bounds
    from shapely import box

    assert grid.crs is not None
    time, level = pd.Timestamp(scene.time.values, tz="UTC"), scene.attrs["processing_level"]
    bounds = transform_bounds(grid.crs, 4326, *grid.bounds)
    properties = {
        SIMULATED_ITEM: True,
        "description": "Simulated by xchm. Not a real observation.",
        "eo:cloud_cover": float(scene["eo:cloud_cover"]),
        "s2:product_type": f"S2MSI{level[1:]}",
        "s2:processing_baseline": "05.00" if with_offset else "03.01",
    }
    name = f"SIMULATED_{time:%Y%m%d}_{level}"
    item = pystac.Item(name, box(*bounds).__geo_interface__, list(bounds), time, properties)
    projection = ProjectionExtension.ext(item, add_if_missing=True)
    projection.epsg, projection.shape = grid.crs.to_epsg(), list(grid.shape)
    projection.transform = list(grid.transform)[:6]
    (root / name).mkdir()
    for key, layer in scene.data_vars.items():
        values = layer.values
        if key in BANDS:
            values = np.nan_to_num(np.rint(values * SCALE) + OFFSET * with_offset).astype(np.uint16)
        path = root / name / f"{key}.tif"
        nodata = 255 if key == "cloud_probability" else 0
        profile = {"crs": grid.crs, "transform": grid.transform, "dtype": values.dtype}
        with rasterio.open(
            path, "w", "COG", *grid.shape[::-1], 1, nodata=nodata, **profile
        ) as file:
            file.write(values, 1)
        fields = {"raster:bands": [{"data_type": values.dtype.name, "nodata": nodata}]}
        asset = pystac.Asset(str(path), None, None, pystac.MediaType.COG, ["data"], fields)
        item.add_asset(str(key), asset)
    stored = item.clone()
    for key, asset in stored.assets.items():
        asset.href = f"./{key}.tif"
    (root / name / f"{name}.json").write_text(json.dumps(stored.to_dict(), indent=2), "utf-8")
    return item
