"""Maps that were merged, changed or partly copied, and what a shared map gives away."""

import json
import shutil

import geopandas
import numpy as np
import pandas as pd
import pytest
import shapely
import xarray as xr
import zarr
from rioxarray.merge import merge_datasets

import xchm
from tests.helpers import QUICK, made_map
from tests.servers import serving
from xchm import LabelError, StoreError, XchmError, XchmWarning
from xchm.cli import main
from xchm.mapping import attributes
from xchm.storage.journal import Journal

pytestmark = pytest.mark.filterwarnings("error::xchm.XchmWarning")


def whole(out):
    return geopandas.GeoSeries([shapely.box(*out.rio.bounds())], crs=out.rio.crs)


def test_the_gap_between_merged_maps_is_unmapped(expected, tmp_path):
    expected.chm.to_zarr(tmp_path / "a.zarr")
    stored = xchm.open_map(tmp_path / "a.zarr")
    for out in expected, stored, expected.chm.change(expected), expected.chm.interval():
        merged = merge_datasets([out.isel(x=slice(10)), out.isel(x=slice(30, None))])
        assert merged[next(iter(out))][:, 10:30].isnull().all()
    parts = [expected.isel(x=slice(10)), expected.isel(x=slice(30, None))]
    merged = merge_datasets(parts)
    filled = merged.fillna(0)
    assert filled.chm.summary()["count"] == merged.height.count()
    assert filled.chm.zonal(whole(filled))["mean"][0] == pytest.approx(float(merged.height.mean()))
    assert filled.chm.interval().upper[:, 10:30].isnull().all()


def test_a_merge_of_two_models_is_not_scored_as_unseen():
    cube, height = xchm.sample.forest((40, 80), 4)
    halves = [{"x": slice(40)}, {"x": slice(40, None)}]
    maps = [cube[h].chm.predict(cube[h].chm.fit(height[h], **QUICK)).compute() for h in halves]
    with pytest.warns(XchmWarning, match="merged from several"):
        assert merge_datasets(maps).chm.score(height[halves[1]]).split.startswith("all pixels")


ARITHMETIC = {
    "scaled": lambda out: out * 0.47,
    "doubled": lambda out: out * 2,
    "shifted": lambda out: out.assign(height=out.height + 1),
    "subtracted": lambda out: out - 0.5 * out,
}


@pytest.mark.parametrize("edit", ARITHMETIC)
def test_no_verb_gives_old_error_bars_to_new_values(expected, edit, tmp_path):
    edited = ARITHMETIC[edit](expected)
    edited.chm.to_zarr(tmp_path / "a.zarr")
    verbs = [
        lambda out: out.chm.zonal(whole(expected)),
        lambda out: out.chm.summary(),
        lambda out: out.chm.interval().compute(),
        lambda out: out.chm.change(expected).compute(),
        lambda out: out.chm.score(expected.height.clip(0, 40.5)),
    ]
    for out in edited, xchm.open_map(tmp_path / "a.zarr"):
        for verb in verbs:
            with pytest.raises(XchmError, match="error bars no longer hold"):
                verb(out)


def test_edits_that_keep_the_error_bars_right_are_accepted(expected, tmp_path):
    expected.to_netcdf(tmp_path / "a.nc")
    forest = expected.x > expected.x[30]
    for out in (
        expected.where(forest),
        expected.assign(height=expected.height.where(forest, 0)),
        expected.astype("float64").isel(x=slice(3, 9)),
        expected.coarsen(x=2, y=2).mean(),
        xr.load_dataset(tmp_path / "a.nc"),
    ):
        assert out.chm.summary()["mean"] == pytest.approx(float(out.height.mean()), rel=1e-4)
    halved = expected.assign(height=expected.height / 2, variance=expected.variance / 4)
    del halved.attrs["xchm_checksum"]
    assert halved.chm.summary().sigma == pytest.approx(float(expected.chm.summary().sigma) / 2)


