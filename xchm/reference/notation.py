"""Cells that hold more than a number: degrees with minutes, and values with their units."""

import re

import numpy as np
import pandas as pd

from xchm.reference.tables import is_missing, refuse_cells
from xchm.reference.units import metres_in

_PART = r"(\d+(?:[.,]\d+)?)"
_PRIME = "['\u2019\u2032\u00b4`]"
_SECONDS = f'(?:["\u201d\u2033]|{_PRIME}{{2}})'
_ANGLE = re.compile(
    rf"([NSEW]?)\s*([+\u2212-]?)\s*{_PART}\s*[°º˚]?"
    rf"(?:(?:(?<=[°º˚\s])|:)\s*{_PART}\s*{_PRIME}?"
    rf"(?:(?:(?<=\D)|:)\s*{_PART}\s*{_SECONDS}?)?)?\s*([NSEW]?)"
)
_LETTERED = re.compile(r"(\d)\s*d(?:eg)?\s*([\d.,]+)\s*m(?:\s*([\d.,]+)\s*s)?")  # As in 45d09m07s.
_NOT_PLAIN = re.compile(r"[^\d.,+\-\n]")
_WITH_UNITS = re.compile(r"([+\u2212-]?[\d.,'\s]*\d)\s*([^\d\s.,+-].*)")
_FEET_AND_INCHES = re.compile(rf"(\d+)\s*(?:{_PRIME}|ft)[\s-]*{_PART}\s*(?:{_SECONDS}|in)")
_OTHER_UNITS = re.compile(r"%|(t|Mg|kg|g|tC|MgC|m[23²³])(\s*(/|per )?\s*(ha|ac|m)\W?[123²¹]?)?")


def _texts(column: pd.Series) -> pd.Series:
    """Give the cells that hold other signs than a plain number's."""
    if pd.api.types.is_numeric_dtype(column):
        return column[:0]
    cells = column.tolist()
    if not _NOT_PLAIN.search("\n".join(c for c in cells if isinstance(c, str))):
        return column[:0]
    odd = [isinstance(c, str) and bool(_NOT_PLAIN.search(c)) and not is_missing(c) for c in cells]
    return column[np.array(odd, bool)]


def _replaced(column: pd.Series, cells: dict[object, object]) -> pd.Series:
    if not cells:
        return column
    column = column.astype(object)
    column.loc[list(cells)] = pd.Series(cells, dtype=object)
    return column


def decimal_degrees(column: pd.Series, sides: str, certain: bool) -> pd.Series:
    """Convert the cells that hold minutes, seconds or a hemisphere. ``sides`` is "NS" or "EW".

    Unless the column is ``certain`` to hold degrees, 500 012 is a number with a space in it.

    >>> decimal_degrees(pd.Series(["45°30'", "S 8 15 36", "-0 30,0"]), "NS", True).tolist()
    [45.5, -8.26, -0.5]
    """
    converted: dict[object, object] = {}
    for row, cell in _texts(column).items():
        text = _LETTERED.sub(lambda m: f"{m[1]} {m[2]} {m[3] or ''}", cell).strip().upper()
        found = _ANGLE.fullmatch(text)
        if not (found and (certain or re.search("[°º˚:NSEW]", text))):
            continue
        before, sign, *parts, after = found.groups()
        numbers = [float(part.replace(",", ".")) for part in parts if part]
        side = before + after
        if numbers[0] > 360 and not certain:
            continue
        whole = all(number.is_integer() for number in numbers[:-1])
        if not whole or max(numbers[1:], default=0) > 60 or side not in ("", *sides):
            refuse_cells(column[[row]], "which is no such angle. Correct the cell or the header")
        angle = sum(number / 60**place for place, number in enumerate(numbers))
        converted[row] = -angle if sign not in "+" or side in ("S", "W") else angle
    return _replaced(column, converted)


def is_unit(text: str) -> bool:
    return bool(metres_in(text) or _OTHER_UNITS.fullmatch(text))


def split_units(column: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Give the cells without their units, and the units of those that have any.

    >>> [part.tolist() for part in split_units(pd.Series(["12,5 m", "7", "40' 6\\""]))]
    [['12,5', '7', 40.5], ['m', 'ft']]
    """
    bare: dict[object, object] = {}
    units = {}
    for row, cell in _texts(column).items():
        if found := _FEET_AND_INCHES.fullmatch(cell.strip()):
            bare[row], units[row] = int(found[1]) + float(found[2].replace(",", ".")) / 12, "ft"
        elif found := _WITH_UNITS.fullmatch(cell.strip()):
            unit = re.sub(f"^{_PRIME}$", "ft", found[2])
            if is_unit(unit):
                bare[row], units[row] = found[1], unit
    return _replaced(column, bare), pd.Series(units, dtype=object)
