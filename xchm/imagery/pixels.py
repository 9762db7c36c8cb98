"""Read windows of a cube as the networks take them: int16 (slot, band, y, x).

On Dask, each slot of each source chunk is packed once, which shrinks float64 items fourfold
or more, and the windows are cut from those.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING, Any
from uuid import uuid4

import numpy as np
import xarray as xr

from xchm.grid import Window
from xchm.imagery.coding import Coding
from xchm.imagery.cube import Cube
from xchm.imagery.slots import Ranking, fill_slot

if TYPE_CHECKING:
    import dask.array


def lazy_windows(
    cube: Cube,
    bands: Sequence[str],
    ranking: Ranking,
    rows: Sequence[slice],
    columns: Sequence[slice],
) -> dask.array.Array:
    """One chunk for each pair of ``rows`` and ``columns``, which may overlap.

    Slots without a pass are left out. Unlike ``map_overlap``, this takes any chunking and any
    halo as they are.
    """
    import dask.array as da
    from dask.base import tokenize
    from dask.highlevelgraph import HighLevelGraph
    from dask.task_spec import DataNode, Task, TaskRef

    layers = {band: cube.layers[band] for band in bands}
    recipe = _Recipe(tuple(bands), [passes for passes in ranking if passes], cube.coding)
    sources = [layer.data for layer in layers.values() if layer.chunks]
    # Hashing a cube in memory would read all of it, so it gets a name of its own.
    token = tokenize([a.name for a in sources], recipe, rows, columns) if sources else uuid4().hex
    name, shared = f"xchm-window-{token}", f"xchm-source-{token}"
    graph: dict[Any, Any] = {shared: DataNode(shared, recipe if sources else (recipe, layers))}
    packer = _Packer(recipe, sources, shared, graph) if sources else None
    for (i, row), (j, column) in product(enumerate(rows), enumerate(columns)):
        key = name, 0, 0, i, j
        if packer is None:
            graph[key] = Task(key, _read_window, TaskRef(shared), (row, column))
        else:
            graph[key] = packer.window(key, (row, column))
    chunks = (len(recipe.ranking),), (len(bands),), _lengths(rows), _lengths(columns)
    whole = HighLevelGraph.from_collections(name, graph, sources)
    return da.Array(whole, name, chunks, meta=np.empty((0, 0, 0, 0), np.int16))


@dataclass(frozen=True, eq=False)
class _Recipe:
    bands: tuple[str, ...]
    ranking: Ranking
    coding: Coding

    def fill(self, slot: int, read: Callable[[str, int], np.ndarray]) -> np.ndarray:
        return fill_slot(read, self.ranking[slot], self.bands, self.coding)

    def allocate(self, window: Window) -> np.ndarray:
        return np.empty((len(self.ranking), len(self.bands), *_lengths(window)), np.int16)


def _lengths(spans: Sequence[slice]) -> tuple[int, ...]:
    return tuple(span.stop - span.start for span in spans)


def _read_window(source: tuple[_Recipe, Mapping[str, xr.Variable]], window: Window) -> np.ndarray:
    recipe, layers = source
    pixels = recipe.allocate(window)
    for slot in range(len(pixels)):
        pixels[slot] = recipe.fill(slot, lambda band, step: layers[band][step, *window].values)
    return pixels


class _Packer:
    """Adds to ``graph`` the tasks that pack the source chunks under a window."""

    def __init__(
        self, recipe: _Recipe, sources: list[dask.array.Array], shared: str, graph: dict[Any, Any]
    ) -> None:
        self.sources, self.shared, self.graph = sources, shared, graph
        times, self.rows, self.columns = (np.cumsum([0, *sizes]) for sizes in sources[0].chunks)
        # For each slot, where its steps lie: the time chunk, and the place in that chunk.
        self.places: list[dict[int, tuple[int, int]]] = []
        for passes in recipe.ranking:
            steps = [step for steps in passes for step in steps]
            chunks = (np.searchsorted(times, steps, "right") - 1).tolist()
            self.places.append(
                {s: (c, int(s - times[c])) for s, c in zip(steps, chunks, strict=True)}
            )

    def window(self, key: Any, window: Window) -> Any:
        from dask.task_spec import List, Task, TaskRef

        cuts, pieces = [], []
        for row, column in product(_cuts(self.rows, window[0]), _cuts(self.columns, window[1])):
            for slot in range(len(self.places)):
                cuts.append((slot, (row[1], column[1]), (row[2], column[2])))
                pieces.append(TaskRef(self._packed(slot, row[0], column[0])))
        return Task(key, _assemble, TaskRef(self.shared), window, cuts, List(*pieces))

    def _packed(self, slot: int, i: int, j: int) -> Any:
        from dask.task_spec import List, Task, TaskRef

        key = self.shared.replace("source", "slot"), slot, i, j
        if key not in self.graph:
            places = self.places[slot]
            times = sorted({chunk for chunk, _ in places.values()})
            blocks = List(*(TaskRef((a.name, t, i, j)) for a in self.sources for t in times))
            self.graph[key] = Task(key, _pack, TaskRef(self.shared), slot, places, times, blocks)
        return key


def _cuts(edges: np.ndarray, span: slice) -> list[tuple[int, slice, slice]]:
    """Each chunk that ``span`` touches, the part of that chunk, and the part of the span."""
    cuts = []
    for chunk in range(
        np.searchsorted(edges, span.start, "right") - 1, np.searchsorted(edges, span.stop)
    ):
        edge = int(edges[chunk])
        low, high = max(span.start, edge), min(span.stop, int(edges[chunk + 1]))
        if low < high:
            cuts.append(
                (chunk, slice(low - edge, high - edge), slice(low - span.start, high - span.start))
            )
    return cuts


def _pack(
    recipe: _Recipe,
    slot: int,
    places: Mapping[int, tuple[int, int]],
    times: list[int],
    blocks: list[np.ndarray],
) -> np.ndarray:
    by_chunk = dict(zip(product(recipe.bands, times), blocks, strict=True))
    return recipe.fill(slot, lambda band, step: by_chunk[band, places[step][0]][places[step][1]])


def _assemble(
    recipe: _Recipe,
    window: Window,
    cuts: list[tuple[int, Window, Window]],
    pieces: list[np.ndarray],
) -> np.ndarray:
    pixels = recipe.allocate(window)
    for (slot, source, destination), piece in zip(cuts, pieces, strict=True):
        pixels[slot, :, *destination] = piece[:, *source]
    return pixels
