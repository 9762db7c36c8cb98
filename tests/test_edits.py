"""Cubes and maps after ordinary work in xarray and rioxarray."""

from uuid import uuid4

import geopandas as gpd
import numpy as np
import pytest
import rioxarray
import shapely
import xarray as xr

import xchm
from tests.helpers import assert_same_map

pytestmark = [
    pytest.mark.filterwarnings("ignore:Consolidated metadata"),
    # rio.clip fills integers with NaN and casts them back, which gives zero.
    pytest.mark.filterwarnings("ignore:invalid value encountered in cast"),
]
CIRCLE = shapely.Point(380_260, 5_429_820).buffer(160)


def through_netcdf(data, **options):
    data.to_netcdf(path := f"{uuid4()}.nc")
    return xr.open_dataset(path, **options)


def through_zarr(data):
    data.to_zarr(path := f"{uuid4()}.zarr")
    return xr.open_zarr(path)


def stored(data):
    data.chm.to_zarr(path := f"{uuid4()}.zarr")
    return xchm.open_map(path)


EDITS = {
    "sel": lambda data: data.sel(x=slice(380_080, 380_450), y=slice(5_429_990, 5_429_660)),
    "where": lambda data: data.where(data.x > 380_100),
    "where and drop": lambda data: data.where(data.x > 380_100, drop=True),
    "transpose": lambda data: data.transpose("x", ..., "y"),
    "sortby": lambda data: data.sortby("y").sortby("x", ascending=False),
    "reproject": lambda data: data.rio.reproject(32632, resolution=10),
    "clip": lambda data: data.rio.clip([CIRCLE]),
    "NetCDF": through_netcdf,
    "NetCDF, undecoded": lambda data: through_netcdf(data, mask_and_scale=False, chunks={}),
    "Zarr": through_zarr,
    "reproject, then Zarr": lambda data: through_zarr(data.rio.reproject(3035, resolution=10)),
    "NetCDF, then clip": lambda data: through_netcdf(data, decode_coords="all").rio.clip([CIRCLE]),
}


@pytest.fixture(params=EDITS)
def edit(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return EDITS[request.param]


@pytest.fixture(scope="module")
def searched(cube, tmp_path_factory):
    return xchm.open_stac(xchm.sample.write_items(cube, tmp_path_factory.mktemp("edits") / "items"))


def north_up(data):
    return data.sortby("x").sortby("y", ascending=False).transpose(..., "y", "x")


def test_an_edited_cube_is_mapped_as_its_bare_values_are(searched, model, edit):
    edited = edit(searched)
    bare = north_up(edited[list(model.spec.bands)]).reset_coords(drop=True).compute()
    bare = bare.drop_attrs().drop_encoding().assign_attrs(xchm_simulated=1)
    bare = bare.rio.write_crs(edited["spatial_ref"].attrs["crs_wkt"])
    expected = bare.chm.prepare(offset=0, level="L2A").chm.predict(model, precision="exact")
    result = edited.chm.predict(model, precision="exact")
    assert result.rio.crs == bare.rio.crs
    assert_same_map(
        *(north_up(found).reset_coords(drop=True).compute() for found in (result, expected))
    )


def test_an_edited_map_keeps_its_meaning(scene, expected, edit):
    edited, stand = edit(stored(expected)), gpd.GeoSeries([CIRCLE.buffer(-60)], crs=32633)
    columns = ["mean", "std_error"]
    np.testing.assert_allclose(*(m.chm.zonal(stand)[columns] for m in (edited, expected)), 0.02)
    errors = abs(edited.height - edited.chm.rasterize(scene[1]))
    assert float(edited.chm.score(scene[1]).mae) == pytest.approx(float(errors.mean()), 1e-4)
    bounds = stored(edited.chm.interval())
    assert bounds.rio.crs == stored(edited).rio.crs
    assert int(bounds.upper.count()) == int(edited.height.count())
    edited.chm.to_cog("tifs")
    for name in "height", "n_obs", "unfamiliar":
        layer = rioxarray.open_rasterio(f"tifs/{name}.tif", masked=True)
        assert layer.max() <= expected[name].max()
        assert layer.count() >= edited.height.count()


def test_a_declared_nodata_value_is_no_height(expected, tmp_path):
    masked = expected[["height", "variance"]].where(expected.x > 380_100)
    filled = masked.fillna(-9999)
    for layer in filled.values():
        layer.rio.write_nodata(-9999, inplace=True)
    xr.testing.assert_allclose(filled.chm.summary(), masked.chm.summary())
    xr.testing.assert_equal(filled.chm.interval(), masked.chm.interval())
    height = rioxarray.open_rasterio(filled.chm.to_cog(tmp_path)[0], masked=True)
    np.testing.assert_array_equal(height[0], masked.height)


def test_arguments_as_xarrays_users_write_them(cube, model, scene, tmp_path):
    assert cube.chm.predict(model, chunks={"x": 22, "y": 12}).height.data.chunksize == (12, 22)
    scene[1].rio.to_raster(tmp_path / "dem.tif")
    xr.testing.assert_equal(xchm.slope(tmp_path / "dem.tif"), scene[1].chm.slope())
    with pytest.raises(xchm.XchmError, match="xarray object; got str"):
        xchm.to_cog("map.zarr", tmp_path)
    with pytest.raises(xchm.XchmError, match=r"such as 0\.9; got '90%'"):
        cube.chm.predict(model).chm.interval("90%")
