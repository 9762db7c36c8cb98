"""Rows and columns: tiles, halos and the chunks under them."""

from __future__ import annotations

import numpy as np

Window = tuple[slice, slice]

TILE = 512
# Tiles are mapped in strips this many pixels wide, so that neighbours share downloads.
STRIP = 3072


def window_shape(window: Window) -> tuple[int, int]:
    return window[0].stop - window[0].start, window[1].stop - window[1].start


def spans(size: int, step: int) -> list[slice]:
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def widen(window: Window, margin: int, shape: tuple[int, ...]) -> tuple[Window, Window]:
    """`widen_span` along both axes."""
    rows, columns = widen_span(window[0], margin, shape[0]), widen_span(window[1], margin, shape[1])
    return (rows[0], columns[0]), (rows[1], columns[1])


def widen_span(span: slice, margin: int, size: int) -> tuple[slice, slice]:
    """The span with a margin, clipped to ``size``, and the span's place inside that.

    >>> widen_span(slice(5, 8), 2, 9)
    (slice(3, 9, None), slice(2, 5, None))
    """
    start = max(span.start - margin, 0)
    return slice(start, min(span.stop + margin, size)), slice(span.start - start, span.stop - start)


def cuts(edges: np.ndarray, span: slice) -> list[tuple[int, slice, slice]]:
    """Each chunk that ``span`` touches, the part of that chunk, and the part of the span."""
    found = []
    first, last = np.searchsorted(edges, span.start, "right") - 1, np.searchsorted(edges, span.stop)
    for chunk in range(first, last):
        edge = int(edges[chunk])
        low, high = max(span.start, edge), min(span.stop, int(edges[chunk + 1]))
        if low < high:
            inside = slice(low - span.start, high - span.start)
            found.append((chunk, slice(low - edge, high - edge), inside))
    return found


def tight_window(mask: np.ndarray) -> Window:
    """The smallest that holds every true pixel; there must be one."""
    rows, columns = (np.flatnonzero(mask.any(axis)).tolist() for axis in (1, 0))
    return slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)


def shifted(part: Window, window: Window) -> Window:
    """From a part of ``window`` to the same pixels of what ``window`` was cut from."""
    rows, columns = (
        slice(outer.start + inner.start, outer.start + inner.stop)
        for inner, outer in zip(part, window, strict=True)
    )
    return rows, columns
