"""The few facts that are kept of each STAC item."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import shapely

from xchm.core.geometry import LONLAT, Area, unwrap
from xchm.core.grid import MOST_STRETCH, Frame, stretch, transformer
from xchm.errors import AssetError, CubeError, list_some, warn
from xchm.imagery.acquisitions import ItemMetadata, read_item
from xchm.imagery.sentinel2 import BANDS, CLOUD_LAYERS, standard_name
from xchm.imagery.stac.providers import mend_href
from xchm.imagery.stac.search import resolve

_FARTHEST = 1e8  # Metres from a CRS's origin.


LONGEST_SIDE = 500_000  # Pixels.
_METRES_A_DEGREE = 110_000
_SLACK = 1e-6  # Of a pixel.

UNREADABLE, AMBIGUOUS = "unreadable", "ambiguous"
# Shares of a search's items. More points to a fault in the search, not to ordinary blemishes.
MOST_OF_ONE_CAUSE, MOST_IN_ALL = 0.05, 0.1


@dataclass(frozen=True, eq=False, repr=False)
class Scene:
    """``frames`` has the layers whose grid the item states. ``footprint`` is in degrees."""

    time: np.datetime64
    record: ItemMetadata
    hrefs: Mapping[str, str]
    frames: Mapping[str, Frame]
    nodata: Mapping[str, float]
    footprint: Any
    crs: str | None

    @property
    def id(self) -> str:
        return self.record.id

    @property
    def frame(self) -> Frame:
        """That of the finest layer."""
        return min(self.frames.values(), key=lambda frame: frame.pixel_width)

    def only(self, layers: Sequence[str]) -> Scene:
        hrefs = {name: href for name, href in self.hrefs.items() if name in layers}
        frames = {name: frame for name, frame in self.frames.items() if name in layers}
        return replace(self, hrefs=hrefs, frames=frames or self.frames)


def read_scene(item: Mapping[str, Any], base: str | None) -> Scene:
    time, record = read_item(item)
    try:
        properties, assets = item["properties"], _finest(item["assets"])
        hrefs = {n: mend_href(resolve(a["href"], base), record.level) for n, a in assets.items()}
        frames = {name: _frame(properties, asset) for name, asset in assets.items()}
        nodata = {name: _nodata(asset) for name, asset in assets.items()}
        return Scene(
            time,
            record,
            hrefs,
            {name: frame for name, frame in frames.items() if frame},
            {name: value for name, value in nodata.items() if value},
            _footprint(item.get("geometry")),
            _crs(properties, next(iter(assets.values()), {})),
        )
    except CubeError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError, shapely.errors.ShapelyError) as e:
        raise CubeError(f"Item {record.id} is not valid STAC ({e!r}). Mend it.") from None


def _finest(assets: Mapping[str, Any]) -> dict[str, Any]:
    """By key, since common names aren't unique: B08 and B8A can both be "nir"."""
    named = sorted(
        (metres, name, key) for key in assets for name, metres in [standard_name(key)] if name
    )
    return {name: assets[key] for _, name, key in reversed(named)}


def _crs(properties: Mapping[str, Any], asset: Mapping[str, Any]) -> str | None:
    fields = {**properties, **{key: value for key, value in asset.items() if value}}
    epsg = fields.get("proj:epsg")
    return fields.get("proj:code") or (f"EPSG:{int(epsg)}" if epsg else None)


def _frame(properties: Mapping[str, Any], asset: Mapping[str, Any]) -> Frame | None:
    crs = _crs(properties, asset)
    transform, shape = (asset.get(k) or properties.get(k) for k in ("proj:transform", "proj:shape"))
    return _parse_frame(crs, (*transform,), (*shape,)) if crs and transform and shape else None


@lru_cache(1024)  # A year's items share a few.
def _parse_frame(crs: str, transform: Sequence[float], shape: Sequence[int]) -> Frame | None:
    width, _, west, _, height, north = map(float, transform[:6])
    rows, columns = map(int, shape)
    if not (np.isfinite(west + north + width + height) and min(width, -height, rows, columns) > 0):
        return None
    frame = Frame(crs.upper(), west, north, width, -height, (rows, columns))
    return frame if _is_on_earth(frame) else None


def _is_on_earth(frame: Frame) -> bool:
    from pyproj.exceptions import ProjError

    try:
        corners = transformer(frame.crs, "EPSG:4326").transform(*np.reshape(frame.bounds, (2, 2)).T)
    except ProjError:
        return False
    return bool(np.isfinite(corners).all() and np.abs(frame.bounds).max() < _FARTHEST)


def _nodata(asset: Mapping[str, Any]) -> float:
    return float((asset.get("raster:bands") or [asset])[0].get("nodata") or 0)


