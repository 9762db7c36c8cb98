"""Read and filter GEDI shots, from L2A granules (releases 1 to 3) or from exported tables."""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from xchm.core.display import notice
from xchm.core.files import open_file, public_name
from xchm.core.grid import Grid
from xchm.core.remote import redact
from xchm.errors import LabelError
from xchm.reference.labels import LabelOptions, Labels, has_format
from xchm.reference.points import Points, on_grid, pixel_positions, point_labels
from xchm.reference.quantities import UnitConverter
from xchm.reference.spreadsheets import to_numbers

_DEFAULT_RH = 98
_FLAGS = ("l2a_quality_flag_rel3", "quality_flag")
_FILTERS = (*_FLAGS, "degrade_flag", "sensitivity", "beam", "solar_elevation")
_BEAMS = {f"BEAM{number:04b}" for number in (0, 1, 2, 3, 5, 6, 8, 11)}
_FIRST_POWER_BEAM = 0b0101
# Exporters add prefixes, and shapefiles cut names to ten letters. R drops vowels instead.
_FLAG = r"(f|fl|fla|flag)?"
_ALIASES = {
    "l2a_quality_flag_rel3": r"l2aqualityflagrel3",
    "quality_flag": rf"(l2a?)?(quali?t?y?|qlty){_FLAG}",
    "product_flag": rf"(l2b|l4[ac]?)(quali?t?y?|qlty){_FLAG}(rel3)?",
    "degrade_flag": rf"(degraded?|dgrd){_FLAG}",
    "sensitivity": r"(beam)?(sensitivity?|snstvty?|sens)",
    "beam": r"beam(name|id|type|number)?",
    "solar_elevation": r"solarelev(ation)?|slrlvt",
}
_SHOT_NUMBER = r"shot(num|numbe|number|id)|shtnmb"
_NUMBER_OF_WORD = {"true": 1, "t": 1, "yes": 1, "false": 0, "f": 0, "no": 0}
_NUMBER_OF_WORD |= {"coverage": 0, "full": _FIRST_POWER_BEAM, "power": _FIRST_POWER_BEAM}
_NUMBER_OF_WORD |= {beam.lower(): int(beam[4:], 2) for beam in _BEAMS}
_PROFILE_LENGTH = 101  # A shot has this many heights, from RH0 to RH100.


class GediSource:
    """The label source for GEDI L2A granules."""

    options = "rh", "sensitivity", "power_beams", "night"

    def accepts(self, part: Any, options: LabelOptions) -> bool:
        return has_format(part, (".h5", ".hdf5"), "h5py")

    def read(self, parts: Sequence[Any], grid: Grid, options: LabelOptions) -> Labels:
        beams = (beam for part in parts for beam in read_granule(part, options, grid))
        return point_labels(beams, grid, options)


def read_granule(source: Any, options: LabelOptions, grid: Grid) -> Iterator[Points]:
    """Yield each beam's good shots. Heights fill most of the file, so only the grid's are read."""
    try:
        import h5py
    except ImportError:
        raise LabelError(
            "GEDI granules need the package h5py, which has no build for Python 3.15 yet. Install "
            "xchm under Python 3.14, or pass the shots as a table."
        ) from None

    path = getattr(source, "filename", source)
    if not options.is_height:
        raise LabelError(f"GEDI L2A holds heights, not {options.target}. Leave target= out.")
    try:
        opened = nullcontext(path) if Path(path).is_file() else open_file(path)
        with opened as file, h5py.File(file) as granule:
            beams = [beam for name, beam in granule.items() if name in _BEAMS and "rh" in beam]
            if not beams:
                raise KeyError("no BEAM group has rh")
            for beam in beams:
                yield _read_beam(beam, options, grid)
    except (OSError, KeyError) as error:
        raise LabelError(
            f"Can't read {public_name(path)} as GEDI L2A ({redact(error)}). Pass a whole GEDI02_A "
            "granule, or a subset with its rh, quality flags and lowest mode's position."
        ) from None


def _read_beam(beam: Any, options: LabelOptions, grid: Grid) -> Points:
    from pyproj import CRS

    fields = {name: beam[name][:] for name in _FILTERS if name in beam}
    if not fields.keys() & _FLAGS:
        raise KeyError("it has no quality flag")
    x, y, crs = beam["lon_lowestmode"][:], beam["lat_lowestmode"][:], CRS(4326)
    good = good_shots(fields, options) & (np.abs(y) <= 90)
    rh, heights = wanted_rh(options), np.full(len(x), np.nan)
    wanted = np.flatnonzero(good & on_grid(*pixel_positions(x, y, crs, grid), grid))
    if len(wanted):
        rows = slice(wanted[0], wanted[-1] + 1)
        heights[rows] = beam["rh"][rows, rh]
    converter = UnitConverter.of("m", replace(options, units=None))
    return Points(x[good], y[good], heights[good], crs, converter, rh)


