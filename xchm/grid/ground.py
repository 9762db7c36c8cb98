"""How large a grid's pixels are on the ground."""

from typing import Any

import numpy as np

from xchm.errors import XchmError
from xchm.grid.frames import Grid, stretch, transformer

MOST_STRETCH = 0.05


def pixel_metres(grid: Grid) -> np.ndarray:
    """Each row's pixel height and width. A projection that hardly stretches is taken as true."""
    crs, x = grid.crs, np.full(len(grid.y), grid.x.mean())
    assert crs is not None
    unit = crs.axis_info[0].unit_conversion_factor
    stretched = crs.is_projected and abs(stretch(crs, x[0], grid.y.mean()) - 1)
    if not (crs.is_geographic or MOST_STRETCH < stretched < np.inf):
        return np.outer([grid.pixel_height, grid.pixel_width], np.full(len(x), unit))
    geod, degrees = crs.get_geod(), transformer(crs.to_2d().to_wkt(), "EPSG:4326").transform
    assert geod is not None
    halves = (0, grid.pixel_height / 2), (grid.pixel_width / 2, 0)
    ends = ((*degrees(x - dx, grid.y - dy), *degrees(x + dx, grid.y + dy)) for dx, dy in halves)
    return np.array([geod.inv(*pair)[2] for pair in ends])


def check_convertible(given: Any, grid_crs: Any) -> None:
    """Refuse to convert positions from or into a local CRS, which has no place on Earth."""
    if grid_crs.is_engineering:
        raise XchmError(
            f"The image has a local CRS ({grid_crs.name}), so positions in {given.name} can't be "
            "found in it. Export the image with its true CRS, or give the positions in the image's "
            "own coordinates and pass its CRS as crs=."
        )
    if given.is_engineering:
        raise XchmError(
            f"The positions have a local CRS ({given.name}), so their place on Earth is unknown. "
            "Set their true CRS."
        )
