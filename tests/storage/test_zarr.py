import numpy as np
import pytest
import rasterio
import rioxarray
import xarray as xr

import xchm
from tests.helpers import assert_same_map
from xchm import StoreError, XchmError


@pytest.mark.parametrize(
    "edit",
    [
        lambda result: result,
        lambda result: result.isel(x=slice(3, None), y=slice(5, 30)),
        lambda result: result.sortby("y").transpose("x", "y"),
    ],
)
def test_xarray_rioxarray_and_gdal_open_the_store(cube, model, expected, tmp_path, edit):
    path = tmp_path / "map.zarr"
    edit(cube.chm.predict(model, precision="exact", chunks=16)).chm.to_zarr(path)
    expected = edit(expected).transpose("y", "x")
    transform = expected.rio.transform(recalc=True)
    for opened in xr.open_zarr(path), xr.open_dataset(path), xchm.open_map(path):
        assert_same_map(opened.compute(), expected)
        assert (opened.height.rio.crs, opened.rio.transform()) == ("EPSG:32633", transform)
    with rasterio.open(f'ZARR:"{path}":/height') as gdal:
        assert (gdal.crs.to_epsg(), gdal.transform) == (32633, transform)
        assert np.isnan(gdal.nodata)
        np.testing.assert_allclose(gdal.read(1), expected.height, atol=1e-3)
    layer = rioxarray.open_rasterio(path / "height")
    assert (layer.rio.crs, layer.rio.transform()) == ("EPSG:32633", transform)


def test_a_reopened_map_is_whole_and_can_be_exported(cube, model, tmp_path):
    result = cube.where(cube.x > cube.x[20]).chm.predict(model, chunks=16).compute()
    result.chm.to_zarr(tmp_path / "map.zarr")
    assert "_CRS" not in result.height.attrs
    opened = xchm.open_map(tmp_path / "map.zarr")
    xr.testing.assert_identical(opened.compute(), result)
    xr.testing.assert_identical(opened.chm.interval().compute(), result.chm.interval())
    assert opened.n_obs.dtype == np.uint16
    opened.to_netcdf(tmp_path / "map.nc")
    opened.height.rio.to_raster(tmp_path / "height.tif")


def test_nothing_is_overwritten_unless_asked_and_only_a_store(expected, tmp_path):
    path = tmp_path / "map.zarr"
    path.mkdir()
    expected.chm.to_zarr(path)
    with pytest.raises(FileExistsError, match="overwrite=True"):
        (expected * 2).chm.to_zarr(path)
    with pytest.raises(FileExistsError, match="no Zarr store"):
        expected.chm.to_zarr(tmp_path, overwrite=True)
    (xchm.open_map(path).height + 1).chm.to_zarr(path, overwrite=True)
    np.testing.assert_array_equal(xr.open_zarr(path).height, expected.height + 1)
    assert list(tmp_path.iterdir()) == [path]


def test_a_failed_run_leaves_the_old_map_and_no_new_one(expected, tmp_path):
    def broken(block):
        raise OSError("unreadable")

    expected.chm.to_zarr(tmp_path / "old.zarr")
    lazy = expected.height.chunk(16)
    failing = lazy.copy(data=lazy.data.map_blocks(broken, meta=lazy.data._meta))
    for name in "old.zarr", "new.zarr":
        with pytest.raises(OSError, match="unreadable"):
            failing.chm.to_zarr(tmp_path / name, overwrite=True)
    with pytest.raises(StoreError, match="unfinished: 0 of 9"):
        xchm.open_map(tmp_path / "new.zarr")
    assert_same_map(xchm.open_map(tmp_path / "old.zarr").compute(), expected)


def test_missing_and_newer_maps_are_refused(expected, tmp_path):
    with pytest.raises(XchmError, match="No map at"):
        xchm.open_map(tmp_path / "absent.zarr")
    expected.assign_attrs(xchm_format=3).chm.to_zarr(tmp_path / "newer.zarr")
    with pytest.raises(XchmError, match="Upgrade xchm"):
        xchm.open_map(tmp_path / "newer.zarr")
