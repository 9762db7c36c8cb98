"""Rasters with codes, masks and gaps, and in the forms that agencies and other tools deliver."""

import shutil

import numpy as np
import pandas as pd
import pytest
import rasterio
import rioxarray
import xarray as xr
from affine import Affine
from numpy.testing import assert_allclose
from pyproj import Transformer

import xchm
from tests.helpers import NORTH, TRANSFORM, WEST, made_map, raster, raw_cube
from xchm import CubeError, LabelError, XchmWarning

pytestmark = pytest.mark.filterwarnings("error::xchm.XchmWarning")

LIKE, METRE = raster(np.zeros((8, 8))), Affine(1, 0, WEST, 0, -1, NORTH)
TREES = np.full((80, 80), 20, "f4")
WESTERN_HALF = np.tile([20] * 4 + [np.nan] * 4, (8, 1))
DAYS = pd.date_range("2023-05-01", periods=2, freq="20D", name="time")


def write(path, values, transform=METRE, crs=32633, mask=None, names=None, **profile):
    values, driver = values.reshape(-1, *values.shape[-2:]), profile.pop("driver", "GTiff")
    path.parent.mkdir(exist_ok=True)
    layout = *values.shape[::-1], crs, transform, values.dtype
    with rasterio.open(path, "w", driver, *layout, **profile) as file:
        file.write(values)
        if mask is not None:
            file.write_mask(mask)
        if names:
            file.descriptions = names
    return path


@pytest.mark.parametrize(
    ("dtype", "codes"), [("u1", [101, 102, 103]), ("u1", [255]), ("i2", [-1, -9]), ("f4", [99])]
)
def test_codes_for_water_and_snow_are_no_heights(tmp_path, dtype, codes):
    values = TREES.astype(dtype)
    values[:, 40:] = np.resize(codes, 40)
    with pytest.warns(XchmWarning, match=str(codes[0])):
        assert_allclose(xchm.rasterize(LIKE, write(tmp_path / "a.tif", values)), WESTERN_HALF)


def test_the_tallest_trees_are_no_codes():
    giants = np.linspace(52, 115, 64).reshape(8, 8)
    assert_allclose(xchm.rasterize(LIKE, raster(giants)), giants, rtol=1e-6)


def test_gaps_and_masks_hold_however_the_file_is_opened(tmp_path):
    write(tmp_path / "tile.tif", TREES[:, :40])
    size = 'xOff="0" yOff="0" xSize="40" ySize="80"'
    (tmp_path / "a.vrt").write_text(
        '<VRTDataset rasterXSize="80" rasterYSize="80"><SRS>EPSG:32633</SRS>'
        f"<GeoTransform>{WEST},1,0,{NORTH},0,-1</GeoTransform>"
        '<VRTRasterBand dataType="Byte" band="1"><SimpleSource>'
        '<SourceFilename relativeToVRT="1">tile.tif</SourceFilename><SourceBand>1</SourceBand>'
        f"<SrcRect {size}/><DstRect {size}/></SimpleSource></VRTRasterBand></VRTDataset>"
    )
    shown = np.indices((80, 80))[1] < 40
    masked = write(tmp_path / "a.tif", TREES * shown, mask=shown)
    pair = np.array([TREES * shown, 255 * shown], "u1")
    for path in tmp_path / "a.vrt", masked, write(tmp_path / "b.tif", pair, alpha="yes"):
        opened = rioxarray.open_rasterio(path)
        for form in (
            path,
            opened,
            opened[:, 3:, 2:],
            opened.chunk(),
            opened.isel(y=slice(None, None, -1)),
        ):
            assert_allclose(xchm.rasterize(LIKE, form), WESTERN_HALF, err_msg=path.name)


