"""A run through faults gives the map of an undisturbed one, and repeats no finished tile."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import dask
import numpy as np
import pytest
import rasterio
import xarray as xr

import xchm
from tests.catalogues import write_season
from tests.helpers import assert_same_map, random_model
from tests.servers import wait_for
from xchm import AssetError, StoreError
from xchm.mapping import graph
from xchm.storage.folder import Folder
from xchm.storage.journal import Journal


class Crash(BaseException):
    pass


def lazy(archive, items=None, model=None, chunks=48, **options):
    cube = xchm.open_stac(items or archive.items, **options)
    return cube.chm.predict(model or archive.model, precision="exact", chunks=chunks)


def marks(store):
    return {path.name for path in store.glob(".xchm/*/done/*")}


@pytest.fixture
def mapped(monkeypatch):
    """The tiles that were mapped. Setting ``limit`` makes the next one after that many fail."""
    real = graph.map_tile

    class Mapped(list):
        limit = None

    def counted(read, model, tile, *arguments):
        if len(tiles) == tiles.limit:
            raise OSError("interrupted")
        tiles.append(tile)
        return real(read, model, tile, *arguments)

    tiles = Mapped()
    monkeypatch.setattr(graph, "map_tile", counted)
    with dask.config.set(scheduler="synchronous"):
        yield tiles


@pytest.fixture
def unfinished(archive, mapped, tmp_path):
    mapped.limit = 2
    with pytest.raises(OSError, match="interrupted"):
        lazy(archive).chm.to_zarr(tmp_path / "map.zarr")
    mapped.limit = None
    return tmp_path / "map.zarr"


def test_no_reader_takes_an_unfinished_map_for_a_finished_one(unfinished):
    with pytest.raises(StoreError, match="unfinished: 2 of 6 tiles"):
        xchm.open_map(unfinished)
    with pytest.raises(FileNotFoundError):
        xr.open_zarr(unfinished)
    with pytest.raises(rasterio.RasterioIOError):
        rasterio.open(unfinished / "height")


def test_a_resumed_run_maps_only_the_rest(archive, unfinished, mapped, capsys):
    with xchm.set_options(progress=True):
        lazy(archive).chm.to_zarr(unfinished)
    assert re.search("2/6.*6/6", capsys.readouterr().err)
    assert len(mapped) == 6
    assert_same_map(xchm.open_map(unfinished).compute(), archive.map)
    assert not (unfinished / ".xchm").exists()
    with pytest.warns(UserWarning, match="already holds this map"):
        lazy(archive).chm.to_zarr(unfinished)
    assert len(mapped) == 6


def test_a_tile_that_lost_one_variable_is_not_done(archive, unfinished, mapped):
    next(unfinished.glob("epistemic/*")).unlink()
    lazy(archive).chm.to_zarr(unfinished)
    assert len(mapped) == 7
    assert_same_map(xchm.open_map(unfinished).compute(), archive.map)


def test_another_job_is_refused_and_loses_nothing(archive, unfinished):
    cube = xchm.open_stac(archive.items)
    masked = cube.where(cube.x > cube.x[9]).chm.predict(archive.model, precision="exact", chunks=48)
    before = marks(unfinished)
    for other, message in [
        (lazy(archive, model=random_model(cube, 2)), "another model"),
        (lazy(archive, crs=3035), "another grid"),
        (lazy(archive, archive.items[1:]), "another item list. New: none. Missing: day0"),
        (lazy(archive, chunks=32), r"another tile size.*chunks=.*\[48, 48\]"),
        (lazy(archive)[["height"]], "another set of variables"),
        (masked, "assume_same=True"),
        (lazy(archive).clip(max=20, keep_attrs=True), "assume_same=True"),
    ]:
        with pytest.raises(StoreError, match=message):
            other.chm.to_zarr(unfinished)
        if "assume" not in message:
            with pytest.raises(StoreError, match=message):
                other.chm.to_zarr(unfinished, assume_same=True)
    assert marks(unfinished) == before
    lazy(archive, chunks=96)[["height"]].chm.to_zarr(unfinished, overwrite=True)
    assert {path.name for path in unfinished.glob("*/[0-9].*")} == {"0.0", "0.1"}
    np.testing.assert_allclose(xchm.open_map(unfinished).height, archive.map.height, atol=1e-3)


def test_a_run_resumes_after_the_catalogue_has_grown(archive, unfinished, mapped):
    grown = [*archive.items, archive.items[0] | {"id": "late"}]
    with pytest.raises(StoreError, match=r"New: late.*ids=") as caught:
        lazy(archive, grown).chm.to_zarr(unfinished)
    lazy(archive, grown, ids=str(caught.value).split("'")[-2]).chm.to_zarr(unfinished)
    assert len(mapped) == 6


def test_a_run_resumes_without_an_item_that_went_bad_and_records_it(
    archive, server, mapped, tmp_path
):
    store, mapped.limit = tmp_path / "map.zarr", 2
    with pytest.raises(OSError, match="interrupted"):
        lazy(archive, server.items).chm.to_zarr(store)
    server.broken, mapped.limit = {"day2/B11": 404}, None
    with pytest.raises(AssetError, match=r"day2/B11.tif \(HTTP 404\).*skip=\['day2'\]"):
        lazy(archive, server.items).chm.to_zarr(store)
    lazy(archive, server.items, skip=["day2"]).chm.to_zarr(store)
    result = xchm.open_map(store)
    assert result.skipped_items == "day2"
    assert int((result.n_obs == 4).sum()) == 2 * 48 * 48
    with pytest.raises(FileExistsError, match="another map"):
        lazy(archive, server.items).chm.to_zarr(store)


@pytest.mark.parametrize("replacing", [False, True])
def test_a_crash_at_any_write_leaves_a_whole_map_or_none(archive, tmp_path, monkeypatch, replacing):
    new = archive.map[["height", "n_obs"]].chunk(x=72)
    (old := archive.map[["height", "variance"]] + 1).chunk(x=50).chm.to_zarr(tmp_path / "old")
    for allowed in count():
        store, steps = tmp_path / f"{allowed}.zarr", count()
        if replacing:
            shutil.copytree(tmp_path / "old", store)
        with monkeypatch.context() as patch, dask.config.set(scheduler="synchronous"):
            for name in "write", "take", "remove", "remove_tree":

                def failing(*arguments, real=getattr(Folder, name), steps=steps, allowed=allowed):  # noqa: B008
                    if next(steps) >= allowed:
                        raise Crash
                    return real(*arguments)

                patch.setattr(Folder, name, failing)
            try:
                new.chm.to_zarr(store, overwrite=replacing)
                break
            except Crash:
                pass
        if (store / ".zgroup").exists():
            found = xchm.open_map(store)
            assert found.equals(new) or (replacing and found.equals(old))
        with warnings.catch_warnings(action="ignore"):
            new.chm.to_zarr(store, overwrite=replacing)
        xr.testing.assert_equal(xchm.open_map(store), new)
        assert {p.name for p in store.iterdir() if p.is_dir()} == set(new.variables)
    assert allowed > 25


def test_two_runs_of_one_job_at_once_give_its_map(archive, tmp_path):
    def run(_):
        with warnings.catch_warnings(action="ignore"):
            lazy(archive).chm.to_zarr(tmp_path / "map.zarr")

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, range(2)))
    assert_same_map(xchm.open_map(tmp_path / "map.zarr").compute(), archive.map)


def test_a_run_whose_folder_goes_as_its_twin_finishes_succeeds(archive, tmp_path, monkeypatch):
    finish = Journal.finish

    def overtaken(*arguments):
        finish(*arguments)
        raise FileExistsError

    monkeypatch.setattr(Journal, "finish", overtaken)
    archive.map.chm.to_zarr(tmp_path / "map.zarr")
    assert_same_map(xchm.open_map(tmp_path / "map.zarr").compute(), archive.map)


def test_a_run_that_was_overwritten_stops_and_spoils_nothing(archive, tmp_path):
    store, started, go = tmp_path / "map.zarr", threading.Event(), threading.Event()

    def slow(block):
        started.set()
        go.wait(30)
        return block + 1

    height = archive.map.height.chunk()
    first = height.copy(data=height.data.map_blocks(slow, meta=height.data._meta, name="slow"))
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(first.chm.to_zarr, store)
        started.wait(30)
        archive.map.chm.to_zarr(store, overwrite=True)
        go.set()
        with pytest.raises(StoreError, match="no longer holds this run"):
            running.result()
    xr.testing.assert_equal(xchm.open_map(store), archive.map)


def test_an_object_store_resumes_and_replaces_through_faults(archive, s3, mapped):
    store, mapped.limit = f"{s3.bucket}/maps/a.zarr", 1
    with pytest.raises(OSError, match="interrupted"):
        lazy(archive, chunks=96).chm.to_zarr(store)
    with pytest.raises(StoreError, match="1 of 2 tiles"):
        xchm.open_map(store)
    mapped.limit, s3.fault_rate = None, 0.05
    lazy(archive, chunks=96).chm.to_zarr(store)
    s3.fault_rate = 0
    assert len(mapped) == 2
    assert_same_map(xr.open_zarr(store).compute(), archive.map)
    (xchm.open_map(store).height + 1).chm.to_zarr(store, overwrite=True)
    np.testing.assert_allclose(xchm.open_map(store).height, archive.map.height + 1, atol=1e-3)
    assert not [path for path in s3.fs.find(store) if "variance" in path or ".xchm" in path]
    with pytest.raises(FileExistsError, match="no Zarr store"):
        archive.map.chm.to_zarr(f"{s3.bucket}/maps", overwrite=True)
    with pytest.raises(StoreError, match="s3://absent/a"):
        archive.map.chm.to_zarr("s3://absent/a.zarr")


def test_workers_that_cannot_see_the_store_fail_the_run(archive, client):
    with pytest.raises(StoreError, match="all workers share"):
        lazy(archive).chm.to_zarr("memory://only-here.zarr")


def test_a_killed_worker_and_failing_requests(archive, server, client, tmp_path):
    store, server.fault_rate = tmp_path / "map.zarr", 0.1
    victim = next(iter(client.run(os.getpid).values()))
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(lazy(archive, server.items, chunks=16).chm.to_zarr, store)
        wait_for(lambda: len(marks(store)) >= 10)
        written = {name: (store / "height" / name).stat().st_mtime_ns for name in marks(store)}
        os.kill(victim, signal.SIGKILL)
        running.result()
    assert len(written) < 54
    assert written == {name: (store / "height" / name).stat().st_mtime_ns for name in written}
    assert_same_map(xchm.open_map(store).compute(), archive.map)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_the_command_resumes_after_it_is_stopped(archive, server, processes, tmp_path, stop):
    """benchmarks/faults.py does this twenty times, with expiring tokens too."""
    store, server.fault_rate = tmp_path / "map.zarr", 0.1
    archive.model.save(tmp_path / "model")
    command = [sys.executable, "-m", "xchm", "predict", "-m", tmp_path / "model", "-o", store]
    command += ["--source", f"{server.url}/stac", "--precision", "exact", "--chunks", "12", "-q"]
    scheduler = ["--scheduler", processes.scheduler_address]
    command_now = command + scheduler * (stop == signal.SIGKILL)
    # A shell's background jobs ignore Ctrl-C, and pass that on unless it has a handler.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command_now, stderr=subprocess.PIPE) as run:
        signal.signal(signal.SIGINT, handler)
        wait_for(lambda: len(marks(store)) >= 8)
        run.send_signal(stop)
        message = run.stderr.read().decode()
    assert stop == signal.SIGKILL or (run.returncode, "to resume" in message) == (130, True)
    written = {name: (store / "height" / name).stat().st_mtime_ns for name in marks(store)}
    assert 8 <= len(written) < 96
    subprocess.run(command + scheduler, check=True)
    assert written == {name: (store / "height" / name).stat().st_mtime_ns for name in written}
    assert_same_map(xchm.open_map(store).compute(), archive.map)


_IDENTIFY = """
import dask, json, odc.stac, pystac, stackstac, xarray as xr, xchm
from xchm.storage.journal import job_id
from xchm.storage.layout import Layout
items, stored = json.load(open("items.json")), xr.open_zarr("cube.zarr")
objects = [pystac.Item.from_dict(item) for item in items]
for cube in (
    xchm.open_stac(items),
    xchm.open_stac(items).where(stored.B04 < 0.2),
    stored,
    stored.compute(),
    xr.open_dataset("cube.nc"),
    xr.open_dataset("cube.zarr"),
    stackstac.stack(items),
    odc.stac.load(objects, chunks={}).chm.prepare(items=items),
):
    result = cube.chm.predict("model")
    # An edited map is known by Dask's names, which a file opened without Dask can't keep.
    result = result.chm.interval() if dask.is_dask_collection(cube) else result
    print(job_id(Layout.of(result).facts()))
"""


def test_a_job_is_known_again_in_another_process(archive, tmp_path):
    cube = xchm.open_stac(archive.items)
    cube.to_zarr(tmp_path / "cube.zarr", zarr_format=2)
    cube.to_netcdf(tmp_path / "cube.nc")
    archive.model.save(tmp_path / "model")
    (tmp_path / "items.json").write_text(json.dumps(archive.items))
    with ThreadPoolExecutor(2) as pool:
        command = [sys.executable, "-c", _IDENTIFY]
        first, second = pool.map(lambda _: subprocess.check_output(command, cwd=tmp_path), "ab")
    assert first.split() == second.split()
    assert len(set(first.split())) == 8


def test_files_that_were_written_anew_are_other_imagery(archive, tmp_path, mapped):
    items, mapped.limit = write_season(tmp_path), 1
    with pytest.raises(OSError, match="interrupted"):
        lazy(archive, items).chm.to_zarr(tmp_path / "map.zarr")
    write_season(tmp_path)
    with pytest.raises(StoreError, match="assume_same"):
        lazy(archive, items).chm.to_zarr(tmp_path / "map.zarr")
