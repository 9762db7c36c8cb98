"""Tell whether a map was changed in a way that its error bars have not followed.

xarray keeps attributes through arithmetic, so they can't tell. Instead, the last three bits of
each variance are a checksum of the pixel. That changes the variance by under a millionth, and
it survives cutting, masking, merging and storing.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from xchm.core.grid import Bounds, Frame, Grid, transformer
from xchm.errors import XchmError

CHECKSUM, GRID = "xchm_checksum", "xchm_grid"
_BITS, _SAMPLE = 3, 4096
_TALLEST_TREE = 120


def with_checksum(estimate: np.ndarray, variance: np.ndarray) -> np.ndarray:
    first, second = (np.asarray(part, np.float32).view(np.uint32) for part in (estimate, variance))
    high = second >> _BITS
    mixed = (first ^ (first >> 15) ^ (high * np.uint32(0x85EBCA6B))) * np.uint32(0x9E3779B1)
    marked = ((high << _BITS) | (mixed >> (32 - _BITS))).view(np.float32)
    return np.where(np.isfinite(variance) & (variance > 0), marked, second.view(np.float32))


def origin_attrs(grid: Grid) -> dict[str, Any]:
    """Give the attributes of a map whose variances have checksums, and that was made on a grid."""
    assert grid.crs is not None
    west, _, _, north = grid.bounds
    size = float(grid.pixel_width), float(grid.pixel_height)
    frame = Frame(grid.crs.to_string(), west, north, *size, grid.shape)
    return {CHECKSUM: 1, GRID: msgspec.json.encode(frame).decode()}


def _origin(attrs: Mapping[str, Any]) -> Frame | None:
    return msgspec.json.decode(attrs[GRID], type=Frame) if GRID in attrs else None


def original_bounds(attrs: Mapping[str, Any], grid: Grid) -> Bounds | None:
    """Give the area that ``predict`` mapped, in the CRS of the grid that the map has now."""
    assert grid.crs is not None
    if (origin := _origin(attrs)) is None:
        return None
    if grid.crs == origin.crs or grid.crs.is_engineering:
        return origin.bounds
    return transformer(origin.crs, grid.crs.to_wkt()).transform_bounds(*origin.bounds)


@dataclass(frozen=True)
class EditCheck:
    """Refuses edited values. Without checksums, as after resampling, only impossible ones."""

    has_checksums: bool
    floor: float
    highest: float

    @classmethod
    def of(
        cls, attrs: Mapping[str, Any], grid: Grid | None, floor: float, of_trees: bool
    ) -> EditCheck:
        origin = _origin(attrs) if CHECKSUM in attrs else None
        same_pixels = bool(origin and grid and origin.grid().offset_of(grid) is not None)
        return cls(same_pixels, floor, _TALLEST_TREE if of_trees else np.inf)

    def __call__(self, estimate: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """Give the estimates, with NaN where the variance is zero, as in the gaps of a merge."""
        mapped = np.isfinite(estimate) & np.isfinite(variance) & (variance != 0)
        places = np.flatnonzero(mapped & (estimate != 0))  # Users set open ground to zero.
        places = places[:: len(places) // _SAMPLE + 1]
        values, variances = (part.flat[places].astype(np.float32) for part in (estimate, variance))
        if self.has_checksums:
            edited = with_checksum(values, variances) != variances
        else:
            edited = (values < self.floor) | (values > self.highest)
        if np.count_nonzero(edited | (variances < 0)) > 0.4 * len(places):
            raise XchmError(self._refusal())
        return estimate if (variance != 0).all() else np.where(variance != 0, estimate, np.nan)

    def _refusal(self) -> str:
        then = f"delete out.attrs[{CHECKSUM!r}]" if self.has_checksums else "correct its attributes"
        return (
            "The map's values were changed after predict, as by arithmetic, so its error bars no "
            "longer hold. For a difference, use later.chm.change(earlier). For other units, "
            "multiply the results of this call instead. If you have only rounded the values, or "
            f"have scaled the variance by the square of the same factor, {then}."
        )
