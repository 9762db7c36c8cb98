"""The share of pixels that is flagged as unfamiliar, near the training data and far from it.

python -m benchmarks.unfamiliar
"""

import xarray as xr

from benchmarks.data import Finland, folder
from benchmarks.sizes import sized

# The flag doesn't depend on the networks.
UNTRAINED = {"architecture": "attention", "members": 1, "max_steps": 1}


def main() -> None:
    july = Finland.load().changed(lambda cube: cube.sel(time=cube.time.dt.month == 7))
    model = july.fit(**UNTRAINED)
    tropics = xr.load_dataset(folder("nicaragua") / "cube.nc").chm.predict(model)
    print(f"Finland in July, on its test columns: {july.predict(model).unfamiliar.mean():.1%}")
    print(f"The same model in Nicaragua: {tropics.chm.summary().unfamiliar:.1%}")

    (path,) = folder("romania").glob("*.nc")
    cube = xr.load_dataset(path).chm.prepare().sel(time=slice("2017", "2020"))
    anything = (cube.x - cube.x[0] + 0 * cube.y).T / 100
    for year in range(2017, sized(2021, 2018)):
        model = cube.sel(time=str(year)).chm.fit(anything, **UNTRAINED)
        shares = cube.chm.predict(model, period="year").chm.summary().unfamiliar
        print(f"Romania in {year}, on each year:", *(f"{share:.0%}" for share in shares))


if __name__ == "__main__":
    main()
