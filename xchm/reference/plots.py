"""Field plots: points or polygons with any number of measurements, some of them missing."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from xchm.errors import LabelError, some
from xchm.reference import columns
from xchm.reference.reading import Reading
from xchm.reference.survey import Survey
from xchm.reference.units import Gauge

MOST_PLOTS, MOST_TARGETS = 2000, 12  # Their forests then fit in a model file.
Targets = str | Sequence[str] | Mapping[str, str]
_IDS = "plotid", "plot", "plotname", "plotno", "id", "name", "sampleid", "sample", "quadrat"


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
    survey = Survey.open(source, Reading(crs=crs, layer=layer), keep_unplaced=True)
    found = [columns.named_column(survey.others, column) for column in wanted.values()]
    shapes, values = survey.shapes(found)
    crs = survey.crs_of(*shapely.get_coordinates(shapes).T)
    gauges = {
        name: Gauge.of(columns.units_of(column), Reading(name, units.get(name)), crs)
        for name, column in zip(wanted, found, strict=True)
    }
    table = pd.DataFrame({n: g(v) for (n, g), v in zip(gauges.items(), values, strict=True)})
    measured, names = table.notna().any(axis=1).to_numpy(), _names(survey)
    if measured.sum() > MOST_PLOTS:
        raise LabelError(f"There are {measured.sum():,} plots. Select at most {MOST_PLOTS:,}.")
    if (unplaced := measured & ~np.isfinite(shapely.bounds(shapes)).all(1)).any():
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
    by_name = {columns.plain(name): name for name in survey.others}
    if column := next((by_name[name] for name in _IDS if name in by_name), None):
        return np.array([f"plot {text}" for text in _texts(survey.table[[column]].iloc[:, 0])])
    return np.array([f"row {number}" for number in survey.table.index])
