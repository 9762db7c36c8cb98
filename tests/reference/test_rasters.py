"""Labels from rasters in any CRS and resolution."""

import numpy as np
import pytest
import rasterio
import xarray as xr
from affine import Affine
from pyproj import Transformer

import xchm
from tests.helpers import NORTH, TRANSFORM, WEST, no_computing, raster
from xchm import LabelError, XchmError
from xchm.reference import rasters

HEIGHTS = np.random.default_rng(0).uniform(0, 30, (40, 40)).astype(np.float32)
LIKE = raster(HEIGHTS)
FINE = TRANSFORM @ Affine.scale(0.2)


def on_grid(reference, **keywords):
    return xchm.rasterize(LIKE, reference, **keywords).values


def test_the_same_grid_is_unchanged_however_it_is_given(tmp_path):
    LIKE.rio.to_raster(tmp_path / "höhe [1].tif")
    LIKE.to_dataset(name="chm").to_netcdf(tmp_path / "chm.nc")
    with rasterio.open(tmp_path / "höhe [1].tif") as file:
        forms = [
            tmp_path / "höhe [1].tif",
            str(tmp_path / "chm.nc"),
            file,
            LIKE.sortby("y").T.chunk(7),
            LIKE.to_dataset(name="chm").reset_coords(),
            LIKE.drop_vars("spatial_ref"),
        ]
        for form in forms:
            np.testing.assert_allclose(on_grid(form), HEIGHTS, rtol=1e-6)


def test_the_result_follows_the_cubes_own_axes():
    result = LIKE.sortby("y").chm.rasterize(LIKE)
    np.testing.assert_allclose(result, HEIGHTS[::-1], rtol=1e-6)
    np.testing.assert_array_equal(result.y, LIKE.y[::-1])
    assert (result.name, result.units, result.rio.crs) == ("height", "m", LIKE.rio.crs)


@pytest.mark.parametrize("side", [2048, 12])
def test_a_finer_raster_is_averaged_where_at_least_half_is_known(tmp_path, monkeypatch, side):
    monkeypatch.setattr(rasters, "_SOURCE_SIDE", side)
    fine = HEIGHTS[:, :37].copy()
    fine[:5, :4] = fine[0, 5:7] = -9999  # Untagged.
    fine[5:10, :5] = 255
    raster(fine, FINE, _FillValue=255).rio.to_raster(tmp_path / "a.tif")
    expected = np.full(LIKE.shape, np.nan)
    expected[:8, :7] = HEIGHTS[:, :35].reshape(8, 5, 7, 5).mean((1, 3))
    expected[:2, 0] = np.nan
    expected[0, 1] = fine[:5, 5:10][fine[:5, 5:10] >= 0].mean()
    np.testing.assert_allclose(on_grid(tmp_path / "a.tif"), expected, rtol=1e-5)


@pytest.mark.parametrize(("aggregate", "percent"), [("max", 100), ("median", 50), ("p95", 95)])
def test_percentiles(aggregate, percent):
    fine = np.where(HEIGHTS < 3, np.nan, HEIGHTS)
    result = on_grid(raster(fine, FINE), aggregate=aggregate)
    expected = np.nanpercentile(fine.reshape(8, 5, 8, 5), percent, (1, 3))
    np.testing.assert_allclose(result[:8, :8], expected, rtol=1e-5)
    assert np.isfinite(result).sum() == 64


@pytest.mark.parametrize("nodata", [-1, None])
def test_a_coarser_packed_raster(tmp_path, nodata):
    values = np.int16([[1000, 2000], [3000, nodata or -9999]])
    packed = raster(values, TRANSFORM @ Affine.scale(20)).rio.write_nodata(nodata)
    packed.assign_attrs(scale_factor=0.01).rio.to_raster(tmp_path / "a.tif")
    expected = np.kron([[10, 20], [30, np.nan]], np.ones((20, 20)))
    np.testing.assert_allclose(on_grid(tmp_path / "a.tif"), expected, rtol=1e-6)


@pytest.mark.parametrize(("crs", "step"), [(4326, 2e-5), (3035, 2)])
@pytest.mark.parametrize("aggregate", ["mean", "median"])
def test_another_crs_lands_in_the_right_place(crs, step, aggregate):
    x, y = Transformer.from_crs(32633, crs, always_xy=True).transform(WEST - 150, NORTH + 150)
    blank = raster(np.zeros((500, 500)), Affine(step, 0, x, 0, -step, y), crs)
    back = Transformer.from_crs(crs, 32633, always_xy=True)
    east, north = back.transform(*np.meshgrid(blank.x, blank.y))
    ramp = blank.copy(data=(east - WEST) + (NORTH - north))
    expected = (LIKE.x.values - WEST) + (NORTH - LIKE.y.values)[:, None]
    np.testing.assert_allclose(
        on_grid(ramp, target="ramp", aggregate=aggregate), expected, atol=1.5
    )


