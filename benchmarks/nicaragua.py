"""Height from a table of GEDI shots and one image, beside a random forest on the same pixels.

python -m benchmarks.nicaragua [--architecture attention] [--tuning]
"""

import argparse

import numpy as np
import pandas as pd
import xarray as xr
from pyproj import Transformer
from sklearn.ensemble import RandomForestRegressor

from benchmarks.data import folder
from benchmarks.sizes import SHORT_FIT, sized

FIRST_TEST_COLUMN = 384


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--architecture", default="convlstm")
    parser.add_argument("--tuning", action="store_true", help="four folds of the training columns")
    options = parser.parse_args()
    cube = xr.load_dataset(folder("nicaragua") / "cube.nc").chm.prepare()
    shots = pd.read_csv(folder("nicaragua") / "gedi.csv")
    x, y = Transformer.from_crs(4326, cube.rio.crs, always_xy=True).transform(shots.lon, shots.lat)
    at = {"x": xr.DataArray(x), "y": xr.DataArray(y), "method": "nearest"}
    column = (x - cube.rio.bounds()[0]) // 10
    spectra = (
        cube[[name for name in cube if name[0] == "B"]].sel(**at).to_dataarray()[:, 0].T.values
    )
    west = column < FIRST_TEST_COLUMN
    folds = (
        [west & (column // 96 == i) for i in range(4)] if options.tuning else [~west] * sized(3, 1)
    )
    rows = []
    for seed, scored in enumerate(folds):
        training, truth = west & ~scored, shots.rh95[scored]
        model = cube.chm.fit(
            shots[training], architecture=options.architecture, seed=seed, **SHORT_FIT
        )
        result = cube.chm.predict(model).compute()
        lower, upper = result.chm.interval(0.9).sel(**at).to_dataarray().values[:, scored]
        forest = RandomForestRegressor(500, min_samples_leaf=3, random_state=seed)
        forest.fit(spectra[training], shots.rh95[training])
        rows.append(
            {
                "shots": len(truth),
                "MAE, m": np.abs(result.height.sel(**at).values[scored] - truth.values).mean(),
                "forest's": np.abs(forest.predict(spectra[scored]) - truth).mean(),
                "90% covers": ((lower <= truth) & (truth <= upper)).mean(),
            }
        )
    table = pd.DataFrame(rows).rename_axis("seed")
    print(f"{table.round(2)}\n\nmean\n{table.mean().round(2).to_string()}")


if __name__ == "__main__":
    main()
