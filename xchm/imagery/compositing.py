"""Fill a slot from a cube's stored values, reading each of them once and without the GIL."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numba import from_dtype, types
from numba.extending import register_jitable

from xchm.core.jit import kernel
from xchm.imagery import radiometry as rules
from xchm.imagery.radiometry import Radiometry

# Numba's cache follows this file alone: after changing these rules, touch it.
_is_missing, _is_ordinary, _sample_stride = map(
    register_jitable, (rules.is_missing, rules.is_ordinary, rules.sample_stride)
)
_BRIGHTEST = np.float32(np.iinfo(np.int16).max)
_CLOSED = 255  # In place of a count of bands: the pixel is filled, or not wanted.
_TAKEN_AS_THEY_ARE = tuple(map(np.dtype, ("uint16", "int16", "float32", "float64")))

_MASK = types.uint8[:, ::1]


def fill_slot(
    filled: np.ndarray,
    bands: Sequence[str],
    acquisitions: Sequence[tuple[int, ...]],
    read: Callable[[str, int], np.ndarray],
    radiometry: Radiometry | None,
    wanted: Any = True,
) -> np.ndarray:
    """Write each wanted pixel's best observation into int16 zeros (band, y, x).

    ``read`` gives a band's values at a time step, already decoded if there is no ``coding``.
    Values are reflectance × 10,000. Negative reflectance is raised to one digital number, as
    some providers have already done. Nothing is read that can fill no hole.
    """
    found = np.full(filled.shape[1:], np.where(wanted, np.uint8(0), np.uint8(_CLOSED)))
    lit, holes = np.zeros_like(found), int(np.count_nonzero(found == 0))
    for steps in acquisitions:
        valid = holes
        for i, band in enumerate(bands):
            awaited, valid = valid, 0
            for step in steps:
                if valid < awaited:
                    valid += _lay(
                        read(band, step), radiometry, band, step, filled[i], found, lit, i
                    )
        holes = _compiled(_settle, _any_rows(np.int16, 3), _MASK, _MASK)(filled, found, lit)
    return filled


def _lay(
    values: np.ndarray, radiometry: Radiometry | None, band: str, step: int, *state: Any
) -> int:
    terms = np.array(
        radiometry.terms(values.dtype, band, step) if radiometry else (1, 0, np.nan, 0, 0)
    )
    usable = values if values.dtype in _TAKEN_AS_THEY_ARE else values.astype(np.float64)
    # Twice as many fit in a vector, and they are exact where nothing is scaled.
    if terms[0] == 1 and (usable.itemsize == 2 or (usable.itemsize == 4 and not radiometry)):
        terms = terms.astype(np.float32)
    laid, odd = _layer_for(usable.dtype, terms.dtype)(usable, terms, bool(radiometry), *state)
    if odd and radiometry:
        radiometry.decode(values, band, step)  # It refuses values that can't be right.
    return laid


def _lay_band(
    values: np.ndarray,
    terms: np.ndarray,
    coded: bool,
    filled: np.ndarray,
    found: np.ndarray,
    lit: np.ndarray,
    band: int,
) -> tuple[int, bool]:
    """Give the band to the pixels that have ``found`` just those before it, and count them.

    Also say whether the median of `Radiometry.decode`'s sample may be out of the ordinary.
    """
    gain, undo, nodata, least, offset = terms[0], terms[1], terms[2], terms[3], terms[4]
    real, stride, one = terms.dtype.type, _sample_stride(values.shape), np.float32(1)
    # Values between these are neither missing nor clipped.
    low = np.float32((0.75 + offset - undo) / gain)
    high = np.float32((_BRIGHTEST + offset - undo) / gain)
    laid = known = ordinary = 0
    for y in range(len(values)):
        # These copy nothing in a window of a C array, and let the loops be vectorised.
        row, into = np.ascontiguousarray(values[y]), np.ascontiguousarray(filled[y])
        counts, lights, plain, taken = found[y], lit[y], np.int32(0), np.int32(0)
        for x in range(len(row)):
            rough = np.float32(row[x])
            within = (low <= rough) & (rough <= high) & (rough != np.float32(nodata))
            plain = np.int32(plain + (within & (counts[x] == band)))
        if plain == len(row):  # As most rows are, and three times as fast.
            for x in range(len(row)):
                into[x] = np.int32(np.rint(real(row[x]) * gain + undo - offset))
            for x in range(len(row)):
                counts[x], lights[x] = band + 1, 1
            taken = plain
        else:
            for x in range(len(row)):
                value = real(row[x])
                number = value * gain + undo
                missing = np.isnan(number) | (coded & _is_missing(number, value, nodata, least))
                take = (counts[x] == band) & ~missing
                number -= offset
                into[x] |= np.int32(np.rint(min(max(one, number), _BRIGHTEST))) * take
                lights[x] |= take & (number != 0)
                counts[x] += take
                taken = np.int32(taken + take)
        laid += int(taken)
        if coded and y % stride == 0:
            for x in range(0, len(row), stride):
                number = real(row[x]) * gain + undo
                if not (np.isnan(number) or _is_missing(number, row[x], nodata, least)):
                    known += 1
                    ordinary += _is_ordinary(number - offset, offset, gain)
    return laid, known > 0 and 2 * ordinary <= known


def _settle(filled: np.ndarray, found: np.ndarray, lit: np.ndarray) -> int:
    """Close the pixels that have all bands, not all of them zero. Empty and count the others."""
    holes = 0
    for y in range(found.shape[0]):
        for x in range(found.shape[1]):
            if found[y, x] == len(filled) and lit[y, x]:
                found[y, x] = _CLOSED
            elif found[y, x] != _CLOSED:
                for band in range(found[y, x]):
                    filled[band, y, x] = 0
                found[y, x] = lit[y, x] = 0
                holes += 1
    return holes


@cache
def _layer_for(values: np.dtype, terms: np.dtype) -> Callable[..., Any]:
    given = _any_rows(values, 2, readonly=True), from_dtype(terms)[::1], types.boolean
    return _compiled(_lay_band, *given, _any_rows(np.int16, 2), _MASK, _MASK, types.uint8)


@cache
def _compiled(function: Callable[..., Any], *arguments: Any) -> Callable[..., Any]:
    """Once for all strides, where Numba would compile a whole array and a window apart."""
    compiled = kernel(function)
    compiled.compile(arguments)
    compiled.disable_compile()
    return compiled


def _any_rows(dtype: Any, dimensions: int, readonly: bool = False) -> Any:
    return types.Array(from_dtype(np.dtype(dtype)), dimensions, "A", readonly)
