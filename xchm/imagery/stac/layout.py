"""Which items lie in the area, and the one grid that they are put on."""

from collections import Counter
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
import shapely

from xchm.errors import CubeError
from xchm.grid import Frame, stretch
from xchm.grid.ground import MOST_STRETCH
from xchm.imagery.stac.area import LONLAT, Area, unwrap
from xchm.imagery.stac.scenes import Scene

LONGEST_SIDE = 500_000  # Pixels.
_METRES_A_DEGREE = 110_000
_SLACK = 1e-6  # Of a pixel.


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
