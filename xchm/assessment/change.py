"""The difference between two maps, and where it is more than their errors."""

from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from msgspec import structs

from xchm.assessment.summary import check_level
from xchm.assessment.validated_map import ValidatedMap, checked_estimate
from xchm.core.georeference import require_grid
from xchm.core.validation import LANDSCAPE, SIMULATED
from xchm.errors import XchmError
from xchm.mapping.attributes import raster_attrs

_COPIED = "Conventions", "source", "xchm_format", SIMULATED, LANDSCAPE


def change(
    data: xr.Dataset,
    /,
    earlier: xr.Dataset,
    *,
    alpha: float = 0.05,
    correlation: float = 0.0,
    target: str | None = None,
) -> xr.Dataset:
    """This map less an ``earlier`` one, lazily, where both are mapped.

    Parameters
    ----------
    alpha
        The share of unchanged pixels that may be flagged.
    correlation
        Of a pixel's errors in the two maps. The default, 0, takes them as independent. A model
        tends to repeat its errors, which then cancel, so this flags less than ``alpha``.

    Returns
    -------
    A map of ``change``, its ``variance``, and the flags ``significant`` and ``unfamiliar``. It
    works with `interval`, `zonal`, `plot` and `to_zarr`.

    Examples
    --------
    >>> int(out.chm.change(out).significant.sum())
    0
    """
    check_level(alpha, "alpha")
    if not 0 <= correlation < 1:
        raise XchmError(f"correlation= must be at least 0 and under 1; got {correlation}.")
    new, old = (
        ValidatedMap.of(data, "change", target, years=True),
        ValidatedMap.of(earlier, "change", target),
    )
    _check_alike(new, old)
    now, then = _shared(new, old)
    name, dims = new.name, now[new.name].dims
    difference = checked_estimate(now).variable - checked_estimate(then).variable
    first, second = now["variance"].variable, then["variance"].variable
    variance = first + second - 2 * float(correlation) * (first * second) ** 0.5
    calibration = new.errors.calibration
    residuals = calibration.residuals.minus(old.errors.calibration.residuals)
    low, high = residuals.factors(1 - alpha).ravel().tolist()
    significant = (difference + low * variance**0.5 > 0) | (difference + high * variance**0.5 < 0)
    flags = [part["unfamiliar"].variable for part in (now, then) if "unfamiliar" in part]
    flags = [(flag >= 0.5) & (flag <= 1) for flag in flags]
    layers: dict[str, tuple[xr.Variable, dict[str, Any]]] = {
        "change": (difference, {"long_name": f"change in {name}", "units": new.units}),
        "variance": (variance, first.attrs | {"long_name": "variance of the change"}),
        "significant": (significant.astype(np.uint8), {"long_name": "significant change"}),
    }
    if flags:
        either = (flags[0] | flags[-1]).astype(np.uint8)
        layers["unfamiliar"] = either, {"long_name": "unfamiliar imagery in either map"}
    variables = {}
    for key, (layer, about) in layers.items():
        about = {k: v for k, v in about.items() if v is not None} | raster_attrs(layer.dtype)
        variables[key] = xr.Variable(dims, layer.set_dims(now[name].sizes).data, about)
    record = replace(new.errors, calibration=structs.replace(calibration, residuals=residuals))
    attrs = {
        **{key: data.attrs[key] for key in _COPIED if key in data.attrs},
        "title": f"change in {name}",
        "target": "change",
        "alpha": alpha,
        "error_correlation_between_maps": correlation,
        "model_id": " ".join(dict.fromkeys(str(m.attrs.get("model_id")) for m in (data, earlier))),
        **record.to_attrs(),
    }
    years = {"year": now["year"].variable} if "year" in dims else {}
    return xr.Dataset(variables, require_grid(now, "map")[1].coords() | years, attrs)


def _check_alike(new: ValidatedMap, old: ValidatedMap) -> None:
    facts = [
        (validated.name, validated.units, validated.errors.label_options)
        for validated in (new, old)
    ]
    if facts[0] != facts[1]:
        raise XchmError(
            f"The maps differ in their target, its units or its definition: {facts[0]} and "
            f"{facts[1]}. Map both years with one model."
        )


def _shared(new: ValidatedMap, old: ValidatedMap) -> list[xr.Dataset]:
    """Both, cut to their overlap."""
    offset = new.grid.offset_of(old.grid)
    if offset is None:
        raise XchmError(
            "The maps lie on different grids. Map both on one, or use "
            "earlier.rio.reproject_match(later)."
        )
    low = np.maximum(offset, 0)
    high = np.minimum(np.add(offset, old.grid.shape), new.grid.shape)
    if (low >= high).any():
        raise XchmError(
            f"The maps don't overlap: they span {new.grid.bounds} and {old.grid.bounds}. Map the "
            "same area in both years."
        )
    return [
        validated.data.isel(
            dict(zip("yx", map(slice, low - corner, high - corner, strict=True), strict=True))
        )
        for validated, corner in ((new, (0, 0)), (old, offset))
    ]
