"""Score a map against a reference: overall, by predicted σ, by any raster, and by polygon.

"The paper" is Alagialoglou et al. (2022), whose figures and tables these verbs reproduce.
"""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr

from xchm.assessment.comparison import PAIRS, BinVariable, Comparison, RasterLike, raster_variable
from xchm.assessment.validated_map import ValidatedMap, is_tree_height, read_window
from xchm.assessment.zonal import Zones
from xchm.core.windows import Window
from xchm.errors import XchmError
from xchm.reference.sources import Reference
from xchm.uncertainty.binning import BinnedSums, Binning
from xchm.uncertainty.metrics import LEVELS, calibration_error, from_sums

Bins = int | Sequence[float] | np.ndarray  # A number of bins, or their edges.

# The suffixes of the scores after and before calibration.
STAGES = CALIBRATED, UNCALIBRATED = "", "_uncalibrated"
_SIGMA_BINS = 20
_HEIGHT_CLASSES = 0, 2, 10, 20, np.inf
# Each score's long name, and whether it has the target's units.
_SCORES = {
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
_ALL_SCORES = _SCORES | {"ece": ("expected calibration error", True)}


def score(
    data: xr.Dataset,
    /,
    reference: Reference,
    *,
    classes: Bins | Literal["auto"] | None = None,
    include_seen: bool = False,
    target: str | None = None,
    units: str | None = None,
    aggregate: str | None = None,
    ceiling: float | None = None,
    crs: Any = None,
    column: str | None = None,
    layer: str | None = None,
    cell: float | None = None,
    rh: int | None = None,
    sensitivity: float = 0.9,
    power_beams: bool = False,
    night: bool = False,
    slack: float | None = None,
) -> xr.Dataset:
    """Measure a map's accuracy, and how well its error bars hold.

    Parameters
    ----------
    data : xarray.Dataset
        A map from `predict` or `open_map`.
    reference : path, xarray object, table or list of them
        The measured values, in any form that `rasterize` takes.
    classes : int, sequence of float or "auto", optional
        Give the scores for each class of the reference's values. Pass the number of equal classes,
        their edges such as ``[0, 10, 20, 50]``, or "auto" for round edges.
    include_seen : bool, default False
        Also use the pixels that the model was trained or calibrated on.
    target : str, optional
        The variable to use, if the map has several targets.
    aggregate, ceiling, cell, rh : optional
        See `rasterize`. By default they are as they were for the model's own labels.
    units, crs, column, layer, sensitivity, power_beams, night, slack : optional
        See `rasterize`.

    Returns
    -------
    xarray.Dataset
        It has ``mae``, ``rmse``, ``bias`` (estimate minus reference), ``r2``, ``nll``, ``crps``,
        ``coverage_`` and ``width_`` at 50, 68, 90 and 95%, and the paper's calibration errors
        ``ece`` and ``ece_uncalibrated``. The manual lists the others under "Scores and errors".
        Each is one number, or with ``classes`` one number for each ``bin``.

    Examples
    --------
    >>> int(out.chm.score(height)["count"])  # The 16 columns that the model has not seen.
    768
    """
    validated = ValidatedMap.of(data, "score", target)
    by_class = None if classes is None else class_variable(validated, classes)
    comparison = Comparison.of(validated, reference, locals())
    if by_class:
        return binned_table(comparison, by_class, comparison.binned_sums({"by": by_class})["by"])
    variables = sigma_variables(validated)
    return score_table(comparison, variables, comparison.binned_sums(variables))


def reliability(
    data: xr.Dataset,
    /,
    reference: Reference,
    *,
    bins: Bins = _SIGMA_BINS,
    include_seen: bool = False,
    target: str | None = None,
    units: str | None = None,
    aggregate: str | None = None,
    ceiling: float | None = None,
    crs: Any = None,
    column: str | None = None,
    layer: str | None = None,
    cell: float | None = None,
    rh: int | None = None,
    sensitivity: float = 0.9,
    power_beams: bool = False,
    night: bool = False,
    slack: float | None = None,
) -> xr.Dataset:
    """Compare the error with the predicted σ, before and after calibration.

    This is the paper's Fig. 7. Where σ is right, it equals the RMSE.

    Parameters
    ----------
    data : xarray.Dataset
        A map from `predict` or `open_map`.
    reference : path, xarray object, table or list of them
        The measured values, in any form that `rasterize` takes.
    bins : int or sequence of float, default 20
        The number of equal bins of σ, or their edges.
    include_seen : bool, default False
        Also use the pixels that the model was trained or calibrated on.
    target : str, optional
        The variable to use, if the map has several targets.
    aggregate, ceiling, cell, rh : optional
        See `rasterize`. By default they are as they were for the model's own labels.
    units, crs, column, layer, sensitivity, power_beams, night, slack : optional
        See `rasterize`.

    Returns
    -------
    xarray.Dataset
        It has ``count``, ``sigma``, ``mae`` and ``rmse`` for each ``bin``, and ``ece``. Names that
        end in ``_uncalibrated`` give the same before calibration. It also has the ``coverage`` of
        the interval at each ``level``.

    Examples
    --------
    >>> out.chm.reliability(height, bins=5).level.values.tolist()
    [0.5, 0.68, 0.9, 0.95]
    """
    validated = ValidatedMap.of(data, "reliability", target)
    variables = sigma_variables(validated, bins)
    comparison = Comparison.of(validated, reference, locals())
    return reliability_table(comparison, variables, comparison.binned_sums(variables))


def error_by(
    data: xr.Dataset,
    /,
    by: RasterLike,
    reference: Reference,
    *,
    bins: Bins | None = None,
    include_seen: bool = False,
    target: str | None = None,
    units: str | None = None,
    aggregate: str | None = None,
    ceiling: float | None = None,
    crs: Any = None,
    column: str | None = None,
    layer: str | None = None,
    cell: float | None = None,
    rh: int | None = None,
    sensitivity: float = 0.9,
    power_beams: bool = False,
    night: bool = False,
    slack: float | None = None,
) -> xr.Dataset:
    """Score a map in bins of a raster, such as slope or cloud cover.

    This is the paper's Fig. 8.

    Parameters
    ----------
    data : xarray.Dataset
        A map from `predict` or `open_map`.
    by : xarray object, path or str
        A raster on any grid, its path, or the name of one of the map's variables.
    reference : path, xarray object, table or list of them
        The measured values, in any form that `rasterize` takes.
    bins : int or sequence of float, optional
        The number of equal bins, or their edges. By default there are about ten with round edges.
        A raster of up to 32 different integers gets one bin for each. Aspect gets eight sectors,
        and the first is centred on north.
    include_seen : bool, default False
        Also use the pixels that the model was trained or calibrated on.
    target : str, optional
        The variable to use, if the map has several targets.
    aggregate, ceiling, cell, rh : optional
        See `rasterize`. By default they are as they were for the model's own labels.
    units, crs, column, layer, sensitivity, power_beams, night, slack : optional
        See `rasterize`.

    Returns
    -------
    xarray.Dataset
        It has the ``count``, the predicted ``sigma`` and the scores of `score` for each ``bin``,
        but not ``ece``. The bins' edges are ``lower`` and ``upper``.

    Examples
    --------
    >>> table = out.chm.error_by(cube.chm.cloud_cover(), height, bins=[0, 10, 101])
    >>> table.mae.dims, int(table["count"].sum())
    (('bin',), 768)
    """
    validated = ValidatedMap.of(data, "error_by", target)
    variable = raster_variable(validated, by, bins)
    comparison = Comparison.of(validated, reference, locals())
    return binned_table(comparison, variable, comparison.binned_sums({"by": variable})["by"])


def scatter(
    data: xr.Dataset,
    /,
    reference: Reference,
    *,
    include_seen: bool = False,
    target: str | None = None,
    units: str | None = None,
    aggregate: str | None = None,
    ceiling: float | None = None,
    crs: Any = None,
    column: str | None = None,
    layer: str | None = None,
    cell: float | None = None,
    rh: int | None = None,
    sensitivity: float = 0.9,
    power_beams: bool = False,
    night: bool = False,
    slack: float | None = None,
) -> xr.Dataset:
    """Count the pixels by their reference and their estimate, for a scatter plot.

    This is the paper's Fig. 6.

    Parameters
    ----------
    data : xarray.Dataset
        A map from `predict` or `open_map`.
    reference : path, xarray object, table or list of them
        The measured values, in any form that `rasterize` takes.
    include_seen : bool, default False
        Also use the pixels that the model was trained or calibrated on.
    target : str, optional
        The variable to use, if the map has several targets.
    aggregate, ceiling, cell, rh : optional
        See `rasterize`. By default they are as they were for the model's own labels.
    units, crs, column, layer, sensitivity, power_beams, night, slack : optional
        See `rasterize`.

    Returns
    -------
    xarray.Dataset
        It has the ``count`` of pixels in square bins of ``reference`` and ``estimate``.

    Examples
    --------
    >>> out.chm.scatter(height)["count"].dims
    ('reference', 'estimate')
    """
    comparison = Comparison.of(ValidatedMap.of(data, "scatter", target), reference, locals())
    return scatter_table(comparison, comparison.binned_sums({}, pairs=True)[PAIRS])


def score_objects(
    data: xr.Dataset,
    /,
    polygons: Any,
    reference: Reference,
    *,
    classes: Bins | None = None,
    include_seen: bool = False,
    target: str | None = None,
    units: str | None = None,
    aggregate: str | None = None,
    ceiling: float | None = None,
    crs: Any = None,
    column: str | None = None,
    layer: str | None = None,
    cell: float | None = None,
    rh: int | None = None,
    sensitivity: float = 0.9,
    power_beams: bool = False,
    night: bool = False,
    slack: float | None = None,
) -> xr.Dataset:
    """Measure how often a polygon's mean falls in the same class in the map and the reference.

    Both means are taken over the pixels that `score` would use.

    Parameters
    ----------
    data : xarray.Dataset
        A map from `predict` or `open_map`.
    polygons : path, GeoDataFrame, GeoJSON or shapely geometries
        The objects, such as stands, as for `zonal`.
    reference : path, xarray object, table or list of them
        The measured values, in any form that `rasterize` takes.
    classes : int or sequence of float, optional
        The number of classes with equally many polygons, or the classes' edges. By default, heights
        are cut at 2, 10 and 20 m, and other targets into four classes. The first and the last class
        are open-ended.
    include_seen : bool, default False
        Also use the pixels that the model was trained or calibrated on.
    target : str, optional
        The variable to use, if the map has several targets.
    aggregate, ceiling, cell, rh : optional
        See `rasterize`. By default they are as they were for the model's own labels.
    units, crs, column, layer, sensitivity, power_beams, night, slack : optional
        See `rasterize`.

    Returns
    -------
    xarray.Dataset
        It has ``object_accuracy`` and ``area_accuracy``, and the matrices ``confusion`` in polygons
        and ``confusion_area`` in hectares. Each ``object``, named by its row number, has its
        ``estimate``, ``reference`` and ``area``.

    Examples
    --------
    >>> from shapely import box
    >>> stand = box(380_400, 5_429_800, 380_500, 5_429_900)
    >>> out.chm.score_objects(stand, height)["area"].values.tolist()
    [1.0]
    """
    validated = ValidatedMap.of(data, "score_objects", target)
    default = _HEIGHT_CLASSES if is_tree_height(validated.data) else 4
    binning = Binning.of(default if classes is None else classes, "classes")
    zones = Zones.of(polygons, validated.grid, "polygons")
    comparison = Comparison.of(validated, reference, locals())

    def read_layers(window: Window) -> list[np.ndarray]:
        estimate = labels = comparison.read_labels(window)
        if np.isfinite(labels).any():  # Else a lazy map need not be computed.
            (estimate,) = read_window(validated.layers[:1], window)
        sigma = np.where(np.isfinite(estimate + labels), np.float32(0), np.nan)
        return [sigma, estimate, labels]

    sums = zones.sums(validated, read_layers)
    if not sums.pixels.any():
        raise XchmError(
            "No polygon holds a mapped pixel with a label that the model has not seen. Check that "
            "the polygons cover the reference, or pass include_seen=True."
        )
    return _objects_table(comparison, binning, sums.pixels, sums.layers)


def sigma_variables(validated: ValidatedMap, bins: Bins = _SIGMA_BINS) -> dict[str, BinVariable]:
    """Make the variables for the predicted σ, one for each of the `STAGES`."""
    binning, undo = Binning.of(bins), validated.errors.calibration.undo
    sources = {
        CALIBRATED: lambda estimate, variance, labels: np.sqrt(variance),
        UNCALIBRATED: lambda estimate, variance, labels: np.sqrt(undo(variance)),
    }
    return {n: BinVariable(f, binning, "sigma", validated.units) for n, f in sources.items()}


def class_variable(validated: ValidatedMap, classes: Any) -> BinVariable:
    """Make the variable for classes of the reference's value."""
    binning = Binning.of(None if str(classes) in ("auto", "True") else classes, "classes")
    name = f"reference {validated.name}"
    return BinVariable(lambda estimate, variance, labels: labels, binning, name, validated.units)


def score_table(
    comparison: Comparison, variables: Mapping[str, BinVariable], sums: Mapping[str, BinnedSums]
) -> xr.Dataset:
    """Make the table of `score` from the sums of `sigma_variables`."""
    found = from_sums(sums[CALIBRATED].sums.sum().to_frame().T)
    values = {name: found[name].iloc[0] for name in _SCORES}
    for stage in STAGES:
        values[f"ece{stage}"] = calibration_error(variables[stage].binning.finish(sums[stage])[0])
    return _with_attrs(xr.Dataset(values), comparison, "score")


def binned_table(comparison: Comparison, variable: BinVariable, sums: BinnedSums) -> xr.Dataset:
    """Make the table of `error_by`."""
    totals, lower, upper = variable.binning.finish(sums)
    found = from_sums(totals)
    # An open-ended bin is placed at its finite edge.
    middle = (np.where(np.isinf(lower), upper, lower) + np.where(np.isinf(upper), lower, upper)) / 2
    about: dict[str, Any] = {"long_name": variable.name, "units": variable.units or ""}
    about |= {"period": variable.binning.period} if variable.binning.period else {}
    coords = {"bin": ("bin", middle, about), "lower": ("bin", lower), "upper": ("bin", upper)}
    table = xr.Dataset({name: ("bin", found[name]) for name in _SCORES}, coords)
    return _with_attrs(table, comparison, "error_by")


def reliability_table(
    comparison: Comparison, variables: Mapping[str, BinVariable], sums: Mapping[str, BinnedSums]
) -> xr.Dataset:
    """Make the table of `reliability` from the sums of `sigma_variables`."""
    whole, parts = score_table(comparison, variables, sums), []
    for stage in STAGES:
        found = from_sums(variables[stage].binning.finish(sums[stage])[0])
        found["sigma"] = found["value"]
        parts.append(found[["count", "sigma", "mae", "rmse"]].add_suffix(stage))
    frame = pd.concat(parts, axis=1)
    table = xr.Dataset({name: ("bin", column) for name, column in frame.items()})
    table["coverage"] = "level", [whole[f"coverage_{level}"].item() for level in LEVELS]
    table = table.assign_coords(level=np.divide(LEVELS, 100))
    table = table.assign(whole[["ece", "ece_uncalibrated"]])
    return _with_attrs(table, comparison, "reliability")


def scatter_table(comparison: Comparison, sums: BinnedSums) -> xr.Dataset:
    """Make the table of `scatter` from the histogram of labels against estimates."""
    rows, columns = (sums.sums.index.get_level_values(level) for level in (0, 1))
    bins = np.arange(min(rows.min(), columns.min()), max(rows.max(), columns.max()) + 1)
    counts = np.zeros((len(bins), len(bins)), np.int64)
    counts[rows - bins[0], columns - bins[0]] = sums.sums["count"]
    axes = dict.fromkeys(("reference", "estimate"), sums.position(bins + 0.5))
    return _with_attrs(xr.Dataset({"count": (tuple(axes), counts)}, axes), comparison, "scatter")


def _objects_table(
    comparison: Comparison, binning: Binning, pixels: np.ndarray, sums: np.ndarray
) -> xr.Dataset:
    """Classify polygons, from their numbers of pixels and their sums of estimates and labels."""
    rows = np.flatnonzero(pixels)
    estimate, labels = sums[:, rows] / pixels[rows]
    area = pixels[rows] * comparison.validated.pixel_hectares
    edges = binning.edges
    if edges is None:
        edges = np.quantile(labels, np.linspace(0, 1, (binning.count or 0) + 1))
    found = tuple(np.searchsorted(edges[1:-1], means, "right") for means in (labels, estimate))
    counts, areas = np.zeros((len(edges) - 1,) * 2, np.int64), np.zeros((len(edges) - 1,) * 2)
    np.add.at(counts, found, 1)
    np.add.at(areas, found, area)
    dims = "reference_class", "estimated_class"
    units = {"units": comparison.validated.units or ""}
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


def _with_attrs(table: xr.Dataset, comparison: Comparison, kind: str) -> xr.Dataset:
    for name, variable in table.items():
        if about := _ALL_SCORES.get(str(name).removesuffix(UNCALIBRATED)):
            long_name, has_units = about
            units = comparison.validated.units if has_units else "1"
            variable.attrs = {"long_name": long_name, **({"units": units} if units else {})}
    return table.assign_attrs(comparison.attrs(kind))
