"""Read points from a table or a vector file: their positions, CRS, values and units."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import shapely

from xchm.core.display import notice
from xchm.core.files import public_name, suffix_of, user_path
from xchm.core.geometry import PARQUET, VECTORS, read_parquet, read_vector
from xchm.core.grid import Grid, transformer
from xchm.core.remote import redact
from xchm.errors import LabelError, list_some, warn
from xchm.reference import columns, gedi
from xchm.reference.labels import LabelOptions, Labels
from xchm.reference.points import Points, point_labels
from xchm.reference.quantities import TALLEST_TREE, UnitConverter, metres_in
from xchm.reference.spreadsheets import (
    SHEETS,
    TEXTS,
    is_missing,
    read_tables,
    refuse_cells,
    to_numbers,
)

_NO_POSITION = "Name two columns lon and lat, x and y, or easting and northing."
_TOTAL = re.compile(r"\b(total|sum|summe|mean|average|avg|mittel|moyenne|count)", re.IGNORECASE)
_TALLEST_USUAL_MEDIAN = 50  # In metres. Few forests are so tall, but many are in feet.

_ZONE = re.compile(r"(?:UTM)?\s*(?:ZONE)?\s*(\d\d?)(?:\.0)?\s*([C-X]|NORTH|SOUTH)?")
_WIDEST_COUNTRY = 12  # The most UTM zones that one country's table may span.

type ValuesWithUnits = tuple[np.ndarray, str | None]  # The units are None if not stated.


class TableSource:
    """The label source for tables and vector files of points, which may be GEDI shots."""

    options = "crs", "column", "layer", *gedi.GediSource.options

    def accepts(self, part: Any, options: LabelOptions) -> bool:
        if isinstance(part, str):
            return suffix_of(part) in (*SHEETS, *TEXTS, *VECTORS, ".zip")
        return isinstance(part, pd.DataFrame)

    def read(self, parts: Sequence[Any], grid: Grid, options: LabelOptions) -> Labels:
        found = (points for part in parts for points in _read_points(part, options, grid))
        return point_labels(found, grid, options)

    def extents(self, parts: Sequence[Any], options: LabelOptions) -> list[Points]:
        found = (points for part in parts for points in _read_points(part, options, None))
        return [points for points in found if len(points.x)]


def _read_points(source: Any, options: LabelOptions, grid: Grid | None) -> Iterator[Points]:
    """Yield the rows that have a position and a usable value, in one group for each CRS."""
    point_table = PointTable.open(source, options)
    wanted = gedi.wanted_rh(options)
    point_table = replace(point_table, table=gedi.with_profile_height(point_table.table, wanted))
    heights = gedi.percentiles(point_table.others)
    choices = [name for name, rh in heights.items() if rh == wanted] or list(heights)
    name = columns.value_column(point_table.others, options, choices)
    if (rh := heights.get(name)) is not None and options.rh not in (None, rh):
        raise LabelError(f"rh{options.rh} is wanted, and the table has {name}. Pass its rh=.")
    x, y, values, converter = point_table.points(name, options)
    if empty := int((np.isfinite(x + y) & ~np.isfinite(values)).sum()):
        notice(f"{empty:,} of {len(values):,} rows have no value under {name!r}, and are not used.")
    good = gedi.good_rows(point_table.table, options, rh is not None)
    values = np.where(good, values, np.nan)
    if rh is None:
        values = converter.without_codes(values)
    x, y = _with_plot_positions(point_table, x, y, np.isfinite(values))
    good = np.isfinite(x) & np.isfinite(y) & np.isfinite(values)
    crs, groups = point_table.crs_of(x[good], y[good]), None
    column = columns.crs_column(point_table.others)
    if column and len(point_table.position) == 2 and not (crs and crs.is_geographic):
        groups = _rows_by_crs(point_table.table[column][good], crs, grid)
    for rows, system in groups or [(np.ones(good.sum(), bool), crs)]:
        yield Points(x[good][rows], y[good][rows], values[good][rows], system, converter, rh)


@dataclass(frozen=True, eq=False)
class PointTable:
    """A table of points. ``position`` names two columns of coordinates, or one of shapes."""

    table: pd.DataFrame
    position: list[str]
    crs: Any

    @classmethod
    def open(cls, source: Any, options: LabelOptions) -> PointTable:
        """Open a table, find its position columns, and drop its rows of notes and totals."""
        table = source if isinstance(source, pd.DataFrame) else _open(source, options.layer)
        if not len(table):
            raise LabelError("The reference's table has no rows. Check the file or the selection.")
        table = table if table.index.is_unique else table.reset_index(drop=True)
        shapes = getattr(table, "active_geometry_name", None)
        crs = options.crs_or(table.crs if shapes else None)
        attrs, table = table.attrs, pd.DataFrame(table).rename(columns=str)
        table.attrs = dict(attrs)
        names, projected = list(table.columns), bool(crs and crs.is_projected)
        position = [shapes] if shapes else columns.position_columns(names, projected)
        if not position:
            raise LabelError(f"The reference has no position among {names}. {_NO_POSITION}")
        if twice := [n for n in position if names.count(n) > 1]:
            raise LabelError(f"The reference has two columns named {twice[0]!r}. Rename one.")
        if len(position) == 2:
            table = _without_notes(_with_units_row(table, position), position)
        return cls(table, position, crs)

    @property
    def others(self) -> list[str]:
        """List the columns that do not hold the position."""
        return [name for name in self.table.columns if name not in self.position]

    @property
    def ids(self) -> pd.Series | None:
        """Return the column that names the plots, if there is one."""
        column = columns.id_column(self.others)
        return self.table[[column]].iloc[:, 0] if column else None

    def points(
        self, name: str, options: LabelOptions
    ) -> tuple[Any, Any, np.ndarray, UnitConverter]:
        """Return x, y, the raw values in one column, and the converter for those values."""
        position, [(values, units)] = self._read({name: options})
        if len(position) == 1:
            if (several := shapely.get_num_coordinates(position[0]) > 1).any():
                raise LabelError(
                    f"The reference holds a {position[0][several][0].geom_type}, and labels need "
                    "single points. For plots of about a pixel, pass "
                    "table.set_geometry(table.centroid)."
                )
            position = list(shapely.bounds(position[0]).T[:2])
        x, y = position
        converter = UnitConverter.of(units, options, self.crs)
        if options.is_height and not (units or options.units or gedi.percentiles([name])):
            self._refuse_feet(name, converter.without_codes(values, quiet=True))
        return x, y, values, converter

    def shapes(
        self, wanted: Mapping[str, LabelOptions]
    ) -> tuple[np.ndarray, list[ValuesWithUnits]]:
        """Return the shapes, and the values and units of each wanted column."""
        position, measured = self._read(wanted)
        if len(position) == 1:
            return position[0], measured
        points = shapely.points(*np.nan_to_num(position))
        return np.where(np.isfinite(position).all(0), points, np.array(None)), measured

    def _read(
        self, wanted: Mapping[str, LabelOptions]
    ) -> tuple[list[np.ndarray], list[ValuesWithUnits]]:
        """Parse the position and the wanted columns together, as they share a decimal mark."""
        axes = self.position if len(self.position) == 2 else []
        cells, units = self.table[[*axes, *wanted]].copy(), {}
        if cells.shape[1] > len(axes) + len(wanted):
            twice = list_some(wanted)
            raise LabelError(f"The reference has two columns named {twice}. Rename one.")
        for name, sides in zip(axes, ("EW", "NS"), strict=False):
            angles = columns.decimal_degrees(cells[name], sides, columns.is_longitude(axes[0]))
            cells[name] = columns.split_units(angles)[0]
        for name in wanted:
            cells[name], units[name] = columns.split_units(cells[name])
        in_degrees = columns.is_longitude(self.position[0])
        small = list(axes) if in_degrees else []  # The columns that never reach a thousand.
        for name, options in wanted.items():
            stated = options.units or columns.units_of(name) or "m"
            if options.is_height and (metres_in(stated) or 0) > 0.05:
                small.append(name)
        numbers = to_numbers(cells, small)
        position = numbers[:2] if axes else [_parse_shapes(self.table[self.position[0]])]
        return position, [
            self._in_one_unit(name, values, units[name], wanted[name])
            for name, values in zip(wanted, numbers[len(axes) :], strict=True)
        ]

    def _in_one_unit(
        self, name: str, values: np.ndarray, cell_units: pd.Series, options: LabelOptions
    ) -> ValuesWithUnits:
        """Bring a column into one unit. A cell's units override its row's and the header's."""
        header = columns.stated_units(name, self.others)
        if column := columns.units_column(name, self.others):
            listed = self.table[column].dropna().astype(str).str.strip()
            listed = listed[listed != ""]
            # A bare "unit" may as well be a unit of management.
            is_length = all(metres_in(unit) for unit in listed.unique())
            is_other_unit = not is_length and all(map(columns.is_unit, listed.unique()))
            fits_target = is_length if options.is_height else is_other_unit
            if fits_target:
                cell_units = cell_units.combine_first(listed)
        if cell_units.empty:
            return values, header
        units, known = cell_units.reindex(self.table.index), np.isfinite(values)
        distinct = cell_units.unique().tolist()
        fallback = header or options.units
        in_metres = all(metres_in(unit) == 1 for unit in distinct)
        if fallback is None and (in_metres or (len(distinct) == 1 and not metres_in(distinct[0]))):
            fallback = distinct[0]
        units = units if fallback is None else units.fillna(fallback)
        cells = self.table[name]
        refuse_cells(cells[known & units.isna()], "without the units that others have. Add them")
        sizes = units.map({unit: metres_in(unit) for unit in units.dropna().unique()}).astype(float)
        if units[known].nunique() <= 1 and not (options.is_height and sizes.notna().any()):
            return values, distinct[0]
        refuse_cells(cells[known & sizes.isna()], "in other units than the rest. Convert it")
        # units= may still name the cells that had none, so the result is given in those units.
        common = fallback if fallback and metres_in(fallback) else "m"
        return values * sizes.to_numpy() / (metres_in(common) or 1), common

    def _refuse_feet(self, name: str, heights: np.ndarray) -> None:
        """Refuse heights without units if anything suggests that they are in feet."""
        heights = heights[np.isfinite(heights)]
        if imperial := columns.imperial_columns(self.others):
            sign = f"the column {imperial[0]!r} is in imperial units"
        elif len(heights) and _TALLEST_USUAL_MEDIAN < np.median(heights) <= TALLEST_TREE:
            sign = f"half of its values are over {_TALLEST_USUAL_MEDIAN}"
        else:
            return
        raise LabelError(
            f"The column {name!r} states no units, and may be in feet: {sign}. Pass units='ft' or "
            "units='m'."
        )

    def crs_of(self, x: np.ndarray, y: np.ndarray) -> Any:
        """Return the stated CRS, or WGS 84 if the positions look like degrees, or else None."""
        from pyproj import CRS

        in_degrees = columns.is_longitude(self.position[0]) or (np.abs([x, y]) <= 360).all()
        return self.crs or (CRS(4326) if in_degrees else None)


