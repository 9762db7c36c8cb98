"""Simulated scenes, for trying and testing xchm. Results on them say nothing about real forest.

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
    from numpy.typing import ArrayLike

# The forest.
_WEST, _NORTH, _CRS, _LATITUDE = 380_040, 5_430_000, "EPSG:32633", 49
_PIXEL = 10.0
_MOST_VALUES = 200_000_000
_STAND_PIXELS = 230
_CONIFER, _BROADLEAF, _FIELD, _WATER = range(4)
# Reflectance in per cent, from B01 to B12 in order of wavelength.
_PERCENT = {
    "needles": [2, 2.6, 4.6, 2.8, 8, 21, 26, 28, 29, 29, 0, 13, 6],
    "leaves": [2, 3, 6.5, 3.2, 11, 32, 41, 44, 45, 45, 0, 21, 9],
    "branches": [4, 5, 6.5, 8, 11, 15, 17, 19, 20, 20, 0, 23, 15],
    "soil": [6, 7, 10, 12, 15, 19, 21, 23, 24, 24, 0, 30, 22],
    "snow": [84, 85, 85, 84, 83, 81, 79, 76, 74, 70, 0, 8, 7],
    "water": [3, 3, 3.5, 2, 1.6, 1.2, 1.1, 1, 1, 1, 0, 0.6, 0.4],
    "cloud": [66, 64, 62, 63, 65, 67, 68, 69, 69, 60, 6, 48, 36],
    "haze": [9, 6.5, 3.5, 2, 1.6, 1.3, 1.1, 0.9, 0.8, 0.5, 0.1, 0.2, 0.1],
}
_SPECTRA = {name: np.array(row, np.float32)[:, None, None] / 100 for name, row in _PERCENT.items()}
_PIXELS_ACROSS = [6, 1, 1, 1, 2, 2, 2, 1, 2, 6, 6, 2, 2]  # Each band's resolution, in 10 m pixels.

# The meadow.
_CAMERA_BANDS = "red", "green", "blue", "nir"
_SOIL = np.array([0.52, 0.46, 0.4, 0.58], np.float32)[:, None, None]
_LEAF = np.array([0.2, 0.42, 0.16, 0.8], np.float32)[:, None, None]
_MOST_PIXELS = 6000


def forest(
    size: int | tuple[int, int] = 128,
    dates: int = 12,
    seed: int = 0,
    *,
    level: Literal["L1C", "L2A"] = "L2A",
    year: int = 2023,
    felled: ArrayLike = False,
) -> tuple[xr.Dataset, xr.DataArray]:
    """Simulate forest stands on hills, through a year of seasons, snow, clouds and shadows.

    A model that was trained on this imagery is refused on real imagery.

    Parameters
    ----------
    size : int or (int, int), default 128
        The number of 10 m pixels along each side, or the numbers of rows and columns.
    dates : int, default 12
        The number of images, which are spread evenly over the year.
    seed : int, default 0
        The same seed gives the same landscape.
    level : {"L1C", "L2A"}, default "L2A"
        L2A has 12 bands and ``SCL``. L1C has 13 bands and ``cloud_probability``.
    year : int, default 2023
        Another year shows the same landscape in other weather.
    felled : bool or array of bool, default False
        A mask of the pixels whose trees have been cut down.

    Returns
    -------
    cube : xarray.Dataset
        The imagery, as `prepare` gives it.
    height : xarray.DataArray
        The true canopy height, in metres.

    Examples
    --------
    >>> cube, height = xchm.sample.forest(size=24, dates=4)
    >>> dict(cube.sizes), height.units
    ({'time': 4, 'y': 24, 'x': 24}, 'm')
    """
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
    land.cover[np.logical_and(felled, land.cover != _WATER)] = _FIELD
    weather = np.random.default_rng([seed, year])
    days = ((np.arange(dates) + 0.5) * 365 / dates).astype(int)
    numbers = np.empty((len(BANDS), dates, rows, columns), np.uint16)
    opacity, classes = np.empty((2, dates, rows, columns), np.uint8)
    for i, day in enumerate(days):
        image, cloud, classes[i] = _observe(land, day, level, weather)
        numbers[:, i], opacity[i] = np.rint(image * SCALE).clip(min=1), np.rint(cloud * 100)
    layers: dict[str, np.ndarray] = dict(zip(BANDS, numbers, strict=True))
    if level == "L2A":
        del layers["B10"]
        layers["SCL"] = classes
    else:
        layers["cloud_probability"] = opacity

    place = Frame(_CRS, _WEST, _NORTH, _PIXEL, _PIXEL, (rows, columns)).grid().coords()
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


def meadow(
    metres: int = 10, pixel: float = 0.02, plots: int = 60, seed: int = 0
) -> tuple[xr.DataArray, pd.DataFrame]:
    """Simulate a drone's orthophoto of a meadow, and field plots in it.

    Parameters
    ----------
    metres : int, default 10
        The length of the meadow's sides.
    pixel : float, default 0.02
        The pixel size in metres.
    plots : int, default 60
        The number of plots. Each is a square of 1 m.
    seed : int, default 0
        The same seed gives the same meadow.

    Returns
    -------
    ortho : xarray.DataArray
        The orthophoto, with red, green, blue and near-infrared bands.
    table : pandas.DataFrame
        Each plot's position, cover, height and biomass.

    Examples
    --------
    >>> ortho, table = xchm.sample.meadow(4, plots=5)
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
        return _smooth_noise(generator, (side, side), max(scale / pixel, 1))

    plants = noise(1.5) + 0.7 * noise(0.12) + 0.3 * noise(0.02) > 0
    height = plants * 9 * np.exp(0.4 * noise(2.0))
    # Tall plants shade themselves.
    light = 1 - (height / 40).clip(max=0.8) * (noise(0.015) > 0.2) + 0.04 * noise(0.006)
    image = np.where(plants, _LEAF, _SOIL * (1 + 0.06 * noise(0.6))) * light
    image += generator.standard_normal(image.shape, np.float32) * 0.012
    frame = Frame("EPSG:32631", 300_000, 4_740_000, pixel, pixel, (side, side))
    coords = frame.grid().coords() | {"band": xr.Variable("band", [1, 2, 3, 4])}
    attrs = {"long_name": _CAMERA_BANDS, "grid_mapping": "spatial_ref", SIMULATED: 1}
    numbers = np.rint(image * 255).clip(1, 254).astype(np.uint8)

    rows = []
    for number, place in enumerate(generator.permutation(metres**2)[:plots], 1):
        row, column = divmod(int(place), metres)
        own = height[*(slice(round(at / pixel), round((at + 1) / pixel)) for at in (row, column))]
        measured = 100 * np.mean(own > 0), own.mean(), 30 * own.mean() * generator.lognormal(0, 0.2)
        rows.append([f"P{number}", frame.west + column + 0.5, frame.north - row - 0.5, *measured])
    ortho = xr.DataArray(numbers, coords, ("band", "y", "x"), "ortho", attrs)
    columns = ["plot", "x", "y", "cover (%)", "height (cm)", "biomass (g/m2)"]
    return ortho, pd.DataFrame(rows, columns=columns).round(2)


