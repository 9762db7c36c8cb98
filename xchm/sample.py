"""Simulated scenes, for trying and testing xchm. No figure from them is about real forest.

One summer image says little about height: stands differ in brightness for other reasons, and
fields are as green as young forest. Height shows in how a stand darkens as the sun sinks, in
how much snow it hides, and in the texture of its crowns.
"""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd
import xarray as xr

from xchm.core.georeference import north_up
from xchm.core.grid import Frame, Grid
from xchm.core.validation import LANDSCAPE, SIMULATED, SIMULATED_ITEM
from xchm.errors import CubeError, XchmError
from xchm.imagery.acquisitions import OFFSET
from xchm.imagery.prepare import prepare
from xchm.imagery.radiometry import SCALE
from xchm.imagery.sentinel2 import BANDS

if TYPE_CHECKING:
    import pystac


_WEST, _NORTH, _EPSG = 380_040, 5_430_000, 32633
_MOST_VALUES = 200_000_000

CONIFER, BROADLEAF, FIELD, WATER = range(4)
PIXEL = 10.0
_STAND_PIXELS = 230


# Reflectance in per cent, from B01 to B12 in order of wavelength.
_SPECTRA = {
    "needles": [2, 2.6, 4.6, 2.8, 8, 21, 26, 28, 29, 29, 0, 13, 6],
    "leaves": [2, 3, 6.5, 3.2, 11, 32, 41, 44, 45, 45, 0, 21, 9],
    "branches": [4, 5, 6.5, 8, 11, 15, 17, 19, 20, 20, 0, 23, 15],
    "soil": [6, 7, 10, 12, 15, 19, 21, 23, 24, 24, 0, 30, 22],
    "snow": [84, 85, 85, 84, 83, 81, 79, 76, 74, 70, 0, 8, 7],
    "water": [3, 3, 3.5, 2, 1.6, 1.2, 1.1, 1, 1, 1, 0, 0.6, 0.4],
    "cloud": [66, 64, 62, 63, 65, 67, 68, 69, 69, 60, 6, 48, 36],
    "haze": [9, 6.5, 3.5, 2, 1.6, 1.3, 1.1, 0.9, 0.8, 0.5, 0.1, 0.2, 0.1],
}
_S = {name: np.array(values, np.float32)[:, None, None] / 100 for name, values in _SPECTRA.items()}
_PIXELS_ACROSS = [6, 1, 1, 1, 2, 2, 2, 1, 2, 6, 6, 2, 2]
_LATITUDE = 49


_BANDS = "red", "green", "blue", "nir"
_SOIL, _LEAF = np.array([[0.52, 0.46, 0.4, 0.58], [0.2, 0.42, 0.16, 0.8]], np.float32)[
    ..., None, None
]
_MOST_PIXELS = 6000


def forest(
    size: int | tuple[int, int] = 128,
    dates: int = 12,
    seed: int = 0,
    *,
    level: Literal["L1C", "L2A"] = "L2A",
    year: int = 2023,
    felled: Any = False,
) -> tuple[xr.Dataset, xr.DataArray]:
    """Simulate stands on hills through a year of seasons, snow, clouds and shadows.

    Returns a prepared cube of 10 m pixels and the true height. ``seed`` fixes the landscape;
    another ``year`` shows it in other weather, and with the trees ``felled`` where that mask says.
    L2A has 12 bands and ``SCL``; L1C has 13 and ``cloud_probability``. A model trained on it is
    refused on real imagery.

    Examples
    --------
    >>> cube, height = forest(size=24, dates=4)
    >>> dict(cube.sizes), height.units
    ({'time': 4, 'y': 24, 'x': 24}, 'm')
    """
    from pyproj import CRS

    rows, columns = np.broadcast_to(size, 2).tolist()
    if min(rows, columns) < 1 or not 1 <= dates <= 365:
        raise XchmError(f"size must be positive and dates from 1 to 365; got {size} and {dates}.")
    if rows * columns * max(dates, 4) > _MOST_VALUES:
        raise XchmError(
            f"A simulated scene is held in memory, up to {_MOST_VALUES:,} pixels × dates; got "
            f"{rows:,} by {columns:,} px and {dates} dates. Choose a smaller size."
        )
    land = make_landscape(np.random.default_rng(seed), (rows, columns))
    land.height[...] = np.where(felled, land.height.clip(max=0.3), land.height)
    land.cover[np.logical_and(felled, land.cover != WATER)] = FIELD
    weather = np.random.default_rng([seed, year])
    days = ((np.arange(dates) + 0.5) * 365 / dates).astype(int)
    numbers = np.empty((len(BANDS), dates, rows, columns), np.uint16)
    opacity, classes = np.empty((2, dates, rows, columns), np.uint8)
    for i, day in enumerate(days):
        image, cloud, classes[i] = observe(land, day, level, weather)
        numbers[:, i], opacity[i] = np.rint(image * SCALE).clip(min=1), np.rint(cloud * 100)
    layers: dict[str, np.ndarray] = dict(zip(BANDS, numbers, strict=True))
    if level == "L2A":
        del layers["B10"]
    layers |= {"SCL": classes} if level == "L2A" else {"cloud_probability": opacity}

    x, y = _WEST + PIXEL * (np.arange(columns) + 0.5), _NORTH - PIXEL * (np.arange(rows) + 0.5)
    place = Grid(CRS.from_epsg(_EPSG), x, y, PIXEL, PIXEL).coords()
    when: dict[str, Any] = {
        "time": np.datetime64(f"{year}-01-01T10:00", "ns") + days.astype("timedelta64[D]"),
        "eo:cloud_cover": ("time", 100 * (opacity > 15).mean((1, 2))),
    }
    variables = {name: (("time", "y", "x"), values) for name, values in layers.items()}
    facts = {SIMULATED: 1, LANDSCAPE: f"{rows} by {columns} px, seed {seed}"}
    cube = prepare(xr.Dataset(variables, when | place, facts), offset=0, level=level)
    attrs = {"long_name": "simulated canopy height", "units": "m", "grid_mapping": "spatial_ref"}
    height = xr.DataArray(land.height, place, ("y", "x"), "height", attrs | {SIMULATED: 1})
    return cube.assign_attrs(title="Simulated Sentinel-2 time series"), height


