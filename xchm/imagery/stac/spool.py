"""Downloaded bytes, kept on disk for the neighbouring tiles.

A file's blocks are up to 1024 px wide, so nine of our tiles may need the same one.
"""

import shutil
import tempfile
import threading
from collections import OrderedDict
from collections.abc import Hashable
from functools import cache


class Spool:
    """A ring in a nameless temporary file, which goes away however the process ends."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        self._places: OrderedDict[Hashable, tuple[int, int]] = OrderedDict()
        self._end = 0  # Places count on through the laps.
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
            try:
                if self._file.write(content) == length:
                    places[key] = start, length
            except OSError:  # A full disk only costs another download.
                return


@cache
def spool_of(capacity: int, process: int) -> Spool:
    """One a process, on at most a tenth of the free disk."""
    return Spool(min(capacity, shutil.disk_usage(tempfile.gettempdir()).free // 10))
