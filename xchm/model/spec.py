"""Everything that a model knows besides its weights. The types are the file's schema."""

from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct

from xchm.core.validation import check_target_name
from xchm.model.footprint import Footprint
from xchm.networks.registry import Architecture, PlotMethod
from xchm.uncertainty.applicability import Applicability
from xchm.uncertainty.calibration import Calibration, Mixture, Spread, mix
from xchm.uncertainty.correlogram import Correlation

MOST_MEMBERS = 64
SCORES = {"mae", "rmse", "bias", "coverage_90"}
Positive = Annotated[float, Meta(gt=0)]
Day = Annotated[int, Meta(ge=1, le=365)]

SIDES = 8, 512  # Of a plot, in pixels.
SIZES = 0.01, 1000.0  # And in metres.
SPLIT = "cross-validated"


class Target(Struct, frozen=True):
    """The networks work on (label - mean) / std.

    ``definition`` is the ``aggregate`` that gridded the labels. It and the last three are as in
    `rasterize`.
    """

    name: str
    units: str | None
    definition: str
    mean: float
    std: Positive
    non_negative: bool
    ceiling: float | None = None
    cell: Positive | None = None
    rh: int | None = None

    def __post_init__(self) -> None:
        check_target_name(self.name)

    @property
    def label_options(self) -> dict[str, Any]:
        """The keywords with which another reference means the same."""
        stated = {"aggregate": self.definition, "ceiling": self.ceiling, "cell": self.cell}
        return {"target": self.name, **stated, "rh": self.rh}

    def mixture(self, outputs: np.ndarray) -> Mixture:
        """From (member, mean or log variance, ...) to the target's units, not yet calibrated."""
        # The clip only keeps the variance within float32, whatever the imagery.
        mixed = mix(
            outputs[:, 0].astype(np.float64), outputs[:, 1].astype(np.float64).clip(-30, 30)
        )
        mean = mixed.mean * self.std + self.mean
        mean = mean.clip(min=0) if self.non_negative else mean
        return Mixture(mean, mixed.aleatoric * self.std**2, mixed.epistemic * self.std**2)


class Spec(Struct, frozen=True):
    """See docs/formats.md for the meaning of each field."""

    architecture: Architecture
    members: Annotated[int, Meta(ge=1, le=MOST_MEMBERS)]
    bands: Annotated[tuple[str, ...], Meta(min_length=1, max_length=13)]
    level: Literal["L1C", "L2A"]
    resolution: Positive
    scaling: tuple[tuple[float, ...], tuple[Positive, ...]]
    slots: Annotated[tuple[tuple[Day, Day], ...], Meta(min_length=1, max_length=365)]
    min_slots: Annotated[int, Meta(ge=1)]
    target: Target
    calibration: Calibration
    correlation: Correlation
    familiar: Applicability
    halo: Annotated[int, Meta(ge=0)]
    tolerates_half: bool
    simulated: bool
    scores: dict[str, dict[str, float]]
    training: dict[str, Any]
    trained_on: Footprint = Footprint()
    calibrated_on: Footprint = Footprint()

    def __post_init__(self) -> None:
        if {len(part) for part in (*self.scaling, *self.familiar.centres)} != {len(self.bands)}:
            raise ValueError("the scaling and the familiar imagery need one value a band")
        check_scores(self.scores, "pixels")


def check_scores(scores: dict[str, dict[str, float]], *others: str) -> None:
    if any((SCORES | set(others)) - found.keys() for found in scores.values()):
        raise ValueError(f"each split's scores need {sorted(SCORES | set(others))}")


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
