"""Run tasks on whichever scheduler is set, and count them off as they end."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

from xchm.imagery.probe import on_cluster
from xchm.mapping.pacing import Crew


def thread_count() -> int:
    """How many tiles the current scheduler computes at once."""
    import dask
    from dask.base import get_scheduler
    from dask.system import CPU_COUNT

    get: Any = get_scheduler()
    if on_cluster():
        return max(sum(get.__self__.nthreads().values()), 1)
    return 1 if get is dask.get else dask.config.get("num_workers", None) or CPU_COUNT


def run(graph: dict[Any, Any], keys: Sequence[Any], count: Callable[[], Any]) -> None:
    import dask.threaded
    from dask.base import get_scheduler
    from dask.callbacks import Callback

    get: Any = get_scheduler() or dask.threaded.get
    if on_cluster():
        _run_on_cluster(get.__self__, graph, keys, count)
        return
    wanted = set(keys)
    with Callback(posttask=lambda key, *_: key in wanted and count()):
        if get is not dask.threaded.get or dask.config.get("pool", None):
            get(graph, list(keys))
            return
        crew, interrupted = Crew(thread_count()), False
        try:
            get(graph, list(keys), pool=crew)
        except KeyboardInterrupt:
            interrupted = True
            raise
        finally:
            crew.stop(wait=not interrupted)  # After a failure, tiles under way are still saved.


def _run_on_cluster(client: Any, graph: Any, keys: Sequence[Any], count: Callable[[], Any]) -> None:
    from distributed import as_completed

    with warnings.catch_warnings():
        # It is large for holding the model and the items, once each.
        warnings.filterwarnings("ignore", "Sending large graph")
        futures = client.get(graph, list(keys), sync=False)
    try:
        for future in as_completed(futures):
            future.result()
            future.release()
            count()
    finally:
        for future in futures:
            future.release()
