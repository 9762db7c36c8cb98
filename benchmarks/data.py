"""The real data under ``$XCHM_TEST_DATA``, which docs/accuracy.md describes, and their splits."""

import os
from dataclasses import dataclass
from pathlib import Path

import rioxarray
import xarray as xr

import xchm
from benchmarks.sizes import SHORT_FIT, sized

# Columns to train on and to score on. Choices are made on the last two, never on "test".
FINLAND = {
    "test": (slice(0, 192), slice(200, 256)),
    "tuning": (slice(0, 140), slice(148, 192)),
    "tuning-west": (slice(52, 192), slice(0, 44)),
}


def folder(name: str) -> Path:
    if "XCHM_TEST_DATA" not in os.environ:
        raise SystemExit("Set XCHM_TEST_DATA to the folder of real data.")
    return Path(os.environ["XCHM_TEST_DATA"], name)


@dataclass(frozen=True)
class Finland:
    """Two chips of BioMassters (Nascetti et al. 2023, CC BY 4.0)."""

    cubes: list[xr.Dataset]
    labels: list[xr.DataArray]
    training: slice
    scored: slice

    @classmethod
    def load(cls, split: str = "test", sites: str = "ab") -> Finland:
        paths = [folder("finland") / f"site-{name}" for name in sites]
        cubes = [xr.load_dataset(f"{path}.nc").chm.prepare() for path in paths]
        labels = [rioxarray.open_rasterio(f"{p}-biomass.tif", masked=True)[0].load() for p in paths]
        rows = {"y": sized(slice(None), slice(28))}
        cubes, labels = ([part.isel(rows) for part in parts] for parts in (cubes, labels))
        return cls(cubes, labels, *FINLAND[split])

    def changed(self, change) -> Finland:
        return Finland(
            [change(cube) for cube in self.cubes], self.labels, self.training, self.scored
        )

    def fit(self, **keywords) -> xchm.Model:
        cubes, labels = ([x.isel(x=self.training) for x in xs] for xs in (self.cubes, self.labels))
        return xchm.fit(cubes, labels, target="biomass", **keywords | SHORT_FIT)

    def maps(self, model: xchm.Model) -> list[xr.Dataset]:
        """Of each site's scored columns, with the ``truth`` in it."""
        first = max(self.scored.start - 24, 0)
        around = slice(first, self.scored.stop + 24)
        inner = slice(self.scored.start - first, self.scored.stop - first)
        return [
            cube.isel(x=around)
            .chm.predict(model)
            .isel(x=inner)
            .compute()
            .assign(truth=labels[:, self.scored].variable)
            for cube, labels in zip(self.cubes, self.labels, strict=True)
        ]

    def predict(self, model: xchm.Model) -> xr.Dataset:
        """The maps side by side."""
        return xr.concat(self.maps(model), "x")

    def score(self, model: xchm.Model) -> dict[str, float]:
        return errors(self.predict(model))


def errors(result: xr.Dataset) -> dict[str, float]:
    error = result[result.attrs["target"]] - result["truth"]
    return {"MAE": float(abs(error).mean()), "RMSE": float((error**2).mean() ** 0.5)}
