"""``xchm demo``: the whole path from STAC items to a map, on a simulated scene."""

from argparse import Namespace
from itertools import count
from pathlib import Path

import numpy as np
import rioxarray  # noqa: F401  (It registers .rio.)
import xarray as xr
from matplotlib.figure import Figure

import xchm
from xchm.core.files import is_taken

_DATES = 8
_BUFFER = 8


def run(options: Namespace) -> None:
    folder, size = _empty_folder(options.folder), options.size
    print("All data here are simulated, so the model will be refused on real imagery.")
    simulated, height = xchm.sample.forest(size, _DATES)
    items = xchm.sample.write_items(simulated, folder / "imagery")
    surveyed = size * 2 // 3
    height[:, :surveyed].rio.to_raster(folder / "simulated_lidar.tif", driver="COG")
    print(f"Wrote {len(items)} STAC items, and heights for the western two thirds.", flush=True)

    cube = xchm.open_stac(items)
    model = xchm.fit(cube, folder / "simulated_lidar.tif", max_steps=options.steps)
    model.save(folder / "model.safetensors")
    xchm.to_zarr(xchm.predict(cube, model), folder / "map.zarr")

    result = xchm.open_map(folder / "map.zarr").load()
    east = {"x": slice(min(surveyed + _BUFFER, size - 1), None)}
    held_out = xchm.score(result, height[east])
    guess = float(abs(height[east] - model.spec.target.mean).mean())
    print(model)
    print(
        f"Held-out eastern strip (simulated): MAE {held_out['mae']:.2f} m, RMSE "
        f"{held_out['rmse']:.2f} m, 90% intervals cover {held_out['coverage_90']:.0%}. "
        f"The training mean would give MAE {guess:.2f} m."
    )
    save_picture(folder / "demo.png", simulated, height, result, surveyed)
    xchm.report(result, folder / "report.html", height[east], clouds=simulated)
    print(f"The picture is {folder / 'demo.png'}, and the map {folder / 'map.zarr'}.")
    print(f"Open {folder / 'report.html'} for its errors.")


def _empty_folder(folder: Path | None) -> Path:
    if folder is None:
        names = (Path(f"xchm-demo-{i}" if i > 1 else "xchm-demo") for i in count(1))
        return next(path for path in names if not path.exists())
    if is_taken(folder):
        raise FileExistsError(f"{folder} already exists and is not empty. Name a new folder.")
    return folder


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
