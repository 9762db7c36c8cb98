import numpy as np
import pytest
from affine import Affine
from pyproj import Transformer

from tests.helpers import NORTH, TRANSFORM, WEST, raster
from xchm import LabelError
from xchm.grid import north_up
from xchm.reference import raster as reading
from xchm.reference.raster import read_labels
from xchm.reference.target import settle_units

HEIGHTS = np.random.default_rng(0).uniform(0, 30, (40, 40)).astype(np.float32)
GRID = north_up(raster(HEIGHTS))[1]


def on_grid(reference):
    labels, values = read_labels(reference, GRID), np.full(GRID.shape, np.nan)
    values[labels.window] = labels.values
    return values


def test_the_same_grid_is_unchanged_however_it_is_given(tmp_path):
    reference = raster(HEIGHTS)
    reference.rio.to_raster(tmp_path / "höhe 1.tif")
    reference.to_dataset(name="chm").to_netcdf(tmp_path / "chm.nc")
    forms = [
        tmp_path / "höhe 1.tif",
        str(tmp_path / "chm.nc"),
        reference.sortby("y").T.chunk(7),
        reference.to_dataset(name="chm").reset_coords(),
        reference.drop_vars("spatial_ref"),
    ]
    for form in forms:
        np.testing.assert_allclose(on_grid(form), HEIGHTS, rtol=1e-6)


@pytest.mark.parametrize("side", [2048, 12])
def test_a_finer_raster_is_averaged_where_at_least_half_is_known(tmp_path, monkeypatch, side):
    monkeypatch.setattr(reading, "_SOURCE_SIDE", side)
    fine = HEIGHTS[:, :37].copy()
    fine[:5, :4] = fine[0, 5:7] = -9999  # Untagged.
    fine[5:10, :5] = 255
    raster(fine, TRANSFORM @ Affine.scale(0.2), _FillValue=255).rio.to_raster(tmp_path / "a.tif")
    expected = np.full(GRID.shape, np.nan)
    expected[:8, :7] = HEIGHTS[:, :35].reshape(8, 5, 7, 5).mean((1, 3))
    expected[:2, 0] = np.nan
    expected[0, 1] = fine[:5, 5:10][fine[:5, 5:10] >= 0].mean()
    np.testing.assert_allclose(on_grid(tmp_path / "a.tif"), expected, rtol=1e-5)


def test_a_coarser_packed_raster(tmp_path):
    packed = raster(np.int16([[100, 200], [300, -1]]), TRANSFORM @ Affine.scale(20), _FillValue=-1)
    packed.assign_attrs(scale_factor=0.1).rio.to_raster(tmp_path / "a.tif")
    expected = np.kron([[10, 20], [30, np.nan]], np.ones((20, 20)))
    np.testing.assert_allclose(on_grid(tmp_path / "a.tif"), expected, rtol=1e-6)


@pytest.mark.parametrize(("crs", "step"), [(4326, 2e-5), (3035, 2)])
def test_another_crs_lands_in_the_right_place(crs, step):
    x, y = Transformer.from_crs(32633, crs, always_xy=True).transform(WEST - 150, NORTH + 150)
    blank = raster(np.zeros((500, 500)), Affine(step, 0, x, 0, -step, y), crs)
    back = Transformer.from_crs(crs, 32633, always_xy=True)
    east, north = back.transform(*np.meshgrid(blank.x, blank.y))
    result = on_grid(blank.copy(data=(east - WEST) + (NORTH - north)))
    np.testing.assert_allclose(result, (GRID.x - WEST) + (NORTH - GRID.y)[:, None], atol=1)


@pytest.mark.parametrize(
    ("reference", "message"),
    [
        (raster(HEIGHTS, crs=32634), "does not overlap.*zone 34N.*zone 33N"),
        (raster(HEIGHTS * np.nan), "missing"),
        (raster(HEIGHTS * 0, _FillValue=0), "missing"),
        (raster(HEIGHTS)[1:].drop_vars("spatial_ref"), "no CRS"),
        (raster(HEIGHTS).expand_dims(band=3), "Select one layer"),
        ("nowhere.tif", "Can't open"),
        (HEIGHTS, "got ndarray"),
    ],
)
def test_bad_references_name_the_fix(reference, message):
    with pytest.raises(LabelError, match=message):
        read_labels(reference, GRID)


def test_a_truncated_file_is_not_taken_for_holes(tmp_path):
    path = tmp_path / "a.tif"
    raster(HEIGHTS).rio.to_raster(path, driver="COG")
    path.write_bytes(path.read_bytes()[:-3000])
    with pytest.raises(LabelError, match="Copy the file again"):
        read_labels(path, GRID)


def test_units():
    def settle(values, target="height", units=None, **attrs):
        return settle_units(target, units, [read_labels(raster(values, **attrs), GRID)])

    assert [settle(HEIGHTS), settle(HEIGHTS, "cover")] == ["m", None]
    assert settle(HEIGHTS * 100, units="cm") == "cm"
    sites = [read_labels(raster(HEIGHTS, units=units), GRID) for units in ("Meters", "t/ha")]
    assert settle_units("biomass", None, sites[1:]) == "t/ha"
    with pytest.raises(LabelError, match="one unit"):
        settle_units("height", None, sites)
    for values in HEIGHTS * 100, HEIGHTS + 800:
        with pytest.raises(LabelError, match=r"implausible.*units="):
            settle(values)
