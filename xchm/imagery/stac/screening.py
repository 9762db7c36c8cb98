"""Check the files for what the items do not say: their grid, their condition and their offset."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from threading import Condition
from typing import Any

import numpy as np
import shapely
from cachetools import LRUCache, cached

from xchm.core.display import progress_bar
from xchm.core.geometry import LONLAT, Area
from xchm.core.parallel import waiting_pool
from xchm.core.remote import TransferError
from xchm.core.windows import Window, shifted, window_shape
from xchm.errors import AssetError, warn
from xchm.imagery.radiometry import Radiometry, dark_bands, sample_windows, unproven_steps
from xchm.imagery.sentinel2 import BANDS
from xchm.imagery.stac.access import Access, is_remote
from xchm.imagery.stac.assets import OutageError, read_numbers, with_raster
from xchm.imagery.stac.items import Scene
from xchm.imagery.stac.providers import connection_limit

_CHECKING_CONNECTIONS = 64  # Each answer is one byte, so the time goes into waiting.
_MOST_UNANSWERED = 3


def with_frames(
    scenes: Sequence[Scene], access: Access
) -> tuple[list[Scene], dict[str, AssetError]]:
    """Read the grid from the files of items that don't state it. Also give the errors, by id."""
    faults = {}

    def complete(scene: Scene) -> Scene:
        if scene.frames:
            return scene
        frames = {}
        for layer in scene.hrefs:
            try:
                frames[layer] = with_raster(access, scene, layer, lambda raster: raster.frame)
            except OutageError:
                raise
            except AssetError as error:
                faults[scene.id] = error
        return replace(scene, frames=frames)

    if all(scene.frames for scene in scenes):
        return list(scenes), {}
    return _map_in_threads(complete, scenes, scenes), faults


def gone_files(scenes: Sequence[Scene], access: Access) -> dict[str, list[str]]:
    """Find the layers whose file does not exist, by their item's id.

    An item that gives no clear answer stays in: reading it will try again, perhaps on a worker
    that can reach it. After a few such items the check ends, so that an outage costs one wait.
    """
    unanswered: list[TransferError] = []

    def check(scene: Scene) -> list[str]:
        try:
            return access.gone(scene.hrefs) if len(unanswered) < _MOST_UNANSWERED else []
        except TransferError as error:
            unanswered.append(error)
            return []

    remote = any(is_remote(href) for scene in scenes for href in scene.hrefs.values())
    with waiting_pool("check", _CHECKING_CONNECTIONS if remote else 1, wait=False) as pool:
        answers = pool.map(check, scenes)
        found = list(progress_bar("Checking files", answers, total=len(scenes), delay=2))
    if unanswered:
        warn(
            f"Some of the items' files could not be checked ({unanswered[0]}). Those items stay "
            "in the cube, and reading one will fail if the fault lasts."
        )
    return {scene.id: layers for scene, layers in zip(scenes, found, strict=True) if layers}


def unreadable(scenes: Sequence[Scene], access: Access) -> dict[str, AssetError]:
    """Find the items with a file that is absent, refused, cut short or no raster."""

    def fault(scene: Scene) -> AssetError | None:
        try:
            for layer in scene.hrefs:
                with_raster(access, scene, layer, bool)
        except OutageError:
            raise
        except AssetError as error:
            return error
        return None

    faults = zip(scenes, _map_in_threads(fault, scenes, scenes), strict=True)
    return {scene.id: error for scene, error in faults if error}


@cached(LRUCache(4096), key=lambda scene, access: (access.nonce, scene.id), condition=Condition())
def shows_dark_pixels(scene: Scene, access: Access) -> bool:
    """Say whether the item's pixels rule the offset out. Each process looks once."""
    return not ambiguous([scene], [0], access)


def ambiguous(scenes: Sequence[Scene], steps: list[int], access: Access) -> list[int]:
    """Give those of ``steps`` whose pixels don't rule the offset out, anywhere in the item."""

    def sample(turn: int, step: int) -> tuple[int, dict[str, np.ndarray]]:
        scene = scenes[step]
        layers = dark_bands([name for name in BANDS if name in scene.hrefs])
        if "SCL" in scene.hrefs:
            layers.append("SCL")
        return step, {
            layer: read_numbers(access, scene, layer, scene.frame, window)
            for window in _sample_windows_of(scene)[turn : turn + 1]
            for layer in layers
        }

    def samples(turn: int, wanted: list[int]) -> list[Any]:
        return _map_in_threads(partial(sample, turn), wanted, scenes)

    zeros = np.zeros(len(scenes))
    return unproven_steps(
        [partial(samples, turn) for turn in range(9)],
        Radiometry(1, zeros, zeros, {}),
        steps,
        np.array([scene.time for scene in scenes]),
        [[scene.metadata] for scene in scenes],
    )


def _sample_windows_of(scene: Scene) -> list[Window]:
    """Give windows within the footprint's bounds. A swath may cover only a corner of the file."""
    frame = scene.frame
    shape = shapely.box(*frame.bounds)
    if scene.footprint is not None:
        shape = shape.intersection(Area(scene.footprint, LONLAT, False).to(frame.crs)) or shape
    top, bottom, left, right = frame.extent(shape.bounds)
    whole = slice(top, bottom), slice(left, right)
    return [shifted(part, whole) for part in sample_windows(window_shape(whole))]


def _map_in_threads(
    action: Callable[[Any], Any], inputs: Iterable[Any], scenes: Sequence[Scene]
) -> list[Any]:
    """Apply ``action`` with as many threads as the scenes' providers allow."""
    limit = min((connection_limit(h) for s in scenes for h in s.hrefs.values()), default=1)
    with waiting_pool("screen", limit) as pool:
        return list(pool.map(action, inputs))
