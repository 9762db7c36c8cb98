"""Input past a stated limit is refused before the work begins."""

import dask.array as da
import numpy as np
import pytest

import xchm
from tests.helpers import raw_cube
from xchm import XchmError


def test_too_large_an_area_is_refused_before_the_search(server):
    with pytest.raises(XchmError, match="limit of 500,000 a side"):
        xchm.open_stac(f"{server.url}/stac", bbox=(-20, -35, 50, 35), datetime="2023")
    assert not server.log


def test_too_many_tiles(cube, model):
    wide = raw_cube(da.ones((6, 9000, 9000), dtype=np.uint16), cube.time.values, model.spec.bands)
    with pytest.raises(XchmError, match="limit of 1,000,000"):
        wide.assign_attrs(xchm_simulated=1).chm.prepare(offset=0).chm.predict(model, chunks=8)


def test_too_large_a_simulation():
    with pytest.raises(XchmError, match="smaller size"):
        xchm.sample.forest(100_000)


def test_too_wide_a_plot():
    ortho, plots = xchm.sample.meadow(5, 0.1, 20)
    with pytest.raises(XchmError, match="limit of 8,192"):
        ortho.chm.fit_plots(plots, targets="cover", size=900)
