"""Pack the chunks of a user's Dask cube into slots.

Tiles overlap, so in one graph Dask keeps a whole row of chunks alive. Instead each tile computes
the chunks under it inside its own task, and drops them. Where that can't work or would waste too
much, the tiles share their chunks through the outer graph.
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
_MOST_TASKS_A_CHUNK = 50  # With more, a chunk depends on distant ones, as on a mean of all pixels.
_WHOLE = slice(None), slice(None)


class DaskTileReader:
    def __init__(
        self, recipe: SlotPlan, radiometry: Radiometry, sources: Sequence[da.Array]
    ) -> None:
        self._recipe, self._coding = recipe, radiometry
        self._names = [source.name for source in sources]
        self._graph: Any = HighLevelGraph.merge(*(source.dask for source in sources))
        self._times, *self._edges = (np.cumsum([0, *sizes]) for sizes in sources[0].chunks)
        self._chunk_of = np.repeat(np.arange(len(self._times) - 1), np.diff(self._times)).tolist()

    def without_graph(self) -> DaskTileReader:
        bare = copy(self)
        bare._graph = None
        return bare

    def suits_subgraphs(self) -> bool:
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
        return whole and len(graph) <= _MOST_TASKS_A_CHUNK * len(keys)

    def __call__(self, period: int, window: Window) -> np.ndarray:
        """Compute the window here and now, one column of chunks at a time."""
        pixels = self._recipe.allocate(period, window_shape(window))
        with waiting_pool("chunks", _THREADS) as pool:
            for place, part, destination in self._pieces(window):
                tasks = {}
                for slot in range(len(pixels)):
                    key, blocks = ("xchm-slot", slot), self._blocks(period, slot, place)
                    pack = partial(self._pack, period, slot, part, pixels[slot, :, *destination])
                    tasks[key] = Task(key, pack, blocks)
                needed = {key for task in tasks.values() for key in task.dependencies}
                graph = dict(self._graph.cull(needed)) | tasks
                dask.threaded.get(graph, list(tasks), pool=pool, callbacks=())
        return pixels

    def shared_reader(self, me: str, graph: dict[Any, Any], period: int, window: Window) -> Task:
        """Add the tasks that pack the window's chunks to ``graph``, in which this is ``me``."""
        places, packed = [], []
        for place, part, destination in self._pieces(window):
            for slot in range(len(self._recipe.rankings[period])):
                key = me.replace("source", "slot"), period, slot, *place
                if key not in graph:
                    blocks = self._blocks(period, slot, place)
                    graph[key] = Task(
                        key, DaskTileReader._pack, TaskRef(me), period, slot, _WHOLE, None, blocks
                    )
                places.append((slot, part, destination))
                packed.append(TaskRef(key))
        return Task(None, partial, DaskTileReader._assemble, TaskRef(me), places, List(*packed))

    def _pieces(self, window: Window) -> list[tuple[tuple[int, int], Window, Window]]:
        """Each chunk under the window, the part of that chunk, and the part of the window."""
        rows, columns = (cuts(*pair) for pair in zip(self._edges, window, strict=True))
        return [((r[0], c[0]), (r[1], c[1]), (r[2], c[2])) for r, c in product(rows, columns)]

    def _time_chunks(self, period: int, slot: int) -> list[int]:
        acquisitions = self._recipe.rankings[period][slot]
        return sorted({self._chunk_of[step] for steps in acquisitions for step in steps})

    def _blocks(self, period: int, slot: int, place: tuple[int, int]) -> List:
        keys = product(self._names, self._time_chunks(period, slot))
        return List(*(TaskRef((*key, *place)) for key in keys))

    def _pack(
        self, period: int, slot: int, part: Window, into: np.ndarray | None, blocks: list[Any]
    ) -> np.ndarray:
        keys = product(self._recipe.bands, self._time_chunks(period, slot))
        by_chunk = dict(zip(keys, blocks, strict=True))

        def read(band: str, step: int) -> np.ndarray:
            chunk = self._chunk_of[step]
            return np.asarray(by_chunk[band, chunk][step - self._times[chunk], *part])

        if into is None:
            into = np.zeros((len(self._recipe.bands), *blocks[0].shape[1:]), np.int16)
        return self._recipe.fill(period, slot, read, self._coding, into)

    def _assemble(
        self,
        places: list[tuple[int, Window, Window]],
        packed: list[np.ndarray],
        period: int,
        window: Window,
    ) -> np.ndarray:
        pixels = self._recipe.allocate(period, window_shape(window))
        for (slot, part, destination), piece in zip(places, packed, strict=True):
            pixels[slot, :, *destination] = piece[:, *part]
        return pixels
