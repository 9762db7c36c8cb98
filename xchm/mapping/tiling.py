"""How large a map's tiles are."""

from typing import Any

import numpy as np

from xchm.errors import XchmError
from xchm.grid import TILE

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