@dataclass(frozen=True, eq=False)
class Landscape:
    """``brightness`` and ``timing`` vary by stand and say nothing about height."""

    elevation: np.ndarray
    cover: np.ndarray
    height: np.ndarray
    brightness: np.ndarray
    timing: np.ndarray
    crowns: np.ndarray


def smooth_noise(
    generator: np.random.Generator, shape: tuple[int, int], scale: float
) -> np.ndarray:
    """Noise of unit variance with features about ``scale`` pixels across."""
    from scipy.ndimage import map_coordinates

    coarse = generator.normal(size=[int(size / scale) + 3 for size in shape])
    places = np.indices(shape) / scale + generator.random((2, 1, 1))
    return np.asarray(map_coordinates(coarse, places, np.float32, mode="nearest") / 0.87)


def make_landscape(generator: np.random.Generator, shape: tuple[int, int]) -> Landscape:
    from scipy.spatial import KDTree

    def noise(scale: float) -> np.ndarray:
        return smooth_noise(generator, shape, scale)

    count = shape[0] * shape[1] // _STAND_PIXELS + 3
    warped = np.indices(shape) + 2 * np.stack([noise(9), noise(9)])
    stand = KDTree(generator.random((count, 2)) * shape).query(np.moveaxis(warped, 0, -1))[1]
    kinds = generator.choice(4, count, p=[0.46, 0.35, 0.16, 0.03])
    kinds[:2] = CONIFER, BROADLEAF
    cover = kinds[stand]
    crowns = generator.normal(size=shape).astype(np.float32)
    height = generator.uniform(2, 34, count)[stand] * (1 + 0.08 * noise(6) + 0.05 * crowns)
    height *= np.where(noise(2.5) > 1.9, 0.25, 1)  # Gaps in the canopy.
    height = np.select([cover == FIELD, cover == WATER], [0.3, 0], height.clip(min=0))
    return Landscape(
        elevation=700 + 70 * noise(60) + 9 * noise(18),
        cover=cover,
        height=height.astype(np.float32),
        brightness=generator.lognormal(0, 0.13, count)[stand],
        timing=generator.normal(0, 6, count)[stand],
        crowns=crowns,
    )


