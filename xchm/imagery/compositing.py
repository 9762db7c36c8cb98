"""Composite the acquisitions of a slot. The kernels read each value once, and release the GIL."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numba import from_dtype, types
from numba.extending import register_jitable

from xchm.core.jit import kernel
from xchm.imagery.radiometry import Radiometry, is_missing, is_ordinary, sample_stride

Array = np.ndarray

# The kernels call these.
register_jitable(is_missing)
register_jitable(is_ordinary)
register_jitable(sample_stride)

_BRIGHTEST = np.float32(np.iinfo(np.int16).max)
_CLOSED = 255  # Replaces the count of bands where a pixel is complete, or is not wanted.
_DECODED = 1, 0, np.nan, 0, 0  # The `Radiometry.terms` that change nothing.
_KERNEL_DTYPES = tuple(map(np.dtype, ("uint16", "int16", "float32", "float64")))
_MASK = types.uint8[:, ::1]


def fill_slot(
    filled: Array,
    bands: Sequence[str],
    acquisitions: Sequence[tuple[int, ...]],
    read: Callable[[str, int], Array],
    radiometry: Radiometry | None,
    wanted: Any = True,
) -> Array:
    """Write each wanted pixel's best observation into ``filled``, int16 zeros (band, y, x).

    ``read`` gives a band's values at a time step, already decoded if ``radiometry`` is None. The
    result is reflectance × 10,000. Negative reflectance is raised to one digital number, as some
    providers have already done. An image that can fill no gap is not read.
    """
    counts = np.full(filled.shape[1:], np.where(wanted, np.uint8(0), np.uint8(_CLOSED)))
    nonzero, gaps = np.zeros_like(counts), int(np.count_nonzero(counts == 0))
    close = _compiled(_close_complete_pixels, _strided_array(np.int16, 3), _MASK, _MASK)
    for steps in acquisitions:
        valid = gaps
        for i, band in enumerate(bands):
            expected, valid = valid, 0
            for step in steps:
                if valid < expected:
                    state = filled[i], counts, nonzero, i
                    valid += _add_band(read(band, step), radiometry, band, step, *state)
        gaps = close(filled, counts, nonzero)
    return filled


def _add_band(
    values: Array, radiometry: Radiometry | None, band: str, step: int, *state: Any
) -> int:
    """Add one image of one band to the composite, and count the pixels that took it."""
    terms = np.array(radiometry.terms(values.dtype, band, step) if radiometry else _DECODED)
    usable = values if values.dtype in _KERNEL_DTYPES else values.astype(np.float64)
    # float32 is exact where nothing is scaled, and twice as many values fit in a SIMD vector.
    if terms[0] == 1 and (usable.itemsize == 2 or (usable.itemsize == 4 and not radiometry)):
        terms = terms.astype(np.float32)
    add = _add_band_for(usable.dtype, terms.dtype)
    added, suspect = add(usable, terms, bool(radiometry), *state)
    if suspect and radiometry:
        radiometry.decode(values, band, step)  # It refuses values that can't be right.
    return added


def _add_band_kernel(
    values: Array, terms: Array, raw: bool, filled: Array, counts: Array, nonzero: Array, band: int
) -> tuple[int, bool]:
    """Write the band into the pixels that have exactly the bands before it, and count them.

    ``counts`` holds the number of bands that each pixel has. ``nonzero`` marks the pixels in which
    some band is not zero. Also say whether `Radiometry.decode` may refuse the image's median.
    """
    gain, undo, nodata, least, offset = terms[0], terms[1], terms[2], terms[3], terms[4]
    real, stride, one = terms.dtype.type, sample_stride(values.shape), np.float32(1)
    # Values between these are neither missing nor clipped.
    low = np.float32((0.75 + offset - undo) / gain)
    high = np.float32((_BRIGHTEST + offset - undo) / gain)
    added = known = ordinary = 0
    for y in range(len(values)):
        # These copy nothing in a window of a C array, and let the loops be vectorised.
        row, into = np.ascontiguousarray(values[y]), np.ascontiguousarray(filled[y])
        row_counts, row_nonzero, regular, taken = counts[y], nonzero[y], np.int32(0), np.int32(0)
        for x in range(len(row)):
            rough = np.float32(row[x])
            within = (low <= rough) & (rough <= high) & (rough != np.float32(nodata))
            regular = np.int32(regular + (within & (row_counts[x] == band)))
        if regular == len(row):  # Most rows are, and this branch is three times as fast.
            for x in range(len(row)):
                into[x] = np.int32(np.rint(real(row[x]) * gain + undo - offset))
            for x in range(len(row)):
                row_counts[x], row_nonzero[x] = band + 1, 1
            taken = regular
        else:
            for x in range(len(row)):
                value = real(row[x])
                number = value * gain + undo
                missing = np.isnan(number) | (raw & is_missing(number, value, nodata, least))
                take = (row_counts[x] == band) & ~missing
                number -= offset
                into[x] |= np.int32(np.rint(min(max(one, number), _BRIGHTEST))) * take
                row_nonzero[x] |= take & (number != 0)
                row_counts[x] += take
                taken = np.int32(taken + take)
        added += int(taken)
        if raw and y % stride == 0:
            for x in range(0, len(row), stride):
                number = real(row[x]) * gain + undo
                if not (np.isnan(number) or is_missing(number, row[x], nodata, least)):
                    known += 1
                    ordinary += is_ordinary(number - offset, offset, gain)
    return added, known > 0 and 2 * ordinary <= known


def _close_complete_pixels(filled: Array, counts: Array, nonzero: Array) -> int:
    """Close the pixels that have all bands, not all of them zero. Empty and count the others."""
    gaps = 0
    for y in range(counts.shape[0]):
        for x in range(counts.shape[1]):
            if counts[y, x] == len(filled) and nonzero[y, x]:
                counts[y, x] = _CLOSED
            elif counts[y, x] != _CLOSED:
                for band in range(counts[y, x]):
                    filled[band, y, x] = 0
                counts[y, x] = nonzero[y, x] = 0
                gaps += 1
    return gaps


@cache
def _add_band_for(values: np.dtype, terms: np.dtype) -> Callable[..., Any]:
    """Give `_add_band_kernel` compiled for these two dtypes."""
    given = _strided_array(values, 2, readonly=True), from_dtype(terms)[::1], types.boolean
    state = _strided_array(np.int16, 2), _MASK, _MASK, types.uint8
    return _compiled(_add_band_kernel, *given, *state)


@cache
def _compiled(function: Callable[..., Any], *arguments: Any) -> Callable[..., Any]:
    """Compile once for all strides. Numba would compile a whole array and a window separately."""
    compiled = kernel(function)
    compiled.compile(arguments)
    compiled.disable_compile()
    return compiled


def _strided_array(dtype: Any, dimensions: int, readonly: bool = False) -> Any:
    return types.Array(from_dtype(np.dtype(dtype)), dimensions, "A", readonly)
