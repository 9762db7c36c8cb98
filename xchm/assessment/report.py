"""Write one HTML file that shows a map and its accuracy."""

import base64
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import shapely
import xarray as xr

from xchm.assessment import scores
from xchm.assessment.cloud_cover import cloud_cover
from xchm.assessment.comparison import (
    PAIRS,
    BinVariable,
    Comparison,
    RasterLike,
    given_label_options,
    open_user_raster,
    raster_variable,
)
from xchm.assessment.plotting import draw_styled
from xchm.assessment.summary import MUCH_UNFAMILIAR, epistemic_ratio, summary
from xchm.assessment.terrain import aspect, slope
from xchm.assessment.validated_map import ValidatedMap, stored_temporarily
from xchm.assessment.zonal import Zones, stand_means
from xchm.core.display import render
from xchm.core.files import atomic_write, check_suffix
from xchm.core.validation import SIMULATED
from xchm.errors import XchmError
from xchm.imagery.prepare import prepare
from xchm.model.footprint import Footprint, Region
from xchm.reference.columns import position_columns
from xchm.reference.sources import Reference

_MOST_STANDS = 5000
_STAND_COLUMNS = 4


def report(
    data: xr.Dataset,
    /,
    path: str | os.PathLike[str],
    reference: Reference = None,
    *,
    dem: RasterLike | None = None,
    clouds: RasterLike | None = None,
    stands: Any = None,
    title: str | None = None,
    overwrite: bool = False,
    include_seen: bool = False,
    target: str | None = None,
    show_plots: bool = False,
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
) -> Path:
    """Write a report on a map, as one HTML file without scripts or links.

    A lazy map is computed only once.

    Parameters
    ----------
    data : xarray.Dataset
        A map from `predict` or `open_map`.
    path : path
        The file to write. Its name ends in ``.html``.
    reference : path, xarray object, table or list of them, optional
        Measured values, as for `score`. They add the scores and their figures.
    dem : xarray object or path, optional
        An elevation model. It adds the error by slope and aspect, and needs a reference.
    clouds : xarray object or path, optional
        The cube, or a raster of its `cloud_cover`. It adds the error by cloud cover, and needs a
        reference.
    stands : path, GeoDataFrame, GeoJSON or shapely geometries, optional
        Up to 5,000 polygons, as for `zonal`. They add a table of their means.
    title : str, optional
        The heading of the page. By default it names the target.
    overwrite : bool, default False
        Replace the file if it exists.
    include_seen : bool, default False
        Also use the pixels that the model was trained or calibrated on.
    target : str, optional
        The variable to use, if the map has several targets.
    show_plots : bool, default False
        Draw the errors on a map even if the reference is field plots. That shows where the plots
        are, which inventories keep secret.
    aggregate, ceiling, cell, rh : optional
        See `rasterize`. By default they are as they were for the model's own labels.
    units, crs, column, layer, sensitivity, power_beams, night, slack : optional
        See `rasterize`.

    Returns
    -------
    pathlib.Path
        The path of the report.

    Examples
    --------
    >>> out.chm.report("report.html").name
    'report.html'
    """
    advice = "End the name in .html. For a PDF, print that page from a browser."
    check_suffix(path, (".html", ".htm"), "a web page", advice)
    validated = ValidatedMap.of(data, "report", target, years=reference is None and stands is None)
    has_options = bool(given_label_options(locals()))
    if reference is None and (dem is not None or clouds is not None or has_options):
        raise XchmError("Errors by terrain or cloud need a reference to compare with. Pass one.")
    zones = None if stands is None else Zones.of(stands, validated.grid, "stands")
    if zones and len(zones.table) > _MOST_STANDS:
        raise XchmError(
            f"A report lists up to {_MOST_STANDS:,} stands; got {len(zones.table):,}. Select some, "
            "or save the table from zonal()."
        )
    with atomic_write(path, overwrite) as draft:
        variables = _raster_variables(validated, dem, clouds)
        comparison = None if reference is None else Comparison.of(validated, reference, locals())
        with stored_temporarily(validated) as stored:
            comparison = comparison and Comparison(stored, comparison.labels, include_seen)
            values = _page_values(stored, comparison, variables, show_plots)
            values["stands"] = zones and _stands_table(stored, zones)
        page = render("report.html", title=title or f"Map of {validated.name}", **values)
        draft.write_text(page, "utf-8")
    return Path(path)