def test_impossible_values_tell_of_arithmetic_on_a_map_without_checksums():
    earlier, later = made_map(np.full((8, 8), 25.0), 9), made_map(np.full((8, 8), 1.0), 10)
    for out in later - earlier, earlier * 100:
        with pytest.raises(XchmError, match="error bars no longer hold"):
            out.chm.zonal(whole(earlier))


def test_a_coarsened_map_keeps_its_unfamiliar_share():
    flag = np.indices((16, 16))[1] % 4 < 3
    out = made_map(np.full((16, 16), 20.0), 9.0, unfamiliar=flag).coarsen(x=4, y=4).mean()
    assert out.chm.zonal(whole(out)).unfamiliar[0] == out.chm.summary().unfamiliar == 0.75
    assert out.chm.score(out.height).unfamiliar == 0.75


def interrupted(out, store, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "finish", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            out.chm.to_zarr(store)


@pytest.mark.parametrize("edit", [lambda cube: cube, lambda cube: cube.where(cube.B04 < 0.5)])
def test_a_cube_that_was_rewritten_in_place_does_not_resume(
    cube, model, edit, tmp_path, monkeypatch
):
    cube.chm.prepare().to_zarr(tmp_path / "cube.zarr", zarr_format=2)

    def predicted():
        return edit(xr.open_zarr(tmp_path / "cube.zarr")).chm.predict(model)

    for name in "a.zarr", "b.zarr":
        interrupted(predicted(), tmp_path / name, monkeypatch)
    predicted().chm.to_zarr(tmp_path / "a.zarr")
    zarr.open_array(tmp_path / "cube.zarr/B04", mode="r+")[0] = 0.03
    with pytest.raises(StoreError, match="unfinished map"):
        predicted().chm.to_zarr(tmp_path / "b.zarr")


def test_tiles_of_an_earlier_release_are_not_expected_to_have_checksums(
    expected, tmp_path, monkeypatch
):
    interrupted(expected, tmp_path / "a.zarr", monkeypatch)
    (job,) = tmp_path.glob("a.zarr/.xchm/*/job.json")
    job.write_text(
        json.dumps({k: v for k, v in json.loads(job.read_text()).items() if k != "checksums"})
    )
    expected.chm.to_zarr(tmp_path / "a.zarr")
    assert "xchm_checksum" not in xchm.open_map(tmp_path / "a.zarr").attrs


@pytest.mark.parametrize("lost", ["height/1.0", "n_obs", "x/0", ".zmetadata", "emptied"])
def test_a_partly_copied_map_is_refused(expected, tmp_path, lost):
    out, store = expected.chunk(x=20, y=20), tmp_path / "a.zarr"
    out.chm.to_zarr(store)
    if lost == "emptied":
        (store / "variance/0.1").write_bytes(b"")
    else:
        shutil.move(store / lost, tmp_path / "lost")
    with pytest.raises(StoreError, match=r"not whole.*Copy it again"):
        xchm.open_map(store)
    with pytest.raises(StoreError, match=r"not whole.*overwrite=True"):
        out.chm.to_zarr(store)
    out.chm.to_zarr(store, overwrite=True)
    xr.testing.assert_equal(xchm.open_map(store), expected)


def test_a_chunk_that_is_missing_on_the_web_or_cut_short_is_never_nodata(expected, tmp_path):
    expected.chm.to_zarr(tmp_path / "a.zarr")
    chunk = tmp_path / "a.zarr/variance/0.0"
    chunk.write_bytes(chunk.read_bytes()[:999])
    with pytest.raises(StoreError, match=r"variance/0\.0"):
        xchm.open_map(tmp_path / "a.zarr")
    (tmp_path / "a.zarr/height/0.0").unlink()
    with serving(tmp_path) as server:
        out = xchm.open_map(f"{server.url}/files/a.zarr")
        xr.testing.assert_equal(out.n_obs, expected.n_obs)
        with pytest.raises(zarr.errors.ChunkNotFoundError):
            out.height.load()


def test_no_file_is_written_under_another_formats_name(expected, tmp_path):
    for write, name in (xchm.report, "a.pdf"), (xchm.to_zarr, "a.tif"), (xchm.to_cog, "a.tif"):
        with pytest.raises(XchmError, match="but this call writes"):
            write(expected, tmp_path / name)
    assert not list(tmp_path.iterdir())


def test_to_cog_names_the_variables_that_it_leaves_out(expected, tmp_path):
    with pytest.warns(XchmWarning, match="owner"):
        expected.assign(owner=expected.height.astype(str)).chm.to_cog(tmp_path)


def test_a_repeated_option_is_never_dropped(capsys):
    with pytest.raises(SystemExit):
        main(["predict", "--source", "a", "--source", "b", "-o", "c"])
    assert "--source is given twice" in capsys.readouterr().err


@pytest.fixture(scope="module")
def inventory():
    """A cube, plots, and a model that was trained on the first 150 of them."""
    cube, height = xchm.sample.forest(96, 4)
    table = height.to_dataframe().reset_index()[["x", "y", "height"]].sample(200, random_state=0)
    return cube, table, cube.chm.fit(table[:150], **QUICK)


def test_a_map_does_not_say_where_the_plots_are(inventory, tmp_path, monkeypatch):
    cube, plots, model = inventory
    out = cube.chm.predict(model)
    assert json.loads(out.training_footprint) == {"regions": []}
    older = out.assign_attrs(attributes.target_attrs(model))
    del older.attrs[attributes.WITHHELD]
    older.chm.to_zarr(tmp_path / "a.zarr")
    assert "runs" in older.training_footprint
    assert "runs" not in (tmp_path / "a.zarr/.zmetadata").read_text()
    assert out.chm.score(plots)["count"] == 50

    monkeypatch.setattr(attributes, "_withheld", {})  # As in another process.
    shared = xchm.open_map(tmp_path / "a.zarr")
    with pytest.raises(LabelError, match="Name that model"):
        shared.chm.score(plots)
    assert shared.chm.score(plots, include_seen=True)["count"] == 200
    with xchm.set_options(model=model):
        assert shared.chm.score(plots)["count"] == 50


def test_a_report_draws_the_plots_only_on_request(inventory, tmp_path):
    cube, plots, model = inventory
    out = cube.chm.predict(model).compute()

    def shows(reference, **options):
        page = out.chm.report(tmp_path / "a.html", reference, overwrite=True, **options)
        return "The map beside the reference" in page.read_text("utf-8")

    assert not shows(plots)
    assert not shows(cube.chm.rasterize(plots))
    assert shows(plots, show_plots=True)
    assert shows(pd.DataFrame(plots).rename(columns={"height": "rh98"}))


def test_a_cube_and_a_map_in_an_object_store_are_checked_too(cube, model, s3, monkeypatch):
    cube.chm.prepare().to_zarr(f"{s3.bucket}/cube.zarr", zarr_format=2)

    def predicted():
        return xr.open_zarr(f"{s3.bucket}/cube.zarr").chm.predict(model)

    for name in "ab":
        interrupted(predicted(), f"{s3.bucket}/{name}.zarr", monkeypatch)
    predicted().chm.to_zarr(f"{s3.bucket}/a.zarr")
    zarr.open_array(f"{s3.bucket}/cube.zarr/B04", mode="r+")[0] = 0.03
    with pytest.raises(StoreError, match="unfinished map"):
        predicted().chm.to_zarr(f"{s3.bucket}/b.zarr")
    s3.fs.rm_file(f"{s3.bucket}/a.zarr/height/0.0")
    with pytest.raises(StoreError, match="not whole"):
        xchm.open_map(f"{s3.bucket}/a.zarr")
