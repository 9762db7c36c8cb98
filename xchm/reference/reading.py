"""How a reference becomes labels."""

import re
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

from xchm.errors import LabelError
from xchm.names import check_target_name, is_height

_RANGES = {"ceiling": (-1e30, 1e30), "cell": (0.1, 100), "sensitivity": (0, 1), "slack": (0, 50)}


@dataclass(frozen=True)
class Reading:
    """The keywords of `rasterize`, which documents them.

    ``as_stated`` is no keyword. It keeps the values in their own units, whatever the target's name.
    """

    target: str = "height"
    units: str | None = None
    aggregate: str = "mean"
    ceiling: float | None = None
    crs: Any = None
    column: str | None = None
    layer: str | None = None
    cell: float | None = None
    rh: int | None = None
    sensitivity: float = 0.9
    power_beams: bool = False
    night: bool = False
    slack: float | None = None
    as_stated: bool = False

    def __post_init__(self) -> None:
        check_target_name(self.target)
        if not re.fullmatch(r"mean|max|median|p(100|\d\d?(\.\d+)?)", str(self.aggregate)):
            raise LabelError(
                "aggregate= must be 'mean', 'max', 'median' or a percentile such as 'p95'; got "
                f"{self.aggregate!r}."
            )
        for key, (low, high) in _RANGES.items():
            value = getattr(self, key)
            if value is not None and not (isinstance(value, Real) and low <= float(value) <= high):
                raise LabelError(
                    f"{key}= must be a number from {low:g} to {high:g}; got {value!r}."
                )
        if self.rh is not None and self.rh not in range(101):
            raise LabelError(f"rh= must be a whole number from 0 to 100; got {self.rh!r}.")
        if self.crs is not None:
            self.crs_or(None)

    @property
    def is_height(self) -> bool:
        return self.target == "height" or (is_height(self.target) and not self.as_stated)

    def for_target_in(self, units: str | None) -> Reading:
        """Read for a model or a map that exists. Its canopy_height may be in centimetres."""
        return replace(self, as_stated=units != "m")

    @property
    def quantile(self) -> float | None:
        """From 0 to 1, or None for the mean."""
        named = {"mean": None, "median": 0.5, "max": 1.0}
        return named[self.aggregate] if self.aggregate in named else float(self.aggregate[1:]) / 100

    def crs_or(self, declared: Any) -> Any:
        """``crs=`` overrides what a file says."""
        from pyproj import CRS
        from pyproj.exceptions import CRSError

        try:
            return declared if self.crs is None else CRS.from_user_input(self.crs)
        except CRSError:
            raise LabelError(f"crs={self.crs!r} is unknown. Use a code: 'EPSG:2154'.") from None
