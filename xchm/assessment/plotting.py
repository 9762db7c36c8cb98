"""Choose the figure for a map, a raster or a table. Matplotlib is imported only to draw it."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import xarray as xr

from xchm.assessment.comparison import Comparison, given_label_options, open_user_raster
from xchm.assessment.validated_map import ValidatedMap, targets_of
from xchm.core.validation import SIMULATED
from xchm.errors import XchmError
from xchm.reference.sources import Reference

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # Names and units are the user's, and may hold a $.
    "axes.formatter.use_mathtext": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": "medium",
    "legend.frameon": False,
    "legend.fontsize": "small",
}


def plot(
    data: xr.Dataset | xr.DataArray,
    /,
    reference: Reference = None,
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
) -> Figure:
    """Draw a map, a single raster, or a table of results.

    A map of any size is drawn from an even sample of its pixels.

    Parameters
    ----------
    data : xarray.Dataset or xarray.DataArray
        A map, a raster, or a table from a verb such as `score` or `error_by`.
    reference : path, xarray object, table or list of them, optional
        Measured values, as for `score`. They and the map's errors are drawn beside the map, as in
        the paper's Fig. 5.
    include_seen : bool, default False
        Also use the pixels that the model was trained or calibrated on.
    target : str, optional
        The variable to draw, if the map has several targets. By default all are drawn.
    aggregate, ceiling, cell, rh : optional
        See `rasterize`. By default they are as they were for the model's own labels.
    units, crs, column, layer, sensitivity, power_beams, night, slack : optional
        See `rasterize`.

    Returns
    -------
    matplotlib.figure.Figure
        The figure, which you can change or save with Matplotlib.

    Examples
    --------
    >>> out.chm.plot(height).savefig("errors.png")
    """
    from matplotlib import pyplot

    from xchm.assessment import map_figures, table_figures

    attrs = getattr(data, "attrs", {})
    kind, is_map = attrs.get("xchm_table"), isinstance(data, xr.Dataset)
    draw: Callable[..., None]
    subject: tuple[Any, ...]
    if (reference is not None or given_label_options(locals())) and (kind or not is_map):
        raise XchmError("plot takes a reference only with a whole map.")
    if kind in table_figures.DRAW_TABLE and is_map:
        draw, subject = table_figures.DRAW_TABLE[kind], (data,)
    elif reference is None and target is None and len(names := targets_of(data)) > 1:
        maps = [ValidatedMap.of(data, "plot", name) for name in names]
        draw, subject = map_figures.draw_targets, (maps,)
    elif is_map:
        validated = ValidatedMap.of(data, "plot", target, years=reference is None)
        comparison = None if reference is None else Comparison.of(validated, reference, locals())
        draw, subject = map_figures.draw_map, (validated, comparison)
    else:
        draw, subject = map_figures.draw_raster, (open_user_raster(data, "raster"),)
    figure = pyplot.figure(layout="constrained")
    if "inline" in pyplot.get_backend():
        pyplot.close(figure)  # A notebook would show it twice.
    return draw_styled(figure, draw, *subject, simulated=bool(attrs.get(SIMULATED)))


def draw_styled(
    figure: Figure, draw: Callable[..., None], *subject: Any, simulated: bool
) -> Figure:
    """Call ``draw`` on the figure and the subject, with the style that all our figures share."""
    from matplotlib import rc_context

    with rc_context(_STYLE):
        draw(figure, *subject)
        if simulated:
            figure.suptitle("Simulated data", x=0.01, ha="left", size="small", color="grey")
    return figure
