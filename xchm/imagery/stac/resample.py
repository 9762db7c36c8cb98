"""Put a file's pixels on a window of the cube. No result depends on the window."""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import numpy as np

from xchm.grid import Frame, Window, spans, transformer, window_shape

Read = Callable[[Window], np.ndarray]

# Between UTM zones, interpolating over 32 px of 10 m is off by under a centimetre.
_LATTICE = 32
_TIE = 1e-6  # A centre on an edge takes the pixel after it, whatever the rounding.
_STRIP_PIXELS = 2**22


def nearest(read: Read, source: Frame, target: Frame, window: Window, fill: float) -> np.ndarray:
    """Each pixel takes the one under its centre, or ``fill`` outside the file."""
    if source.crs != target.crs:
        return _warp(read, source, target, window, fill)
    indices = source.locate(*target.centres(*(np.arange(s.start, s.stop) for s in window)))
    rows, columns = (np.floor(axis + _TIE).astype(np.intp) for axis in indices)
    inside = [
        slice(*np.searchsorted(a, (0, n)))
        for a, n in zip((rows, columns), source.shape, strict=True)
    ]
    shape = len(rows), len(columns)
    rows, columns = rows[inside[0]], columns[inside[1]]
    if not (rows.size and columns.size):
        return _blank(shape, fill)
    values = read((slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)))
    for axis, index, same in (
        (1, columns, source.pixel_width == target.pixel_width),
        (0, rows, source.pixel_height == target.pixel_height),
    ):
        if not same:
            values = values.take(index - index[0], axis, mode="clip")
    if values.shape == shape:
        return values
    padded = np.full(shape, fill, values.dtype)
    padded[*inside] = values
    return padded


def _blank(shape: tuple[int, int], fill: float) -> np.ndarray:
    return np.full(shape, fill, np.float32 if np.isnan(fill) else np.uint8)


def average(read: Read, source: Frame, target: Frame, window: Window, factor: int) -> np.ndarray:
    """The mean of the valid pixels at ``factor``² points in each pixel, to a whole number."""
    fine = target.refined(factor)
    height, width = window_shape(window)
    columns = slice(window[1].start * factor, window[1].stop * factor)
    strips = []
    for strip in spans(height, max(_STRIP_PIXELS // (width * factor**2), 1)):
        rows = slice(*((window[0].start + edge) * factor for edge in (strip.start, strip.stop)))
        values = nearest(read, source, fine, (rows, columns), np.nan)
        values = values.reshape(-1, factor, width, factor)
        sums, counts = np.nansum(values, 1).sum(2), np.isfinite(values).sum(1).sum(2)
        strips.append(np.rint(sums / np.where(counts, counts, np.nan)).astype(np.float32))
    return np.concatenate(strips)


def _warp(read: Read, source: Frame, target: Frame, window: Window, fill: float) -> np.ndarray:
    first = [span.start // _LATTICE for span in window]
    last = [(span.stop - 1) // _LATTICE + 1 for span in window]
    rows, columns = source.locate(*_lattice(target, source.crs, *first, *last))
    shape = window_shape(window)
    under = [
        slice(int(np.clip(axis.min(), 0, size)), int(np.clip(axis.max() + 2, 0, size)))
        for axis, size in zip((rows, columns), source.shape, strict=True)
    ]
    if any(span.start == span.stop for span in under):
        return _blank(shape, fill)
    values = np.ascontiguousarray(read((under[0], under[1])))
    warped = np.full(shape, fill, values.dtype)
    corner = under[0].start, under[1].start
    _compiled()(values, corner, rows, columns, *(s.start % _LATTICE for s in window), warped)
    return warped


@lru_cache(64)
def _lattice(target: Frame, crs: str, top: int, left: int, bottom: int, right: int) -> Any:
    """Every 32nd centre of the cube, counted from its corner, in the file's CRS."""
    rows, columns = np.mgrid[top : bottom + 1, left : right + 1] * _LATTICE
    return transformer(target.crs, crs).transform(*target.centres(rows, columns))


@cache
def _compiled() -> Callable[..., None]:
    from xchm.compiled import kernel

    return kernel(_gather)


def _gather(
    values: np.ndarray,
    corner: tuple[int, int],
    rows: np.ndarray,
    columns: np.ndarray,
    top: int,
    left: int,
    warped: np.ndarray,
) -> None:
    for y in range(warped.shape[0]):
        i, down = (y + top) // _LATTICE, (y + top) % _LATTICE / _LATTICE
        along = rows[i] + down * (rows[i + 1] - rows[i]) + _TIE
        across = columns[i] + down * (columns[i + 1] - columns[i]) + _TIE
        for x in range(warped.shape[1]):
            j, right = (x + left) // _LATTICE, (x + left) % _LATTICE / _LATTICE
            row = along[j] + right * (along[j + 1] - along[j])
            column = across[j] + right * (across[j + 1] - across[j])
            if row >= corner[0] and column >= corner[1]:
                r, c = int(row) - corner[0], int(column) - corner[1]
                if r < values.shape[0] and c < values.shape[1]:
                    warped[y, x] = values[r, c]
