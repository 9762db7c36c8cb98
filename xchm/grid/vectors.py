"""Open a vector file. Errors are plain ``ValueError`` that follow the file's name."""

from pathlib import Path
from typing import Any


def read_vector(path: str, layer: str | None = None, columns: list[str] | None = None) -> Any:
    import pyogrio
    from pyogrio.errors import DataLayerError, DataSourceError
    from shapely.errors import ShapelyError

    if "!" in path and Path(path).exists():
        path = f"/vsisubfile/0,{path}"  # Or pyogrio would read what follows it as the path.
    try:
        layers = [name for name, kind in pyogrio.list_layers(path) if kind]
        if layer in layers or (layer is None and len(layers) == 1):
            return pyogrio.read_dataframe(path, layer or layers[0], columns=columns)
    except (DataLayerError, DataSourceError, ShapelyError) as error:
        raise ValueError(
            f"can't be read ({error}). Pass a GeoPackage, GeoJSON, KML or shapefile."
        ) from None
    raise ValueError(
        f"needs one layer with shapes, and has {layers}. Pass "
        "geopandas.read_file(path, layer=...) instead."
    )
