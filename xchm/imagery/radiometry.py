"""Find the scale and the offset of a cube's values, and convert the values to reflectance."""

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
_WIDE_AREA = 1000  # In pixels.
_SAMPLE_SIDE = 128
# These bands are dark over vegetation or water, and seldom negative.
_DARK_FIRST = ("B10", "B04", "B11", "B12", "B03")
_DARK = 800  # With the offset, this would be a reflectance of -0.02.
_OFFSET_INTRODUCED = np.datetime64("2022-01-25")
_CLOUD_OR_SNOW = (8, 9, 10, 11)

Layers = Mapping[str, xr.Variable]
StepMetadata = Sequence[Sequence[ItemMetadata]]
Sample = Mapping[str, np.ndarray]  # One window of a few layers, at one time step.
# Reads one window at each of the given time steps.
Sampler = Callable[[list[int]], Iterable[tuple[int, Sample]]]


@dataclass(frozen=True, eq=False)
class Radiometry:
    """How the values of a cube relate to the digital numbers in Sentinel-2's files.

    The file's number is ``value * gain + undo[step]``, where ``undo`` restores what a loader
    subtracted. Subtracting ``offset[step]`` from that number gives reflectance times `SCALE`.
    """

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
        """Give the gain, undo, nodata in this ``dtype``, smallest valid magnitude and offset."""
        nodata = self.nodata.get(band, np.nan)
        nodata = dtype.type(nodata) if dtype.kind == "f" else nodata
        least = 0.0 if self.zero_is_valid else 0.01
        return self.gain, self.undo[step], nodata, least, self.offset[step]

    def file_numbers(self, values: np.ndarray, band: str, step: int) -> np.ndarray:
        """Give the digital numbers as the file had them, with NaN where they are missing."""
        if values.dtype == np.uint16 and band not in self.nodata and self.gain == 1:
            # Files hold this type. For it, float32 is exact and five times as fast.
            numbers = values.astype(np.float32)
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
        """Give reflectance times `SCALE`, with NaN where it is missing."""
        numbers = self.file_numbers(values, band, step)
        if offset := float(self.offset[step]):
            numbers -= offset
        self._check(numbers, band, step)
        return numbers

    def mosaic_band(self, band: str, steps: Sequence[int], images: np.ndarray) -> np.ndarray:
        """Mosaic the images of one acquisition, and give their reflectance."""
        pairs = zip(steps, images, strict=True)
        return reflectance(mosaic(self.decode(image, band, step) for step, image in pairs))

    def mosaic_clouds(
        self, band: str, steps: Sequence[int], clouds: Any, guides: Iterable[np.ndarray]
    ) -> np.ndarray:
        """Mosaic a cloud layer, taking each pixel from the same time step as the band does.

        ``guides`` are the band's images. A cloud layer can't show its own gaps, as zero may be a
        value.
        """
        if len(steps) == 1:
            return clouds[0]
        pairs = zip(guides, steps, strict=True)
        valid = [np.isfinite(self.file_numbers(guide, band, step)) for guide, step in pairs]
        return np.take_along_axis(np.asarray(clouds), np.argmax(valid, axis=0)[None], 0)[0]

    def _check(self, numbers: np.ndarray, band: str, step: int) -> None:
        """Refuse an impossible median. After arithmetic, metadata may no longer fit the pixels."""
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
    """Say which digital numbers are missing. ``values`` are the cube's own, before scaling.

    This takes arrays, and also scalars inside a kernel.
    """
    impossible = (numbers < _LOWEST) | (numbers == _SATURATED) | (numbers == _INFINITY)
    return impossible | ((-least < numbers) & (numbers < least)) | (values == nodata)


def is_ordinary(number: Any, offset: float, gain: float) -> bool:
    """Say whether a decoded number lies in the range in which no median is refused."""
    whole = gain != 1 or number + offset >= 1
    return whole and _DARKEST_MEDIAN <= number <= REFLECTANCE_LIMIT * SCALE


