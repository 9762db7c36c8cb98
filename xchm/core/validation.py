"""Check the arguments and the names that several verbs take."""

from __future__ import annotations

import re
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

from xchm.errors import LabelError, XchmError

CANOPY_HEIGHT = "canopy_height"

_TAKEN = {"variance", "aleatoric", "epistemic", "n_obs", "unfamiliar"}
_TAKEN |= {"x", "y", "year", "spatial_ref"}
_KINDS = r"(canopy|tree|forest|stand|vegetation|top|topof|mean|max|dominant|loreys?|lidar|gedi)*"
_HEIGHT = re.compile(rf"({_KINDS}(heights?|chm){_KINDS}(p?\d+)?|rh\d+|hdom)(m|met(re|er)s)?")


def is_height(target: str) -> bool:
    """Say whether a target is the height of trees, which has units and limits that we know.

    >>> is_height("canopy_height"), is_height("CHM"), is_height("height_growth")
    (True, True, False)
    """
    return bool(_HEIGHT.fullmatch(target.lower().replace("_", "")))


def quantity_of(target: str, units: str | None) -> str | None:
    """Name a target's quantity, if xchm knows it. Models and maps store this beside the name."""
    return CANOPY_HEIGHT if is_height(target) and units == "m" else None


def check_target_name(name: object) -> None:
    if not isinstance(name, str) or not re.fullmatch(r"[^\W\d]\w{0,99}", name) or name in _TAKEN:
        raise LabelError(
            f"target={name!r:.100} can't name a map's variable. Use up to 100 letters, digits and "
            f"underscores, and none of {sorted(_TAKEN)}."
        )


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if value not in list(choices):
        raise XchmError(f"{name}= must be one of {', '.join(map(repr, choices))}; got {value!r}.")


def check_range(name: str, value: Any, low: float, high: float) -> Any:
    """The value as a plain number of the limits' type."""
    whole = isinstance(low, int)
    if not isinstance(value, Integral if whole else Real) or not low <= value <= high:  # type: ignore[operator]
        kind = "a whole number" if whole else "a number"
        raise XchmError(f"{name}= must be {kind} from {low:,} to {high:,}; got {value!r}.")
    return type(low)(value)


SIMULATED, SIMULATED_ITEM = "xchm_simulated", "xchm:simulated"  # GDAL cuts a tag at a colon.
LANDSCAPE = "xchm_landscape"  # Tells apart simulated scenes at the same coordinates.
