"""Subtract one map from another, and flag where the difference exceeds their errors."""

from dataclasses import replace
from functools import reduce
from operator import or_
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

_COPIED_ATTRS = "Conventions", "source", "xchm_format", SIMULATED, LANDSCAPE


def change(
    data: xr.Dataset,
    /,
    earlier: xr.Dataset,
    *,
    alpha: float = 0.05,
    correlation: float = 0.0,
    target: str | None = None,
) -> xr.Dataset:
    """Subtract an earlier map from this one, where both are mapped.

    Parameters
    ----------
    data : xarray.Dataset
        The later map. It may have several years.
    earlier : xarray.Dataset
        The earlier map, of one year, on the same grid and with the same target.
    alpha : float, default 0.05
        The share of unchanged pixels that may be flagged as significant.
    correlation : float, default 0.0
        The correlation between a pixel's errors in the two maps. Zero means that they are
        independent. A model tends to repeat its errors, which then cancel, so the default flags
        fewer unchanged pixels than ``alpha``.
    target : str, optional
        The variable to use, if the maps have several targets.

    Returns
    -------
    xarray.Dataset
        A map of ``change``, its ``variance``, and the flags ``significant`` and ``unfamiliar``. It
        is lazy if either map is lazy, and works with `interval`, `zonal`, `plot` and `to_zarr`.

    Examples
    --------
    >>> int(out.chm.change(out).significant.sum())
    0
    """
    check_level(alpha, "alpha")
    if not 0 <= correlation < 1:
        raise XchmError(f"correlation= must be at least 0 and under 1; got {correlation}.")
    new = ValidatedMap.of(data, "change", target, years=True)
    old = ValidatedMap.of(earlier, "change", target)
    _check_alike(new, old)
    now, then = _overlap(new, old)
    name, dims = new.name, now[new.name].dims
    difference = checked_estimate(now).variable - checked_estimate(then).variable
    first, second = now["variance"].variable, then["variance"].variable
    variance = first + second - 2 * float(correlation) * (first * second) ** 0.5
    calibration = new.errors.calibration
    residuals = calibration.residuals.minus(old.errors.calibration.residuals)
    low, high = residuals.factors(1 - alpha).ravel().tolist()
    significant = (difference + low * variance**0.5 > 0) | (difference + high * variance**0.5 < 0)
    flags = [part["unfamiliar"].variable for part in (now, then) if "unfamiliar" in part]
    layers: dict[str, tuple[xr.Variable, dict[str, Any]]] = {
        "change": (difference, {"long_name": f"change in {name}", "units": new.units}),
        "variance": (variance, first.attrs | {"long_name": "variance of the change"}),
        "significant": (significant.astype(np.uint8), {"long_name": "significant change"}),
    }
    if flags:
        # A coarsened map holds fractions, and a reprojected one holds 255 outside.
        either = reduce(or_, ((flag >= 0.5) & (flag <= 1) for flag in flags)).astype(np.uint8)
        layers["unfamiliar"] = either, {"long_name": "unfamiliar imagery in either map"}
    variables = {}
    for key, (layer, about) in layers.items():
        about = {k: v for k, v in about.items() if v is not None} | raster_attrs(layer.dtype)
        variables[key] = xr.Variable(dims, layer.set_dims(now[name].sizes).data, about)
    record = replace(new.errors, calibration=structs.replace(calibration, residuals=residuals))
    attrs = {
        **{key: data.attrs[key] for key in _COPIED_ATTRS if key in data.attrs},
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
    first, second = ((part.name, part.units, part.errors.label_options) for part in (new, old))
    if first != second:
        raise XchmError(
            f"The maps differ in their target, its units or its definition: {first} and "
            f"{second}. Map both years with one model."
        )


def _overlap(new: ValidatedMap, old: ValidatedMap) -> list[xr.Dataset]:
    """Cut both maps to the area that they share."""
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
        part.data.isel(y=slice(low[0] - top, high[0] - top), x=slice(low[1] - left, high[1] - left))
        for part, (top, left) in ((new, (0, 0)), (old, offset))
    ]
