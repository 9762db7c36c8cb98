"""Spread tiles and members over a machine's GPUs."""

import tempfile
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from xchm.files import user_name
from xchm.imagery.probe import on_cluster
from xchm.mapping.pacing import current_worker

_lock = threading.Lock()
_busy: Counter[str] = Counter()
_claims: dict[str, tuple[int, Any]] = {}


def check_device(device: str | None) -> None:
    if device is not None:
        from xchm.networks.devices import choose_device, parse_device

        # A cluster's workers may have GPUs that this process lacks.
        (parse_device if on_cluster() else choose_device)(device)


@contextmanager
def borrowed(device: str | None) -> Iterator[str]:
    """The device for one tile: the one named, else a worker's own GPU, else the least busy."""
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

    from xchm.networks.devices import has_failed

    seen = torch.cuda.device_count() if device in (None, "cuda") else 0
    gpus = [f"cuda:{i}" for i in range(seen) if not has_failed(torch.device("cuda", i))]
    if not gpus:
        return "cpu" if seen else device or "cpu"
    if worker := current_worker():
        with suppress(RuntimeError, AssertionError):  # `choose_device` will say why CUDA fails.
            names = [str(torch.cuda.get_device_properties(i).uuid) for i in range(seen)]
            if (own := f"cuda:{claim(worker.id, names)}") in gpus:
                return own
    return min(gpus, key=_busy.__getitem__)


def claim(worker: str, gpus: list[str]) -> int:
    """Lock the first GPU that has the fewest workers, until this process ends.

    Locks go by UUID, because dask-cuda shows each worker the GPUs in another order.
    """
    from filelock import FileLock, Timeout

    for seat in count():
        if worker in _claims:
            break
        for index, gpu in enumerate(gpus):
            path = Path(tempfile.gettempdir(), f"xchm-{user_name()}-{gpu}-{seat}.lock")
            lock = FileLock(path, thread_local=False)
            try:
                lock.acquire(blocking=False)
            except Timeout:
                continue
            _claims[worker] = index, lock
            break
    return _claims[worker][0]
