"""Open the user's shapes and vector files, and read the area that the user asks for.

GeoPandas is slow to import, so the functions import it.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any
from zipfile import BadZipFile

import msgspec
import numpy as np
import pandas as pd
import shapely
from shapely.errors import ShapelyError

from xchm.core.files import open_file, public_name, suffix_of, user_path, zip_members
from xchm.core.grid import Bounds, transformer
from xchm.core.remote import redact
from xchm.errors import XchmError

PARQUET = ".parquet", ".geoparquet", ".pq"
VECTORS = (".gpkg", ".geojson", ".json", ".shp", ".fgb", ".kml", ".kmz", ".gml", ".gdb", *PARQUET)
_KML_STYLING = ["tessellate", "extrude", "visibility", "drawOrder", "icon", "altitudeMode"]
_FORMATS = "Pass a GeoPackage, GeoJSON, GeoParquet, KML or shapefile."

LONLAT = "EPSG:4326"


@dataclass(frozen=True, eq=False)
class Area:
    """A region in a CRS. ``is_polygon`` is true for polygons, whose outside is masked."""

    shape: Any
    crs: str
    is_polygon: bool

    def to(self, crs: str) -> Any:
        """Give the shape in another CRS."""
        if crs == self.crs:
            return self.shape
        west, south, east, north = self.shape.bounds
        # Straight edges bend in another CRS.
        dense = shapely.segmentize(self.shape, max(east - west, north - south, 1e-6) / 500)
        return shapely.transform(dense, transformer(self.crs, crs).transform, interleaved=False)

    @cached_property
    def lonlat(self) -> Any:
        """Give the shape in degrees. Across the antimeridian, longitudes go on past 180."""
        return unwrap(self.to(LONLAT))

    @property
    def centre(self) -> tuple[float, float]:
        west, south, east, north = self.lonlat.bounds
        return (west + east) / 2, (south + north) / 2

    def boxes(self) -> list[Bounds]:
        """Give boxes to search with. They are cut at the antimeridian, as some servers need."""
        west, south, east, north = self.lonlat.bounds
        # Some servers refuse a box without an area.
        east, north = max(east, west + 1e-6), max(north, south + 1e-6)
        parts = ((max(west + turn, -180), min(east + turn, 180)) for turn in (0, -360, 360))
        return [(w, south, e, north) for w, e in parts if w < e]


def read_area(bbox: Any, geometry: Any, keyword: str = "geometry") -> Area | None:
    """Give the area of a box or of some shapes. Messages call the shapes by their ``keyword``."""
    if bbox is not None and geometry is not None:
        raise XchmError(f"Pass bbox= or {keyword}=, not both.")
    if geometry is not None:
        return _from_geometry(geometry, keyword)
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
    return Area(shapely.box(west, south, west + width, north), LONLAT, is_polygon=False)


def _from_geometry(geometry: Any, keyword: str) -> Area:
    table = open_shapes(geometry, keyword, columns=[])
    parts = [part for part in table.geometry if part is not None and not part.is_empty]
    whole = shapely.force_2d(shapely.GeometryCollection(parts))
    if table.crs.is_geographic:
        if not _fits_degrees(whole.bounds):
            raise XchmError(
                f"{_source_name(geometry, keyword)} spans {whole.bounds}, which is not longitude "
                "and latitude. Pass a GeoDataFrame or a vector file with the true CRS."
            )
        whole = unwrap(whole)
    pieces = shapely.make_valid(shapely.get_parts(whole))
    is_polygon = bool((shapely.get_dimensions(pieces) == 2).all())
    return Area(shapely.union_all(pieces), table.crs.to_string(), is_polygon)


def unwrap(shape: Any, near: float | None = None) -> Any:
    """Move longitudes by whole turns to within 180° of ``near``, or else of the first one."""
    near = shapely.get_coordinates(shape)[0, 0] if near is None else near
    return shapely.transform(
        shape, lambda x, y: (x - 360 * np.round((x - near) / 360), y), interleaved=False
    )


def open_shapes(
    source: Any, keyword: str, layer: str | None = None, columns: Any = None, map_crs: Any = None
) -> Any:
    """Give a GeoDataFrame of a vector file, a GeoPandas object, GeoJSON or shapely geometries.

    A file or a GeoPandas object must state its CRS. Other shapes that state none are in degrees
    if their coordinates allow it, and otherwise in ``map_crs``. Messages name the ``keyword``.
    """
    import geopandas as gpd

    name = _source_name(source, keyword)
    if isinstance(source, str | os.PathLike):
        try:
            table = read_vector(user_path(source), layer, columns)
        except ValueError as error:
            raise XchmError(f"{name} {redact(error)}") from None
    elif isinstance(source, gpd.GeoDataFrame | gpd.GeoSeries):
        table = source if source.ndim == 2 else gpd.GeoDataFrame(geometry=source)
    else:
        table = _from_objects(source, keyword, map_crs)
    if table.active_geometry_name is None or np.isnan(table.total_bounds).all():
        raise XchmError(f"{name} holds no shape. Check the file or the selection.")
    if table.crs is None:
        raise XchmError(f"{name} has no CRS. Add its .prj file, or use geopandas' .set_crs().")
    return table


def _source_name(source: Any, keyword: str) -> str:
    return public_name(source) if isinstance(source, str | os.PathLike) else f"{keyword}="


def _from_objects(source: Any, keyword: str, map_crs: Any) -> Any:
    import geopandas as gpd

    try:
        parts = list(source) if isinstance(source, list | tuple | np.ndarray) else [source]
        if isinstance(source, Mapping) and source.get("features"):
            table = gpd.GeoDataFrame.from_features(source["features"])
        else:
            table = gpd.GeoDataFrame(geometry=[shape for part in parts for shape in _shapes(part)])
    except AttributeError, KeyError, TypeError, ValueError, ShapelyError:
        advice = " Four numbers go in bbox=." if keyword == "geometry" else ""
        raise XchmError(
            f"{keyword}= takes a vector file, a GeoDataFrame, GeoJSON or shapely geometries; got "
            f"{type(source).__name__}.{advice}"
        ) from None
    stated = {str(crs) for part in parts if (crs := _stated_crs(part))}
    if len(stated) > 1:
        raise XchmError(f"{keyword}= holds shapes in several CRSs. Join them in one GeoDataFrame.")
    if stated:
        return table.set_crs(stated.pop())
    in_degrees = map_crs is None or _fits_degrees(table.total_bounds)
    return table.set_crs(LONLAT if in_degrees else map_crs)


def _shapes(part: Any) -> list[Any]:
    if isinstance(part, shapely.Geometry) or part is None:
        return [part]
    if hasattr(part, "geometry"):  # A GeoDataFrame, or one of its rows.
        return list(np.atleast_1d(np.asarray(part.geometry)))
    content = getattr(part, "__geo_interface__", part)
    if "features" in content:
        return [shape for feature in content["features"] for shape in _shapes(feature["geometry"])]
    return [shapely.geometry.shape(content)]


def _stated_crs(part: Any) -> Any:
    """Give an object's CRS. GeoJSON in the older style, as GeoPandas and QGIS write it, has one."""
    crs = part.get("crs") if isinstance(part, Mapping) else getattr(part, "crs", None)
    return crs.get("properties", {}).get("name") if isinstance(crs, dict) else crs


