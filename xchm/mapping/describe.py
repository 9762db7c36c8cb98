"""Give a map its names, coordinates and CF metadata."""

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
import xarray as xr

from xchm.grid import Grid
from xchm.imagery.metadata import SIMULATED
from xchm.mapping.edits import origin_attrs
from xchm.mapping.graph import Job
from xchm.mapping.record import FOOTPRINT, ErrorRecord, without_plots
from xchm.mapping.tile import LAYERS
from xchm.model import Model, Target
from xchm.model.plot_spec import PlotTarget
from xchm.model.plots import PlotModel

MAP_FORMAT = 1
_FLAG = {
    "long_name": "imagery unlike the training data",
    "units": "1",
    "flag_values": [0, 1],
    "flag_meanings": "familiar_or_unmapped unfamiliar",
}


def describe(layers: Sequence[Any], job: Job) -> xr.Dataset:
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
        "time_coverage_start": f"{str(cube.passes[0].time)[:19]}Z",
        "time_coverage_end": f"{str(cube.passes[-1].time)[:19]}Z",
        "target": target.name,
        "model_architecture": model.spec.architecture,
        "model_members": model.spec.members,
        "precision": "exact" if job.exact else "auto",
        "processing_level": cube.level,
        "dates": " ".join(str(p.time)[:10] for p in cube.passes if p.steps in ranked),
        **cube.provenance,
        **ErrorRecord.of(model.spec).to_attrs(),
    }
    return xr.Dataset(variables, coords, without_plots(attrs) | origin_attrs(cube.grid))


def describe_plots(
    layers: Sequence[Any], grid: Grid, model: PlotModel, simulated: bool
) -> xr.Dataset:
    """``layers`` are each target's estimate and variance, and then the flag."""
    spec, several = model.spec, len(model.spec.targets) > 1
    about: dict[str, dict[str, Any]] = {}
    names = [target.name for target in spec.targets]
    attrs = _common_attrs(model, simulated) | {
        "title": f"{', '.join(names)} from {'a simulated' if simulated else 'a drone'} orthophoto",
        "references": "Kröber et al. 2023, doi:10.1109/IGARSS52108.2023.10281513",
        "targets" if several else "target": " ".join(names),
        "model_architecture": spec.method,
        "plot_size": spec.size,
    }
    for target in spec.targets:
        variance = f"{target.name}_variance" if several else "variance"
        about |= _target_attrs(target, variance, [variance, "unfamiliar"])
        reading = {"target": target.name}
        record = ErrorRecord(target.calibration, target.correlation, spec.trained_on, reading)
        for key, value in record.to_attrs().items():
            attrs[f"{target.name}.{key}" if several and key != FOOTPRINT else key] = value
    variables = _variables(("y", "x"), layers, about | {"unfamiliar": _FLAG})
    return xr.Dataset(variables, grid.coords(), without_plots(attrs) | origin_attrs(grid))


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
