"""Grids, and windows of them."""

from xchm.grid.frames import Bounds, Frame, Grid, stretch, transformer
from xchm.grid.reading import located, north_up
from xchm.windows import (
    STRIP,
    TILE,
    Window,
    cuts,
    shifted,
    spans,
    tight_window,
    widen,
    widen_span,
    window_shape,
)

__all__ = [
    "STRIP",
    "TILE",
    "Bounds",
    "Frame",
    "Grid",
    "Window",
    "cuts",
    "located",
    "north_up",
    "shifted",
    "spans",
    "stretch",
    "tight_window",
    "transformer",
    "widen",
    "widen_span",
    "window_shape",
]
