"""How files are reached: providers, tokens, S3, faults, and what is never read."""

import json
import logging
import traceback
from collections import Counter
from urllib.parse import urlsplit

import geopandas
import numpy as np
import pytest
import shapely
import xarray as xr
from affine import Affine
from hypothesis import given
from hypothesis import strategies as st

import xchm
from tests.catalogues import JP2, moved, noise, write_item, write_raster, write_season
from tests.helpers import NORTH, WEST, assert_same_map, random_model
from tests.servers import FAULTS, SECRET, serving
from xchm import AssetError
from xchm.imagery.stac import cog, providers
from xchm.imagery.stac.access import DiskCache
from xchm.imagery.stac.items import read_scene


def exact(cube, model, **options):
    return cube.chm.predict(model, precision="exact", **options)


@pytest.fixture
def planetary(server, monkeypatch):
    """Our server as Planetary Computer's storage and token service."""
    monkeypatch.setattr(providers, "PLANETARY_HOST", urlsplit(server.url).netloc)
    monkeypatch.setenv("PC_SDK_SAS_URL", f"{server.url}/token")
    server.token_uses = 1000
    return server


def test_every_providers_real_item_gives_the_right_bands_and_reflectance(real_data, tmp_path):
    """The items are real. Their files are ours, and too bright to prove anything."""
    paths = sorted(real_data.glob("stac-items/*.json"))
    assert len(paths) == 16
    for path in paths:
        item = json.loads(path.read_text())
        item["links"] = []
        frame = read_scene(item, None).frame
        for key, asset in item["assets"].items():
            value = {"red": 1400, "B04": 1400, "B04_10m": 1400}.get(key, 9000)
            value = 1800 if key in ("nir08", "B8A", "B8A_20m") else value
            asset["href"] = str(tmp_path / path.stem / f"{value}.tif")
            transform = Affine(10, 0, frame.west, 0, -10, frame.north)
            if not (file := tmp_path / path.stem / f"{value}.tif").exists():
                write_raster(file, np.full((2, 2), value, np.uint16), transform, frame.crs)
        cube = xchm.open_stac(item)
        top = "l1c" in path.name
        assert (cube.processing_level, len(cube), "B10" in cube) == (
            "L1C" if top else "L2A",
            13,
            top,
        )
        assert (cube.rio.shape, cube.rio.resolution()) == ((10980, 10980), (10, -10))
        plain = any(n in path.name for n in ("earthsearch-v0", "v1__sentinel-2-l2a", "20200705"))
        corner = [round(float(cube[band][0, 0, 0]), 4) for band in ("B04", "B8A")]
        assert corner == ([0.14, 0.18] if plain else [0.04, 0.08]), path.name


def test_real_hrefs_get_their_providers_treatment(real_data):
    """Nothing is opened here."""

    def red(pattern, *replacement):
        text = next(real_data.glob(f"stac-items/{pattern}*")).read_text()
        return read_scene(json.loads(text.replace(*replacement or ("", ""))), None).hrefs["B04"]

    assert red("*l1c", "sentinel-s2-l1c", "sentinel-s2-l2a") == red("*l1c")
    assert red("*l1c").startswith("s3://sentinel-s2-l1c/")
    assert red("planetary", "_10m.tif", "_10m.tif?se=2020&sig=old") == red("planetary")
    assert providers.is_planetary(red("planetary"))
    assert not providers.is_planetary(red("earthsearch-v1__sentinel-2-l2a"))
    schemes = json.loads(next(real_data.glob("stac-items/cdse*")).read_text())["properties"]
    endpoint = schemes["storage:schemes"]["cdse-s3"]["platform"]
    assert providers.storage_for(red("cdse"), {})["endpoint_url"] == endpoint
    assert providers.connection_limit(red("cdse")) == 4


def test_tokens_are_fetched_at_read_time_and_renewed_when_refused(archive, planetary):
    items = json.loads(json.dumps(planetary.items).replace(".tif", ".tif?se=2020&sig=expired"))
    planetary.token_uses = 20
    result = exact(xchm.open_stac(items), archive.model)
    assert not planetary.log
    assert_same_map(result.compute(), archive.map)
    assert len(planetary.tokens) == 2
    assert 403 in {served.outcome for served in planetary.log}
    assert {s.path for s in planetary.log if "token" in s.path} == {"/token/127/files"}


