"""Accuracy, coverage and tolerance of other dates, on Sentinel-2 series and LiDAR biomass.

python -m benchmarks.finland [--architecture attention] [--split tuning] [--seeds 0 1 2]
"""

import argparse
import time

import geopandas as gpd
import numpy as np
import pandas as pd
import xarray as xr

import xchm
from benchmarks.data import FINLAND, Finland, errors
from benchmarks.sizes import sized

_DRAWS = sized(6, 1)


def moved(cube: xr.Dataset, slots: int) -> xr.Dataset:
    """Each image under a neighbour's date, around the year."""
    return cube.assign_coords(time=np.roll(cube.time.values, -slots)).sortby("time")


def rises(finland: Finland, model: xchm.Model, mae: float) -> dict[str, list[float]]:
    """The MAE's relative rise under each change of the dates."""
    dates, generator = finland.cubes[0].sizes["time"], np.random.default_rng(0)

    def keeping(kept):
        return lambda cube: cube.isel(time=np.sort(kept))

    changes = {
        "every third date removed": [
            keeping(np.flatnonzero(np.arange(dates) % 3 != first)) for first in range(3)
        ],
        "a random third removed": [
            keeping(generator.permutation(dates)[dates // 3 :]) for _ in range(_DRAWS)
        ],
        "dates a slot later, earlier": [lambda cube, s=s: moved(cube, s) for s in (1, -1)],
    }
    return {
        name: [finland.changed(change).score(model)["MAE"] / mae - 1 for change in kind]
        for name, kind in changes.items()
    }


def covered(result: xr.Dataset, level: float) -> xr.DataArray:
    bounds = result.chm.interval(level)
    return (bounds.lower <= result.truth) & (result.truth <= bounds.upper)


def stands(maps: list[xr.Dataset], pixels: int) -> dict[str, float]:
    """For squares of this side that tile the maps."""
    tables = []
    for result in maps:
        means = (
            result.assign(sigma=result.variance**0.5)
            .coarsen(y=pixels, x=pixels, boundary="trim")
            .mean()
        )
        centres = gpd.points_from_xy(
            *(a.ravel() for a in np.meshgrid(means.x, means.y)), crs=result.rio.crs
        )
        table = result.chm.zonal(gpd.GeoSeries(centres).buffer(5 * pixels, cap_style="square"))
        tables.append(
            table.assign(**{n: means[n].values.ravel() for n in ("truth", "sigma", "variance")})
        )
    table, name = pd.concat(tables), f"{pixels**2 / 100:.1f} ha stands"
    independent = 1.645 * table.variance**0.5 / pixels
    return {
        f"{name}: 90% covers, %": 100 * table.truth.between(table.lower, table.upper).mean(),
        f"{name}: if independent, %": 100
        * (abs(table["mean"] - table.truth) <= independent).mean(),
        f"{name}: width / fully correlated": (table.upper - table["mean"]).sum()
        / (1.645 * table.sigma.sum()),
    }


def figures(finland: Finland, model: xchm.Model) -> dict[str, float]:
    result = xr.concat(maps := finland.maps(model), "x")
    found, top = errors(result), result.truth > result.truth.quantile(0.9)
    found["bias in the top tenth"] = float((result.biomass - result.truth).where(top).mean())
    for name, each in rises(finland, model, found["MAE"]).items():
        found |= {f"{name}: MAE, +%": 100 * np.mean(each), f"{name}: worst": 100 * max(each)}
    for level in 50, 68, 90, 95:
        found[f"{level}% covers, %"] = 100 * float(covered(result, level / 100).mean())
    ranked = covered(result, 0.9).values.ravel()[result.biomass.values.argsort(None, "stable")]
    for number, quartile in enumerate(np.array_split(ranked, 4), 1):
        found[f"90% covers in quartile {number}, %"] = 100 * quartile.mean()
    found["unfamiliar, %"] = 100 * float(result.unfamiliar.mean())
    return found | stands(maps, 14) | stands(maps, 7)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--architecture", default="convlstm")
    parser.add_argument("--split", choices=FINLAND, default="test")
    parser.add_argument("--balance", type=float)
    parser.add_argument("--members", type=int)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    options = vars(parser.parse_args())
    finland, columns = Finland.load(options.pop("split")), {}
    for seed in options.pop("seeds"):
        start = time.perf_counter()
        model = finland.fit(seed=seed, **options)
        minutes = {"minutes to fit": (time.perf_counter() - start) / 60}
        columns[f"seed {seed}"] = figures(finland, model) | minutes
    table = pd.DataFrame(columns)
    print(table.assign(mean=table.mean(axis=1)).round(2).to_string())


if __name__ == "__main__":
    main()
