"""Intervals from a map's variance and the held-out errors that travel with it."""

from functools import partial
from numbers import Real

import numpy as np
import xarray as xr

from xchm.assessment.view import checked_estimate, one_target
from xchm.errors import XchmError
from xchm.mapping.record import ErrorRecord

_KEPT = "units", "grid_mapping", "nodata"


def interval(
    data: xr.Dataset | xr.DataArray, level: float = 0.9, *, target: str | None = None
) -> xr.Dataset:
    """``lower`` and ``upper`` bounds that should hold the true value of ``level`` of the pixels.

    They follow the errors that the model made on held-out blocks, which are more skewed and
    heavy-tailed than a Gaussian's. Here and in the other verbs, ``target`` picks one of several.

    Examples
    --------
    >>> bounds = out.chm.interval(0.9)
    >>> bool(((bounds.lower <= out.height) & (out.height <= bounds.upper)).all())
    True
    """
    check_level(level)
    data = one_target(data, "interval", target)
    name = data.attrs["target"]
    estimate, deviation = checked_estimate(data), data["variance"] ** 0.5
    kept = {key: value for key, value in estimate.attrs.items() if key in _KEPT}
    residuals = ErrorRecord.from_attrs(data.attrs).calibration.residuals
    bounds, limits = {}, [estimate.attrs.get(key) for key in ("valid_min", "valid_max")]
    for side, factors in zip(("lower", "upper"), residuals.factors(level), strict=True):
        at = partial(np.interp, xp=residuals.estimates, fp=factors)
        # Not apply_ufunc, whose tasks to_zarr can't fuse with their tile's.
        values = estimate.data.map_blocks(at, dtype=float) if estimate.chunks else at(estimate.data)
        factor = estimate.copy(data=values)
        bound = (estimate + factor * deviation).clip(*limits)
        bound = bound.astype(estimate.dtype)
        bound.attrs = kept | {
            "long_name": f"{side} bound of the {level * 100:g}% interval of {name}"
        }
        bounds[side] = bound
    return xr.Dataset(bounds, attrs={"level": level})


def check_level(level: float, keyword: str = "level") -> None:
    if not (isinstance(level, Real) and 0 < float(level) < 1):
        example = 0.05 if keyword == "alpha" else 0.9
        raise XchmError(f"{keyword} must lie between 0 and 1, such as {example}; got {level!r}.")
