import numpy as np
import odc.stac
import pystac
import pytest
import stackstac
import xarray as xr

from tests.helpers import NORTH, WEST, local_item, no_computing, raw_cube
from xchm import CubeError

FOREST = np.random.default_rng(0).integers(200, 600, (4, 32, 32)).astype(np.uint16)
DECLARED = [{"scale": 0.0001, "offset": -0.1}]


def baseline(version, removed=None):
    flag = {} if removed is None else {"earthsearch:boa_offset_applied": removed}
    return {"s2:processing_baseline": version, **flag}


def with_odc(items, **options):
    loaded = odc.stac.load([pystac.Item.from_dict(item) for item in items], chunks={}, **options)
    return loaded.chm.prepare(items=items)


LOADERS = {
    "stackstac": lambda items: stackstac.stack(items).chm.prepare(),
    "centres": lambda items: stackstac.stack(items, xy_coords="center").chm.prepare(),
    "unscaled": lambda items: stackstac.stack(items, rescale=False).chm.prepare(),
    "computed": lambda items: stackstac.stack(items).compute().chm.prepare(),
    "dataset": lambda items: stackstac.stack(items).to_dataset("band").chm.prepare(),
    "bare": lambda items: stackstac.stack(items, properties=False).chm.prepare(items=items),
    "odc": with_odc,
}


@pytest.mark.parametrize("load", LOADERS.values(), ids=LOADERS)
@pytest.mark.parametrize(
    "providers",
    [
        [(0, baseline("05.09", True), DECLARED), (0, baseline("02.14", False), [{"scale": 1e-4}])],
        [(1000, baseline("05.10"), DECLARED), (1000, baseline("05.00"), DECLARED)],
        [(1000, baseline("04.00"), None), (0, baseline("02.12"), None)],
        [(0, baseline("04.00", False), DECLARED), (0, baseline("05.09", True), DECLARED)],
    ],
    ids=["earth search", "collection 1", "planetary computer", "false flag"],
)
def test_every_loader_gives_the_same_reflectance_and_grid(tmp_path, load, providers):
    items = [
        local_item(tmp_path, f"i{i}", f"2022-0{i + 1}-10T10:00:00Z", FOREST[i] + offset, *metadata)
        for i, (offset, *metadata) in enumerate(providers)
    ]
    cube = load(items)
    assert cube.B04.dims == ("time", "y", "x")
    assert cube.B04.dtype == np.float32
    np.testing.assert_allclose(cube.B04, FOREST[:2] / 1e4, atol=1e-7)
    assert (cube.x[0], cube.y[0], cube.B04.rio.crs) == (WEST + 5, NORTH - 5, "EPSG:32633")


@pytest.fixture
def reprocessed(tmp_path):
    """One acquisition, processed twice; the newer product has the offset, and a hole."""
    newer = FOREST[1] + 1000
    newer[:, :10] = 0
    datatake = "GS2A_20200305T103021_024558_N"
    return [
        local_item(
            tmp_path, name, time, values, baseline(version) | {"s2:datatake_id": datatake + version}
        )
        for name, time, values, version in [
            ("a", "2020-03-05T10:37:41.586Z", FOREST[0], "02.14"),
            ("b", "2020-03-05T10:37:41.587Z", newer, "05.00"),
        ]
    ]


@pytest.mark.parametrize("load", LOADERS.values(), ids=LOADERS)
def test_the_newest_product_lies_on_top_and_the_older_fills_its_holes(reprocessed, load):
    expected = np.hstack([FOREST[0][:, :10], FOREST[1][:, 10:]]) / 1e4
    np.testing.assert_allclose(load(reprocessed).B04, expected[None], atol=1e-7)


def test_a_mosaic_of_mixed_offsets_is_refused(reprocessed):
    with pytest.raises(CubeError, match=r"differ in their offset.*groupby"):
        with_odc(reprocessed, groupby="solar_day")


def test_items_must_cover_the_cube(reprocessed):
    with pytest.raises(CubeError, match="no item for 4 of"):
        raw_cube(FOREST).chm.prepare(items=reprocessed)
    with pytest.raises(CubeError, match="not a valid STAC item"):
        raw_cube(FOREST).chm.prepare(items="items.json")


@pytest.mark.parametrize(("day", "offset"), [("2022-02-27", 1000), ("2022-02-28", 0)])
def test_the_date_decides_a_false_flag_in_a_users_stack(tmp_path, day, offset):
    metadata = baseline("04.00", False), DECLARED
    item = local_item(tmp_path, "a", f"{day}T10:00:00Z", FOREST[0] + 1000, *metadata)
    red = stackstac.stack([item]).chm.prepare().B04
    np.testing.assert_allclose(red, (FOREST[:1] + 1000 - offset) / 1e4, atol=1e-7)


