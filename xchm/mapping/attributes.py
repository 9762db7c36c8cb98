"""A map's variables, coordinates and attributes, which include the record of its errors."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import msgspec
import numpy as np
import xarray as xr

from xchm.core.validation import SIMULATED
from xchm.errors import XchmError
from xchm.mapping.edits import origin_attrs
from xchm.mapping.graph import MapJob
from xchm.mapping.tile import LAYERS
from xchm.model.footprint import Footprint
from xchm.model.model import Model
from xchm.model.spec import PlotTarget, Spec, Target
from xchm.options import OPTIONS
from xchm.uncertainty.calibration import Calibration, Residuals
from xchm.uncertainty.correlogram import Correlation

MAP_FORMAT = 1
_FLAG = {
    "long_name": "imagery unlike the training data",
    "units": "1",
    "flag_values": [0, 1],
    "flag_meanings": "familiar_or_unmapped unfamiliar",
}

FOOTPRINT = "training_footprint"
WITHHELD = "training_plots_withheld"
# The whole footprints of the maps that this process has made or stored, by the model's identity.
_withheld: dict[str, Footprint] = {}


def describe(layers: Sequence[Any], job: MapJob) -> xr.Dataset:
    """``layers`` are in the order of `LAYERS`."""
    cube, model, years = job.cube, job.model, job.years
    target = model.spec.target
    dims = ("year", "y", "x") if years else ("y", "x")
    variables = _variables(dims, layers, _layer_attrs(target))
    coords: dict[str, Any] = cube.grid.coords(cube.flips)
    if years:
        coords["year"] = ("year", np.array(years, np.int32), {"long_name": "calendar year"})
    ranked = {
        steps for ranking in job.windows.recipe.rankings for slot in ranking for steps in slot
    }
    attrs = _common_attrs(model, cube.simulated) | {
        "title": f"{target.name} from {'simulated ' * cube.simulated}Sentinel-2 time series",
        "references": "Alagialoglou et al. 2022, doi:10.1109/TGRS.2022.3171407",
        "time_coverage_start": f"{str(cube.acquisitions[0].time)[:19]}Z",
        "time_coverage_end": f"{str(cube.acquisitions[-1].time)[:19]}Z",
        "target": target.name,
        "model_architecture": model.spec.architecture,
        "model_members": model.spec.members,
        "precision": "exact" if job.exact else "auto",
        "processing_level": cube.level,
        "dates": " ".join(str(p.time)[:10] for p in cube.acquisitions if p.steps in ranked),
        **cube.provenance,
        **ErrorRecord.of(model.spec).to_attrs(),
    }
    return xr.Dataset(variables, coords, without_plots(attrs) | origin_attrs(cube.grid))


def _common_attrs(model: Model, simulated: bool) -> dict[str, Any]:
    return {
        "Conventions": "CF-1.10",
        "source": f"xchm {version('xchm')}",
        "xchm_format": MAP_FORMAT,
        "model_id": model.identity,
        "bands": " ".join(model.spec.bands),
    } | ({SIMULATED: 1} if simulated else {})


def _variables(
    dims: Sequence[str], layers: Sequence[Any], about: dict[str, dict[str, Any]]
) -> dict[str, xr.Variable]:
    variables: dict[str, xr.Variable] = {}
    for values, (name, attrs) in zip(layers, about.items(), strict=True):
        attrs = {key: value for key, value in attrs.items() if value is not None}
        variables[name] = xr.Variable(dims, values, attrs | raster_attrs(values.dtype))
    return variables


def raster_attrs(dtype: np.dtype) -> dict[str, Any]:
    """Without ``nodata``, rioxarray would fill the gaps of a merge with zeros."""
    return {"grid_mapping": "spatial_ref"} | ({"nodata": np.nan} if dtype.kind == "f" else {})


def _target_attrs(
    target: Target | PlotTarget, variance: str, companions: Sequence[str]
) -> dict[str, dict[str, Any]]:
    name, units = target.name, target.units
    squared = units and (f"{units}2" if units.isalpha() else f"({units})^2")
    is_height = name == "height" and units == "m"
    return {
        name: {
            "long_name": "canopy height" if is_height else name,
            "standard_name": "canopy_height" if is_height else None,
            "units": units,
            "valid_min": 0.0 if target.non_negative else None,
            "valid_max": target.ceiling if isinstance(target, PlotTarget) else None,
            "ancillary_variables": " ".join(companions),
        },
        variance: {"long_name": f"calibrated variance of {name}", "units": squared},
    }


def _layer_attrs(target: Target) -> dict[str, dict[str, Any]]:
    """In the order of `LAYERS`."""
    about = _target_attrs(target, "variance", list(LAYERS)[1:])
    squared = about["variance"]["units"]
    return about | {
        "aleatoric": {"long_name": "variance from noise in the data", "units": squared},
        "epistemic": {"long_name": "variance from the members' disagreement", "units": squared},
        "n_obs": {"long_name": "date slots with an observation", "units": "1"},
        "unfamiliar": _FLAG,
    }


@dataclass(frozen=True, eq=False)
class ErrorRecord:
    """``reading`` has the keywords that grid a reference as the model's target was."""

    calibration: Calibration
    correlation: Correlation
    seen: Footprint
    label_options: dict[str, Any]

    @classmethod
    def of(cls, spec: Spec) -> ErrorRecord:
        seen = spec.trained_on | spec.calibrated_on
        return cls(spec.calibration, spec.correlation, seen, spec.target.label_options)

    def to_attrs(self) -> dict[str, Any]:
        return {
            "target_definition": msgspec.json.encode(self.label_options).decode(),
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
