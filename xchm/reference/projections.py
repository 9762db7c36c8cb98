"""The CRS of each row, for tables that give a UTM zone or an EPSG code in a column."""

import re
from typing import Any

import numpy as np
import pandas as pd

from xchm.errors import LabelError
from xchm.grid import Grid, transformer
from xchm.reference import columns
from xchm.reference.tables import is_missing, refuse_cells

_ZONE = re.compile(r"(?:UTM)?\s*(?:ZONE)?\s*(\d\d?)(?:\.0)?\s*([C-X]|NORTH|SOUTH)?")
_WIDEST_COUNTRY = 12  # In zones.


def rows_by_crs(
    column: pd.Series, crs: Any, grid: Grid | None
) -> list[tuple[np.ndarray, Any]] | None:
    """Group the rows by the CRS that the column gives them. ``crs`` is the user's, if any.

    The result is None if the column holds something else, such as zones of management.
    """
    cells = pd.Series([None if is_missing(c) else str(c).strip().upper() for c in column.tolist()])
    distinct = cells.dropna().unique().tolist()
    if columns.plain(column.name) == "zone":
        systems = _utm_zones(distinct, "utm" in str(column.name).lower(), crs, grid)
    else:
        systems = {} if crs else {cell: _coded(cell, str(column.name)) for cell in distinct}
    if not systems:
        return None
    if len(systems) == 1:
        cells = cells.fillna(distinct[0])
    refuse_cells(column[cells.isna().to_numpy()], "so its CRS is unknown. Fill in the cell")
    return [((cells == cell).to_numpy(), system) for cell, system in systems.items()]


def _coded(cell: str, name: str) -> Any:
    from pyproj import CRS
    from pyproj.exceptions import CRSError

    try:
        return CRS.from_user_input(cell.removesuffix(".0"))
    except CRSError:
        raise LabelError(f"{cell!r} under {name!r} is no CRS. Correct it, or pass crs=.") from None


def _utm_zones(cells: list[str], certain: bool, crs: Any, grid: Grid | None) -> dict[str, Any]:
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
    """Give the UTM zone, and whether it is southern."""
    if crs.utm_zone:
        return int(crs.utm_zone[:-1]), crs.utm_zone.endswith("S")
    assert grid is not None
    lon, lat = transformer(crs.to_wkt(), "EPSG:4326").transform(grid.x.mean(), grid.y.mean())
    return int((lon + 180) // 6) % 60 + 1, bool(lat < 0)