def _footprint(geometry: Any) -> Any:
    """None where it can't be trusted: near the antimeridian, many run the wrong way round."""
    if not geometry:
        return None
    shape = shapely.geometry.shape(geometry)
    west, _, east, _ = shape.bounds
    return shape if -179.9 < west < east < min(west + 90, 179.9) and shape.is_valid else None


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


def outlines(scenes: Sequence[Scene], crs: str) -> list[Any]:
    """Each scene's whole raster, valid or not. A year of items has few distinct ones."""
    frames = [scene.frame for scene in scenes]
    shapes = {f: Area(shapely.box(*f.bounds), f.crs, False).to(crs) for f in set(frames)}
    return [shapes[frame] for frame in frames]


def touches_footprint(scene: Scene, area: Area | None) -> bool:
    if area is None or scene.footprint is None:
        return True
    footprint = scene.footprint
    if abs(footprint.bounds[0] - area.centre[0]) > 180:
        footprint = unwrap(footprint, area.centre[0])
    shapely.prepare(area.lonlat)
    return area.lonlat.intersects(footprint)


def within(scenes: Sequence[Scene], area: Area | None) -> list[Scene]:
    """By the rasters' own extents, which are right where footprints aren't."""
    if area is None:
        return list(scenes)
    shapes = outlines(scenes, LONLAT)
    unique = {id(shape): shape for shape in shapes}
    meets = {key: _meets(unwrap(shape), area) for key, shape in unique.items()}
    return [scene for scene, shape in zip(scenes, shapes, strict=True) if meets[id(shape)]]


def _meets(shape: Any, area: Area) -> bool:
    turns = round((area.centre[0] - shape.bounds[0]) / 360)
    return area.lonlat.intersects(shapely.affinity.translate(shape, 360 * turns))


def choose_frame(scenes: Sequence[Scene], area: Area | None, crs: Any, resolution: Any) -> Frame:
    frames = [scene.frame for scene in scenes]
    name = _items_crs(scenes, area) if crs is None else _stated_crs(crs)
    size = _pixel(min(frame.pixel_width for frame in frames) if resolution is None else resolution)
    shape = area.to(name) if area else shapely.GeometryCollection(outlines(scenes, name))
    _check_stretch(name, shape.bounds)
    # Pixel edges fall where most items have theirs, so that those need no resampling.
    corners = Counter((f.west % size, f.north % size) for f in frames if f.crs == name)
    x, y = max(sorted(corners), key=corners.__getitem__, default=(0, 0))
    west, south, east, north = (np.array(shape.bounds) - (x, y, x, y)) / size
    left, top = int(np.floor(west + _SLACK)), int(np.ceil(north - _SLACK))
    columns, rows = int(np.ceil(east - _SLACK)) - left, top - int(np.floor(south + _SLACK))
    _check_side(max(rows, columns))
    return Frame(name, x + left * size, y + top * size, size, size, (max(rows, 1), max(columns, 1)))


def check_extent(area: Area | None, resolution: Any) -> None:
    """Before the search, which would take many minutes for an area that is too large."""
    size = _pixel(10 if resolution is None else resolution)
    if area is not None:
        west, south, east, north = area.lonlat.bounds
        degrees = max(north - south, (east - west) * np.cos(np.radians(area.centre[1])))
        _check_side(round(degrees * _METRES_A_DEGREE / size))


def _pixel(size: Any) -> float:
    if not isinstance(size, Real) or not 1 <= float(size) <= 1000:
        raise CubeError(f"resolution= is a pixel's side, from 1 to 1000 metres; got {size!r}.")
    return float(size)


def _check_side(pixels: int) -> None:
    if pixels > LONGEST_SIDE:
        raise CubeError(
            f"The grid would be {pixels:,} px across, over the limit of {LONGEST_SIDE:,} a side. "
            "Split the area, or raise resolution=."
        )


def _items_crs(scenes: Sequence[Scene], area: Area | None) -> str:
    names = {scene.frame.crs for scene in scenes}
    if len(names) == 1:
        return _stated_crs(names.pop())
    everything = shapely.GeometryCollection(outlines(scenes, LONLAT))
    longitude, latitude = (area or Area(everything, LONLAT, False)).centre
    return f"EPSG:{(32601 if latitude >= 0 else 32701) + int((longitude + 180) % 360 // 6)}"


def _stated_crs(crs: Any) -> str:
    from pyproj import CRS
    from pyproj.exceptions import CRSError

    try:
        parsed = CRS.from_user_input(crs)
    except CRSError:
        raise CubeError(f"Can't read crs={crs!r}. Write it like 'EPSG:32633'.") from None
    if not parsed.is_projected or parsed.axis_info[0].unit_conversion_factor != 1:
        raise CubeError(f"{parsed.name} does not count in metres. Pass a crs= that does.")
    return parsed.to_string()


