import geopandas as gpd
import numpy as np
import pytest
import shapely
from affine import Affine
from exactextract import exact_extract
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import t
from shapely.affinity import affine_transform

from tests.helpers import CORRELATION, TRANSFORM, made_map, raster
from xchm import XchmError
from xchm.assessment import validated_map
from xchm.core.geometry import read_area

SHAPE = 30, 41


@pytest.fixture(scope="module")
def out():
    generator = np.random.default_rng(0)
    height = generator.uniform(0, 40, SHAPE)
    height[20:24, 5:30] = np.nan
    return made_map(height, generator.uniform(1, 25, SHAPE), unfamiliar=height > 30)


def placed(*shapes, transform=TRANSFORM):
    """From (column, row)."""
    moved = [shape and affine_transform(shape, transform.to_shapely()) for shape in shapes]
    return gpd.GeoDataFrame({"name": list("abcdefghij")[: len(shapes)]}, geometry=moved, crs=32633)


def by_brute_force(out, shape):
    rows, columns = np.indices(SHAPE).reshape(2, -1)
    shares = shapely.area(
        shapely.intersection(shapely.box(columns, rows, columns + 1, rows + 1), shape)
    )
    used = (shares > 0) & out.height.notnull().values.ravel()
    weights, rows, columns = shares[used] / shares[used].sum(), rows[used], columns[used]
    deviations = weights * out.variance.values[rows, columns] ** 0.5
    distances = 10.0 * sum(abs(np.subtract.outer(axis, axis)) for axis in (rows, columns))
    error = np.sqrt(deviations @ CORRELATION(distances) @ deviations)
    return weights @ out.height.values[rows, columns], error, shares[used].sum() / shape.area


STANDS = (
    shapely.Point(20.3, 14.6).buffer(13).difference(shapely.box(15.2, 9, 24, 13.5)),
    shapely.box(3.25, 2.25, 3.5, 2.75),
    shapely.box(8, 8, 16, 16),
    shapely.MultiPolygon([shapely.box(0.5, 25, 3, 29), shapely.box(36, 0.2, 40.7, 3)]),
    shapely.Polygon([(-9, -4), (70, 10), (12.5, 19)]),
    shapely.box(-1000, -1000, 1000, 1000),
)


@pytest.mark.parametrize("side", [8, 1024])
def test_means_and_errors_equal_a_sum_over_all_pairs(out, side, monkeypatch):
    monkeypatch.setattr(validated_map, "SIDE", side)
    result = out.chm.zonal(placed(*STANDS))
    expected = np.array([by_brute_force(out, shape) for shape in STANDS])
    np.testing.assert_allclose(result[["mean", "std_error", "mapped"]], expected, 1e-5, 1e-6)
    reach = t.ppf(0.95, 29) * result.std_error
    np.testing.assert_allclose(result.upper, result["mean"] + reach)
    np.testing.assert_allclose(result.lower, (result["mean"] - reach).clip(0))


@given(st.lists(st.tuples(st.floats(-5, 45), st.floats(-5, 35)), min_size=3, max_size=7))
def test_any_outline_even_one_that_crosses_itself(out, corners):
    shape = shapely.Polygon(np.round(corners, 2))
    valid = shapely.make_valid(shape, method="structure", keep_collapsed=False)
    result = out.chunk(7).chm.zonal(placed(shape, STANDS[1])).iloc[0]
    if valid.intersection(shapely.box(0, 0, 41, 20)).area > 0.01:
        np.testing.assert_allclose(result["mean"], by_brute_force(out, valid)[0], 1e-4)
    elif not valid.intersects(shapely.box(0, 0, 41, 30)):
        assert result.mapped == 0


def test_means_equal_exactextracts(out, tmp_path):
    out.height.rio.write_nodata(np.nan).rio.to_raster(tmp_path / "height.tif")
    stands = placed(*STANDS)
    expected = exact_extract(str(tmp_path / "height.tif"), stands, "mean", output="pandas")
    np.testing.assert_allclose(out.chm.zonal(stands)["mean"], expected["mean"], 1e-5)


