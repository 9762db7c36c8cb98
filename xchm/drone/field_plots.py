"""Read field plots, and find each of them in the orthophotos."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import shapely

from xchm.drone.orthophoto import Orthophoto, ResampledOrthophoto
from xchm.errors import LabelError, list_some, warn
from xchm.reference import columns
from xchm.reference.labels import LabelOptions
from xchm.reference.point_tables import PointTable
from xchm.reference.points import on_grid, pixel_positions
from xchm.reference.quantities import UnitConverter
from xchm.reference.spreadsheets import is_missing

MOST_PLOTS, MOST_TARGETS = 2000, 12  # With more, the forests would not fit in a model file.
_DEFAULT_SIZE = 1.0  # The side in metres of a plot that is given as a point.
_MOST_SIZE_RATIO = 1.5  # Between the sides of the largest and the smallest polygon.
_LEAST_VISIBLE = 0.5  # A plot is used only if this share of it has imagery.

Targets = str | Sequence[str] | Mapping[str, str]


@dataclass(frozen=True, eq=False)
class Plots:
    """Field plots as the user's table gives them.

    ``values`` has one column for each target, with NaN for gaps. ``shapes`` are points or polygons.
    """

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
    """Read the plots' positions and targets. Rows that have none of the targets are left out."""
    wanted, units = _variables(targets), units or {}
    if not isinstance(units, Mapping) or units.keys() - wanted.keys():
        raise LabelError(f"units= maps some of {list(wanted)} to units; got {units!r}.")
    point_table = PointTable.open(source, LabelOptions(crs=crs, layer=layer))
    # The canopy_height of grass is measured in centimetres, and is mapped in them too.
    options = {}
    for name, column in wanted.items():
        own = LabelOptions(name, units.get(name), as_stated=True)
        options[columns.named_column(point_table.others, column)] = own
    if len(options) < len(wanted):
        raise LabelError(f"Two of the targets {list(wanted)} name the same column. Drop one.")
    shapes, found = point_table.shapes(options)
    crs = point_table.crs_of(*shapely.get_coordinates(shapes).T)
    table, target_units = pd.DataFrame(), {}
    for own, (values, stated) in zip(options.values(), found, strict=True):
        converter = UnitConverter.of(stated, own, crs)
        target_units[own.target] = converter.units
        table[own.target] = converter(converter.without_codes(values))
    measured, names = table.notna().any(axis=1).to_numpy(), _names(point_table)
    placed = np.isfinite(shapely.bounds(shapes)).all(1)
    # Under the last plot, a number with neither a position nor a name is a total.
    below = ~np.logical_or.accumulate(placed[::-1])[::-1] & placed.any()
    nameless = True if (ids := point_table.ids) is None else ids.map(is_missing).to_numpy(bool)
    if (totals := measured & below & nameless).any():
        warn(f"These rows are left out as totals: {list_some(point_table.table.index[totals])}.")
        measured = measured & ~totals
    if measured.sum() > MOST_PLOTS:
        raise LabelError(f"There are {measured.sum():,} plots. Select at most {MOST_PLOTS:,}.")
    if (unplaced := measured & ~placed).any():
        raise LabelError(
            f"No position is given for {list_some(names[unplaced])}. Add it, or delete the row."
        )
    sites = None
    if site_column is not None:
        column = columns.named_column(point_table.others, site_column)
        sites = _texts(point_table.table[column])[measured]
    table = table[measured].reset_index(drop=True)
    return Plots(names[measured], shapes[measured], crs, table, target_units, sites)


