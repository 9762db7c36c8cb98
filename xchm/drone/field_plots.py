"""Read field plots, and find each of them in the orthophotos."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from xchm.drone.orthophoto import Orthophoto, ResampledOrthophoto
from xchm.errors import LabelError, list_some, warn
from xchm.reference import columns
from xchm.reference.labels import LabelOptions
from xchm.reference.point_tables import PointTable
from xchm.reference.points import on_grid, pixel_positions
from xchm.reference.quantities import UnitConverter
from xchm.reference.spreadsheets import is_missing

MOST_PLOTS, MOST_TARGETS = 2000, 12  # Their forests then fit in a model file.
Targets = str | Sequence[str] | Mapping[str, str]

_DEFAULT_SIZE = 1.0
_MOST_UNEQUAL = 1.5
_LEAST_SEEN = 0.5


@dataclass(frozen=True, eq=False)
class Plots:
    """``values`` has a column a target and NaN for gaps. Points have ``shapes`` without area."""

    names: np.ndarray
    shapes: np.ndarray
    crs: Any
    values: pd.DataFrame
    units: dict[str, str | None]
    sites: np.ndarray | None


def read_plots(
    source: Any,
    targets: Targets,
    *,
    units: Mapping[str, str] | None = None,
    crs: Any = None,
    layer: str | None = None,
    site_column: str | None = None,
) -> Plots:
    """Rows without any of the targets are left out."""
    import shapely

    wanted, units = _variables(targets), units or {}
    if not isinstance(units, Mapping) or units.keys() - wanted.keys():
        raise LabelError(f"units= maps some of {list(wanted)} to units; got {units!r}.")
    survey = PointTable.open(source, LabelOptions(crs=crs, layer=layer))
    # A sward's canopy_height is measured in centimetres, and is mapped in them.
    readings = {
        columns.named_column(survey.others, column): LabelOptions(
            name, units.get(name), as_stated=True
        )
        for name, column in wanted.items()
    }
    if len(readings) < len(wanted):
        raise LabelError(f"Two of the targets {list(wanted)} name the same column. Drop one.")
    shapes, found = survey.shapes(readings)
    crs = survey.crs_of(*shapely.get_coordinates(shapes).T)
    table, gauges = pd.DataFrame(), {}
    for label_options, (values, stated) in zip(readings.values(), found, strict=True):
        converter = gauges[label_options.target] = UnitConverter.of(stated, label_options, crs)
        table[label_options.target] = converter(converter.without_codes(values))
    measured, names = table.notna().any(axis=1).to_numpy(), _names(survey)
    placed = np.isfinite(shapely.bounds(shapes)).all(1)
    # Under the last plot, a number with neither a position nor a name is a total.
    below = ~np.logical_or.accumulate(placed[::-1])[::-1] & placed.any()
    nameless = True if (ids := survey.ids) is None else ids.map(is_missing).to_numpy(bool)
    if (totals := measured & below & nameless).any():
        warn(f"These rows are left out as totals: {list_some(survey.table.index[totals])}.")
        measured = measured & ~totals
    if measured.sum() > MOST_PLOTS:
        raise LabelError(f"There are {measured.sum():,} plots. Select at most {MOST_PLOTS:,}.")
    if (unplaced := measured & ~placed).any():
        raise LabelError(
            f"No position is given for {list_some(names[unplaced])}. Add it, or delete the row."
        )
    sites = None
    if site_column is not None:
        sites = _texts(survey.table[columns.named_column(survey.others, site_column)])[measured]
    table = table[measured].reset_index(drop=True)
    return Plots(
        names[measured],
        shapes[measured],
        crs,
        table,
        {n: g.units for n, g in gauges.items()},
        sites,
    )


def _variables(targets: Targets) -> dict[str, str]:
    """Each variable's column.

    >>> _variables(["total_AGB (g)", "Cover, %"]), _variables({"agb": "AGB_g_m_2"})
    ({'total_AGB': 'total_AGB (g)', 'Cover': 'Cover, %'}, {'agb': 'AGB_g_m_2'})
    """
    listed = [targets] if isinstance(targets, str) else list(targets)
    if isinstance(targets, Mapping):
        found = dict(targets)
    else:
        found = {variable_name(column): column for column in listed}
    # A file system may not tell the variables' folders apart by case.
    taken = {f"{name}{end}".lower() for name in found for end in ("", "_variance")}
    if not 0 < len(listed) <= MOST_TARGETS or len(taken) != 2 * len(listed):
        raise LabelError(
            f"targets= takes 1 to {MOST_TARGETS} columns whose names differ; got {listed}. To name "
            "them anew, pass targets={'biomass': 'column'}."
        )
    return found


def variable_name(column: str) -> str:
    return "_".join(re.findall(r"\w+", re.sub(r"[(\[].*", "", str(column))))


def _names(survey: PointTable) -> np.ndarray:
    if (ids := survey.ids) is not None:
        return np.array([f"plot {text}" for text in _texts(ids)])
    return np.array([f"row {number}" for number in survey.table.index])


def _texts(column: pd.Series) -> np.ndarray:
    """A spreadsheet's 7.0 is a CSV's 7."""
    return np.array([str(cell).strip().removesuffix(".0") for cell in column])


def plot_size(plots: Plots, photo: Orthophoto) -> float:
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
    plots: Plots, orthophotos: Sequence[ResampledOrthophoto], side: int, skip_outside: bool
) -> tuple[np.ndarray, PlotPositions, np.ndarray]:
    """Which plots are kept, their places and their tiles. The fullest view of each is taken."""
    import shapely

    x, y = shapely.get_coordinates(shapely.centroid(plots.shapes)).T
    found = PlotPositions(np.zeros(len(x), int), np.zeros((len(x), 2)))
    tiles = np.zeros((len(x), len(orthophotos[0].bands), side, side), np.float32)
    seen, swapped = np.zeros(len(x)), np.zeros(len(x), bool)
    for number, resampled in enumerate(orthophotos):
        photo = resampled.photo
        swapped |= on_grid(*pixel_positions(y, x, plots.crs, photo.grid), photo.grid)
        centres = _locate(x, y, plots.crs, photo)
        for plot in np.flatnonzero(on_grid(centres[:, 0], centres[:, 1], photo.grid) & (seen < 1)):
            tile = resampled.tile(centre := centres[plot] / resampled.ratios, side)
            if (share := np.isfinite(tile[0]).mean()) > seen[plot]:
                seen[plot], tiles[plot] = share, tile
                found.photos[plot], found.centres[plot] = number, centre
    kept = seen >= _LEAST_SEEN
    if (turned := swapped & ~kept).any():
        raise LabelError(
            f"The coordinates of {list_some(plots.names[turned])} look swapped. Exchange them."
        )
    if not kept.all():
        problem = (
            f"Outside the orthophoto, or mostly on its nodata: {list_some(plots.names[~kept])}."
        )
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


@dataclass(frozen=True, eq=False)
class PlotPositions:
    """Squares: each one's orthophoto, and its centre's row and column in the model's pixels."""

    photos: np.ndarray
    centres: np.ndarray

    def __len__(self) -> int:
        return len(self.photos)

    def __getitem__(self, chosen: Any) -> PlotPositions:
        return PlotPositions(self.photos[chosen], self.centres[chosen])

    def overlap(
        self, others: PlotPositions, orthophotos: Sequence[ResampledOrthophoto], reach: float
    ) -> np.ndarray:
        """Which lie within ``reach`` pixels of any of the others, seen in whichever orthophoto."""
        from scipy.spatial import KDTree

        near = np.zeros(len(self), bool)
        for own in np.unique(self.photos):
            tree = KDTree(others.seen_in(own, orthophotos))
            near[self.photos == own] = (
                tree.query(self.centres[self.photos == own], p=np.inf)[0] < reach
            )
        return near

    def seen_in(self, photo: int, orthophotos: Sequence[ResampledOrthophoto]) -> np.ndarray:
        centres, target = self.centres.copy(), orthophotos[photo]
        for other in set(self.photos.tolist()) - {photo}:
            grid, theirs = orthophotos[other].photo.grid, self.photos == other
            rows, columns = (centres[theirs] * orthophotos[other].ratios).T
            x, y = grid.transform @ (columns, rows)
            centres[theirs] = _locate(x, y, grid.crs, target.photo) / target.ratios
        return centres


def _locate(x: np.ndarray, y: np.ndarray, crs: Any, photo: Orthophoto) -> np.ndarray:
    return np.stack(pixel_positions(x, y, crs, photo.grid), -1)