def test_bright_pixels_under_doubtful_metadata_prove_nothing(tmp_path):
    metadata = baseline("99.99")
    item = local_item(tmp_path, "a", "2022-03-05T10:00:00Z", FOREST[0] + 1000, metadata, DECLARED)
    stack = stackstac.stack([item])
    with pytest.raises(CubeError, match="offset="):
        stack.chm.prepare()
    np.testing.assert_allclose(stack.chm.prepare(offset=1000).B04, FOREST[:1] / 1e4, atol=1e-7)
    np.testing.assert_allclose(stack.chm.prepare(offset=0).B04, FOREST[:1] / 1e4 + 0.1, atol=1e-7)


def test_a_stack_that_the_user_already_corrected_is_not_corrected_again(tmp_path):
    metadata = baseline("05.09", True), DECLARED
    stack = stackstac.stack(
        [local_item(tmp_path, "a", "2023-03-05T10:00:00Z", FOREST[0], *metadata)]
    )
    with pytest.raises(CubeError, match="not as stackstac scaled them"):
        (stack + 0.1).chm.prepare()
    for fine in (stack + 0.1).chm.prepare(offset=1000), stack.astype("float32").chm.prepare():
        np.testing.assert_allclose(fine.B04, FOREST[:1] / 1e4, atol=1e-6)


def test_an_offset_that_the_user_already_subtracted_is_noticed():
    harmonised = raw_cube(FOREST, **baseline("05.00"))
    with pytest.raises(CubeError, match="offset=0"):
        harmonised.chm.prepare()


@pytest.mark.parametrize("divisor", [1, 1e4])
@pytest.mark.parametrize("offsets", [[0, 0, 0, 1000], [1000] * 4])
def test_pixels_never_prove_an_offset(offsets, divisor):
    cube = raw_cube((FOREST + np.array(offsets)[:, None, None]) / divisor)
    with pytest.raises(CubeError, match=r"items=.*offset="):
        cube.chm.prepare()
    np.testing.assert_allclose(cube.chm.prepare(offset=offsets).B04, FOREST / 1e4, atol=1e-7)


def test_an_overcast_step_follows_the_others_only_if_a_cloud_layer_says_so():
    values, classes = FOREST.copy(), np.full(FOREST.shape, 4)
    values[2], classes[2] = 7000, 9
    with pytest.raises(CubeError, match="1 of 4 time steps"):
        raw_cube(values).chm.prepare()
    cube = raw_cube(values).assign(SCL=(("time", "y", "x"), classes)).chm.prepare()
    np.testing.assert_allclose(cube.B04, values / 1e4, atol=1e-7)


@pytest.mark.parametrize("offset", [500, -1000, [0, 1000], "1000"])
def test_a_wrong_offset_is_refused(offset):
    with pytest.raises(CubeError, match="0 or 1000"):
        raw_cube(FOREST).chm.prepare(offset=offset)


def test_missing_values_become_nan_and_negative_reflectance_stays():
    values = FOREST.astype(np.int32) + 1000
    values[0, 0, :6] = 0, 65535, -9999, 7, 900, 1000
    cube = raw_cube(values)
    cube.B04.attrs["nodata"] = 7
    prepared = cube.chm.prepare(offset=1000)
    np.testing.assert_allclose(prepared.B04[0, 0, :6], [np.nan] * 4 + [-0.01, 0])
    xr.testing.assert_identical(prepared.chm.prepare(), prepared)


@pytest.mark.parametrize("name", ["B4", "B04", "b04", "B04_10m", "red"])
def test_band_names(name):
    cube = raw_cube(FOREST, bands=["nir08", "B11", name, "visual", "red-jp2", "B8"])
    assert list(cube.chm.prepare()) == ["B04", "B08", "B8A", "B11"]


def test_of_two_resolutions_the_finer_is_used_and_duplicates_are_refused():
    cube = raw_cube(FOREST, bands=["B04_10m"])
    both = cube.assign(B04_20m=cube.B04_10m + 50)[["B04_20m", "B04_10m"]]
    np.testing.assert_allclose(both.chm.prepare().B04, FOREST / 1e4, atol=1e-7)
    with pytest.raises(CubeError, match="both mean B04"):
        raw_cube(FOREST, bands=["red", "B4"]).chm.prepare()


def through_netcdf(cube, folder):
    cube.to_netcdf(folder / "cube.nc")
    return xr.open_dataset(folder / "cube.nc")


def through_zarr(cube, folder):
    cube.chunk(time=2, x=9).to_zarr(folder / "cube.zarr", zarr_format=2)
    return xr.open_zarr(folder / "cube.zarr")


