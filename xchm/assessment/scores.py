"""A map's scores against a reference: overall, by predicted σ, and by any raster."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from xchm.assessment.comparison import PAIRS, BinVariable, Comparison, raster_variable
from xchm.assessment.validated_map import ValidatedMap, read
from xchm.assessment.zonal import Zones
from xchm.core.grid import pixel_metres
from xchm.core.validation import is_height
from xchm.core.windows import Window
from xchm.errors import XchmError
from xchm.reference.sources import Reference
from xchm.uncertainty.binning import BinnedSums, Binning
from xchm.uncertainty.metrics import LEVELS, calibration_error, from_sums

SIGMA_BINS = 20
STAGES = "", "_uncalibrated"

_HEIGHT_CLASSES = 0, 2, 10, 20, np.inf


def score(
    data: xr.Dataset,
    /,
    reference: Reference,
    *,
    classes: Any = None,
    include_seen: bool = False,
    target: str | None = None,
    **label_options: Any,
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
    validated = ValidatedMap.of(data, "score", target)
    variables = (
        sigma_variables(validated) if classes is None else {"": class_variable(validated, classes)}
    )
    comparison = Comparison.of(validated, reference, include_seen, label_options)
    sums = comparison.binned_sums(variables)
    if classes is None:
        return score_table(comparison, variables, sums)
    return binned_table(comparison, variables[""], sums[""])


def reliability(
    data: xr.Dataset,
    /,
    reference: Reference,
    *,
    bins: Any = SIGMA_BINS,
    include_seen: bool = False,
    target: str | None = None,
    **label_options: Any,
) -> xr.Dataset:
    """The error in bins of predicted σ, before and after calibration: the paper's Fig. 7.

    Where σ is right, it equals ``rmse``. Also gives the ``coverage`` of each interval ``level``.
    ``bins`` is a number or edges, and the other arguments are those of `score`.
    """
    validated = ValidatedMap.of(data, "reliability", target)
    variables = sigma_variables(validated, bins)
    comparison = Comparison.of(validated, reference, include_seen, label_options)
    return reliability_table(comparison, variables, comparison.binned_sums(variables))


def error_by(
    data: xr.Dataset,
    /,
    by: Any,
    reference: Reference,
    *,
    bins: Any = None,
    include_seen: bool = False,
    target: str | None = None,
    **label_options: Any,
) -> xr.Dataset:
    """The ``count``, the scores and the predicted ``sigma`` in bins of a raster: Fig. 8.

    Arguments that are not listed are those of `score`.

    Parameters
    ----------
    by
        A raster or its path, on any grid, or the name of one of the map's variables.
    bins
        EdgeSums, or a number of equal bins. By default about ten round ones, one a class for a
        raster of up to 32 integers, and eight sectors around north for aspect.

    Examples
    --------
    >>> table = out.chm.error_by(cube.chm.cloud_cover(), height, bins=[0, 10, 101])
    >>> table.mae.dims, int(table["count"].sum())
    (('bin',), 768)
    """
    validated = ValidatedMap.of(data, "error_by", target)
    key = raster_variable(validated, by, bins)
    comparison = Comparison.of(validated, reference, include_seen, label_options)
    return binned_table(comparison, key, comparison.binned_sums({"": key})[""])


def scatter(
    data: xr.Dataset,
    /,
    reference: Reference,
    *,
    include_seen: bool = False,
    target: str | None = None,
    **label_options: Any,
) -> xr.Dataset:
    """The ``count`` of pixels by ``reference`` and ``estimate``: the paper's Fig. 6.

    The arguments are those of `score`.
    """
    comparison = Comparison.of(
        ValidatedMap.of(data, "scatter", target), reference, include_seen, label_options
    )
    return scatter_table(comparison, comparison.binned_sums({}, pairs=True)[PAIRS])


# Each score's long name, and whether it has the target's units.
SCORES = {
    "count": ("pixels", False),
    "mae": ("mean absolute error", True),
    "rmse": ("root mean square error", True),
    "bias": ("mean of estimate less reference", True),
    "r2": ("coefficient of determination", False),
    "sigma": ("mean predicted standard deviation", True),
    "nll": ("negative log likelihood", False),
    "crps": ("continuous ranked probability score", True),
    **{f"coverage_{n}": (f"share within the {n}% interval", False) for n in LEVELS},
    **{f"width_{n}": (f"mean width of the {n}% interval", True) for n in LEVELS},
    "estimate": ("mean estimate", True),
    "reference": ("mean reference", True),
    "unfamiliar": ("share with unfamiliar imagery", False),
}
_ALL = SCORES | {"ece": ("expected calibration error", True)}


def sigma_variables(validated: ValidatedMap, bins: Any = SIGMA_BINS) -> dict[str, BinVariable]:
    """By `STAGES`."""
    binning, undo = Binning.of(bins), validated.errors.calibration.undo
    sources = (lambda pixels: np.sqrt(pixels[1])), (lambda pixels: np.sqrt(undo(pixels[1])))
    return {
        n: BinVariable(f, binning, "sigma", validated.units)
        for n, f in zip(STAGES, sources, strict=True)
    }


def class_variable(validated: ValidatedMap, classes: Any) -> BinVariable:
    binning = Binning.of(None if str(classes) in ("auto", "True") else classes, "classes")
    return BinVariable(
        lambda pixels: pixels[2], binning, f"reference {validated.name}", validated.units
    )


def score_table(
    comparison: Comparison, variables: Mapping[str, BinVariable], sums: Mapping[str, BinnedSums]
) -> xr.Dataset:
    found = from_sums(sums[""].sums.sum().to_frame().T)
    values = {name: found[name].iloc[0] for name in SCORES}
    for stage in STAGES:
        values[f"ece{stage}"] = calibration_error(variables[stage].binning.finish(sums[stage])[0])
    return _with_attrs(xr.Dataset(values), comparison, "score")


def binned_table(comparison: Comparison, key: BinVariable, sums: BinnedSums) -> xr.Dataset:
    totals, lower, upper = key.binning.finish(sums)
    found = from_sums(totals)
    middle = np.add(*(np.where(np.isinf(a), b, a) for a, b in ((lower, upper), (upper, lower)))) / 2
    about: dict[str, Any] = {"long_name": key.name, "units": key.units or ""}
    about |= {"period": key.binning.period} if key.binning.period else {}
    coords = {"bin": ("bin", middle, about), "lower": ("bin", lower), "upper": ("bin", upper)}
    table = xr.Dataset({name: ("bin", found[name]) for name in SCORES}, coords)
    return _with_attrs(table, comparison, "error_by")


def reliability_table(
    comparison: Comparison, variables: Mapping[str, BinVariable], sums: Mapping[str, BinnedSums]
) -> xr.Dataset:
    whole, parts = score_table(comparison, variables, sums), []
    for stage in STAGES:
        found = from_sums(variables[stage].binning.finish(sums[stage])[0])
        parts.append(
            found.assign(sigma=found["value"])[["count", "sigma", "mae", "rmse"]].add_suffix(stage)
        )
    frame = pd.concat(parts, axis=1)
    table = xr.Dataset({name: ("bin", column) for name, column in frame.items()})
    table["coverage"] = "level", [whole[f"coverage_{level}"].item() for level in LEVELS]
    table = table.assign_coords(level=np.divide(LEVELS, 100)).assign(
        whole[["ece", "ece_uncalibrated"]]
    )
    return _with_attrs(table, comparison, "reliability")


def scatter_table(comparison: Comparison, sums: BinnedSums) -> xr.Dataset:
    rows, columns = (sums.sums.index.get_level_values(level) for level in (0, 1))
    bins = np.arange(min(rows.min(), columns.min()), max(rows.max(), columns.max()) + 1)
    counts = np.zeros((len(bins), len(bins)), np.int64)
    counts[rows - bins[0], columns - bins[0]] = sums.sums["count"]
    axes = dict.fromkeys(("reference", "estimate"), sums.position(bins + 0.5))
    return _with_attrs(xr.Dataset({"count": (tuple(axes), counts)}, axes), comparison, "scatter")


def _with_attrs(table: xr.Dataset, comparison: Comparison, kind: str) -> xr.Dataset:
    for name, variable in table.items():
        if about := _ALL.get(str(name).removesuffix(STAGES[1])):
            units = comparison.validated.units if about[1] else "1"
            variable.attrs = {"long_name": about[0], **({"units": units} if units else {})}
    return table.assign_attrs(comparison.attrs(kind))


def score_objects(
    data: xr.Dataset,
    /,
    polygons: Any,
    reference: Reference,
    *,
    classes: Any = None,
    include_seen: bool = False,
    target: str | None = None,
    **label_options: Any,
) -> xr.Dataset:
    """How often a polygon's mapped mean falls in the class of its reference's mean.

    Both means are over the pixels that `score` would use, and whose arguments work here.

    Parameters
    ----------
    polygons
        As for `zonal`.
    classes
        EdgeSums, or a number of classes with equally many polygons. By default, heights are cut at
        2, 10 and 20 m, and other targets into four. The outer classes are open-ended.

    Returns
    -------
    ``object_accuracy`` and ``area_accuracy``; ``confusion`` in polygons and ``confusion_area`` in
    hectares; and each ``object``'s ``estimate``, ``reference`` and ``area``, by its row number.
    """
    validated = ValidatedMap.of(data, "score_objects", target)
    default = _HEIGHT_CLASSES if is_height(validated.name) and validated.units == "m" else 4
    binning = Binning.of(default if classes is None else classes, "classes")
    zones = Zones.of(polygons, validated.grid, "polygons")
    comparison = Comparison.of(validated, reference, include_seen, label_options)

    def layers(window: Window) -> list[np.ndarray]:
        labels = comparison.read_labels(window)
        (estimate,) = read(validated.layers[:1], window) if np.isfinite(labels).any() else [labels]
        return [0 * (estimate + labels), estimate, labels]

    sums = zones.sums(validated, layers)
    if not len(rows := np.flatnonzero(sums.pixels)):
        raise XchmError(
            "No polygon holds a mapped pixel with a label that the model has not seen. Check that "
            "the polygons cover the reference, or pass include_seen=True."
        )
    estimate, labels = sums.layers[:, rows] / sums.pixels[rows]
    area = sums.pixels[rows] * pixel_metres(validated.grid).prod(0).mean() / 1e4
    edges = binning.edges
    if edges is None:
        edges = np.quantile(labels, np.linspace(0, 1, (binning.count or 0) + 1))
    found = tuple(np.searchsorted(edges[1:-1], means, "right") for means in (labels, estimate))
    counts, areas = np.zeros((len(edges) - 1,) * 2, np.int64), np.zeros((len(edges) - 1,) * 2)
    np.add.at(counts, found, 1)
    np.add.at(areas, found, area)
    dims, units = ("reference_class", "estimated_class"), {"units": validated.units or ""}
    variables = {
        "object_accuracy": counts.trace() / counts.sum(),
        "area_accuracy": areas.trace() / areas.sum(),
        "confusion": (dims, counts),
        "confusion_area": (dims, areas, {"units": "ha"}),
        "estimate": ("object", estimate, units),
        "reference": ("object", labels, units),
        "area": ("object", area, {"units": "ha"}),
    }
    coords = {dim: (dim, edges[:-1], units | {"long_name": "lower edge"}) for dim in dims}
    return xr.Dataset(variables, coords | {"object": rows}, comparison.attrs("objects"))