def _open(source: Any, layer: str | None) -> pd.DataFrame:
    path = user_path(source) if isinstance(source, str | os.PathLike) else ""
    name, suffix = public_name(path), suffix_of(path)
    if suffix in (*VECTORS, ".zip"):
        try:
            return read_parquet(path) if suffix in PARQUET else read_vector(path, layer)
        except ValueError as error:
            raise LabelError(f"{name} {redact(error)}") from None
    if suffix not in SHEETS + TEXTS:
        raise LabelError(
            f"Got {name or type(source).__name__} for a table. Pass a DataFrame, or a file that "
            f"ends in {', '.join(TEXTS + SHEETS + VECTORS)}."
        )
    tables = read_tables(path, lambda names: bool(columns.position_columns(names)))
    if not tables:
        raise LabelError(f"{name} has no header with a position in its first rows. {_NO_POSITION}")
    if layer is None and len(tables) == 1:
        return next(iter(tables.values()))
    if layer not in tables:
        raise LabelError(f"{name} has points on the sheets {list(tables)}. Pick one with layer=.")
    return tables[layer]


def _with_units_row(table: pd.DataFrame, position: list[str]) -> pd.DataFrame:
    """Move the units in a second header row into the columns' names."""
    if any(_has_number(table[name][:1]).any() for name in position):
        return table
    cells = [str(cell).strip(" ()[]") for cell in table.iloc[0]]
    names = [
        f"{name} ({cell})" if columns.is_unit(cell) and name not in position else name
        for name, cell in zip(table.columns, cells, strict=True)
    ]
    return table if names == list(table.columns) else table[1:].set_axis(names, axis=1)


