"""Draw maps and rasters, from about as many pixels as a screen shows."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from matplotlib import colormaps
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from xchm.assessment.comparison import Comparison
from xchm.assessment.table_figures import ORANGE, with_units
from xchm.assessment.validated_map import ValidatedMap, flag_share, map_windows, read_window, tiling
from xchm.core.grid import Grid, pixel_metres
from xchm.core.windows import Window, shifted, window_shape
from xchm.reference.rasters import ReferenceRaster

_MOST_PIXELS = 900  # Along a picture's longer side.
_PANEL_INCHES = 3.3


class Panel(NamedTuple):
    """One image of a figure.

    Panels with the same ``scale`` and ``quantity`` share their colours. A flag has no scale.
    """

    title: str
    values: np.ndarray
    scale: str | None
    quantity: str = ""


def draw_map(figure: Figure, validated: ValidatedMap, comparison: Comparison | None) -> None:
    """Draw a map and its σ. With a comparison, draw the labelled part as in the paper's Fig. 5."""
    data, layers = validated.data, validated.layers
    if "significant" in data:
        layers.append(data["significant"].variable)

    def source(window: Window) -> list[np.ndarray]:
        parts = read_window(layers, window)
        return [*parts, comparison.read_labels(window)] if comparison else parts

    shown = comparison.extent() if comparison else _whole(validated.grid)
    estimate, variance, flag, *others = _overview(layers[0], shown, source)
    estimate = validated.check(estimate, variance)
    rows, units = [], {"units": validated.units}
    scale = "difference" if validated.is_change else "target"
    for index in np.ndindex(estimate.shape[:-2]):
        year = f" {data['year'].values[index]}" if index else ""
        mapped = np.where(np.isfinite(estimate[index]), 1, np.nan)
        panels = [
            Panel(with_units(validated.name + year, units), estimate[index], scale),
            Panel(with_units("predicted σ", units), np.sqrt(variance[index]), "error"),
        ]
        if "significant" in data:
            panels.append(Panel("Significant", others[0][index] * mapped, None))
        elif comparison:
            (labels,) = others
            error = abs(estimate - labels)
            panels.append(Panel(with_units("reference", units), labels, "target"))
            panels.append(Panel(with_units("absolute error", units), error, "error"))
        if not comparison:
            panels.append(Panel("Unfamiliar imagery", flag_share(flag[index]) * mapped, None))
        rows.append(panels)
    height, width = estimate.shape[-2:]
    if comparison and width > height / 1.5:
        rows = [rows[0][:2], rows[0][2:]]
    _draw(figure, rows, validated.grid[shown])


def draw_targets(figure: Figure, maps: list[ValidatedMap]) -> None:
    """Draw each target of a map above its σ."""
    layers = [layer for validated in maps for layer in validated.layers[:2]]
    images = _overview(layers[0], _whole(maps[0].grid), lambda window: read_window(layers, window))
    estimates, sigmas = [], []
    for validated, estimate, variance in zip(maps, images[::2], images[1::2], strict=True):
        name, units = validated.name, {"units": validated.units}
        estimates.append(Panel(with_units(name, units), estimate, "target", name))
        sigmas.append(Panel(with_units("predicted σ", units), variance**0.5, "error", name))
    _draw(figure, [estimates, sigmas], maps[0].grid)


def draw_raster(figure: Figure, raster: ReferenceRaster) -> None:
    layer, attrs = raster.values.variable, raster.values.attrs
    (values,) = _overview(layer, _whole(raster.grid), lambda window: [raster.read(window)])
    title = with_units(str(attrs.get("long_name") or raster.values.name or ""), attrs)
    _draw(figure, [[Panel(title, values, "angle" if "period" in attrs else "target")]], raster.grid)


def _whole(grid: Grid) -> Window:
    return slice(0, grid.shape[0]), slice(0, grid.shape[1])


def _overview(
    layer: xr.Variable, shown: Window, source: Callable[[Window], list[np.ndarray]]
) -> list[np.ndarray]:
    """Read every nth pixel of the ``shown`` part. Averages would understate the errors."""
    windows, shape = list(tiling(layer[..., *shown]).values()), window_shape(shown)
    stride = -(-max(shape) // _MOST_PIXELS)

    def work(window: Window) -> list[np.ndarray]:
        picks: Any = [slice(-span.start % stride, None, stride) for span in window]
        return [part[..., *picks].astype(np.float32) for part in source(shifted(window, shown))]

    images: list[np.ndarray] = []
    for window, parts in zip(windows, map_windows(work, windows, "Drawing"), strict=True):
        small = [-(-size // stride) for size in shape]
        images = images or [np.empty((*part.shape[:-2], *small), np.float32) for part in parts]
        place: Any = [slice(-(-span.start // stride), -(-span.stop // stride)) for span in window]
        for image, part in zip(images, parts, strict=True):
            image[..., *place] = part
    return images


def _draw(figure: Figure, rows: list[list[Panel]], grid: Grid) -> None:
    metres = pixel_metres(grid).mean(1) * grid.shape
    unit, (height, width) = ("m", metres) if metres.max() < 500 else ("km", metres / 1000)
    shape = float(np.clip(height / width, 0.3, 2))
    down, across = len(rows), len(rows[0])
    inches = _PANEL_INCHES * (1.4 if across < 3 else 1) / max(shape, 1) ** 0.5
    figure.set_size_inches(across * (inches + 0.7) + 0.5, down * (inches * shape + 0.3) + 0.3)
    figure.set_layout_engine("compressed")
    axes = figure.subplots(down, across, squeeze=False, sharex=True, sharey=True)
    panels = [panel for row in rows for panel in row]
    for axis, (title, values, scale, quantity) in zip(axes.flat, panels, strict=True):
        alike = [p.values for p in panels if p.scale == scale and p.quantity == quantity]
        image = axis.imshow(values, extent=(0, width, 0, height), **_colours(scale, alike))
        if scale:
            figure.colorbar(image, ax=axis, pad=0.02)
        elif np.isfinite(values).any():
            title += f": {np.nanmean(values):.0%}"
        axis.set_title(title)
        axis.spines[:].set_visible(True)
    for axis in axes[-1]:
        axis.set_xlabel(unit)


def _colours(scale: str | None, layers: list[np.ndarray]) -> dict[str, Any]:
    known = np.concatenate([layer[np.isfinite(layer)] for layer in layers], dtype=float)
    low, high = np.quantile(known, [0.005, 0.995]) if len(known) else (0.0, 0.0)
    largest = max(-low, high, 1e-9)
    choices: dict[str | None, tuple[Any, float, float]] = {
        "target": (colormaps["viridis"], low, high),
        "error": (colormaps["magma"], 0, largest),
        "difference": (colormaps["BrBG"], -largest, largest),
        "angle": (colormaps["twilight"], 0, 360),
        None: (ListedColormap(["#dddddd", ORANGE]), 0, 1),
    }
    return dict(zip(("cmap", "vmin", "vmax"), choices[scale], strict=True))
