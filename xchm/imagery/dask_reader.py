"""Read tiles from a user's Dask cube, and composite its chunks into slots.

Tiles overlap, so in a single graph Dask would keep a whole row of chunks in memory. Instead, each
tile computes the chunks under it inside its own task, and then drops them. Where that can't work or
would waste too much, the tiles share their chunks through the outer graph.
"""

from collections.abc import Sequence
from copy import copy
from functools import partial
from itertools import product
from typing import Any

import dask.array as da
import dask.threaded
import numpy as np
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import List, Task, TaskRef

from xchm.core.internals import needs_cluster
from xchm.core.parallel import waiting_pool
from xchm.core.windows import TILE, Window, cuts, window_shape
from xchm.imagery.radiometry import Radiometry
from xchm.imagery.slots import SlotPlan

_THREADS = 4
# With more tasks, a chunk depends on distant chunks, for example through a mean of all pixels.
_MOST_TASKS_PER_CHUNK = 50
_WHOLE = slice(None), slice(None)


class DaskTileReader:
    """A reader for ``sources``, which are one Dask array for each band of the plan."""

    def __init__(self, plan: SlotPlan, radiometry: Radiometry, sources: Sequence[da.Array]) -> None:
        self._plan, self._radiometry = plan, radiometry
        self._names = [source.name for source in sources]
        self._graph: Any = HighLevelGraph.merge(*(source.dask for source in sources))
        self._times, *self._edges = (np.cumsum([0, *sizes]) for sizes in sources[0].chunks)
        self._chunk_of = np.repeat(np.arange(len(self._times) - 1), np.diff(self._times)).tolist()

    def without_graph(self) -> DaskTileReader:
        """Give a light copy for workers that get their chunks from the outer graph."""
        bare = copy(self)
        bare._graph = None
        return bare

    def suits_subgraphs(self) -> bool:
        """Say whether each tile should compute its own chunks."""
        rows, columns = self._edges
        if rows[-1] * columns[-1] <= TILE**2 or len(rows) == len(columns) == 2:
            return False
        if needs_cluster(self._graph):
            return False
        keys = list(product(self._names, range(len(self._times) - 1), [0], [0]))
        graph = dict(self._graph.cull(keys))
        whole = all(
            key in graph for node in graph.values() for key in getattr(node, "dependencies", ())
        )
        return whole and len(graph) <= _MOST_TASKS_PER_CHUNK * len(keys)

    def __call__(self, period: int, window: Window) -> np.ndarray:
        """Compute the window in this process, with all dates of one chunk's area at a time."""
        pixels = self._plan.allocate(period, window_shape(window))
        with waiting_pool("chunks", _THREADS) as pool:
            for place, part, destination in self._pieces(window):
                tasks = {}
                for slot in range(len(pixels)):
                    key, into = ("xchm-slot", slot), pixels[slot, :, *destination]
                    composite = partial(self._composite, period, slot, part, into)
                    tasks[key] = Task(key, composite, self._blocks(period, slot, place))
                needed = {key for task in tasks.values() for key in task.dependencies}
                graph = dict(self._graph.cull(needed)) | tasks
                dask.threaded.get(graph, list(tasks), pool=pool, callbacks=())
        return pixels

    def shared_reader(
        self, own_key: str, graph: dict[Any, Any], period: int, window: Window
    ) -> Task:
        """Add tasks to ``graph`` that composite the chunks, and give the task that joins them.

        ``own_key`` is the key of this reader in the graph.
        """
        reader, composites = TaskRef(own_key), []
        for place, _, _ in self._pieces(window):
            for slot in range(len(self._plan.rankings[period])):
                key = own_key.replace("source", "slot"), period, slot, *place
                if key not in graph:
                    arguments = period, slot, _WHOLE, None, self._blocks(period, slot, place)
                    graph[key] = Task(key, DaskTileReader._composite, reader, *arguments)
                composites.append(TaskRef(key))
        return Task(None, partial, DaskTileReader._assemble, reader, List(*composites))

    def _pieces(self, window: Window) -> list[tuple[tuple[int, int], Window, Window]]:
        """Give each chunk under the window, with their overlap in the chunk and in the window."""
        rows, columns = (cuts(*pair) for pair in zip(self._edges, window, strict=True))
        return [
            ((i, j), (chunk_y, chunk_x), (y, x))
            for (i, chunk_y, y), (j, chunk_x, x) in product(rows, columns)
        ]

    def _time_chunks(self, period: int, slot: int) -> list[int]:
        acquisitions = self._plan.rankings[period][slot]
        return sorted({self._chunk_of[step] for steps in acquisitions for step in steps})

    def _blocks(self, period: int, slot: int, place: tuple[int, int]) -> List:
        keys = product(self._names, self._time_chunks(period, slot))
        return List(*(TaskRef((*key, *place)) for key in keys))

    def _composite(
        self, period: int, slot: int, part: Window, into: np.ndarray | None, blocks: list[Any]
    ) -> np.ndarray:
        from xchm.imagery.compositing import fill_slot

        keys = product(self._plan.bands, self._time_chunks(period, slot))
        by_chunk = dict(zip(keys, blocks, strict=True))

        def read(band: str, step: int) -> np.ndarray:
            chunk = self._chunk_of[step]
            return np.asarray(by_chunk[band, chunk][step - self._times[chunk], *part])

        if into is None:
            into = np.zeros((len(self._plan.bands), *blocks[0].shape[1:]), np.int16)
        acquisitions = self._plan.rankings[period][slot]
        return fill_slot(into, self._plan.bands, acquisitions, read, self._radiometry)

    def _assemble(self, composites: list[np.ndarray], period: int, window: Window) -> np.ndarray:
        """Join the composites of whole chunks, which come chunk by chunk and then slot by slot."""
        pixels = self._plan.allocate(period, window_shape(window))
        places = product(self._pieces(window), pixels)
        for ((_, part, destination), filled), composite in zip(places, composites, strict=True):
            filled[:, *destination] = composite[:, *part]
        return pixels
