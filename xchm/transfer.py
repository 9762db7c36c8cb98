"""Talk to servers patiently, and keep secrets out of logs and errors."""

from __future__ import annotations

import logging
import os
import random
import re
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from requests import Response


FIRST_WAIT = 0.1
_LONGEST_WAIT = 60.0
_PASSING_STATUSES = {408, 425, 429, 500, 502, 503, 504, 520, 521, 522, 523, 524}
_LASTING = (FileNotFoundError, PermissionError, FileExistsError, ImportError, TypeError, ValueError)
# These write signed URLs, keys or session tokens into their records.
_TALKATIVE = (
    "urllib3.connection urllib3.connectionpool urllib3.poolmanager urllib3.util.retry "
    "pystac_client.stac_api_io fsspec.http s3fs botocore.auth botocore.endpoint botocore.hooks "
    "botocore.parsers aiobotocore.endpoint aiobotocore.hooks aiobotocore.parsers"
)
_hushed: ContextVar[bool] = ContextVar("hushed", default=False)
_local = threading.local()


class TransferError(OSError):
    """Its text holds no secret. ``passing`` says whether another attempt may succeed."""

    def __init__(self, cause: str, passing: bool = False, status: int = 0, wait: float = 0) -> None:
        super().__init__(cause)
        self.passing, self.status, self.wait = passing, status, wait


def redact(text: object) -> str:
    """Drop queries and passwords from the URLs in a message.

    >>> redact("Can't get https://me:password@example.org/a.tif?sig=secret today")
    "Can't get https://example.org/a.tif today"
    """
    return re.sub(r"\?\S+|(?<=://)[^/\s]*@", "", str(text))


def patiently[T](action: Callable[[], T], attempts: int) -> T:
    """Repeat ``action`` through passing faults, waiting twice as long each time.

    Not with tenacity: it makes a ``threading.local`` a call, and on Python 3.11 collecting one
    while Dask's profiler looks at the threads deadlocks the worker.
    """
    for attempt in range(attempts - 1):
        try:
            return guarded(action)
        except TransferError as error:
            if not error.passing:
                raise
            ours = FIRST_WAIT * 2**attempt * random.uniform(0.5, 1)
            time.sleep(min(max(error.wait, ours), _LONGEST_WAIT))
    return guarded(action)


def guarded[T](action: Callable[[], T]) -> T:
    """One attempt, with libraries' logs hushed and their errors turned into `TransferError`."""
    with hushed():
        try:
            return action()
        except TransferError:
            raise
        except Exception as error:
            name = type(error).__name__
            lasting = isinstance(error, _LASTING) or "Credentials" in name
            fault = TransferError(f"{name}: {redact(error)}"[:300], passing=not lasting)
    raise fault  # Out here, so that no traceback keeps the original.


@contextmanager
def hushed() -> Iterator[None]:
    """Drop what the libraries log about our own calls, and nothing else."""
    for name in _TALKATIVE.split():
        logging.getLogger(name).addFilter(_is_audible)
    token = _hushed.set(True)
    try:
        yield
    finally:
        _hushed.reset(token)


def _is_audible(_: logging.LogRecord) -> bool:
    return not _hushed.get()


def is_http(href: str) -> bool:
    return href.lower().startswith(("http://", "https://"))


def request(method: str, url: str, timeout: float, **options: Any) -> Response:
    """One attempt, on a connection that this thread keeps open."""
    import requests

    if getattr(_local, "process", None) != os.getpid():
        _local.session, _local.process = requests.Session(), os.getpid()
    response = _local.session.request(method, url, timeout=timeout, **options)
    if (status := response.status_code) >= 400:
        response.close()
        asked = response.headers.get("Retry-After", "")
        wait = float(asked) if asked.isdigit() else 0
        raise TransferError(f"HTTP {status}", status in _PASSING_STATUSES, status, wait)
    return response


def filesystem(url: str, options: Mapping[str, Any] | None) -> tuple[Any, str]:
    """fsspec's filesystem and path. Listings aren't cached, as other processes write too."""
    import fsspec

    return fsspec.url_to_fs(url, **{"use_listings_cache": False, **(options or {})})
