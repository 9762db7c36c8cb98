"""Which pixels `open_stac` gives, and where it puts them."""

import json

import geopandas
import numpy as np
import odc.stac
import pystac
import pytest
import rasterio
import shapely
import xarray as xr
from affine import Affine
from hypothesis import given
from hypothesis import strategies as st
from pyproj import Transformer

import xchm
from tests.catalogues import JP2, degrees, make_item, moved, noise, write_item, write_raster
from tests.helpers import NORTH, TRANSFORM, WEST, assert_same_map, no_computing
from tests.servers import serving
from xchm import CubeError, XchmError

DAY = "2023-06-01T10:00:00"


def numbers(layer):
    return np.rint(np.nan_to_num(layer.values, nan=0) * 1e4).astype(int)


def flat(value, side=8):
    return {"B04": np.full((side, side), value, np.uint16)}


def test_the_cube_is_lazy_and_equals_a_users_own_after_prepare(archive):
    with no_computing():
        cube = xchm.open_stac(archive.items)
        assert cube.chm.prepare().B04.data.name == cube.B04.data.name
    items = [pystac.Item.from_dict(item) for item in archive.items]
    xr.testing.assert_equal(cube.compute(), odc.stac.load(items).chm.prepare(items=items))
    assert (cube.rio.crs, cube.rio.transform()) == ("EPSG:32633", TRANSFORM)


@pytest.mark.parametrize(
    "profile",
    [
        {"profile": JP2},
        {"compress": "lzw", "predictor": 1},
        {"compress": "zstd", "bigtiff": "yes"},
        {"profile": {"driver": "GTiff"}},
        {"profile": {"driver": "GTiff", "tiled": True, "endianness": "big", "sparse_ok": True}},
    ],
)
def test_file_formats_and_band_resolutions(tmp_path, profile):
    layers = {band: noise((300, 420), band) for band in ("B01", "B04", "B11", "SCL")}
    layers["B04"][:256, :256] = 0
    item = write_item(tmp_path / "a é b", "a", DAY, layers, **profile)
    cube = xchm.open_stac(item, chunks=173).compute().isel(time=0)
    for band, size in ("B01", 6), ("B04", 1), ("B11", 2):
        np.testing.assert_array_equal(
            numbers(cube[band]), np.kron(layers[band], np.ones((size,) * 2))
        )
    np.testing.assert_array_equal(cube.SCL[::2, ::2], layers["SCL"])
    assert cube.B04[:256, :256].isnull().all()


def test_reprocessed_items_mosaic_after_their_offsets_with_the_newest_on_top(tmp_path):
    """The files have no nodata tag, and the ids sort the wrong way."""
    old, new = flat(300), flat(1500)
    new["B04"][:, 4:], new["B04"][0, 0], old["B04"][7, 7] = 0, 65535, 0
    items = [
        write_item(
            tmp_path,
            name,
            time,
            layers,
            properties={"s2:processing_baseline": baseline, "s2:datatake_id": f"G_N{baseline}"},
        )
        for name, time, layers, baseline in [
            ("z", "2017-06-01T10:00:00", old, "02.05"),
            ("a", "2017-06-01T10:09:00", new, "05.00"),
        ]
    ]
    expected = np.tile([500] * 4 + [300] * 4, (1, 8, 1))
    expected[0, 0, 0], expected[0, 7, 7] = 300, 0
    np.testing.assert_array_equal(numbers(xchm.open_stac(items).B04), expected)


def test_a_declared_nodata_value_is_missing(tmp_path):
    values = np.array([[-9999, 7777, 400]], np.int16)
    item = write_item(tmp_path, "a", DAY, {"B04": values}, nodata=-9999)
    item["assets"]["B04"]["raster:bands"][0]["nodata"] = 7777
    assert numbers(xchm.open_stac(item).B04).tolist() == [[[0, 0, 400]]]


