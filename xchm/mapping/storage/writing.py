"""The tasks that write a map's tiles."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

import numpy as np
from dask.core import get_dependencies, reverse_dict
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, GraphNode, Task, TaskRef

from xchm.mapping.graph import TILE_TASK
from xchm.mapping.storage.journal import Journal
from xchm.mapping.storage.layout import Layout, Place, encode_chunk

_MOST_FUSED = 200


@dataclass(frozen=True, repr=False)
class _Writer:
    journal: Journal
    metadata: Mapping[str, bytes]

    def write(self, variable: str, name: str, values: np.ndarray) -> None:
        self.journal.write(name, encode_chunk(self.metadata[variable], np.asarray(values)))

    def mark(self, place: Place, *_written: None) -> None:
        self.journal.mark(place)

    def unless_done(self, place: Place, task: Callable[..., None], *arguments: Any) -> None:
        """A scheduler repeats a finished task if its worker dies before it reports."""
        if not self.journal.is_done(place):
            self.journal.check_open()
            task(*arguments)


def write_graph(
    layout: Layout, places: Sequence[Place], journal: Journal, small_files: Mapping[str, bytes]
) -> tuple[dict[Any, Any], list[Any]]:
    """The graph, and for each place the key that marks it done once all its chunks are written."""
    run = uuid4().hex  # No result of an earlier run stands for a write in this one.
    key = f"xchm-store-{run}"
    writer = TaskRef(key)
    metadata = {name: small_files[f"{name}/.zarray"] for name in layout.arrays}
    tasks: dict[Any, Any] = {key: DataNode(key, _Writer(journal, metadata))}
    ends, blocks = {}, set()
    for turn, place in enumerate(places):
        written = []
        for variable, index, name in layout.chunks(place):
            key, block = f"xchm-chunk-{run}", (layout.arrays[variable].name, *index)
            tasks[key, name] = Task(
                (key, name), _Writer.write, writer, variable, name, TaskRef(block)
            )
            written.append(TaskRef((key, name)))
            blocks.add(block)
        end = f"xchm-map-{run}", f"{len(places) - turn:07}"  # Dask orders equal tasks by key.
        tasks[end] = Task(end, _Writer.mark, writer, place, *written)
        ends[end] = place
    whole = HighLevelGraph.merge(*(array.dask for array in layout.arrays.values()))
    graph = dict(whole.cull(blocks)) | tasks
    _fuse_tiles(graph, ends, writer)
    return graph, list(ends)


def _fuse_tiles(graph: dict[Any, Any], ends: Mapping[Any, Place], writer: TaskRef) -> None:
    """Make one task of a tile and all that follows from it, so that its result never waits."""
    tiles = [key for key in graph if isinstance(key, tuple) and key[0].startswith(TILE_TASK)]
    if not tiles:
        return
    dependents = reverse_dict({key: get_dependencies(graph, key) for key in graph})
    groups: defaultdict[Any, set[Any]] = defaultdict(set)
    for tile in tiles:
        found, queue = {tile}, [tile]
        while queue and len(found) <= _MOST_FUSED:
            queue += (new := dependents[queue.pop()] - found)
            found |= new
        reached = found & ends.keys()
        if not queue and len(reached) == 1 and all(isinstance(graph[k], GraphNode) for k in found):
            groups[reached.pop()] |= found
    for end, keys in groups.items():
        fused: Any = Task.fuse(*(graph.pop(key) for key in keys), key=end)
        graph[end] = Task(end, _Writer.unless_done, writer, ends[end], fused.func, *fused.args)