def observe(
    land: Landscape, day: int, level: str, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Reflectance of all 13 bands, the clouds' opacity, and the scene classification."""
    shape = land.height.shape
    sun = np.radians(90 - _LATITUDE - 23.4 * np.cos(2 * np.pi * (day + 10) / 365))
    snow_line = 700 + 500 * (0.55 - np.cos(2 * np.pi * (day - 20) / 365)) + generator.normal(0, 60)
    snow = _ramp((land.elevation - snow_line) / 25)
    image = _surface(land, day, snow) * (land.brightness * _light(land, sun)).astype(np.float32)

    # Most days are nearly clear, and some overcast.
    threshold = generator.choice([3.0, 1.5, 0.6, -1.0], p=[0.4, 0.3, 0.2, 0.1])
    drop = int(12 / np.tan(sun))
    sky = smooth_noise(generator, (shape[0] + drop, shape[1]), 22)
    sky += 0.25 * smooth_noise(generator, sky.shape, 6)
    opacity = ((sky - threshold) / 0.7).clip(0, 1).astype(np.float32)
    cloud, shadow = opacity[: shape[0]], opacity[drop:]  # Shadows fall to the north.
    image = _blend(image * (1 - 0.65 * shadow), _S["cloud"], cloud)
    image += _S["haze"] * (generator.uniform(0, 0.12) + (level == "L1C"))
    for band, across in zip(image, _PIXELS_ACROSS, strict=True):
        band += 0.0015 * generator.standard_normal(shape, np.float32)
        band[:] = _coarsen(band, across)
    classes = [cloud > 0.6, cloud > 0.15, shadow > 0.4, land.cover == WATER, snow > 0.5]
    return image, cloud, np.select(classes, [9, 8, 3, 6, 11], 4).astype(np.uint8)


def _ramp(x: np.ndarray) -> np.ndarray:
    return np.asarray(0.5 + 0.5 * np.tanh(x), np.float32)


def _blend(below: np.ndarray, above: np.ndarray, share: np.ndarray) -> np.ndarray:
    return np.asarray(below + (above - below) * share.astype(np.float32))


def _surface(land: Landscape, day: int, snow: np.ndarray) -> np.ndarray:
    delay = land.timing + (land.elevation - 700) / 30
    green = _ramp((day - 118 - delay) / 12) * _ramp((292 - day - delay) / 15)
    unmown = np.where(land.cover == FIELD, _ramp((225 + 4 * land.timing - day) / 8), 1)
    ground = _blend(_blend(_S["soil"], _S["leaves"], 0.9 * green * unmown), _S["snow"], snow)
    canopy = np.where(
        land.cover == CONIFER, _S["needles"], _blend(_S["branches"], _S["leaves"], green)
    )
    density = np.where(land.cover == BROADLEAF, 0.45 + 0.55 * green, 1)
    surface = _blend(ground, canopy, 1 - np.exp(-density * land.height / 6))
    return np.where(land.cover == WATER, _S["water"], surface)


def _light(land: Landscape, sun: float) -> np.ndarray:
    """The sun stands in the south."""
    padded = np.pad(land.elevation, ((1, 1), (0, 0)), "edge")
    facing_south = np.arctan((padded[:-2] - padded[2:]) / (2 * PIXEL))
    terrain = 0.6 + 0.4 * np.sin(sun + facing_south).clip(min=0) / np.sin(sun)
    own_shade = np.exp(-land.height / 110 / np.tan(sun))
    neighbour = np.pad(land.height, ((0, 1), (0, 0)), "edge")[1:]
    cast_shade = 1 - 0.5 * ((neighbour - land.height) / np.tan(sun) / (3 * PIXEL)).clip(0, 1)
    return np.asarray(terrain * own_shade * cast_shade * np.exp(land.crowns * land.height / 220))


def _coarsen(band: np.ndarray, across: int) -> np.ndarray:
    if across == 1:
        return band
    height, width = band.shape
    padded = np.pad(band, ((0, -height % across), (0, -width % across)), "edge")
    means = padded.reshape(-1, across, padded.shape[1] // across, across).mean((1, 3))
    return np.asarray(means.repeat(across, 0).repeat(across, 1)[:height, :width])


def write_items(cube: xr.Dataset, folder: str | os.PathLike[str]) -> list[pystac.Item]:
    """Write a cube from `forest` into a new folder, with one item a date.

    Every second item has a newer processing baseline and the +1000 offset, as in real archives.
    """
    if not cube.attrs.get(SIMULATED):
        raise CubeError("write_items invents metadata, so pass a cube from xchm.sample.forest().")
    cube, grid, _ = north_up(cube)
    root = Path(folder).resolve()
    root.mkdir(parents=True)
    return [_write_item(cube.isel(time=i), grid, root, i % 2 == 1) for i in range(len(cube.time))]


def _write_item(scene: xr.Dataset, grid: Grid, root: Path, with_offset: bool) -> pystac.Item:
    import pystac
    import rasterio
    from pystac.extensions.projection import ProjectionExtension
    from rasterio.warp import transform_bounds
    from shapely import box

    assert grid.crs is not None
    time, level = pd.Timestamp(scene.time.values, tz="UTC"), scene.attrs["processing_level"]
    bounds = transform_bounds(grid.crs, 4326, *grid.bounds)
    properties = {
        SIMULATED_ITEM: True,
        "description": "Simulated by xchm. Not a real observation.",
        "eo:cloud_cover": float(scene["eo:cloud_cover"]),
        "s2:product_type": f"S2MSI{level[1:]}",
        "s2:processing_baseline": "05.00" if with_offset else "03.01",
    }
    name = f"SIMULATED_{time:%Y%m%d}_{level}"
    item = pystac.Item(name, box(*bounds).__geo_interface__, list(bounds), time, properties)
    projection = ProjectionExtension.ext(item, add_if_missing=True)
    projection.epsg, projection.shape = grid.crs.to_epsg(), list(grid.shape)
    projection.transform = list(grid.transform)[:6]
    (root / name).mkdir()
    for key, layer in scene.data_vars.items():
        values = layer.values
        if key in BANDS:
            values = np.nan_to_num(np.rint(values * SCALE) + OFFSET * with_offset).astype(np.uint16)
        path = root / name / f"{key}.tif"
        nodata = 255 if key == "cloud_probability" else 0
        profile = {"crs": grid.crs, "transform": grid.transform, "dtype": values.dtype}
        with rasterio.open(
            path, "w", "COG", *grid.shape[::-1], 1, nodata=nodata, **profile
        ) as file:
            file.write(values, 1)
        fields = {"raster:bands": [{"data_type": values.dtype.name, "nodata": nodata}]}
        asset = pystac.Asset(str(path), None, None, pystac.MediaType.COG, ["data"], fields)
        item.add_asset(str(key), asset)
    stored = item.clone()
    for key, asset in stored.assets.items():
        asset.href = f"./{key}.tif"
    (root / name / f"{name}.json").write_text(json.dumps(stored.to_dict(), indent=2), "utf-8")
    return item


def meadow(
    metres: int = 10, pixel: float = 0.02, plots: int = 60, seed: int = 0
) -> tuple[xr.DataArray, pd.DataFrame]:
    """A simulated RGB-NIR orthophoto, and a table of 1 m plots with cover, height and biomass.

    Examples
    --------
    >>> ortho, table = meadow(4, plots=5)
    >>> ortho.shape, list(table)
    ((4, 200, 200), ['plot', 'x', 'y', 'cover (%)', 'height (cm)', 'biomass (g/m2)'])
    """
    side, generator = round(metres / pixel), np.random.default_rng(seed)
    if not 8 * metres <= side <= _MOST_PIXELS or plots > metres**2:
        raise XchmError(
            f"A meadow has up to {_MOST_PIXELS} px a side, at least 8 a metre, and one plot a "
            "square metre. Change metres=, pixel= or plots=."
        )

    def noise(scale: float) -> np.ndarray:
        return smooth_noise(generator, (side, side), max(scale / pixel, 1))

    plants = noise(1.5) + 0.7 * noise(0.12) + 0.3 * noise(0.02) > 0
    height = plants * 9 * np.exp(0.4 * noise(2.0))
    # Tall plants shade themselves.
    light = 1 - (height / 40).clip(max=0.8) * (noise(0.015) > 0.2) + 0.04 * noise(0.006)
    image = np.where(plants, _LEAF, _SOIL * (1 + 0.06 * noise(0.6))) * light
    image += generator.standard_normal(image.shape, np.float32) * 0.012
    frame = Frame("EPSG:32631", 300_000, 4_740_000, pixel, pixel, (side, side))
    coords = frame.grid().coords() | {"band": xr.Variable("band", [1, 2, 3, 4])}
    attrs = {"long_name": _BANDS, "grid_mapping": "spatial_ref", SIMULATED: 1}
    numbers = np.rint(image * 255).clip(1, 254).astype(np.uint8)

    rows = []
    for number, place in enumerate(generator.permutation(metres**2)[:plots], 1):
        row, column = divmod(int(place), metres)
        own = height[*(slice(round(at / pixel), round((at + 1) / pixel)) for at in (row, column))]
        measured = 100 * np.mean(own > 0), own.mean(), 30 * own.mean() * generator.lognormal(0, 0.2)
        rows.append([f"P{number}", frame.west + column + 0.5, frame.north - row - 0.5, *measured])
    table = pd.DataFrame(
        rows, columns=["plot", "x", "y", "cover (%)", "height (cm)", "biomass (g/m2)"]
    )
    return xr.DataArray(numbers, coords, ("band", "y", "x"), "ortho", attrs), table.round(2)
