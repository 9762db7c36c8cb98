"""A search's files as one cube, read window by window."""

import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import shapely
from cachetools import LRUCache, cached

from xchm.grid import Frame, Window, window_shape
from xchm.imagery.bands import BANDS
from xchm.imagery.coding import Coding, mosaic, reflectance
from xchm.imagery.stac.access import Access
from xchm.imagery.stac.layers import Convert, layer_dtype, missing_value, read_band, read_numbers
from xchm.imagery.stac.scenes import Scene
from xchm.imagery.stac.screening import shows_dark_pixels


@dataclass(frozen=True, eq=False, repr=False)
class Archive:
    """``passes`` index ``scenes``, top first; ``extents`` are their rows and columns.

    The scenes in ``presumed`` have the offset by their date alone. Their pixels are looked at when
    they are first read, so that an item that no map needs costs no download.
    """

    scenes: Sequence[Scene]
    passes: Sequence[tuple[int, ...]]
    extents: np.ndarray
    coding: Coding
    presumed: frozenset[int]
    frame: Frame
    outline: Any
    access: Access
    connections: int  # 1 for local files, where threads would only compete.
    identity: str  # What decides the pixels, skipped items aside.
    token: str

    def __dask_tokenize__(self) -> str:
        return self.token

    def under(self, step: int, window: Window) -> list[int]:
        """The pass's scenes that reach into the window."""
        rows, columns = window
        return [
            index
            for index, (top, bottom, left, right) in zip(
                self.passes[step], self.extents[list(self.passes[step])].tolist(), strict=True
            )
            if top < rows.stop
            and rows.start < bottom
            and left < columns.stop
            and columns.start < right
        ]

    def inside(self, window: Window) -> bool | np.ndarray:
        """The pixels in the user's geometry, or one answer for all."""
        frame = self.frame.cut(window)
        bits = self.outline is None or _rasterise(self.token, frame, self.outline)
        if isinstance(bits, bool):
            return bits
        return np.unpackbits(bits, axis=1, count=frame.shape[1]).view(bool)

    def numbers(
        self, band: str, step: int, window: Window, scale: Convert = np.asarray
    ) -> np.ndarray:
        """Reflectance times 10,000, NaN where missing, before the geometry's mask."""
        if not (scenes := self.under(step, window)):
            return np.full(window_shape(window), np.nan, np.float32)

        def read(index: int) -> np.ndarray:
            steps = partial(self._coding_of(index).decode, band=band, step=index), scale
            return read_band(self.access, self.scenes[index], band, self.frame, window, steps)

        return read(scenes[0]) if len(scenes) == 1 else mosaic(map(read, scenes))

    def _coding_of(self, index: int) -> Coding:
        if index in self.presumed and shows_dark_pixels(self.scenes[index], self.access):
            return replace(self.coding, offset=np.zeros(len(self.scenes)))
        return self.coding

    def prepared(self, layer: str, step: int, window: Window) -> np.ndarray:
        inside, scenes = self.inside(window), self.under(step, window)
        blank = np.nan if layer in BANDS else missing_value(layer)
        if not scenes or inside is False:
            return np.full(window_shape(window), blank, layer_dtype(layer))
        if layer in BANDS:
            values = self.numbers(layer, step, window, reflectance)
        else:
            band = next(name for name in BANDS if name in self.scenes[scenes[0]].hrefs)
            clouds, guides = (self._each(name, scenes, window) for name in (layer, band))
            values = self.coding.follow(band, scenes, list(clouds), guides).astype(
                layer_dtype(layer)
            )
        if inside is not True:
            values[np.logical_not(inside)] = blank
        return values

    def _each(self, layer: str, scenes: list[int], window: Window) -> Iterator[np.ndarray]:
        return (
            read_numbers(self.access, self.scenes[i], layer, self.frame, window) for i in scenes
        )


@cached(LRUCache(128), key=lambda *arguments: arguments[:2], condition=threading.Condition())
def _rasterise(token: str, frame: Frame, outline: Any) -> bool | np.ndarray:
    """A pixel is in if the outline comes within half a pixel of its centre. Bits are packed."""
    box = shapely.box(*frame.bounds)
    near = box.buffer(2 * frame.pixel_width, join_style="mitre")
    piece = outline.intersection(near).buffer(0.499 * frame.pixel_width)
    if piece.is_empty or piece.covers(box):
        return not piece.is_empty
    shapely.prepare(piece)
    rows, columns = np.ogrid[: frame.shape[0], : frame.shape[1]]
    return np.packbits(shapely.contains_xy(piece, *frame.centres(rows, columns)), axis=1)


class Layer:
    """One of the archive's layers as an array that Dask can slice."""

    ndim = 3

    def __init__(self, archive: Archive, name: str) -> None:
        self.archive, self.name = archive, name
        self.shape, self.dtype = (len(archive.passes), *archive.frame.shape), layer_dtype(name)

    def __dask_tokenize__(self) -> tuple[str, str]:
        return self.archive.token, self.name

    def __getitem__(self, key: Any) -> np.ndarray:
        """Dask merges a user's indexing into this call, so a small cut reads little."""
        key = np.index_exp[key]
        axes = [index for index in key if index is not None]
        axes += [slice(None)] * (3 - len(axes))
        picked = [np.arange(size)[index] for size, index in zip(self.shape, axes, strict=True)]
        if not all(np.size(axis) for axis in picked):
            return np.broadcast_to(self.dtype.type(0), self.shape)[key]
        steps, rows, columns = (slice(int(a.min()), int(a.max()) + 1) for a in picked)
        dates = [
            self.archive.prepared(self.name, step, (rows, columns))
            for step in range(steps.start, steps.stop)
        ]
        within = (
            slice(None, None, index.step) if isinstance(index, slice) else axis - axis.min()
            for index, axis in zip(axes, picked, strict=True)
        )
        values = dates[0][None] if len(dates) == 1 else np.stack(dates)
        return values[tuple(index if index is None else next(within) for index in key)]