def _check_stretch(crs: str, bounds: Sequence[float]) -> None:
    west, south, east, north = bounds
    corners = stretch(crs, np.array([west, east] * 2), np.repeat([south, north], 2))
    if not (np.abs(corners - 1) <= MOST_STRETCH).all():
        raise CubeError(
            f"{crs} stretches metres by over {MOST_STRETCH:.0%} in this area. Pass a crs= made "
            "for it, such as an equal-area one, or split the area."
        )


class Cause(NamedTuple):
    """Why an item is left out. ``keyword`` is the value of ``skip=`` that accepts any number."""

    text: str
    keyword: str
    other_fix: str = ""


LACKS_BAND = Cause("a band is not listed", UNREADABLE, "leave the band out of bands=")
FILE_GONE = Cause("a file is gone", UNREADABLE)
FILE_BAD = Cause("a file is gone, refused or damaged", UNREADABLE)
NO_OFFSET = Cause("the offset can't be told", AMBIGUOUS, "state it with offset=0 or offset=1000")
NAMED = Cause("named in skip=", "")


class ItemFault(NamedTuple):
    cause: Cause
    detail: str = ""


type Blemishes = Mapping[str, ItemFault]  # By the item's id.


def may_leave_out(count: int, items: int) -> bool:
    """Say whether this many items may be left out for one cause. The limit is rounded up."""
    share = MOST_OF_ONE_CAUSE * items
    return count <= (math.ceil(round(share, 6)) if share >= 1 else 0)


def are_too_many(item_faults: Blemishes, items: int, skip: Collection[str]) -> bool:
    counts = [len(names) for names in _by_cause(_unasked(item_faults, skip)).values()]
    return not may_leave_out(max(counts, default=0), items) or sum(counts) >= MOST_IN_ALL * items


def refusal(item_faults: Blemishes, items: int, skip: Collection[str]) -> CubeError:
    """Name every cause, with all the fixes."""
    unasked = _unasked(item_faults, skip)
    causes = _by_cause(unasked)
    keywords = sorted({cause.keyword for cause in causes} | {UNREADABLE, AMBIGUOUS} & set(skip))
    lines = [
        f"{len(unasked)} of {items} items can't be used. That is too many to leave out unasked: "
        f"the limit is {MOST_OF_ONE_CAUSE:.0%} for one cause, and under {MOST_IN_ALL:.0%} in all."
    ]
    for cause, group in causes.items():
        fix = f" You can {cause.other_fix}." if cause.other_fix else ""
        lines.append(f"- {_describe(cause, group, items, 12)}.{fix}")
    lines.append(f"To do without all of them, pass skip={keywords}.")
    return (AssetError if FILE_GONE in causes else CubeError)("\n".join(lines))


def report(item_faults: Blemishes, items: int, skip: Collection[str]) -> str:
    """Say what was left out without being asked for. The text is empty if nothing was."""
    unasked = _unasked(item_faults, skip)
    causes = "; ".join(_describe(*pair, items, 3) for pair in _by_cause(unasked).items())
    return causes and (
        f"{len(unasked)} of {items} items are left out, and the next best pass fills their place "
        f"({causes}). The attribute skipped_causes lists them all."
    )


def record(item_faults: Blemishes) -> str:
    """List every item under its cause, for the attribute ``skipped_causes``."""
    return "; ".join(
        f"{cause.text}: {', '.join(f'{n} ({d})' if d else n for n, d in group.items())}"
        for cause, group in _by_cause(item_faults).items()
    )


def _describe(cause: Cause, group: dict[str, str], items: int, most: int) -> str:
    share = f"{len(group)} of {items} items"
    if cause == LACKS_BAND:
        bands = sorted({band for detail in group.values() for band in detail.split()})
        return f"{share} have no {' or no '.join(bands)}: {list_some(group, most)}"
    names = (f"{detail} of item {name}" if detail else name for name, detail in group.items())
    return f"in {share}, {cause.text}: {list_some(names, most)}"


def _unasked(item_faults: Blemishes, skip: Collection[str]) -> Blemishes:
    return {
        name: fault
        for name, fault in item_faults.items()
        if name not in skip and fault.cause.keyword not in skip
    }


def _by_cause(item_faults: Blemishes) -> dict[Cause, dict[str, str]]:
    """Give each cause's items, with their details."""
    groups: dict[Cause, dict[str, str]] = defaultdict(dict)
    for name, (cause, detail) in sorted(item_faults.items()):
        groups[cause][name] = detail
    return groups