def _fits_degrees(bounds: Any) -> bool:
    return not (np.abs(bounds) > (360, 90, 360, 90)).any()


def read_vector(path: str, layer: str | None = None, columns: list[str] | None = None) -> Any:
    """Read one layer of a vector file. The caller puts the file's name before an error's text."""
    from pyogrio.errors import DataLayerError, DataSourceError

    try:
        if suffix_of(path) == ".zip" and "://" not in path:
            path, layer = _zip_member(path, layer)
        if suffix_of(path) in PARQUET:
            return read_parquet(path, needs_shapes=True)
        return _read_layer(path, layer, columns)
    except (DataLayerError, DataSourceError, ShapelyError, OSError, BadZipFile) as error:
        raise ValueError(f"can't be read ({error}). {_FORMATS}") from None


def read_parquet(path: str, needs_shapes: bool = False) -> Any:
    """Give a GeoDataFrame for GeoParquet, and else a DataFrame."""
    import geopandas
    from pyarrow import ArrowException, parquet

    try:
        with open_file(path) as file:
            has_shapes = b"geo" in (parquet.read_schema(file).metadata or {})
            if has_shapes or not needs_shapes:
                return (geopandas if has_shapes else pd).read_parquet(file)
    except (OSError, ArrowException) as error:
        raise ValueError(f"can't be read as Parquet ({error}). Check the file.") from None
    raise ValueError(f"is Parquet without shapes. {_FORMATS}")


