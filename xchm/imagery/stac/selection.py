"""Select the items and layers of a cube, and explain why any item is left out.

The files are checked for what the items do not say: their grid, their condition and their offset.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from threading import Condition
from typing import Any, NamedTuple

import numpy as np
import shapely
from cachetools import LRUCache, cached

from xchm.core.display import progress_bar
from xchm.core.geometry import LONLAT, Area, unwrap
from xchm.core.parallel import waiting_pool
from xchm.core.remote import TransferError
from xchm.core.windows import Window, shifted, window_shape
from xchm.errors import AssetError, CubeError, list_some, warn
from xchm.imagery.acquisitions import OFFSET
from xchm.imagery.radiometry import Radiometry, dark_bands, sample_windows, unproven_steps
from xchm.imagery.sentinel2 import BANDS, CLOUD_LAYERS, standard_name
from xchm.imagery.stac.access import Access, is_remote
from xchm.imagery.stac.assets import OutageError, read_numbers, with_raster
from xchm.imagery.stac.items import Scene, outlines, read_scene
from xchm.imagery.stac.providers import connection_limit
from xchm.imagery.stac.search import Query

UNREADABLE, AMBIGUOUS = "unreadable", "ambiguous"
# These shares of the items may be left out. More suggests a fault in the search itself.
MOST_OF_ONE_CAUSE, MOST_IN_ALL = 0.05, 0.1
_CHECKING_CONNECTIONS = 64  # Each answer is one byte, so the time goes into waiting.
_MOST_UNANSWERED = 3
_GAPS = " Earth Search's sentinel-2-c1-l2a has gaps in 2016-2019 and 2022; try sentinel-2-l2a."


class Cause(NamedTuple):
    """A reason to leave an item out. With ``skip=keyword``, any number of items may have it."""

    text: str
    keyword: str
    other_fix: str = ""


LACKS_BAND = Cause("a band is not listed", UNREADABLE, "leave the band out of bands=")
FILE_GONE = Cause("a file is gone", UNREADABLE)
FILE_BAD = Cause("a file is gone, refused or damaged", UNREADABLE)
NO_OFFSET = Cause("the offset can't be told", AMBIGUOUS, "state it with offset=0 or offset=1000")
NAMED = Cause("named in skip=", "")


class ItemFault(NamedTuple):
    """Why one item is left out. ``detail`` names the layers concerned."""

    cause: Cause
    detail: str = ""


@dataclass(eq=False)
class Selection:
    """The items and layers that a search keeps.

    Skipped items stay in ``scenes``, so that they change the rank of no date. Items without a known
    grid can't stay, but ``count`` includes them. ``skip`` is the user's argument. ``skipped`` is by
    the items' ids, as are ``offsets`` and ``presumed``, which are otherwise as in `Archive`.
    """

    scenes: list[Scene]
    layers: list[str]
    count: int
    skip: set[str]
    skipped: dict[str, ItemFault] = field(default_factory=dict)
    offsets: dict[str, int] = field(default_factory=dict)
    presumed: set[str] = field(default_factory=set)

    @property
    def used(self) -> list[Scene]:
        return [scene for scene in self.scenes if scene.id not in self.skipped]

    @property
    def unasked(self) -> dict[str, ItemFault]:
        """Give the faults that ``skip=`` does not cover."""
        return {n: f for n, f in self.skipped.items() if not {n, f.cause.keyword} & self.skip}

    def lacks_too_many(self) -> bool:
        """Say whether more items are left out than is allowed without ``skip=``."""
        if not self.skipped:
            return False
        counts = Counter(fault.cause for fault in self.unasked.values())
        in_all, of_one_cause = counts.total(), max(counts.values(), default=0)
        return not may_leave_out(of_one_cause, self.count) or in_all >= MOST_IN_ALL * self.count


def select(query: Query, source: Any, bands: Any, skip: set[str], offset: int | None) -> Selection:
    """Search, and leave out the items that can't be used. Too many of those are refused."""
    if offset not in (None, 0, OFFSET):
        raise CubeError(f"offset= is the digital number to subtract, 0 or {OFFSET}; got {offset}.")
    scenes = _search(query, source)
    layers = choose_layers([scene for scene in scenes if scene.id not in skip], bands)
    scenes, faults = with_frames([scene.only(layers) for scene in scenes], query.access)
    without_grid = [scene for scene in scenes if not scene.frames]
    scenes = within([scene for scene in scenes if scene.frames], query.area)
    every = scenes + without_grid
    selection = Selection(scenes, layers, len(every), skip)
    for scene in every:
        if scene.id in skip:
            selection.skipped[scene.id] = ItemFault(NAMED)
        elif lacking := [name for name in layers if name not in scene.hrefs]:
            selection.skipped[scene.id] = ItemFault(LACKS_BAND, " ".join(lacking))
    _check_files(selection, every, faults, query.access)
    _infer_offsets(selection, query.access, offset)
    if selection.lacks_too_many():
        raise _too_many_error(selection)
    if not selection.used:
        raise _nothing_found(query, len(selection.skipped))
    return selection


