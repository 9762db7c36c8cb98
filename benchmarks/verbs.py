"""Time and peak memory of start-up, and of every verb and command at three sizes.

python -m benchmarks.verbs [NAME ...] [--sides PX ...] [--folder FOLDER]

Each row runs in a new process, on simulated data. "First" is the first call on the smallest
input, imports included; a command pays for those at every size. Cubes have 12 dates and 4 bands.
Their model is one attention network, and a fit takes 10 steps, so that the rest shows. The finer
reference has 2 m pixels, the table a plot to 20 px, and the point cloud 4 returns a square metre
on a hundredth of the area. A NumPy input counts in the memory, and its loading is not timed.
"""

import argparse
import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from importlib import import_module
from pathlib import Path

import xarray as xr

import xchm
from benchmarks.processes import alone, peak_megabytes
from benchmarks.sizes import TINY, sized

SIDES = {"cube": sized((100, 501, 1584), (100,)), "map": sized((100, 1201, 3798), (100,))}
MODEL, SIX = "attention.safetensors", "convlstm.safetensors"
QUICK = {"architecture": "attention", "members": 1, "max_steps": 10}


def in_memory():
    return xr.open_zarr("cube.zarr").load()


def on_dask():
    return xr.open_zarr("cube.zarr")


def stored():
    return xchm.open_map("map.zarr")


def dem():
    return import_module("rioxarray").open_rasterio("dem.tif", chunks={"y": 1024, "x": 1024})


def nothing():
    return None


def through(lazy):
    """Compute every pixel, and keep none."""
    return lazy.count().compute()


def mapped(cube):
    cube.chm.predict(MODEL).chm.to_zarr("out/map.zarr")


def drawn(out):
    out.chm.plot().savefig("out/map.png")


def exactextract(_, **options):
    stands = import_module("geopandas").read_file("stands.gpkg")
    import_module("exactextract").exact_extract("height.tif", stands, "mean", **options)


def rasterized(reference, **options):
    return on_dask, lambda ds: ds.chm.rasterize(reference, **options)


# What opens the input, untimed, and the call on it; or a command's arguments.
CASES = {
    "cube": {
        "sample.forest": (on_dask, lambda ds: xchm.sample.forest(ds.sizes["x"], 2)),
        "open_stac": (nothing, lambda _: through(xchm.open_stac("items.json"))),
        "prepare, NumPy": (in_memory, lambda ds: ds.chm.prepare()),
        "prepare, Dask": (on_dask, lambda ds: through(ds.chm.prepare())),
        "cloud_cover, NumPy": (in_memory, lambda ds: ds.chm.cloud_cover()),
        "cloud_cover, Dask": (on_dask, lambda ds: through(ds.chm.cloud_cover())),
        "rasterize, another CRS": rasterized("laea.tif"),
        "rasterize, finer": rasterized("fine.tif"),
        "rasterize, finer, p95": rasterized("fine.tif", aggregate="p95"),
        "rasterize, table": rasterized("plots.csv"),
        "rasterize, point cloud": rasterized("cloud.laz"),
        "fit": (on_dask, lambda ds: ds.chm.fit("truth.tif", **QUICK)),
        "fit, table": (in_memory, lambda ds: ds.chm.fit("plots.csv", **QUICK)),
        "calibrate": (on_dask, lambda ds: ds.chm.calibrate(MODEL, "truth.tif")),
        "Model.load and save": (nothing, lambda _: xchm.Model.load(SIX).save("out/model")),
        "plan": (on_dask, lambda ds: ds.chm.plan(MODEL)),
        "predict, NumPy": (in_memory, lambda ds: ds.chm.predict(MODEL).compute()),
        "predict to_zarr, Zarr": (on_dask, mapped),
        "predict to_zarr, masked Zarr": (on_dask, lambda ds: mapped(ds.where(ds.SCL != 9))),
        "xchm fit": "fit laea.tif --source items.json -o out/model --architecture attention "
        "--members 1 --max-steps 10 -q",
        "xchm calibrate": f"calibrate plots.csv -m {MODEL} --source cube.zarr -o out/model -q",
        "xchm predict": f"predict -m {MODEL} --source items.json -o out/map.zarr -q",
        "xchm info, model": f"info {SIX}",
    },
    "map": {
        "open_map": (nothing, lambda _: stored()),
        "to_zarr": (stored, lambda out: out.chm.to_zarr("out/map.zarr")),
        "to_cog": (stored, lambda out: out.chm.to_cog("out")),
        "interval": (stored, lambda out: through(out.chm.interval())),
        "change": (stored, lambda out: through(out.chm.change(out))),
        "summary": (stored, lambda out: out.chm.summary()),
        "epistemic_ratio": (stored, lambda out: out.chm.epistemic_ratio()),
        "slope": (dem, lambda ground: through(ground.chm.slope())),
        "aspect": (dem, lambda ground: through(ground.chm.aspect())),
        "score": (stored, lambda out: out.chm.score("truth.tif")),
        "score, NumPy": (lambda: stored().load(), lambda out: out.chm.score("truth.tif")),
        "score, another CRS": (stored, lambda out: out.chm.score("laea.tif")),
        "score, table": (stored, lambda out: out.chm.score("plots.csv")),
        "reliability": (stored, lambda out: out.chm.reliability("truth.tif")),
        "scatter": (stored, lambda out: out.chm.scatter("truth.tif")),
        "error_by": (stored, lambda out: out.chm.error_by(dem().chm.slope(), "truth.tif")),
        "score_objects": (stored, lambda out: out.chm.score_objects("stands.gpkg", "truth.tif")),
        "zonal": (stored, lambda out: out.chm.zonal("stands.gpkg")),
        "exactextract, by feature": (nothing, exactextract),
        "exactextract, by raster": (nothing, partial(exactextract, strategy="raster-sequential")),
        "plot": (stored, drawn),
        "report": (stored, lambda out: out.chm.report("out/map.html", "truth.tif", dem="dem.tif")),
        "xchm report": "report map.zarr truth.tif --dem dem.tif -o out/map.html -q",
        "xchm info, map": "info map.zarr",
    },
}
_COMMAND = "import xchm.cli, sys; assert not xchm.cli.main(sys.argv[1:])"
_FIRST_MAP = f"import xarray, xchm; xarray.load_dataset('cube.nc').chm.predict({SIX!r}).load()"
_PEAK = "from benchmarks.processes import peak_megabytes; print(peak_megabytes())"


