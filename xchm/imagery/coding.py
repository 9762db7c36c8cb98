"""Turn a cube's stored values into reflectance, step by step, and mosaic a pass."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xchm.errors import CubeError

SCALE = 10_000  # Digital numbers to one unit of reflectance.
REFLECTANCE_LIMIT = 10  # No reflectance is this high, and no image's digital numbers this low.
# As float32, so that a kernel that compares them with float32 need not widen it.
_LOWEST, _SATURATED, _INFINITY = np.array([-999.5, 65_535, np.inf], np.float32)
_DARKEST_MEDIAN = -400
_WIDE_AREA = 1000  # Pixels.


@dataclass(frozen=True, eq=False)
class Coding:
    """The file's number is ``value * gain + undo[step]``; ``offset[step]`` comes off that."""

    gain: int
    undo: np.ndarray
    offset: np.ndarray
    nodata: Mapping[str, float]
    zero_is_valid: bool = False

    def terms(self, dtype: np.dtype, band: str, step: int) -> tuple[float, ...]:
        """The gain, what to undo, nodata as ``dtype`` holds it, the least size, and the offset."""
        nodata = self.nodata.get(band, np.nan)
        nodata = dtype.type(nodata) if dtype.kind == "f" else nodata
        least = 0.0 if self.zero_is_valid else 0.01
        return self.gain, self.undo[step], nodata, least, self.offset[step]

    def file_numbers(self, values: np.ndarray, band: str, step: int) -> np.ndarray:
        """The digital numbers as the file had them, NaN where missing."""
        if values.dtype == np.uint16 and band not in self.nodata and self.gain == 1:
            numbers = values.astype(np.float32)  # What files hold; exact, and five times as fast.
            if values.min() == 0 or values.max() == _SATURATED:
                numbers[(values == 0) | (values == _SATURATED)] = np.nan
            return numbers
        gain, undo, nodata, least, _ = self.terms(values.dtype, band, step)
        numbers = np.multiply(values, gain, dtype=np.float64)
        numbers += undo
        low, high = (f.reduce(numbers, None, initial=1) for f in (np.fmin, np.fmax))
        # Most images have nothing missing but their NaNs.
        if low < (least or _LOWEST) or high >= _SATURATED or band in self.nodata:
            numbers[is_missing(numbers, values, nodata, least)] = np.nan
        return numbers

    def decode(self, values: np.ndarray, band: str, step: int) -> np.ndarray:
        """Reflectance times `SCALE`, NaN where missing."""
        numbers = self.file_numbers(values, band, step)
        if offset := float(self.offset[step]):
            numbers -= offset
        self._check(numbers, band, step)
        return numbers

    def follow(
        self, band: str, steps: Sequence[int], clouds: Any, guides: Iterable[np.ndarray]
    ) -> np.ndarray:
        """Mosaic a cloud layer as the band is, since a cloud layer's own zero may be a value."""
        if len(steps) == 1:
            return clouds[0]
        pairs = zip(guides, steps, strict=True)
        valid = [np.isfinite(self.file_numbers(guide, band, step)) for guide, step in pairs]
        return np.take_along_axis(np.asarray(clouds), np.argmax(valid, axis=0)[None], 0)[0]

    def _check(self, numbers: np.ndarray, band: str, step: int) -> None:
        """Metadata outlives arithmetic on the pixels, so it may no longer describe them."""
        stride = sample_stride(numbers.shape)
        known = numbers[::stride, ::stride]
        known = known[np.isfinite(known)]
        if not known.size:
            return
        typical = np.median(known)
        if is_ordinary(typical, self.offset[step], self.gain):
            return
        seen = f"{band} has a median reflectance of {typical / SCALE:.3g} at time step {step}"
        fractional = 0 < typical + self.offset[step] < 1 and self.gain == 1
        if typical > REFLECTANCE_LIMIT * SCALE or fractional:
            raise CubeError(
                f"{seen}: the cube mixes digital numbers and reflectance, or was rescaled after "
                "prepare. Prepare each source as loaded, and combine or mask afterwards."
            )
        # Atmospheric correction can push the two blue bands below zero over wide areas.
        if typical < _DARKEST_MEDIAN and known.size >= _WIDE_AREA and band not in ("B01", "B02"):
            raise CubeError(
                f"{seen}: the offset came off twice. If you subtracted it yourself, call "
                ".chm.prepare(offset=0); else prepare the cube as loaded, before any arithmetic."
            )


def is_missing(numbers: Any, values: Any, nodata: float, least: float) -> Any:
    """Of a file's numbers and the values that they came from: arrays, or scalars in a kernel."""
    impossible = (numbers < _LOWEST) | (numbers == _SATURATED) | (numbers == _INFINITY)
    return impossible | ((-least < numbers) & (numbers < least)) | (values == nodata)


def is_ordinary(number: Any, offset: float, gain: float) -> bool:
    """Whether a decoded number lies in the range in which no median is refused."""
    whole = gain != 1 or number + offset >= 1
    return whole and _DARKEST_MEDIAN <= number <= REFLECTANCE_LIMIT * SCALE


def sample_stride(shape: tuple[int, ...]) -> int:
    return max(min(shape[0], shape[1]) // 64, 1)


def mosaic(decoded: Iterator[np.ndarray]) -> np.ndarray:
    """Fill the first layer's holes from the others, taking no more of them than that needs."""
    numbers = next(decoded)
    while np.isnan(numbers.min()) and (below := next(decoded, None)) is not None:
        np.copyto(numbers, below, where=np.isnan(numbers))
    return numbers


def reflectance(numbers: np.ndarray) -> np.ndarray:
    numbers /= SCALE
    return numbers.astype(np.float32, copy=False)
