"""The paper's object-wise test: polygons put into classes by their mean."""

from typing import Any

import numpy as np
import xarray as xr

from xchm.assessment.comparison import Comparison
from xchm.assessment.streaming import read
from xchm.assessment.view import View
from xchm.assessment.zones import Zones
from xchm.errors import XchmError
from xchm.grid import Window
from xchm.grid.ground import pixel_metres
from xchm.names import is_height
from xchm.reference.opening import Reference
from xchm.uncertainty.binning import Binning

_HEIGHT_CLASSES = 0, 2, 10, 20, np.inf


def score_objects(
    data: xr.Dataset,
    /,
    polygons: Any,
    reference: Reference,
    *,
    classes: Any = None,
    include_seen: bool = False,
    target: str | None = None,
    **reading: Any,
) -> xr.Dataset:
    """How often a polygon's mapped mean falls in the class of its reference's mean.

    Both means are over the pixels that `score` would use, and whose arguments work here.

    Parameters
    ----------
    polygons
        As for `zonal`.
    classes
        Edges, or a number of classes with equally many polygons. By default, heights are cut at
        2, 10 and 20 m, and other targets into four. The outer classes are open-ended.

    Returns
    -------
    ``object_accuracy`` and ``area_accuracy``; ``confusion`` in polygons and ``confusion_area`` in
    hectares; and each ``object``'s ``estimate``, ``reference`` and ``area``, by its row number.
    """
    from xchm.assessment.weighing import weigh

    view = View.of(data, "score_objects", target)
    default = _HEIGHT_CLASSES if is_height(view.name) and view.units == "m" else 4
    binning = Binning.of(default if classes is None else classes, "classes")
    zones = Zones.of(polygons, view.grid, None)
    comparison = Comparison.of(view, reference, include_seen, reading)

    def layers(window: Window) -> list[np.ndarray]:
        truth = comparison.truth(window)
        (estimate,) = read(view.layers[:1], window) if np.isfinite(truth).any() else [truth]
        return [0 * (estimate + truth), estimate, truth]

    sums = weigh(view, zones, layers, 2)
    if not len(rows := np.flatnonzero(sums.pixels)):
        raise XchmError(
            "No polygon holds a mapped pixel with a label that the model has not seen. Check that "
            "the polygons cover the reference, or pass include_seen=True."
        )
    estimate, truth = sums.layers[:, rows] / sums.pixels[rows]
    area = sums.pixels[rows] * pixel_metres(view.grid).prod(0).mean() / 1e4
    edges = binning.edges
    if edges is None:
        edges = np.quantile(truth, np.linspace(0, 1, (binning.count or 0) + 1))
    found = tuple(np.searchsorted(edges[1:-1], means, "right") for means in (truth, estimate))
    counts, areas = np.zeros((len(edges) - 1,) * 2, np.int64), np.zeros((len(edges) - 1,) * 2)
    np.add.at(counts, found, 1)
    np.add.at(areas, found, area)
    dims, units = ("reference_class", "estimated_class"), {"units": view.units or ""}
    variables = {
        "object_accuracy": counts.trace() / counts.sum(),
        "area_accuracy": areas.trace() / areas.sum(),
        "confusion": (dims, counts),
        "confusion_area": (dims, areas, {"units": "ha"}),
        "estimate": ("object", estimate, units),
        "reference": ("object", truth, units),
        "area": ("object", area, {"units": "ha"}),
    }
    coords = {dim: (dim, edges[:-1], units | {"long_name": "lower edge"}) for dim in dims}
    return xr.Dataset(variables, coords | {"object": rows}, comparison.attrs("objects"))