def sample_stride(shape: tuple[int, ...]) -> int:
    """Give the step between the pixels from which an image's median is estimated."""
    return max(min(shape[0], shape[1]) // 64, 1)


def mosaic(decoded: Iterator[np.ndarray]) -> np.ndarray:
    """Fill the gaps of the first image from the others, and read no more of them than needed."""
    numbers = next(decoded)
    while np.isnan(numbers.min()) and (below := next(decoded, None)) is not None:
        np.copyto(numbers, below, where=np.isnan(numbers))
    return numbers


def reflectance(numbers: np.ndarray) -> np.ndarray:
    """Convert decoded numbers to float32 reflectance. This overwrites the input."""
    numbers /= SCALE
    return numbers.astype(np.float32, copy=False)


def infer_radiometry(
    layers: Layers, times: np.ndarray, metadata: StepMetadata, offset: Any, origin: str | None
) -> Radiometry:
    """Find a cube's radiometry from its metadata, and from a few pixels where necessary.

    ``offset`` is the user's argument. ``origin`` is "prepared", "stackstac" or None.
    """
    bands = {name: layer for name, layer in layers.items() if name in BANDS}
    stated = None if offset is None else _stated_offsets(offset, len(times))
    zeros = np.zeros(len(times))
    radiometry = Radiometry(1, zeros, zeros, _nodata(bands))
    dark = {name: bands[name] for name in dark_bands(list(bands))}
    band, darkest = next(iter(dark.items()))
    sample = np.empty(0)
    if darkest.dtype.kind == "f":
        trusted = origin == "prepared" and stated is None and darkest.chunks is not None
        if not trusted:
            sample = _first_values(darkest, radiometry.nodata.get(band), _clearest_first(metadata))
        is_reflectance = origin is not None
        if sample.size:
            is_reflectance = bool(np.median(np.abs(sample)) < REFLECTANCE_LIMIT)
        if is_reflectance:
            radiometry = replace(radiometry, gain=SCALE)
    if radiometry.gain == SCALE and origin == "prepared":
        return replace(radiometry, offset=zeros if stated is None else stated, zero_is_valid=True)

    declared = np.array([found[0].declared for found in metadata], float)
    rescaled = (radiometry.gain == SCALE and origin == "stackstac") & np.isfinite(declared)
    radiometry = replace(radiometry, undo=np.where(rescaled, declared, 0))
    if stated is not None:
        return replace(radiometry, offset=stated)

    steps = list(zip(times, metadata, strict=True))
    offsets = np.array([_common_offset(*step) for step in steps], float)
    usual = np.array([found[0].usual_offset(time) for time, found in steps], float)
    if radiometry.gain == SCALE:
        # Whoever scaled these by hand may or may not have taken the offset off.
        offsets[~rescaled & (offsets == OFFSET)] = usual[~rescaled] = np.nan
    radiometry = replace(radiometry, offset=np.nan_to_num(offsets))
    if radiometry.undo.any() and not _as_stackstac_left_them(sample):
        _confirm_scaling(dark, radiometry, metadata)
    if unknown := np.flatnonzero(np.isnan(offsets)).tolist():
        sampled = dark | {name: layers[name] for name in layers if name == "SCL"}
        rounds = [partial(read_sample, sampled, window=w) for w in sample_windows(darkest.shape)]
        unproven = unproven_steps(rounds, radiometry, unknown, times, metadata)
        if undecided := [step for step in unproven if usual[step] != OFFSET]:
            dates = ", ".join(str(times[step])[:10] for step in undecided[:4])
            raise CubeError(
                f"Can't tell whether the pixels carry Sentinel-2's +{OFFSET} offset at "
                f"{len(undecided)} of {len(times)} time steps ({dates}): they show nothing dark. "
                "Call .chm.prepare(items=...) with the cube's STAC items, or "
                f".chm.prepare(offset=...) with 0, {OFFSET} or one of those a time step."
            )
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
    """Read each band's nodata value, which loaders and undecoded files leave in an attribute."""
    return {
        name: float(band.attrs[key])
        for name, band in bands.items()
        for key in ("nodata", "_FillValue", "missing_value")
        if band.attrs.get(key) is not None
    }


def _clearest_first(metadata: StepMetadata) -> list[int]:
    return np.argsort([found[0].cloud_cover for found in metadata], kind="stable").tolist()


def _first_values(band: xr.Variable, nodata: float | None, steps: list[int]) -> np.ndarray:
    """Give the valid values of the first sample that has any."""
    for window in sample_windows(band.shape):
        for _, sample in read_sample({"band": band}, steps, window):
            values = sample["band"]
            values = values[np.isfinite(values) & (values != 0) & (values > -OFFSET)]
            if (values := values[values != nodata]).size:
                return values
    return np.empty(0)


def _common_offset(time: np.datetime64, metadata: Sequence[ItemMetadata]) -> int | None:
    offsets = {0 if meta.usual_offset(time) == 0 else meta.offset for meta in metadata}
    if len(offsets) > 1:
        raise CubeError(
            f"The items at {str(time)[:19]} differ in their offset, and can't be told apart in "
            f"the cube: {[meta.id for meta in metadata]}. Keep one processing baseline, or "
            "load with groupby='id' and pass offset=, one value a time step."
        )
    return offsets.pop()


def _as_stackstac_left_them(values: np.ndarray) -> bool:
    """Say whether the values have exactly the rounding errors that stackstac's scaling leaves."""
    numbers = np.rint(values.astype(np.float64) * SCALE)
    return bool(((values == (numbers + OFFSET) * 1e-4 - 0.1) | (values == numbers * 1e-4)).all())


def _confirm_scaling(dark: Layers, radiometry: Radiometry, metadata: StepMetadata) -> None:
    """Accept edited values only if they come out as dark as real ground."""
    steps = [i for i in _clearest_first(metadata) if radiometry.undo[i]]
    for window in sample_windows(next(iter(dark.values())).shape):
        for step, sample in islice(read_sample(dark, steps, window), 10):
            if _share_under(_DARK + radiometry.offset[step], sample, radiometry, step) >= 0.01:
                return
    raise CubeError(
        "These values are not as stackstac scaled them, so their offset is unknown. Prepare the "
        f"stack as loaded, before any arithmetic; or, if they are true reflectance already, pass "
        f"offset={OFFSET} to .chm.prepare(), which leaves them as they are."
    )


def unproven_steps(
    rounds: Iterable[Sampler],
    radiometry: Radiometry,
    steps: list[int],
    times: np.ndarray,
    metadata: StepMetadata,
) -> list[int]:
    """Give the time steps whose pixels do not rule out the offset.

    Dark pixels prove that a step has no offset, but no pixels can prove that it has one. There are
    two exceptions in a cube without metadata, if at least half of its steps are proven. A step is
    then also cleared if it shows no ground, or if it is older than the offset and has any value
    below it.
    """
    unproven, shows_ground, probably_without = list(steps), set(), set()
    for sampler in rounds:
        for step, sample in sampler(list(unproven)):
            dark = _share_under(_DARK, sample, radiometry, step)
            if dark >= 0.01:
                unproven.remove(step)
            elif not np.isnan(dark):
                if np.isin(sample.get("SCL", 0), _CLOUD_OR_SNOW).mean() < 0.9:
                    shows_ground.add(step)
                is_early = times[step] < _OFFSET_INTRODUCED
                if is_early and _share_under(OFFSET, sample, radiometry, step):
                    probably_without.add(step)
    undocumented = all(meta.baseline is None for found in metadata for meta in found)
    if undocumented and len(steps) >= 2 * len(unproven):
        return [step for step in unproven if step in shows_ground - probably_without]
    return unproven


def _share_under(limit: float, sample: Sample, radiometry: Radiometry, step: int) -> float:
    """Give the largest share of any band's pixels under ``limit``, or NaN if none is valid."""
    shares = []
    for band in sample.keys() & BANDS.keys():
        numbers = radiometry.file_numbers(sample[band], band, step)
        if valid := np.isfinite(numbers).sum():
            shares.append((numbers < limit).sum() / valid)
    return max(shares, default=np.nan)


def dark_bands(bands: Sequence[str]) -> list[str]:
    """Choose up to three bands that are the most likely to show dark pixels."""
    return list(dict.fromkeys([b for b in _DARK_FIRST if b in bands] + list(bands)))[:3]


def sample_windows(shape: tuple[int, ...]) -> list[Window]:
    """Give up to nine windows, with the middle one first. They cover all of a small cube."""

    def along(size: int) -> list[slice]:
        if size <= 2 * _SAMPLE_SIDE:
            return [slice(0, size)]
        starts = (round(size * share - _SAMPLE_SIDE / 2) for share in (1 / 2, 1 / 6, 5 / 6))
        return [slice(max(start, 0), start + _SAMPLE_SIDE) for start in starts]

    return [(rows, columns) for rows in along(shape[-2]) for columns in along(shape[-1])]


def read_sample(layers: Layers, steps: list[int], window: Window) -> Iterator[tuple[int, Sample]]:
    """Read the window at each step. Batches start small, as callers often stop at the first."""
    start, count = 0, 2
    while batch := steps[start : start + count]:
        cut = {name: layer[:, *window][batch] for name, layer in layers.items()}
        loaded = xr.Dataset(cut).compute()
        for i, step in enumerate(batch):
            yield step, {name: loaded.variables[name].values[i] for name in layers}
        start, count = start + count, min(4 * count, 128)