def wanted_rh(options: LabelOptions) -> int:
    return _DEFAULT_RH if options.rh is None else int(options.rh)


def good_shots(fields: Mapping[str, np.ndarray], options: LabelOptions) -> Any:
    """Mark the shots that pass the quality filters, using whichever fields the shots have."""
    for keyword, field in ("power_beams", "beam"), ("night", "solar_elevation"):
        if getattr(options, keyword) and field not in fields:
            raise LabelError(f"{keyword}=True needs the shots' {field}, which the reference lacks.")
    good = next((fields[flag] == 1 for flag in _FLAGS if flag in fields), np.True_)
    if "product_flag" in fields and not (options.is_height and fields.keys() & _FLAGS):
        good = good & (fields["product_flag"] == 1)
    good = good & (fields.get("degrade_flag", 0) == 0)
    sensitivity = fields.get("sensitivity", 1)
    good = good & (sensitivity >= options.sensitivity) & (sensitivity <= 1)
    if options.power_beams:
        good = good & (fields["beam"] >= _FIRST_POWER_BEAM)
    return good & (fields["solar_elevation"] < 0) if options.night else good


def good_rows(table: pd.DataFrame, options: LabelOptions, has_rh: bool) -> Any:
    """Mark a table's good shots. A table that is not GEDI's is kept whole, whatever its columns."""
    bare_names = {name: _bare_name(name) for name in table.columns}
    found = {
        field: name
        for field, alias in _ALIASES.items()
        for name in reversed(bare_names)
        if re.fullmatch(alias, bare_names[name])
    }
    numbered = any(re.fullmatch(_SHOT_NUMBER, key) for key in bare_names.values())
    has_filters = {"degrade_flag", "sensitivity"} & found.keys() and len(found) > 1
    if not (has_rh or numbered or has_filters):
        return np.True_
    if not options.power_beams:
        found.pop("beam", None)
    cells = table[list(found.values())].apply(_spelled_as_numbers)
    good = good_shots(dict(zip(found, to_numbers(cells, found.values()), strict=True)), options)
    if found:
        passed, names = np.count_nonzero(good), ", ".join(found.values())
        notice(f"{passed:,} of {len(table):,} GEDI shots pass the filters: {names}.")
    return good


def _spelled_as_numbers(column: pd.Series) -> pd.Series:
    """Replace words such as "true" and "BEAM0101" with the numbers that a granule holds."""
    if pd.api.types.is_numeric_dtype(column):
        return column.astype(float)
    cells = [_NUMBER_OF_WORD.get(str(cell).strip().lower(), cell) for cell in column.tolist()]
    return pd.Series(cells, column.index, object)


def percentiles(names: Sequence[str]) -> dict[str, int]:
    """Find the columns that hold GEDI's relative heights, and the percentile of each.

    >>> percentiles(["rh_p98", "RH[050]", "age"]), percentiles(["rh_1", "rh_99", "rh_101"])
    ({'rh_p98': 98, 'RH[050]': 50}, {'rh_1': 0, 'rh_99': 98, 'rh_101': 100})
    """
    pattern = re.compile(r"(?:rh|rel(?:ative)?height)(?:p|pct|perc|percentile)?(\d{1,3})")
    found = {name: int(m[1]) for name in names if (m := pattern.fullmatch(_bare_name(name)))}
    first = 1 if _PROFILE_LENGTH in found.values() else 0  # R and MATLAB count from 1.
    return {name: n - first for name, n in found.items() if 0 <= n - first < _PROFILE_LENGTH}


def with_profile_height(table: pd.DataFrame, rh: int) -> pd.DataFrame:
    """Add a column such as rh98, if the table holds each shot's whole profile in one cell."""

    def height(cell: Any) -> Any:
        profile = re.findall(r"[^\s,;()[\]{}]+", cell) if isinstance(cell, str) else cell
        return profile[rh] if np.ndim(profile) == 1 and len(profile) == _PROFILE_LENGTH else None

    name = next((name for name in table.columns if _bare_name(name) == "rh"), None)
    if name is None or rh in percentiles(list(table.columns)).values():
        return table
    heights = pd.Series([height(cell) for cell in table[name]], table.index, object)
    return table.assign(**{f"rh{rh}": heights}) if heights.notna().any() else table


def _bare_name(name: str) -> str:
    """Strip a column's name of case, punctuation, units and its group in the granule."""
    bare = re.sub(r"^(gedi|geolocation)|[\W_]m\W?$", "", name.lower().rpartition("/")[2])
    return re.sub(r"[\W_]", "", bare)
