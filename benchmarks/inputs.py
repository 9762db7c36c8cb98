"""Simulated files for `benchmarks.verbs`. Each function fills a folder for one size."""

import json

import dask.array as da
import geopandas as gpd
import laspy
import numpy as np
import pandas as pd
import rioxarray  # noqa: F401  (It registers .rio.)
import shapely
import xarray as xr
from affine import Affine
from rasterio.enums import Resampling

import xchm
from benchmarks.imagery import write_archive
from tests.helpers import made_map, random_model, raster

_BANDS, _DATES = ["B03", "B04", "B08", "B11"], 12
_PIXELS_A_STAND, _PIXELS_A_PLOT = 1000, 20
_RETURNS_A_SQUARE_METRE = 4
_TIFF = {"tiled": True, "compress": "deflate", "zlevel": 1}


def write_map(folder, side):
    """A map, with references, a DEM and stands that cover it."""
    generator, shape = da.random.default_rng(0), (side, side)
    like = raster(np.broadcast_to(np.float32(0), shape))

    def noise(low, high):
        return like.copy(data=generator.uniform(low, high, shape, chunks=512).astype(np.float32))

    truth, variance = noise(0, 40), noise(1, 30)
    layers = {"height": abs(truth + variance**0.5 * noise(-1.7, 1.7)), "variance": variance}
    layers |= {"aleatoric": 0.8 * variance, "epistemic": 0.2 * variance}
    layers["unfamiliar"] = (variance > 29).astype(np.uint8)
    out = xr.Dataset(layers, attrs=made_map(np.ones((2, 2)), 1).attrs)
    out.chm.to_zarr(folder / "map.zarr")
    dem = (300 * np.sin(like.y / 900).chunk(512) * np.cos(like.x / 700) + noise(0, 1)).astype("f4")
    for name, layer in {"truth": truth, "height": out.height, "dem": dem}.items():
        layer.rio.to_raster(folder / f"{name}.tif", **_TIFF)
    _write_in_another_crs(truth, folder)
    _write_plots(truth, folder)
    west, south, east, north = like.rio.bounds()
    centres = np.random.default_rng(0).uniform(
        (west, south), (east, north), (side**2 // _PIXELS_A_STAND, 2)
    )
    cells = shapely.get_parts(shapely.voronoi_polygons(shapely.MultiPoint(centres)))
    stands = shapely.segmentize(shapely.clip_by_rect(cells, west, south, east, north), 50)
    gpd.GeoDataFrame(geometry=stands, crs=like.rio.crs).to_file(folder / "stands.gpkg")


def write_cube(folder, side):
    """COGs, their cube in Zarr, untrained models for it, and references of each kind."""
    items = write_archive(folder, side, _DATES, _BANDS)
    (folder / "items.json").write_text(json.dumps(items))
    cube = xchm.open_stac(items).compute()
    cube["SCL"] = (4 + 5 * (cube.B03 > 0.18)).astype(np.uint8)
    cube.chunk(time=1, x=512, y=512).to_zarr(folder / "cube.zarr", zarr_format=2)
    random_model(cube, 1, "attention").save(folder / "attention.safetensors")
    random_model(cube, 6).save(folder / "convlstm.safetensors")
    height = (100 * cube.B08[0].values).clip(max=45)
    truth = raster(height, cube.rio.transform(), cube.rio.crs)
    truth.rio.to_raster(folder / "truth.tif", **_TIFF)
    fine = truth.values.repeat(5, 0).repeat(5, 1)
    transform = truth.rio.transform() @ Affine.scale(1 / 5)
    raster(fine, transform, truth.rio.crs).rio.to_raster(folder / "fine.tif", **_TIFF)
    _write_in_another_crs(truth, folder)
    _write_plots(truth, folder)
    _write_cloud(truth[: side // 10, : side // 10], folder)


def write_first(folder, side):
    """A cube with every band, and an untrained model of the default kind."""
    cube, _ = xchm.sample.forest(side, _DATES)
    cube.to_netcdf(folder / "cube.nc")
    random_model(cube, 6, halo=5, tolerates_half=True).save(folder / "convlstm.safetensors")


def _write_in_another_crs(truth, folder):
    turned = truth.rio.reproject(3035, resolution=10, resampling=Resampling.nearest, nodata=np.nan)
    turned.rio.to_raster(folder / "laea.tif", **_TIFF)


def _scattered(like, count):
    west, south, east, north = like.rio.bounds()
    return np.random.default_rng(0).uniform((west, south, 0), (east, north, 30), (count, 3)).T


def _write_plots(truth, folder):
    x, y, height = _scattered(truth, truth.size // _PIXELS_A_PLOT)
    places = gpd.points_from_xy(x, y, crs=truth.rio.crs).to_crs(4326)
    table = pd.DataFrame({"lon": places.x, "lat": places.y, "height": height})
    table.to_csv(folder / "plots.csv", index=False, float_format="%.6f")


def _write_cloud(like, folder):
    """Raw elevations on a slope, a fifth of them ground, in strips as a scanner takes them."""
    points = _scattered(like, 100 * _RETURNS_A_SQUARE_METRE * like.size)
    x, y, height = points[:, np.argsort(points[1] // 5 * 1e7 + points[0])]
    header = laspy.LasHeader(point_format=6, version="1.4")
    header.offsets, header.scales = [x.min(), y.min(), 0], [0.01] * 3
    header.add_crs(gpd.GeoSeries(crs=like.rio.crs).crs)
    cloud, ground = laspy.LasData(header), height < 6
    cloud.x, cloud.y, cloud.z = x, y, 500 + 0.1 * (x - x.min()) + height * ~ground
    cloud.classification = np.where(ground, 2, 5)
    cloud.write(folder / "cloud.laz")
