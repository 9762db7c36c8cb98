"""Find a table's columns by their names, and read the angles and units that its cells hold."""

import re
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from xchm.errors import LabelError
from xchm.reference.labels import LabelOptions
from xchm.reference.quantities import metres_in
from xchm.reference.spreadsheets import is_missing, refuse_cells

# The names of columns, as `plain_name` gives them.
_LONLAT = {"lon", "long", "lng", "longitude"}, {"lat", "latitude"}
_PROJECTED = {"x", "easting", "east", "xcoord"}, {"y", "northing", "north", "ycoord"}
_SHAPES = {"geometry", "geom", "wkt", "geo"}
_FILLERS = {"coord", "coordinate", "point", "utm", "gps", "wgs84", "decimal", "lowestmode"}
_FILLERS |= {"lowest", "mode", "in", "dms", "ddm", "dd", "deg", "degrees"}
_HEIGHTS = {"height", "h", "ht", "chm", "canopyheight", "treeheight", "meanheight", "hmean"}
_HEIGHT_WORDS = re.compile(
    r"height|hgt|h(ö|oe|o)he|hauteur|altura|altezza|hoogte|korkeus|pituus|h(ö|o)jd|h(ø|o)[yj]de|"
    r"wysoko|v[ýy][šs]ka|lorey|^(chm|ndsm|(actual|tot|top|max|mean|dom|canopy|tree)?ht?)$|"
    r"^[hz](dom|max|mean|med|top|avg|moy|[gtlo])$|^(h|[hz]?[pq])\d{1,3}$"
)
_OTHER_HEIGHTS = re.compile(
    r"gps|gnss|ellips|geoid|ortho|elev|ground|terrain|sea|\b[am]sl\b|antenna|instrument|base|"
    r"breast|brust|stump|gel(ä|ae)nde|ansatz|error|growth|change|\b(sd|std)\b"
)
_BIOMASS_WORDS = re.compile(r"biomas|agb")
_BRACKETS = str.maketrans("\uff08\uff09", "()")  # East Asian keyboards type wide ones.
_ANY_TARGET = {"value", "values", "val", "label", "target", "z"}
_IMPERIAL = re.compile(r"\b(ft|feet|foot|inch|inches|acres?|lbs?)\b| in$")
_FIA_HEIGHTS, _FIA_KEYS = {"HT", "ACTUALHT"}, {"PLT_CN", "SPCD", "TPA_UNADJ", "STATECD", "INVYR"}
_IDS = "plotid", "plot", "plotname", "plotno", "id", "name", "sampleid", "sample", "quadrat"

# Cells that hold more than a number: an angle, or a number with its units.
_NUMBER = r"(\d+(?:[.,]\d+)?)"
_PRIME = "['\u2019\u2032\u00b4`]"
_SECONDS = f'(?:["\u201d\u2033]|{_PRIME}{{2}})'
_ANGLE = re.compile(
    rf"([NSEW]?)\s*([+\u2212-]?)\s*{_NUMBER}\s*[°º˚]?"
    rf"(?:(?:(?<=[°º˚\s])|:)\s*{_NUMBER}\s*{_PRIME}?"
    rf"(?:(?:(?<=\D)|:)\s*{_NUMBER}\s*{_SECONDS}?)?)?\s*([NSEW]?)"
)
_LETTERED = re.compile(r"(\d)\s*d(?:eg)?\s*([\d.,]+)\s*m(?:\s*([\d.,]+)\s*s)?")  # As in 45d09m07s.
_NOT_PLAIN = re.compile(r"[^\d.,+\-\n]")
_WITH_UNITS = re.compile(r"([+\u2212-]?[\d.,'\s]*\d)\s*([^\d\s.,+-].*)")
_FEET_AND_INCHES = re.compile(rf"(\d+)\s*(?:{_PRIME}|ft)[\s-]*{_NUMBER}\s*(?:{_SECONDS}|in)")
_OTHER_UNITS = re.compile(r"%|(t|Mg|kg|g|tC|MgC|m[23²³])(\s*(/|per )?\s*(ha|ac|m)\W?[123²¹]?)?")


def position_columns(names: Sequence[str], projected: bool = False) -> list[str]:
    """Find the columns of x and y, or else one column of shapes. The list may be empty."""
    for axes in (_PROJECTED, _LONLAT) if projected else (_LONLAT, _PROJECTED):
        x, y = ([name for name in names if plain_name(name) in axis] for axis in axes)
        if x and y:
            return [x[0], y[0]]
    return [name for name in names if plain_name(name) in _SHAPES][:1]


def is_longitude(name: str) -> bool:
    return plain_name(name) in _LONLAT[0]


def value_column(names: Sequence[str], options: LabelOptions, gedi: Sequence[str] = ()) -> str:
    """Find the target's column by its name. ``gedi`` names the columns of GEDI's heights."""
    offered = list(names)
    if options.column is not None:
        choices = [_matches(names, options.column)]
    else:
        if options.is_height:
            names = [n for n in names if not _OTHER_HEIGHTS.search(" ".join(_words(n)))]
        target = plain_name(options.target)
        choices = [[name for name in names if plain_name(name) == target]]
        if options.is_height:
            choices += [list(gedi), [name for name in names if plain_name(name) in _HEIGHTS]]
            alike = _HEIGHT_WORDS
        else:
            alike = _BIOMASS_WORDS if _BIOMASS_WORDS.search(target) else re.compile(target)
        choices.append([name for name in names if alike.search(plain_name(name))])
        choices.append([name for name in names if plain_name(name) in _ANY_TARGET])
    found = next((choice for choice in choices if choice), [])
    if len(found) != 1:
        wanted = repr(options.column) if options.column else f"the {options.target}"
        raise LabelError(
            f"Can't tell which column is {wanted}, among {found or offered}. Name it with column=."
        )
    return found[0]


