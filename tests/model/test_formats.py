"""Models and maps of every format version still open, and mean what they meant.

Each folder of ``stored`` has models of simulated data, the maps that they made then, and the
figures that those maps gave. The first also has their input. The weights in the pseudolabel
model's trunk repeat one pattern, so that its file can be compressed.
"""

import json
import lzma
import shutil
from pathlib import Path

import pytest
import rioxarray
import shapely
import xarray as xr

import xchm
from xchm.mapping.attributes import MAP_FORMAT
from xchm.model.file import FORMAT_VERSION
from xchm.networks.registry import ARCHITECTURES, PLOT_METHODS

STORED = Path(__file__).parents[1] / "stored"
MODELS = sorted(STORED.glob("*/*.safetensors*"))
FIRST = STORED / "format-1"


def name_of(path):
    return path.name.partition(".")[0]


def test_todays_formats_and_every_kind_of_model_are_among_them():
    assert {f"format-{FORMAT_VERSION}", f"format-{MAP_FORMAT}"} <= {p.parent.name for p in MODELS}
    assert {name_of(p) for p in MODELS if p.parent == FIRST} == {*ARCHITECTURES, *PLOT_METHODS}


@pytest.mark.parametrize("path", MODELS, ids=lambda path: f"{path.parent.name}-{name_of(path)}")
def test_a_stored_model_still_makes_its_stored_map(path, tmp_path):
    name, opener = name_of(path), lzma.open if path.suffix == ".xz" else open
    with opener(path, "rb") as file:
        (tmp_path / "model").write_bytes(file.read())
    shutil.unpack_archive(path.with_name(f"{name}.zarr.zip"), tmp_path / "map")
    model, stored = xchm.Model.load(tmp_path / "model"), xchm.open_map(tmp_path / "map")
    model.save(tmp_path / "again")
    assert model.identity == stored.model_id == xchm.Model.load(tmp_path / "again").identity
    if is_of_plots := "plot_size" in stored.attrs:
        imagery = rioxarray.open_rasterio(FIRST / "ortho.tif")
    else:
        imagery = xr.load_dataset(FIRST / "cube.nc")
    result = imagery.chm.predict(model, precision="exact")
    xr.testing.assert_allclose(result, stored, 1e-3, 1e-3)
    # The migrated attributes are those that today's code gives. Only plots are now withheld.
    for key in stored.attrs.keys() - {"source", "training_footprint"}:
        assert result.attrs[key] == stored.attrs[key], key
    assert {key for key in result.attrs if "quantity" in key or key == "inputs"} <= {*stored.attrs}

    target = "cover" if is_of_plots else "height"
    whole = stored.chm.zonal(shapely.box(*stored.rio.bounds()), target=target).iloc[0]
    upper = float(stored.chm.interval(target=target).upper.mean())
    figures = json.loads(path.with_name("figures.json").read_text())[name]
    found = {"mean": whole["mean"], "std_error": whole["std_error"], "upper": upper}
    assert found == pytest.approx(figures, abs=1e-3)


@pytest.fixture
def unfinished(tmp_path):
    """Format 1, with the upper two of four tiles done."""
    shutil.unpack_archive(FIRST / "unfinished.zarr.zip", tmp_path / "map.zarr")
    return tmp_path / "map.zarr"


def lazy_map(cube):
    return cube.chm.predict(FIRST / "attention.safetensors", chunks=(8, 10))


def test_an_unfinished_map_of_format_1_resumes(unfinished):
    lazy, written = lazy_map(xr.load_dataset(FIRST / "cube.nc")), unfinished / "height" / "0.0"
    before = written.stat().st_mtime_ns
    lazy.chm.to_zarr(unfinished)
    assert written.stat().st_mtime_ns == before
    stored = xchm.open_map(unfinished)
    xr.testing.assert_allclose(stored, lazy, 1e-4, 1e-4)
    # Its first tiles have no checksums, and must not be taken for edited ones.
    assert stored.chm.interval().upper.notnull().all()
    with pytest.warns(xchm.XchmWarning, match="already holds this map"):
        lazy.chm.to_zarr(unfinished)


@pytest.mark.parametrize(
    "edit",
    [
        lambda cube: cube.assign(B04=cube.B04 * 1.1),
        lambda cube: cube.where((cube.x != cube.x[15]) | (cube.time != cube.time[1])),
    ],
)
def test_other_imagery_does_not_resume_it(unfinished, edit):
    with pytest.raises(xchm.StoreError, match="another recipe"):
        lazy_map(edit(xr.load_dataset(FIRST / "cube.nc"))).chm.to_zarr(unfinished)


def test_a_changed_model_of_format_1_is_stored_in_todays_format(tmp_path):
    old = xchm.Model.load(FIRST / "attention.safetensors")
    cube, height = xchm.sample.forest(32, 4, seed=8)
    cube.chm.calibrate(old, height).save(tmp_path / "model")
    new = xchm.Model.load(tmp_path / "model")
    assert (old.stored_spec.version, new.stored_spec.version) == (1, FORMAT_VERSION)
    assert new.spec.inputs == old.spec.inputs
    assert new.identity != old.identity
