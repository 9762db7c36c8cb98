"""From a query to an `Archive`, with what is known about where its pixels come from."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
from dask.base import tokenize

from xchm.core.files import public_name, split_member
from xchm.errors import AssetError, CubeError, list_some, warn
from xchm.imagery.acquisitions import OFFSET, Acquisition, merge_acquisitions
from xchm.imagery.radiometry import Radiometry
from xchm.imagery.sentinel2 import BANDS
from xchm.imagery.stac import items, screening
from xchm.imagery.stac import items as skipping
from xchm.imagery.stac.access import Access, is_remote
from xchm.imagery.stac.archive import Archive
from xchm.imagery.stac.items import (
    FILE_BAD,
    FILE_GONE,
    LACKS_BAND,
    NAMED,
    NO_OFFSET,
    UNREADABLE,
    ItemFault,
    Scene,
    choose_layers,
    read_scene,
)
from xchm.imagery.stac.providers import connection_limit
from xchm.imagery.stac.search import Query


@dataclass(eq=False)
class Selection:
    """Items that are left out stay in ``scenes``, so that they change no date's rank.

    ``count`` includes those without a known grid, which can't stay. ``offsets`` and ``presumed``
    are as in `Archive`, by the items' ids.
    """

    scenes: list[Scene]
    layers: list[str]
    count: int
    skipped: dict[str, ItemFault]
    offsets: dict[str, int] = field(default_factory=dict)
    presumed: set[str] = field(default_factory=set)

    @property
    def used(self) -> list[Scene]:
        return [scene for scene in self.scenes if scene.id not in self.skipped]


def select(query: Query, source: Any, bands: Any, skip: set[str], offset: int | None) -> Selection:
    """Search, and leave out the items that can't be used. Too many of those are refused."""
    if offset not in (None, 0, OFFSET):
        raise CubeError(f"offset= is the digital number to subtract, 0 or {OFFSET}; got {offset}.")
    scenes = _search(query, source)
    layers = choose_layers([scene for scene in scenes if scene.id not in skip], bands)
    scenes, faults = screening.with_frames([scene.only(layers) for scene in scenes], query.access)
    unplaced = [scene for scene in scenes if not scene.frames]
    scenes = items.within([scene for scene in scenes if scene.frames], query.area)
    every = scenes + unplaced
    selection = Selection(scenes, layers, len(every), {})
    for scene in every:
        if scene.id in skip:
            selection.skipped[scene.id] = ItemFault(NAMED)
        elif lacking := [name for name in layers if name not in scene.hrefs]:
            selection.skipped[scene.id] = ItemFault(LACKS_BAND, " ".join(lacking))
    _check_files(selection, every, faults, query.access, skip)
    _settle_offsets(selection, query.access, offset)
    if selection.skipped and skipping.are_too_many(selection.skipped, selection.count, skip):
        raise skipping.refusal(selection.skipped, selection.count, skip)
    return selection


def _search(query: Query, source: Any) -> list[Scene]:
    found = (read_scene(item, base) for item, base in query.items(source))
    scenes: list[Scene] = []
    others: list[Scene] = []
    for scene in found:
        if query.dates.holds(scene.time) and items.touches_footprint(scene, query.area):
            is_sentinel = scene.record.level or scene.hrefs.keys() & BANDS.keys()
            (scenes if is_sentinel else others).append(scene)
    if scenes and others:
        warn(
            f"{len(others)} of the items are no Sentinel-2 imagery, and are not used: "
            f"{list_some((scene.id for scene in others), 3)}."
        )
    return sorted(scenes, key=lambda scene: (scene.time, scene.id))


