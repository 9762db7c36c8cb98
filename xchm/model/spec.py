"""Everything that a model knows besides its weights. These types are the schema of its file.

docs/formats.md gives the meaning of each field. A field with a default may be absent from a file,
and an unknown field is refused. So a field can be added without changing any stored model.
"""

from typing import Annotated, Any, Literal

import numpy as np
from msgspec import Meta, Struct

from xchm.core.validation import check_target_name
from xchm.model.footprint import Footprint
from xchm.networks.inputs import Scaling, Transform
from xchm.networks.registry import PlotMethod
from xchm.uncertainty.applicability import Applicability
from xchm.uncertainty.calibration import Calibration, Mixture, Spread, mix
from xchm.uncertainty.correlogram import Correlation

MOST_MEMBERS = 64
SENTINEL_2 = "sentinel-2"
SCORES = {"mae", "rmse", "bias", "coverage_90"}
SIDES = 8, 512  # Of a plot in drone imagery, in pixels.
SIZES = 0.01, 1000.0  # The same in metres.
SPLIT = "cross-validated"

Positive = Annotated[float, Meta(gt=0)]
Pixels = Annotated[int, Meta(ge=0, le=1024)]
Day = Annotated[int, Meta(ge=1, le=365)]
Scores = dict[str, dict[str, float]]


