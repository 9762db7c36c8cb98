"""Throttling, refusals and bad certificates, and secrets in the libraries' logs."""

import logging
import ssl
import time
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from types import SimpleNamespace

import numpy as np
import pytest
import werkzeug.serving

import xchm
from tests.catalogues import write_raster
from tests.helpers import TRANSFORM, raster
from tests.servers import SECRET, Server, serving, serving_apart
from xchm import AssetError
from xchm.core import remote


@pytest.fixture
def clock(monkeypatch):
    """The real waits, on a clock that only they move."""
    clock = SimpleNamespace(now=0.0)
    clock.monotonic = lambda: clock.now
    clock.sleep = lambda seconds: setattr(clock, "now", clock.now + seconds)
    monkeypatch.setattr(remote, "time", clock)
    monkeypatch.setattr(remote, "FIRST_WAIT", 0.1)
    yield clock
    remote.pacer.cache_clear()


@pytest.mark.parametrize("as_date", [False, True])
def test_retry_after_is_honoured(server, clock, as_date):
    later = format_datetime(datetime.now(UTC) + timedelta(seconds=300), usegmt=True)
    server.script = [(429, {"Retry-After": later if as_date else "300"}, b"")]
    assert xchm.open_stac(f"{server.url}/stac").sizes["time"] == 4
    assert 280 < clock.now <= 301


@pytest.mark.parametrize("status", [429, 503, 504])
def test_minutes_of_throttling_are_outlasted(server, clock, status, caplog):
    server.script = [(status, {}, b"")] * 15
    assert xchm.open_stac(server.items[0], bands=["B04"]).B04.notnull().all()
    assert clock.now > 300
    assert "The server is busy" in caplog.text


def test_a_wait_of_hours_is_reported_and_not_sat_out(server, clock):
    server.script = [(429, {"Retry-After": "18000"}, b"")]
    with pytest.raises(AssetError, match=r"asks to wait \d"):
        xchm.open_stac(f"{server.url}/stac")
    assert clock.now == 0


def test_copernicus_is_paced_below_its_limit(clock):
    for _ in range(2000):
        remote.pacer("eodata.dataspace.copernicus.eu").wait()
        remote.pacer("127.0.0.1").wait()
    assert 60 < clock.now < 70


def test_the_body_of_a_400_is_shown_without_the_secret(server):
    server.script = [(400, {}, f'{{"detail": "No such collection for {SECRET}"}}'.encode())]
    with pytest.raises(AssetError, match=r"HTTP 400.*No such collection") as caught:
        xchm.open_stac(f"{server.url}/stac?key={SECRET}")
    assert SECRET not in str(caught.value)
    assert len(server.log) == 1


def test_a_bad_certificate_is_tried_once(tmp_path, clock, monkeypatch):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*werkzeug.serving.make_ssl_devcert(str(tmp_path / "own"), "localhost"))
    accept = Server.get_request

    def accept_with_tls(server):
        connection, address = accept(server)
        return context.wrap_socket(connection, server_side=True), address

    monkeypatch.setattr(Server, "get_request", accept_with_tls)
    with serving(tmp_path) as server, pytest.raises(AssetError, match="certificate can't be"):
        xchm.open_stac(f"{server.url.replace('http', 'https')}/stac")
    assert clock.now == 0


def test_no_library_logs_the_token_of_a_model_a_raster_or_polygons(
    tmp_path, model, expected, caplog
):
    model.save(tmp_path / "m.safetensors")
    write_raster(tmp_path / "a.tif", np.full((8, 8), 20, "f4"), TRANSFORM)
    caplog.set_level(logging.DEBUG)
    with serving_apart(tmp_path) as url:
        signed = f"{url}/files/{{}}?sig={SECRET}{time.time_ns()}".format
        assert xchm.Model.load(signed("m.safetensors")).identity == model.identity
        assert xchm.rasterize(raster(np.zeros((8, 8))), signed("a.tif")).max() == 20
        with pytest.raises(xchm.XchmError) as caught:
            expected.chm.zonal(signed("absent.gpkg"))
    assert "a.tif" in caplog.text
    assert SECRET not in caplog.text + str(caught.value)
