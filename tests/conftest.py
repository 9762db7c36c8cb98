import logging
import os
import socket
from collections import namedtuple
from pathlib import Path
from uuid import uuid4

import pytest
import rioxarray  # noqa: F401
import s3fs
import torch
from distributed import Client, LocalCluster
from hypothesis import settings

import xchm
import xchm.core.remote
from tests.catalogues import moved, write_season
from tests.helpers import random_model
from tests.servers import SECRET, serving

Archive = namedtuple("Archive", "folder items model map")

for name in [
    name
    for name in os.environ
    if name.upper().endswith("_PROXY") or name.startswith(("AWS_", "PC_SDK_"))
]:
    del os.environ[name]
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ.pop("XCHM_MODEL", None)
os.environ.setdefault("TRITON_INTERPRET", str(int(not torch.cuda.is_available())))
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")
xchm.set_options(progress=False)


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("XCHM_TEST_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("set XCHM_TEST_DATA to the folder of real test data")
    return Path(folder).resolve()


@pytest.fixture(scope="session")
def scene():
    cube, height = xchm.sample.forest((36, 44), dates=6, seed=1)
    return cube[["B03", "B04", "B08", "B11", "SCL"]], height


@pytest.fixture(scope="session")
def cube(scene):
    return scene[0]


@pytest.fixture(scope="session")
def model(cube):
    return random_model(cube)


@pytest.fixture(scope="session")
def expected(cube, model):
    return cube.chm.predict(model, precision="exact", chunks=999).compute()


@pytest.fixture(scope="session")
def trained():
    """A real fit, with a strip of imagery and heights that it has not seen."""
    cube, height = xchm.sample.forest(256, dates=6, seed=2)
    cube = cube[["B03", "B04", "B08", "B11"]]
    model = cube.chm.fit(height[:, :208], members=2, max_steps=60)
    return model, cube.isel(x=slice(216, None)), height[:, 216:]


@pytest.fixture(autouse=True, scope="session")
def _loopback_only():
    """A slip with a real item's href must not reach its host."""
    resolve = socket.getaddrinfo

    def guarded(host, *arguments, **options):
        if host not in (None, "", "127.0.0.1", "localhost", "0.0.0.0"):
            raise socket.gaierror(f"a test tried to reach {host}")
        return resolve(host, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", guarded)
        yield


@pytest.fixture(autouse=True)
def _short_waits(monkeypatch):
    monkeypatch.setattr(xchm.core.remote, "FIRST_WAIT", 0.001)


@pytest.fixture(scope="session")
def archive(tmp_path_factory):
    """A folder of four dates, their items, a model for them and its map."""
    folder = tmp_path_factory.mktemp("archive")
    items = write_season(folder)
    cube = xchm.open_stac(items).compute()
    model = random_model(cube, members=1)
    return Archive(folder, items, model, cube.chm.predict(model, precision="exact").compute())


@pytest.fixture
def server(archive):
    with serving(archive.folder) as server:
        server.items = moved(archive.items, archive.folder, f"{server.url}/files")
        server.pages = [server.items]
        yield server


@pytest.fixture(scope="session")
def moto_port():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    moto = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    moto.start()
    yield moto.get_host_and_port()[1]
    moto.stop()


@pytest.fixture
def s3(moto_port, tmp_path, monkeypatch):
    """An S3 server behind our own, with an empty bucket."""
    with serving(tmp_path, upstream=moto_port) as server:
        keys = {"ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": SECRET, "SESSION_TOKEN": SECRET}
        for name, value in (keys | {"ENDPOINT_URL": server.url}).items():
            monkeypatch.setenv(f"AWS_{name}", value)
        s3fs.S3FileSystem.clear_instance_cache()
        server.fs, server.bucket = s3fs.S3FileSystem(), f"s3://test-{uuid4().hex}"
        server.fs.mkdir(server.bucket)
        yield server


@pytest.fixture(scope="session")
def processes():
    options = {"threads_per_worker": 1, "dashboard_address": None, "host": "127.0.0.1"}
    with LocalCluster(n_workers=2, **options) as cluster:
        yield cluster


@pytest.fixture
def client(processes):
    with Client(processes) as client:
        client.wait_for_workers(2)
        yield client
