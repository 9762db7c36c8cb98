"""What a satellite would see of a simulated landscape on one day.

One summer image says little about height: stands differ in brightness for other reasons, and
fields are as green as young forest. Height shows in how a stand darkens as the sun sinks, in
how much snow it hides, and in the texture of its crowns.
"""

import numpy as np

from xchm.sample.landscape import BROADLEAF, CONIFER, FIELD, PIXEL, WATER, Landscape, smooth_noise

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
