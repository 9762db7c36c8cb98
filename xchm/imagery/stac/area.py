"""The region that the user asks for."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import shapely

from xchm.errors import XchmError
from xchm.files import public_name, user_path
from xchm.grid import Bounds, transformer
from xchm.grid.vectors import geojson_crs, read_vector
from xchm.logs import redact

LONLAT = "EPSG:4326"


@dataclass(frozen=True, eq=False)
class Area:
    """``outlined`` says whether pixels outside the shape are masked, as for polygons."""

    shape: Any
    crs: str
    outlined: bool

    def to(self, crs: str) -> Any:
        if crs == self.crs:
            return self.shape
        west, south, east, north = self.shape.bounds
        # Straight edges bend in another CRS.
        dense = shapely.segmentize(self.shape, max(east - west, north - south, 1e-6) / 500)
        return shapely.transform(dense, transformer(self.crs, crs).transform, interleaved=False)

    @cached_property
    def lonlat(self) -> Any:
        """In degrees; across the antimeridian, longitudes run on past 180."""
        return unwrap(self.to(LONLAT))

    @property
    def centre(self) -> tuple[float, float]:
        west, south, east, north = self.lonlat.bounds
        return (west + east) / 2, (south + north) / 2

    def boxes(self) -> list[Bounds]:
        """To search with. Not every server takes a box across the antimeridian."""
        west, south, east, north = self.lonlat.bounds
        # Nor a box without an area.
        east, north = max(east, west + 1e-6), max(north, south + 1e-6)
        parts = ((max(west + turn, -180), min(east + turn, 180)) for turn in (0, -360, 360))
        return [(w, south, e, north) for w, e in parts if w < e]


def unwrap(shape: Any, near: float | None = None) -> Any:
    """Move longitudes by whole turns to within 180° of ``near``, or else of the first one."""
    near = shapely.get_coordinates(shape)[0, 0] if near is None else near
    return shapely.transform(
        shape, lambda x, y: (x - 360 * np.round((x - near) / 360), y), interleaved=False
    )


def read_area(bbox: Any, geometry: Any) -> Area | None:
    if bbox is not None and geometry is not None:
        raise XchmError("Pass bbox= or geometry=, not both.")
    if geometry is not None:
        return _from_geometry(geometry)
    return None if bbox is None else _from_bbox(bbox)


def _from_bbox(bbox: Any) -> Area:
    try:
        west, south, east, north = map(float, bbox.split(",") if isinstance(bbox, str) else bbox)
    except TypeError, ValueError:
        west = south = east = north = np.nan
    if not (-90 <= south < north <= 90 and -360 <= west != east <= 360 and west <= 180):
        raise XchmError(
            f"bbox= is (west, south, east, north) in degrees; got {bbox}. For another CRS, pass a "
            "GeoDataFrame or a vector file as geometry=."
        )
    width = (east - west) % 360
    if not 0 < width < 180:
        raise XchmError(
            f"bbox= runs from {west:g}° eastwards to {east:g}°, too far for one grid. Its order "
            "is (west, south, east, north)."
        )
    return Area(shapely.box(west, south, west + width, north), LONLAT, outlined=False)


def _from_geometry(geometry: Any) -> Area:
    from pyproj import CRS

    name = "geometry="
    if isinstance(geometry, str | os.PathLike):
        name, geometry = public_name(geometry), _read_vector(geometry)
    crs = getattr(geometry, "crs", geojson_crs(geometry) or LONLAT)
    if crs is None:
        raise XchmError(f"{name} has no CRS. Add its .prj file, or use geopandas' .set_crs().")
    parts = [part for part in _shapes(geometry) if part is not None and not part.is_empty]
    if not parts:
        raise XchmError(f"{name} holds no shape. Check the file or the selection.")
    crs, whole = CRS.from_user_input(str(crs)), shapely.force_2d(shapely.GeometryCollection(parts))
    if crs.is_geographic:
        if (np.abs(whole.bounds) > (360, 90, 360, 90)).any():
            raise XchmError(
                f"{name} spans {whole.bounds}, which is not longitude and latitude. Pass a "
                "GeoDataFrame or a vector file with the true CRS."
            )
        whole = unwrap(whole)
    pieces = shapely.make_valid(shapely.get_parts(whole))
    outlined = bool((shapely.get_dimensions(pieces) == 2).all())
    return Area(shapely.union_all(pieces), crs.to_string(), outlined)


def _shapes(geometry: Any) -> list[Any]:
    if isinstance(geometry, shapely.Geometry) or geometry is None:
        return [geometry]
    if hasattr(geometry, "geometry"):
        return list(np.atleast_1d(np.asarray(geometry.geometry)))
    if isinstance(geometry, list | tuple):
        return [shape for part in geometry for shape in _shapes(part)]
    content = getattr(geometry, "__geo_interface__", geometry)
    try:
        if isinstance(content, Mapping) and "features" in content:
            return _shapes([feature["geometry"] for feature in content["features"]])
        return [shapely.geometry.shape(content)]
    except AttributeError, KeyError, TypeError, ValueError, shapely.errors.ShapelyError:
        raise XchmError(
            "geometry= takes a vector file, a GeoDataFrame, GeoJSON or a shapely geometry; got "
            f"{type(geometry).__name__}. Four numbers go in bbox=."
        ) from None


def _read_vector(path: Any) -> Any:
    try:
        return read_vector(user_path(path), columns=[])
    except ValueError as error:
        raise XchmError(f"{public_name(path)} {redact(error)}") from None
