"""What the commands share: the imagery, the reference and the scheduler."""

import signal
from argparse import Namespace
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import dask
import xarray as xr
from dask.system import CPU_COUNT

import xchm
from xchm.errors import CubeError, XchmError
from xchm.files import public_name, user_path
from xchm.logs import redact
from xchm.reference.rasterize import KEYWORDS

_SEARCH = (
    "collection",
    "bbox",
    "geometry",
    "datetime",
    "bands",
    "crs",
    "resolution",
    "ids",
    "skip",
)


def open_imagery(options: Namespace, **defaults: Any) -> xr.Dataset:
    """``defaults`` stand in for search options that weren't given."""
    given = {name: value for name in _SEARCH if (value := getattr(options, name)) is not None}
    coding = {"offset": options.offset, "level": options.level}
    if not is_cube(options.source):
        return xchm.open_stac(options.source, **defaults | given, **coding)
    if given:
        raise XchmError(f"{next(iter(given))}= is for a search, and a stored cube is taken whole.")
    cube = open_cube(options.source)
    return xchm.prepare(cube, **coding) if any(v is not None for v in coding.values()) else cube


def orthophoto(options: Namespace) -> Any:
    flags = [name for name in (*_SEARCH, "offset", "level", "dry_run") if name != "bands"]
    if given := [name for name in flags if getattr(options, name)]:
        raise XchmError(f"--{given[0].replace('_', '-')} is for Sentinel-2, not an orthophoto.")
    if options.source == "earth-search":
        raise XchmError("This model maps an orthophoto. Name it with --source ortho.tif.")
    return options.source


def open_cube(path: str) -> xr.Dataset:
    try:
        return xr.open_dataset(user_path(path), chunks={})
    except (OSError, ValueError) as error:
        raise CubeError(f"Can't open {public_name(path)} ({redact(error)}).") from None


def reading_of(options: Namespace) -> dict[str, Any]:
    """The reference's keywords. ``--crs`` is the imagery's."""
    flags = {n.removeprefix("reference_"): v for n, v in vars(options).items() if n != "crs"}
    return {name: value for name, value in flags.items() if name in KEYWORDS}


def is_cube(source: str) -> bool:
    return source.lower().rstrip("/").endswith((".zarr", ".nc", ".nc4"))


def quietly(options: Namespace) -> AbstractContextManager[None]:
    return xchm.set_options(progress=False) if options.quiet else nullcontext()


@contextmanager
def running(options: Namespace) -> Iterator[None]:
    if options.workers is not None and options.workers < 1:
        raise XchmError(f"--workers must be at least 1; got {options.workers}.")
    with (
        quietly(options),
        _scheduler(options.scheduler, options.workers),
    ):
        yield


def _scheduler(name: str, workers: int | None) -> AbstractContextManager[Any]:
    if name in ("threads", "synchronous", "sync"):
        return dask.config.set(scheduler=name, num_workers=workers)

    from distributed import Client

    if name == "processes":
        # A worker's share of memory may be less than its one tile needs.
        size = {"n_workers": workers or CPU_COUNT, "threads_per_worker": 1, "memory_limit": None}
        # Ctrl-C reaches the workers too, and each would print a traceback. They inherit this.
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)
        try:
            return Client(**size, dashboard_address="127.0.0.1:0")
        finally:
            signal.signal(signal.SIGINT, handler)
    if name.endswith(".json"):
        return Client(scheduler_file=name)
    if ":" not in name:
        raise XchmError(
            "--scheduler takes threads, synchronous, processes, an address such as "
            f"tcp://host:8786, or a scheduler's .json file; got {name!r}."
        )
    return Client(name)
