"""A map's variables, coordinates and attributes, which include the record of its errors.

Maps of satellite series and of orthophotos get them in the same way. docs/formats.md lists them.

xarray keeps attributes through arithmetic, so they can't tell whether a map was changed. Instead,
the last three bits of each variance are a checksum of the pixel. That changes the variance by
under a millionth, and it survives cutting, masking, merging and storing.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, NamedTuple

import msgspec
import numpy as np
import xarray as xr

from xchm.core.grid import Bounds, Frame, Grid, transformer
from xchm.core.validation import CANOPY_HEIGHT, SIMULATED, quantity_of
from xchm.errors import XchmError
from xchm.model.footprint import Footprint
from xchm.model.model import Model, find_any_model
from xchm.model.spec import SENTINEL_2, Target
from xchm.options import OPTIONS
from xchm.uncertainty.calibration import Calibration, Residuals
from xchm.uncertainty.correlogram import Correlation

MAP_FORMAT = 2
FOOTPRINT = "training_footprint"
WITHHELD = "training_plots_withheld"

_VARIANCE_NAMES = {
    "variance": "calibrated variance of {}",
    "aleatoric": "variance from noise in the data",
    "epistemic": "variance from the members' disagreement",
}
# The whole footprints of the maps that this process has made or stored, by the model's identity.
_withheld: dict[str, Footprint] = {}

CHECKSUM, GRID = "xchm_checksum", "xchm_grid"
_BITS, _SAMPLE = 3, 4096
_TALLEST_TREE = 120


class MapVariable(NamedTuple):
    dtype: str
    attrs: dict[str, Any]


_SHARED_VARIABLES = {
    "n_obs": MapVariable("uint16", {"long_name": "date slots with an observation", "units": "1"}),
    "unfamiliar": MapVariable(
        "uint8",
        {
            "long_name": "imagery unlike the training data",
            "units": "1",
            "flag_values": [0, 1],
            "flag_meanings": "familiar_or_unmapped unfamiliar",
        },
    ),
}


def map_variables(
    targets: Sequence[Target], variances: Sequence[str], shared: Sequence[str]
) -> dict[str, MapVariable]:
    """Describe each target's estimate and ``variances``, and then the ``shared`` variables."""
    variables = {}
    for target in targets:
        name, units = target.name, target.units
        own = {f"{name}_{kind}" if len(targets) > 1 else kind: kind for kind in variances}
        is_height = target.quantity == CANOPY_HEIGHT
        attrs = {
            "long_name": "canopy height" if is_height else name,
            "standard_name": CANOPY_HEIGHT if is_height else None,
            "units": units,
            "valid_min": 0.0 if target.non_negative else None,
            "valid_max": target.maximum,
            "ancillary_variables": " ".join([*own, *shared]),
        }
        variables[name] = MapVariable("float32", attrs)
        squared = units and (f"{units}2" if units.isalpha() else f"({units})^2")
        for variable, kind in own.items():
            attrs = {"long_name": _VARIANCE_NAMES[kind].format(name), "units": squared}
            variables[variable] = MapVariable("float32", attrs)
    return variables | {name: _SHARED_VARIABLES[name] for name in shared}


def build_map(
    layers: Sequence[Any],
    variables: Mapping[str, MapVariable],
    model: Model,
    grid: Grid,
    attrs: Mapping[str, Any],
    *,
    source: str,
    simulated: bool,
    flips: dict[str, slice] | None = None,
    years: Sequence[int] = (),
) -> xr.Dataset:
    """Give arrays their names, coordinates and CF metadata. ``source`` names the imagery."""
    coords: dict[str, Any] = grid.coords(flips)
    if years:
        coords["year"] = ("year", np.array(years, np.int32), {"long_name": "calendar year"})
    dims, data = ("year", "y", "x") if years else ("y", "x"), {}
    for values, (name, variable) in zip(layers, variables.items(), strict=True):
        stated = {key: value for key, value in variable.attrs.items() if value is not None}
        data[name] = xr.Variable(dims, values, stated | raster_attrs(values.dtype))
    names = [target.name for target in model.spec.targets]
    common = {
        "Conventions": "CF-1.10",
        "title": f"{', '.join(names)} from {source}",
        "source": f"xchm {version('xchm')}",
        "xchm_format": MAP_FORMAT,
        "model_id": model.identity,
        "bands": " ".join(model.spec.bands),
        "targets" if len(names) > 1 else "target": " ".join(names),
    }
    if simulated:
        common[SIMULATED] = 1
    everything = without_plots({**common, **attrs, **target_attrs(model)}) | origin_attrs(grid)
    return xr.Dataset(data, coords, everything)


def target_attrs(model: Model) -> dict[str, Any]:
    """Record each target's quantity, labels and errors. Several get their names as prefixes."""
    spec, attrs = model.spec, {}
    for target in spec.targets:
        seen = spec.trained_on | spec.calibrated_on
        own = ErrorRecord(
            target.calibration, target.correlation, seen, target.label_options
        ).to_attrs()
        attrs[FOOTPRINT] = own.pop(FOOTPRINT)
        if target.quantity:
            own["quantity"] = target.quantity
        if target.sources:
            own["label_sources"] = msgspec.json.encode(target.sources).decode()
        prefix = f"{target.name}." if len(spec.targets) > 1 else ""
        attrs |= {prefix + key: value for key, value in own.items()}
    return attrs


