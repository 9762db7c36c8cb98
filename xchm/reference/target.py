"""The target's name and units, and whether the labels can be what they claim to be."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from xchm.errors import LabelError
from xchm.reference.raster import Labels

_METRES = {"m", "metre", "metres", "meter", "meters"}
_TAKEN = {"variance", "aleatoric", "epistemic", "n_obs", "x", "y", "year", "spatial_ref"}
_LOWEST_CANOPY, _TALLEST_TREE = -10, 120


def check_name(target: str) -> None:
    if not isinstance(target, str) or not re.fullmatch(r"[^\W\d]\w*", target) or target in _TAKEN:
        raise LabelError(
            f"target={target!r} can't name a map's variable. Use letters, digits and underscores, "
            f"and none of {sorted(_TAKEN)}."
        )


def settle_units(target: str, units: str | None, labels: Sequence[Labels]) -> str | None:
    """The argument, else the references' own, else metres for height."""
    stated = [units] if units else [site.units for site in labels if site.units]
    distinct = {"m" if name.strip().lower() in _METRES else name for name in stated}
    if len(distinct) > 1:
        raise LabelError(f"The references are in {sorted(distinct)}. Convert them to one unit.")
    settled = distinct.pop() if distinct else "m" if target == "height" else None
    if target == "height" and settled == "m":
        for site in labels:
            _check_heights(site.values)
    return settled


def _check_heights(values: np.ndarray) -> None:
    """Refuse a raster that is not heights in metres, and blank the odd impossible pixel."""
    impossible = (values < _LOWEST_CANOPY) | (values > _TALLEST_TREE)
    if impossible.sum() > 0.001 * np.isfinite(values).sum():
        raise LabelError(
            f"The reference runs from {np.nanmin(values):.4g} to {np.nanmax(values):.4g}, which is "
            "implausible for canopy height in metres. If it is elevation, subtract the terrain; "
            "if it has untagged nodata, mask that; if it is in other units or another quantity, "
            "pass units= or target=."
        )
    values[impossible] = np.nan
