"""Open users' vector files, and read the region that they ask for."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any
from zipfile import BadZipFile

import msgspec
import numpy as np
import shapely

from xchm.core.files import open_file, public_name, suffix_of, user_path, zip_members
from xchm.core.grid import Bounds, transformer
from xchm.core.remote import redact
from xchm.errors import XchmError

PARQUET = ".parquet", ".geoparquet", ".pq"
VECTORS = (".gpkg", ".geojson", ".json", ".shp", ".fgb", ".kml", ".kmz", ".gml", ".gdb", *PARQUET)
_KML_STYLING = ["tessellate", "extrude", "visibility", "drawOrder", "icon", "altitudeMode"]
_FORMATS = "Pass a GeoPackage, GeoJSON, GeoParquet, KML or shapefile."

LONLAT = "EPSG:4326"


def read_vector(path: str, layer: str | None = None, columns: list[str] | None = None) -> Any:
    from pyogrio.errors import DataLayerError, DataSourceError
    from shapely.errors import ShapelyError

    try:
        if suffix_of(path) == ".zip" and "://" not in path:
            path, layer = _member(path, layer)
        if suffix_of(path) in PARQUET:
            return read_parquet(path, needs_shapes=True)
        return _read_layer(path, layer, columns)
    except (DataLayerError, DataSourceError, ShapelyError, OSError, BadZipFile) as error:
        raise ValueError(f"can't be read ({error}). {_FORMATS}") from None


def read_parquet(path: str, needs_shapes: bool = False) -> Any:
    """Give a GeoDataFrame for GeoParquet, and else a DataFrame."""
    import geopandas
    import pandas as pd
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


def _member(path: str, layer: str | None) -> tuple[str, str | None]:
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
    import pandas as pd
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
    """GDAL passes over a feature or a geometry that it can't parse."""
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


def geojson_crs(content: Any) -> str | None:
    """Give the CRS that GeoJSON in the older style states, as GeoPandas and QGIS write it."""
    crs = content.get("crs") if isinstance(content, Mapping) else None
    return crs.get("properties", {}).get("name") if isinstance(crs, Mapping) else crs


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