@contextlib.contextmanager
def working_in(folder):
    shutil.rmtree(folder / "out", ignore_errors=True)
    (folder / "out").mkdir()
    with contextlib.chdir(folder):
        yield


def time_calls(kind, name, folders):
    """Seconds and peak MB in each folder. They grow, so each peak is that folder's own."""
    (opening, call), found = CASES[kind][name], []
    for folder in folders:
        with working_in(folder):
            data = opening()
            start = time.perf_counter()
            call(data)
            found.append((time.perf_counter() - start, peak_megabytes()))
    return found


def time_program(folder, program, *arguments, **variables):
    root = str(Path(__file__).resolve().parents[1])
    command = sys.executable, "-c", f"{program}\n{_PEAK}", *arguments
    with working_in(folder):
        start = time.perf_counter()
        run = subprocess.run(
            command, env=os.environ | variables | {"PYTHONPATH": root}, capture_output=True
        )
    if run.returncode:
        raise RuntimeError(run.stderr.decode())
    return time.perf_counter() - start, int(run.stdout.split()[-1])


def write(kind, folder, side):
    getattr(import_module("benchmarks.inputs"), f"write_{kind}")(folder, side)


def inputs(root, kind, side):
    folder = root / f"{kind}-{side}"
    if not (folder / "whole").exists():
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        alone(write, kind, folder, side)
        (folder / "whole").touch()
    return folder


def start_up(root):
    """Whole processes, the best of three; but Numba compiles only once."""
    folder = inputs(root, "first", 100)
    asking = "import contextlib, xchm.cli\nwith contextlib.suppress(SystemExit): xchm.cli.main()"
    programs = {
        "import xarray": ["import xarray"],
        "import xarray, xchm": ["import xarray, xchm"],
        "import xchm, xarray": ["import xchm, xarray"],
        "xchm --help": [asking, "--help"],
        "xchm predict --help": [asking, "predict", "--help"],
        "First map: 100² px, 12 dates, 6 ConvLSTMs": [_FIRST_MAP],
    }
    print("| Start-up | Seconds | Peak MB |\n|---|---|---|")
    for name, program in programs.items():
        best = min(time_program(folder, *program) for _ in range(sized(3, 1)))
        print("| {} | {:.2f} | {} |".format(name, *best), flush=True)
    with tempfile.TemporaryDirectory() as empty:
        cold = time_program(folder, _FIRST_MAP, NUMBA_CACHE_DIR=empty)
    print("| The same, with Numba's cache empty | {:.2f} | {} |\n".format(*cold))


def table(root, kind, names, sides):
    folders, sizes = [inputs(root, kind, side) for side in sides], [f"{s:,}² px" for s in sides]
    columns = [f"On a {kind}", "First, s", *(f"{size}, s" for size in sizes), "Peak MB"]
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    for name in names:
        if isinstance(case := CASES[kind][name], str):
            first, found = "", [time_program(f, _COMMAND, *case.split()) for f in folders]
        else:
            warming = inputs(root, kind, SIDES[kind][0])
            call = time_calls, kind, name, [warming, *folders]
            # Starting a process for each row would take most of a tiny run.
            (seconds, _), *found = time_calls(*call[1:]) if TINY else alone(*call)[0]
            first = f"{seconds:.2f}"
        laps, peaks = [f"{lap:.2f}" for lap, _ in found], ", ".join(str(mb) for _, mb in found)
        print("|", " | ".join([name, first, *laps, peaks]), "|", flush=True)
    print()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="start-up, cube, map, or a row's name or verb")
    parser.add_argument("--sides", type=int, nargs="+", help="of the inputs, in pixels")
    parser.add_argument("--folder", type=Path, help="keeps the inputs for another run")
    options = parser.parse_args()
    xchm.set_options(progress=False)
    wanted = set(options.names or ["start-up", *CASES])
    chosen = {
        kind: [name for name in cases if wanted & {kind, name, name.split(",")[0]}]
        for kind, cases in CASES.items()
    }
    if "start-up" not in wanted and not any(chosen.values()):
        parser.error(f"no row is called {' or '.join(wanted)}")
    with tempfile.TemporaryDirectory() as scratch:
        root = (options.folder or Path(scratch)).resolve()
        if "start-up" in wanted:
            start_up(root)
        for kind, names in chosen.items():
            if names:
                table(root, kind, names, sorted(options.sides or SIDES[kind]))


if __name__ == "__main__":
    main()
