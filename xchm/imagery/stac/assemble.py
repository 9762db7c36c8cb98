"""From a query to an `Archive`, with what is known about where its pixels come from."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from dask.base import tokenize

from xchm.errors import CubeError
from xchm.files import public_name
from xchm.imagery.bands import BANDS
from xchm.imagery.coding import Coding
from xchm.imagery.metadata import OFFSET
from xchm.imagery.passes import Pass, merge_passes
from xchm.imagery.stac import layout, screening
from xchm.imagery.stac.access import Access, is_remote
from xchm.imagery.stac.archive import Archive
from xchm.imagery.stac.providers import connection_limit
from xchm.imagery.stac.scenes import Scene, choose_layers, read_scene
from xchm.imagery.stac.search import Query

UNREADABLE, AMBIGUOUS = "unreadable", "ambiguous"


@dataclass(frozen=True, eq=False)
class Selection:
    """Skipped items stay in ``scenes``, so that skipping one changes no date's rank."""

    scenes: list[Scene]
    layers: list[str]
    skipped: set[str]

    @property
    def used(self) -> list[Scene]:
        return [scene for scene in self.scenes if scene.id not in self.skipped]


def select(query: Query, source: Any, bands: Any, skip: set[str]) -> Selection:
    found = (read_scene(item, base) for item, base in query.items(source))
    scenes = [
        scene
        for scene in found
        if scene.hrefs.keys() & BANDS.keys()
        and query.dates.holds(scene.time)
        and layout.touches_footprint(scene, query.area)
    ]
    scenes.sort(key=lambda scene: (scene.time, scene.id))
    skipped = skip & {scene.id for scene in scenes}
    layers = choose_layers([scene for scene in scenes if scene.id not in skipped], bands)
    scenes = [scene.only(layers) for scene in scenes]
    framed = screening.with_frames(
        scenes, query.access, lambda scene: UNREADABLE in skip or scene.id in skip
    )
    skipped |= {scene.id for scene in scenes} - {scene.id for scene in framed}
    selection = Selection(layout.within(framed, query.area), layers, skipped)
    if UNREADABLE in skip:
        faults = screening.unreadable(selection.used, query.access)
        if faults and len(faults) == len(selection.used):
            raise next(iter(faults.values()))
        selection = replace(selection, skipped=skipped | faults.keys())
    return selection


def settle_offsets(
    selection: Selection, access: Access, offset: int | None, skip: set[str]
) -> tuple[Selection, np.ndarray]:
    """From each item's metadata, else its pixels, else ``offset``."""
    if offset not in (None, 0, OFFSET):
        raise CubeError(f"offset= is the digital number to subtract, 0 or {OFFSET}; got {offset}.")
    scenes = selection.scenes
    offsets = np.array([scene.record.offset or 0 for scene in scenes], float)
    unknown = [
        i for i, s in enumerate(scenes) if s.record.offset is None and s.id not in selection.skipped
    ]
    if unknown and offset != 0 and (unproven := screening.ambiguous(scenes, unknown, access)):
        names = [scenes[i].id for i in unproven]
        if offset:
            offsets[unproven] = offset
        elif AMBIGUOUS in skip:
            selection = replace(selection, skipped=selection.skipped | set(names))
        else:
            raise CubeError(
                f"Can't tell whether the pixels carry Sentinel-2's +{OFFSET} offset in "
                f"{len(names)} of {len(scenes)} items ({', '.join(names[:3])}): their metadata "
                f"doesn't say, and they show nothing dark. Leave them out with skip={AMBIGUOUS!r}, "
                f"or pass offset=0 or offset={OFFSET} for them."
            )
    return selection, offsets


def build_archive(
    selection: Selection, offsets: np.ndarray, query: Query, crs: Any, resolution: Any
) -> tuple[Archive, list[Pass]]:
    scenes, area = selection.scenes, query.area
    frame = layout.choose_frame(scenes, area, crs, resolution)
    passes = merge_passes(np.array([s.time for s in scenes]), [[s.record] for s in scenes])

    def stacking(index: int) -> tuple[float, bool]:
        """Within a baseline, items that need no warping lie on top."""
        return -scenes[index].record.recency, scenes[index].frame.crs != frame.crs

    stacks = [
        tuple(i for i in sorted(found.steps, key=stacking) if scenes[i].id not in selection.skipped)
        for found in passes
    ]
    outline = area.to(frame.crs).buffer(0) if area and area.outlined else None
    hrefs = [href for scene in selection.used for href in scene.hrefs.values()]
    files = [(s.id, str(s.time), sorted(map(_file_facts, s.hrefs.values()))) for s in scenes]
    identity = tokenize(msgspec.json.encode([files, frame]), offsets, outline and outline.wkb)
    return Archive(
        scenes=scenes,
        passes=stacks,
        extents=np.array([frame.extent(o.bounds) for o in layout.outlines(scenes, frame.crs)]),
        coding=Coding(1, np.zeros(len(scenes)), offsets, {}),
        frame=frame,
        outline=outline,
        access=query.access,
        connections=_connections(hrefs),
        identity=identity,
        token=tokenize(identity, "\n".join(hrefs)),
    ), passes


def _file_facts(href: str) -> str:
    """A provider gives new pixels a new address, but a local file may be written anew."""
    if not is_remote(href):
        with suppress(OSError, ValueError):  # Reading it will say what is wrong.
            found = Path(href).stat()
            return f"{href} {found.st_size} {found.st_mtime_ns}"
    return public_name(href)


def _connections(hrefs: Sequence[str]) -> int:
    return min((connection_limit(href) for href in hrefs if is_remote(href)), default=1)
