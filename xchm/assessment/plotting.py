"""``plot``: choose the picture for a map, a raster or a table."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import xarray as xr

from xchm.assessment.comparison import Comparison, open_user_raster
from xchm.assessment.table_figures import SETTINGS
from xchm.assessment.validated_map import ValidatedMap, targets_of
from xchm.core.validation import SIMULATED
from xchm.errors import XchmError
from xchm.reference.sources import Reference

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot(
    data: xr.Dataset | xr.DataArray,
    /,
    reference: Reference = None,
    *,
    include_seen: bool = False,
    target: str | None = None,
    **label_options: Any,
) -> Figure:
    """Draw a map, a single raster, or a table from `score`, `error_by` and the like.

    A map of any size is draw_styled from an even sample of its pixels. Given a ``reference``, as for
    `score`, its errors are draw_styled beside it: the paper's Fig. 5.
    """
    from matplotlib import pyplot

    from xchm.assessment import map_figures, table_figures

    attrs = getattr(data, "attrs", {})
    kind, is_map = attrs.get("xchm_table"), isinstance(data, xr.Dataset)
    draw: Callable[..., None]
    subject: tuple[Any, ...]
    if (reference is not None or label_options) and (kind or not is_map):
        raise XchmError("plot takes a reference only with a whole map.")
    if kind in table_figures.DRAW_TABLE and is_map:
        draw, subject = table_figures.DRAW_TABLE[kind], (data,)
    elif reference is None and target is None and len(names := targets_of(data)) > 1:
        draw, subject = (
            map_figures.draw_targets,
            ([ValidatedMap.of(data, "plot", name) for name in names],),
        )
    elif is_map:
        validated = ValidatedMap.of(data, "plot", target, years=reference is None)
        other = (
            None
            if reference is None
            else Comparison.of(validated, reference, include_seen, label_options)
        )
        draw, subject = map_figures.draw_map, (validated, other)
    else:
        draw, subject = map_figures.draw_raster, (open_user_raster(data, "raster"),)
    figure = pyplot.figure(layout="constrained")
    if "inline" in pyplot.get_backend():
        pyplot.close(figure)  # A notebook would show it twice.
    return draw_styled(figure, draw, *subject, simulated=bool(attrs.get(SIMULATED)))


def draw_styled(
    figure: Figure, draw: Callable[..., None], *subject: Any, simulated: bool
) -> Figure:
    from matplotlib import rc_context

    with rc_context(SETTINGS):
        draw(figure, *subject)
        if simulated:
            figure.suptitle("Simulated data", x=0.01, ha="left", size="small", color="grey")
    return figure
