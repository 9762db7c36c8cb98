"""The map's Dask graph: one task a tile, and one to take each variable from it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from xchm.core.windows import TILE, spans, widen_span
from xchm.errors import XchmError
from xchm.imagery.cube import Cube
from xchm.imagery.readers import TileReader
from xchm.mapping.tile import LAYERS, Tile, map_tile
from xchm.model.model import Model
from xchm.networks.registry import receptive_radius
from xchm.uncertainty import applicability

TILE_TASK = "xchm-tile"
_LAYER_TASK = "xchm-layer"


@dataclass(frozen=True, eq=False)
class MapJob:
    """A checked call of ``predict``. ``years`` is empty for a map of one period.

    ``days`` are the middles of each period's filled slots.
    """

    cube: Cube
    model: Model
    windows: TileReader
    days: list[np.ndarray]
    years: list[int]
    tile_shape: tuple[int, int]
    exact: bool
    device: str | None

    @property
    def half(self) -> bool:
        return self.model.spec.tolerates_half and not self.exact

    def spans(self, axis: int) -> list[slice]:
        """North up, but in the map's order: Zarr needs the short tile last."""
        size = self.cube.grid.shape[axis]
        tiles = spans(size, self.tile_shape[axis])
        if "yx"[axis] in self.cube.flips:
            return [slice(size - span.stop, size - span.start) for span in tiles]
        return tiles

    def tiles(self) -> Iterator[tuple[tuple[int, int, int], Tile]]:
        """Each with its period, row and column."""
        top, left = self.cube.grid.corner
        for period, days in enumerate(self.days):
            halo = receptive_radius(self.model.spec.architecture, len(days))
            halo = halo if self.exact else min(halo, self.model.spec.halo)
            rows, columns = (
                [widen_span(span, max(halo, applicability.HALO), size) for span in self.spans(axis)]
                for axis, size in enumerate(self.cube.grid.shape)
            )
            for (i, row), (j, column) in product(enumerate(rows), enumerate(columns)):
                window, keep = (row[0], column[0]), (row[1], column[1])
                corner = top + row[0].start, left + column[0].start
                yield (period, i, j), Tile(period, days, window, keep, halo, corner)


def lazy_layers(job: MapJob) -> list[Any]:
    """`LAYERS` as Dask arrays ([year,] y, x), in the cube's own directions."""
    from dask.base import tokenize
    from dask.highlevelgraph import HighLevelGraph
    from dask.task_spec import DataNode, Task, TaskRef

    windows, flips = job.windows, tuple(job.cube.flips.get(axis, slice(None)) for axis in "yx")
    identity = tokenize(windows.identity, job.model, job.years, job.tile_shape, job.exact, flips)
    token = f"{identity}-{tokenize(windows.token, job.device)}"
    # As a key of its own, the model travels to each worker once, not with every task.
    model, name = f"xchm-model-{job.model.identity}", f"{TILE_TASK}-{token}"
    tasks: dict[Any, Any] = {**windows.graph, model: DataNode(model, job.model)}
    for place, tile in job.tiles():
        key, read = (name, *place[not job.years :]), windows.reader(tile.period, tile.window, tasks)
        tasks[key] = Task(key, map_tile, read, TaskRef(model), tile, job.device, job.half)
    tiles = HighLevelGraph.from_collections(name, tasks, windows.sources)
    sizes = tuple(tuple(span.stop - span.start for span in job.spans(axis)) for axis in (0, 1))
    if job.years:
        return pick_layers(tiles, name, ((1,) * len(job.years), *sizes), LAYERS, (None, *flips))
    return pick_layers(tiles, name, sizes, LAYERS, flips)


def pick_layers(
    tiles: Any, name: str, chunks: Any, dtypes: Mapping[str, str], cut: tuple[Any, ...]
) -> list[Any]:
    """A Dask array for each layer that the tasks called ``name`` give, indexed by ``cut``."""
    import dask.array as da
    from dask.highlevelgraph import HighLevelGraph
    from dask.task_spec import Task, TaskRef

    arrays, places = [], list(np.ndindex(*map(len, chunks)))
    for index, (layer, dtype) in enumerate(dtypes.items()):
        label = f"{_LAYER_TASK}-{layer}{name.removeprefix(TILE_TASK)}"
        keys = (((label, *place), TaskRef((name, *place))) for place in places)
        picks: Any = {
            key: Task(key, _take, tile, (index, *cut), np.dtype(dtype)) for key, tile in keys
        }
        graph = HighLevelGraph(
            {**tiles.layers, label: picks}, {**tiles.dependencies, label: {name}}
        )
        arrays.append(da.Array(graph, label, chunks, meta=np.empty((0,) * len(chunks), dtype)))
    return arrays


def _take(layers: np.ndarray, cut: tuple[Any, ...], dtype: np.dtype) -> np.ndarray:
    return layers[cut].astype(dtype)


def lasting_name(name: str) -> str:
    """An array's name without what a resumed run may change: the device, tokens, skipped items."""
    return name.rpartition("-")[0] if name.startswith(_LAYER_TASK) else name


MOST_TILES = 1_000_000
_SMALLEST_SHARE = 48 / TILE


def tile_shape(shape: tuple[int, int], chunks: Any, largest: int = TILE) -> tuple[int, int]:
    rows, columns = _sides(shape, chunks, largest)
    if (count := -(-shape[0] // rows) * -(-shape[1] // columns)) > MOST_TILES:
        raise XchmError(
            f"The map would have {count:,} tiles of {rows} by {columns} px, over the limit of "
            f"{MOST_TILES:,}. Split the area, or raise chunks=."
        )
    return rows, columns


def _sides(shape: tuple[int, int], chunks: Any, largest: int) -> tuple[int, int]:
    from dask.system import CPU_COUNT

    if isinstance(chunks, dict) and chunks.keys() == {"y", "x"}:
        chunks = chunks["y"], chunks["x"]
    if chunks is not None:
        sizes = np.asarray(chunks)
        if sizes.shape not in ((), (2,)) or sizes.dtype.kind != "i" or sizes.min() < 1:
            raise XchmError(
                f"chunks= must be a number of pixels, or (rows, columns); got {chunks}."
            )
        return int(sizes.flat[0]), int(sizes.flat[-1])
    # Equal tiles, so that no core waits for another, and at least one a core.
    counts = [-(-size // largest) for size in shape]
    while (tiles := counts[0] * counts[1]) % CPU_COUNT and tiles < 4 * CPU_COUNT:
        axis = int(shape[1] / counts[1] > shape[0] / counts[0])
        if shape[axis] / (counts[axis] + 1) < _SMALLEST_SHARE * largest:
            break
        counts[axis] += 1
    return -(-shape[0] // counts[0]), -(-shape[1] // counts[1])
