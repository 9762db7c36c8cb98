"""Settings of the whole process, which several threads need at overlapping times."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

Setting = Callable[[], AbstractContextManager[Any]]
_GDAL_CACHE = 256 * 2**20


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


@shared
@contextmanager
def small_gdal_cache() -> Iterator[None]:
    """By default it grows to a twentieth of the machine's memory."""
    from rasterio.env import get_gdal_config, set_gdal_config

    size = get_gdal_config("GDAL_CACHEMAX")
    set_gdal_config("GDAL_CACHEMAX", min(size, _GDAL_CACHE))
    try:
        yield
    finally:
        set_gdal_config("GDAL_CACHEMAX", size)