def vector_files(names: list[str]) -> list[str]:
    """Pick the vector files among a zip file's members. A geodatabase is a folder."""
    files = (n[: n.lower().index(".gdb/") + 4] if ".gdb/" in n.lower() else n for n in names)
    return [n for n in dict.fromkeys(files) if suffix_of(n) in VECTORS and not is_hidden(n)]


def is_hidden(name: str) -> bool:
    return PurePosixPath(name).name.startswith((".", "~$"))  # Left by macOS and Excel.


def _zip_member(path: str, layer: str | None) -> tuple[str, str | None]:
    """Give the path and the layer to read in a zip file."""
    files = vector_files(zip_members(path))
    if len(files) == 1:
        return files[0], layer
    if len(named := [name for name in files if PurePosixPath(name).stem == layer]) == 1:
        return named[0], None
    raise _not_one_layer([PurePosixPath(name).stem for name in files])


def _not_one_layer(layers: list[str]) -> ValueError:
    return ValueError(
        f"needs one layer with shapes, and has {layers}. Pass "
        "geopandas.read_file(path, layer=...) instead."
    )


def _read_layer(path: str, layer: str | None, columns: list[str] | None) -> Any:
    import pyogrio

    # pyogrio would read what follows a ! as the path in an archive.
    source = f"/vsisubfile/0,{path}" if "!" in path and Path(path).exists() else path
    listed = pyogrio.list_layers(source)
    layers = [name for name, kind in listed if kind]
    if suffix_of(path) in (".kml", ".kmz") and layers and layer in (None, *layers):
        # GDAL makes a layer of each folder, but people use folders only to tidy up.
        chosen = [i for i, (name, _) in enumerate(listed) if layer in (None, name)]
        parts = [pyogrio.read_dataframe(source, i, columns=columns) for i in chosen]
        table = pd.concat([part for part in parts if len(part)] or parts, ignore_index=True)
        empty = [name for name in table if name != "geometry" and table[name].isna().all()]
        return table.drop(columns=[*_KML_STYLING, *empty], errors="ignore")
    if layer not in layers and (layer is not None or len(layers) != 1):
        raise _not_one_layer(layers)
    table = pyogrio.read_dataframe(source, layer or layers[0], columns=columns)
    if suffix_of(path) in (".geojson", ".json") and "://" not in path:
        _check_features(path, table)
    return table


class _Feature(msgspec.Struct):
    geometry: msgspec.Raw = msgspec.Raw(b"null")


class _Collection(msgspec.Struct):
    features: list[_Feature | None]


def _check_features(path: str, table: Any) -> None:
    """Refuse GeoJSON with a broken feature or geometry, which GDAL would skip without a word."""
    with open_file(path) as file:
        content = file.read().removeprefix(b"\xef\xbb\xbf")
    try:
        features = msgspec.json.decode(content, type=_Collection).features
    except msgspec.DecodeError:  # It is one feature or one geometry.
        return
    shapes = sum(feature is not None and bytes(feature.geometry) != b"null" for feature in features)
    if len(table) < len(features) or table.geometry.notna().sum() < shapes:
        raise ValueError(
            f"has {len(features):,} features, but only {table.geometry.notna().sum():,} can be "
            'read. Each needs "type": "Feature" and a valid geometry. Mend the file.'
        )
