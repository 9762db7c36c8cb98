"""Windows of rows and columns: tiles, their margins, and the chunks under them."""

import numpy as np

Window = tuple[slice, slice]

TILE = 512
# Tiles are mapped in strips this many pixels wide, so that neighbours share downloads.
STRIP = 3072


def window_shape(window: Window) -> tuple[int, int]:
    return window[0].stop - window[0].start, window[1].stop - window[1].start


def spans(size: int, step: int) -> list[slice]:
    """Cut an axis into slices of ``step`` pixels. The last may be shorter."""
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def widen(window: Window, margin: int, shape: tuple[int, ...]) -> tuple[Window, Window]:
    """Add a margin to a window. Give the wider window, and the place of the original in it."""
    rows, columns = widen_span(window[0], margin, shape[0]), widen_span(window[1], margin, shape[1])
    return (rows[0], columns[0]), (rows[1], columns[1])


def widen_span(span: slice, margin: int, size: int) -> tuple[slice, slice]:
    """Add a margin to a span, within ``size``. Give it, and the place of the original in it.

    >>> widen_span(slice(5, 8), 2, 9)
    (slice(3, 9, None), slice(2, 5, None))
    """
    start = max(span.start - margin, 0)
    return slice(start, min(span.stop + margin, size)), slice(span.start - start, span.stop - start)


def cuts(edges: np.ndarray, span: slice) -> list[tuple[int, slice, slice]]:
    """Give each chunk that ``span`` touches, with their overlap in the chunk and in the span."""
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
    """Give the smallest window that holds every true pixel. There must be at least one."""
    rows, columns = (np.flatnonzero(mask.any(axis)).tolist() for axis in (1, 0))
    return slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)


def shifted(part: Window, window: Window) -> Window:
    """Convert a part of ``window`` to the rows and columns of the whole raster."""
    rows, columns = (
        slice(outer.start + inner.start, outer.start + inner.stop)
        for inner, outer in zip(part, window, strict=True)
    )
    return rows, columns