def _search(query: Query, source: Any) -> list[Scene]:
    """Give the Sentinel-2 scenes of the query's dates and area, in order of time."""
    found = (read_scene(item, base) for item, base in query.items(source))
    scenes: list[Scene] = []
    others: list[Scene] = []
    for scene in found:
        if query.dates.holds(scene.time) and touches_footprint(scene, query.area):
            is_sentinel = scene.metadata.level or scene.hrefs.keys() & BANDS.keys()
            (scenes if is_sentinel else others).append(scene)
    if scenes and others:
        warn(
            f"{len(others)} of the items are no Sentinel-2 imagery, and are not used: "
            f"{list_some((scene.id for scene in others), 3)}."
        )
    return sorted(scenes, key=lambda scene: (scene.time, scene.id))


def touches_footprint(scene: Scene, area: Area | None) -> bool:
    """Say whether the area meets the scene's footprint. Without either, the answer is yes."""
    if area is None or scene.footprint is None:
        return True
    footprint = scene.footprint
    if abs(footprint.bounds[0] - area.centre[0]) > 180:
        footprint = unwrap(footprint, area.centre[0])
    shapely.prepare(area.lonlat)
    return area.lonlat.intersects(footprint)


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


def within(scenes: Sequence[Scene], area: Area | None) -> list[Scene]:
    """Keep the scenes whose raster meets the area. This is right even where a footprint is not."""
    if area is None:
        return list(scenes)
    shapes = outlines(scenes, LONLAT)
    meets = {}
    for key, shape in {id(shape): shape for shape in shapes}.items():  # Most scenes share one.
        shape = unwrap(shape)
        turns = round((area.centre[0] - shape.bounds[0]) / 360)
        meets[key] = area.lonlat.intersects(shapely.affinity.translate(shape, 360 * turns))
    return [scene for scene, shape in zip(scenes, shapes, strict=True) if meets[id(shape)]]


def choose_layers(scenes: Sequence[Scene], bands: Any) -> list[str]:
    """By default, take each band that half of the items have, and SCL if nearly all have it."""
    counts = Counter(name for scene in scenes for name in scene.hrefs)
    if bands is None:
        wanted = {name for name in BANDS if counts[name] and 2 * counts[name] >= len(scenes)}
        if may_leave_out(len(scenes) - counts["SCL"], len(scenes)):
            wanted.add("SCL")
        if rare := [name for name in (*BANDS, "SCL") if counts[name] and name not in wanted]:
            listed = ", ".join(f"{name} (in {counts[name]} of {len(scenes)})" for name in rare)
            if not wanted & BANDS.keys():
                raise CubeError(f"The items have different bands: {listed}. Choose with bands=.")
            warn(f"Too few items have {listed}. The cube does without, unless bands= asks for it.")
    else:
        given = bands.replace(",", " ").split() if isinstance(bands, str) else list(bands)
        wanted = {standard_name(name)[0] or "" for name in given}
        if "" in wanted or not wanted & BANDS.keys():
            raise CubeError(
                f"bands= takes at least one band, named like 'B04' or 'red', and any of "
                f"{list(CLOUD_LAYERS)}; got {given}."
            )
        if scenes and (absent := sorted(wanted - counts.keys())):
            raise CubeError(
                f"{len(scenes)} of {len(scenes)} items have no {' and no '.join(absent)}. Choose "
                f"bands= from {sorted(counts)}."
            )
    return [name for name in (*BANDS, *CLOUD_LAYERS) if name in wanted]


def _check_files(
    selection: Selection, scenes: list[Scene], faults: dict[str, AssetError], access: Access
) -> None:
    """Skip the items with bad files. ``faults`` are the errors from reading the items' grids."""
    skipped = selection.skipped
    scenes = [scene for scene in scenes if scene.id not in skipped]
    if UNREADABLE in selection.skip:
        faults = unreadable(scenes, access)
        if faults and len(faults) == len(scenes):
            raise next(iter(faults.values()))
        skipped |= dict.fromkeys(faults, ItemFault(FILE_BAD))
        return
    # In a search too small to spare an item, the answers could only bring an error forward.
    remote = any(is_remote(href) for scene in scenes for href in scene.hrefs.values())
    worth_asking = not remote or selection.lacks_too_many() or may_leave_out(1, selection.count)
    suspects = [scene for scene in scenes if worth_asking or scene.id in faults]
    for scene, gone in zip(suspects, gone_files(suspects, access), strict=True):
        if gone:
            skipped[scene.id] = ItemFault(FILE_GONE, " ".join(gone))
        elif scene.id in faults:
            raise faults[scene.id]


