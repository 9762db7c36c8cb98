"""Infer how a cube's values are coded, and turn them into reflectance."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import xarray as xr

from xchm.core.windows import Window
from xchm.errors import CubeError
from xchm.imagery.acquisitions import OFFSET, ItemMetadata
from xchm.imagery.sentinel2 import BANDS

SCALE = 10_000  # Digital numbers to one unit of reflectance.
REFLECTANCE_LIMIT = 10  # No reflectance is this high, and no image's digital numbers this low.
# As float32, so that a kernel that compares them with float32 need not widen it.
_LOWEST, _SATURATED, _INFINITY = np.array([-999.5, 65_535, np.inf], np.float32)
_DARKEST_MEDIAN = -400
_WIDE_AREA = 1000  # Pixels.

_SIDE = 128
# Dark over vegetation or water, and seldom negative.
_DARK_FIRST = ("B10", "B04", "B11", "B12", "B03")

_DARK = 800  # With the offset, this would be a reflectance of -0.02.
_OFFSET_INTRODUCED = np.datetime64("2022-01-25")
_CLOUD_OR_SNOW = (8, 9, 10, 11)

Layers = Mapping[str, xr.Variable]
Records = Sequence[Sequence[ItemMetadata]]
# One window of each of the steps given.
Sampler = Callable[[list[int]], Iterable[tuple[int, Mapping[str, np.ndarray]]]]


@dataclass(frozen=True, eq=False)
class Radiometry:
    """The file's number is ``value * gain + undo[step]``; ``offset[step]`` comes off that."""

    gain: int
    undo: np.ndarray
    offset: np.ndarray
    nodata: Mapping[str, float]
    zero_is_valid: bool = False

    def as_plain_data(self) -> list[Any]:
        """Give every field as numbers and text, so that a hash does not depend on this class."""
        nodata = [[band, float(value)] for band, value in sorted(self.nodata.items())]
        return [self.gain, self.undo, self.offset, nodata, self.zero_is_valid]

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


def infer_radiometry(
    layers: Layers, times: np.ndarray, records: Records, offset: Any, origin: str | None
) -> Radiometry:
    """``origin`` is "prepared", "stackstac" or None; ``offset`` is the user's argument."""
    bands = {name: layer for name, layer in layers.items() if name in BANDS}
    stated = None if offset is None else _stated_offsets(offset, len(times))
    none = np.zeros(len(times))
    radiometry = Radiometry(1, none, none, _nodata(bands))
    band = dark_bands(list(bands))[0]
    sample = np.empty(0)
    if bands[band].dtype.kind == "f":
        trusted = origin == "prepared" and stated is None and bands[band].chunks is not None
        if not trusted:
            sample = _first_values(
                bands[band], radiometry.nodata.get(band), _clearest_first(records)
            )
        if np.median(np.abs(sample)) < REFLECTANCE_LIMIT if sample.size else origin is not None:
            radiometry = replace(radiometry, gain=SCALE)
    if radiometry.gain == SCALE and origin == "prepared":
        return replace(radiometry, offset=none if stated is None else stated, zero_is_valid=True)

    declared = np.array([found[0].declared for found in records], float)
    rescaled = (radiometry.gain == SCALE and origin == "stackstac") & np.isfinite(declared)
    radiometry = replace(radiometry, undo=np.where(rescaled, declared, 0))
    if stated is not None:
        return replace(radiometry, offset=stated)

    steps = list(zip(times, records, strict=True))
    offsets = np.array([_common_offset(*step) for step in steps], float)
    usual = np.array([found[0].usual_offset(time) for time, found in steps], float)
    if radiometry.gain == SCALE:
        # Whoever scaled these by hand may or may not have taken the offset off.
        offsets[~rescaled & (offsets == OFFSET)] = usual[~rescaled] = np.nan
    radiometry = replace(radiometry, offset=np.nan_to_num(offsets))
    if radiometry.undo.any() and not _as_stackstac_left_them(sample):
        _confirm_scaling(layers, radiometry, records)
    if unknown := np.flatnonzero(np.isnan(offsets)).tolist():
        unproven = _unproven(layers, radiometry, unknown, times, records)
        if unsettled := [step for step in unproven if usual[step] != OFFSET]:
            raise _unsettled(unsettled, times)
        radiometry.offset[unproven] = OFFSET
    return radiometry


def _stated_offsets(offset: Any, steps: int) -> np.ndarray:
    values = np.asarray(offset)
    if values.shape not in ((), (steps,)) or not np.isin(values, (0, OFFSET)).all():
        raise CubeError(
            f"offset= is the digital number to subtract: 0 or {OFFSET}, once or for each of the "
            f"{steps} time steps. Got {np.array2string(values, threshold=6)}."
        )
    return np.broadcast_to(values, steps).astype(float)


def _nodata(bands: Layers) -> dict[str, float]:
    """Loaders and undecoded files leave it in an attribute."""
    return {
        name: float(band.attrs[key])
        for name, band in bands.items()
        for key in ("nodata", "_FillValue", "missing_value")
        if band.attrs.get(key) is not None
    }


def _clearest_first(records: Records) -> list[int]:
    return np.argsort([found[0].cloud_cover for found in records], kind="stable").tolist()


def _first_values(band: xr.Variable, nodata: float | None, steps: list[int]) -> np.ndarray:
    for window in sample_windows(band.shape):
        for _, sample in read_sample({"band": band}, steps, window):
            values = sample["band"]
            values = values[np.isfinite(values) & (values != 0) & (values > -OFFSET)]
            if (values := values[values != nodata]).size:
                return values
    return np.empty(0)


