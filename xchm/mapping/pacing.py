"""Let the next tile read while this one computes.

A tile whose reading left a core idle gives up its place once it computes, so the scheduler
starts another, which reads and then waits for a core. A thread so holds at most two tiles.
"""

import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

_WORTH_HIDING = 0.05  # Waiting, as a share of computing.


class Pace:
    """The cores that one scheduler's tiles share."""

    def __init__(self, threads: int) -> None:
        from dask.system import CPU_COUNT

        self.cores, self._threads = threading.Semaphore(threads), min(threads, CPU_COUNT)
        self.last_computing = float("inf")  # Until it is known, tiles spread over idle workers.

    def left_a_core_idle(self, wall: float, busy: float) -> bool:
        return min(wall, wall * self._threads - busy) > _WORTH_HIDING * self.last_computing


_workers: WeakKeyDictionary[Any, Pace] = WeakKeyDictionary()
_local = threading.local()


def current_worker() -> Any:
    """The dask.distributed worker that runs this task, if any."""
    if distributed := sys.modules.get("distributed"):
        try:
            return distributed.get_worker()
        except ValueError:
            return None
    return None


def clocks() -> np.ndarray:
    """Seconds on the wall, and on all of this process's cores."""
    return np.array([time.perf_counter(), time.process_time()])


@contextmanager
def computing(reading: np.ndarray) -> Iterator[None]:
    """Hold a core. ``reading`` is how far `clocks` moved while the tile was read."""
    pace: Pace | None
    step_aside: Any
    if worker := current_worker():
        pace = _workers.setdefault(worker, Pace(worker.state.nthreads))
        step_aside = _secede
    else:
        pace, step_aside = getattr(_local, "place", (None, None))
    with pace.cores if pace else nullcontext():
        if pace and pace.left_a_core_idle(*reading):
            step_aside()
        start = time.perf_counter()
        yield
        if pace:
            pace.last_computing = time.perf_counter() - start


def _secede() -> None:
    """A task that maps several years comes here more than once."""
    if not getattr(_local, "seceded", False):
        _local.seceded = True  # The thread ends with its task.
        sys.modules["distributed"].secede()


class Crew(ThreadPoolExecutor):
    """A pool for Dask's threaded scheduler, in which a task can give up its place."""

    def __init__(self, threads: int) -> None:
        super().__init__(2 * threads, "xchm-map")
        self._places, self._pace = threading.Semaphore(threads), Pace(threads)
        self._waiting: deque[tuple[Future[Any], Callable[[], Any]]] = deque()
        self._stopped = False

    def submit(self, task: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        self._waiting.append((future, partial(task, *args, **kwargs)))
        super().submit(self._run_oldest)
        return future

    def stop(self, wait: bool) -> None:
        """Start no more tasks."""
        self._stopped = True
        self.shutdown(wait)

    def _run_oldest(self) -> None:
        """Any waiting thread may win a place, so it takes its task only then."""
        self._places.acquire()
        held, (future, task) = [self._places], self._waiting.popleft()

        def step_aside() -> None:
            if held:
                held.pop().release()

        _local.place = self._pace, step_aside
        try:
            future.set_result(None if self._stopped else task())
        except BaseException as error:
            future.set_exception(error)
        finally:
            step_aside()
