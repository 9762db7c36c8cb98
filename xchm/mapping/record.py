"""What a map's attributes record about its errors, so that no verb needs the model."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec
import numpy as np

from xchm.errors import XchmError
from xchm.model import Model, Spec
from xchm.model.footprint import Footprint
from xchm.options import OPTIONS
from xchm.uncertainty.calibration import Calibration
from xchm.uncertainty.correlation import Correlation
from xchm.uncertainty.residuals import Residuals

FOOTPRINT = "training_footprint"
WITHHELD = "training_plots_withheld"
# The whole footprints of the maps that this process has made or stored, by the model's identity.
_withheld: dict[str, Footprint] = {}


@dataclass(frozen=True, eq=False)
class ErrorRecord:
    """``reading`` has the keywords that grid a reference as the model's target was."""

    calibration: Calibration
    correlation: Correlation
    seen: Footprint
    reading: dict[str, Any]

    @classmethod
    def of(cls, spec: Spec) -> ErrorRecord:
        seen = spec.trained_on | spec.calibrated_on
        return cls(spec.calibration, spec.correlation, seen, spec.target.reading)

    def to_attrs(self) -> dict[str, Any]:
        return {
            "target_definition": msgspec.json.encode(self.reading).decode(),
            "residual_estimates": list(self.calibration.residuals.estimates),
            "residual_quantiles": np.ravel(self.calibration.residuals.quantiles).tolist(),
            "calibration_raw": list(self.calibration.raw),
            "calibration_calibrated": list(self.calibration.calibrated),
            "correlation_ranges": list(self.correlation.ranges),
            "correlation_shares": list(self.correlation.shares),
            "correlation_blocks": self.correlation.blocks,
            FOOTPRINT: msgspec.json.encode(self.seen).decode(),
        }

    @classmethod
    def from_attrs(cls, attrs: Mapping[str, Any]) -> ErrorRecord:
        def numbers(*names: str) -> list[tuple[float, ...]]:
            # NetCDF gives arrays back, and a list of one as a number.
            return [tuple(np.array(attrs[name], float, ndmin=1).tolist()) for name in names]

        try:
            estimates, quantiles = map(
                np.array, numbers("residual_estimates", "residual_quantiles")
            )
            residuals = Residuals.of(estimates, quantiles.reshape(len(estimates), -1))
            raw, calibrated = numbers("calibration_raw", "calibration_calibrated")
            ranges, shares = numbers("correlation_ranges", "correlation_shares")
            return cls(
                Calibration(raw, calibrated, residuals),
                Correlation(ranges, shares, float(attrs["correlation_blocks"])),
                msgspec.json.decode(attrs.get(FOOTPRINT, "{}"), type=Footprint),
                msgspec.json.decode(attrs["target_definition"], type=dict[str, Any]),
            )
        except (KeyError, TypeError, ValueError, msgspec.DecodeError) as error:
            raise XchmError(
                f"The map's attributes are missing or damaged ({error}). Keep those that predict "
                "gave it, as with .assign_attrs(original.attrs)."
            ) from None


def without_plots(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """Take the positions of field plots out of a map's attributes: inventories keep them secret."""
    if FOOTPRINT not in attrs or WITHHELD in attrs:
        return dict(attrs)
    whole = msgspec.json.decode(attrs[FOOTPRINT], type=Footprint)
    # GEDI's shots go too, since a model from them may have been calibrated on plots.
    public = Footprint() if "plot_size" in attrs else whole.without_plots()
    if public == whole:
        return dict(attrs)
    _withheld[str(attrs.get("model_id"))] = whole
    return {**attrs, FOOTPRINT: msgspec.json.encode(public).decode(), WITHHELD: 1}


def withheld_footprint(model_id: str) -> Footprint | None:
    """Find the whole footprint of a map's model, in this process or in the model that is set."""
    given = OPTIONS["model"] or os.environ.get("XCHM_MODEL")
    if model_id not in _withheld and given:
        model = given if isinstance(given, Model) else Model.load(given)
        if model.identity == model_id:
            return model.spec.trained_on | getattr(model.spec, "calibrated_on", Footprint())
    return _withheld.get(model_id)
