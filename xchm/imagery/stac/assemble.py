"""Choose the grid of a cube, and assemble the selected items into an `Archive` on that grid."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import Any

import dask.array as da
import msgspec
import numpy as np
import shapely
import xarray as xr
from dask.base import tokenize
from pyproj import CRS
from pyproj.exceptions import CRSError

from xchm.core.files import public_name, split_member
from xchm.core.geometry import LONLAT, Area
from xchm.core.grid import MOST_STRETCH, Frame, stretch
from xchm.errors import CubeError
from xchm.imagery.acquisitions import Acquisition, merge_acquisitions
from xchm.imagery.layer_sources import STAC_PREFIX
from xchm.imagery.radiometry import Radiometry
from xchm.imagery.stac.access import is_remote
from xchm.imagery.stac.archive import Archive, ArchiveLayer
from xchm.imagery.stac.assets import missing_value
from xchm.imagery.stac.items import Scene, outlines
from xchm.imagery.stac.providers import connection_limit
from xchm.imagery.stac.search import Query
from xchm.imagery.stac.selection import Selection

LONGEST_SIDE = 500_000  # In pixels.
_METRES_PER_DEGREE = 110_000
_SLACK = 1e-6  # A rounding error of this share of a pixel adds no row or column.


def build_archive(
    selection: Selection, query: Query, crs: Any, resolution: Any
) -> tuple[Archive, list[Acquisition]]:
    """Put the selected scenes on one grid. Give the archive, and its acquisitions."""
    scenes, area = selection.scenes, query.area
    offsets = np.array([selection.offsets[scene.id] for scene in scenes], float)
    frame = choose_frame(scenes, area, crs, resolution)
    times = np.array([scene.time for scene in scenes])
    acquisitions = merge_acquisitions(times, [[scene.metadata] for scene in scenes])

    def stacking_order(index: int) -> tuple[float, bool]:
        """Put the newest baseline on top, and within it the items that need no warping."""
        return -scenes[index].metadata.recency, scenes[index].frame.crs != frame.crs

    ordered = (sorted(found.steps, key=stacking_order) for found in acquisitions)
    stacks = [tuple(i for i in steps if scenes[i].id not in selection.skipped) for steps in ordered]
    outline = area.to(frame.crs).buffer(0) if area and area.is_polygon else None
    hrefs = [href for scene in selection.used for href in scene.hrefs.values()]
    files = [(s.id, str(s.time), sorted(map(_file_facts, s.hrefs.values()))) for s in scenes]
    wkb = None if outline is None else outline.wkb
    identity = tokenize(msgspec.json.encode([files, list(frame)]), offsets, wkb)
    return Archive(
        scenes=scenes,
        acquisitions=stacks,
        extents=np.array([frame.extent(o.bounds) for o in outlines(scenes, frame.crs)]),
        radiometry=Radiometry(1, np.zeros(len(scenes)), offsets, {}),
        presumed=frozenset(i for i, s in enumerate(scenes) if s.id in selection.presumed),
        frame=frame,
        outline=outline,
        access=query.access,
        connections=min((connection_limit(href) for href in hrefs if is_remote(href)), default=1),
        identity=identity,
        token=tokenize(identity, "\n".join(hrefs)),
    ), acquisitions


def lazy_layer(archive: Archive, name: str, chunks: tuple[int, ...]) -> xr.Variable:
    """Put a layer on Dask, under a name by which `stac_layer` finds it again."""
    layer = ArchiveLayer(archive, name)
    key = f"{STAC_PREFIX}{name}-{tokenize(archive.token, chunks)}"
    values = da.from_array(layer, chunks, key, meta=np.empty((0, 0, 0), layer.dtype))
    attrs = {} if layer.dtype.kind == "f" else {"nodata": missing_value(name)}
    return xr.Variable(("time", "y", "x"), values, attrs)


def _file_facts(href: str) -> str:
    """Identify a file. Providers give new pixels a new address, but local files may change."""
    if not is_remote(href):
        with suppress(OSError, ValueError):  # Reading it will say what is wrong.
            found = Path((split_member(href) or [href])[0]).stat()
            return f"{href} {found.st_size} {found.st_mtime_ns}"
    return public_name(href)


def choose_frame(scenes: Sequence[Scene], area: Area | None, crs: Any, resolution: Any) -> Frame:
    """Choose the cube's grid: the items' own, unless the user gives a CRS or a resolution."""
    frames = [scene.frame for scene in scenes]
    name = _items_crs(scenes, area) if crs is None else _stated_crs(crs)
    finest = min(frame.pixel_width for frame in frames)
    size = _pixel_size(finest if resolution is None else resolution)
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
    """Refuse an area that is too large, before its search would take many minutes."""
    size = _pixel_size(10 if resolution is None else resolution)
    if area is not None:
        west, south, east, north = area.lonlat.bounds
        degrees = max(north - south, (east - west) * np.cos(np.radians(area.centre[1])))
        _check_side(round(degrees * _METRES_PER_DEGREE / size))


def _pixel_size(size: Any) -> float:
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
    """Give the CRS that all items share, or else the UTM zone of the area's centre."""
    names = {scene.frame.crs for scene in scenes}
    if len(names) == 1:
        return _stated_crs(names.pop())
    everything = shapely.GeometryCollection(outlines(scenes, LONLAT))
    longitude, latitude = (area or Area(everything, LONLAT, False)).centre
    return f"EPSG:{(32601 if latitude >= 0 else 32701) + int((longitude + 180) % 360 // 6)}"


def _stated_crs(crs: Any) -> str:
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