def _check_files(
    selection: Selection,
    scenes: list[Scene],
    faults: dict[str, AssetError],
    access: Access,
    skip: set[str],
) -> None:
    """``faults`` are those that were met while the items' grids were read."""
    skipped, count = selection.skipped, selection.count
    scenes = [scene for scene in scenes if scene.id not in skipped]
    if UNREADABLE in skip:
        faults = screening.unreadable(scenes, access)
        if faults and len(faults) == len(scenes):
            raise next(iter(faults.values()))
        skipped |= dict.fromkeys(faults, ItemFault(FILE_BAD))
        return
    # In a search too small to spare an item, the answers could only bring an error forward.
    remote = any(is_remote(href) for scene in scenes for href in scene.hrefs.values())
    refusing = bool(skipped) and skipping.are_too_many(skipped, count, skip)
    worth_asking = not remote or refusing or skipping.may_leave_out(1, count)
    suspects = [scene for scene in scenes if worth_asking or scene.id in faults]
    gone = screening.gone_files(suspects, access)
    for scene in suspects:
        if scene.id in gone:
            skipped[scene.id] = ItemFault(FILE_GONE, " ".join(gone[scene.id]))
        elif scene.id in faults:
            raise faults[scene.id]


def _settle_offsets(selection: Selection, access: Access, stated: int | None) -> None:
    """Take each item's from its metadata, else its date, else its pixels, else the user."""
    unknown = []
    for step, scene in enumerate(selection.scenes):
        offset = scene.record.offset
        if offset is None and stated is None:
            offset = scene.record.usual_offset(scene.time)
            if offset:
                selection.presumed.add(scene.id)
        selection.offsets[scene.id] = offset or 0
        if offset is None and stated != 0 and scene.id not in selection.skipped:
            unknown.append(step)
    if unknown:
        for step in screening.ambiguous(selection.scenes, unknown, access):
            name = selection.scenes[step].id
            if stated:
                selection.offsets[name] = stated
            else:
                selection.skipped[name] = ItemFault(NO_OFFSET)


def build_archive(
    selection: Selection, query: Query, crs: Any, resolution: Any
) -> tuple[Archive, list[Acquisition]]:
    scenes, area = selection.scenes, query.area
    offsets = np.array([selection.offsets[scene.id] for scene in scenes], float)
    frame = items.choose_frame(scenes, area, crs, resolution)
    acquisitions = merge_acquisitions(
        np.array([s.time for s in scenes]), [[s.record] for s in scenes]
    )

    def stacking(index: int) -> tuple[float, bool]:
        """Within a baseline, items that need no warping lie on top."""
        return -scenes[index].record.recency, scenes[index].frame.crs != frame.crs

    stacks = [
        tuple(i for i in sorted(found.steps, key=stacking) if scenes[i].id not in selection.skipped)
        for found in acquisitions
    ]
    outline = area.to(frame.crs).buffer(0) if area and area.outlined else None
    hrefs = [href for scene in selection.used for href in scene.hrefs.values()]
    files = [(s.id, str(s.time), sorted(map(_file_facts, s.hrefs.values()))) for s in scenes]
    identity = tokenize(msgspec.json.encode([files, frame]), offsets, outline and outline.wkb)
    return Archive(
        scenes=scenes,
        acquisitions=stacks,
        extents=np.array([frame.extent(o.bounds) for o in items.outlines(scenes, frame.crs)]),
        radiometry=Radiometry(1, np.zeros(len(scenes)), offsets, {}),
        presumed=frozenset(i for i, s in enumerate(scenes) if s.id in selection.presumed),
        frame=frame,
        outline=outline,
        access=query.access,
        connections=_connections(hrefs),
        identity=identity,
        token=tokenize(identity, "\n".join(hrefs)),
    ), acquisitions


def _file_facts(href: str) -> str:
    """A provider gives new pixels a new address, but a local file may be written anew."""
    if not is_remote(href):
        with suppress(OSError, ValueError):  # Reading it will say what is wrong.
            found = Path((split_member(href) or [href])[0]).stat()
            return f"{href} {found.st_size} {found.st_mtime_ns}"
    return public_name(href)


def _connections(hrefs: Sequence[str]) -> int:
    return min((connection_limit(href) for href in hrefs if is_remote(href)), default=1)