def _common_offset(time: np.datetime64, records: Sequence[ItemMetadata]) -> int | None:
    offsets = {0 if record.usual_offset(time) == 0 else record.offset for record in records}
    if len(offsets) > 1:
        raise CubeError(
            f"The items at {str(time)[:19]} differ in their offset, and can't be told apart in "
            f"the cube: {[record.id for record in records]}. Keep one processing baseline, or "
            "load with groupby='id' and pass offset=, one value a time step."
        )
    return offsets.pop()


def _as_stackstac_left_them(values: np.ndarray) -> bool:
    """Its two operations leave rounding errors that other arithmetic does not."""
    numbers = np.rint(values.astype(np.float64) * SCALE)
    return bool(((values == (numbers + OFFSET) * 1e-4 - 0.1) | (values == numbers * 1e-4)).all())


def _confirm_scaling(layers: Layers, radiometry: Radiometry, records: Records) -> None:
    """Accept edited values only if they come out as dark as real ground."""
    dark, steps = _dark_layers(layers), [i for i in _clearest_first(records) if radiometry.undo[i]]
    for window in sample_windows(next(iter(dark.values())).shape):
        for step, sample in islice(read_sample(dark, steps, window), 10):
            if _shares_under(_DARK + radiometry.offset[step], sample, radiometry, step) >= 0.01:
                return
    raise CubeError(
        "These values are not as stackstac scaled them, so their offset is unknown. Prepare the "
        f"stack as loaded, before any arithmetic; or, if they are true reflectance already, pass "
        f"offset={OFFSET} to .chm.prepare(), which leaves them as they are."
    )


def _unproven(
    layers: Layers, radiometry: Radiometry, steps: list[int], times: np.ndarray, records: Records
) -> list[int]:
    sampled = _dark_layers(layers) | {n: layers[n] for n in layers if n == "SCL"}
    windows = sample_windows(next(iter(sampled.values())).shape)
    rounds = [partial(read_sample, sampled, window=window) for window in windows]
    return unproven_steps(rounds, radiometry, steps, times, records)


def unproven_steps(
    rounds: Iterable[Sampler],
    radiometry: Radiometry,
    steps: list[int],
    times: np.ndarray,
    records: Records,
) -> list[int]:
    """Dark pixels prove that a step has no offset. Nothing in the pixels proves that it has.

    In a cube without metadata in which most steps are proven, a step also passes if it shows no
    ground, or if it predates the offset and has any value under it.
    """
    unproven, shows_ground, leans = list(steps), set(), set()
    for sampler in rounds:
        for step, sample in sampler(list(unproven)):
            dark = _shares_under(_DARK, sample, radiometry, step)
            if dark >= 0.01:
                unproven.remove(step)
            elif not np.isnan(dark):
                if np.isin(sample.get("SCL", 0), _CLOUD_OR_SNOW).mean() < 0.9:
                    shows_ground.add(step)
                if times[step] < _OFFSET_INTRODUCED and _shares_under(
                    OFFSET, sample, radiometry, step
                ):
                    leans.add(step)
    undocumented = all(record.baseline is None for found in records for record in found)
    if undocumented and len(steps) >= 2 * len(unproven):
        return [step for step in unproven if step in shows_ground - leans]
    return unproven


def _unsettled(steps: list[int], times: np.ndarray) -> CubeError:
    dates = ", ".join(str(times[step])[:10] for step in steps[:4])
    return CubeError(
        f"Can't tell whether the pixels carry Sentinel-2's +{OFFSET} offset at {len(steps)} of "
        f"{len(times)} time steps ({dates}): they show nothing dark. Call .chm.prepare(items=...) "
        f"with the cube's STAC items, or .chm.prepare(offset=...) with 0, {OFFSET} or one of those "
        "a time step."
    )


def _shares_under(
    limit: float, sample: Mapping[str, np.ndarray], radiometry: Radiometry, step: int
) -> float:
    """The largest share of a band's pixels under ``limit``; NaN if no pixel is valid."""
    shares = []
    for band in sample.keys() & BANDS.keys():
        numbers = radiometry.file_numbers(sample[band], band, step)
        if valid := np.isfinite(numbers).sum():
            shares.append((numbers < limit).sum() / valid)
    return max(shares, default=np.nan)


def _dark_layers(layers: Layers) -> dict[str, xr.Variable]:
    return {name: layers[name] for name in dark_bands([n for n in layers if n in BANDS])}


def dark_bands(bands: Sequence[str]) -> list[str]:
    return list(dict.fromkeys([b for b in _DARK_FIRST if b in bands] + list(bands)))[:3]


def sample_windows(shape: tuple[int, ...]) -> list[Window]:
    """Up to nine windows, the middle one first. They cover a small cube whole."""

    def along(size: int) -> list[slice]:
        if size <= 2 * _SIDE:
            return [slice(0, size)]
        starts = (round(size * share - _SIDE / 2) for share in (1 / 2, 1 / 6, 5 / 6))
        return [slice(max(start, 0), start + _SIDE) for start in starts]

    return [(rows, columns) for rows in along(shape[-2]) for columns in along(shape[-1])]


def read_sample(
    layers: Mapping[str, xr.Variable], steps: Sequence[int], window: Window
) -> Iterator[tuple[int, dict[str, np.ndarray]]]:
    """Each step's window, read in growing batches, as callers often stop at the first."""
    start, count = 0, 2
    while batch := list(steps[start : start + count]):
        cut = {name: layer[:, *window][batch] for name, layer in layers.items()}
        loaded = xr.Dataset(cut).compute()
        for i, step in enumerate(batch):
            yield step, {name: loaded.variables[name].values[i] for name in layers}
        start, count = start + count, min(4 * count, 128)