def _raster_variables(validated: ValidatedMap, dem: Any, clouds: Any) -> dict[str, BinVariable]:
    """Make the variables for the errors by slope, aspect and cloud cover."""
    rasters: dict[str, Any] = {}
    if dem is not None:
        elevation = open_user_raster(dem, "DEM", validated).values
        rasters |= {"slope": slope(elevation), "aspect": aspect(elevation)}
    if clouds is not None:
        is_cube = isinstance(clouds, xr.Dataset | xr.DataArray) and "time" in clouds.coords
        rasters["cloud cover"] = cloud_cover(_dates_of(validated, clouds)) if is_cube else clouds
    return {name: raster_variable(validated, raster, None) for name, raster in rasters.items()}


def _dates_of(validated: ValidatedMap, cube: xr.Dataset | xr.DataArray) -> xr.Dataset:
    """Cut a cube to the dates that the map was made from."""
    year = str(validated.data["year"].item()) if "year" in validated.data.coords else ""
    dates = [day for day in validated.data.attrs.get("dates", "").split() if day.startswith(year)]
    prepared = prepare(cube if cube.chunks else cube.chunk("auto"))
    if not (used := prepared["time"].dt.strftime("%Y-%m-%d").isin(dates)).any():
        raise XchmError("clouds= has none of the map's dates. Pass the cube that was mapped.")
    return prepared.isel(time=used.values)


def _page_values(
    validated: ValidatedMap,
    comparison: Comparison | None,
    variables: dict[str, BinVariable],
    show_plots: bool,
) -> dict[str, Any]:
    """Compute the tables, pictures and other values that the template shows."""
    from xchm.assessment.map_figures import draw_map
    from xchm.assessment.table_figures import DRAW_TABLE

    tables = {"summary": summary(validated.data)}
    if "epistemic" in validated.data:
        tables["ratio"] = epistemic_ratio(validated.data)
    if comparison:
        sigmas = scores.sigma_variables(validated)
        binned = {"class": scores.class_variable(validated, None)} | variables
        sums = comparison.binned_sums(sigmas | binned, pairs=True, optional=binned.keys())
        tables["score"] = scores.score_table(comparison, sigmas, sums)
        tables["reliability"] = scores.reliability_table(comparison, sigmas, sums)
        tables["scatter"] = scores.scatter_table(comparison, sums[PAIRS])
        for name, variable in binned.items():
            if name in sums:
                tables[name] = scores.binned_table(comparison, variable, sums[name])
    pictures = {n: _png(DRAW_TABLE[t.attrs["xchm_table"]], t) for n, t in tables.items()}
    pictures["map"] = _png(draw_map, validated, None)
    if comparison and (show_plots or not _is_plots(comparison)):
        pictures["errors"] = _png(draw_map, validated, comparison)
    years = tables["summary"].drop_dims("quantile")
    years = years if "year" in years.dims else years.expand_dims("year")
    return {
        "name": validated.name,
        "units": validated.units or "",
        "attrs": validated.data.attrs,
        "simulated": validated.data.attrs.get(SIMULATED),
        "grid": validated.grid,
        "hectares": validated.pixel_hectares,
        "years": years.to_dataframe().reset_index().to_dict("records"),
        "much_unfamiliar": MUCH_UNFAMILIAR,
        "tables": tables,
        "pictures": pictures,
        "factors": list(variables),
    }


def _is_plots(comparison: Comparison) -> bool:
    """Say whether a reference is field plots, whose positions may be secret.

    Plots may also come as a raster that is nearly empty. GEDI's shots are public.
    """
    if comparison.labels.of_points:
        return comparison.labels.rh is None
    masks = ((window, np.isfinite(values)) for window, values in comparison.labels.tiles())
    return not Footprint((Region.of(comparison.validated.grid, "", masks),)).without_plots().regions


def _stands_table(validated: ValidatedMap, zones: Zones) -> dict[str, Any]:
    own = zones.table.drop(columns=zones.table.select_dtypes("geometry").columns)
    own = own.drop(columns=position_columns(list(own.columns)))  # The stands may be secret plots.
    own = own.iloc[:, :_STAND_COLUMNS] if len(own.columns) else own.reset_index(names="Row")
    means = stand_means(validated, zones, 0.9) | {"pixels": shapely.area(zones.shapes)}
    labels = own.astype(object).where(own.notna(), "").to_numpy().tolist()
    rows = [dict(zip(means, row, strict=True)) for row in zip(*means.values(), strict=True)]
    return {"columns": list(own.columns), "rows": list(zip(labels, rows, strict=True))}


def _png(draw: Callable[..., None], *subject: Any) -> str:
    """Draw a figure, and give it as a data URL."""
    from matplotlib.figure import Figure

    file = io.BytesIO()
    figure = draw_styled(Figure(layout="constrained"), draw, *subject, simulated=False)
    figure.savefig(file, format="png", dpi=120, bbox_inches="tight", metadata={"Software": None})
    return "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
