"""Intervals from a map's variance and the held-out errors that travel with it."""

from __future__ import annotations

import xarray as xr

from xchm.errors import XchmError
from xchm.uncertainty.calibration import interval_factors


def interval(data: xr.Dataset | xr.DataArray, level: float = 0.9) -> xr.Dataset:
    """``lower`` and ``upper`` bounds that should hold the true value of ``level`` of the pixels.

    They follow the errors that the model made on held-out blocks, which are more skewed and
    heavy-tailed than a Gaussian's.
    """
    if not 0 < level < 1:
        raise XchmError(f"level must lie between 0 and 1, such as 0.9; got {level}.")
    name = data.attrs.get("target")
    is_map = isinstance(data, xr.Dataset) and {name, "variance"} <= data.keys()
    if not is_map or "residual_quantiles" not in data.attrs:
        raise XchmError("interval needs a whole map from predict or open_map, with its attributes.")
    estimate, deviation = data[name], data["variance"] ** 0.5
    kept = {key: value for key, value in estimate.attrs.items() if key in ("units", "grid_mapping")}
    factors = interval_factors(data.attrs["residual_quantiles"], level)
    bounds = {}
    for side, factor in zip(("lower", "upper"), factors, strict=True):
        bound = (estimate + factor * deviation).clip(min=estimate.attrs.get("valid_min"))
        bound.attrs = kept | {
            "long_name": f"{side} bound of the {level * 100:g}% interval of {name}"
        }
        bounds[side] = bound
    return xr.Dataset(bounds, attrs={"level": level})