def named_column(names: Sequence[str], wanted: str) -> str:
    """Find the one column that the user means by this name."""
    if len(found := _matches(names, wanted)) != 1:
        raise LabelError(
            f"Can't tell which column is {wanted!r}, among {found or names}. Name one."
        )
    return found[0]


def _matches(names: Sequence[str], wanted: str) -> list[str]:
    """Find the columns with this name: exactly, or else ignoring case and spacing, or units too."""
    forms: tuple[Callable[[str], object], ...] = str, _words, plain_name
    choices = ([name for name in names if form(name) == form(wanted)] for form in forms)
    return next((choice for choice in choices if choice), [])


def id_column(names: Sequence[str]) -> str | None:
    """Find the column that names the plots."""
    return _first_named(names, _IDS)


def crs_column(names: Sequence[str]) -> str | None:
    """Find the column that gives each row's CRS or UTM zone."""
    return _first_named(names, ("epsg", "epsgcode", "srid", "crs", "zone"))


def units_column(name: str, names: Sequence[str]) -> str | None:
    """Find the column that gives each row's units, such as height_units."""
    stems = plain_name(name), ""
    wanted = [stem + word for stem in stems for word in ("unit", "units", "uom")]
    return _first_named(names, wanted)


def _first_named(names: Sequence[str], wanted: Sequence[str]) -> str | None:
    by_name = {plain_name(name): name for name in names}
    return next((by_name[name] for name in wanted if name in by_name), None)


def imperial_columns(names: Sequence[str]) -> list[str]:
    """Find the columns whose names mention feet, inches, acres or pounds."""
    return [name for name in names if _IMPERIAL.search(" ".join(_words(name)))]


def stated_units(name: str, names: Sequence[str]) -> str | None:
    """Read the units from a column's name, or from the layout of the US forest inventory, FIA."""
    from_fia = name.upper() in _FIA_HEIGHTS and _FIA_KEYS & {other.upper() for other in names}
    return units_of(name) or ("ft" if from_fia else None)


def units_of(name: str) -> str | None:
    """Read the units from a column's name, such as "Height (ft)" or "height_cm"."""
    name = name.translate(_BRACKETS)
    bracketed = re.search(r"[(\[]\s*(?:in )?(.+?)\s*[)\]]", name)
    if bracketed and not bracketed[1].isdigit():  # The 98 of rh[98] is not a unit.
        return bracketed[1]
    words = _words(name)
    if len(words) > 1 and metres_in(words[-1]):
        return words[-1]
    return "ft" if re.fullmatch(r".*(h|ht|height)(ft|feet)", "".join(words)) else None


def is_unit(text: str) -> bool:
    return bool(metres_in(text) or _OTHER_UNITS.fullmatch(text))


def plain_name(name: object) -> str:
    """Strip a name of its case, spacing, units and filler words."""
    bare = _words(re.sub(r"\(.*\)|\[.*\]", "", str(name).translate(_BRACKETS)))
    return "".join(w for w in bare if w not in _FILLERS and not metres_in(w))


def _words(name: object) -> list[str]:
    """Split a name into its words, in lower case.

    >>> _words("Canopy Height (ft)"), _words("decimalLatitude")
    (['canopy', 'height', 'ft'], ['decimal', 'latitude'])
    """
    return re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z][a-z])", " ", str(name)).lower())


def decimal_degrees(column: pd.Series, sides: str, certain: bool) -> pd.Series:
    """Convert the cells that hold minutes, seconds or a hemisphere. ``sides`` is "NS" or "EW".

    Unless the column is ``certain`` to hold degrees, 500 012 is a number with a space in it.

    >>> decimal_degrees(pd.Series(["45°30'", "S 8 15 36", "-0 30,0"]), "NS", True).tolist()
    [45.5, -8.26, -0.5]
    """
    converted: dict[object, object] = {}
    for row, cell in _unusual_cells(column).items():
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
        converted[row] = -angle if sign not in ("", "+") or side in ("S", "W") else angle
    return _replaced(column, converted)


def split_units(column: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Return the cells without their units, and the units of those that have any.

    >>> [part.tolist() for part in split_units(pd.Series(["12,5 m", "7", "40' 6\\""]))]
    [['12,5', '7', 40.5], ['m', 'ft']]
    """
    bare: dict[object, object] = {}
    units = {}
    for row, cell in _unusual_cells(column).items():
        if found := _FEET_AND_INCHES.fullmatch(cell.strip()):
            bare[row], units[row] = int(found[1]) + float(found[2].replace(",", ".")) / 12, "ft"
        elif found := _WITH_UNITS.fullmatch(cell.strip()):
            unit = re.sub(f"^{_PRIME}$", "ft", found[2])
            if is_unit(unit):
                bare[row], units[row] = found[1], unit
    return _replaced(column, bare), pd.Series(units, dtype=object)


def _unusual_cells(column: pd.Series) -> pd.Series:
    """Return the cells that hold other characters than those of a plain number."""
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