def _without_notes(table: pd.DataFrame, position: list[str]) -> pd.DataFrame:
    """Drop titles, totals and notes. Rows that only lack their position stay, and are reported."""
    x, y = (_has_number(table[name]) for name in position)
    if (placed := (x | y).to_numpy()).all():
        return table
    others = [[c for c in row if not is_missing(c)] for row in table[~placed].to_numpy().tolist()]
    blank = table.loc[~placed, position].map(is_missing).all(axis=1).tolist()
    kept = placed.copy()
    kept[~placed] = [
        has_no_text
        and any(re.fullmatch(r"\W*\d.{0,20}", str(cell)) for cell in row)
        and not any(isinstance(cell, str) and _TOTAL.search(cell) for cell in row)
        for row, has_no_text in zip(others, blank, strict=True)
    ]
    filled = [number for number, row in zip(table.index[~placed], others, strict=True) if row]
    if notes := table.index[~kept].intersection(filled).tolist():
        notice(f"These rows are taken for totals or notes, and are not used: {list_some(notes)}.")
    return table[kept]


def _has_number(column: pd.Series) -> pd.Series:
    if pd.api.types.is_numeric_dtype(column):
        return column.notna()
    return column.astype(str).str.match(r"\W*[NSEWnsew]?\W*\d", na=False)


