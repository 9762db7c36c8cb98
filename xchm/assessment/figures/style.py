"""What the figures share."""

from collections.abc import Mapping
from typing import Any

BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#777777"
SETTINGS: dict[Any, Any] = {
    "text.parse_math": False,  # Names and units are the user's, and may hold a $.
    "axes.formatter.use_mathtext": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": "medium",
    "legend.frameon": False,
    "legend.fontsize": "small",
}


def with_units(text: str, attrs: Mapping[Any, Any]) -> str:
    """
    >>> with_units("slope", {"units": "degree"}), with_units("n_obs", {"units": "1"})
    ('Slope, degree', 'N_obs')
    """
    units = attrs.get("units") or "1"
    return text[:1].upper() + text[1:] + f", {units}" * (units != "1")


def diagonal(axes: Any, low: float, high: float) -> None:
    axes.plot([low, high], [low, high], "--", color=GREY, linewidth=1, zorder=1)
    axes.set(xlim=(low, high), ylim=(low, high), aspect="equal")
