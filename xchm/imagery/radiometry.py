"""Settle how a cube's values are coded: from metadata, else from pixels, else refuse."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import xarray as xr

from xchm.errors import CubeError
from xchm.imagery import probe
from xchm.imagery.bands import BANDS
from xchm.imagery.coding import REFLECTANCE_LIMIT, SCALE, Coding
from xchm.imagery.metadata import OFFSET, Record

Layers = Mapping[str, xr.Variable]
Records = Sequence[Sequence[Record]]
# One window of each of the steps given.
Sampler = Callable[[list[int]], Iterable[tuple[int, Mapping[str, np.ndarray]]]]

_DARK = 800  # With the offset, this would be a reflectance of -0.02.
_OFFSET_INTRODUCED = np.datetime64("2022-01-25")
_CLOUD_OR_SNOW = (8, 9, 10, 11)


def settle_coding(
    layers: Layers, times: np.ndarray, records: Records, offset: Any, origin: str | None
) -> Coding:
    """``origin`` is "prepared", "stackstac" or None; ``offset`` is the user's argument."""
    bands = {name: layer for name, layer in layers.items() if name in BANDS}
    stated = None if offset is None else _stated_offsets(offset, len(times))
    none = np.zeros(len(times))
    coding = Coding(1, none, none, _nodata(bands))
    band = probe.dark_bands(list(bands))[0]
    sample = np.empty(0)
    if bands[band].dtype.kind == "f":
        trusted = origin == "prepared" and stated is None and bands[band].chunks is not None
        if not trusted:
            sample = _first_values(bands[band], coding.nodata.get(band), _clearest_first(records))
        if np.median(np.abs(sample)) < REFLECTANCE_LIMIT if sample.size else origin is not None:
            coding = replace(coding, gain=SCALE)
    if coding.gain == SCALE and origin == "prepared":
        return replace(coding, offset=none if stated is None else stated, zero_is_valid=True)

    declared = np.array([found[0].declared for found in records], float)
    rescaled = (coding.gain == SCALE and origin == "stackstac") & np.isfinite(declared)
    coding = replace(coding, undo=np.where(rescaled, declared, 0))
    if stated is not None:
        return replace(coding, offset=stated)

    steps = list(zip(times, records, strict=True))
    offsets = np.array([_common_offset(*step) for step in steps], float)
    usual = np.array([found[0].usual_offset(time) for time, found in steps], float)
    if coding.gain == SCALE:
        # Whoever scaled these by hand may or may not have taken the offset off.
        offsets[~rescaled & (offsets == OFFSET)] = usual[~rescaled] = np.nan
    coding = replace(coding, offset=np.nan_to_num(offsets))
    if coding.undo.any() and not _as_stackstac_left_them(sample):
        _confirm_scaling(layers, coding, records)
    if unknown := np.flatnonzero(np.isnan(offsets)).tolist():
        unproven = _unproven(layers, coding, unknown, times, records)
        if unsettled := [step for step in unproven if usual[step] != OFFSET]:
            raise _unsettled(unsettled, times)
        coding.offset[unproven] = OFFSET
    return coding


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
    for window in probe.windows(band.shape):
        for _, sample in probe.read({"band": band}, steps, window):
            values = sample["band"]
            values = values[np.isfinite(values) & (values != 0) & (values > -OFFSET)]
            if (values := values[values != nodata]).size:
                return values
    return np.empty(0)


def _common_offset(time: np.datetime64, records: Sequence[Record]) -> int | None:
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


def _shares_under(
    limit: float, sample: Mapping[str, np.ndarray], coding: Coding, step: int
) -> float:
    """The largest share of a band's pixels under ``limit``; NaN if no pixel is valid."""
    shares = []
    for band in sample.keys() & BANDS.keys():
        numbers = coding.file_numbers(sample[band], band, step)
        if valid := np.isfinite(numbers).sum():
            shares.append((numbers < limit).sum() / valid)
    return max(shares, default=np.nan)


def _dark_layers(layers: Layers) -> dict[str, xr.Variable]:
    return {name: layers[name] for name in probe.dark_bands([n for n in layers if n in BANDS])}


def _confirm_scaling(layers: Layers, coding: Coding, records: Records) -> None:
    """Accept edited values only if they come out as dark as real ground."""
    dark, steps = _dark_layers(layers), [i for i in _clearest_first(records) if coding.undo[i]]
    for window in probe.windows(next(iter(dark.values())).shape):
        for step, sample in islice(probe.read(dark, steps, window), 10):
            if _shares_under(_DARK + coding.offset[step], sample, coding, step) >= 0.01:
                return
    raise CubeError(
        "These values are not as stackstac scaled them, so their offset is unknown. Prepare the "
        f"stack as loaded, before any arithmetic; or, if they are true reflectance already, pass "
        f"offset={OFFSET} to .chm.prepare(), which leaves them as they are."
    )


def _unproven(
    layers: Layers, coding: Coding, steps: list[int], times: np.ndarray, records: Records
) -> list[int]:
    sampled = _dark_layers(layers) | {n: layers[n] for n in layers if n == "SCL"}
    windows = probe.windows(next(iter(sampled.values())).shape)
    rounds = [partial(probe.read, sampled, window=window) for window in windows]
    return unproven_steps(rounds, coding, steps, times, records)


def _unsettled(steps: list[int], times: np.ndarray) -> CubeError:
    dates = ", ".join(str(times[step])[:10] for step in steps[:4])
    return CubeError(
        f"Can't tell whether the pixels carry Sentinel-2's +{OFFSET} offset at {len(steps)} of "
        f"{len(times)} time steps ({dates}): they show nothing dark. Call .chm.prepare(items=...) "
        f"with the cube's STAC items, or .chm.prepare(offset=...) with 0, {OFFSET} or one of those "
        "a time step."
    )


def unproven_steps(
    rounds: Iterable[Sampler], coding: Coding, steps: list[int], times: np.ndarray, records: Records
) -> list[int]:
    """Dark pixels prove that a step has no offset. Nothing in the pixels proves that it has.

    In a cube without metadata in which most steps are proven, a step also passes if it shows no
    ground, or if it predates the offset and has any value under it.
    """
    unproven, shows_ground, leans = list(steps), set(), set()
    for sampler in rounds:
        for step, sample in sampler(list(unproven)):
            dark = _shares_under(_DARK, sample, coding, step)
            if dark >= 0.01:
                unproven.remove(step)
            elif not np.isnan(dark):
                if np.isin(sample.get("SCL", 0), _CLOUD_OR_SNOW).mean() < 0.9:
                    shows_ground.add(step)
                if times[step] < _OFFSET_INTRODUCED and _shares_under(OFFSET, sample, coding, step):
                    leans.add(step)
    undocumented = all(record.baseline is None for found in records for record in found)
    if undocumented and len(steps) >= 2 * len(unproven):
        return [step for step in unproven if step in shows_ground - leans]
    return unproven