def test_a_jpeg_orthophotos_mask_holds_when_the_user_opens_it(tmp_path):
    ortho, plots = xchm.sample.meadow(6, pixel=0.05, plots=24)
    rgb, place = ortho.values[:3], ortho.rio.transform()
    model = xchm.fit_plots(write(tmp_path / "a.tif", rgb, place, 32631), plots, targets="cover")
    shown, jpeg = np.indices((120, 120)).sum(0) > 70, {"compress": "jpeg", "photometric": "ycbcr"}
    path = write(tmp_path / "b.tif", rgb * shown, place, 32631, shown, tiled=True, **jpeg)
    expected = xchm.predict(rioxarray.open_rasterio(path, masked=True), model).cover
    assert expected.isnull().any()
    for form in path, rioxarray.open_rasterio(path):
        assert_allclose(xchm.predict(form, model).cover, expected, atol=1e-3)


def test_an_orthophoto_in_a_local_crs_refuses_plots_in_degrees(tmp_path):
    ortho, plots = xchm.sample.meadow(6, pixel=0.05, plots=24)
    local = 'LOCAL_CS["Local Coordinates (m)",UNIT["metre",1]]'
    path = write(tmp_path / "a.tif", ortho.values[:3], ortho.rio.transform(), local)
    to_degrees = Transformer.from_crs(32631, 4326, always_xy=True).transform
    plots["lon"], plots["lat"] = to_degrees(plots.pop("x"), plots.pop("y"))
    with pytest.raises(xchm.XchmError, match="local CRS"):
        xchm.fit_plots(path, plots, targets="cover")


def test_a_local_crs_is_found_by_its_name_or_asked_for(tmp_path):
    local = 'LOCAL_CS["{}",UNIT["metre",1]]'.format
    named = write(tmp_path / "a.tif", TREES, crs=local("WGS 84 / UTM zone 33N"))
    assert_allclose(xchm.rasterize(LIKE, named), 20)
    unnamed = write(tmp_path / "b.tif", TREES, crs=local("UTM"))
    with pytest.raises(LabelError, match=r"local.*crs="):
        xchm.rasterize(LIKE, unnamed)
    assert_allclose(xchm.rasterize(LIKE, unnamed, crs=32633), 20)


def test_geopackages_zip_files_and_gridded_xyz(tmp_path):
    write(tmp_path / "a.gpkg", TREES, driver="GPKG")
    assert_allclose(xchm.rasterize(LIKE, tmp_path / "a.gpkg"), 20)
    write(tmp_path / "a.gpkg", TREES + 1, driver="GPKG", raster_table="b", append_subdataset="yes")
    assert_allclose(xchm.rasterize(LIKE, tmp_path / "a.gpkg", layer="b"), 21)
    with pytest.raises(LabelError, match="layer="):
        xchm.rasterize(LIKE, tmp_path / "a.gpkg")

    write(tmp_path / "tiles/a.tif", TREES)
    path = shutil.make_archive(str(tmp_path / "a"), "zip", tmp_path, "tiles")
    assert_allclose(xchm.rasterize(LIKE, path), 20)

    y, x = np.mgrid[NORTH - 79.5 : NORTH, WEST + 0.5 : WEST + 80].reshape(2, -1)
    rows = np.column_stack([x, y, 0 * x + 20.5])
    (tmp_path / "xyz").mkdir()
    for name, part in {"a.txt": rows, "xyz/a.xyz": rows[:3200], "xyz/b.xyz": rows[3200:]}.items():
        np.savetxt(tmp_path / name, part, "%.2f")
    for name in "a.txt", "xyz", "xyz/*.xyz":
        assert_allclose(xchm.rasterize(LIKE, tmp_path / name, crs=32633), 20.5)


@pytest.mark.parametrize("angle", [20, 90, 1e-7])
def test_a_rotated_raster(tmp_path, angle):
    """Its height rises by a metre every 10 m east."""
    place = Affine.translation(WEST + 40, NORTH - 40) @ Affine.rotation(angle)
    place @= Affine(1, 0, -80, 0, -1, 80)
    x, _ = place @ tuple(np.indices((160, 160))[::-1] + 0.5)
    path = write(tmp_path / "a.tif", (10 + (x - WEST) / 10).astype("f4"), place)
    for form in path, rioxarray.open_rasterio(path)[:, 9:, 5:]:
        assert_allclose(xchm.rasterize(LIKE, form), np.tile(np.arange(8) + 10.5, (8, 1)), atol=0.1)


