"""Tell from a table's header which columns hold the position and the target."""

import re
from collections.abc import Callable, Sequence

import pandas as pd

from xchm.errors import LabelError
from xchm.reference.gedi import DEFAULT_RH, FILTERS
from xchm.reference.reading import Reading
from xchm.reference.tables import has_numbers
from xchm.reference.units import metres_in

_LONLAT = {"lon", "long", "lng", "longitude"}, {"lat", "latitude"}
_PLANE = {"x", "easting", "east", "xcoord"}, {"y", "northing", "north", "ycoord"}
_SHAPES = {"geometry", "geom", "wkt", "geo"}
_FILLERS = {"coord", "coordinate", "point", "utm", "gps", "wgs84", "decimal", "lowestmode"}
_DEGREES = {"dd", "deg", "degrees"}
_HEIGHTS = {"height", "h", "ht", "chm", "canopyheight", "treeheight", "meanheight", "hmean"}
_COUNTERS = {"", "id", "fid", "objectid", "no", "nr", "number", "plot", "index", "unnamed", "year"}


def _words(name: object) -> list[str]:
    """
    >>> _words("Canopy Height (ft)"), _words("decimalLatitude")
    (['canopy', 'height', 'ft'], ['decimal', 'latitude'])
    """
    return re.findall(r"[^\W_]+", re.sub("(?<=[a-z])(?=[A-Z][a-z])", " ", str(name)).lower())


def plain(name: object) -> str:
    """Without case, spacing or units."""
    bare = _words(re.sub(r"\(.*\)|\[.*\]", "", str(name)))
    return "".join(w for w in bare if w not in _FILLERS | _DEGREES and not metres_in(w))


def units_of(name: str) -> str | None:
    if bracketed := re.search(r"[(\[]\s*(.+?)\s*[)\]]", name):
        return bracketed[1]
    words = _words(name)
    return words[-1] if len(words) > 1 and metres_in(words[-1]) else None


def position_columns(names: Sequence[str], projected: bool = False) -> list[str]:
    """x and y, or one column of shapes, or none."""
    for axes in (_PLANE, _LONLAT) if projected else (_LONLAT, _PLANE):
        x, y = ([name for name in names if plain(name) in axis] for axis in axes)
        if x and y:
            return [x[0], y[0]]
    return [name for name in names if plain(name) in _SHAPES][:1]


def is_longitude(name: str) -> bool:
    return plain(name) in _LONLAT[0]


def relative_height(name: str) -> int | None:
    """The percentile, if this is one of GEDI's heights."""
    found = re.fullmatch(r"rh(100|\d\d?)", plain(name))
    return int(found[1]) if found else None


def _matches(names: Sequence[str], wanted: str) -> list[str]:
    """The columns that are most like it: as typed, but for case and spacing, or but for units."""
    ways: tuple[Callable[[str], object], ...] = str, _words, plain
    choices = ([name for name in names if way(name) == way(wanted)] for way in ways)
    return next((choice for choice in choices if choice), [])


def named_column(names: Sequence[str], wanted: str) -> str:
    if len(found := _matches(names, wanted)) != 1:
        raise LabelError(
            f"Can't tell which column is {wanted!r}, among {found or names}. Name one."
        )
    return found[0]


def value_column(table: pd.DataFrame, reading: Reading) -> str:
    names = [str(name) for name in table.columns]
    if reading.column is not None:
        choices = [_matches(names, reading.column)]
    else:
        choices = [[name for name in names if plain(name) == plain(reading.target)]]
        if reading.target == "height":
            rh = DEFAULT_RH if reading.rh is None else reading.rh
            choices.append([name for name in names if relative_height(name) == rh])
            choices.append([name for name in names if plain(name) in _HEIGHTS])
        choices.append(
            [n for n, (_, c) in zip(names, table.items(), strict=True) if _measures(n, c)]
        )
    found = next((choice for choice in choices if choice), [])
    if len(found) != 1:
        wanted = repr(reading.column) if reading.column else f"the {reading.target}"
        raise LabelError(
            f"Can't tell which column is {wanted}, among {found or names}. Name it with column=."
        )
    if reading.rh is not None and relative_height(found[0]) not in (None, reading.rh):
        raise LabelError(f"rh{reading.rh} is wanted, and the table has {found[0]}. Pass its rh=.")
    return found[0]


def _measures(name: str, column: pd.Series) -> bool:
    positions = set().union(*_LONLAT, *_PLANE, _SHAPES)
    last = [word for word in _words(name) if not word.isdigit()][-1:] or [""]
    apart = plain(name) in positions or name.lower() in FILTERS or last[0] in _COUNTERS
    return not apart and has_numbers(column)
