"""Run a map's tasks on the scheduler that is set, on its cores and on its GPUs.

The next tile is read while one computes. A tile whose reading left a core idle gives up its place
once it computes. The scheduler then starts another, which reads and waits for a core. So a thread
holds at most two tiles. docs/performance.md says what this saves.
"""

import sys
import tempfile
import threading
import time
import warnings
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from xchm.core.files import user_name
from xchm.core.internals import worker_threads
from xchm.core.parallel import current_client, current_worker, on_cluster, thread_count

_WORTH_HIDING = 0.05  # Waiting, as a share of computing.

_lock = threading.Lock()
_busy: Counter[str] = Counter()
_claims: dict[str, tuple[int, Any]] = {}
_workers: WeakKeyDictionary[Any, CoreBudget] = WeakKeyDictionary()
_local = threading.local()


def run_graph(graph: dict[Any, Any], keys: Sequence[Any], on_done: Callable[[], Any]) -> None:
    """Compute the keys, and call ``on_done`` after each."""
    import dask.threaded
    from dask.base import get_scheduler
    from dask.callbacks import Callback

    get: Any = get_scheduler() or dask.threaded.get
    if client := current_client():
        _run_on_cluster(client, graph, keys, on_done)
        return
    wanted = set(keys)
    with Callback(posttask=lambda key, *_: key in wanted and on_done()):
        if get is not dask.threaded.get or dask.config.get("pool", None):
            get(graph, list(keys))
            return
        pool, interrupted = PrefetchPool(thread_count()), False
        try:
            get(graph, list(keys), pool=pool)
        except KeyboardInterrupt:
            interrupted = True
            raise
        finally:
            pool.stop(wait=not interrupted)  # After a failure, tiles under way are still saved.


def _run_on_cluster(
    client: Any, graph: Any, keys: Sequence[Any], on_done: Callable[[], Any]
) -> None:
    from distributed import as_completed

    with warnings.catch_warnings():
        # It is large for holding the model and the items, once each.
        warnings.filterwarnings("ignore", "Sending large graph")
        futures = client.get(graph, list(keys), sync=False)
    try:
        for future in as_completed(futures):
            future.result()
            future.release()
            on_done()
    finally:
        for future in futures:
            future.release()


class CoreBudget:
    """The cores that one scheduler's tiles share."""

    def __init__(self, threads: int) -> None:
        from dask.system import CPU_COUNT

        self.cores, self._threads = threading.Semaphore(threads), min(threads, CPU_COUNT)
        self.last_computing = float("inf")  # Until it is known, tiles spread over idle workers.

    def left_a_core_idle(self, wall: float, busy: float) -> bool:
        return min(wall, wall * self._threads - busy) > _WORTH_HIDING * self.last_computing


def clocks() -> np.ndarray:
    """Read the seconds on the wall, and on all of this process's cores."""
    return np.array([time.perf_counter(), time.process_time()])


@contextmanager
def computing(reading: np.ndarray) -> Iterator[None]:
    """Hold a core. ``reading`` is how far `clocks` moved while the tile was read."""
    budget: CoreBudget | None
    give_up_place: Any
    if worker := current_worker():
        budget = _workers.setdefault(worker, CoreBudget(worker_threads(worker)))
        give_up_place = _secede
    else:
        budget, give_up_place = getattr(_local, "place", (None, None))
    with budget.cores if budget else nullcontext():
        if budget and budget.left_a_core_idle(*reading):
            give_up_place()
        start = time.perf_counter()
        yield
        if budget:
            budget.last_computing = time.perf_counter() - start


def _secede() -> None:
    """Leave the worker's pool, but only once: a task that maps several years comes here again."""
    if not getattr(_local, "seceded", False):
        _local.seceded = True  # The thread ends with its task.
        sys.modules["distributed"].secede()


class PrefetchPool(ThreadPoolExecutor):
    """A pool for Dask's threaded scheduler, in which a task can give up its place."""

    def __init__(self, threads: int) -> None:
        super().__init__(2 * threads, "xchm-map")
        self._places, self._budget = threading.Semaphore(threads), CoreBudget(threads)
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
        """Run the oldest task. Any waiting thread may win a place, so it chooses only then."""
        self._places.acquire()
        held, (future, task) = [self._places], self._waiting.popleft()

        def give_up_place() -> None:
            if held:
                held.pop().release()

        _local.place = self._budget, give_up_place
        try:
            future.set_result(None if self._stopped else task())
        except BaseException as error:
            future.set_exception(error)
        finally:
            give_up_place()


def check_device(device: str | None) -> None:
    """Refuse a device that does not exist."""
    if device is not None:
        from xchm.engines.devices import choose_device, parse_device

        # A cluster's workers may have GPUs that this process lacks.
        (parse_device if on_cluster() else choose_device)(device)


@contextmanager
def assign_device(device: str | None) -> Iterator[str]:
    """Choose a tile's device: the one named, else a worker's own GPU, else the least busy."""
    with _lock:
        chosen = _pick(device)
        _busy[chosen] += 1
    try:
        yield chosen
    finally:
        with _lock:
            _busy[chosen] -= 1


def _pick(device: str | None) -> str:
    import torch

    from xchm.engines.devices import has_failed

    seen = torch.cuda.device_count() if device in (None, "cuda") else 0
    gpus = [f"cuda:{i}" for i in range(seen) if not has_failed(torch.device("cuda", i))]
    if not gpus:
        return "cpu" if seen else device or "cpu"
    if worker := current_worker():
        with suppress(RuntimeError, AssertionError):  # `choose_device` will say why CUDA fails.
            names = [str(torch.cuda.get_device_properties(i).uuid) for i in range(seen)]
            if (own := f"cuda:{claim_gpu(worker.id, names)}") in gpus:
                return own
    return min(gpus, key=_busy.__getitem__)


def claim_gpu(worker: str, gpus: list[str]) -> int:
    """Lock the first GPU that has the fewest workers, until this process ends.

    Locks go by UUID, because dask-cuda shows each worker the GPUs in another order.
    """
    from filelock import FileLock, Timeout

    for rank in count():
        if worker in _claims:
            break
        for index, gpu in enumerate(gpus):
            path = Path(tempfile.gettempdir(), f"xchm-{user_name()}-{gpu}-{rank}.lock")
            lock = FileLock(path, thread_local=False)
            try:
                lock.acquire(blocking=False)
            except Timeout:
                continue
            _claims[worker] = index, lock
            break
    return _claims[worker][0]