def write_items(cube: xr.Dataset, folder: str | os.PathLike[str]) -> list[pystac.Item]:
    """Write a simulated cube as STAC items with GeoTIFFs, one item for each date.

    Every second item has a newer processing baseline and the +1000 offset, as in real archives.

    Parameters
    ----------
    cube : xarray.Dataset
        A cube from `forest`.
    folder : path
        The folder to write. It must not exist yet.

    Returns
    -------
    list of pystac.Item
        The items, which `open_stac` can open.

    Examples
    --------
    >>> len(xchm.sample.write_items(cube, "items"))
    4
    """
    if not cube.attrs.get(SIMULATED):
        raise CubeError("write_items invents metadata, so pass a cube from xchm.sample.forest().")
    cube, grid, _ = north_up(cube)
    root = Path(folder).resolve()
    root.mkdir(parents=True)
    scenes = (cube.isel(time=i) for i in range(len(cube.time)))
    return [_write_item(s, grid, root, OFFSET if i % 2 else 0) for i, s in enumerate(scenes)]


def _write_item(scene: xr.Dataset, grid: Grid, root: Path, offset: float) -> pystac.Item:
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
        "s2:processing_baseline": "05.00" if offset else "03.01",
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
            values = np.nan_to_num(np.rint(values * SCALE) + offset).astype(np.uint16)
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


@dataclass(frozen=True, eq=False)
class Landscape:
    """The simulated land. ``brightness`` and ``timing`` vary by stand, regardless of height."""

    elevation: np.ndarray
    cover: np.ndarray
    height: np.ndarray
    brightness: np.ndarray
    timing: np.ndarray
    crowns: np.ndarray


def make_landscape(generator: np.random.Generator, shape: tuple[int, int]) -> Landscape:
    from scipy.spatial import KDTree

    def noise(scale: float) -> np.ndarray:
        return _smooth_noise(generator, shape, scale)

    count = shape[0] * shape[1] // _STAND_PIXELS + 3
    warped = np.indices(shape) + 2 * np.stack([noise(9), noise(9)])
    stand = KDTree(generator.random((count, 2)) * shape).query(np.moveaxis(warped, 0, -1))[1]
    kinds = generator.choice(4, count, p=[0.46, 0.35, 0.16, 0.03])
    kinds[:2] = _CONIFER, _BROADLEAF
    cover = kinds[stand]
    crowns = generator.normal(size=shape).astype(np.float32)
    height = generator.uniform(2, 34, count)[stand] * (1 + 0.08 * noise(6) + 0.05 * crowns)
    height *= np.where(noise(2.5) > 1.9, 0.25, 1)  # Gaps in the canopy.
    height = np.select([cover == _FIELD, cover == _WATER], [0.3, 0], height.clip(min=0))
    return Landscape(
        elevation=700 + 70 * noise(60) + 9 * noise(18),
        cover=cover,
        height=height.astype(np.float32),
        brightness=generator.lognormal(0, 0.13, count)[stand],
        timing=generator.normal(0, 6, count)[stand],
        crowns=crowns,
    )