def _variables(targets: Targets) -> dict[str, str]:
    """Map the name of each variable to its column.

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
    """Make a variable's name from a column's, without units or punctuation."""
    return "_".join(re.findall(r"\w+", re.sub(r"[(\[].*", "", str(column))))


def _names(point_table: PointTable) -> np.ndarray:
    """Name each plot for messages, by its ID or else by its row."""
    if (ids := point_table.ids) is not None:
        return np.array([f"plot {text}" for text in _texts(ids)])
    return np.array([f"row {number}" for number in point_table.table.index])


def _texts(column: pd.Series) -> np.ndarray:
    """Convert cells to text, so that 7.0 in a spreadsheet equals 7 in a CSV file."""
    return np.array([str(cell).strip().removesuffix(".0") for cell in column])


def plot_size(plots: Plots, orthophoto: Orthophoto) -> float:
    """Return the side in metres of a square that is as large as the typical polygon."""

    def in_metres(xy: np.ndarray) -> np.ndarray:
        return _locate(xy[:, 0], xy[:, 1], plots.crs, orthophoto) * orthophoto.metres

    sides = shapely.area(shapely.transform(plots.shapes, in_metres)) ** 0.5
    if not sides.any():
        return _DEFAULT_SIZE
    if sides.max() > _MOST_SIZE_RATIO * sides.min():
        raise LabelError(
            f"The plots' sides run from {sides.min():.2g} to {sides.max():.2g} m, and a model "
            "reads squares of one size. Choose it with size=."
        )
    return float(f"{np.median(sides):.3g}")


def locate_plots(
    plots: Plots, orthophotos: Sequence[ResampledOrthophoto], side: int, skip_outside: bool
) -> tuple[np.ndarray, PlotPositions, np.ndarray]:
    """Find each plot in the orthophoto that shows most of it, and cut out its tile.

    The result is a mask of the plots that are kept, their positions, and their tiles.
    """
    x, y = shapely.get_coordinates(shapely.centroid(plots.shapes)).T
    found = PlotPositions(np.zeros(len(x), int), np.zeros((len(x), 2)))
    tiles = np.zeros((len(x), len(orthophotos[0].bands), side, side), np.float32)
    visible, swapped = np.zeros(len(x)), np.zeros(len(x), bool)
    for number, resampled in enumerate(orthophotos):
        orthophoto, grid = resampled.source, resampled.source.grid
        swapped |= on_grid(*pixel_positions(y, x, plots.crs, grid), grid)
        centres = _locate(x, y, plots.crs, orthophoto)
        for plot in np.flatnonzero(on_grid(centres[:, 0], centres[:, 1], grid) & (visible < 1)):
            tile = resampled.tile(centre := centres[plot] / resampled.ratios, side)
            if (share := np.isfinite(tile[0]).mean()) > visible[plot]:
                visible[plot], tiles[plot] = share, tile
                found.orthophoto_numbers[plot], found.centres[plot] = number, centre
    kept = visible >= _LEAST_VISIBLE
    if names := list_some(plots.names[swapped & ~kept]):
        raise LabelError(f"The coordinates of {names} look swapped. Exchange them.")
    if names := list_some(plots.names[~kept]):
        problem = f"Outside the orthophoto, or mostly on its nodata: {names}."
        if not kept.any():
            raise LabelError(
                f"{problem} The plots span {shapely.total_bounds(plots.shapes).tolist()}, and "
                f"{orthophoto.name} {list(grid.bounds)} in {grid.crs}. Pass the plots' own CRS, "
                "as crs='EPSG:2154'."
            )
        if not skip_outside:
            raise LabelError(f"{problem} Correct the positions, or pass skip_outside=True.")
        warn(f"{problem} These are left out.")
    return kept, found[kept], tiles[kept]


@dataclass(frozen=True, eq=False)
class PlotPositions:
    """Where square plots or tiles lie.

    ``orthophoto_numbers`` says which orthophoto shows each. ``centres`` holds the row and column of
    its centre there, in the model's pixels.
    """

    orthophoto_numbers: np.ndarray
    centres: np.ndarray

    def __len__(self) -> int:
        return len(self.orthophoto_numbers)

    def __getitem__(self, chosen: Any) -> PlotPositions:
        return PlotPositions(self.orthophoto_numbers[chosen], self.centres[chosen])

    def overlap(
        self, others: PlotPositions, orthophotos: Sequence[ResampledOrthophoto], reach: float
    ) -> np.ndarray:
        """Mark those within ``reach`` pixels of any of the others, even in another orthophoto."""
        from scipy.spatial import KDTree

        near = np.zeros(len(self), bool)
        for own in np.unique(self.orthophoto_numbers):
            here = self.orthophoto_numbers == own
            tree = KDTree(others._centres_in(own, orthophotos))
            near[here] = tree.query(self.centres[here], p=np.inf)[0] < reach
        return near

    def _centres_in(self, number: int, orthophotos: Sequence[ResampledOrthophoto]) -> np.ndarray:
        """Convert all centres to the rows and columns of one orthophoto."""
        centres, target = self.centres.copy(), orthophotos[number]
        for other in set(self.orthophoto_numbers.tolist()) - {number}:
            grid, theirs = orthophotos[other].source.grid, self.orthophoto_numbers == other
            rows, columns = (centres[theirs] * orthophotos[other].ratios).T
            x, y = grid.transform @ (columns, rows)
            centres[theirs] = _locate(x, y, grid.crs, target.source) / target.ratios
        return centres


def _locate(x: np.ndarray, y: np.ndarray, crs: Any, orthophoto: Orthophoto) -> np.ndarray:
    return np.stack(pixel_positions(x, y, crs, orthophoto.grid), -1)