@pytest.mark.parametrize(
    "change",
    [
        lambda cube, _: cube.transpose("x", "time", "y"),
        lambda cube, _: cube.sortby("y").sortby("x", ascending=False).chunk(y=7),
        lambda cube, _: cube.isel(time=[3, 1, 0, 2]).chunk(time=3, x=5),
        lambda cube, _: cube.to_dataarray("band").transpose("y", "x", "band", "time"),
        lambda cube, _: cube.assign(B04=cube.B04.chunk(x=3)),
        lambda cube, _: cube.rename(x="easting", y="northing", time="t"),
        lambda cube, _: cube.assign_coords(time=cube.time.dt.strftime("%Y-%m-%d")),
        lambda cube, _: cube.assign_coords(time=cube.indexes["time"].tz_localize("UTC")),
        through_netcdf,
        through_zarr,
    ],
)
@pytest.mark.parametrize("prepared", [False, True])
def test_layout_does_not_matter(tmp_path, change, prepared):
    cube = raw_cube(FOREST, bands=["B04", "B08"])
    expected = cube.chm.prepare()
    result = change(expected if prepared else cube, tmp_path).chm.prepare()
    xr.testing.assert_equal(result, expected)
    assert result.rio.crs == "EPSG:32633"


def test_corners_are_mended_after_slicing_flipping_and_losing_attributes(reprocessed):
    stack = stackstac.stack(reprocessed)[..., 20:3:-1, 5:]
    for cube in stack.chm.prepare(), stack.drop_attrs().chm.prepare():
        assert (cube.x[0], cube.y[0]) == (WEST + 55, NORTH - 45)


def test_nothing_is_read_when_metadata_is_enough():
    cube = raw_cube(FOREST + 1000, **baseline("05.00")).chunk(x=8)
    with no_computing():
        prepared = cube.chm.prepare().chm.prepare()
    np.testing.assert_allclose(prepared.B04, FOREST / 1e4, atol=1e-7)


def test_a_prepared_cube_that_was_scaled_again_fails_when_read():
    cube = raw_cube(FOREST).chunk(x=2).chm.prepare() * 10_000
    with pytest.raises(CubeError, match="rescaled after prepare"):
        cube.chm.prepare().compute()


def test_without_datatakes_acquisitions_are_told_apart_by_time():
    times = ["2023-06-01T23:59:55", "2023-06-02T00:00:09", "2023-06-02T00:50:00", "2023-06-04"]
    values, clouds = FOREST.copy(), np.arange(4)[:, None, None] * np.ones_like(FOREST)
    values[0, :16] = values[1, 16:] = 0
    cube = raw_cube(values, times).assign(cloud=(("time", "y", "x"), clouds)).chm.prepare()
    assert cube.sizes["time"] == 3
    assert cube.B04.notnull().all()
    assert cube.cloud_probability[0, [0, 31], 0].values.tolist() == [1, 0]


def test_level_comes_from_the_argument_metadata_or_bands():
    def level(bands, **arguments):
        cube = raw_cube(FOREST, bands=bands).drop_attrs(deep=False)
        return cube.chm.prepare(**arguments).processing_level

    assert [level(["B04", "B10"]), level(["B04", "SCL"])] == ["L1C", "L2A"]
    assert level(["B04", "SCL"], level="l1c") == "L1C"
    for arguments in {}, {"level": "L3"}:
        with pytest.raises(CubeError, match="level="):
            level(["B04"], **arguments)
    with pytest.raises(CubeError, match="the items are L2A"):
        raw_cube(FOREST, **{"s2:product_type": "S2MSI2A"}).chm.prepare(level="L1C")
    with pytest.raises(CubeError, match="mixes L1C and L2A"):
        raw_cube(FOREST, **{"s2:product_type": ("time", ["S2MSI2A", "S2MSI1C"] * 2)}).chm.prepare()


def in_degrees(cube):
    return cube.assign_coords(x=15 + np.arange(32) * 1e-4, y=45 - np.arange(32) * 1e-4)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda cube: cube.drop_vars("spatial_ref"), "no CRS.*write_crs"),
        (lambda cube: in_degrees(cube).rio.write_crs(4326), "degrees, not metres.*reproject"),
        (in_degrees, "looks like degrees"),
        (lambda cube: cube.rio.write_crs(2263), "not metres"),
        (lambda cube: cube.rio.write_crs(3857), "stretches"),
        (lambda cube: cube.isel(x=slice(None, None, 2)), "not square"),
        (lambda cube: cube.isel(x=[0, 1, 5]), "unevenly spaced"),
        (lambda cube: cube.sel(y=slice(0, 1e7)), "empty along y"),
        (lambda cube: cube.drop_vars("x"), "no x dimension"),
        (lambda cube: cube.median("time"), "no 'time'"),
        (lambda cube: cube.assign_coords(time=range(4)), "must be dates"),
        (lambda cube: cube.isel(time=[]), "at least one"),
        (lambda cube: cube.rename(B04="VV"), "No Sentinel-2 band.*VV"),
        (lambda cube: cube.expand_dims(orbit=2), "needs the dimensions"),
    ],
)
def test_bad_cubes_get_an_error_that_names_the_fix(spoil, message):
    with pytest.raises(CubeError, match=message):
        spoil(raw_cube(FOREST)).chm.prepare()
