"""Draw the tables that verbs such as `score` give. `DRAW_TABLE` has a function for each kind."""

from collections.abc import Callable, Mapping
from itertools import combinations, product
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from xchm.assessment.scores import CALIBRATED, STAGES, UNCALIBRATED
from xchm.uncertainty.metrics import LEVELS

BLUE, ORANGE, GREY = "#0072b2", "#d55e00", "#777777"
_COMPASS = "N", "NE", "E", "SE", "S", "SW", "W", "NW"
_FEW_PIXELS = 30  # A bin with fewer is too noisy to join with a line.


def _score(figure: Figure, table: xr.Dataset) -> None:
    figure.set_size_inches(7.6, 3.4)
    errors, intervals = figure.subplots(1, 2)
    names = {"MAE": "mae", "RMSE": "rmse", "Bias": "bias", "CRPS": "crps", "Mean σ": "sigma"}
    bars = errors.bar(list(names), [float(table[name]) for name in names.values()], color=BLUE)
    errors.bar_label(bars, fmt="%.3g")
    errors.margins(y=0.1)
    errors.set(ylabel=table.attrs["units"], title=f"{int(table['count']):,} pixels")
    _coverage(intervals, [float(table[f"coverage_{level}"]) for level in LEVELS])


def _error_by(figure: Figure, table: xr.Dataset) -> None:
    figure.set_size_inches(5.6, 4.0)
    errors, counts = figure.subplots(2, sharex=True, height_ratios=(3.5, 1))
    about, places = table["bin"].attrs, table["bin"].values
    widths = np.nan_to_num((table["upper"] - table["lower"]).values, posinf=0)
    if not widths.all():  # Classes, or open-ended bins.
        edges = zip(table["lower"].values, table["upper"].values, strict=True)
        names = [f"{a:.8g}" if a == b else f"{a:g}–{b:g}".replace("inf", "∞") for a, b in edges]
        places, widths = np.arange(len(places)), np.ones(len(places))
        counts.set_xticks(places, names, rotation=90 if len("".join(names)) > 45 else 0)
    elif about.get("period") == 360 and np.array_equal(places, np.arange(0, 360, 45)):
        counts.set_xticks(places, _COMPASS)
        about = {"long_name": about["long_name"]}
    enough = table["count"] >= min(_FEW_PIXELS, int(table["count"].max()) / 10)
    for label, name, colour, style in (
        ("RMSE", "rmse", ORANGE, "-"),
        ("Predicted σ", "sigma", ORANGE, ":"),
        ("MAE", "mae", BLUE, "-"),
        ("Bias", "bias", GREY, "-"),
    ):
        values = table[name]
        errors.plot(places, values.where(enough), style, marker=".", color=colour, label=label)
        errors.plot(places, values.where(~enough), ".", color=colour, alpha=0.3)
    errors.axhline(0, color="black", linewidth=0.6)
    errors.set_ylabel(with_units("error", table.attrs))
    errors.legend(ncols=4, loc="lower center", bbox_to_anchor=(0.5, 1), columnspacing=1.2)
    counts.bar(places, table["count"], 0.85 * widths, color="#bbbbbb")
    counts.set(xlabel=with_units(about.get("long_name", ""), about), ylabel="Pixels")


def _reliability(figure: Figure, table: xr.Dataset) -> None:
    figure.set_size_inches(10.2, 3.9)
    *stages, intervals = figure.subplots(1, 3)
    enough = min(_FEW_PIXELS, int(table["count"].max()) / 10)
    highest = max(
        float(table[name + stage].where(table[f"count{stage}"] >= enough).max())
        for name, stage in product(("sigma", "rmse"), STAGES)
    )
    titles = {UNCALIBRATED: "Before", CALIBRATED: "After"}
    for axes, (stage, title) in zip(stages, titles.items(), strict=True):
        sizes = 6 + 500 * table[f"count{stage}"] / table[f"count{stage}"].sum()
        _diagonal(axes, 0, 1.1 * highest)
        for label, colour in ("RMSE", ORANGE), ("MAE", BLUE):
            errors = table[label.lower() + stage]
            axes.scatter(table[f"sigma{stage}"], errors, sizes, colour, alpha=0.7, label=label)
        axes.set_title(f"{title} calibration: ECE {float(table[f'ece{stage}']):.3g}")
        _label_axes(axes, table, "predicted σ", "error")
    for handle in stages[0].legend(loc="upper left").legend_handles:
        handle.set_sizes([30])
    _coverage(intervals, table["coverage"])


