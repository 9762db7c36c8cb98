"""Estimate from the items' footprints what a map will read."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import shapely

from xchm.grid import STRIP, Window
from xchm.imagery.slots import Recipe
from xchm.imagery.stac.archive import Archive
from xchm.imagery.stac.area import LONLAT, Area
from xchm.imagery.stac.layers import with_raster
from xchm.imagery.stac.layout import outlines


def survey(
    archive: Archive, recipe: Recipe, tiles: Sequence[tuple[int, Window]]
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
        for passes in ranking:
            holes = np.repeat((wanted & (periods == period))[:, None], 9, 1)
            before = holes.sum(1)
            for scene in (i for steps in passes for step in steps for i in archive.passes[step]):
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
