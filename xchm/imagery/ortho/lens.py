"""See an orthophoto in a model's bands, pixels and brightness. No two flights have the same."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from xchm.errors import CubeError
from xchm.imagery.ortho.bands import HOW
from xchm.imagery.ortho.photo import Photo

_COARSEST = 1.25  # Times the model's pixel.


@dataclass(frozen=True, eq=False, repr=False)
class Lens:
    """``pixel`` is in metres, and ``white`` is the share of full scale that becomes 1."""

    photo: Photo
    bands: Sequence[str]
    pixel: float
    white: float

    def __post_init__(self) -> None:
        photo = self.photo
        if lacking := [band for band in self.bands if band not in photo.names]:
            raise CubeError(f"The model needs {lacking}, and {photo.name} has {photo.names}. {HOW}")
        if self.ratios.min() < 1 / _COARSEST:
            raise CubeError(
                f"The model reads pixels of {self.pixel:.3g} m, and those of {photo.name} are "
                f"{photo.metres.max():.3g} m. Train on imagery as coarse as this."
            )

    @cached_property
    def ratios(self) -> np.ndarray:
        """The photo's rows and columns to one of the model's."""
        return self.pixel / self.photo.metres

    def read(self, corner: Sequence[float], shape: Sequence[int]) -> np.ndarray:
        """(band, y, x), NaN where missing. The corner is in the model's pixels from the photo's.

        Pixels are picked, and averaged only in whole numbers: interpolating would blur the
        texture by an amount that depends on the place.
        """
        picks, factors = [], np.maximum(np.rint(self.ratios), 1).astype(int)
        for start, count, ratio, factor in zip(corner, shape, self.ratios, factors, strict=True):
            centres = (start + (np.arange(count * factor) + 0.5) / factor) * ratio
            picks.append(np.floor(centres + 1e-6).astype(int))
        values = np.full((len(self.bands), *map(len, picks)), np.nan, np.float32)
        inside = [
            slice(*np.searchsorted(p, [0, n]))
            for p, n in zip(picks, self.photo.grid.shape, strict=True)
        ]
        rows, columns = (pick[span] for pick, span in zip(picks, inside, strict=True))
        if len(rows) and len(columns):
            raw = self.photo.raw((slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)))
            raw = raw.take(rows - rows[0], 1).take(columns - columns[0], 2)
            values[:, *inside] = self.photo.decode(raw, self.bands)
        if factors.max() > 1:
            values = values.reshape(-1, shape[0], factors[0], shape[1], factors[1]).mean((2, 4))
        return values if self.white == 1 else values / np.float32(self.white)

    def tile(self, centre: Sequence[float], side: int) -> np.ndarray:
        return self.read([axis - side / 2 for axis in centre], (side, side))