def _parse_shapes(column: pd.Series) -> np.ndarray:
    """Convert a column of WKT, GeoJSON or Shapely objects to shapes."""

    def parse(cell: Any) -> Any:
        if not isinstance(cell, str):
            return cell if isinstance(cell, shapely.Geometry) else None
        read = shapely.from_geojson if cell.startswith("{") else shapely.from_wkt
        try:
            return read(cell.strip() or None)
        except shapely.errors.ShapelyError:
            raise LabelError(f"{cell[:60]!r} under {column.name!r} is no WKT or GeoJSON.") from None

    return np.array([parse(cell) for cell in column], object)


def _with_plot_positions(
    point_table: PointTable, x: np.ndarray, y: np.ndarray, measured: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Give a row without a position that of its plot, and report those that still have none."""
    unplaced = ~np.isfinite(x + y)
    if not (measured & unplaced).any():
        return x, y
    rows = point_table.table.index
    if (cells := point_table.ids) is not None:
        ids = pd.Series([None if is_missing(c) else str(c).strip() for c in cells.tolist()])
        last_placed = np.flatnonzero(~unplaced).max(initial=0)
        nameless = measured & unplaced & ids.isna().to_numpy()
        if nameless[:last_placed].any():
            raise LabelError(
                f"Rows {list_some(rows[nameless])} have a value, but no position and no "
                f"{cells.name}. If they belong to the plot above, as with merged cells, repeat its "
                "name in each row."
            )
        positions = pd.DataFrame({"id": ids, "x": x, "y": y}).dropna().drop_duplicates()
        positions = positions.drop_duplicates("id", keep=False).set_index("id").reindex(ids)
        x, y = np.where(unplaced, positions["x"], x), np.where(unplaced, positions["y"], y)
    if (lost := measured & ~np.isfinite(x + y)).any():
        warn(f"These rows have a value but no position, and are left out: {list_some(rows[lost])}.")
    return x, y


def _rows_by_crs(
    column: pd.Series, crs: Any, grid: Grid | None
) -> list[tuple[np.ndarray, Any]] | None:
    """Group the rows by the CRS that the column gives them. ``crs`` is the user's, if any.

    The result is None if the column holds something else, such as zones of management.
    """
    cells = pd.Series([None if is_missing(c) else str(c).strip().upper() for c in column.tolist()])
    distinct = cells.dropna().unique().tolist()
    if columns.plain_name(column.name) == "zone":
        systems = _utm_zones(distinct, "utm" in str(column.name).lower(), crs, grid)
    else:
        systems = {} if crs else {cell: _crs_from_code(cell, str(column.name)) for cell in distinct}
    if not systems:
        return None
    if len(systems) == 1:
        cells = cells.fillna(distinct[0])
    refuse_cells(column[cells.isna().to_numpy()], "so its CRS is unknown. Fill in the cell")
    return [((cells == cell).to_numpy(), system) for cell, system in systems.items()]


def _crs_from_code(cell: str, name: str) -> Any:
    """Convert a cell such as 32633 or EPSG:32633 to a CRS."""
    from pyproj import CRS
    from pyproj.exceptions import CRSError

    try:
        return CRS.from_user_input(cell.removesuffix(".0"))
    except CRSError:
        raise LabelError(f"{cell!r} under {name!r} is no CRS. Correct it, or pass crs=.") from None


def _utm_zones(cells: list[str], certain: bool, crs: Any, grid: Grid | None) -> dict[str, Any]:
    """Map each cell to the CRS of its UTM zone, or return nothing if these are not UTM zones.

    ``certain`` says that the column's name mentions UTM. Otherwise a zone must lie near the cube's.
    """
    from pyproj import CRS
    from pyproj.crs import ProjectedCRS
    from pyproj.crs.coordinate_operation import UTMConversion

    found = {cell: match for cell in cells if (match := _ZONE.fullmatch(cell))}
    numbers = [int(match[1]) for match in found.values()]
    if not found or len(found) < len(cells) or not 1 <= min(numbers) <= max(numbers) <= 60:
        return {}
    base: Any = crs or (grid and grid.crs)
    if crs and not crs.utm_zone:
        return {}
    if base is None:
        return {}  # Without a hemisphere or a datum, the caller asks for the region.
    own, south = _zone_of(base, grid)
    if not certain and min(abs(number - own) for number in numbers) > 1:
        return {}
    if not certain and np.ptp(numbers) > _WIDEST_COUNTRY:
        if crs:
            return {}
        raise LabelError(
            "Can't tell whether the column 'zone' holds UTM zones. Name it utm_zone if it does, "
            "and else pass the positions' CRS as crs=."
        )

    def system(number: int, letter: str | None) -> Any:
        # S is both the south and a band of the north, so the cube's own hemisphere decides.
        southern = south if letter in (None, "S") else letter == "SOUTH" or letter < "N"
        if (number, southern) == (own, south) and base.utm_zone:
            return base
        conversion = UTMConversion(str(number), "S" if southern else "N")
        return CRS(ProjectedCRS(conversion, f"UTM zone {number}", geodetic_crs=base.geodetic_crs))

    return {cell: system(int(match[1]), match[2]) for cell, match in found.items()}


def _zone_of(crs: Any, grid: Grid | None) -> tuple[int, bool]:
    """Return the UTM zone of the CRS or of the grid's centre, and whether it is southern."""
    if crs.utm_zone:
        return int(crs.utm_zone[:-1]), crs.utm_zone.endswith("S")
    assert grid is not None
    lon, lat = transformer(crs.to_wkt(), "EPSG:4326").transform(grid.x.mean(), grid.y.mean())
    return int((lon + 180) // 6) % 60 + 1, bool(lat < 0)
