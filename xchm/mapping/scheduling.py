"""Run a map's tasks on the scheduler that is set, and spread them over a machine's GPUs."""

import tempfile
import threading
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from xchm.core.files import user_name
from xchm.core.parallel import current_client, current_worker, on_cluster, thread_count

_lock = threading.Lock()
_busy: Counter[str] = Counter()
_claims: dict[str, tuple[int, Any]] = {}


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
        pool, interrupted = ThreadPoolExecutor(thread_count(), "xchm-map"), False
        try:
            get(graph, list(keys), pool=pool)
        except KeyboardInterrupt:
            interrupted = True
            raise
        finally:
            # After a failure, the tiles under way are still saved.
            pool.shutdown(wait=not interrupted, cancel_futures=True)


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
