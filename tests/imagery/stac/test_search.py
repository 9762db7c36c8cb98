"""Where `open_stac` finds items."""

import datetime as dt
import json
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pystac
import pystac_client
import pytest
import xarray as xr

import xchm
from tests.catalogues import moved
from tests.servers import free_port, is_listening, serving, wait_for
from xchm import AssetError, CubeError, XchmError
from xchm.imagery.stac import providers, search


def ids(cube):
    return cube.stac_items.split()


@pytest.fixture
def static(archive, tmp_path):
    """A catalogue of two levels, with relative links, that also links back to itself."""
    catalogue, child = pystac.Catalog("root", "test"), pystac.Catalog("child", "test")
    items = [pystac.Item.from_dict(item) for item in archive.items]
    catalogue.add_child(child)
    catalogue.add_items(items[:1])
    child.add_items(items[1:])
    catalogue.normalize_and_save(str(tmp_path / "static"), pystac.CatalogType.SELF_CONTAINED)
    path = tmp_path / "static" / "catalog.json"
    content = json.loads(path.read_text())
    content["links"].append({"rel": "child", "href": "./catalog.json"})
    path.write_text(json.dumps(content), "utf-8-sig")
    return catalogue, path


def test_every_kind_of_source_gives_the_same_cube(archive, static, tmp_path):
    catalogue, path = static
    collection = pystac.ItemCollection(archive.items)
    collection.save_object(str(tmp_path / "items.geojson"))
    expected = xchm.open_stac(archive.items).compute()
    for source in (
        catalogue,
        path,
        path.as_uri(),
        str(path.parent),
        sorted(path.parent.rglob("day*.json")),
        collection,
        collection.to_dict(),
        tmp_path / "items.geojson",
        iter(archive.items[::-1] * 2),
    ):
        xr.testing.assert_equal(xchm.open_stac(source), expected)


def test_a_catalogue_on_the_web_with_relative_hrefs(tmp_path):
    cube, _ = xchm.sample.forest(20, dates=2)
    items = xchm.sample.write_items(cube, tmp_path / "a b")
    links = [{"rel": "item", "href": f"a b/{item.id}/{item.id}.json"} for item in items]
    (tmp_path / "catalog.json").write_text(json.dumps({"type": "Catalog", "links": links}))
    with serving(tmp_path) as server:
        opened = xchm.open_stac(f"{server.url}/files/catalog.json", bands=list(cube))
        xr.testing.assert_equal(opened, cube)
    assert opened.attrs["xchm_simulated"]


@pytest.mark.parametrize(
    ("datetime", "days"),
    [
        (2023, [0, 1, 2, 3]),
        ("2023-05", [0, 1]),
        ("2023-05-21", [1]),
        ("2023-05-21/2023-06-10", [1, 2]),
        ("2023-06/..", [2, 3]),
        ("../2023-05-21T11:59:00+02:00", [0]),
        (slice("2023-06", None), [2, 3]),
        ((dt.date(2023, 5, 2), dt.datetime(2023, 6, 10, 10)), [1, 2]),
    ],
)
def test_dates(archive, datetime, days):
    assert ids(xchm.open_stac(archive.items, datetime=datetime)) == [f"day{i}" for i in days]


def test_it_says_what_it_found(archive, capsys):
    with xchm.set_options(progress=True):
        xchm.open_stac(archive.items)
    assert capsys.readouterr().err == (
        "Found 4 dates from 2023-05-01 to 2023-06-30 in 4 items. "
        "The grid is 96 by 144 px of 10 m in EPSG:32633.\n"
    )


def test_paging_survives_faults_repeats_and_empty_pages(server):
    a, b, c, d = server.items
    server.pages, server.fault_rate = [[], [a, b], [b, a], [], [c], [d]], 0.4
    with xchm.set_options(attempts=30):
        cube = xchm.open_stac(f"{server.url}/stac", collection="s2", datetime="2023")
    assert ids(cube) == ["day0", "day1", "day2", "day3"]
    assert {served.outcome for served in server.log} >= {200, 429, 503}
    assert server.searches[0] == {
        "collections": ["s2"],
        "datetime": "2023-01-01T00:00:00Z/2023-12-31T23:59:59.999999Z",
        "limit": 100,
    }
    assert not server.files_read()


def test_a_box_across_the_antimeridian_is_searched_in_halves(server):
    with pytest.raises(CubeError, match="Found no"):
        xchm.open_stac(f"{server.url}/stac", bbox=(179, -17, -179.5, -16))
    assert [s["bbox"] for s in server.searches] == [[179, -17, 180, -16], [-180, -17, -179.5, -16]]


