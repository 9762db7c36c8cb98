"""Describe a map without a reference: each pixel's interval, and summaries of the whole."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from numbers import Real
from typing import Any

import numpy as np
import xarray as xr

from xchm.assessment.validated_map import (
    ValidatedMap,
    checked_estimate,
    flag_share,
    map_windows,
    one_target,
    read_window,
)
from xchm.core.windows import Window
from xchm.errors import XchmError
from xchm.mapping.attributes import ErrorRecord
from xchm.uncertainty.binning import BinnedSums, Binning, fine_bins, histogram

MUCH_UNFAMILIAR = 0.1  # A larger share of unfamiliar pixels gets a warning.
_KEPT_ATTRS = "units", "grid_mapping", "nodata"
_QUANTILES = 0.05, 0.25, 0.5, 0.75, 0.95
_VARIANCE_PARTS = "aleatoric", "epistemic"
_RATIO_EDGES = np.array([0, *10 ** (np.arange(-40, 21) / 10), np.inf])


def interval(
    data: xr.Dataset | xr.DataArray, level: float = 0.9, *, target: str | None = None
) -> xr.Dataset:
    """Give bounds that should hold each pixel's true value.

    The bounds follow the errors that the model made on held-out blocks. Those errors are more
    skewed than a Gaussian's, and have heavier tails.

    Parameters
    ----------
    data : xarray.Dataset
        A map from `predict` or `open_map`.
    level : float, default 0.9
        The share of pixels whose true value should lie within the bounds.
    target : str, optional
        The variable to use, if the map has several targets.

    Returns
    -------
    xarray.Dataset
        It has the layers ``lower`` and ``upper``. They are lazy if the map is lazy.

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
    kept = {key: value for key, value in estimate.attrs.items() if key in _KEPT_ATTRS}
    residuals = ErrorRecord.from_attrs(data.attrs).calibration.residuals
    bounds, limits = {}, [estimate.attrs.get(key) for key in ("valid_min", "valid_max")]
    for side, factors in zip(("lower", "upper"), residuals.factors(level), strict=True):
        at = partial(np.interp, xp=residuals.estimates, fp=factors)
        # to_zarr can fuse the tasks of map_blocks with a tile's task, but not those of apply_ufunc.
        values = estimate.data.map_blocks(at, dtype=float) if estimate.chunks else at(estimate.data)
        bound = (estimate + estimate.copy(data=values) * deviation).clip(*limits)
        long_name = f"{side} bound of the {level * 100:g}% interval of {name}"
        bounds[side] = bound.astype(estimate.dtype)
        bounds[side].attrs = kept | {"long_name": long_name}
    return xr.Dataset(bounds, attrs={"level": level})


def summary(data: xr.Dataset, /, *, target: str | None = None) -> xr.Dataset:
    """Describe a map in a few numbers, for each year if it has several.

    This is the paper's Fig. 10.

    Parameters
    ----------
    data : xarray.Dataset
        A map from `predict` or `open_map`.
    target : str, optional
        The variable to use, if the map has several targets.

    Returns
    -------
    xarray.Dataset
        It has the ``count`` of mapped pixels. For those it has the ``mean`` and ``quantiles`` of
        the target, the mean ``sigma``, the mean ``aleatoric`` and ``epistemic`` variance, and the
        share that is ``unfamiliar``.

    Examples
    --------
    >>> int(out.chm.summary()["count"])
    2304
    """
    validated = ValidatedMap.of(data, "summary", target, years=True)
    parts = [name for name in _VARIANCE_PARTS if name in validated.data]

    def count_pixels(estimate: Any, variance: Any, flag: Any, *others: Any) -> BinnedSums:
        terms = {"sigma": np.sqrt(variance), "unfamiliar": flag_share(flag)}
        terms.update(zip(parts, others, strict=True))
        return histogram(estimate, fine_bins(estimate), terms)

    tables = []
    layers = [*validated.layers, *(validated.data[name].variable for name in parts)]
    for found in _sums_by_year(validated, layers, count_pixels):
        totals = found.sums.sum()
        means = (totals.drop("count") / (totals["count"] or np.nan)).rename({"value": "mean"})
        quantiles = "quantile", found.quantiles(_QUANTILES)
        tables.append(xr.Dataset({"count": int(totals["count"]), **means, "quantiles": quantiles}))
    return _by_year(validated, tables, "summary").assign_coords(quantile=list(_QUANTILES))


