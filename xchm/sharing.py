"""Settings of the whole process, which several threads need at overlapping times."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any, Literal

Setting = Callable[[], AbstractContextManager[Any]]


def shared(setting: Setting) -> Setting:
    """The first thread to come makes the setting, and the last to leave undoes it."""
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
    """By default it grows to a twentieth of the machine's memory."""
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


_CACHES = {megabytes: shared(partial(_gdal_cache, megabytes)) for megabytes in (64, 256)}