def test_tiles_that_cut_through_pixels_equal_their_whole(tmp_path):
    whole = raster(HEIGHTS, FINE)
    for i, rows in enumerate([slice(0, 13), slice(13, 40)]):
        (tmp_path / f"row {i}").mkdir()
        for j, columns in enumerate([slice(0, 22), slice(22, 40)]):
            whole[rows, columns].rio.to_raster(tmp_path / f"row {i}" / f"{j}.TIF")
    (tmp_path / "readme.txt").write_text("Tiles")
    (tmp_path / "._0.tif").write_text("A resource fork")
    for form in tmp_path, f"{tmp_path}/*/*.TIF", sorted(tmp_path.rglob("*.TIF")):
        np.testing.assert_allclose(on_grid(form), on_grid(whole), rtol=1e-6)
    whole[:13, :22].rio.to_raster(tmp_path / "terrain.tif")
    with pytest.raises(LabelError, match=r"same ground.*pattern"):
        on_grid(tmp_path)


@pytest.mark.parametrize(("units", "factor"), [("cm", 100), ("Feet", 1 / 0.3048), ("metres", 1)])
def test_heights_become_metres(tmp_path, units, factor):
    raster(HEIGHTS * factor).rio.to_raster(tmp_path / "a.tif")
    np.testing.assert_allclose(on_grid(tmp_path / "a.tif", units=units), HEIGHTS, rtol=1e-5)
    with rasterio.open(tmp_path / "a.tif", "r+") as file:
        file.units = [units]
    np.testing.assert_allclose(on_grid(tmp_path / "a.tif"), HEIGHTS, rtol=1e-5)


def test_other_targets_keep_their_units_and_a_ceiling_drops_outliers():
    result = LIKE.chm.rasterize(raster(HEIGHTS * 20, units="t/ha"), target="biomass", ceiling=400)
    np.testing.assert_allclose(result, np.where(HEIGHTS > 20, np.nan, HEIGHTS * 20), rtol=1e-6)
    assert result.units == "t/ha"


def test_a_large_grid_is_lazy():
    x, y = WEST + 5 + 10.0 * np.arange(30_000), NORTH - 5 - 10.0 * np.arange(30_000)
    with no_computing():
        result = xr.Dataset(coords={"x": x, "y": y}).rio.write_crs(32633).chm.rasterize(LIKE)
    np.testing.assert_allclose(result[3:40:2, 7], HEIGHTS[3::2, 7], rtol=1e-6)
    assert result[-9:, -9:].isnull().all()


@pytest.mark.parametrize(
    ("reference", "keywords", "message"),
    [
        (raster(HEIGHTS, crs=32634), {}, "does not overlap.*zone 34N.*zone 33N"),
        (raster(HEIGHTS * np.nan), {}, "missing"),
        (raster(HEIGHTS * 0, _FillValue=0), {}, "missing"),
        (LIKE[1:].drop_vars("spatial_ref"), {}, "no CRS"),
        (LIKE.expand_dims(band=3), {}, "Select one layer"),
        (raster(HEIGHTS * 100), {}, "implausible.*units="),
        (raster(HEIGHTS + 800), {}, "implausible.*terrain"),
        (raster(HEIGHTS, units="t/ha"), {}, "target="),
        ("nowhere.tif", {}, "Can't open"),
        (HEIGHTS, {}, "got ndarray"),
        (LIKE, {"aggregate": "p101"}, "aggregate="),
        (LIKE, {"crs": "EPSG:0"}, "crs="),
    ],
)
def test_bad_references_name_the_fix(reference, keywords, message):
    with pytest.raises(XchmError, match=message):
        on_grid(reference, **keywords)


def test_a_misspelt_option_is_refused_with_the_right_name():
    with pytest.raises(TypeError, match=r"'agregate'.*'aggregate'"):
        on_grid(LIKE, agregate="max")


def test_a_truncated_file_is_not_taken_for_holes(tmp_path):
    path = tmp_path / "a.tif"
    LIKE.rio.to_raster(path, driver="COG")
    path.write_bytes(path.read_bytes()[:-3000])
    with pytest.raises(LabelError, match="Copy the file again"):
        on_grid(path)
