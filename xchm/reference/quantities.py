"""Convert the units of labels, and find the numbers that cannot be measurements."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from xchm.errors import LabelError, warn
from xchm.reference.labels import LabelOptions

_LENGTHS = {
    r"m|met(re|er)s?": 1.0,
    r"dm|decimet(re|er)s?": 0.1,
    r"cm|centimet(re|er)s?": 0.01,
    r"mm|millimet(re|er)s?": 0.001,
    r"(international|intl)?(ft|foot|feet)": 0.3048,
    r"(us|survey|ussurvey)(ft|foot|feet)|(ft|foot|feet)us": 1200 / 3937,
}
# Untagged nodata such as -9999 and ±3.4e38 would otherwise be averaged in.
_LOWEST, _HIGHEST = -999, 1e30
_LOWEST_CANOPY, TALLEST_TREE = -10, 120  # In metres.
_OUTLIER_SHARE, _OUTLIER_COUNT = 0.01, 4  # More impossible heights than this are refused.
_LOWEST_CODE, _MOST_CODES = 99, 8  # Codes are numbers that stand for water, snow or no data.
_NINES = 999, 9999, 99999, 999999
_LARGE_CODES = *_NINES, 32767, 65534, 65535
_NEVER_NEGATIVE = re.compile("biomass|agb|volume|stock|carbon|cover|basal|density", re.IGNORECASE)
COVARIATE = "covariate"  # The target of rasters that are not labels, such as a DEM.


@dataclass(frozen=True)
class UnitConverter:
    """Converts a reference's raw values into ``units``, and drops the impossible ones."""

    units: str | None
    factor: float
    options: LabelOptions
    _reported: set[float] = field(default_factory=set, compare=False)

    @classmethod
    def of(cls, declared: str | None, options: LabelOptions, crs: Any = None) -> UnitConverter:
        """Choose the conversion. Heights become metres, and other targets keep their units.

        The raw values are in the user's ``units=``, or else in the declared units, or else in
        metres.
        """
        if not options.is_height:
            return cls(options.units or declared, 1.0, options)
        asks_for_metres = metres_in(options.units) == 1 and metres_in(declared)
        stated = declared if asks_for_metres else options.units or declared
        if stated is None and crs and crs.is_projected and not metres_only(crs):
            raise LabelError(
                f"The reference's CRS counts in {crs.axis_info[0].unit_name}, and it doesn't say "
                "what its heights are in. Pass units='ft' or units='m'."
            )
        if (factor := metres_in(stated or "m")) is None:
            raise LabelError(
                f"Heights can't be in {stated!r}. Pass units='m', 'cm' or 'ft', or name another "
                "quantity with target=."
            )
        return cls("m", factor, options)

    def without_codes(self, raw: np.ndarray, quiet: bool = False) -> np.ndarray:
        """Put NaN in place of the codes for water, snow or no data, and warn once of each."""
        if self.options.target == COVARIATE:
            return raw
        raw = without_nodata(raw)
        if self.options.is_height:
            codes = _height_codes(raw, self.factor)
        else:
            codes = _missing_codes(raw, bool(_NEVER_NEGATIVE.search(self.options.target)))
        if not (quiet or self._reported.issuperset(codes)):
            self._reported.update(codes)
            warn(
                f"The reference holds {', '.join(f'{code:g}' for code in codes)}, which can't be "
                f"its {self.options.target}. xchm takes that for a code, as for water, snow or no "
                "data, and gives no label there."
            )
        return np.where(np.isin(raw, codes), np.nan, raw) if codes else raw

    def __call__(self, raw: np.ndarray) -> np.ndarray:
        """Convert values. Nodata and a few impossible heights become NaN; many are refused."""
        values = (without_nodata(raw) * self.factor).astype(np.float32)
        if not self.options.is_height:
            return values
        impossible = (values < _LOWEST_CANOPY) | (values > TALLEST_TREE)
        share = _OUTLIER_SHARE if self.options.ceiling is None else 0.25
        known = np.count_nonzero(np.isfinite(values))
        if np.count_nonzero(impossible) > max(share * known, min(_OUTLIER_COUNT, known / 2)):
            raise LabelError(
                f"The reference runs from {np.nanmin(values):.4g} to {np.nanmax(values):.4g}, "
                "which is implausible for canopy height in metres. If it is elevation, subtract "
                "the terrain; if it has untagged nodata or many outliers, mask them or pass "
                "ceiling=; if it is in other units or another quantity, pass units= or target=."
            )
        values[impossible] = np.nan
        return values


