"""Labels from LAS and LAZ point clouds."""

import shutil

import laspy
import numpy as np
import pytest
from laspy.vlrs.known import GeoKeyDirectoryVlr, GeoKeyEntryStruct, WktCoordinateSystemVlr
from pyproj import CRS

import xchm
from tests.helpers import NORTH, WEST, raster
from xchm import LabelError
from xchm.reference import las, lidar

pytestmark = pytest.mark.filterwarnings("error::xchm.XchmWarning")

HEIGHTS = np.random.default_rng(0).uniform(2, 30, (6, 8)).astype(np.float32)
LIKE = raster(HEIGHTS)
# The same ground in another CRS. Labels land on it only if the point cloud's own CRS is known.
SHIFTED = LIKE.assign_coords(x=LIKE.x - 1e5).rio.write_crs(
    "+proj=tmerc +lon_0=15 +k=0.9996 +x_0=400000 +datum=WGS84"
)


def point_cloud(slope=0.3, crs="EPSG:32633", up=1.0, ground=2, west=0, east=80):
    """Simulated: flat-topped 10 m stands on a plane, one crown point a metre, and birds."""
    down, across = np.mgrid[0.5:60, west + 0.5 : east].reshape(2, -1)
    floor = (900 + slope * (down - across)) * bool(slope)
    crowns = floor + HEIGHTS[(down // 10).astype(int), (across // 10).astype(int)]
    header = laspy.LasHeader(version="1.4", point_format=6)
    header.scales, header.offsets = np.full(3, 0.001), np.array([WEST, NORTH, 0])
    header.add_crs(CRS(crs))
    data = laspy.LasData(header)
    data.x, data.y = WEST + np.tile(across, 3), NORTH - np.tile(down, 3)
    data.z = np.concatenate([floor, crowns, crowns + 60]) / up
    data.classification = np.repeat([ground, 5, 18], len(down))
    return data


@pytest.mark.parametrize(
    "form",
    [{}, {"slope": 0}, {"slope": 0, "ground": 1}, {"crs": "EPSG:32633+6360", "up": 1200 / 3937}],
    ids=["raw", "normalised", "unclassified", "feet"],
)
def test_heights_are_above_the_ground_and_in_metres(tmp_path, form):
    point_cloud(**form).write(tmp_path / "a.laz")
    for reference in tmp_path / "a.laz", laspy.read(tmp_path / "a.laz"):
        np.testing.assert_allclose(xchm.rasterize(LIKE, reference), HEIGHTS, atol=0.05)


def test_files_chunks_and_tiles_leave_no_seams(tmp_path, monkeypatch):
    monkeypatch.setattr(las, "_CHUNK", 1000)
    monkeypatch.setattr(lidar, "_TILE_METRES", 30)
    point_cloud(east=35).write(tmp_path / "west.las")
    point_cloud(west=35).write(tmp_path / "east.LAZ")
    np.testing.assert_allclose(xchm.rasterize(LIKE, tmp_path), HEIGHTS, atol=0.05)


def test_bad_point_clouds_name_the_fix(tmp_path):
    with pytest.raises(LabelError, match=r"no points are classed as ground.*smrf"):
        xchm.rasterize(LIKE, point_cloud(ground=1))
    with pytest.raises(LabelError, match="does not overlap"):
        xchm.rasterize(LIKE, point_cloud(crs="EPSG:32634"))
    for path in tmp_path / "a.las", tmp_path / "a.laz":
        point_cloud().write(path)
        path.write_bytes(path.read_bytes()[:-3000])
        with pytest.raises(LabelError, match="copy the file again"):
            xchm.rasterize(LIKE, path)


def with_points(data, down, across, above, kind):
    """Add returns over a normalised point cloud."""
    more = laspy.LasData(data.header, data.points[: len(down)].copy())
    more.x, more.y, more.z = WEST + np.array(across), NORTH - np.array(down), np.array(above)
    more.classification = np.full(len(down), kind)
    data.points = laspy.ScaleAwarePointRecord(
        np.concatenate([data.points.array, more.points.array]),
        data.point_format,
        data.header.scales,
        data.header.offsets,
    )
    return data


@pytest.mark.parametrize("kind", [13, 14, 15, 16, 17, 19, 64, 65, 66, 67])
def test_wires_pylons_and_bridges_are_no_canopy(kind):
    data = with_points(
        point_cloud(0), np.full(80, 25.0), np.arange(80) + 0.5, np.full(80, 45.0), kind
    )
    np.testing.assert_allclose(xchm.rasterize(LIKE, data, aggregate="max"), HEIGHTS, atol=0.05)


@pytest.mark.parametrize("tile", [30, 320])
def test_isolated_returns_are_dropped_and_a_thin_tree_is_kept(monkeypatch, tile):
    """The tree's six returns lie on both sides of a tile's edge."""
    monkeypatch.setattr(lidar, "_TILE_METRES", tile)
    data = with_points(point_cloud(0), [5, 45, 45.5], [5, 65, 65], [85, 60, 61], 1)
    data = with_points(data, [15] * 6, [29, 29.3, 29.6, 30.2, 30.5, 31], [50] * 6, 1)
    expected = HEIGHTS.copy()
    expected[1, 2:4] = 50
    np.testing.assert_allclose(xchm.rasterize(LIKE, data, aggregate="max"), expected, atol=0.05)


def stating(data, record):
    data.header.vlrs[:] = [record] if record else []
    return data


def spelled_out_utm():
    keys, record = {1024: 1, 2048: 4326, 3072: 32767, 3074: 16033, 3076: 9001}, GeoKeyDirectoryVlr()
    record.geo_keys = [GeoKeyEntryStruct(key, 0, 1, value) for key, value in keys.items()]
    record.geo_keys_header.number_of_keys = len(keys)
    return record


def test_a_crs_that_is_spelled_out_or_only_named(tmp_path):
    local = WktCoordinateSystemVlr('LOCAL_CS["WGS 84 / UTM zone 33N",UNIT["metre",1]]')
    for record in spelled_out_utm(), local:
        stating(point_cloud(), record).write(tmp_path / "a.las")
        np.testing.assert_allclose(xchm.rasterize(SHIFTED, tmp_path / "a.las"), HEIGHTS, atol=0.05)


@pytest.mark.parametrize("wkt", [None, 'COMPD_CS["Survey"', CRS(4326).to_wkt()])
def test_a_tile_without_a_usable_crs_takes_its_neighbours(tmp_path, wkt):
    point_cloud(east=35).write(tmp_path / "a.las")
    stating(point_cloud(west=35), wkt and WktCoordinateSystemVlr(wkt)).write(tmp_path / "b.las")
    with pytest.warns(xchm.XchmWarning, match=r"b\.las.*zone 33N"):
        np.testing.assert_allclose(xchm.rasterize(SHIFTED, tmp_path), HEIGHTS, atol=0.05)
    with pytest.raises(LabelError, match="crs="):
        xchm.rasterize(SHIFTED, tmp_path / "b.las")


def test_a_tile_that_states_another_zone_is_named(tmp_path):
    point_cloud(east=40).write(tmp_path / "a.las")
    point_cloud(west=40, crs="EPSG:32634").write(tmp_path / "b.las")
    with pytest.warns(xchm.XchmWarning, match=r"34N.*b\.las.*crs="):
        assert xchm.rasterize(LIKE, tmp_path).count() == 24


def test_tiles_in_the_subfolders_of_a_zip_file(tmp_path):
    (tmp_path / "survey/west").mkdir(parents=True)
    point_cloud(east=35).write(tmp_path / "survey/west/a.laz")
    point_cloud(west=35).write(tmp_path / "survey/b.las")
    (tmp_path / "survey/notes.txt").write_text("Flown in June")
    path = shutil.make_archive(str(tmp_path / "all"), "zip", tmp_path, "survey")
    np.testing.assert_allclose(xchm.rasterize(LIKE, path), HEIGHTS, atol=0.05)


def test_an_old_survey_may_keep_its_vegetation_in_the_class_of_pylons():
    data = with_points(
        point_cloud(0), np.full(80, 25.0), np.arange(80) + 0.5, np.full(80, 45.0), 14
    )
    data.classification = np.where(data.classification == 5, 15, data.classification)
    old = laspy.convert(data, point_format_id=1)
    np.testing.assert_allclose(xchm.rasterize(LIKE, old, aggregate="max"), HEIGHTS, atol=0.05)
