"""Models and maps of every format version still open, and mean what they meant.

Each folder of ``stored`` has models of simulated data, their input, the maps that they made
then, and the figures that those maps gave.
"""

import json
import shutil
from pathlib import Path

import pytest
import rioxarray
import shapely
import xarray as xr

import xchm
from xchm.mapping.attributes import MAP_FORMAT
from xchm.model.file import FORMAT_VERSION

STORED = Path(__file__).parents[1] / "stored"
MODELS = sorted(STORED.glob("*/*.safetensors"))


def test_todays_formats_are_among_them():
    assert {f"format-{FORMAT_VERSION}", f"format-{MAP_FORMAT}"} <= {p.parent.name for p in MODELS}


@pytest.mark.parametrize("path", MODELS, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_stored_model_still_makes_its_stored_map(path, tmp_path):
    shutil.unpack_archive(path.with_suffix(".zarr.zip"), tmp_path)
    model, stored = xchm.Model.load(path), xchm.open_map(tmp_path)
    assert model.identity == stored.model_id
    if is_of_plots := "plot_size" in stored.attrs:
        imagery = rioxarray.open_rasterio(path.with_name("ortho.tif"))
    else:
        imagery = xr.load_dataset(path.with_name("cube.nc"))
    xr.testing.assert_allclose(imagery.chm.predict(model, precision="exact"), stored, 1e-3, 1e-3)

    target = "cover" if is_of_plots else "height"
    whole = stored.chm.zonal(shapely.box(*stored.rio.bounds()), target=target).iloc[0]
    upper = float(stored.chm.interval(target=target).upper.mean())
    figures = json.loads(path.with_name("figures.json").read_text())[path.stem]
    found = {"mean": whole["mean"], "std_error": whole["std_error"], "upper": upper}
    assert found == pytest.approx(figures, abs=1e-3)
