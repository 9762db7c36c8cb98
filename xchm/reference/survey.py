"""Points from a table or a vector file."""

import os
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from xchm.errors import LabelError
from xchm.files import public_name, user_path
from xchm.grid.vectors import read_vector
from xchm.logs import redact
from xchm.reference import columns
from xchm.reference.gedi import BEAMS, FILTERS, good_shots
from xchm.reference.points import Points
from xchm.reference.reading import Reading
from xchm.reference.tables import SHEETS, TEXTS, read_tables, to_numbers
from xchm.reference.units import Gauge

VECTORS = (".gpkg", ".geojson", ".json", ".shp", ".fgb", ".kml", ".gml", ".gdb", ".zip")
_NO_POSITION = "Name two columns lon and lat, x and y, or easting and northing."


@dataclass(frozen=True, eq=False)
class Survey:
    """A table whose ``position`` is two columns of numbers, or one of shapes."""

    table: pd.DataFrame
    position: list[str]
    crs: Any

    @classmethod
    def open(cls, source: Any, reading: Reading, keep_unplaced: bool = False) -> Survey:
        table = source if isinstance(source, pd.DataFrame) else _open(source, reading.layer)
        if not len(table):
            raise LabelError("The reference's table has no rows. Check the file or the selection.")
        table = table if table.index.is_unique else table.reset_index(drop=True)
        shapes = getattr(table, "active_geometry_name", None)
        crs = reading.crs_or(table.crs if shapes else None)
        table = pd.DataFrame(table).rename(columns=str)
        names, projected = list(table.columns), bool(crs and crs.is_projected)
        position = [shapes] if shapes else columns.position_columns(names, projected)
        if not position:
            raise LabelError(f"The reference has no position among {names}. {_NO_POSITION}")
        if twice := [n for n in position if names.count(n) > 1]:
            raise LabelError(f"The reference has two columns named {twice[0]!r}. Rename one.")
        if len(position) == 2:
            # A total or a note under the table has no number where the position is.
            x, y = (table[n].astype(str).str.match(r"\W*\d") for n in position)
            table = table[x | y | (keep_unplaced & (x | y)[::-1].cummax()[::-1])]
        return cls(table, position, crs)

    @property
    def others(self) -> list[str]:
        return [name for name in self.table.columns if name not in self.position]

    def points(self, name: str) -> list[np.ndarray]:
        """x, y and the column's numbers."""
        import shapely

        if len(self.position) == 2:
            return to_numbers(self.table[[*self.position, name]])
        shapes, values = self.shapes([name])
        if (several := shapely.get_num_coordinates(shapes) > 1).any():
            raise LabelError(
                f"The reference holds a {shapes[several][0].geom_type}, and labels need single "
                "points. For plots of about a pixel, pass table.set_geometry(table.centroid)."
            )
        return [*shapely.bounds(shapes).T[:2], *values]

    def shapes(self, names: list[str]) -> tuple[np.ndarray, list[np.ndarray]]:
        """With the columns' numbers. They are read together, as they share their decimal mark."""
        import shapely

        if len(self.position) == 1:
            return _parse(self.table[self.position[0]]), to_numbers(self.table[names])
        x, y, *values = to_numbers(self.table[[*self.position, *names]])
        return np.where(
            np.isfinite(x + y), shapely.points(*np.nan_to_num([x, y])), np.array(None)
        ), values

    def crs_of(self, x: np.ndarray, y: np.ndarray) -> Any:
        from pyproj import CRS

        in_degrees = columns.is_longitude(self.position[0]) or (np.abs([x, y]) <= 360).all()
        return self.crs or (CRS(4326) if in_degrees else None)


def read_points(source: Any, reading: Reading) -> Points:
    survey = Survey.open(source, reading)
    name = columns.value_column(survey.table.drop(columns=survey.position), reading)
    x, y, values = survey.points(name)
    good = np.isfinite(x) & np.isfinite(y) & np.isfinite(values)
    if (rh := columns.relative_height(name)) is not None:
        flags = survey.table[[n for n in survey.others if n.lower() in FILTERS]]
        flags = flags.rename(columns=str.lower)
        flags = flags.map(lambda cell: int(cell[4:], 2) if cell in BEAMS else cell)
        good &= good_shots(dict(zip(flags.columns, to_numbers(flags), strict=True)), reading)
    crs = survey.crs_of(x[good], y[good])
    gauge = Gauge.of(columns.units_of(name), reading, crs)
    return Points(x[good], y[good], values[good], crs, gauge, rh)


def _open(source: Any, layer: str | None) -> pd.DataFrame:
    path = user_path(source) if isinstance(source, str | os.PathLike) else ""
    if path.lower().endswith(VECTORS):
        try:
            return read_vector(path, layer)
        except ValueError as error:
            raise LabelError(f"{public_name(path)} {redact(error)}") from None
    if not path.lower().endswith(SHEETS + TEXTS):
        raise LabelError(
            f"Got {public_name(path) or type(source).__name__} for a table. Pass a DataFrame, or "
            f"a file that ends in {', '.join(TEXTS + SHEETS + VECTORS)}."
        )
    tables = read_tables(path, lambda names: bool(columns.position_columns(names)))
    if not tables:
        raise LabelError(f"{path} has no header with a position in its first rows. {_NO_POSITION}")
    if layer is None and len(tables) == 1:
        return next(iter(tables.values()))
    if layer not in tables:
        raise LabelError(f"{path} has points on the sheets {list(tables)}. Pick one with layer=.")
    return tables[layer]


def _parse(column: pd.Series) -> np.ndarray:
    import shapely

    def parse(cell: Any) -> Any:
        if not isinstance(cell, str):
            return cell if isinstance(cell, shapely.Geometry) else None
        read = shapely.from_geojson if cell.startswith("{") else shapely.from_wkt
        try:
            return read(cell.strip() or None)
        except shapely.errors.ShapelyError:
            raise LabelError(f"{cell[:60]!r} under {column.name!r} is no WKT or GeoJSON.") from None

    return np.array([parse(cell) for cell in column], object)