def gone_files(scenes: Sequence[Scene], access: Access) -> list[list[str]]:
    """Give each scene's layers whose file does not exist.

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
    return found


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


def _infer_offsets(selection: Selection, access: Access, stated: int | None) -> None:
    """Take each item's offset from its metadata, else its date, its pixels, or the user."""
    unknown = []
    for step, scene in enumerate(selection.scenes):
        offset = scene.metadata.offset
        if offset is None and stated is None:
            offset = scene.metadata.usual_offset(scene.time)
            if offset:
                selection.presumed.add(scene.id)
        selection.offsets[scene.id] = offset or 0
        if offset is None and stated != 0 and scene.id not in selection.skipped:
            unknown.append(step)
    if unknown:
        for step in ambiguous(selection.scenes, unknown, access):
            name = selection.scenes[step].id
            if stated:
                selection.offsets[name] = stated
            else:
                selection.skipped[name] = ItemFault(NO_OFFSET)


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

    rounds, zeros = [partial(samples, turn) for turn in range(9)], np.zeros(len(scenes))
    times, metadata = np.array([s.time for s in scenes]), [[s.metadata] for s in scenes]
    return unproven_steps(rounds, Radiometry(1, zeros, zeros, {}), steps, times, metadata)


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


def may_leave_out(count: int, items: int) -> bool:
    """Say whether this many items may be left out for one cause. The limit is rounded up."""
    share = MOST_OF_ONE_CAUSE * items
    return count <= (math.ceil(round(share, 6)) if share >= 1 else 0)


def _too_many_error(selection: Selection) -> CubeError:
    """Make the error that names every cause, with all the fixes."""
    unasked, items = selection.unasked, selection.count
    causes = _by_cause(unasked)
    keywords = sorted(
        {cause.keyword for cause in causes} | {UNREADABLE, AMBIGUOUS} & selection.skip
    )
    lines = [
        f"{len(unasked)} of {items} items can't be used. That is too many to leave out unasked: "
        f"the limit is {MOST_OF_ONE_CAUSE:.0%} for one cause, and under {MOST_IN_ALL:.0%} in all."
    ]
    for cause, group in causes.items():
        fix = f" You can {cause.other_fix}." if cause.other_fix else ""
        lines.append(f"- {_describe(cause, group, items, 12)}.{fix}")
    lines.append(f"To do without all of them, pass skip={keywords}.")
    return (AssetError if FILE_GONE in causes else CubeError)("\n".join(lines))


def _nothing_found(query: Query, skipped: int) -> CubeError:
    where = f" in {[round(e, 4) for e in query.area.lonlat.bounds]}" if query.area else ""
    when = f" for {query.dates}" if any(query.dates) else ""
    besides = f", other than {skipped} skipped" if skipped else ""
    besides += "" if query.ids is None else f", of the {len(query.ids)} in ids="
    gaps = _GAPS if query.collection == "sentinel-2-c1-l2a" else ""
    return CubeError(
        f"Found no Sentinel-2 items{where}{when}{besides}. Check collection=, datetime= and the "
        f"area, whose longitudes come first.{gaps}"
    )


def skipped_warning(selection: Selection) -> str:
    """Say what was left out without being asked for."""
    unasked, items = selection.unasked, selection.count
    causes = "; ".join(_describe(*pair, items, 3) for pair in _by_cause(unasked).items())
    return (
        f"{len(unasked)} of {items} items are left out, and the next best pass fills their place "
        f"({causes}). The attribute skipped_causes lists them all."
    )


def list_causes(skipped: Mapping[str, ItemFault]) -> str:
    """List every item under its cause, for the attribute ``skipped_causes``."""
    return "; ".join(
        f"{cause.text}: {', '.join(f'{n} ({d})' if d else n for n, d in group.items())}"
        for cause, group in _by_cause(skipped).items()
    )


def _describe(cause: Cause, group: dict[str, str], items: int, most: int) -> str:
    share = f"{len(group)} of {items} items"
    if cause == LACKS_BAND:
        bands = sorted({band for detail in group.values() for band in detail.split()})
        return f"{share} have no {' or no '.join(bands)}: {list_some(group, most)}"
    names = (f"{detail} of item {name}" if detail else name for name, detail in group.items())
    return f"in {share}, {cause.text}: {list_some(names, most)}"


def _by_cause(skipped: Mapping[str, ItemFault]) -> dict[Cause, dict[str, str]]:
    """Give each cause's items, with their details."""
    groups: dict[Cause, dict[str, str]] = defaultdict(dict)
    for name, (cause, detail) in sorted(skipped.items()):
        groups[cause][name] = detail
    return groups
