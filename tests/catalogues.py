"""Simulated items with files as providers store them."""

import copy

import numpy as np
import pandas as pd
import rasterio
import shapely
from affine import Affine
from rasterio.warp import transform_bounds

from tests.helpers import NORTH, WEST
from xchm.core.grid import transformer
from xchm.imagery.sentinel2 import BANDS

METRES = dict.fromkeys(("B05", "B06", "B07", "B8A", "B11", "B12", "SCL"), 20) | {
    "B01": 60,
    "B09": 60,
}
COG = {
    "driver": "COG",
    "compress": "deflate",
    "predictor": 2,
    "blocksize": 128,
    "overviews": "none",
}
JP2 = {"driver": "JP2OpenJPEG", "reversible": True, "quality": 100}
JP2 |= {"blockxsize": 128, "blockysize": 128}


def write_raster(path, values, transform, epsg=32633, profile=COG, **changes):
    path.parent.mkdir(parents=True, exist_ok=True)
    rows, columns = values.shape
    shape = {"height": rows, "width": columns, "count": 1, "dtype": values.dtype}
    with rasterio.open(
        path, "w", crs=epsg, transform=transform, **shape, **profile | changes
    ) as file:
        file.write(values, 1)


def make_item(name, time, hrefs, shape, corner=(WEST, NORTH), epsg=32633, properties=None):
    """``shape`` counts pixels of 10 m. By default the pixels carry no offset."""
    assets = {}
    for band, href in hrefs.items():
        size = METRES.get(band, 10)
        assets[band] = {
            "href": str(href),
            "type": "image/tiff; application=geotiff; profile=cloud-optimized",
            "roles": ["data"],
            "proj:shape": [-(-side * 10 // size) for side in shape],
            "proj:transform": [size, 0, corner[0], 0, -size, corner[1]],
            "raster:bands": [{"nodata": 0, "data_type": "uint8" if band == "SCL" else "uint16"}],
        }
    extent = shapely.box(corner[0], corner[1] - 10 * shape[0], corner[0] + 10 * shape[1], corner[1])
    to_degrees = transformer(epsg, 4326).transform
    footprint = shapely.transform(extent, to_degrees, interleaved=False)
    defaults = {"s2:product_type": "S2MSI2A", "s2:processing_baseline": "03.01", "proj:epsg": epsg}
    return {
        "type": "Feature",
        "stac_version": "1.0.0",
        "stac_extensions": [
            "https://stac-extensions.github.io/projection/v1.1.0/schema.json",
            "https://stac-extensions.github.io/raster/v1.1.0/schema.json",
        ],
        "id": name,
        "bbox": list(footprint.bounds),
        "geometry": shapely.geometry.mapping(footprint),
        "properties": {"datetime": f"{pd.Timestamp(time).isoformat()}Z"}
        | defaults
        | (properties or {}),
        "assets": assets,
        "links": [],
    }


def write_item(
    folder, name, time, layers, corner=(WEST, NORTH), epsg=32633, properties=None, **profile
):
    """``layers`` are at their bands' own resolutions."""
    hrefs = {}
    for band, values in layers.items():
        size, suffix = METRES.get(band, 10), "jp2" if profile.get("profile") is JP2 else "tif"
        hrefs[band] = folder / name / f"{band}.{suffix}"
        transform = Affine(size, 0, corner[0], 0, -size, corner[1])
        write_raster(hrefs[band], values, transform, epsg, **profile)
        shape = np.multiply(values.shape, size // 10).tolist()
    return make_item(name, time, hrefs, shape, corner, epsg, properties)


def noise(shape, band="B04", seed=0):
    size = METRES.get(band, 10) // 10
    low, high, dtype = (1, 12, np.uint8) if band == "SCL" else (200, 3000, np.uint16)
    return np.random.default_rng(seed).integers(low, high, np.floor_divide(shape, size), dtype)


def write_season(folder, shape=(96, 144), dates=4, bands=("B04", "B08", "B11"), **profile):
    """One item a date, 20 days apart."""
    return [
        write_item(
            folder,
            f"day{i}",
            pd.Timestamp("2023-05-01T10:00") + pd.Timedelta(days=20 * i),
            {band: noise(shape, band, [i, j]) for j, band in enumerate(bands)},
            properties={"eo:cloud_cover": 10.0 * i},
            **profile,
        )
        for i in range(dates)
    ]


def moved(items, folder, url):
    """The same items, with their files at ``url``."""
    items = copy.deepcopy(items)
    for item in items:
        for asset in item["assets"].values():
            assert asset["href"].startswith(str(folder))
            asset["href"] = url + asset["href"].removeprefix(str(folder))
    return items


def degrees(bounds, epsg=32633):
    return transform_bounds(epsg, 4326, *bounds)


def country_items(url, side, dates, count, bands=None):
    """``count`` items on a square of tiles, as passes and their reprocessed twins. No files."""
    bands = bands or [band for band in BANDS if band != "B10"]
    size = min(side, 10_980)
    across = -(-side // 10_000)
    starts = np.linspace(0, side - size, across).round().astype(int) * 10
    items = []
    for i in range(count):
        twin, day, row, column = np.unravel_index(i, (count, dates, across, across))
        time = pd.Timestamp("2023-01-03T10:00") + pd.Timedelta(days=day * (360 // dates))
        name = f"S2A_T{row}{column}_{time:%Y%m%d}_{twin}_L2A"
        properties = {"s2:datatake_id": f"GS2A_{time:%Y%m%d}_N03.0{twin % 10}"}
        properties |= {"s2:processing_baseline": f"03.0{twin % 10}", "eo:cloud_cover": i % 97}
        corner = int(WEST - 5 * side + starts[column]), int(NORTH - starts[row])
        hrefs = {band: f"{url}/{name}/{band}.tif" for band in bands}
        items.append(make_item(name, time, hrefs, (size, size), corner, properties=properties))
    return items
