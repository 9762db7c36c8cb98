"""Everything that a model of plots knows besides its weights. The types are the file's schema."""

from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct

from xchm.model.footprint import Footprint
from xchm.model.spec import Positive, check_scores
from xchm.names import check_target_name
from xchm.networks.dimensions import PlotMethod
from xchm.uncertainty.calibration import Calibration
from xchm.uncertainty.correlation import Correlation
from xchm.uncertainty.spread import Spread

SIDES = 8, 512  # Of a plot, in pixels.
SIZES = 0.01, 1000.0  # And in metres.
SPLIT = "cross-validated"


class PlotTarget(Struct, frozen=True):
    name: str
    units: str | None
    non_negative: bool
    spread: Spread
    calibration: Calibration
    correlation: Correlation
    ceiling: float | None = None

    def __post_init__(self) -> None:
        check_target_name(self.name)

    def variance(self, estimate: np.ndarray) -> np.ndarray:
        return self.calibration(self.spread(estimate))


class PlotSpec(Struct, frozen=True):
    """See docs/formats.md for the meaning of each field."""

    method: PlotMethod
    bands: tuple[Literal["red", "green", "blue", "nir"], ...]
    size: Annotated[float, Meta(ge=SIZES[0], le=SIZES[1])]
    side: Annotated[int, Meta(ge=SIDES[0], le=SIDES[1], multiple_of=2)]
    white: Positive
    brightness: Positive
    levels: tuple[float, float, float]
    familiar: tuple[tuple[float, float], ...]
    targets: Annotated[tuple[PlotTarget, ...], Meta(min_length=1)]
    simulated: bool
    scores: dict[str, dict[str, float]]
    training: dict[str, Any]
    trained_on: Footprint = Footprint()

    def __post_init__(self) -> None:
        if len(self.familiar) != len(self.bands) or len({"red", "green"} & set(self.bands)) != 2:
            raise ValueError("it needs red and green, and a familiar range for each band")
        if not len({t.name for t in self.targets}) == len(self.targets) >= len(self.scores):
            raise ValueError("its targets need a name each, and at most one row of scores")
        check_scores(self.scores, "r", "plots")
