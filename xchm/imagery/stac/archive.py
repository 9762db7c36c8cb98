"""Read the files of a search as one cube, window by window, and estimate the download."""

import threading
from collections import defaultdict
from collections.abc import Sequence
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
from xchm.imagery.stac import assets
from xchm.imagery.stac.access import Access
from xchm.imagery.stac.assets import Convert, layer_dtype, missing_value
from xchm.imagery.stac.items import Scene, outlines
from xchm.imagery.stac.selection import shows_dark_pixels


@dataclass(frozen=True, eq=False, repr=False)
class Archive:
    """The scenes that a search found, on one grid.

    ``acquisitions`` holds the indices of each time step's scenes, with the top scene first.
    ``extents`` holds the rows and columns that each scene covers.

    For the scenes in ``presumed``, only the date suggests an offset. Their pixels are checked when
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
    identity: str  # A hash of what decides the pixels, apart from which items are skipped.
    token: str  # A hash for Dask, which also covers the files in use and their signatures.

    def __dask_tokenize__(self) -> str:
        return self.token

    def scenes_in(self, step: int, window: Window) -> list[int]:
        """Give the scenes of a time step that reach into the window."""
        rows, columns = window
        scenes, found = list(self.acquisitions[step]), []
        extents = self.extents[scenes].tolist()
        for index, (top, bottom, left, right) in zip(scenes, extents, strict=True):
            in_rows = top < rows.stop and rows.start < bottom
            if in_rows and left < columns.stop and columns.start < right:
                found.append(index)
        return found

    def inside(self, window: Window) -> bool | np.ndarray:
        """Say which pixels are in the user's geometry, or give one answer for all of them."""
        frame = self.frame.cut(window)
        bits = True if self.outline is None else _rasterise(self.token, frame, self.outline)
        if isinstance(bits, bool):
            return bits
        return np.unpackbits(bits, axis=1, count=frame.shape[1]).view(bool)

    def decoded(
        self, band: str, step: int, window: Window, scale: Convert = np.asarray
    ) -> np.ndarray:
        """Give reflectance times 10,000, with NaN where missing. The geometry is not applied."""
        if not (scenes := self.scenes_in(step, window)):
            return np.full(window_shape(window), np.nan, np.float32)

        def read(index: int) -> np.ndarray:
            steps = partial(self._radiometry_of(index).decode, band=band, step=index), scale
            scene = self.scenes[index]
            return assets.read_band(self.access, scene, band, self.frame, window, steps)

        return read(scenes[0]) if len(scenes) == 1 else mosaic(map(read, scenes))

    def _radiometry_of(self, index: int) -> Radiometry:
        if index in self.presumed and shows_dark_pixels(self.scenes[index], self.access):
            return replace(self.radiometry, offset=np.zeros(len(self.scenes)))
        return self.radiometry

    def prepared(self, layer: str, step: int, window: Window) -> np.ndarray:
        """Give a window of a layer as the user's cube shows it, masked by the geometry."""
        inside, scenes = self.inside(window), self.scenes_in(step, window)
        blank = np.nan if layer in BANDS else missing_value(layer)
        if not scenes or inside is False:
            return np.full(window_shape(window), blank, layer_dtype(layer))
        if layer in BANDS:
            values = self.decoded(layer, step, window, reflectance)
        else:
            band = next(name for name in BANDS if name in self.scenes[scenes[0]].hrefs)
            read = partial(assets.read_numbers, self.access, frame=self.frame, window=window)
            clouds = [read(self.scenes[i], layer) for i in scenes]
            guides = (read(self.scenes[i], band) for i in scenes)
            values = self.radiometry.mosaic_clouds(band, scenes, clouds, guides)
            values = values.astype(layer_dtype(layer))
        if inside is not True:
            values[np.logical_not(inside)] = blank
        return values


@cached(LRUCache(128), key=lambda *arguments: arguments[:2], condition=threading.Condition())
def _rasterise(token: str, frame: Frame, outline: Any) -> bool | np.ndarray:
    """Mark the pixels whose centre is within half a pixel of the outline, one bit for each."""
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
    archive: Archive, plan: SlotPlan, tiles: Sequence[tuple[int, Window]]
) -> tuple[np.ndarray, float]:
    """Estimate how many slots each tile will fill, and how many bytes all tiles will fetch."""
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
    for period, ranking in enumerate(plan.rankings):
        for acquisitions in ranking:
            gaps = np.repeat((wanted & (periods == period))[:, None], 9, 1)
            before = gaps.sum(1)
            steps = (step for acquisition in acquisitions for step in acquisition)
            for scene in (i for step in steps for i in archive.acquisitions[step]):
                hit = shapely.contains_xy(shapes[scene], x[gaps], y[gaps])
                readers[scene] = np.unique(gaps.nonzero()[0][hit])
                gaps[gaps] = ~hit
            slots += gaps.sum(1) < before
    strips = np.array([window[1].stop - 1 for _, window in tiles]) // STRIP
    parts = {scene: (bounds[rows], strips[rows]) for scene, rows in readers.items() if len(rows)}
    return slots, _download_bytes(archive, plan.bands, parts, shapes)


def _valid_areas(archive: Archive) -> list[Any]:
    crs = archive.frame.crs
    shapes = [
        outline if scene.footprint is None else Area(scene.footprint, LONLAT, False).to(crs)
        for scene, outline in zip(archive.scenes, outlines(archive.scenes, crs), strict=True)
    ]
    shapely.prepare(shapes)
    return shapes


def _download_bytes(
    archive: Archive, bands: Sequence[str], parts: dict[int, Any], shapes: Sequence[Any]
) -> float:
    """Add up the blocks that each strip of tiles needs. The fullest scene gives their size.

    ``parts`` has the bounds and the strips of the tiles that read each scene.
    """
    if not parts:
        return 0.0
    fullest = archive.scenes[max(parts, key=lambda scene: shapes[scene].area)]
    layouts: defaultdict[tuple[float, float], float] = defaultdict(float)
    for band in bands:
        raster = assets.with_raster(archive.access, fullest, band, lambda raster: raster)
        rows, columns = raster.block_shape
        metres = columns * raster.frame.pixel_width, rows * raster.frame.pixel_height
        layouts[metres] += raster.block_bytes
    total, rasters = 0.0, outlines(archive.scenes, archive.frame.crs)
    for index, (bounds, strips) in parts.items():
        west, south, east, north = rasters[index].bounds
        cut = bounds.clip((west, south) * 2, (east, north) * 2) - (west, north) * 2
        for sides, size in layouts.items():
            total += size * _count_blocks(cut / (sides * 2), strips)
    return total


def _count_blocks(bounds: np.ndarray, strips: np.ndarray) -> int:
    """Count the unit squares that the bounds touch, separately in each strip."""
    edges = np.c_[strips, np.floor(bounds[:, :2]), np.ceil(bounds[:, 2:])].astype(int).tolist()
    return len({(s, i, j) for s, a, b, c, d in edges for i in range(a, c) for j in range(b, d)})
