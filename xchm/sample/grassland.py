"""A simulated drone flight over patchy grassland, with its field plots."""

import numpy as np
import pandas as pd
import xarray as xr

from xchm.errors import XchmError
from xchm.grid import Frame
from xchm.imagery.metadata import SIMULATED
from xchm.sample.landscape import smooth_noise

_BANDS = "red", "green", "blue", "nir"
_SOIL, _LEAF = np.array([[0.52, 0.46, 0.4, 0.58], [0.2, 0.42, 0.16, 0.8]], np.float32)[
    ..., None, None
]
_MOST_PIXELS = 6000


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
