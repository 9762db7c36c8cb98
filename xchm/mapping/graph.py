"""A map's Dask graph: one task for each tile, and one to take each variable from it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from xchm.core.windows import TILE, spans, widen_span
from xchm.errors import XchmError
from xchm.imagery.cube import Cube
from xchm.imagery.sensors import InputReader
from xchm.mapping.tile import Predictor, Tile, map_tile
from xchm.uncertainty import applicability

TILE_TASK = "xchm-tile"
MOST_TILES = 1_000_000
_LAYER_TASK = "xchm-layer"
_SMALLEST_SHARE = 48 / TILE


@dataclass(frozen=True, eq=False)
class MapJob:
    """A checked call of ``predict``. ``years`` is empty for a map of one period."""

    cube: Cube
    reader: InputReader
    predictor: Predictor
    years: list[int]
    tile_shape: tuple[int, int]
    exact: bool
    device: str | None

    def spans(self, axis: int) -> list[slice]:
        """Cut an axis north up, but in the map's order, because Zarr needs the short tile last."""
        size = self.cube.grid.shape[axis]
        tiles = spans(size, self.tile_shape[axis])
        if "yx"[axis] in self.cube.flips:
            return [slice(size - span.stop, size - span.start) for span in tiles]
        return tiles

    def tiles(self) -> Iterator[tuple[tuple[int, ...], Tile]]:
        """Give each tile with its index in the map, which is its ([year,] row, column)."""
        spec, (top, left) = self.predictor.model.spec, self.cube.grid.corner
        for period, dates in enumerate(self.reader.axes):
            halo = spec.full_halo(len(dates.days))
            halo = halo if self.exact else min(halo, spec.halo)
            rows, columns = (
                [widen_span(span, max(halo, applicability.HALO), size) for span in self.spans(axis)]
                for axis, size in enumerate(self.cube.grid.shape)
            )
            for (i, row), (j, column) in product(enumerate(rows), enumerate(columns)):
                window, keep = (row[0], column[0]), (row[1], column[1])
                corner = top + row[0].start, left + column[0].start
                index = (period, i, j) if self.years else (i, j)
                yield index, Tile(period, dates, window, keep, halo, corner)


def lazy_layers(job: MapJob, dtypes: Mapping[str, str]) -> list[Any]:
    """Give the results of `map_tile` as Dask arrays ([year,] y, x), in the cube's directions."""
    from dask.base import tokenize
    from dask.task_spec import DataNode, TaskRef

    reader, optical, model = job.reader, job.reader.optical, job.predictor.model
    covariates = [array for arrays in reader.arrays for array in arrays]
    flips = tuple(job.cube.flips.get(axis, slice(None)) for axis in "yx")
    inputs = optical.identity, covariates, [axis.steps for axis in reader.axes]
    identity = tokenize(inputs, model, job.years, job.tile_shape, job.exact, flips)
    # As a key of its own, the model travels to each worker once, and not with every task.
    predictor = f"xchm-model-{model.identity}-{job.predictor.half}"
    graph: dict[Any, Any] = {**optical.graph, predictor: DataNode(predictor, job.predictor)}
    calls = {
        index: (
            TaskRef(predictor),
            tile,
            job.device,
            optical.read_task(tile.period, tile.window, graph),
            *reader.covariate_nodes(tile.period, tile.window, graph),
        )
        for index, tile in job.tiles()
    }
    axes = [job.spans(0), job.spans(1)]
    cut: tuple[slice | None, ...] = flips
    if job.years:
        axes, cut = [spans(len(job.years), 1), *axes], (None, *flips)
    names = identity, tokenize(optical.token, job.device)
    sources = [*optical.sources, *covariates]
    return tiled_arrays(names, map_tile, calls, axes, dtypes, graph, sources, cut)


def tiled_arrays(
    names: tuple[str, str],
    function: Callable[..., Sequence[np.ndarray]],
    calls: Mapping[tuple[int, ...], tuple[Any, ...]],
    axes: Sequence[Sequence[slice]],
    dtypes: Mapping[str, str],
    graph: dict[Any, Any],
    sources: Sequence[Any] = (),
    cut: Any = (),
) -> list[Any]:
    """Give a Dask array for each layer that ``function`` returns for a tile, indexed by ``cut``.

    ``calls`` has the function's arguments for each tile. They may refer to the keys of ``graph``
    and of the Dask arrays ``sources``. The first of the ``names`` stands for the map's values,
    and the second for what a resumed run may change.
    """
    import dask.array as da
    from dask.highlevelgraph import HighLevelGraph
    from dask.task_spec import Task, TaskRef

    token = "-".join(names)
    name = f"{TILE_TASK}-{token}"
    for index, arguments in calls.items():
        graph[name, *index] = Task((name, *index), function, *arguments)
    tiles = HighLevelGraph.from_collections(name, graph, sources)
    chunks = tuple(tuple(span.stop - span.start for span in axis) for axis in axes)
    arrays = []
    for number, (layer, dtype) in enumerate(dtypes.items()):
        label = f"{_LAYER_TASK}-{layer}-{token}"
        picks: Any = {
            (label, *i): Task((label, *i), _take, TaskRef((name, *i)), number, cut, np.dtype(dtype))
            for i in calls
        }
        whole = HighLevelGraph(
            {**tiles.layers, label: picks}, {**tiles.dependencies, label: {name}}
        )
        arrays.append(da.Array(whole, label, chunks, meta=np.empty((0,) * len(chunks), dtype)))
    return arrays


def _take(layers: Sequence[np.ndarray], number: int, cut: Any, dtype: np.dtype) -> np.ndarray:
    return layers[number][cut].astype(dtype)


def lasting_name(name: str) -> str:
    """Drop from an array's name what a resumed run may change: device, tokens and skipped items."""
    return name.rpartition("-")[0] if name.startswith(_LAYER_TASK) else name


def tile_shape(shape: tuple[int, int], chunks: Any, largest: int = TILE) -> tuple[int, int]:
    """Choose the tiles' size from the user's ``chunks``, or else from the number of cores."""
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
    # Tiles are equal, so that no core waits for another, and there is at least one per core.
    counts = [-(-size // largest) for size in shape]
    while (tiles := counts[0] * counts[1]) % CPU_COUNT and tiles < 4 * CPU_COUNT:
        axis = int(shape[1] / counts[1] > shape[0] / counts[0])
        if shape[axis] / (counts[axis] + 1) < _SMALLEST_SHARE * largest:
            break
        counts[axis] += 1
    return -(-shape[0] // counts[0]), -(-shape[1] // counts[1])
