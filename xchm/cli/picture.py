"""The demo's picture."""

from pathlib import Path

import numpy as np
import xarray as xr
from matplotlib.figure import Figure


def save_picture(
    path: Path, cube: xr.Dataset, truth: xr.DataArray, result: xr.Dataset, surveyed: int
) -> None:
    """``surveyed`` is the number of columns, from the west, that had labels."""
    figure = Figure(figsize=(11.5, 6.9), layout="constrained")
    figure.suptitle("Simulated forest. The model had heights left of the dashed line only.")
    axes = figure.subplots(2, 3)
    colours = cube[["B04", "B03", "B02"]].to_dataarray().transpose("time", "y", "x", ...)
    covers = cube["eo:cloud_cover"].values
    middle = np.arange(len(covers))[len(covers) // 3 : -len(covers) // 4]
    steps = middle[covers[middle].argmin()], np.abs(covers - 25).argmin()
    for axis, step in zip(axes[:, 0], steps, strict=True):
        axis.imshow((colours[step].values / 0.22).clip(0, 1) ** 0.6)
        axis.set_title(f"Imagery, {str(cube['time'].values[step])[:10]}")

    sigma, error = result["variance"] ** 0.5, abs(result["height"] - truth)
    rows = (
        ({"True height": truth, "Predicted height": result["height"]}, "viridis"),
        ({"Absolute error": error, "Predicted standard deviation": sigma}, "magma"),
    )
    for row, (layers, colour_map) in zip(axes[:, 1:], rows, strict=True):
        top = max(float(layer.quantile(0.99)) for layer in layers.values())
        for axis, (title, layer) in zip(row, layers.items(), strict=True):
            image = axis.imshow(layer, cmap=colour_map, vmin=0, vmax=top)
            axis.axvline(surveyed - 0.5, color="white", linestyle="--")
            axis.set_title(title)
        figure.colorbar(image, ax=row, label="m", extend="max")
    for axis in axes.flat:
        axis.set(xticks=[], yticks=[])
    figure.savefig(path, dpi=90)
