"""Find each plot in the orthophotos, and say which can't be found."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xchm.errors import LabelError, some, warn
from xchm.imagery.ortho.lens import Lens
from xchm.imagery.ortho.photo import Photo
from xchm.reference.plots import Plots
from xchm.reference.points import on_grid, pixel_positions

_DEFAULT_SIZE = 1.0
_MOST_UNEQUAL = 1.5
_LEAST_SEEN = 0.5


@dataclass(frozen=True, eq=False)
class Places:
    """Squares: each one's orthophoto, and its centre's row and column in the model's pixels."""

    photos: np.ndarray
    centres: np.ndarray

    def __len__(self) -> int:
        return len(self.photos)

    def __getitem__(self, chosen: Any) -> Places:
        return Places(self.photos[chosen], self.centres[chosen])

    def overlap(self, others: Places, lenses: Sequence[Lens], reach: float) -> np.ndarray:
        """Which lie within ``reach`` pixels of any of the others, seen in whichever orthophoto."""
        from scipy.spatial import KDTree

        near = np.zeros(len(self), bool)
        for own in np.unique(self.photos):
            tree = KDTree(others.seen_in(own, lenses))
            near[self.photos == own] = (
                tree.query(self.centres[self.photos == own], p=np.inf)[0] < reach
            )
        return near

    def seen_in(self, photo: int, lenses: Sequence[Lens]) -> np.ndarray:
        centres, target = self.centres.copy(), lenses[photo]
        for other in set(self.photos.tolist()) - {photo}:
            grid, theirs = lenses[other].photo.grid, self.photos == other
            rows, columns = (centres[theirs] * lenses[other].ratios).T
            x, y = grid.transform @ (columns, rows)
            centres[theirs] = _locate(x, y, grid.crs, target.photo) / target.ratios
        return centres


def _locate(x: np.ndarray, y: np.ndarray, crs: Any, photo: Photo) -> np.ndarray:
    return np.stack(pixel_positions(x, y, crs, photo.grid), -1)


def plot_size(plots: Plots, photo: Photo) -> float:
    """The side of a square as large as the typical polygon, in metres."""
    import shapely

    shapes = shapely.transform(
        plots.shapes, lambda xy: _locate(xy[:, 0], xy[:, 1], plots.crs, photo) * photo.metres
    )
    sides = shapely.area(shapes) ** 0.5
    if not sides.any():
        return _DEFAULT_SIZE
    if sides.max() > _MOST_UNEQUAL * sides.min():
        raise LabelError(
            f"The plots' sides run from {sides.min():.2g} to {sides.max():.2g} m, and a model "
            "reads squares of one size. Choose it with size=."
        )
    return float(f"{np.median(sides):.3g}")


def place(
    plots: Plots, lenses: Sequence[Lens], side: int, skip_outside: bool
) -> tuple[np.ndarray, Places, np.ndarray]:
    """Which plots are kept, their places and their tiles. The fullest view of each is taken."""
    import shapely

    x, y = shapely.get_coordinates(shapely.centroid(plots.shapes)).T
    found = Places(np.zeros(len(x), int), np.zeros((len(x), 2)))
    tiles = np.zeros((len(x), len(lenses[0].bands), side, side), np.float32)
    seen, swapped = np.zeros(len(x)), np.zeros(len(x), bool)
    for number, lens in enumerate(lenses):
        photo = lens.photo
        swapped |= on_grid(*pixel_positions(y, x, plots.crs, photo.grid), photo.grid)
        centres = _locate(x, y, plots.crs, photo)
        for plot in np.flatnonzero(on_grid(centres[:, 0], centres[:, 1], photo.grid) & (seen < 1)):
            tile = lens.tile(centre := centres[plot] / lens.ratios, side)
            if (share := np.isfinite(tile[0]).mean()) > seen[plot]:
                seen[plot], tiles[plot] = share, tile
                found.photos[plot], found.centres[plot] = number, centre
    kept = seen >= _LEAST_SEEN
    if (turned := swapped & ~kept).any():
        raise LabelError(
            f"The coordinates of {some(plots.names[turned])} look swapped. Exchange them."
        )
    if not kept.all():
        problem = f"Outside the orthophoto, or mostly on its nodata: {some(plots.names[~kept])}."
        if not kept.any():
            raise LabelError(
                f"{problem} The plots span {shapely.total_bounds(plots.shapes).tolist()}, and "
                f"{photo.name} {list(photo.grid.bounds)} in {photo.grid.crs}. Pass the plots' "
                "own CRS, as crs='EPSG:2154'."
            )
        if not skip_outside:
            raise LabelError(f"{problem} Correct the positions, or pass skip_outside=True.")
        warn(f"{problem} These are left out.")
    return kept, found[kept], tiles[kept]
