"""Read bytes from the web, an object store, a disk or a zip file.

Downloads are cached on disk. A file's blocks are up to 1024 px wide, so nine of our tiles may need
the same block.
"""

import io
import os
import posixpath
import re
import shutil
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, lru_cache
from pathlib import Path
from typing import Any
from uuid import uuid4
from zipfile import ZIP_STORED, ZipFile

from xchm.core import remote
from xchm.core.files import open_file, split_member
from xchm.core.remote import TransferError, attempt_once, is_http, request, retry
from xchm.imagery.stac import providers

_PAGE = 2**14  # Holds a COG's header.
_ZIP_PAGE = 2**20
REFUSALS = (401, 403)
GONE = (404, 410, 416)  # A server answers 416 to any range of an empty file.


@dataclass(frozen=True, eq=False, repr=False)
class Access:
    """How one cube reaches its files. Workers get it with the graph, and sign their own URLs."""

    sign: Callable[[str], str] | None
    storage_options: Mapping[str, Any]
    attempts: int
    timeout: float
    cache_bytes: int
    # This is part of every cache key, so that a cube that is opened later reads the files afresh.
    nonce: str = field(default_factory=lambda: uuid4().hex)

    def whole(self, href: str) -> bytes:
        """Read a whole file, such as a catalogue. Its address is not signed."""
        if is_http(href):
            return retry(lambda: request("GET", href, self.timeout).content, self.attempts)
        if not is_remote(href):
            return attempt_once(Path(href).read_bytes)
        return self._from_store(href, "cat_file")

    def size(self, href: str) -> int:
        """Give the size of a file. On the web, the same request also caches its header."""
        if is_http(href):
            head, size = self._from_web(href, 0, _PAGE)
            disk_cache(self.cache_bytes, os.getpid()).put((self.nonce, href, 0, len(head)), head)
            return size
        if not is_remote(href):
            return attempt_once(lambda: _local_size(href))
        return self._from_store(href, "size")

    def gone(self, hrefs: Mapping[str, str]) -> list[str]:
        """Name those of an item's layers whose file is absent or empty. No pixels are read."""
        if len(hrefs) > 1 and all(map(providers.is_copernicus, hrefs.values())):
            # Its requests are rationed, and one listing answers for all of a product's files.
            folder = "s3://" + posixpath.commonpath(href.split("://")[1] for href in hrefs.values())
            found = self._from_store(folder, "find", detail=True)
            sizes = {path: facts["size"] for path, facts in found.items()}
            return [name for name, href in hrefs.items() if not sizes.get(href.split("://")[1])]
        return [name for name, href in hrefs.items() if self._is_gone(href)]

    def _is_gone(self, href: str) -> bool:
        try:
            return not (self._from_web(href, 0, 1)[1] if is_http(href) else self.size(href))
        except TransferError as error:
            if error.status in GONE:
                return True
            raise

    def part(self, href: str, start: int, stop: int) -> bytes:
        """Read a range of a file's bytes, from the cache if possible."""
        if is_remote(href):
            kept, key = disk_cache(self.cache_bytes, os.getpid()), (self.nonce, href, start, stop)
            if (content := kept.get(key)) is None:
                if is_http(href):
                    content = self._from_web(href, start, stop)[0]
                else:
                    content = self._from_store(href, "cat_file", start=start, end=stop)
                kept.put(key, content)
        elif _is_compressed(self.nonce, href):
            content = self._unzipped(href, start, stop)
        else:
            with open_file(href) as file:
                file.seek(start)
                content = file.read(stop - start)
        if len(content) != stop - start:
            raise TransferError("the file is cut short")
        return content

    def _unzipped(self, href: str, start: int, stop: int) -> bytes:
        """Read from a compressed file. That must begin at its start, so all pages are cached."""
        kept, first = disk_cache(self.cache_bytes, os.getpid()), start // _ZIP_PAGE
        wanted = range(first, -(-stop // _ZIP_PAGE))
        pages = {number: kept.get((self.nonce, href, number)) for number in wanted}
        if not all(pages.values()):
            with open_file(href) as file:
                for number, page in enumerate(iter(lambda: file.read(_ZIP_PAGE), b"")):
                    kept.put((self.nonce, href, number), page)
                    if number in pages:
                        pages[number] = page
        content = b"".join(page or b"" for page in pages.values())
        return content[start - first * _ZIP_PAGE :][: stop - start]

    def _from_store(self, href: str, method: str, **arguments: Any) -> Any:
        """Call a method of the fsspec file system on this path, with retries and rate limits."""
        options = providers.storage_for(href, self.storage_options)

        def attempt() -> Any:
            if providers.is_copernicus(href):
                remote.pacer(remote.COPERNICUS).wait()
            store, path = remote.filesystem(href, options)
            return getattr(store, method)(path, **arguments)

        with _connections(providers.connection_limit(href), os.getpid()):
            return retry(attempt, self.attempts)

    def _from_web(self, href: str, start: int, stop: int) -> tuple[bytes, int]:
        """Download a range, and give it with the file's size. Each attempt is signed afresh."""
        refused = None

        def attempt() -> tuple[bytes, int]:
            nonlocal refused
            url = href
            if self.sign:
                url = self.sign(href)
            elif providers.is_planetary(href):
                url = providers.sign_planetary(href, refused, self.timeout)
            try:
                return _get_range(url, start, stop, self.timeout)
            except TransferError as error:
                if error.status in REFUSALS and url != href:
                    refused, error.transient = url, True
                raise

        return retry(attempt, self.attempts)


def is_remote(href: str) -> bool:
    return "://" in href


@cache
def _connections(limit: int, process: int) -> threading.Semaphore:
    return threading.Semaphore(limit)


def _local_size(href: str) -> int:
    if member := split_member(href):
        with ZipFile(member[0]) as archive:
            found = archive.NameToInfo.get(member[1])
            return found.file_size if found else 0
    return Path(href).stat().st_size


@lru_cache(4096)
def _is_compressed(nonce: str, href: str) -> bool:
    if (member := split_member(href)) is None:
        return False
    with ZipFile(member[0]) as archive:
        return archive.getinfo(member[1]).compress_type != ZIP_STORED


def _get_range(url: str, start: int, stop: int, timeout: float) -> tuple[bytes, int]:
    headers = {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
    with request("GET", url, timeout, headers=headers, stream=True) as response:
        sent = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
        if response.status_code == 206 and sent and int(sent[1]) == start:
            content, size = response.raw.read(), int(sent[2])
        elif response.status_code == 200:  # The server knows no ranges.
            content, size = response.content[start:stop], len(response.content)
        else:
            raise TransferError("the server sent another range than was asked for", transient=True)
    if len(content) < min(stop, size) - start:
        raise TransferError("the answer broke off", transient=True)
    return content, size


class AssetFile(io.RawIOBase):
    """A file object for TIFF and JPEG 2000 readers. It fetches whole pages, to save requests."""

    def __init__(self, access: Access, href: str, size: int) -> None:
        self._access, self._href, self._size = access, href, size
        self._position = 0
        self._page = -1, b""

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        start = self._position
        stop = max(min(start + len(target), self._size), start)
        if stop - start > _PAGE:
            content = self._access.part(self._href, start, stop)
        else:
            pages = b"".join(map(self._read_page, range(start - start % _PAGE, stop, _PAGE)))
            content = pages[start % _PAGE :][: stop - start]
        target[: len(content)] = content
        self._position += len(content)
        return len(content)

    def _read_page(self, start: int) -> bytes:
        if self._page[0] != start:
            stop = min(start + _PAGE, self._size)
            self._page = start, self._access.part(self._href, start, stop) if stop > start else b""
        return self._page[1]


class DiskCache:
    """A ring buffer in a nameless temporary file, which disappears however the process ends."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._places: OrderedDict[Hashable, tuple[int, int]] = OrderedDict()
        self._end = 0  # Positions keep growing when the ring wraps around.
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> bytes | None:
        with self._lock:
            if key not in self._places:
                return None
            start, length = self._places[key]
            self._file.seek(start % self._capacity)
            return self._file.read(length)

    def put(self, key: Hashable, content: bytes) -> None:
        length = len(content)
        with self._lock:
            if not 0 < length <= self._capacity or key in self._places:
                return
            start = self._end
            if (room := self._capacity - start % self._capacity) < length:
                start += room
            self._end = start + length
            places = self._places
            while places and next(iter(places.values()))[0] < self._end - self._capacity:
                places.popitem(last=False)
            self._file.seek(start % self._capacity)
            with suppress(OSError):  # A full disk only costs another download.
                if self._file.write(content) == length:
                    places[key] = start, length


@cache
def disk_cache(capacity: int, process: int) -> DiskCache:
    """Give the cache of this process. It takes at most a tenth of the free disk."""
    return DiskCache(min(capacity, shutil.disk_usage(tempfile.gettempdir()).free // 10))