def test_rows_come_back_as_they_were_given(out, tmp_path):
    far, none = shapely.box(500, 500, 510, 510), shapely.box(10, 21, 12, 23)
    stands = placed(STANDS[0], None, far, none, shapely.Polygon()).set_axis([7, 7, 3, 1, 0])
    expected = out.chm.zonal(stands)
    assert expected["mean"].notna().tolist() == [True, False, False, False, False]
    assert expected.mapped.tolist()[1:] == [0, 0, 0, 0]
    assert expected[list(stands)].equals(stands)
    assert 0.15 < expected.unfamiliar.iloc[0] < 0.35
    stands.to_crs(4326).to_file(tmp_path / "forêt 1.gpkg")
    for given_as in (
        tmp_path / "forêt 1.gpkg",
        stands.geometry.to_crs(3035),
        stands.geometry.iloc[0],
    ):
        found = out.sortby("y").chm.zonal(given_as)
        np.testing.assert_allclose(found["mean"].iloc[0], expected["mean"].iloc[0], 1e-4)
    assert out.chm.zonal(tmp_path / "forêt 1.gpkg").crs == 4326


def test_stands_and_areas_find_their_crs_by_one_rule(out):
    stands = placed(STANDS[2])
    degrees, european = stands.to_crs(4326), stands.to_crs(3035)
    mean, bounds = out.chm.zonal(stands)["mean"][0], degrees.total_bounds
    features = degrees.geometry.__geo_interface__
    for form in (
        degrees.geometry[0],
        degrees.geometry.to_numpy(),
        degrees.iloc[0],
        features,
        features["features"][0],
        {"features": [{"geometry": features["features"][0]["geometry"]}]},
        [european],
    ):
        assert out.chm.zonal(form)["mean"][0] == pytest.approx(mean, rel=1e-4)
        np.testing.assert_allclose(read_area(None, form).lonlat.bounds, bounds, atol=1e-7)
    assert out.chm.zonal(degrees.__geo_interface__)["name"].tolist() == ["a"]
    # Only a map has a CRS to offer for bare shapes in metres.
    assert out.chm.zonal(stands.geometry[0])["mean"][0] == mean
    with pytest.raises(XchmError, match=r"split= spans .* not longitude"):
        read_area(None, stands.geometry[0], keyword="split")
    for message, form in [
        ("has no CRS", degrees.set_crs(None, allow_override=True)),
        ("holds shapes in several CRSs", [degrees, european]),
        ("holds no shape", []),
        ("holds no shape", {"type": "FeatureCollection", "features": []}),
        ("holds no shape", shapely.Polygon()),
        ("takes a vector file", (1, 2, 3, 4)),
    ]:
        with pytest.raises(XchmError, match=f"polygons= {message}"):
            out.chm.zonal(form)
        with pytest.raises(XchmError, match=f"split= {message}"):
            read_area(None, form, keyword="split")


def test_a_map_in_degrees_has_the_same_errors(out):
    stands = placed(shapely.box(4, 3, 36, 18))
    before, after = (m.chm.zonal(stands) for m in (out, out.rio.reproject(4326, resolution=3e-5)))
    np.testing.assert_allclose(after["mean"], before["mean"], 0.01)
    np.testing.assert_allclose(after.std_error, before.std_error, 0.05)


def test_wrong_polygons_are_named(out):
    for message, polygons in {
        "Row 1 is a Point": placed(STANDS[0], shapely.Point(3, 3)),
        "No polygon overlaps": placed(STANDS[0], transform=Affine.identity()),
        "no CRS": gpd.GeoDataFrame(geometry=[STANDS[0]]),
        "already have the columns": placed(STANDS[0]).assign(Mean=1),
        "no shape": placed(STANDS[0]).iloc[:0],
        "can't be read": "missing.gpkg",
        "got int": 3,
    }.items():
        with pytest.raises(XchmError, match=message):
            out.chm.zonal(polygons)


def test_objects_by_hand():
    truth = np.repeat([[1.0, 5, 15, 25]], 10, 1).repeat(10, 0)
    out = made_map(np.repeat([[1.5, 12, 15, 19]], 10, 1).repeat(10, 0), 1)
    truth[:5, :10] = np.nan
    stands = placed(
        *(shapely.box(x, 0, x + w, 10) for x, w in [(0, 10), (10, 2), (99, 1), (20, 10), (30, 3)])
    )
    result = out.chm.score_objects(stands, raster(truth))
    assert result.object.values.tolist() == [0, 1, 3, 4]
    assert result.confusion.values.tolist() == [
        [1, 0, 0, 0],
        [0, 0, 1, 0],
        [0, 0, 1, 0],
        [0, 0, 1, 0],
    ]
    assert result.object_accuracy == 0.5
    assert result.area_accuracy == pytest.approx(1.5 / 2)
    assert out.chm.score_objects(stands, raster(truth), classes=[0, 3, 50]).object_accuracy == 1
