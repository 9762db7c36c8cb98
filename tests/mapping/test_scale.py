"""Tasks follow the tiles, live pixels don't follow the area, and every core and GPU gets work."""

import warnings
import weakref
from types import SimpleNamespace

import dask
import dask.array as da
import numpy as np
import pytest
import torch
import xarray as xr

import xchm
import xchm.imagery.readers
import xchm.storage.layout
from tests.catalogues import country_items
from tests.helpers import assert_same_map, no_computing, random_model
from xchm.imagery import dask_reader
from xchm.mapping import graph, scheduling
from xchm.storage import zarr_store


def exact(cube, model, **options):
    return cube.chm.predict(model, precision="exact", **options)


@pytest.fixture
def large(monkeypatch):
    """Treat our small cubes as a large one is."""
    monkeypatch.setattr(dask_reader, "TILE", 1)


def test_a_countrys_graph_follows_its_tiles():
    items = country_items("http://127.0.0.1:9/never-read", side=30_000, dates=40, count=3000)
    with no_computing():
        with pytest.warns(xchm.XchmWarning, match="could not be checked"):
            cube = xchm.open_stac(items)
        result = cube.chm.predict(random_model(cube, members=1))
    assert (cube.sizes, len(cube.stac_items.split())) == (
        {"time": 40, "y": 30_000, "x": 30_000},
        3000,
    )
    assert len(result.__dask_graph__()) == 7 * 59**2 + 2


