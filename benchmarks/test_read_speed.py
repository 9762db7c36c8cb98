"""``open_stac(...).compute()`` beside odc-stac and stackstac, on the same simulated COGs.

    pytest benchmarks/test_read_speed.py

Each peer runs at the best of several settings. It is timed twice: giving its raw uint16, which
is less work than ours, and giving a prepared cube as we do.
"""

import time
from functools import partial

import geopandas
import numpy as np
import odc.stac
import pystac
import pytest
import shapely
import stackstac
from dask.system import CPU_COUNT

import xchm
from benchmarks.imagery import L2A, write_archive
from benchmarks.sizes import sized
from tests.helpers import NORTH, WEST

SIDE = sized(3240, 120)
# Pixels from the corner, pixels a side, dates and bands.
CASES = {
    "whole files": (0, SIDE, 3, L2A),
    "across blocks": (*sized((702, 1500, 8), (12, 60, 2)), L2A),
    "small area": (*sized((900, 240, 24), (30, 12, 2)), L2A),
    "10 m bands only": (0, SIDE, 4, ["B02", "B03", "B04", "B08"]),
}


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    xchm.set_options(progress=False)
    odc.stac.configure_rio(GDAL_DISABLE_READDIR_ON_OPEN="EMPTY_DIR")
    return write_archive(tmp_path_factory.mktemp("cogs"), SIDE, sized(24, 4))


def with_odc(items, bands, bounds, chunk):
    lazy = {"chunks": {"x": chunk, "y": chunk}} if chunk else {"pool": CPU_COUNT}
    objects = [pystac.Item.from_dict(item) for item in items]
    where = {"crs": "EPSG:32633", "resolution": 10, "x": bounds[::2], "y": bounds[1::2]}
    return odc.stac.load(objects, bands, **where, **lazy)


def with_stackstac(items, bands, bounds, chunk):
    raw = {"dtype": "uint16", "fill_value": np.uint16(0), "rescale": False}
    return stackstac.stack(items, bands, 32633, 10, bounds, chunksize=chunk, **raw)


def best_of(rounds, run):
    laps = []
    for _ in range(sized(rounds, 1)):
        start = time.perf_counter()
        run()
        laps.append(time.perf_counter() - start)
    return min(laps)


@pytest.mark.parametrize("case", CASES)
def test_reading(archive, case, capsys):
    start, side, dates, bands = CASES[case]
    items, west, north = archive[:dates], WEST + 10 * start, NORTH - 10 * start
    bounds = west, north - 10 * side, west + 10 * side, north
    area = geopandas.GeoSeries([shapely.box(*bounds)], crs=32633)

    def ours():
        return xchm.open_stac(items, geometry=area, bands=bands).compute()

    cube, seconds = ours(), best_of(3, ours)
    lines = [f"{case}: xchm {seconds:.2f} s"]
    for load, settings in (with_odc, (0, 1024, 2048, SIDE)), (with_stackstac, (1024, 2048, SIDE)):
        opened = [partial(load, items, bands, bounds, chunk) for chunk in settings]
        laps = [best_of(2, lambda load=load: load().compute()) for load in opened]
        best = opened[np.argmin(laps)]

        def prepared(best=best):
            return best().chm.prepare(items=items).compute()

        np.testing.assert_array_equal(prepared()[bands[-1]], cube[bands[-1]])
        raw, whole = (
            min(*laps, best_of(1, lambda best=best: best().compute())),
            best_of(3, prepared),
        )
        lines.append(
            f"{load.__name__[5:]} {raw:.2f} s raw ({raw / seconds:.1f}×), "
            f"{whole:.2f} s prepared ({whole / seconds:.1f}×)"
        )
    with capsys.disabled():
        print("", *lines, sep="\n  ")