class InputGroup(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """The channels that a model takes from one sensor. A static group has no ``slots``."""

    name: str
    sensor: str
    channels: Annotated[tuple[str, ...], Meta(min_length=1, max_length=256)]
    transform: Transform
    mean: tuple[float, ...]
    std: tuple[Positive, ...]
    slots: Annotated[tuple[tuple[Day, Day], ...], Meta(max_length=365)] = ()
    min_slots: Annotated[int, Meta(ge=0)] = 0
    level: Literal["L1C", "L2A"] | None = None
    units: str | None = None
    cloud_mask: str | None = None
    hemisphere: Literal["north", "south"] | None = None

    def __post_init__(self) -> None:
        if not len(self.channels) == len(self.mean) == len(self.std):
            raise ValueError("the scaling needs one value for each channel")

    @property
    def scaling(self) -> Scaling:
        return Scaling(self.mean, self.std, self.transform, static=not self.slots)


class LabelCredit(Struct, frozen=True, forbid_unknown_fields=True):
    """Who made a set of labels, under which licence, and between which dates."""

    name: str
    credit: str = ""
    licence: str = ""
    dates: str = ""


class Target(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """One quantity that a model maps, with what is known about its errors.

    Networks work on (label - mean) / std. A model of drone plots gives no variance of its own,
    and takes it from ``spread``. ``definition`` is the ``aggregate`` that gridded the labels. It,
    ``ceiling``, ``cell`` and ``rh`` are as in `rasterize`.
    """

    name: str
    units: str | None
    quantity: str | None
    non_negative: bool
    maximum: float | None = None
    mean: float = 0.0
    std: Positive = 1.0
    spread: Spread | None = None
    calibration: Calibration
    correlation: Correlation
    definition: str | None = None
    ceiling: float | None = None
    cell: Positive | None = None
    rh: int | None = None
    sources: tuple[LabelCredit, ...] = ()

    def __post_init__(self) -> None:
        check_target_name(self.name)

    @property
    def label(self) -> str:
        return f"{self.name} [{self.units}]" if self.units else self.name

    @property
    def label_options(self) -> dict[str, Any]:
        """The options with which another reference is gridded as the labels were."""
        if self.definition is None:
            return {"target": self.name}
        stated = {"aggregate": self.definition, "ceiling": self.ceiling, "cell": self.cell}
        return {"target": self.name, **stated, "rh": self.rh}

    def bounded(self, estimate: np.ndarray) -> np.ndarray:
        floor = 0 if self.non_negative else -np.inf
        return estimate.clip(floor, np.inf if self.maximum is None else self.maximum)

    def mixture(self, outputs: np.ndarray) -> Mixture:
        """Turn (member, mean or log variance, ...) into the target's units, not yet calibrated."""
        means, log_variances = outputs.astype(np.float64).swapaxes(0, 1)
        mixed = mix(means, log_variances.clip(-30, 30))  # This keeps the variance within float32.
        mean = self.bounded(mixed.mean * self.std + self.mean)
        return Mixture(mean, mixed.aleatoric * self.std**2, mixed.epistemic * self.std**2)

    def variance(self, estimate: np.ndarray) -> np.ndarray:
        """Give the calibrated variance of a drone model's estimates."""
        assert self.spread is not None
        return self.calibration(self.spread(estimate))


class _Common(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, tag_field="kind"):
    targets: Annotated[tuple[Target, ...], Meta(min_length=1)]
    simulated: bool
    scores: Scores
    training: dict[str, Any]
    trained_on: Footprint = Footprint()
    calibrated_on: Footprint = Footprint()

    def _check(self, *other_scores: str) -> None:
        if len({target.name for target in self.targets}) < len(self.targets):
            raise ValueError("each target needs a name of its own")
        needed = SCORES | set(other_scores)
        if any(needed - found.keys() for found in self.scores.values()):
            raise ValueError(f"each split's scores need {sorted(needed)}")


class Spec(_Common, frozen=True, kw_only=True, tag="time-series"):
    """A model of satellite time series. Its first group of inputs is the Sentinel-2 imagery."""

    architecture: str
    architecture_config: dict[str, Any] = {}
    architecture_package: str | None = None
    members: Annotated[int, Meta(ge=1, le=MOST_MEMBERS)]
    inputs: Annotated[tuple[InputGroup, ...], Meta(min_length=1, max_length=32)]
    resolution: Positive
    upscale: Annotated[int, Meta(ge=1)] = 1
    applicability: Applicability
    receptive_radius: Pixels
    radius_per_date: Pixels = 0
    halo: Annotated[int, Meta(ge=0)]
    tolerates_half: bool

    def __post_init__(self) -> None:
        self._check("pixels")
        optical = self.optical
        if (optical.sensor, optical.transform) != (SENTINEL_2, "reflectance") or not (
            optical.level and optical.slots and optical.min_slots
        ):
            raise ValueError("its first input must be Sentinel-2, with a level and date slots")
        if {len(centre) for centre in self.applicability.centres} != {len(optical.channels)}:
            raise ValueError("the familiar imagery needs one value for each channel")
        if self.upscale != 1 or any(group.cloud_mask for group in self.inputs):
            raise ValueError("it uses upscale or cloud_mask, which need a newer xchm")

    @property
    def optical(self) -> InputGroup:
        return self.inputs[0]

    @property
    def scalings(self) -> list[Scaling]:
        return [group.scaling for group in self.inputs]

    @property
    def bands(self) -> tuple[str, ...]:
        return self.optical.channels

    @property
    def level(self) -> str | None:
        return self.optical.level

    @property
    def slots(self) -> tuple[tuple[int, int], ...]:
        return self.optical.slots

    @property
    def min_slots(self) -> int:
        return self.optical.min_slots

    @property
    def target(self) -> Target:
        """The first target. ``fit`` trains on one."""
        return self.targets[0]

    def full_halo(self, dates: int) -> int:
        """Give the halo with which tiles equal the whole image."""
        return self.receptive_radius + self.radius_per_date * dates


class PlotSpec(_Common, frozen=True, kw_only=True, tag="drone-plots"):
    """A model of field plots in drone imagery."""

    method: PlotMethod
    bands: tuple[Literal["red", "green", "blue", "nir"], ...]
    size: Annotated[float, Meta(ge=SIZES[0], le=SIZES[1])]
    side: Annotated[int, Meta(ge=SIDES[0], le=SIDES[1], multiple_of=2)]
    white: Positive
    brightness: Positive
    levels: tuple[float, float, float]
    familiar: tuple[tuple[float, float], ...]

    def __post_init__(self) -> None:
        self._check("r", "plots")
        if len(self.familiar) != len(self.bands) or not {"red", "green"} <= set(self.bands):
            raise ValueError("it needs red and green, and a familiar range for each band")
        if len(self.scores) > len(self.targets) or not all(t.spread for t in self.targets):
            raise ValueError("each target needs a spread, and has at most one row of scores")