def test_a_coarser_grid_averages_only_valid_pixels(tmp_path):
    values = np.array([[1200, 0, 1100, 1300, 0, 0], [1400, 0, 1500, 1700, 0, 0]], np.uint16)
    item = write_item(
        tmp_path, "a", DAY, {"B04": values}, properties={"s2:processing_baseline": "04.00"}
    )
    assert numbers(xchm.open_stac(item, resolution=20).B04).tolist() == [[[300, 400, 0]]]


@pytest.mark.parametrize(("longitude", "zones"), [(18, (32633, 32634)), (180, (32660, 32601))])
def test_across_utm_zones_and_the_antimeridian(tmp_path, longitude, zones):
    """Each file numbers its pixels, so the cube shows which one it took."""
    side, items, corners = 200, [], []
    index = np.arange(1, side**2 + 1, dtype=np.uint16).reshape(side, side)
    for i, epsg in enumerate(zones):
        x, y = Transformer.from_crs(4326, epsg, always_xy=True).transform(longitude, 60)
        corners.append((round(x, -1) - (1200, 800)[i], round(y, -1) + 1000))
        items.append(
            write_item(tmp_path, str(i), f"2023-06-0{i + 1}", {"B04": index}, corners[i], epsg)
        )
    west, east = longitude - 0.02, (longitude + 0.03 + 180) % 360 - 180
    cube = xchm.open_stac(items, bbox=(west, 59.99, east, 60.01), chunks=77).compute()
    assert cube.rio.crs.to_epsg() == zones[1]
    assert cube.sizes["x"] < 320
    for i, epsg in enumerate(zones):
        x, y = Transformer.from_crs(zones[1], epsg).transform(*np.meshgrid(cube.x, cube.y))
        rows, columns = (corners[i][1] - y) / 10, (x - corners[i][0]) / 10
        inside = (rows >= 0) & (rows < side) & (columns >= 0) & (columns < side)
        expected = np.where(inside, rows // 1 * side + columns // 1 + 1, 0)
        clear = (np.abs(rows - rows.round()) > 1e-3) & (np.abs(columns - columns.round()) > 1e-3)
        assert inside.mean() > 0.4
        np.testing.assert_array_equal(numbers(cube.B04[i])[clear], expected[clear])
    whole = xchm.open_stac(items, bbox=(west, 59.99, east, 60.01), chunks=-1)
    xr.testing.assert_equal(cube, whole.compute())
    assert xchm.open_stac(items).sizes["x"] < 320


def test_an_item_whose_footprint_circles_the_earth_is_not_found_elsewhere(tmp_path, archive):
    far = write_item(tmp_path, "far", "2023-05-02", flat(500), (300_000, NORTH), 32601)
    far["geometry"] = shapely.geometry.mapping(shapely.box(-179.95, 40, 179.95, 50))
    cube = xchm.open_stac([*archive.items, far], bbox=archive.items[0]["bbox"], bands=["B04"])
    assert (cube.sizes["time"], cube.rio.crs.to_epsg()) == (4, 32633)


def test_a_stated_crs_and_resolution(archive):
    cube = xchm.open_stac(archive.items, crs=3035, resolution=30, bands="red")
    assert (cube.rio.crs.to_epsg(), cube.rio.resolution()) == (3035, (30, -30))
    assert (cube.x % 30 == 15).all()
    assert float(cube.B04.mean()) == pytest.approx(0.16, abs=0.002)
    assert float(cube.B04.std()) < 0.04  # Nearest pixels would vary by 0.08.


def test_items_without_a_grid_take_their_files(archive):
    bare = json.loads(json.dumps(archive.items).replace("proj:", "other:"))
    xr.testing.assert_equal(xchm.open_stac(bare), xchm.open_stac(archive.items))


@given(st.data())
def test_any_cut_of_the_cube_reads_the_right_pixels(archive, data):
    cube = xchm.open_stac(archive.items, chunks={"time": 2, "x": 50})[["B11"]]
    cut = {
        dim: data.draw(
            st.slices(size)
            | st.integers(0, size - 1)
            | st.lists(st.integers(0, size - 1), min_size=1, max_size=3)
        )
        for dim, size in cube.sizes.items()
    }
    xr.testing.assert_equal(cube.isel(cut).compute(), cube.compute().isel(cut))


TRIANGLE = shapely.Polygon(
    [(WEST + 203, NORTH - 101), (WEST + 1207, NORTH - 102), (WEST + 204, NORTH - 905)]
)


@pytest.mark.parametrize("form", ["gpkg", "shp", "geojson", "frame", "shape", "features"])
def test_a_geometry_masks_the_cube_and_the_map(archive, tmp_path, form):
    frame = geopandas.GeoDataFrame(geometry=[TRIANGLE], crs=32633)
    forms = {"frame": frame.to_crs(3035), "shape": frame.to_crs(4326).geometry[0]}
    forms["features"] = frame.to_crs(4326).__geo_interface__
    if form not in forms:
        frame.to_file(tmp_path / f"forêt.{form}")
    cube = xchm.open_stac(
        archive.items, geometry=forms.get(form, tmp_path / f"forêt.{form}"), chunks=33
    )
    assert cube.rio.bounds() == (WEST + 200, NORTH - 910, WEST + 1210, NORTH - 100)
    distance = shapely.distance(TRIANGLE, shapely.points(*np.meshgrid(cube.x, cube.y)))
    valid = cube.B04[0].notnull().values
    assert valid[distance < 4.8].all()
    assert not valid[distance > 5.1].any()
    result = cube.chm.predict(archive.model, precision="exact", chunks=24).compute()
    assert (result.height.notnull() == valid).all()
    assert_same_map(result, cube.compute().chm.predict(archive.model, precision="exact").compute())


def test_a_point_is_one_pixel_and_a_crossed_ring_is_mended(archive):
    points = geopandas.GeoSeries(shapely.points([(WEST + 11, NORTH - 11)]), crs=32633)
    cube = xchm.open_stac(archive.items, geometry=points)
    assert numbers(cube.B04[0]).tolist() == [[noise((96, 144), seed=[0, 0])[1, 1]]]
    bow = shapely.Polygon(np.add([(0, 0), (400, -400), (400, 0), (0, -400)], (WEST, NORTH)))
    cube = xchm.open_stac(archive.items, geometry=geopandas.GeoSeries([bow], crs=32633))
    assert float(cube.B04.notnull().mean()) == pytest.approx(0.5, abs=0.06)


def doubtful(folder, name, day, value, baseline="04.00"):
    properties = {"s2:processing_baseline": baseline, "earthsearch:boa_offset_applied": False}
    layers = flat(value, 400)
    layers["B04"][:100, :100] = 2000  # Only the rest of the item, outside the area, tells.
    return write_item(folder, name, day, layers, properties=properties)


def reds(items, **options):
    bbox = degrees((WEST + 100, NORTH - 200, WEST + 200, NORTH - 100))
    cube = xchm.open_stac(items, bbox=bbox, **options)
    return numbers(cube.B04[:, 5, 5]).tolist(), cube.attrs.get("skipped_items")


def test_a_false_flag_is_decided_by_its_date_without_a_download(tmp_path):
    days = "2022-01-24", "2022-01-25", "2022-02-27T23:00", "2022-03-01", "2023-02-01"
    items = [doubtful(tmp_path, day[:10], day, 1300) for day in days]
    with serving(tmp_path) as server:
        xchm.open_stac(moved(items, tmp_path, f"{server.url}/files"))
        assert not server.log
    assert reds(items) == ([2000, 1000, 1000, 2000, 2000], None)
    assert reds([doubtful(tmp_path, "dark", "2022-02-01", 300)]) == ([2000], None)


def test_an_unknown_offset_is_decided_by_dark_pixels_or_by_the_user(tmp_path):
    dark = doubtful(tmp_path, "dark", "2022-03-01", 300, "99.99")
    bright = doubtful(tmp_path, "bright", "2022-04-01", 1300, "99.99")
    assert reds([dark]) == ([2000], None)
    with pytest.raises(CubeError, match=r"(?s)1 of 2 items.*bright.*offset=.*skip=\['ambiguous"):
        reds([dark, bright])
    assert reds([dark, bright], offset=1000) == ([2000, 1000], None)
    assert reds([dark, bright], offset=0) == ([2000, 2000], None)
    assert reds([dark, bright], skip="ambiguous") == ([2000, 0], "bright")


def test_an_item_whose_pixels_lack_the_offset_that_it_states_is_named(tmp_path):
    item = write_item(
        tmp_path, "a", DAY, flat(300, 64), properties={"s2:processing_baseline": "05.00"}
    )
    with pytest.raises(CubeError, match=r"item a, B04 has a median reflectance of -0\.07.*skip="):
        xchm.open_stac(item).compute()


def test_a_band_that_an_item_lacks_is_never_dropped_silently(archive):
    items = json.loads(json.dumps(archive.items))
    del items[2]["assets"]["B11"]
    with pytest.raises(CubeError, match="1 of 4 items have no B11: day2"):
        xchm.open_stac(items)
    assert list(xchm.open_stac(items, bands=["nir", "b4"])) == ["B04", "B08"]
    assert list(xchm.open_stac(items, skip=["day2"])) == ["B04", "B08", "B11"]


def test_a_file_of_several_bands_is_refused(tmp_path):
    with rasterio.open(tmp_path / "a.tif", "w", "COG", 8, 8, 3, 32633, TRANSFORM, "uint16") as file:
        file.write(np.ones((3, 8, 8), np.uint16))
    with pytest.raises(xchm.AssetError, match="not one north-up band"):
        xchm.open_stac(make_item("a", DAY, {"B04": tmp_path / "a.tif"}, (8, 8))).compute()


def test_the_files_own_grid_decides_where_its_pixels_go(tmp_path):
    write_raster(tmp_path / "a.tif", flat(500, 2)["B04"], TRANSFORM @ Affine.translation(1, 0))
    cube = xchm.open_stac(make_item("a", DAY, {"B04": tmp_path / "a.tif"}, (1, 4)))
    assert numbers(cube.B04).tolist() == [[[0, 500, 500, 0]]]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bbox": (WEST, NORTH - 100, WEST + 100, NORTH)}, "in degrees"),
        ({"bbox": (15.1, 45, 15, 46)}, "too far for one grid"),
        ({"bbox": (45.1, 15, 45.2, 15.1)}, "longitudes come first"),
        ({"bbox": (-20, 0, 60, 60), "resolution": 20}, "stretches metres"),
        ({"bbox": (10, 40, 20, 50), "resolution": 1}, "over the limit"),
        ({"bbox": (15, 45, 16, 46), "geometry": TRIANGLE}, "not both"),
        ({"geometry": TRIANGLE}, "not longitude and latitude"),
        ({"geometry": geopandas.GeoSeries([TRIANGLE])}, "no CRS"),
        ({"geometry": geopandas.GeoSeries([], crs=4326)}, "no shape"),
        ({"geometry": (15, 45, 16, 46)}, "go in bbox="),
        ({"geometry": "absent.gpkg"}, "absent.gpkg can't be read"),
        ({"datetime": "2019"}, "Found no Sentinel-2 items for 2019-01-01"),
        ({"datetime": "01/06/2023"}, "year first"),
        ({"datetime": "2023-09/2023-02"}, "Swap"),
        ({"bands": ["B13"]}, "bands= takes"),
        ({"bands": ["B10"]}, "4 of 4 items have no B10"),
        ({"crs": 4326}, "count in metres"),
        ({"crs": 3857}, "stretches metres"),
        ({"crs": "utm"}, "Can't read crs="),
        ({"resolution": 0.0001}, "from 1 to 1000 metres"),
        ({"chunks": 0}, "chunks="),
        ({"offset": -1000}, "offset="),
        ({"level": "L1C"}, "the items are L2A"),
        ({"skip": [f"day{i}" for i in range(4)]}, "other than 4 skipped"),
    ],
)
def test_a_wrong_call_fails_at_the_call(archive, options, message):
    with pytest.raises(XchmError, match=message):
        xchm.open_stac(archive.items, **options)
