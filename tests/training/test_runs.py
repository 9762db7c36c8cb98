"""The cache, checkpoints and workers."""

import shutil
import subprocess
import sys
import tempfile
import threading
import time
import tracemalloc
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import dask
import dask.array as da
import numpy as np
import pytest
from distributed import Client
from msgspec.structs import asdict

import xchm
from tests.helpers import QUICK, raster, raw_cube
from xchm import XchmError
from xchm.engines import devices
from xchm.training import cache as caching
from xchm.training import distributed, sampler, trainer

SMALL = {"architecture": "attention", "members": 3, "max_steps": 30, "crop": 8}


@pytest.fixture(autouse=True)
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


@pytest.fixture(scope="module")
def undisturbed(scene):
    return scene[0].chm.fit(scene[1], **SMALL)


def leftovers(folder):
    return [path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock"]


@contextmanager
def counting_steps(monkeypatch, crash_at=None):
    """Every step is an interval of its own."""
    steps, draw = [], sampler.CropSampler.draw

    def counted(*arguments):
        if len(steps) == crash_at:
            raise KeyboardInterrupt
        steps.append(None)
        return draw(*arguments)

    with monkeypatch.context() as patch, dask.config.set(num_workers=1):
        patch.setattr(trainer, "INTERVAL_SECONDS", 0)
        patch.setattr(sampler.CropSampler, "draw", counted)
        yield steps


def test_an_interrupted_fit_resumes_to_the_same_model(scene, undisturbed, monkeypatch, temporary):
    cube, height = scene
    with counting_steps(monkeypatch, crash_at=80), pytest.raises(KeyboardInterrupt):
        cube.chm.fit(height, **SMALL)
    assert len(leftovers(temporary)) == 3
    # Other labels or other pixels are another fit, which leaves these checkpoints alone.
    for other in (cube, height + 1), (cube.where(cube.x != cube.x[3]), height):
        with counting_steps(monkeypatch) as steps:
            xchm.fit(*other, **SMALL)
        assert len(steps) == 90
    with counting_steps(monkeypatch) as steps:
        resumed = cube.chm.fit(height, **SMALL)
    assert len(steps) == 10
    np.testing.assert_equal(resumed.weights, undisturbed.weights)
    assert asdict(resumed.spec) == asdict(undisturbed.spec)
    assert not leftovers(temporary)


def test_intervals_that_end_beside_a_failing_one_are_saved(scene, monkeypatch, temporary):
    together, run_interval = threading.Barrier(3, timeout=60), distributed.train_interval

    def interval(*arguments):
        if not together.wait():
            raise MemoryError
        time.sleep(0.1)
        return run_interval(*arguments)

    monkeypatch.setattr(distributed, "train_interval", interval)
    with dask.config.set(num_workers=3), pytest.raises(MemoryError):
        scene[0].chm.fit(scene[1], **QUICK | {"members": 3, "device": "cpu"})
    assert len(leftovers(temporary)) == 2


def test_a_killed_process_resumes_even_with_a_torn_checkpoint(scene, undisturbed, tmp_path):
    program = (
        "import time, xchm; from xchm.training import trainer; trainer.INTERVAL_SECONDS = 0\n"
        "trainer.Schedule.report = lambda *_: time.sleep(600)\n"
        "cube, height = xchm.sample.forest((36, 44), dates=6, seed=1)\n"
        f"cube[{list(scene[0])}].chm.fit(height, cache={str(tmp_path)!r}, **{SMALL})"
    )
    with subprocess.Popen([sys.executable, "-c", program]) as process:
        while len(found := sorted(tmp_path.rglob("*.safetensors"))) < 3 and process.poll() is None:
            time.sleep(0.05)
        process.kill()
    found[0].write_bytes(found[0].read_bytes()[:-500] + bytes(500))
    found[1].write_bytes(b"")
    assert scene[0].chm.fit(scene[1], cache=tmp_path, **SMALL).identity == undisturbed.identity
    assert not leftovers(tmp_path)


def test_fits_at_once_keep_apart(scene, undisturbed):
    with ThreadPoolExecutor(2) as pool:
        models = list(pool.map(lambda add: scene[0].chm.fit(scene[1] + add, **SMALL), (0, 5)))
    assert models[0].identity == undisturbed.identity != models[1].identity


def test_members_train_on_a_clusters_workers(scene, undisturbed, client, monkeypatch):
    monkeypatch.setattr(trainer, "_run", None)  # Not in this process.
    lazy = client.persist(scene[0].chunk(x=20))
    assert lazy.chm.fit(scene[1], **SMALL).identity == undisturbed.identity


def test_workers_that_cannot_see_the_cache_get_a_copy(scene, undisturbed, monkeypatch, tmp_path):
    folders, run_interval, own_copy = set(), distributed.train_interval, distributed._own_copy

    def elsewhere(cache, worker):
        return [own_copy(cache, worker)]

    monkeypatch.setattr(distributed, "_places_to_look", elsewhere)
    monkeypatch.setattr(
        distributed, "train_interval", lambda *a: folders.add(a[1].folder) or run_interval(*a)
    )
    options = {"processes": False, "dashboard_address": "127.0.0.1:0", "local_directory": tmp_path}
    with Client(n_workers=2, threads_per_worker=1, **options):
        assert scene[0].chm.fit(scene[1], **SMALL).identity == undisturbed.identity
        assert folders
        assert all("worker" in str(folder) and not folder.exists() for folder in folders)


def test_members_spread_over_all_gpus(scene, monkeypatch):
    used = []

    def on_the_processor(name):
        used.append(name)
        time.sleep(0.2)
        return trainer.torch.device("cpu")

    monkeypatch.setattr("torch.cuda.device_count", lambda: 3)
    monkeypatch.setattr(trainer, "choose_device", on_the_processor)
    for module in "evaluate", "distributed":
        monkeypatch.setattr(f"xchm.training.{module}.choose_device", lambda _: devices.CPU)
    scene[0].chm.fit(scene[1], **QUICK | {"members": 3})
    assert sorted(used) == ["cuda:0", "cuda:1", "cuda:2"]


def test_downloaded_imagery_is_kept_in_a_users_cache(archive, server, tmp_path, temporary):
    cube, labels = xchm.open_stac(server.items), archive.map.height.clip(1, 40)
    first = cube.chm.fit(labels, cache=tmp_path / "cache", **QUICK)
    (kept,) = leftovers(tmp_path / "cache")
    written = kept.stat().st_mtime_ns
    assert cube.chm.fit(labels, cache=tmp_path / "cache", **QUICK).identity == first.identity
    assert kept.stat().st_mtime_ns == written
    assert cube.chm.fit(labels, **QUICK).identity == first.identity
    assert not [path for path in leftovers(temporary) if "xchm-fit" in str(path)]


def test_memory_follows_the_tile_and_only_labelled_tiles_are_read(monkeypatch):
    monkeypatch.setattr(caching, "_MOST_READS", 1)
    reads = []

    def block(zeros, block_id=None):
        reads.append(block_id)
        return zeros + np.uint16(500 + block_id[2])

    peaks = []
    for tiles in 3, 3, 24:  # The first warms up.
        zeros = da.zeros((16, 256, 256 * 40), np.uint16, chunks=(16, 256, 256))
        cube = raw_cube(zeros.map_blocks(block, meta=zeros._meta)).chm.prepare(offset=0)
        labels = np.full((256, 256 * tiles), np.nan, np.float32)
        labels[::15, ::15] = np.arange(labels[::15, ::15].shape[1]) % 30
        reads.clear()
        tracemalloc.start()
        cube.chm.fit(raster(labels), **QUICK)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert max(place[2] for place in reads) == tiles
    imagery = 16 * 256 * 256 * 2 * (24 - 3)
    assert peaks[2] - peaks[1] < imagery / 4


def test_a_full_or_impossible_cache_is_refused(scene, monkeypatch, tmp_path, temporary):
    (tmp_path / "file").touch()
    with pytest.raises(XchmError, match="Can't make the cache"):
        scene[0].chm.fit(scene[1], cache=tmp_path / "file")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(1000))
    with pytest.raises(XchmError, match=r"GB free.*cache="):
        scene[0].chm.fit(scene[1])
    assert not leftovers(temporary)
