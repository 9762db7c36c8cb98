"""A search's files as one cube, read window by window."""

import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import shapely
from cachetools import LRUCache, cached

from xchm.core.geometry import LONLAT, Area
from xchm.core.grid import Frame
from xchm.core.raster_files import SliceableArray
from xchm.core.windows import STRIP, Window, window_shape
from xchm.imagery.radiometry import Radiometry, mosaic, reflectance
from xchm.imagery.sentinel2 import BANDS
from xchm.imagery.slots import SlotPlan
from xchm.imagery.stac.access import Access
from xchm.imagery.stac.assets import (
    Convert,
    layer_dtype,
    missing_value,
    read_band,
    read_numbers,
    with_raster,
)
from xchm.imagery.stac.items import Scene, outlines
from xchm.imagery.stac.screening import shows_dark_pixels


@dataclass(frozen=True, eq=False, repr=False)
class Archive:
    """``passes`` index ``scenes``, top first; ``extents`` are their rows and columns.

    The scenes in ``presumed`` have the offset by their date alone. Their pixels are looked at when
    they are first read, so that an item that no map needs costs no download.
    """

    scenes: Sequence[Scene]
    acquisitions: Sequence[tuple[int, ...]]
    extents: np.ndarray
    radiometry: Radiometry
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
                self.acquisitions[step],
                self.extents[list(self.acquisitions[step])].tolist(),
                strict=True,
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

    def _coding_of(self, index: int) -> Radiometry:
        if index in self.presumed and shows_dark_pixels(self.scenes[index], self.access):
            return replace(self.radiometry, offset=np.zeros(len(self.scenes)))
        return self.radiometry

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
            values = self.radiometry.follow(band, scenes, list(clouds), guides).astype(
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


class ArchiveLayer(SliceableArray):
    """One of the archive's layers, as a (time, y, x) array that Dask can slice."""

    def __init__(self, archive: Archive, name: str) -> None:
        shape = len(archive.acquisitions), *archive.frame.shape
        super().__init__(partial(_read_steps, archive, name), shape, layer_dtype(name))
        self.archive, self.name = archive, name

    def __dask_tokenize__(self) -> tuple[str, str]:
        return self.archive.token, self.name


def _read_steps(archive: Archive, layer: str, box: tuple[slice, slice, slice]) -> np.ndarray:
    steps, window = box[0], box[1:]
    images = [archive.prepared(layer, step, window) for step in range(steps.start, steps.stop)]
    return images[0][None] if len(images) == 1 else np.stack(images)


def estimate_download(
    archive: Archive, recipe: SlotPlan, tiles: Sequence[tuple[int, Window]]
) -> tuple[np.ndarray, float]:
    """The slots that each tile will fill, and the bytes to fetch for all."""
    frame = archive.frame
    periods = np.array([period for period, _ in tiles])
    boxes = shapely.box(*np.transpose([frame.cut(window).bounds for _, window in tiles]))
    wanted = np.full(len(tiles), True)
    if archive.outline is not None:
        wanted[:] = False
        wanted[shapely.STRtree(boxes).query(archive.outline, "intersects")] = True
        for i in np.flatnonzero(wanted & ~shapely.contains(archive.outline, boxes)):
            boxes[i] = shapely.envelope(shapely.intersection(archive.outline, boxes[i]))
    # Nine points stand for a tile.
    bounds, shares = shapely.bounds(boxes), np.mgrid[1:6:2, 1:6:2].reshape(2, 1, 9) / 6
    x, y = bounds.T[:2, :, None] + shares * (bounds.T[2:] - bounds.T[:2])[:, :, None]
    shapes = _valid_areas(archive)
    slots, readers = np.zeros(len(tiles), int), {}
    for period, ranking in enumerate(recipe.rankings):
        for acquisitions in ranking:
            holes = np.repeat((wanted & (periods == period))[:, None], 9, 1)
            before = holes.sum(1)
            for scene in (
                i for steps in acquisitions for step in steps for i in archive.acquisitions[step]
            ):
                hit = shapely.contains_xy(shapes[scene], x[holes], y[holes])
                readers[scene] = np.unique(holes.nonzero()[0][hit])
                holes[holes] = ~hit
            slots += holes.sum(1) < before
    readers = {scene: found for scene, found in readers.items() if len(found)}
    strips = np.array([window[1].stop - 1 for _, window in tiles]) // STRIP
    return slots, _bytes(archive, recipe.bands, readers, bounds, strips, shapes)


def _valid_areas(archive: Archive) -> list[Any]:
    crs = archive.frame.crs
    shapes = [
        outline if scene.footprint is None else Area(scene.footprint, LONLAT, False).to(crs)
        for scene, outline in zip(archive.scenes, outlines(archive.scenes, crs), strict=True)
    ]
    shapely.prepare(shapes)
    return shapes


def _bytes(
    archive: Archive,
    bands: Sequence[str],
    readers: dict[int, np.ndarray],
    bounds: np.ndarray,
    strips: np.ndarray,
    shapes: Sequence[Any],
) -> float:
    """Whole blocks, once a strip of tiles. The fullest scene gives their size."""
    if not readers:
        return 0.0
    fullest = archive.scenes[max(readers, key=lambda scene: shapes[scene].area)]
    layouts: defaultdict[tuple[float, float], float] = defaultdict(float)
    for band in bands:
        raster = with_raster(archive.access, fullest, band, lambda raster: raster)
        rows, columns = raster.block_shape
        layouts[columns * raster.frame.pixel_width, rows * raster.frame.pixel_height] += (
            raster.block_bytes
        )
    total, rasters = 0.0, outlines(archive.scenes, archive.frame.crs)
    for index, tiles in readers.items():
        west, south, east, north = rasters[index].bounds
        cut = bounds[tiles].clip((west, south) * 2, (east, north) * 2) - (west, north) * 2
        total += sum(
            size * _blocks(cut / (side * 2), strips[tiles]) for side, size in layouts.items()
        )
    return total


def _blocks(bounds: np.ndarray, strips: np.ndarray) -> int:
    """How many unit squares the bounds touch, counted apart in each strip."""
    edges = np.c_[strips, np.floor(bounds[:, :2]), np.ceil(bounds[:, 2:])].astype(int).tolist()
    return len({(s, i, j) for s, a, b, c, d in edges for i in range(a, c) for j in range(b, d)})
