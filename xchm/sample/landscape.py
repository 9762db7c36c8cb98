"""Simulated terrain and stands."""

from dataclasses import dataclass

import numpy as np

CONIFER, BROADLEAF, FIELD, WATER = range(4)
PIXEL = 10.0
_STAND_PIXELS = 230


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
