"""Plots derived from the height models that go with two real orthophotos."""

from itertools import product

import numpy as np
import pandas as pd
import rioxarray

SITES = {"kootenay": ("kootenayOrtho.tif", 10.0), "soy": ("soy_ortho.tif", 0.6)}


def derived_plots(place, site, seed=0, most=120):
    """The orthophoto's path, its plots' size, and plots drawn from a grid of whole squares."""
    name, size = SITES[site]

    def raster(file):
        return rioxarray.open_rasterio(place / file).squeeze().load()

    ortho = raster(name)
    if site == "soy":
        heights = raster("soy_dsm.tif") - raster("soy_dtm.tif").values
    else:
        heights = raster("kootenayCHM.tif")
    generator, (west, south, east, north) = np.random.default_rng(seed), ortho.rio.bounds()
    starts = generator.uniform(0, np.mod([east - west, north - south], size)) + size / 2
    spans = (west + starts[0], east - size / 2), (south + starts[1], north - size / 2)
    rows = []
    for x, y in product(*(np.arange(*span, size) for span in spans)):
        square = {"x": slice(x - size / 2, x + size / 2), "y": slice(y + size / 2, y - size / 2)}
        own = heights.sel(square)
        if min(own.notnull().mean(), ortho.sel(square).any("band").mean()) > 0.9:
            rows.append((x, y, float(own.mean())))
    chosen = generator.permutation(rows)[:most]
    return place / name, size, pd.DataFrame(chosen, columns=["x", "y", "height"])