def without_nodata(raw: np.ndarray) -> np.ndarray:
    """Put NaN in place of values so extreme that they must be nodata without a tag."""
    known = (raw > _LOWEST) & (raw < _HIGHEST)
    return raw if known.all() else np.where(known, raw, np.nan)


def _height_codes(raw: np.ndarray, factor: float) -> list[float]:
    """Find the few whole numbers that lie apart from the heights, as GLAD's 101 to 103 do.

    Elevations and centimetres leave no such gap. They are kept, so that they are refused later.
    """
    below = _frequent_integers(raw[raw * factor <= -0.3])
    if factor != 1 or {-1, -2, -3} <= set(below):  # These may be noise around the ground.
        below = [code for code in below if code in (-9, -99) and factor > 0.3]
    near = raw[raw * factor >= _LOWEST_CODE - 9]
    above = _frequent_integers(near)
    if above and (above[0] * factor < _LOWEST_CODE or len(np.unique(near)) > 4 * _MOST_CODES):
        above = []
    if any(code > 255 and code not in _LARGE_CODES for code in above):
        above = []
    return [code for codes in (below, above) if len(codes) <= _MOST_CODES for code in codes]


def _missing_codes(raw: np.ndarray, never_negative: bool) -> list[float]:
    """Find the codes for missing values, such as -99 and 9999, in a target other than height."""
    negative = raw[raw < 0]
    codes = _frequent_integers(negative)
    if not (len(codes) <= 3 if never_negative else np.isin(negative, (-9, -99)).all()):
        codes = [code for code in codes if code == -99 and never_negative]
    if np.fmax.reduce(raw, None, initial=0) >= _NINES[0] and (high := np.isin(raw, _NINES)).any():
        others = np.fmax.reduce(raw[~high], initial=0)
        codes += [code for code in _frequent_integers(raw[high]) if code > 3 * others > 0]
    return codes


def _frequent_integers(values: np.ndarray) -> list[float]:
    """Find the whole numbers that are more frequent than the fractions around them."""
    rounded = np.rint(values)
    numbers, groups, sizes = np.unique(rounded, return_inverse=True, return_counts=True)
    exact = np.bincount(groups[values == rounded], minlength=len(numbers))
    return numbers[2 * exact > sizes].tolist()


def metres_in(units: str | None) -> float | None:
    """Return the size of a unit in metres, or None if it is not a length.

    >>> metres_in("Centimeters"), metres_in("t/ha")
    (0.01, None)
    """
    name = re.sub(r"[\s_.-]", "", str(units)).lower()
    return next((size for pattern, size in _LENGTHS.items() if re.fullmatch(pattern, name)), None)


def metres_only(crs: Any) -> bool:
    """Say whether a CRS is projected, and counts in metres."""
    return bool(crs.is_projected and crs.axis_info[0].unit_conversion_factor == 1)


def vertical_units(crs: Any) -> str | None:
    """Return the unit of a CRS's vertical axis, if it has one."""
    upward = [axis for axis in getattr(crs, "axis_info", ()) if axis.direction == "up"]
    return upward[0].unit_name if upward else None


def check_units(units: Iterable[str | None], expected: str | None, owner: str) -> None:
    """Refuse references whose units differ from those of the map or the model."""
    if (found := common_units(units)) and expected not in (None, found):
        raise LabelError(f"The reference is in {found}, and the {owner} in {expected}. Convert it.")


def common_units(units: Iterable[str | None]) -> str | None:
    """Return the one unit that all references share, and refuse a mixture."""
    distinct = {"m" if metres_in(name) == 1 else name.strip() for name in units if name}
    if len(distinct) > 1:
        raise LabelError(f"The references are in {sorted(distinct)}. Convert them to one unit.")
    return distinct.pop() if distinct else None
