"""Accuracy and coverage of the default ensemble on real Sentinel-2 series and LiDAR biomass.

    python benchmarks/finland.py [--tuning] [--seed N]

The data are two chips of BioMassters (Nascetti et al. 2023, CC BY 4.0) in
``$XCHM_TEST_DATA/finland``; docs/accuracy.md describes them.
"""

import argparse
import os
import time
from pathlib import Path

import numpy as np
import rioxarray
import xarray as xr

import xchm

SPLITS = {"test": (slice(0, 192), slice(200, 256)), "tuning": (slice(0, 140), slice(148, 192))}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=os.environ.get("XCHM_TEST_DATA"))
    parser.add_argument("--tuning", action="store_true", help="leave the test columns alone")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--save", type=Path, help="keep the model here")
    options = parser.parse_args()
    if options.data is None:
        parser.error("pass --data or set XCHM_TEST_DATA")
    split = "tuning" if options.tuning else "test"
    train, held_out = SPLITS[split]

    start = time.perf_counter()
    sites = [options.data / "finland" / f"site-{name}" for name in "ab"]
    cubes = [xr.load_dataset(f"{site}.nc").chm.prepare() for site in sites]
    labels = [rioxarray.open_rasterio(f"{site}-biomass.tif", masked=True)[0] for site in sites]
    model = xchm.fit(
        [cube.isel(x=train) for cube in cubes],
        [biomass.isel(x=train) for biomass in labels],
        target="biomass",
        seed=options.seed,
    )
    if options.save:
        model.save(options.save)
    print(model)
    print(f"halo {model.spec.halo} px, 16-bit allowed: {model.spec.tolerates_half}")
    print(f"steps {model.spec.training['steps']}")

    maps = [cube.chm.predict(model).isel(x=held_out).compute() for cube in cubes]
    truth = np.stack([biomass.isel(x=held_out) for biomass in labels])
    errors = np.stack([result["biomass"] for result in maps]) - truth
    print(f"\n{split} columns {held_out.start}-{held_out.stop - 1}, {errors.size:,} px")
    print(f"MAE {np.abs(errors).mean():.2f} t/ha, RMSE {np.sqrt(np.square(errors).mean()):.2f}")
    for level in 0.5, 0.68, 0.9, 0.95:
        lower, upper = np.stack([m.chm.interval(level).to_dataarray() for m in maps], 1)
        print(f"{level:.0%} intervals cover {((lower <= truth) & (truth <= upper)).mean():.1%}")
    sigma = np.sqrt(np.stack([result["variance"] for result in maps]))
    print(f"±1.645 σ covers {(np.abs(errors) <= 1.645 * sigma).mean():.1%}")
    print(f"{(time.perf_counter() - start) / 60:.1f} minutes")


if __name__ == "__main__":
    main()