def _observe(
    land: Landscape, day: int, level: str, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Simulate one day's reflectance in 13 bands, cloud opacity, and scene classification."""
    shape = land.height.shape
    sun = np.radians(90 - _LATITUDE - 23.4 * np.cos(2 * np.pi * (day + 10) / 365))
    snow_line = 700 + 500 * (0.55 - np.cos(2 * np.pi * (day - 20) / 365)) + generator.normal(0, 60)
    snow = _ramp((land.elevation - snow_line) / 25)
    image = _surface(land, day, snow) * (land.brightness * _light(land, sun)).astype(np.float32)

    # Most days are nearly clear, and some overcast.
    threshold = generator.choice([3.0, 1.5, 0.6, -1.0], p=[0.4, 0.3, 0.2, 0.1])
    drop = int(12 / np.tan(sun))
    sky = _smooth_noise(generator, (shape[0] + drop, shape[1]), 22)
    sky += 0.25 * _smooth_noise(generator, sky.shape, 6)
    opacity = ((sky - threshold) / 0.7).clip(0, 1).astype(np.float32)
    cloud, shadow = opacity[: shape[0]], opacity[drop:]  # Shadows fall to the north.
    image = _blend(image * (1 - 0.65 * shadow), _SPECTRA["cloud"], cloud)
    uncorrected = 1 if level == "L1C" else 0
    image += _SPECTRA["haze"] * (generator.uniform(0, 0.12) + uncorrected)
    for band, across in zip(image, _PIXELS_ACROSS, strict=True):
        band += 0.0015 * generator.standard_normal(shape, np.float32)
        band[:] = _coarsen(band, across)
    classes = [cloud > 0.6, cloud > 0.15, shadow > 0.4, land.cover == _WATER, snow > 0.5]
    return image, cloud, np.select(classes, [9, 8, 3, 6, 11], 4).astype(np.uint8)


def _surface(land: Landscape, day: int, snow: np.ndarray) -> np.ndarray:
    """Give the reflectance of the ground and the canopy on one day."""
    delay = land.timing + (land.elevation - 700) / 30
    green = _ramp((day - 118 - delay) / 12) * _ramp((292 - day - delay) / 15)
    unmown = np.where(land.cover == _FIELD, _ramp((225 + 4 * land.timing - day) / 8), 1)
    ground = _blend(_SPECTRA["soil"], _SPECTRA["leaves"], 0.9 * green * unmown)
    ground = _blend(ground, _SPECTRA["snow"], snow)
    broadleaf = _blend(_SPECTRA["branches"], _SPECTRA["leaves"], green)
    canopy = np.where(land.cover == _CONIFER, _SPECTRA["needles"], broadleaf)
    density = np.where(land.cover == _BROADLEAF, 0.45 + 0.55 * green, 1)
    surface = _blend(ground, canopy, 1 - np.exp(-density * land.height / 6))
    return np.where(land.cover == _WATER, _SPECTRA["water"], surface)


def _light(land: Landscape, sun: float) -> np.ndarray:
    """Give each pixel's illumination. The sun is in the south, at an elevation in radians."""
    padded = np.pad(land.elevation, ((1, 1), (0, 0)), "edge")
    facing_south = np.arctan((padded[:-2] - padded[2:]) / (2 * _PIXEL))
    terrain = 0.6 + 0.4 * np.sin(sun + facing_south).clip(min=0) / np.sin(sun)
    own_shade = np.exp(-land.height / 110 / np.tan(sun))
    neighbour = np.pad(land.height, ((0, 1), (0, 0)), "edge")[1:]
    cast_shade = 1 - 0.5 * ((neighbour - land.height) / np.tan(sun) / (3 * _PIXEL)).clip(0, 1)
    return np.asarray(terrain * own_shade * cast_shade * np.exp(land.crowns * land.height / 220))


def _coarsen(band: np.ndarray, across: int) -> np.ndarray:
    if across == 1:
        return band
    height, width = band.shape
    padded = np.pad(band, ((0, -height % across), (0, -width % across)), "edge")
    means = padded.reshape(-1, across, padded.shape[1] // across, across).mean((1, 3))
    return np.asarray(means.repeat(across, 0).repeat(across, 1)[:height, :width])


def _smooth_noise(
    generator: np.random.Generator, shape: tuple[int, int], scale: float
) -> np.ndarray:
    """Make noise of unit variance, with features about ``scale`` pixels across."""
    from scipy.ndimage import map_coordinates

    coarse = generator.normal(size=[int(size / scale) + 3 for size in shape])
    places = np.indices(shape) / scale + generator.random((2, 1, 1))
    return np.asarray(map_coordinates(coarse, places, np.float32, mode="nearest") / 0.87)


def _ramp(x: np.ndarray) -> np.ndarray:
    return np.asarray(0.5 + 0.5 * np.tanh(x), np.float32)


def _blend(below: np.ndarray, above: np.ndarray, share: np.ndarray) -> np.ndarray:
    return np.asarray(below + (above - below) * share.astype(np.float32))