def test_a_search_that_cannot_end_well_fails_and_gives_no_part(server, monkeypatch):
    url = f"{server.url}/stac"
    server.pages = [server.items[:2], server.items[2:], 1]
    with pytest.raises(AssetError, match="pages never end"):
        xchm.open_stac(url)
    server.pages = [server.items]
    with monkeypatch.context() as patch:
        patch.setattr(search, "MOST_ITEMS", 3)
        with pytest.raises(XchmError, match="over 3 items"):
            xchm.open_stac(url)
    server.broken = {"search": 502}
    with pytest.raises(AssetError, match=r"catalogue http.*/stac \(HTTP 502\)"):
        xchm.open_stac(url)
    assert [served.outcome for served in server.log].count(502) == 9
    server.delay = 1
    with xchm.set_options(timeout=0.02, attempts=2), pytest.raises(AssetError, match="Timeout"):
        xchm.open_stac(url)


@pytest.mark.parametrize(
    ("name", "collection", "searched"),
    [
        ("earth-search", None, "sentinel-2-l2a"),
        ("earth-search", "c1-l2a", "sentinel-2-c1-l2a"),
        ("Earth Search", "sentinel-2-l1c", "sentinel-2-l1c"),
        ("planetary-computer", None, "sentinel-2-l2a"),
        ("copernicus", "l1c", "sentinel-2-l1c"),
    ],
)
def test_presets(server, monkeypatch, name, collection, searched):
    for key, provider in providers.PROVIDERS.items():
        monkeypatch.setitem(providers.PROVIDERS, key, provider._replace(url=f"{server.url}/stac"))
    where = {"bbox": server.items[0]["bbox"], "datetime": "2023"}
    paying = {"storage_options": {"requester_pays": True}}
    cube = xchm.open_stac(name, collection=collection, **where, **paying)
    assert [found["collections"] for found in server.searches] == [[searched]]
    assert cube.stac_collection == searched
    for options, message in (
        ({"datetime": "2023"}, "needs datetime=, and bbox="),
        (where | {"collection": "landsat"}, "no collection 'landsat'"),
        (where | {"collection": "l1c"}, "not free.*requester_pays"),
        (where | {"collection": "c1-l2a", "datetime": "2018"}, "gaps in 2016-2019"),
    ):
        with pytest.raises(XchmError, match=message):
            xchm.open_stac("earth-search", **options)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("earthsearch", "does not exist, and is none of"),
        (7, "got int"),
        ([], "Found no"),
        ({"a": 1}, "no STAC item or catalogue"),
        ([{"type": "Feature", "id": "a"}], "not a valid STAC item"),
        (Path(__file__), "Can't read the catalogue"),
    ],
)
def test_what_is_no_source_is_refused(source, message):
    with pytest.raises(XchmError, match=message):
        xchm.open_stac(source)


def test_other_satellites_and_mixed_levels_are_refused(archive):
    first, second = archive.items[:2]
    for change, message in (
        ({"platform": "landsat-8"}, "landsat"),
        ({"s2:product_type": "S2MSI1C"}, "mixes"),
    ):
        with pytest.raises(CubeError, match=message):
            xchm.open_stac([first, second | {"properties": second["properties"] | change}])


@pytest.fixture(scope="module")
def real_api(real_data, tmp_path_factory):
    """rustac's API over the real Earth Search items, whose files our own server holds."""
    folder, port = real_data / "earth-search-l2a", free_port()
    paths = sorted(folder.glob("*/*.json"))
    items = [pystac.Item.from_file(path).make_asset_hrefs_absolute() for path in paths]
    items = [item.to_dict(transform_hrefs=False) | {"links": []} for item in items]
    with serving(folder) as files:
        listing = tmp_path_factory.mktemp("api") / "items.json"
        features = moved(items, folder, f"{files.url}/files")
        listing.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
        command = [Path(sysconfig.get_path("scripts"), "rustac"), "serve", listing]
        with subprocess.Popen([*command, "--create-collections", "-a", f"127.0.0.1:{port}"]) as api:
            try:
                wait_for(lambda: is_listening(port))
                yield f"http://127.0.0.1:{port}", files
            finally:
                api.kill()


def test_real_items_through_a_real_api(real_api, real_data, monkeypatch):
    url, files = real_api
    monkeypatch.setattr(search, "_PAGE", 2)
    files.fault_rate = 0.1
    where = {"bbox": (15.2, 45.8, 15.9, 46.3), "datetime": "2023-08"}
    cube = xchm.open_stac(url, **where).compute()
    assert cube.time.dt.day.values.tolist() == [10, 13, 15]
    assert (len(ids(cube)), cube.rio.crs, cube.rio.resolution()) == (6, "EPSG:32633", (120, -120))
    # The items declare an offset that their pixels don't have.
    assert np.nanmedian(cube.B04.sel(time="2023-08-13")) == pytest.approx(0.025, abs=0.005)
    xr.testing.assert_equal(cube, xchm.open_stac(real_data / "earth-search-l2a", **where))
    client = pystac_client.Client.open(url)
    collection = client.get_collection("sentinel-2-l2a")
    for source in client, client.search(**where), collection, collection.self_href:
        assert ids(xchm.open_stac(source, **where)) == ids(cube)
    north = xchm.open_stac(url, bbox=(15.2, 46.5, 15.3, 46.6), datetime="2023-08-13")
    assert ids(north) == ["S2B_33TWM_20230813_0_L2A"]
