"""Models of field plots: accuracy on real orthophotos, and the speed and memory of mapping.

    python -m benchmarks.drones accuracy [METHOD ...]
    python -m benchmarks.drones speed

No field data go with these orthophotos. A plot's target is derived: the mean of a height model.
"""

import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import rasterio
import rioxarray
from dask.system import CPU_COUNT

import xchm
from benchmarks.data import folder
from benchmarks.processes import peak_megabytes
from benchmarks.sizes import sized
from tests.drone.plots import SITES, derived_plots
from xchm.drone.forest import predict_trees, tuned_forest
from xchm.drone.plot_dataset import assign_folds, cross_validation_splits, open_plot_dataset
from xchm.networks.registry import PLOT_METHODS

_MOST_PLOTS = sized(120, 25)
_SHORT = sized({}, {"max_steps": 1, "unlabelled": 8, "trials": 1})


def paper_features(tile, levels):
    """The 40 features of one window, with scikit-image. Its bands are red, green, blue and nir."""
    from skimage.measure import regionprops_table
    from skimage.segmentation import felzenszwalb

    red, green, blue, *nir = tile = np.nan_to_num(tile)
    light = tile[:3].mean(0)
    above, below = (nir[0] - red, nir[0] + red) if nir else (2 * green - red - blue, 3 * light)
    index, found = above / (below + 1e-4), []
    for scale, smallest in (20, 50), (200, 100):
        labels = felzenszwalb(index, scale, min_size=smallest) + 1
        wanted = "area", "perimeter", "intensity_mean"
        area, perimeter, green, lit = regionprops_table(
            labels, np.dstack([index, light]), wanted
        ).values()
        shadow, shape = lit < 0.1, perimeter / (4 * np.sqrt(area))
        found += [area[shadow].sum() / index.size, len(area)]
        for level in levels:
            plants = ~shadow & (green > level)
            found += [area[kind].sum() / index.size for kind in (plants, ~shadow & ~plants)]
            found += [
                f(v[plants]) if plants.any() else 0
                for v in (area, shape)
                for f in (np.mean, np.std)
            ]
    return found


def paper_forest(path, size, plots):
    """Our tuning and splits, on scikit-image's features."""
    from xchm.drone.features import plant_levels

    dataset, generator = open_plot_dataset(path, plots, ["height"], size), np.random.default_rng(0)
    levels, labels, scores = plant_levels(dataset.tiles, dataset.bands), dataset.labels[:, 0], []
    features = np.array([paper_features(tile, levels) for tile in dataset.tiles], np.float32)
    for _ in range(2):
        for split in cross_validation_splits(
            dataset, assign_folds(dataset, labels == labels, generator)
        ):
            known = split.training | split.validation
            estimates = predict_trees(
                tuned_forest(features[known], labels[known], 0)[0], features[split.test]
            )
            truth = labels[split.test]
            scores.append([np.abs(estimates - truth).mean(), np.corrcoef(estimates, truth)[0, 1]])
    return np.mean(scores, 0)


def accuracy(*methods):
    for site in sized(SITES, ["kootenay"]):
        path, size, plots = derived_plots(folder("uav"), site, most=_MOST_PLOTS)
        print(
            f"{site}, {len(plots)} plots. scikit-image's 40 features: MAE and r",
            paper_forest(path, size, plots).round(4),
        )
        for method in methods or PLOT_METHODS:
            start = time.perf_counter()
            table = xchm.compare_methods(
                path, plots, targets="height", size=size, methods=method, **_SHORT
            )
            scores = table.drop_dims(["split", "other"]).squeeze()
            print(
                f"  {method}, {time.perf_counter() - start:.0f} s:",
                *(f"{k} {float(v):.3g}" for k, v in scores.items()),
            )


def _write(ortho, repeats, path):
    side = ortho.sizes["x"]
    profile = {
        "count": 4,
        "dtype": "uint8",
        "tiled": True,
        "compress": "deflate",
        "alpha": "unspecified",
    }
    profile |= {"crs": ortho.rio.crs, "transform": ortho.rio.transform()}
    with rasterio.open(path, "w", "GTiff", side * repeats, side * repeats, **profile) as file:
        file.update_tags(xchm_simulated=1)
        file.descriptions = ortho.attrs["long_name"]
        for top, left in product(range(0, side * repeats, side), repeat=2):
            file.write(ortho.values, window=((top, top + side), (left, left + side)))


def _peer_row(path, top, side):
    with rasterio.open(path) as file:
        strip = file.read(window=((top, top + side), (0, file.width))) / np.float32(255)
    lefts = range(0, strip.shape[2] - side + 1, side // 2)
    return [paper_features(strip[..., left : left + side], (0.3, 0.4, 0.5)) for left in lefts]


def speed():
    """The peer only extracts features, in one process a core, and has no windows at the edge."""
    ortho, plots = xchm.sample.meadow(9, pixel=sized(0.003, 0.03))
    model = ortho.chm.fit_plots(plots, targets=["cover", "height", "biomass"])
    with tempfile.TemporaryDirectory() as work:
        model.save(saved := Path(work, "model.safetensors"))
        for repeats in sized((1, 2, 4), (1,)):
            _write(ortho, repeats, path := Path(work, f"{repeats}.tif"))
            command = [sys.executable, "-m", "benchmarks.drones", "_map", path, saved]
            taken, peak = map(float, subprocess.check_output(command).split())
            side = repeats * ortho.sizes["x"]
            line = (
                f"{side:,}² px: {taken:.1f} s, {(9 * repeats) ** 2 / taken:.0f} m²/s, {peak:.0f} MB"
            )
            if repeats == 1:
                tops = range(0, side - model.spec.side + 1, model.spec.side // 2)
                with ProcessPoolExecutor(CPU_COUNT, get_context("spawn")) as pool:
                    row = partial(_peer_row, path, side=model.spec.side)
                    list(pool.map(row, tops[:CPU_COUNT]))
                    start = time.perf_counter()
                    assert np.isfinite(list(pool.map(row, tops))).all()
                    peer = time.perf_counter() - start
                line += f"; scikit-image {peer:.0f} s, {peer / taken:.1f}×"
            print(line, flush=True)


def _map(path, model):
    xchm.predict(rioxarray.open_rasterio(path)[:, :400, :400], model).compute()
    start = time.perf_counter()
    xchm.predict(path, model).chm.to_zarr(f"{path}.zarr")
    print(time.perf_counter() - start, peak_megabytes())


if __name__ == "__main__":
    xchm.set_options(progress=False)
    {"accuracy": accuracy, "speed": speed, "_map": _map}[sys.argv[1]](*sys.argv[2:])
