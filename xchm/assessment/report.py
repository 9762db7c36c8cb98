"""One HTML file that says what a map shows, and how far to data_weight it."""

import base64
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from xchm.assessment import scores
from xchm.assessment.comparison import (
    PAIRS,
    BinVariable,
    Comparison,
    open_user_raster,
    raster_variable,
)
from xchm.assessment.covariates import aspect, cloud_cover, slope
from xchm.assessment.plotting import draw_styled
from xchm.assessment.summary import MUCH_UNFAMILIAR, epistemic_ratio, summary
from xchm.assessment.validated_map import ValidatedMap, computed
from xchm.assessment.zonal import Zones, stand_means
from xchm.core.display import render
from xchm.core.files import atomic_write, check_suffix
from xchm.core.grid import pixel_metres
from xchm.core.validation import SIMULATED
from xchm.errors import XchmError
from xchm.imagery.prepare import prepare
from xchm.model.footprint import Footprint, Region
from xchm.reference.columns import position_columns
from xchm.reference.sources import Reference

MOST_STANDS = 5000
_STAND_COLUMNS = 4


def report(
    data: xr.Dataset,
    /,
    path: str | os.PathLike[str],
    reference: Reference = None,
    *,
    dem: Any = None,
    clouds: Any = None,
    stands: Any = None,
    title: str | None = None,
    overwrite: bool = False,
    include_seen: bool = False,
    target: str | None = None,
    show_plots: bool = False,
    **label_options: Any,
) -> Path:
    """Write a self-contained HTML file about a map. A lazy map is computed once.

    Parameters
    ----------
    reference
        Adds the scores and their figures. It and the last arguments are as for `score`.
    dem
        A raster or its path, for the error by slope and aspect.
    clouds
        The cube, or its `cloud_cover`, for the error by cloud.
    stands
        Up to 5,000 polygons, as for `zonal`, for a table of their means.
    show_plots
        Draw the errors on a map even if the reference is field plots. That shows where the plots
        are, which inventories keep secret.
    """
    advice = "End the name in .html. For a PDF, print that page from a browser."
    check_suffix(path, (".html", ".htm"), "a web page", advice)
    validated = ValidatedMap.of(data, "report", target, years=reference is None and stands is None)
    if reference is None and (dem is not None or clouds is not None or label_options):
        raise XchmError("Errors by terrain or cloud need a reference to compare with. Pass one.")
    zones = None if stands is None else Zones.of(stands, validated.grid, "stands")
    if zones and len(zones.table) > MOST_STANDS:
        raise XchmError(
            f"A report lists up to {MOST_STANDS:,} stands; got {len(zones.table):,}. Select some, "
            "or save the table from zonal()."
        )
    with atomic_write(path, overwrite) as draft:
        variables = _keys(validated, dem, clouds)
        other = (
            None
            if reference is None
            else Comparison.of(validated, reference, include_seen, label_options)
        )
        with computed(validated) as ready:
            other = other and Comparison(ready, other.labels, include_seen)
            facts = _facts(ready, other, variables, show_plots) | {
                "stands": zones and _stands(ready, zones)
            }
        page = render("report.html", title=title or f"Map of {validated.name}", **facts)
        draft.write_text(page, "utf-8")
    return Path(path)


def _keys(validated: ValidatedMap, dem: Any, clouds: Any) -> dict[str, BinVariable]:
    rasters: dict[str, Any] = {}
    if dem is not None:
        elevation = open_user_raster(dem, "DEM", validated).values
        rasters |= {"slope": slope(elevation), "aspect": aspect(elevation)}
    if clouds is not None:
        is_cube = isinstance(clouds, xr.Dataset | xr.DataArray) and "time" in clouds.coords
        rasters["cloud cover"] = cloud_cover(_dates_of(validated, clouds)) if is_cube else clouds
    return {name: raster_variable(validated, raster, None) for name, raster in rasters.items()}


