"""Read windows of a cube in the form that the networks take: int16 (slot, band, y, x).

Each period has its own ranking of acquisitions. Slots without an acquisition are left out.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from operator import call
from typing import TYPE_CHECKING, Any
from uuid import uuid4

import numpy as np

from xchm.core.parallel import lasting_pool
from xchm.core.windows import Window, shifted, tight_window, window_shape
from xchm.imagery.cube import Cube
from xchm.imagery.layer_sources import (
    is_lazy_file,
    layer_tokens,
    sliceable,
    stac_layer,
    steps_per_chunk,
)
from xchm.imagery.radiometry import Radiometry
from xchm.imagery.slots import Ranking, SlotPlan

if TYPE_CHECKING:
    from xchm.imagery.dask_reader import DaskTileReader
    from xchm.imagery.stac.archive import Archive


_MOST_STEPS_AT_ONCE = 32

# Takes the index of a period and a window, and gives the pixels.
ReadWindow = Callable[[int, Window], np.ndarray]


class TileReader:
    """The Dask tasks that read a cube: from STAC files, from arrays, or from its own Dask graph.

    ``identity`` is a hash of what decides the pixels, and tells whether an unfinished map may
    resume. It is the same in any process, and depends only on plain data, never on our classes.
    ``token`` makes the keys of the tasks unique.
    """

    def __init__(self, cube: Cube, bands: Sequence[str], rankings: Sequence[Ranking]) -> None:
        from dask.base import tokenize
        from dask.task_spec import DataNode

        from xchm.imagery.dask_reader import DaskTileReader

        layers = {band: cube.layers[band] for band in bands}
        filled = [[slot for slot in ranking if slot] for ranking in rankings]
        self.plan = plan = SlotPlan(tuple(bands), filled)
        self.archive = _archive_of(cube, bands)
        self.sources: list[Any] = []
        self._dask_reader: DaskTileReader | None = None
        reader: Any
        if self.archive:
            names, reader = self.archive.identity, _ArchiveReader(plan, self.archive)
        else:
            names = tokenize(layer_tokens(layers.values()), cube.radiometry.as_plain_data())
            arrays = {band: sliceable(layer) for band, layer in layers.items()}
            if all(array is not None for array in arrays.values()):
                depth = min(max(map(steps_per_chunk, layers.values())), _MOST_STEPS_AT_ONCE)
                reader = _ArrayReader(plan, cube.radiometry, arrays, depth)
            else:
                sources = [layer.data for layer in layers.values()]
                reader = DaskTileReader(plan, cube.radiometry, sources)
                if not reader.suits_subgraphs():
                    self.sources, self._dask_reader = sources, reader
                    reader = reader.without_graph()
        times = [str(found.time) for found in cube.acquisitions]
        facts = names, plan.bands, plan.rankings, times
        self.identity = tokenize(*facts, cube.grid.bounds, cube.grid.shape)
        # Two lazy selections from one file can have the same identity, but never the same keys.
        unique = uuid4().hex if any(map(is_lazy_file, layers.values())) else None
        self.token = tokenize(self.identity, self.archive, bool(self.sources), unique)
        self._key = f"xchm-source-{self.token}"
        self.graph: dict[Any, Any] = {self._key: DataNode(self._key, reader)}

    def read_task(self, period: int, window: Window, graph: dict[Any, Any]) -> Any:
        """Give a graph node for a `ReadWindow`. It may add to ``graph``, a copy of our own."""
        from dask.task_spec import TaskRef

        if self._dask_reader:
            return self._dask_reader.shared_reader(self._key, graph, period, window)
        return TaskRef(self._key)

    def read(self, period: int, windows: Sequence[Window]) -> list[np.ndarray]:
        """Read the windows now. This uses local threads, unless the chunks must be shared."""
        import dask
        from dask.delayed import Delayed
        from dask.highlevelgraph import HighLevelGraph
        from dask.task_spec import Task

        name, graph = f"xchm-window-{uuid4().hex}", dict(self.graph)
        for i, window in enumerate(windows):
            read = self.read_task(period, window, graph)
            graph[name, i] = Task((name, i), call, read, period, window)
        whole = HighLevelGraph.from_collections(name, graph, self.sources)
        lazy = [Delayed((name, i), whole, layer=name) for i in range(len(windows))]
        return list(dask.compute(*lazy, scheduler=None if self.sources else "threads"))


def _archive_of(cube: Cube, bands: Sequence[str]) -> Archive | None:
    """Give the archive, if every band is still the unedited layer that `open_stac` made."""
    found = [stac_layer(cube.layers[band]) for band in bands]
    layers = [layer for layer in found if layer]
    same = [layer.name for layer in layers] == list(bands) and not cube.radiometry.offset.any()
    one = len({layer.archive.token for layer in layers}) == 1
    return layers[0].archive if same and one and cube.radiometry.zero_is_valid else None


@dataclass(frozen=True, eq=False, repr=False)
class _ArchiveReader:
    """A reader for the files of a STAC search. It fills the slots in parallel."""

    plan: SlotPlan
    archive: Archive

    def __call__(self, period: int, window: Window) -> np.ndarray:
        from xchm.imagery.compositing import fill_slot

        pixels = self.plan.allocate(period, window_shape(window))
        inside = np.broadcast_to(self.archive.inside(window), pixels.shape[2:])
        if not inside.any():
            return pixels
        part = tight_window(inside)
        decode = partial(self.archive.decoded, window=shifted(part, window))

        def fill(filled: np.ndarray, acquisitions: list[tuple[int, ...]]) -> None:
            fill_slot(filled[:, *part], self.plan.bands, acquisitions, decode, None, inside[part])

        connections = self.archive.connections
        each = map if connections == 1 else lasting_pool("read", connections).map
        list(each(fill, pixels, self.plan.rankings[period]))
        return pixels


@dataclass(frozen=True, eq=False, repr=False)
class _ArrayReader:
    """A reader for arrays in memory or in a file. It reads ``depth`` time steps at once."""

    plan: SlotPlan
    radiometry: Radiometry
    arrays: Mapping[str, Any]
    depth: int

    def __call__(self, period: int, window: Window) -> np.ndarray:
        from xchm.imagery.compositing import fill_slot

        @lru_cache(len(self.arrays))
        def block(band: str, first: int) -> np.ndarray:
            return np.asarray(self.arrays[band][first : first + self.depth, *window])

        def read(band: str, step: int) -> np.ndarray:
            place = step % self.depth
            return block(band, step - place)[place]

        pixels = self.plan.allocate(period, window_shape(window))
        for filled, acquisitions in zip(pixels, self.plan.rankings[period], strict=True):
            fill_slot(filled, self.plan.bands, acquisitions, read, self.radiometry)
        return pixels