def test_a_token_about_to_expire_is_renewed_before_it_fails(planetary):
    planetary.token_seconds = 30
    xchm.open_stac(planetary.items[0], bands=["B04"]).compute()
    assert [served.outcome for served in planetary.log] == [200, 206] * 3


@pytest.mark.parametrize("signing", ["planetary", "function", "href"])
def test_no_token_shows_in_logs_errors_or_outputs(
    archive, server, request, signing, caplog, tmp_path, capsys
):
    server.token_uses, server.fault_rate, items, sign = 1000, 0.2, server.items, None
    if signing == "planetary":
        request.getfixturevalue("planetary")
    elif signing == "function":
        sign = lambda href: f"{href}?{server.new_token()}"  # noqa: E731
    else:
        server.pages = [json.loads(json.dumps(items).replace(".tif", f".tif?{server.new_token()}"))]
    caplog.set_level(logging.DEBUG)
    source = f"{server.url.replace('//', f'//me:{SECRET}@')}/stac?key={SECRET}"
    with xchm.set_options(progress=True, attempts=15):
        cube = xchm.open_stac(source, sign=sign)
        result = exact(cube, archive.model)
        result.chm.to_zarr(tmp_path / "map.zarr")
    shown = [repr(cube), cube._repr_html_(), str(result.attrs), str(dict(result.height.data.dask))]
    for fault in 404, 403, 503, "reset":
        server.broken = {"day1/B08": fault}
        with pytest.raises(AssetError, match=r"B08 of item day1 at http.*/day1/B08.tif ") as caught:
            exact(xchm.open_stac(source, sign=sign), archive.model).chm.to_zarr(tmp_path / "b.zarr")
        shown += traceback.format_exception(caught.value)
    shown += [path.read_text("latin-1") for path in tmp_path.rglob("*") if path.is_file()]
    assert SECRET not in "".join([*shown, caplog.text, *capsys.readouterr()])
    assert "Found 4 dates" in caplog.text


@pytest.mark.parametrize("profile", [{}, {"profile": JP2}])
def test_failing_requests_change_nothing(tmp_path, profile):
    items = write_season(tmp_path, (260, 300), 2, **profile)
    with serving(tmp_path) as server, xchm.set_options(attempts=30):
        server.fault_rate = 0.3
        cube = xchm.open_stac(moved(items, tmp_path, f"{server.url}/files")).compute()
    assert {served.outcome for served in server.log} == {206, *FAULTS}
    xr.testing.assert_equal(cube, xchm.open_stac(items))


