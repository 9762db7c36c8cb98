"""Train the members side by side: on threads, one per core or GPU, or on a Dask cluster."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from threading import Lock
from typing import Any

import torch

from xchm.core.display import progress_bar
from xchm.core.parallel import current_client, current_worker, thread_count, waiting_pool
from xchm.engines.devices import choose_device
from xchm.errors import XchmError
from xchm.training.cache import Cache
from xchm.training.trainer import MemberState, TrainingJob, train_interval

Submit = Callable[[MemberState], Future[MemberState]]


def train_members(
    job: TrainingJob, cache: Cache, starts: Sequence[MemberState], names: Sequence[str]
) -> list[MemberState]:
    """Train all members to their end, and save each under its name after each interval."""
    members = [start.resumed(cache.folder / n) for start, n in zip(starts, names, strict=True)]

    def steps_done() -> int:
        return sum(m.schedule.planned if m.schedule.is_over else m.schedule.step for m in members)

    title = "Resuming" if steps_done() else "Training"
    total = sum(m.schedule.planned for m in members)
    bar = progress_bar(title, total=total, initial=steps_done(), unit="step", smoothing=0.05)

    def save(index: int) -> None:
        with cache.writing(names[index]) as path:
            members[index].save(path)

    running: dict[Future[MemberState], int] = {}
    try:
        with bar, worker_pool(job, cache, len(members)) as submit:
            running |= {submit(m): i for i, m in enumerate(members) if not m.schedule.is_over}
            while running:
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    index = running.pop(future)
                    member = members[index] = future.result()
                    if not member.schedule.is_over:
                        running[submit(member)] = index
                    save(index)
                    if (best := member.schedule.best) is not None:
                        bar.set_postfix_str(f"validation MAE {best:.3g}", refresh=False)
                    bar.update(steps_done() - bar.n)
    finally:
        # After a failure or Ctrl-C, the pool has let the other intervals end. They count too.
        for future, index in running.items():
            if future.done() and not future.cancelled() and not future.exception():
                members[index] = future.result()
                save(index)
    if not all(member.best_weights for member in members):
        raise XchmError(
            "Training diverged. Check the reference for extreme values, or lower learning_rate=."
        )
    return members


@contextmanager
def worker_pool(job: TrainingJob, cache: Cache, members: int) -> Iterator[Submit]:
    """Give a function that starts a member's next interval."""
    client = current_client()
    cluster = _Cluster(client, job, cache) if client else None
    gpus = torch.cuda.device_count() if job.device in (None, "cuda") else "cuda" in str(job.device)
    on_cpu = not cluster and choose_device(job.device).type == "cpu"
    threads = members if cluster else max(gpus, thread_count() if on_cpu else 1)
    with waiting_pool("train", threads) as pool, closing(cluster) if cluster else nullcontext():
        run = cluster.run if cluster else partial(train_interval, job, cache)
        yield lambda state: pool.submit(run, state)


class _Cluster:
    """A worker that can't see the cache gets a copy on its own disk, when it first needs one."""

    def __init__(self, client: Any, job: TrainingJob, cache: Cache) -> None:
        self.client, self.cache = client, cache
        # As a task's result, the job outlives the workers that hold it.
        self.job = client.submit(_unpack, (job,), key=f"xchm-job-{cache.mark}")
        self._copying, self._served = Lock(), set[str]()

    def run(self, state: MemberState) -> MemberState:
        call, workers = (_train_on_worker, self.job, self.cache, state), None
        while True:
            placing = {"workers": workers, "allow_other_workers": bool(workers)}
            result = self.client.submit(*call, pure=False, **placing).result()
            if isinstance(result, MemberState):
                return result
            workers = [result]
            self._serve(result)

    def _serve(self, worker: str) -> None:
        # If the worker is lost meanwhile, the interval goes to another.
        with self._copying, suppress(OSError):
            if worker not in self._served:
                for path in [*self.cache.folder.glob("*.npy"), self.cache.folder / self.cache.mark]:
                    self.client.run(
                        _receive, self.cache, path.name, path.read_bytes(), workers=[worker]
                    )
                self._served.add(worker)

    def close(self) -> None:
        with suppress(OSError):
            self.job.cancel()
            self.client.run(_forget, self.cache, on_error="ignore")


def _unpack(packed: tuple[TrainingJob]) -> TrainingJob:
    return packed[0]


def _own_copy(cache: Cache, worker: Any) -> Cache:
    return replace(cache, folder=Path(worker.local_directory, f"xchm-{cache.mark}"))


def _places_to_look(cache: Cache, worker: Any) -> list[Cache]:
    return [cache, _own_copy(cache, worker)]


def _train_on_worker(job: TrainingJob, cache: Cache, state: MemberState) -> MemberState | str:
    """Run one interval on a Dask worker. Give the worker's address instead if it has no data."""
    worker = current_worker()
    for found in _places_to_look(cache, worker):
        with suppress(PermissionError):
            if (found.folder / found.mark).exists():
                return train_interval(job, found, state)
    return worker.address


def _receive(cache: Cache, name: str, content: bytes, dask_worker: Any) -> None:
    own = _own_copy(cache, dask_worker)
    own.folder.mkdir(exist_ok=True)
    with own.writing(name) as path:
        path.write_bytes(content)


def _forget(cache: Cache, dask_worker: Any) -> None:
    shutil.rmtree(_own_copy(cache, dask_worker).folder, ignore_errors=True)
