import ctypes
import sys

import numpy as np
import pytest
import rasterio
import rioxarray
import xarray as xr
from affine import Affine

import xchm
import xchm.assessment.cloud_cover
from tests.helpers import no_computing, random_model, raster, raw_cube
from xchm import CubeError, XchmError
from xchm.sample import make_landscape


def gdaldem(kind, source, target):
    """The function behind the command, from the GDAL that rasterio has loaded."""
    gdal, pointer = ctypes.CDLL(rasterio._base.__file__), ctypes.c_void_p
    gdal.GDALOpen.restype = gdal.GDALDEMProcessing.restype = pointer
    with rasterio.Env():
        opened = pointer(gdal.GDALOpen(bytes(source), 0))
        result = gdal.GDALDEMProcessing(bytes(target), opened, kind.encode(), None, None, None)
        for dataset in pointer(result), opened:
            gdal.GDALClose(dataset)
    return rioxarray.open_rasterio(target, masked=True)[0].load()


@pytest.fixture(scope="module")
def dem():
    elevation = make_landscape(np.random.default_rng(0), (60, 70)).elevation.round(1)
    elevation[10:20, 10:20], elevation[40, 30:33] = 700, -9999
    return raster(elevation).rio.write_nodata(-9999)


@pytest.mark.skipif(sys.platform == "win32", reason="its libraries don't pass symbols on")
@pytest.mark.parametrize("site", ["simulated", "slovenia", "nicaragua"])
def test_slope_and_aspect_equal_gdaldems(dem, site, request, tmp_path):
    path = tmp_path / "dem.tif"
    if site == "simulated":
        dem.rio.to_raster(path)
    else:
        (path,) = (request.getfixturevalue("real_data") / site).glob("dem*.tif")
    opened = rioxarray.open_rasterio(path)
    for kind in "slope", "aspect":
        found, expected = getattr(opened.chm, kind)(), gdaldem(kind, path, tmp_path / f"{kind}.tif")
        np.testing.assert_array_equal(found.isnull(), expected.isnull())
        assert np.nanmax(abs((found.values - expected.values + 180) % 360 - 180)) < 0.1


@pytest.mark.parametrize(
    ("crs", "units", "size"), [(4326, "m", 1), (3857, "m", 1), (32633, "ft", 0.3048)]
)
def test_a_plane_in_any_crs_and_units(crs, units, size):
    rows, columns = np.indices((60, 60))
    plane = raster((3.0 * rows + 4 * columns) / size, Affine(10, 0, 499_700, 0, -10, 6.5e6))
    dem = plane.rio.reproject(crs, resampling=rasterio.enums.Resampling.bilinear).assign_attrs(
        units=units
    )
    middle = {"y": slice(12, -12), "x": slice(12, -12)}
    assert dem.chm.slope()[middle].mean() == pytest.approx(np.degrees(np.arctan(0.5)), abs=0.1)
    assert dem.chm.aspect()[middle].mean() == pytest.approx(270 + 36.87, abs=0.2)


def test_a_dem_on_dask_stays_lazy_and_keeps_its_direction(dem):
    with no_computing():
        lazy = dem.sortby("y").chunk(17).chm.aspect()
    np.testing.assert_array_equal(lazy, dem.chm.aspect().sortby("y"))
    assert lazy.rio.crs == 32633


def test_unknown_elevation_units_are_refused(dem):
    with pytest.raises(XchmError, match="units='ft'"):
        dem.rio.write_crs(2263).chm.slope()


@pytest.mark.parametrize(
    ("name", "clear", "cloudy", "missing"),
    [
        ("SCL", 4, 9, 0),
        ("cloud_probability", 0, 100, 255),
        ("CLM", 0, 1, 255),
        ("QA60", 0, 2048, np.nan),
    ],
)
def test_cloud_cover_from_each_layer(name, clear, cloudy, missing):
    values = np.full((4, 1, 3), 0.1, np.float32)
    values[0, 0, 2] = np.nan
    layer = np.array([[cloudy, missing, cloudy], [clear, cloudy, clear], [clear] * 3, [clear] * 3])
    cube = raw_cube(values).assign({name: (("time", "y", "x"), layer[:, None])})
    cube = cube.chm.prepare(offset=0).chunk(x=2)
    with no_computing():
        cover = cube.chm.cloud_cover()
    np.testing.assert_allclose(cover, [[25, 100 / 3, 0]])


def test_cloud_cover_of_the_observations_that_a_model_uses():
    values = np.full((4, 2, 2), 0.1, np.float32)
    values[1, 0, 0] = np.nan
    times = ["2023-05-01", "2023-05-03", "2023-08-01", "2024-08-01"]
    classes = ("time", "y", "x"), np.array([9, 4, 4, 8])[:, None, None] + np.zeros((2, 2), int)
    cube = raw_cube(values, times, **{"eo:cloud_cover": ("time", [90.0, 5, 5, 50])})
    cube = cube.assign(SCL=classes).chm.prepare(offset=0)
    model = random_model(cube, slots=((100, 150), (200, 250)), min_slots=1)
    cover = cube.chm.cloud_cover(model, period="year")
    assert cover.values.tolist() == [[[50, 0], [0, 0]], [[100, 100], [100, 100]]]
    assert cube.chm.cloud_cover()[1, 1] == 50
    with pytest.raises(CubeError, match="no cloud layer"):
        cube.drop_vars("SCL").chm.cloud_cover()


def test_clouds_are_detected_in_real_l1c(real_data):
    from s2cloudless import S2PixelCloudDetector

    cube = xr.load_dataset(real_data / "slovenia" / "cube.nc").chm.prepare()
    cube = cube[[name for name in cube if name[0] == "B"]]
    stack = cube.to_dataarray().transpose("time", "y", "x", ...).values
    expected = 100 * S2PixelCloudDetector(all_bands=True).get_cloud_probability_maps(stack).mean(0)
    with no_computing():
        cover = cube.chunk(x=25).chm.cloud_cover()
    np.testing.assert_allclose(cover[3::6, 3::6], expected[3::6, 3::6], atol=1e-3)
    assert abs(cover - expected).mean() < 0.3 * expected.mean()


def test_a_missing_detector_is_named(monkeypatch):
    cube = xchm.sample.forest(8, 2, level="L1C")[0].drop_vars("cloud_probability")
    xchm.assessment.cloud_cover._detector.cache_clear()
    monkeypatch.setitem(sys.modules, "s2cloudless", None)
    with pytest.raises(CubeError, match=r"xchm\[clouds\]"):
        cube.chm.cloud_cover()
