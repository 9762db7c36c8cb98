"""Graph size, memory and use of workers, on simulated imagery and untrained weights.

python -m benchmarks.scale graph | growth | peak | workers
"""

import json
import sys
import time
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import dask
import xarray as xr

import xchm
from benchmarks.processes import alone
from benchmarks.sizes import sized

_KINDS = ("open_stac", "open_stac over HTTP", "Zarr", "masked Zarr")
_TINY = [(48, 48)]


def save_inputs(folder, items, members):
    from tests.helpers import random_model

    (folder / "items.json").write_text(json.dumps(items))
    random_model(xchm.open_stac(items), members, halo=5).save(folder / "model", overwrite=True)


def build_graph(folder):
    from xchm.storage import zarr_store

    items, model = (
        json.loads((folder / "items.json").read_text()),
        xchm.Model.load(folder / "model"),
    )
    start = time.perf_counter()
    result = xchm.open_stac(items).chm.predict(model)
    found = {"tasks": len(dict(result.__dask_graph__())), "tiles": result.height.data.npartitions}
    found["seconds"] = round(time.perf_counter() - start, 2)

    def count(graph, *_):
        found["tasks to store"] = len(graph)
        found["seconds until storing starts"] = round(time.perf_counter() - start, 2)
        raise StopIteration

    zarr_store.run_graph = count
    with suppress(StopIteration):
        result.chm.to_zarr(folder / "map.zarr")
    return found


def graph(folder):
    """Opening asks for one byte of each file, which the server here always has."""
    from tests.catalogues import country_items
    from tests.servers import serving

    side, dates, count = sized((30_000, 40, 3000), (1200, 4, 20))
    with serving(folder) as server:
        server.script = [(206, {"Content-Range": "bytes 0-0/1"}, b"0")] * 2 * 13 * count
        save_inputs(folder, country_items(server.url, side, dates, count), 6)
        found, peak = alone(build_graph, folder)
    print(f"{side:,}² px, {dates} dates, {count:,} items: {found}, peak {peak} MB")


def open_part(items, shape):
    import geopandas
    import shapely

    cube = xchm.open_stac(items)
    west, north = float(cube.x[0]) - 5, float(cube.y[0]) + 5
    area = shapely.box(west, north - 10 * shape[0], west + 10 * shape[1], north)
    return xchm.open_stac(items, geometry=geopandas.GeoSeries([area], crs=32633))


def map_area(folder, kind, shape, threads):
    if kind.startswith("open_stac"):
        cube = open_part(folder / ("web.json" if "HTTP" in kind else "items.json"), shape)
    else:
        cube = xr.open_zarr(folder / f"{shape[1]}.zarr")
        cube = cube.where(cube.B02 < 0.2) if kind == "masked Zarr" else cube
    with dask.config.set(num_workers=threads):
        cube.chm.predict(folder / "model").chm.to_zarr(folder / "map.zarr", overwrite=True)


def memory(folder, dates, shapes, threads):
    """One member stands for six, which run one after another in the same memory."""
    from benchmarks.imagery import write_archive
    from tests.catalogues import moved
    from tests.servers import serving

    items = write_archive(folder / str(dates), max(shapes)[1], dates)
    save_inputs(folder, items, 1)
    for shape in shapes:
        cube = open_part(items, shape).chunk(x=512, y=512)
        cube.to_zarr(folder / f"{shape[1]}.zarr", zarr_format=2)
    with serving(folder) as server:
        server.delay = 0.05
        (folder / "web.json").write_text(json.dumps(moved(items, folder, f"{server.url}/files")))
        for kind, shape in product(_KINDS, shapes):
            _, peak = alone(map_area, folder, kind, shape, threads)
            print(f"{kind}, {shape} px, {dates} dates, {threads} threads: {peak} MB", flush=True)


def workers(folder):
    """Rounds alternate, and the best counts: a shared host's cores vary from minute to minute."""
    from distributed import Client, LocalCluster

    from benchmarks.imagery import write_archive

    save_inputs(folder, write_archive(folder / "cogs", *sized((512, 6), (144, 2))), 3)
    result = xchm.open_stac(folder / "items.json").chm.predict(folder / "model", chunks=(128, 256))
    size = {"threads_per_worker": 1, "dashboard_address": None, "host": "127.0.0.1"}
    laps = {1: [], 2: []}
    with LocalCluster(n_workers=1, **size) as one, LocalCluster(n_workers=2, **size) as two:
        for _, (count, cluster) in product(range(sized(4, 1)), enumerate([one, two], 1)):
            with Client(cluster):
                start = time.perf_counter()
                result.chm.to_zarr(folder / "map.zarr", overwrite=True)
                laps[count].append(round(time.perf_counter() - start, 1))
    print(f"Seconds by number of one-thread workers: {laps}; {min(laps[1]) / min(laps[2]):.2f}×")


if __name__ == "__main__":
    xchm.set_options(progress=False)
    with TemporaryDirectory() as scratch:
        {
            "graph": graph,
            "growth": partial(
                memory, dates=4, shapes=sized([(1024, 1024), (2560, 4096)], _TINY), threads=2
            ),
            "peak": partial(
                memory, dates=sized(40, 2), shapes=sized([(512, 2048)], _TINY), threads=1
            ),
            "workers": workers,
        }[sys.argv[1]](Path(scratch))
