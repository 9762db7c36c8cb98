"""Shots from GEDI L2A granules, releases 1 to 3."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from xchm.errors import LabelError
from xchm.grid import Grid
from xchm.reference.points import Points, on_grid, pixel_positions
from xchm.reference.reading import Reading
from xchm.reference.units import Gauge

DEFAULT_RH = 98
_FLAGS = ("l2a_quality_flag_rel3", "quality_flag")
FILTERS = (*_FLAGS, "degrade_flag", "sensitivity", "beam", "solar_elevation")
BEAMS = {f"BEAM{number:04b}" for number in (0, 1, 2, 3, 5, 6, 8, 11)}
_FIRST_POWER_BEAM = 0b0101


def good_shots(fields: Mapping[str, np.ndarray], reading: Reading) -> Any:
    """By whichever of `FILTERS` the shots have."""
    for keyword, field in ("power_beams", "beam"), ("night", "solar_elevation"):
        if getattr(reading, keyword) and field not in fields:
            raise LabelError(f"{keyword}=True needs the shots' {field}, which the reference lacks.")
    good = next((fields[flag] == 1 for flag in _FLAGS if flag in fields), np.True_)
    good = good & (fields.get("degrade_flag", 0) == 0)
    sensitivity = fields.get("sensitivity", 1)
    good = good & (sensitivity >= reading.sensitivity) & (sensitivity <= 1)
    if reading.power_beams:
        good = good & (fields["beam"] >= _FIRST_POWER_BEAM)
    return good & (fields["solar_elevation"] < 0) if reading.night else good


def read_granule(source: Any, reading: Reading, grid: Grid | None) -> Iterator[Points]:
    """A beam at a time. Heights, most of the file, are read only over the grid."""
    import h5py

    path = getattr(source, "filename", source)
    if reading.target != "height":
        raise LabelError(f"GEDI L2A holds heights, not {reading.target}. Leave target= out.")
    try:
        with h5py.File(path) as granule:
            beams = [beam for name, beam in granule.items() if name in BEAMS and "rh" in beam]
            if not beams:
                raise KeyError("no BEAM group has rh")
            for beam in beams:
                yield _read_beam(beam, reading, grid)
    except (OSError, KeyError) as error:
        raise LabelError(
            f"Can't read {path} as GEDI L2A ({error}). Pass a whole GEDI02_A granule, or a subset "
            "with its rh, quality flags and lowest mode's position."
        ) from None


def _read_beam(beam: Any, reading: Reading, grid: Grid | None) -> Points:
    from pyproj import CRS

    fields = {name: beam[name][:] for name in FILTERS if name in beam}
    if not fields.keys() & _FLAGS:
        raise KeyError("it has no quality flag")
    x, y, crs = beam["lon_lowestmode"][:], beam["lat_lowestmode"][:], CRS(4326)
    good = good_shots(fields, reading) & (np.abs(y) <= 90)
    rh, heights = DEFAULT_RH if reading.rh is None else int(reading.rh), np.full(len(x), np.nan)
    if grid and len(
        wanted := np.flatnonzero(good & on_grid(*pixel_positions(x, y, crs, grid), grid))
    ):
        rows = slice(wanted[0], wanted[-1] + 1)
        heights[rows] = beam["rh"][rows, rh]
    gauge = Gauge.of("m", replace(reading, units=None))
    return Points(x[good], y[good], heights[good], crs, gauge, rh)
