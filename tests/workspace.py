"""Simulated files of the names that the manual uses."""

from typing import Any, NamedTuple

import geopandas as gpd
import laspy
import numpy as np
import pandas as pd
import pyproj
import rioxarray  # noqa: F401
import shapely

import xchm
from tests.helpers import QUICK
from xchm.core.grid import transformer

BANDS = "B03", "B04", "B08"


class Workspace(NamedTuple):
    files: Any
    imagery: Any
    items: list
    cube: Any


def write_workspace(root):
    (files := root / "files").mkdir()
    items = []
    for year in 2024, 2023:
        cube, height = xchm.sample.forest((40, 64), dates=4, year=year)
        written = xchm.sample.write_items(cube[[*BANDS, "SCL"]], root / "imagery" / str(year))
        items += [item.to_dict(transform_hrefs=False) for item in written]
    _write_heights(files, height)
    _write_polygons(files, shapely.box(*height.rio.bounds()))
    _write_flights(files)
    searched = xchm.open_stac(items, datetime="2023")
    model = searched.chm.fit(files / "lidar_chm.tif", **QUICK)
    model.save(files / "forest.safetensors")
    searched.chm.predict(model).chm.to_zarr(files / "map.zarr")
    return Workspace(files, root / "imagery", items, cube)


def _write_heights(files, height):
    height[:, :28].rio.to_raster(files / "lidar_chm.tif")
    height[:, 28:46].rio.to_raster(files / "local_lidar.tif")
    for name in "lidar_2.tif", "other_lidar.tif":
        height[:, 46:].rio.to_raster(files / name)
    (600 + 3 * height).rio.to_raster(files / "dem.tif")

    table = height[::2, 28::2].to_dataframe().reset_index()
    lon, lat = transformer(32633, 4326).transform(table.x, table.y)
    points = pd.DataFrame({"lon": lon, "lat": lat, "height": table.height})
    for name in "inventory.csv", "local_plots.csv":
        points.to_csv(files / name, index=False)
    points.rename(columns={"height": "rh98"}).to_csv(files / "gedi.csv", index=False)
    x, y = transformer(32633, 2154).transform(table.x, table.y)
    inventory = pd.DataFrame({"X": x, "Y": y, "AGB (t/ha)": 8 * table.height})
    inventory.to_excel(files / "inventory.xlsx", index=False)

    west, south, _, north = height.rio.bounds()
    cloud, generator = laspy.create(point_format=6), np.random.default_rng(0)
    cloud.header.offsets = west, south, 0
    cloud.header.add_crs(pyproj.CRS(32633))
    cloud.x, cloud.y = generator.uniform((west, south), (west + 200, north), (20_000, 2)).T
    cloud.z = generator.uniform(-10, 25, 20_000).clip(min=0)
    (files / "lidar").mkdir()
    for name in "a.laz", "lidar/tile.laz":
        cloud.write(files / name)


def _write_polygons(files, outline):
    for name in "forest", "district", "country":
        gpd.GeoSeries([outline], crs=32633).to_file(files / f"{name}.gpkg")
    gpd.GeoSeries([outline.buffer(-100)], crs=32633).to_file(files / "stands.gpkg")


def _write_flights(files):
    """One orthophoto, and its halves."""
    ortho, plots = xchm.sample.meadow(8, 0.125, 44)
    parts = {"ortho": ortho, "north": ortho[:, :48], "south": ortho[:, 48:]}
    for name, part in parts.items():
        part.rio.to_raster(files / f"{name}.tif", alpha="unspecified")
    plots.assign(**{"AGB (g/m2)": plots["biomass (g/m2)"]}).to_excel(
        files / "plots.xlsx", index=False
    )