def _dates_of(validated: ValidatedMap, cube: xr.Dataset | xr.DataArray) -> xr.Dataset:
    """The cube on the map's dates."""
    year = str(validated.data["year"].item()) if "year" in validated.data.coords else ""
    dates = [
        date for date in validated.data.attrs.get("dates", "").split() if date.startswith(year)
    ]
    prepared = prepare(cube if cube.chunks else cube.chunk("auto"))
    if not (used := prepared["time"].dt.strftime("%Y-%m-%d").isin(dates)).any():
        raise XchmError("clouds= has none of the map's dates. Pass the cube that was mapped.")
    return prepared.isel(time=used.values)


def _facts(
    validated: ValidatedMap,
    comparison: Comparison | None,
    variables: dict[str, BinVariable],
    show_plots: bool,
) -> dict[str, Any]:
    from xchm.assessment.map_figures import draw_map
    from xchm.assessment.table_figures import DRAW_TABLE

    found = {"summary": summary(validated.data)}
    if "epistemic" in validated.data:
        found["ratio"] = epistemic_ratio(validated.data)
    if comparison:
        sigmas, variables = (
            scores.sigma_variables(validated),
            {"class": scores.class_variable(validated, None)} | variables,
        )
        sums = comparison.binned_sums(sigmas | variables, pairs=True, optional=variables.keys())
        found["score"] = scores.score_table(comparison, sigmas, sums)
        found["reliability"] = scores.reliability_table(comparison, sigmas, sums)
        found["scatter"] = scores.scatter_table(comparison, sums[PAIRS])
        found |= {
            n: scores.binned_table(comparison, k, sums[n])
            for n, k in variables.items()
            if n in sums
        }
    pictures = {n: _picture(DRAW_TABLE[t.attrs["xchm_table"]], t) for n, t in found.items()}
    pictures["map"] = _picture(draw_map, validated, None)
    if comparison and (show_plots or not _is_plots(comparison)):
        pictures["errors"] = _picture(draw_map, validated, comparison)
    years = found["summary"].drop_dims("quantile")
    years = years if "year" in years.dims else years.expand_dims("year")
    return {
        "name": validated.name,
        "units": validated.units or "",
        "attrs": validated.data.attrs,
        "simulated": validated.data.attrs.get(SIMULATED),
        "grid": validated.grid,
        "hectares": pixel_metres(validated.grid).prod(0).mean() / 1e4,
        "years": years.to_dataframe().reset_index().to_dict("records"),
        "much_unfamiliar": MUCH_UNFAMILIAR,
        "tables": found,
        "pictures": pictures,
        "factors": [name for name in variables if name != "class"],
    }


def _is_plots(comparison: Comparison) -> bool:
    """Plots may also come as a raster that is nearly empty. GEDI's shots are public."""
    if comparison.labels.of_points:
        return comparison.labels.rh is None
    masks = ((window, np.isfinite(values)) for window, values in comparison.labels.tiles())
    return not Footprint((Region.of(comparison.validated.grid, "", masks),)).without_plots().regions


def _stands(validated: ValidatedMap, zones: Zones) -> dict[str, Any]:
    import shapely

    own = zones.table.drop(columns=zones.table.select_dtypes("geometry").columns)
    own = own.drop(columns=position_columns(list(own.columns)))  # The stands may be plots.
    own = own.iloc[:, :_STAND_COLUMNS] if len(own.columns) else own.reset_index(names="Row")
    means = stand_means(validated, zones, 0.9) | {"pixels": shapely.area(zones.shapes)}
    labels = own.astype(object).where(own.notna(), "").to_numpy().tolist()
    rows = [dict(zip(means, row, strict=True)) for row in zip(*means.values(), strict=True)]
    return {"columns": list(own.columns), "rows": list(zip(labels, rows, strict=True))}


def _picture(draw: Callable[..., None], *subject: Any) -> str:
    from matplotlib.figure import Figure

    file = io.BytesIO()
    figure = draw_styled(Figure(layout="constrained"), draw, *subject, simulated=False)
    figure.savefig(file, format="png", dpi=120, bbox_inches="tight", metadata={"Software": None})
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
