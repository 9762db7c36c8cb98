"""Field plots: points or polygons with any number of measurements, some of them missing."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from xchm.errors import LabelError, some, warn
from xchm.reference import columns
from xchm.reference.reading import Reading
from xchm.reference.survey import Survey
from xchm.reference.tables import is_missing
from xchm.reference.units import Gauge

MOST_PLOTS, MOST_TARGETS = 2000, 12  # Their forests then fit in a model file.
Targets = str | Sequence[str] | Mapping[str, str]


@dataclass(frozen=True, eq=False)
class Plots:
    """``values`` has a column a target and NaN for gaps. Points have ``shapes`` without area."""

    names: np.ndarray
    shapes: np.ndarray
    crs: Any
    values: pd.DataFrame
    units: dict[str, str | None]
    sites: np.ndarray | None


def read_plots(
    source: Any,
    targets: Targets,
    *,
    units: Mapping[str, str] | None = None,
    crs: Any = None,
    layer: str | None = None,
    site_column: str | None = None,
) -> Plots:
    """Rows without any of the targets are left out."""
    import shapely

    wanted, units = _variables(targets), units or {}
    if not isinstance(units, Mapping) or units.keys() - wanted.keys():
        raise LabelError(f"units= maps some of {list(wanted)} to units; got {units!r}.")
    survey = Survey.open(source, Reading(crs=crs, layer=layer))
    # A sward's canopy_height is measured in centimetres, and is mapped in them.
    readings = {
        columns.named_column(survey.others, column): Reading(name, units.get(name), as_stated=True)
        for name, column in wanted.items()
    }
    if len(readings) < len(wanted):
        raise LabelError(f"Two of the targets {list(wanted)} name the same column. Drop one.")
    shapes, found = survey.shapes(readings)
    crs = survey.crs_of(*shapely.get_coordinates(shapes).T)
    table, gauges = pd.DataFrame(), {}
    for reading, (values, stated) in zip(readings.values(), found, strict=True):
        gauge = gauges[reading.target] = Gauge.of(stated, reading, crs)
        table[reading.target] = gauge(gauge.without_codes(values))
    measured, names = table.notna().any(axis=1).to_numpy(), _names(survey)
    placed = np.isfinite(shapely.bounds(shapes)).all(1)
    # Under the last plot, a number with neither a position nor a name is a total.
    below = ~np.logical_or.accumulate(placed[::-1])[::-1] & placed.any()
    nameless = True if (ids := survey.ids) is None else ids.map(is_missing).to_numpy(bool)
    if (totals := measured & below & nameless).any():
        warn(f"These rows are left out as totals: {some(survey.table.index[totals])}.")
        measured = measured & ~totals
    if measured.sum() > MOST_PLOTS:
        raise LabelError(f"There are {measured.sum():,} plots. Select at most {MOST_PLOTS:,}.")
    if (unplaced := measured & ~placed).any():
        raise LabelError(
            f"No position is given for {some(names[unplaced])}. Add it, or delete the row."
        )
    sites = None
    if site_column is not None:
        sites = _texts(survey.table[columns.named_column(survey.others, site_column)])[measured]
    table = table[measured].reset_index(drop=True)
    return Plots(
        names[measured],
        shapes[measured],
        crs,
        table,
        {n: g.units for n, g in gauges.items()},
        sites,
    )


def variable_name(column: str) -> str:
    return "_".join(re.findall(r"\w+", re.sub(r"[(\[].*", "", str(column))))


def _variables(targets: Targets) -> dict[str, str]:
    """Each variable's column.

    >>> _variables(["total_AGB (g)", "Cover, %"]), _variables({"agb": "AGB_g_m_2"})
    ({'total_AGB': 'total_AGB (g)', 'Cover': 'Cover, %'}, {'agb': 'AGB_g_m_2'})
    """
    listed = [targets] if isinstance(targets, str) else list(targets)
    if isinstance(targets, Mapping):
        found = dict(targets)
    else:
        found = {variable_name(column): column for column in listed}
    # A file system may not tell the variables' folders apart by case.
    taken = {f"{name}{end}".lower() for name in found for end in ("", "_variance")}
    if not 0 < len(listed) <= MOST_TARGETS or len(taken) != 2 * len(listed):
        raise LabelError(
            f"targets= takes 1 to {MOST_TARGETS} columns whose names differ; got {listed}. To name "
            "them anew, pass targets={'biomass': 'column'}."
        )
    return found


def _texts(column: pd.Series) -> np.ndarray:
    """A spreadsheet's 7.0 is a CSV's 7."""
    return np.array([str(cell).strip().removesuffix(".0") for cell in column])


def _names(survey: Survey) -> np.ndarray:
    if (ids := survey.ids) is not None:
        return np.array([f"plot {text}" for text in _texts(ids)])
    return np.array([f"row {number}" for number in survey.table.index])