def raster_attrs(dtype: np.dtype) -> dict[str, Any]:
    """Give the attributes without which rioxarray would fill the gaps of a merge with zeros."""
    return {"grid_mapping": "spatial_ref"} | ({"nodata": np.nan} if dtype.kind == "f" else {})


def migrated(data: xr.Dataset) -> xr.Dataset:
    """Give a map of any earlier format the attributes of today's. Its values stay as they are."""
    while (found := data.attrs.get("xchm_format", MAP_FORMAT)) != MAP_FORMAT:
        if found not in list(MIGRATIONS):
            raise XchmError(
                f"The map has format {found!r}, and this xchm reads up to {MAP_FORMAT}. Upgrade "
                "xchm."
            )
        data = data.assign_attrs(MIGRATIONS[found](data), xchm_format=int(found) + 1)
    return data


def _from_format_1(data: xr.Dataset) -> dict[str, Any]:
    """Format 1 knew a height by its variable's name, and had one input."""
    attrs = {"inputs": "orthophoto" if "plot_size" in data.attrs else SENTINEL_2}
    for name in str(data.attrs.get("targets") or data.attrs.get("target")).split():
        if name in data and (quantity := quantity_of(name, data[name].attrs.get("units"))):
            attrs[f"{name}.quantity" if "targets" in data.attrs else "quantity"] = quantity
    return attrs


# Each gives the attributes that a map of its version gains in the next.
MIGRATIONS: dict[int, Callable[[xr.Dataset], dict[str, Any]]] = {1: _from_format_1}


@dataclass(frozen=True, eq=False)
class ErrorRecord:
    """What a map records about one target's errors, so that no verb needs the model."""

    calibration: Calibration
    correlation: Correlation
    seen: Footprint
    label_options: dict[str, Any]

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
        model = find_any_model(given)
        if model.identity == model_id:
            return model.spec.trained_on | model.spec.calibrated_on
    return _withheld.get(model_id)


def with_checksum(estimate: np.ndarray, variance: np.ndarray) -> np.ndarray:
    first, second = (np.asarray(part, np.float32).view(np.uint32) for part in (estimate, variance))
    high = second >> _BITS
    mixed = (first ^ (first >> 15) ^ (high * np.uint32(0x85EBCA6B))) * np.uint32(0x9E3779B1)
    marked = ((high << _BITS) | (mixed >> (32 - _BITS))).view(np.float32)
    return np.where(np.isfinite(variance) & (variance > 0), marked, second.view(np.float32))


def origin_attrs(grid: Grid) -> dict[str, Any]:
    """Give the attributes of a map whose variances have checksums, and that was made on a grid."""
    assert grid.crs is not None
    west, _, _, north = grid.bounds
    size = float(grid.pixel_width), float(grid.pixel_height)
    frame = Frame(grid.crs.to_string(), west, north, *size, grid.shape)
    return {CHECKSUM: 1, GRID: msgspec.json.encode(frame).decode()}


def _origin(attrs: Mapping[str, Any]) -> Frame | None:
    return msgspec.json.decode(attrs[GRID], type=Frame) if GRID in attrs else None


def original_bounds(attrs: Mapping[str, Any], grid: Grid) -> Bounds | None:
    """Give the area that ``predict`` mapped, in the CRS of the grid that the map has now."""
    assert grid.crs is not None
    if (origin := _origin(attrs)) is None:
        return None
    if grid.crs == origin.crs or grid.crs.is_engineering:
        return origin.bounds
    return transformer(origin.crs, grid.crs.to_wkt()).transform_bounds(*origin.bounds)


@dataclass(frozen=True)
class EditCheck:
    """Refuses edited values. Without checksums, as after resampling, only impossible ones."""

    has_checksums: bool
    floor: float
    highest: float

    @classmethod
    def of(
        cls, attrs: Mapping[str, Any], grid: Grid | None, floor: float, of_trees: bool
    ) -> EditCheck:
        origin = _origin(attrs) if CHECKSUM in attrs else None
        same_pixels = bool(origin and grid and origin.grid().offset_of(grid) is not None)
        return cls(same_pixels, floor, _TALLEST_TREE if of_trees else np.inf)

    def __call__(self, estimate: np.ndarray, variance: np.ndarray) -> np.ndarray:
        """Give the estimates, with NaN where the variance is zero, as in the gaps of a merge."""
        mapped = np.isfinite(estimate) & np.isfinite(variance) & (variance != 0)
        places = np.flatnonzero(mapped & (estimate != 0))  # Users set open ground to zero.
        places = places[:: len(places) // _SAMPLE + 1]
        values, variances = (part.flat[places].astype(np.float32) for part in (estimate, variance))
        if self.has_checksums:
            edited = with_checksum(values, variances) != variances
        else:
            edited = (values < self.floor) | (values > self.highest)
        if np.count_nonzero(edited | (variances < 0)) > 0.4 * len(places):
            raise XchmError(self._refusal())
        return estimate if (variance != 0).all() else np.where(variance != 0, estimate, np.nan)

    def _refusal(self) -> str:
        then = f"delete out.attrs[{CHECKSUM!r}]" if self.has_checksums else "correct its attributes"
        return (
            "The map's values were changed after predict, as by arithmetic, so its error bars no "
            "longer hold. For a difference, use later.chm.change(earlier). For other units, "
            "multiply the results of this call instead. If you have only rounded the values, or "
            f"have scaled the variance by the square of the same factor, {then}."
        )
