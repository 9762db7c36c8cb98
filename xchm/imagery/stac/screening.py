"""Look into the files where the items leave something open."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import shapely

from xchm.errors import AssetError
from xchm.grid import Window, shifted, window_shape
from xchm.imagery import probe
from xchm.imagery.bands import BANDS
from xchm.imagery.coding import Coding
from xchm.imagery.radiometry import unproven_steps
from xchm.imagery.stac.access import Access
from xchm.imagery.stac.area import LONLAT, Area
from xchm.imagery.stac.layers import read_numbers, with_raster
from xchm.imagery.stac.providers import connection_limit
from xchm.imagery.stac.scenes import Scene


def _each(
    action: Callable[[Any], Any], inputs: Iterable[Any], scenes: Sequence[Scene]
) -> list[Any]:
    limit = min((connection_limit(h) for s in scenes for h in s.hrefs.values()), default=1)
    with ThreadPoolExecutor(limit) as pool:
        return list(pool.map(action, inputs))


def with_frames(
    scenes: Sequence[Scene], access: Access, droppable: Callable[[Scene], bool]
) -> list[Scene]:
    """Read the grid from the headers of items that don't state it."""

    def complete(scene: Scene) -> Scene | None:
        if scene.frames:
            return scene
        try:
            frames = {n: with_raster(access, scene, n, lambda r: r.frame) for n in scene.hrefs}
        except AssetError:
            if droppable(scene):
                return None
            raise
        return replace(scene, frames=frames)

    if all(scene.frames for scene in scenes):
        return list(scenes)
    return [scene for scene in _each(complete, scenes, scenes) if scene and scene.frames]


def unreadable(scenes: Sequence[Scene], access: Access) -> dict[str, AssetError]:
    """The items with a file that is absent, refused, cut short or no raster."""

    def fault(scene: Scene) -> AssetError | None:
        try:
            for layer in scene.hrefs:
                with_raster(access, scene, layer, bool)
        except AssetError as error:
            return error
        return None

    faults = zip(scenes, _each(fault, scenes, scenes), strict=True)
    return {scene.id: error for scene, error in faults if error}


def ambiguous(scenes: Sequence[Scene], steps: list[int], access: Access) -> list[int]:
    """Those of ``steps`` whose pixels don't rule the offset out, anywhere in the item."""

    def sample(turn: int, step: int) -> tuple[int, dict[str, np.ndarray]]:
        scene = scenes[step]
        layers = probe.dark_bands([name for name in BANDS if name in scene.hrefs])
        layers += ["SCL"] * ("SCL" in scene.hrefs)
        return step, {
            layer: read_numbers(access, scene, layer, scene.frame, window)
            for window in _windows(scene)[turn : turn + 1]
            for layer in layers
        }

    def samples(turn: int, wanted: list[int]) -> list[Any]:
        return _each(partial(sample, turn), wanted, scenes)

    none = np.zeros(len(scenes))
    return unproven_steps(
        [partial(samples, turn) for turn in range(9)],
        Coding(1, none, none, {}),
        steps,
        np.array([scene.time for scene in scenes]),
        [[scene.record] for scene in scenes],
    )


def _windows(scene: Scene) -> list[Window]:
    """Within the footprint's bounds, as a swath may cover only a corner of the file."""
    frame = scene.frame
    shape = shapely.box(*frame.bounds)
    if scene.footprint is not None:
        shape = shape.intersection(Area(scene.footprint, LONLAT, False).to(frame.crs)) or shape
    top, bottom, left, right = frame.extent(shape.bounds)
    whole = slice(top, bottom), slice(left, right)
    return [shifted(part, whole) for part in probe.windows(window_shape(whole))]