@pytest.mark.parametrize("profile", [{}, {"profile": JP2}, {"profile": {"driver": "GTiff"}}])
def test_a_file_that_fails_after_its_header_is_never_nodata(tmp_path, profile):
    item = write_item(tmp_path, "a", "2023-06-01", {"B04": noise((700, 400))}, **profile)
    with serving(tmp_path) as server:
        cube = xchm.open_stac(moved([item], tmp_path, f"{server.url}/files"), chunks=100)
        assert cube.B04[0, 0, 0].compute() > 0
        server.broken = {"B04": 503}
        with pytest.raises(AssetError, match="HTTP 503"):
            cube.compute()
        server.broken = {}
        assert cube.B04.notnull().all()  # The failure is not cached.
    path = next(tmp_path.glob("a/B04.*"))
    content = path.read_bytes()
    for damaged in content[: len(content) // 2], b"<html>Sign in</html>", b"":
        path.write_bytes(damaged)
        with pytest.raises(AssetError, match="B04 of item a"):
            xchm.open_stac(item).compute()


def test_a_server_without_ranges(server, archive):
    server.ranges = False
    xr.testing.assert_equal(xchm.open_stac(server.items), xchm.open_stac(archive.items))


def test_skipping_is_explicit_and_recorded(archive, server):
    server.broken = {"day1/B08": 404}
    without = exact(xchm.open_stac(archive.items).drop_isel(time=1), archive.model).compute()
    for skip in ["day1"], "unreadable":
        result = exact(xchm.open_stac(server.items, skip=skip), archive.model)
        assert result.skipped_items == "day1"
        assert_same_map(result.compute(), without)
    assert "skipped_items" not in without.attrs
    server.broken = {"day": 403}
    with pytest.raises(AssetError, match="sign="):
        xchm.open_stac(server.items, skip="unreadable")


def test_only_the_bands_and_acquisitions_in_use_are_read(tmp_path):
    def item(name, day, cover, holes=False):
        layers = {band: noise((64, 64), band) for band in ("B04", "B08", "B11", "SCL")}
        layers["B04"][:4] *= not holes
        return write_item(tmp_path, name, day, layers, properties={"eo:cloud_cover": cover})

    best = [item("may", "2023-05-01", 1), item("july", "2023-07-01", 1, holes=True)]
    others = [item("cloudy", "2023-05-03", 50), item("fills", "2023-07-03", 50)]
    others += [item("spare", "2023-07-05", 70), item("winter", "2023-12-01", 0)]
    model = random_model(xchm.open_stac(best, bands=["B04", "B11"]), members=1)
    with serving(tmp_path) as server:
        cube = xchm.open_stac(moved(best + others, tmp_path, f"{server.url}/files"))
        result = exact(cube.chm.prepare()[["B04", "B11", "SCL"]], model).compute()
        read = {f"/files/{n}/{b}.tif" for n in ("may", "july", "fills") for b in ("B04", "B11")}
        assert server.files_read() == read
        assert_same_map(result, exact(cube.compute(), model).compute())


def test_tiles_outside_the_geometry_read_nothing_and_blocks_are_fetched_once(tmp_path, monkeypatch):
    items = write_season(tmp_path, (512, 512), 1, ["B04"])
    model = random_model(xchm.open_stac(items), members=1)
    squares = [
        shapely.box(WEST + d, NORTH - d - 500, WEST + d + 500, NORTH - d) for d in (400, 4240)
    ]
    monkeypatch.setattr(cog, "_block", lambda raster, i, j: raster.decode(i, j))
    with serving(tmp_path) as server:
        remote = moved(items, tmp_path, f"{server.url}/files")
        cube = xchm.open_stac(remote, geometry=geopandas.GeoSeries(squares, crs=32633))
        plan = cube.chm.plan(model, chunks=32)
        assert len(server.log) == 1
        result = cube.chm.predict(model, chunks=32).compute(scheduler="synchronous")
    assert int(result.height.count()) == 2 * 50 * 50
    assert len(server.log) == 3  # The header, and two of sixteen blocks.
    assert plan.bytes_to_read == pytest.approx(sum(s.size for s in server.log[1:]), rel=0.05)
    assert (plan.tiles, plan.tiles_with_imagery) == (196, 18)


@given(st.lists(st.binary(max_size=45), max_size=40))
def test_the_disk_cache_gives_what_was_put_or_nothing(contents):
    cache = DiskCache(40)
    for key, content in enumerate(contents):
        cache.put(key, content)
        assert cache.get(key) == (content if 0 < len(content) <= 40 else None)
        assert all(cache.get(old) in (None, contents[old]) for old in range(key))


@pytest.mark.parametrize("profile", [{}, {"profile": JP2}])
def test_files_on_s3(s3, tmp_path, caplog, profile):
    items = write_season(tmp_path, (130, 140), 2, **profile)
    s3.fs.put(f"{tmp_path}/", s3.bucket, recursive=True)
    remote = moved(items, tmp_path, s3.bucket)
    s3.fs.pipe_file(f"{s3.bucket}/items.json", json.dumps(remote).encode())
    s3.headers_seen.clear()
    s3.fault_rate = 0.1
    caplog.set_level(logging.DEBUG)
    cube = xchm.open_stac(f"{s3.bucket}/items.json", storage_options={"requester_pays": True})
    xr.testing.assert_equal(cube, xchm.open_stac(items))
    payers = Counter(headers.get("x-amz-request-payer") for headers in s3.headers_seen)
    assert payers.keys() == {"requester"}
    assert not [record.name for record in caplog.records if SECRET in record.getMessage()]
    s3.fault_rate, s3.broken = 0, {"day1/B08": 403}
    with pytest.raises(AssetError, match=r"day1/B08.*AWS credentials"):
        xchm.open_stac(remote).compute()
    assert "x-amz-request-payer" not in s3.headers_seen[-1]


def test_copernicus_gets_at_most_four_connections(s3, tmp_path):
    items = write_season(tmp_path, (16, 16), 12, ["B04"])
    s3.fs.makedirs("eodata", exist_ok=True)
    s3.fs.put(f"{tmp_path}/", "s3://eodata", recursive=True)
    model = random_model(xchm.open_stac(items), members=1)
    s3.log.clear()
    s3.delay = 0.2  # Requests are paced too, so they must last long enough to overlap.
    xchm.open_stac(moved(items, tmp_path, "s3://eodata")).chm.predict(model).compute()
    assert max(sum(b.start <= a.start < b.end for b in s3.log) for a in s3.log) == 4
