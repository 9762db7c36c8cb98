"""Open a vector file. Errors are plain ``ValueError`` that follow the file's name."""

from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any
from zipfile import BadZipFile

import msgspec

from xchm.files import open_file, suffix_of, zip_members

PARQUET = ".parquet", ".geoparquet", ".pq"
VECTORS = (".gpkg", ".geojson", ".json", ".shp", ".fgb", ".kml", ".kmz", ".gml", ".gdb", *PARQUET)
_KML_STYLING = ["tessellate", "extrude", "visibility", "drawOrder", "icon", "altitudeMode"]
_FORMATS = "Pass a GeoPackage, GeoJSON, GeoParquet, KML or shapefile."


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