def test_flat_ground_faces_nowhere():
    out, aspect = made_map(np.full((8, 8), 20.0), 1), np.full((8, 8), 180.0)
    aspect[:4] = -1
    for by in raster(aspect), raster(aspect).chunk():
        table = out.chm.error_by(by.rename("aspect"), out.height)
        assert table["count"].values.tolist() == [0, 0, 0, 0, 32, 0, 0, 0]


def cube_of(**values):
    cube = raw_cube(np.ones((2, 8, 8), "i2"))
    return cube.assign({name: cube.B04 * value for name, value in values.items()}).drop_vars("B04")


@pytest.mark.parametrize(
    "names",
    [
        ("BROADNIR", "NIR", "SWIR1", "SWIR2"),
        ("nir", "nir_narrow", "swir_1", "swir_2"),
        ("nir_1", "nir_2", "swir_2", "swir_3"),
    ],
)
def test_other_tools_names_for_the_bands(names):
    found = cube_of(**dict(zip(names, (100, 200, 300, 400), strict=True))).chm.prepare()
    assert list(found) == ["B08", "B8A", "B11", "B12"]
    assert_allclose(found.to_dataarray()[:, 0, 0, 0], [0.01, 0.02, 0.03, 0.04], atol=1e-6)


def test_names_that_may_mean_other_wavelengths_are_refused():
    with pytest.raises(CubeError, match="which band NIR is"):
        cube_of(RED=400, NIR=3000, SWIR1=900).chm.prepare()
    with pytest.raises(CubeError, match="Landsat"):
        cube_of(red=400, nir08=3000, qa_pixel=1).chm.prepare()
    with pytest.raises(CubeError, match="not from Sentinel-2"):
        cube_of(red=400).assign_attrs(platform="LANDSAT_8").chm.prepare()
    for names in ("B4", "B5", "B6", "B7"), ("red", "nir08", "swir16"):
        cube = cube_of(**dict.fromkeys(names, 400)).drop_attrs(deep=False)
        cube = cube.assign_coords(x=WEST + 30.0 * np.arange(8), y=NORTH - 30.0 * np.arange(8))
        with pytest.raises(CubeError, match="Landsat"):
            cube.chm.prepare(level="L2A")
        assert "B04" in cube.assign_attrs(platform="sentinel-2").chm.prepare(level="L2A")


def test_variables_that_go_unused_are_named():
    with pytest.warns(XchmWarning, match="ndvi, rededge"):
        assert list(cube_of(red=400, ndvi=1, rededge=900).chm.prepare()) == ["B04"]


@pytest.mark.parametrize("as_variables", [False, True])
def test_descriptions_name_a_geotiffs_bands(tmp_path, as_variables):
    values = np.stack([np.full((8, 8), number, "u2") for number in (3000, 400)])
    path = write(tmp_path / "a.tif", values, TRANSFORM, names=["B8", "B4, central wavelength 665"])
    cube = xr.concat([rioxarray.open_rasterio(path, band_as_variable=as_variables)] * 2, DAYS)
    assert_allclose(xchm.prepare(cube, level="L2A").B04, 0.04, atol=1e-6)
    if not as_variables:
        assert_allclose(xchm.prepare(cube.sel(band=[2]), level="L2A").B04, 0.04, atol=1e-6)


@pytest.mark.parametrize(
    "attrs", [{"proj:epsg": 32633}, {"epsg": 32633.0}, {"proj:code": "EPSG:32633"}]
)
def test_a_crs_in_an_attribute(attrs):
    cube = cube_of(red=400).drop_vars("spatial_ref").drop_encoding()
    for form in cube.assign_attrs(attrs), cube.assign(red=cube.red.assign_attrs(attrs)):
        found = form.chm.prepare()
        assert (found.rio.crs, found.rio.transform()) == ("EPSG:32633", TRANSFORM)


@pytest.mark.parametrize("decimals", [0, 1])
def test_noise_around_the_ground_is_no_code(decimals):
    noise = np.random.default_rng(0).normal(0, 1.5, (80, 80)).round(decimals)
    assert_allclose(xchm.rasterize(raster(noise), raster(noise)), noise, atol=1e-6)