def _scatter(figure: Figure, table: xr.Dataset) -> None:
    figure.set_size_inches(5.2, 4.2)
    axes, counts = figure.subplots(), table["count"]
    factor = -(-len(counts) // int(np.clip(float(counts.sum()) ** 0.5 / 2, 15, 100)))
    step = float(np.diff(counts["reference"])[0]) if len(counts) > 1 else 1.0
    joined = counts.coarsen(reference=factor, estimate=factor, boundary="pad").sum()
    edges = float(counts["reference"][0]) + step * (factor * np.arange(len(joined) + 1) - 0.5)
    mesh = axes.pcolormesh(edges, edges, joined.T, norm=LogNorm(1, max(int(joined.max()), 10)))
    figure.colorbar(mesh, label="Pixels", format="%g")
    _diagonal(axes, edges[0], edges[-1])
    target = table.attrs["target"]
    _label_axes(axes, table, f"reference {target}", f"estimated {target}")


def _objects(figure: Figure, table: xr.Dataset) -> None:
    figure.set_size_inches(8.8, 4.2)
    edges = table["reference_class"].values[1:]
    names = [f"< {edges[0]:.3g}" if len(edges) else "All", *(f"≥ {edge:.3g}" for edge in edges)]
    kinds = ("confusion", "Objects", "object"), ("confusion_area", "Hectares", "area")
    for axes, (name, title, kind) in zip(figure.subplots(1, 2), kinds, strict=True):
        values = table[name].values
        axes.imshow(values, cmap="Blues", vmin=0)
        for (row, column), value in np.ndenumerate(values):
            colour = "white" if value > values.max() * 0.6 else "black"
            text = f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
            axes.text(column, row, text, ha="center", va="center", color=colour)
        axes.set_xticks(range(len(names)), names)
        axes.set_yticks(range(len(names)), names)
        axes.set_title(f"{title}: {float(table[f'{kind}_accuracy']):.0%} in the right class")
        _label_axes(axes, table, "estimate", "reference")


def _summary(figure: Figure, table: xr.Dataset) -> None:
    figure.set_size_inches(5.6, 4.8)
    values, errors = figure.subplots(2, sharex=True, height_ratios=(2, 1))
    table = table if "year" in table.dims else table.expand_dims("year")
    years = [str(year) for year in table["year"].values] if "year" in table.coords else [""]
    parts = "whislo", "q1", "med", "q3", "whishi"
    boxes = [dict(zip(parts, row, strict=True)) for row in table["quantiles"].values]
    places = range(len(years))
    values.bxp(boxes, places, showfliers=False, medianprops={"color": "black"})
    values.plot(places, table["mean"], "o-", color=BLUE)
    values.set_title("Mean, and 5, 25, 50, 75 and 95% of the pixels")
    values.set_ylabel(with_units(table.attrs["target"], table.attrs))
    errors.plot(places, table["sigma"], "o-", color=ORANGE)
    errors.set_xticks(places, years)
    errors.set(ylabel=with_units("mean σ", table.attrs))
    errors.set_ylim(0, 1.2 * float(table["sigma"].fillna(0).max()) or None)


def _epistemic_ratio(figure: Figure, table: xr.Dataset) -> None:
    figure.set_size_inches(5.6, 3.4)
    axes = figure.subplots()
    for one in [table.sel(year=y) for y in table["year"]] if "year" in table.dims else [table]:
        year = f"{one['year'].item()}: " if "year" in one.coords else ""
        shares = 100 * one["count"][1:-1] / max(int(one["count"].sum()), 1)
        label = f"{year}{float(one['share_over_1']):.1%} over 1"
        axes.stairs(shares, one["lower"][1:], linewidth=1.5, label=label)
    axes.axvline(1, color=GREY, linestyle="--", linewidth=1)
    axes.set(xscale="log", xlabel="Epistemic / aleatoric variance", ylabel="Pixels, %")
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.legend()


def _methods(figure: Figure, table: xr.Dataset) -> None:
    """Draw each split's MAE and the posteriors of the differences, as in Kröber et al.'s Fig. 3."""
    methods = table["model"].values.tolist()
    pairs, rows = list(combinations(methods, 2)), table.sizes["target"]
    figure.set_size_inches(3.3 * (len(pairs) + 1), 2.5 * rows + 0.2)
    grid = figure.subplots(rows, len(pairs) + 1, squeeze=False)
    for (errors, *posteriors), target in zip(grid, table["target"].values, strict=True):
        one = table.sel(target=target)
        units, rope = {"units": one["units"].item()}, float(one["rope"])
        errors.plot(methods, one["split_mae"], "o", color=BLUE, alpha=0.5, markersize=4)
        errors.axhline(baseline := float(one["baseline_mae"]), color=GREY, linestyle="--")
        errors.text(-0.45, 0.98 * baseline, "Predicting the mean", color=GREY, va="top", size=8)
        errors.set(title=target, ylabel=with_units("MAE a split", units), ylim=0)
        errors.set_xlim(-0.5, len(methods) - 0.5)
        for axes, (method, other) in zip(posteriors, pairs, strict=True):
            _posterior(axes, one.sel(model=method, other=other), rope, table.sizes["split"] - 1)
            axes.set_xlabel(with_units(f"MAE of {method} less {other}", units), size="small")


def _posterior(axes: Any, test: xr.Dataset, rope: float, degrees: int) -> None:
    """Draw the density of a difference, and the region of practical equivalence (``rope``)."""
    from scipy.stats import t

    scale = max(float(test["difference_scale"]), rope / 100)
    density = t(degrees, float(test["difference"]), scale)
    low, high = density.interval(0.998)
    x = np.linspace(min(low, -1.5 * rope), max(high, 1.5 * rope), 300)
    axes.fill_between(x, density.pdf(x), color=BLUE, alpha=0.6, linewidth=0)
    for edge in -rope, rope:
        axes.axvline(edge, color=ORANGE, linewidth=1)
    better, same, worse = (float(test[f"p_{name}"]) for name in ("better", "equivalent", "worse"))
    axes.set_title(f"Lower {better:.0%}, equivalent {same:.0%}, higher {worse:.0%}", size="small")
    axes.set(yticks=[], ylim=0)
    axes.locator_params("x", nbins=4)
    axes.spines["left"].set_visible(False)


def _coverage(axes: Any, shares: Any) -> None:
    percent = 100 * np.asarray(shares)
    _diagonal(axes, min(40, percent.min() - 5), 102)
    axes.plot(LEVELS, percent, "o-", color=BLUE)
    axes.set(xlabel="Interval, %", ylabel="Pixels within it, %", xticks=LEVELS, title="Coverage")


def _diagonal(axes: Any, low: float, high: float) -> None:
    """Draw the 1:1 line, and give both axes its range."""
    axes.plot([low, high], [low, high], "--", color=GREY, linewidth=1, zorder=1)
    axes.set(xlim=(low, high), ylim=(low, high), aspect="equal")


def _label_axes(axes: Any, table: xr.Dataset, x: str, y: str) -> None:
    axes.set(xlabel=with_units(x, table.attrs), ylabel=with_units(y, table.attrs))


def with_units(text: str, attrs: Mapping[Any, Any]) -> str:
    """Make a label from a name and the units among its attributes.

    >>> with_units("slope", {"units": "degree"}), with_units("n_obs", {"units": "1"})
    ('Slope, degree', 'N_obs')
    """
    label, units = text[:1].upper() + text[1:], attrs.get("units") or "1"
    return label if units == "1" else f"{label}, {units}"


DRAW_TABLE: dict[str, Callable[[Figure, xr.Dataset], None]] = {
    "methods": _methods,
    "score": _score,
    "error_by": _error_by,
    "reliability": _reliability,
    "scatter": _scatter,
    "objects": _objects,
    "summary": _summary,
    "epistemic_ratio": _epistemic_ratio,
}
