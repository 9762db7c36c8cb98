"""Threads and Dask workers: how many there are, and the settings that they share."""

from __future__ import annotations

import os
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cache, partial
from typing import Any, Literal

REQUESTS_AT_ONCE = 16

Setting = Callable[[], AbstractContextManager[Any]]


def shared_setting(setting: Setting) -> Setting:
    """Share a setting: the first thread to come makes it, and the last to leave undoes it."""
    lock, made, users = threading.Lock(), ExitStack(), 0

    @contextmanager
    def hold() -> Iterator[None]:
        nonlocal users
        with lock:
            if not users:
                made.enter_context(setting())
            users += 1
        try:
            yield
        finally:
            with lock:
                users -= 1
                if not users:
                    made.close()

    return hold


def small_gdal_cache(megabytes: Literal[64, 256] = 256) -> AbstractContextManager[Any]:
    """Limit GDAL's cache, which by default grows to a twentieth of the machine's memory."""
    return _CACHES[megabytes]()


@contextmanager
def _gdal_cache(megabytes: int) -> Iterator[None]:
    from rasterio.env import get_gdal_config, set_gdal_config

    size = get_gdal_config("GDAL_CACHEMAX")
    set_gdal_config("GDAL_CACHEMAX", min(size, megabytes * 2**20))
    try:
        yield
    finally:
        set_gdal_config("GDAL_CACHEMAX", size)


_CACHES = {megabytes: shared_setting(partial(_gdal_cache, megabytes)) for megabytes in (64, 256)}


def current_worker() -> Any:
    """Give the dask.distributed worker that runs this task, if any."""
    if distributed := sys.modules.get("distributed"):
        try:
            return distributed.get_worker()
        except ValueError:
            return None
    return None


def current_client() -> Any:
    """Give the dask.distributed client that is set as the scheduler, or None."""
    from dask.base import get_scheduler

    client = getattr(get_scheduler(), "__self__", None)
    return client if hasattr(client, "scheduler") else None


def on_cluster() -> bool:
    return current_client() is not None


def thread_count() -> int:
    """Say how many tiles the current scheduler computes at once."""
    import dask
    from dask.base import get_scheduler
    from dask.system import CPU_COUNT

    if client := current_client():
        return max(sum(client.nthreads().values()), 1)
    return 1 if get_scheduler() is dask.get else dask.config.get("num_workers", None) or CPU_COUNT


def thread_pool(
    purpose: str, most: int | None = None, wait: bool = True
) -> AbstractContextManager[ThreadPoolExecutor]:
    """Give a pool for computing, with one thread per core and no more than ``most``."""
    from dask.system import CPU_COUNT

    return waiting_pool(purpose, min(CPU_COUNT, most or CPU_COUNT), wait)


@contextmanager
def waiting_pool(
    purpose: str, threads: int = REQUESTS_AT_ONCE, wait: bool = True
) -> Iterator[ThreadPoolExecutor]:
    """Give a pool for work that waits, as for a server. After an error, no new task starts.

    Tasks that may take minutes need ``wait=False``, so that Ctrl-C returns at once.
    """
    pool = ThreadPoolExecutor(threads, f"xchm-{purpose}")
    try:
        yield pool
    finally:
        pool.shutdown(wait, cancel_futures=True)


def lasting_pool(purpose: str, threads: int) -> ThreadPoolExecutor:
    """Give a pool that all of this process shares. Its threads keep their connections open."""
    return _lasting_pool(purpose, threads, os.getpid())  # A forked process needs its own.


@cache
def _lasting_pool(purpose: str, threads: int, process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(threads, f"xchm-{purpose}")
