"""Read a STAC item into a `Scene`, which keeps only the facts that reading its files needs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np
import shapely
from pyproj.exceptions import ProjError

from xchm.core.geometry import LONLAT, Area
from xchm.core.grid import Frame, transformer
from xchm.errors import CubeError
from xchm.imagery.acquisitions import ItemMetadata, read_item
from xchm.imagery.sentinel2 import standard_name
from xchm.imagery.stac.providers import mend_href
from xchm.imagery.stac.search import resolve

_FARTHEST = 1e8  # No place on Earth is this many metres from the origin of a CRS.


@dataclass(frozen=True, eq=False, repr=False)
class Scene:
    """One STAC item, with the file of each layer.

    ``frames`` has the grid of each layer for which the item states one. ``footprint`` is in
    degrees.
    """

    time: np.datetime64
    metadata: ItemMetadata
    hrefs: Mapping[str, str]
    frames: Mapping[str, Frame]
    nodata: Mapping[str, float]
    footprint: Any
    crs: str | None

    @property
    def id(self) -> str:
        return self.metadata.id

    @property
    def frame(self) -> Frame:
        """Give the grid of the finest layer."""
        return min(self.frames.values(), key=lambda frame: frame.pixel_width)

    def only(self, layers: Sequence[str]) -> Scene:
        """Give the scene with only these layers."""
        hrefs = {name: href for name, href in self.hrefs.items() if name in layers}
        frames = {name: frame for name, frame in self.frames.items() if name in layers}
        return replace(self, hrefs=hrefs, frames=frames or self.frames)


def read_scene(item: Mapping[str, Any], base: str | None) -> Scene:
    """Read an item's dict. Relative addresses in it start from ``base``."""
    time, metadata = read_item(item)
    try:
        properties, assets = item["properties"], _finest(item["assets"])
        hrefs = {n: mend_href(resolve(a["href"], base), metadata.level) for n, a in assets.items()}
        frames = {n: frame for n, asset in assets.items() if (frame := _frame(properties, asset))}
        nodata = {n: value for n, asset in assets.items() if (value := _nodata(asset))}
        footprint = _footprint(item.get("geometry"))
        crs = _crs(properties, next(iter(assets.values()), {}))
        return Scene(time, metadata, hrefs, frames, nodata, footprint, crs)
    except CubeError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError, shapely.errors.ShapelyError) as e:
        raise CubeError(f"Item {metadata.id} is not valid STAC ({e!r}). Mend it.") from None


def outlines(scenes: Sequence[Scene], crs: str) -> list[Any]:
    """Give the outline of each scene's whole raster, with its empty parts, in this CRS."""
    frames = [scene.frame for scene in scenes]
    shapes = {f: Area(shapely.box(*f.bounds), f.crs, False).to(crs) for f in set(frames)}
    return [shapes[frame] for frame in frames]


def _finest(assets: Mapping[str, Any]) -> dict[str, Any]:
    """Give each layer's finest asset. Keys decide, as B08 and B8A may both be called "nir"."""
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


@lru_cache(1024)  # The items of a year share a few grids.
def _parse_frame(crs: str, transform: Sequence[float], shape: Sequence[int]) -> Frame | None:
    width, _, west, _, height, north = map(float, transform[:6])
    rows, columns = map(int, shape)
    if not (np.isfinite(west + north + width + height) and min(width, -height, rows, columns) > 0):
        return None
    frame = Frame(crs.upper(), west, north, width, -height, (rows, columns))
    try:
        corners = transformer(frame.crs, LONLAT).transform(*np.reshape(frame.bounds, (2, 2)).T)
    except ProjError:
        return None
    is_on_earth = np.isfinite(corners).all() and np.abs(frame.bounds).max() < _FARTHEST
    return frame if is_on_earth else None


def _nodata(asset: Mapping[str, Any]) -> float:
    return float((asset.get("raster:bands") or [asset])[0].get("nodata") or 0)


def _footprint(geometry: Any) -> Any:
    """Give the footprint if it can be trusted. Near the antimeridian, many go the wrong way."""
    if not geometry:
        return None
    shape = shapely.geometry.shape(geometry)
    west, _, east, _ = shape.bounds
    return shape if -179.9 < west < east < min(west + 90, 179.9) and shape.is_valid else None
