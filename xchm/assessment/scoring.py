"""A map's scores against a reference: overall, by predicted σ, and by any raster."""

from typing import Any

import xarray as xr

from xchm.assessment import tables
from xchm.assessment.comparison import PAIRS, Comparison
from xchm.assessment.covariates import covariate
from xchm.assessment.view import View
from xchm.reference.opening import Reference


def score(
    data: xr.Dataset,
    /,
    reference: Reference,
    *,
    classes: Any = None,
    include_seen: bool = False,
    target: str | None = None,
    **reading: Any,
) -> xr.Dataset:
    """Accuracy, and how well the error bars hold.

    Parameters
    ----------
    reference
        As for `rasterize`, whose keywords work here. It is gridded as the model's target was.
    classes
        Score each class of the reference's values: edges such as ``[0, 10, 20, 50]``, a number
        of equal classes, or "auto".
    include_seen
        Also score the pixels that the model was trained or calibrated on.

    Returns
    -------
    ``mae``, ``rmse``, ``bias`` (estimate less reference), ``r2``, ``nll``, ``crps``,
    ``coverage_`` and ``width_`` at 50, 68, 90 and 95%, the paper's calibration error ``ece`` and
    ``ece_uncalibrated``, and more that the manual lists under "Scores and errors". They are
    scalars, or lie along ``bin`` for classes.

    Examples
    --------
    >>> int(out.chm.score(height)["count"])  # The 16 columns that the model has not seen.
    768
    """
    view = View.of(data, "score", target)
    keys = tables.sigma_keys(view) if classes is None else {"": tables.class_key(view, classes)}
    comparison = Comparison.of(view, reference, include_seen, reading)
    tallies = comparison.tally(keys)
    if classes is None:
        return tables.overall(comparison, keys, tallies)
    return tables.binned(comparison, keys[""], tallies[""])


def reliability(
    data: xr.Dataset,
    /,
    reference: Reference,
    *,
    bins: Any = tables.SIGMA_BINS,
    include_seen: bool = False,
    target: str | None = None,
    **reading: Any,
) -> xr.Dataset:
    """The error in bins of predicted σ, before and after calibration: the paper's Fig. 7.

    Where σ is right, it equals ``rmse``. Also gives the ``coverage`` of each interval ``level``.
    ``bins`` is a number or edges, and the other arguments are those of `score`.
    """
    view = View.of(data, "reliability", target)
    keys = tables.sigma_keys(view, bins)
    comparison = Comparison.of(view, reference, include_seen, reading)
    return tables.reliability(comparison, keys, comparison.tally(keys))


def error_by(
    data: xr.Dataset,
    /,
    by: Any,
    reference: Reference,
    *,
    bins: Any = None,
    include_seen: bool = False,
    target: str | None = None,
    **reading: Any,
) -> xr.Dataset:
    """The ``count``, the scores and the predicted ``sigma`` in bins of a raster: Fig. 8.

    Arguments that are not listed are those of `score`.

    Parameters
    ----------
    by
        A raster or its path, on any grid, or the name of one of the map's variables.
    bins
        Edges, or a number of equal bins. By default about ten round ones, one a class for a
        raster of up to 32 integers, and eight sectors around north for aspect.

    Examples
    --------
    >>> table = out.chm.error_by(cube.chm.cloud_cover(), height, bins=[0, 10, 101])
    >>> table.mae.dims, int(table["count"].sum())
    (('bin',), 768)
    """
    view = View.of(data, "error_by", target)
    key = covariate(view, by, bins)
    comparison = Comparison.of(view, reference, include_seen, reading)
    return tables.binned(comparison, key, comparison.tally({"": key})[""])


def scatter(
    data: xr.Dataset,
    /,
    reference: Reference,
    *,
    include_seen: bool = False,
    target: str | None = None,
    **reading: Any,
) -> xr.Dataset:
    """The ``count`` of pixels by ``reference`` and ``estimate``: the paper's Fig. 6.

    The arguments are those of `score`.
    """
    comparison = Comparison.of(View.of(data, "scatter", target), reference, include_seen, reading)
    return tables.scatter(comparison, comparison.tally({}, pairs=True)[PAIRS])
