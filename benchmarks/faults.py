"""Map through every kind of fault at once, and compare with an undisturbed run.

    python -m benchmarks.faults [threads | cluster]

A tenth of all requests fail and each token lasts 200 of them. ``xchm predict`` is killed twenty
times at random moments; on the cluster, a worker is killed in every fourth round too.
"""

import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import urlsplit

import xarray as xr
from distributed import Client

import xchm
from benchmarks.sizes import sized
from tests.catalogues import moved, write_season
from tests.helpers import random_model
from tests.servers import serving, wait_for

_KILLS, _SIDE = sized((20, 672), (2, 384))
_MARKS = ".xchm/*/done/*"
# Each process takes our server for Planetary Computer's, and logs every tile that it starts.
_HOOKS = """
import os, time
from xchm.imagery import readers
from xchm.imagery.stac import providers

providers.PLANETARY_HOST = os.environ["FAULTS_HOST"]
# Dask runs a preloaded script twice.
read = readers.__dict__.setdefault("unlogged", readers._ArchiveReader.__call__)

def logged(self, period, window):
    with open(os.environ["FAULTS_LOG"], "a") as log:
        row, column = (round(span.start / 48) for span in window)
        print(f"{row}.{column} {time.time_ns()}", file=log)
    return read(self, period, window)

readers._ArchiveReader.__call__ = logged
"""


def main(folder, server, stack, on_cluster):
    items = write_season(folder, (_SIDE, _SIDE), dates=8)
    server.pages = [moved(items[i : i + 2], folder, f"{server.url}/files") for i in range(0, 8, 2)]
    cube, store, log = xchm.open_stac(items), folder / "map.zarr", folder / "log"
    random_model(cube, members=3).save(folder / "model")
    expected = cube.chm.predict(folder / "model", chunks=48).compute()
    server.fault_rate, server.token_uses = 0.1, 200
    os.environ.update(
        FAULTS_HOST=urlsplit(server.url).netloc,
        FAULTS_LOG=str(log),
        PC_SDK_SAS_URL=f"{server.url}/token",
    )
    log.touch()
    command = [sys.executable, "-c", f"{_HOOKS}\nfrom xchm.cli import script; script()", "predict"]
    command += ["-q", "-m", folder / "model", "-o", store, "--chunks", "48"]
    command += ["--source", f"{server.url}/stac"]
    if on_cluster:
        size = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1"}
        client = stack.enter_context(Client(**size, dashboard_address=None, preload=[_HOOKS]))
        command += ["--scheduler", client.scheduler.address]

    generator, finished = random.Random(0), {}
    for turn in range(_KILLS):
        with subprocess.Popen(command) as run, ExitStack() as ending:
            ending.callback(run.kill)
            if turn % 5:  # The others die while they search or begin.
                wait_for(lambda: len(list(store.glob(_MARKS))) > len(finished))
            if on_cluster and turn % 4 == 1:
                time.sleep(generator.uniform(0, 0.5))
                os.kill(generator.choice(list(client.run(os.getpid).values())), signal.SIGKILL)
            time.sleep(generator.uniform(0, 1 if turn % 5 else 3))
            assert run.poll() is None, "the run ended before it was killed"
        for mark in store.glob(_MARKS):
            finished.setdefault(mark.name, mark.stat().st_mtime_ns)
    subprocess.run(command, check=True, timeout=600)

    xr.testing.assert_equal(xchm.open_map(store), expected)
    starts = [line.split() for line in log.read_text().splitlines()]
    repeated = [tile for tile, at in starts if int(at) > finished.get(tile, float("inf"))]
    assert len(finished) >= _KILLS - len(range(0, _KILLS, 5))
    assert not repeated, repeated
    print(
        f"Identical map. {len(finished)} of {(_SIDE // 48) ** 2} tiles were finished before the "
        f"last kill, and none was begun again; {len(starts)} were begun in all. "
        f"{len(server.tokens)} tokens. Answers: {dict(Counter(s.outcome for s in server.log))}"
    )


if __name__ == "__main__":
    xchm.set_options(progress=False)
    with TemporaryDirectory() as scratch, serving(scratch) as files, ExitStack() as others:
        main(Path(scratch), files, others, sys.argv[1:] == ["cluster"])