def epistemic_ratio(data: xr.Dataset, /, *, target: str | None = None) -> xr.Dataset:
    """Count the pixels by their ratio of epistemic to aleatoric variance.

    The ratio rises as the imagery differs more from the training data. This is the paper's Fig. 12.

    Parameters
    ----------
    data : xarray.Dataset
        A map from `predict` or `open_map`.
    target : str, optional
        The variable to use, if the map has several targets.

    Returns
    -------
    xarray.Dataset
        It has the ``count`` of pixels in each ``bin``, the ``median`` ratio and the
        ``share_over_1``, for each year if the map has several.

    Examples
    --------
    >>> int(out.chm.epistemic_ratio()["count"].sum())
    2304
    """
    validated = ValidatedMap.of(data, "epistemic_ratio", target, years=True)
    if not set(_VARIANCE_PARTS) <= validated.data.keys():
        raise XchmError("epistemic_ratio needs a map's aleatoric and epistemic variables.")
    binning = Binning(_RATIO_EDGES)

    def count_pixels(estimate: Any, variance: Any, aleatoric: Any, epistemic: Any) -> BinnedSums:
        logs = np.log10(epistemic.clip(min=1e-30)) - np.log10(aleatoric.clip(min=1e-30))
        return histogram(logs.clip(-5, 5), fine_bins(logs.clip(-5, 5)))

    tables = []
    layers = [*validated.layers[:2], *(validated.data[name].variable for name in _VARIANCE_PARTS)]
    for found in _sums_by_year(validated, layers, count_pixels):
        places = binning.assign(10 ** found.position(found.sums.index + 0.5)).places
        counts = np.bincount(places, found.sums["count"], len(_RATIO_EDGES) - 1).astype(np.int64)
        over = counts[_RATIO_EDGES[:-1] >= 1].sum() / (counts.sum() or np.nan)
        facts = {"median": 10 ** found.quantiles(0.5), "share_over_1": over}
        tables.append(xr.Dataset({"count": ("bin", counts), **facts}))
    edges = {"lower": ("bin", _RATIO_EDGES[:-1]), "upper": ("bin", _RATIO_EDGES[1:])}
    return _by_year(validated, tables, "epistemic_ratio").assign_coords(edges)


def check_level(level: float, keyword: str = "level") -> None:
    if not (isinstance(level, Real) and 0 < float(level) < 1):
        example = 0.05 if keyword == "alpha" else 0.9
        raise XchmError(f"{keyword} must lie between 0 and 1, such as {example}; got {level!r}.")


def _sums_by_year(
    validated: ValidatedMap, layers: Sequence[xr.Variable], count_pixels: Callable[..., BinnedSums]
) -> list[BinnedSums]:
    """Apply ``count_pixels`` to the mapped pixels of the layers, and merge each year's results.

    The first two layers must be the estimate and its variance.
    """

    def work(window: Window) -> list[BinnedSums]:
        found = [part.reshape(-1, *part.shape[-2:]) for part in read_window(layers, window)]
        mapped = np.isfinite(validated.check(*found[:2]))
        return [
            count_pixels(*(part[year][known] for part in found))
            for year, known in enumerate(mapped)
        ]

    tiles = map_windows(work, validated.windows, "Summarising")
    return reduce(lambda old, new: list(map(BinnedSums.merged, old, new, strict=True)), tiles)


def _by_year(validated: ValidatedMap, tables: list[xr.Dataset], kind: str) -> xr.Dataset:
    table = tables[0]
    if "year" in validated.data.dims:
        table = xr.concat(tables, "year").assign_coords(year=validated.data["year"].values)
    return table.assign_attrs(validated.table_attrs(kind))
