"""``xchm demo``: the whole path from STAC items to a map, on a simulated scene."""

from argparse import Namespace
from itertools import count
from pathlib import Path

import rioxarray  # noqa: F401  (It registers .rio.)

import xchm
from xchm.cli.picture import save_picture
from xchm.files import is_taken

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
        names = (Path("xchm-demo" + f"-{i}" * (i > 1)) for i in count(1))
        return next(path for path in names if not path.exists())
    if is_taken(folder):
        raise FileExistsError(f"{folder} already exists and is not empty. Name a new folder.")
    return folder