def test_storing_takes_one_task_a_tile_in_strips(archive, tmp_path, monkeypatch):
    graphs, order, run, map_tile = [], [], zarr_store.run_graph, graph.map_tile
    monkeypatch.setattr(zarr_store, "run_graph", lambda *a: graphs.append(a[0]) or run(*a))
    monkeypatch.setattr(graph, "map_tile", lambda *a: order.append(a[1]) or map_tile(*a))
    monkeypatch.setattr(xchm.storage.layout, "STRIP", 48)
    with dask.config.set(num_workers=1):
        result = xchm.open_stac(archive.items).chm.predict(archive.model, chunks=24)
        result.chm.interval().chm.to_zarr(tmp_path / "map.zarr")
    assert len(graphs[0]) == 24 + 3
    strips = [(tile.window[1].start + tile.keep[1].start) // 48 for tile in order]
    assert strips == sorted(strips)


@pytest.mark.usefixtures("large")
@pytest.mark.parametrize(
    "edit",
    [
        lambda cube: cube.where(cube.B08 < 0.25),
        lambda cube: cube.isel(time=[0, 1, 3], x=slice(30, 100)),
        lambda cube: cube.isel(time=slice(1, None)).sel(y=cube.y[5:70]),
        lambda cube: cube.isel(time=slice(None, None, -1)).assign_coords(time=cube.time),
        lambda cube: cube.rename(B04="B08", B08="B04"),
        lambda cube: cube.assign(B04=cube.B04 * 0.5),
        lambda cube: cube.roll(x=7),
        lambda cube: cube.sortby("y").transpose("x", "time", "y"),
        lambda cube: cube.where(cube.B04.median("time") * 1.5 > cube.B04),
        lambda cube: cube.assign_coords(x=cube.x + 1000),
        lambda cube: cube.chm.prepare(offset=[0, 0, 0, 1000]),
    ],
)
def test_an_edited_cube_is_mapped_as_edited(archive, edit):
    cube = xchm.open_stac(archive.items, chunks=50)
    expected = exact(edit(cube.compute()), archive.model).compute()
    assert_same_map(exact(edit(cube), archive.model, chunks=60).compute(), expected)


def test_a_cube_edited_in_place_is_mapped_as_edited(archive):
    cube = xchm.open_stac(archive.items)
    cube["B04"][0, :10] = np.nan
    assert exact(cube, archive.model).n_obs[[9, 10], 0].values.tolist() == [3, 4]


def counted_cube(cube, side):
    """A Dask cube of 16 px chunks, and the number of them alive whenever one is made."""
    alive, counts = weakref.WeakValueDictionary(), []

    def make(block_id=None):
        block = np.full((1, 16, 16), 0.1, np.float32)
        alive[id(block)] = block
        counts.append(len(alive))
        return block

    chunks = (1,) * 4, *[(16,) * (side // 16)] * 2
    values = da.map_blocks(make, chunks=chunks, meta=np.empty((0, 0, 0), np.float32))
    grid = {
        "x": cube.x[0].item() + 10 * np.arange(side),
        "y": cube.y[0].item() - 10 * np.arange(side),
    }
    coords = {**cube.drop_dims(["y", "x"]).coords, **grid}
    return xr.Dataset({"B04": (("time", "y", "x"), values)}, coords), counts


@pytest.mark.usefixtures("large")
def test_a_users_dask_cube_takes_one_task_a_tile_and_keeps_few_chunks(archive):
    cube, counts = counted_cube(xchm.open_stac(archive.items), 96)
    result = cube.chm.predict(random_model(cube, members=1), chunks=16)
    assert len(result.height.data.dask) == 2 * 36 + 2
    assert result.height.count().compute(scheduler="synchronous") == 96**2
    assert max(counts) <= 8  # A row has 24.


@pytest.mark.usefixtures("large")
def test_an_edit_that_needs_every_chunk_is_computed_once(archive):
    cube, counts = counted_cube(xchm.open_stac(archive.items), 128)
    cube.where(2 * cube.B04.max() >= cube.B04).chm.predict(
        random_model(cube, 1), chunks=64
    ).compute()
    assert len(counts) == 4 * 64


@pytest.mark.parametrize("chunks", [None, {}, {"time": 1}])
@pytest.mark.parametrize("depth", [1, 3])
def test_a_stored_cube_is_read_window_by_window(archive, tmp_path, chunks, depth):
    cube = xchm.open_stac(archive.items, chunks={"time": depth, "y": 40, "x": 40})
    cube.to_zarr(tmp_path / "cube.zarr", zarr_format=2)
    with warnings.catch_warnings(action="ignore"):
        stored = xr.open_zarr(tmp_path / "cube.zarr", chunks=chunks)
    result = exact(stored, archive.model, chunks=72)
    assert len(result.height.data.dask) == 2 * 4 + 2
    assert_same_map(result.compute(), archive.map)


@pytest.mark.usefixtures("large", "client")
def test_edited_persisted_and_rechunked_cubes_on_a_cluster(archive, tmp_path):
    cube = xchm.open_stac(archive.items, chunks=60)
    with dask.config.set({"array.rechunk.method": "p2p"}):
        shuffled = cube.chunk(time=-1, x=40)
    for i, source in enumerate([cube.where(cube.x > 0), cube.persist(), shuffled]):
        exact(source, archive.model, chunks=72).chm.to_zarr(tmp_path / f"{i}.zarr")
        assert_same_map(xchm.open_map(tmp_path / f"{i}.zarr").compute(), archive.map)


@pytest.fixture
def gpus(monkeypatch, tmp_path):
    """Three made-up GPUs, in the order in which the process sees them."""
    order = ["a", "b", "c"]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda i: SimpleNamespace(uuid=order[i])
    )
    monkeypatch.setattr(scheduling.tempfile, "gettempdir", lambda: tmp_path)
    monkeypatch.setattr(scheduling, "_claims", {})
    return order


def test_one_process_spreads_its_tiles_over_all_gpus(gpus):
    with (
        scheduling.assign_device(None) as a,
        scheduling.assign_device("cuda") as b,
        scheduling.assign_device(None) as c,
    ):
        assert [a, b, c] == ["cuda:0", "cuda:1", "cuda:2"]
    with (
        scheduling.assign_device(None) as a,
        scheduling.assign_device("cuda:0") as b,
        scheduling.assign_device("cpu") as c,
    ):
        assert [a, b, c] == ["cuda:0", "cuda:0", "cpu"]


@pytest.mark.parametrize("rotated", [False, True])
def test_each_worker_keeps_a_gpu_of_its_own(gpus, monkeypatch, rotated):
    taken = []
    for worker in [0, 1, 1, 2, 3, 4, 0]:
        monkeypatch.setattr(scheduling, "current_worker", lambda id=worker: SimpleNamespace(id=id))
        gpus[:] = np.roll(["a", "b", "c"], -worker * rotated)
        with scheduling.assign_device(None) as device:
            taken.append(gpus[int(device[-1])])
    assert "".join(taken) == "abbcaba"


def test_two_lazy_selections_from_one_file_stay_apart(archive, tmp_path):
    xchm.open_stac(archive.items).to_netcdf(tmp_path / "cube.nc")
    with xr.open_dataset(tmp_path / "cube.nc") as stored:
        swapped = stored.rename(B04="B08", B08="B04")
        first, second = dask.compute(*(exact(cube, archive.model) for cube in (stored, swapped)))
    assert_same_map(first, archive.map)
    assert abs(first.height - second.height).mean() > 0.1
