"""A public archive's ordinary faults need no option, and an outage is never one of them."""

import copy
import shutil

import numpy as np
import pandas as pd
import pytest

import xchm
from tests.catalogues import JP2, moved, write_item, write_raster
from tests.helpers import QUICK, TRANSFORM, random_model, raster
from tests.servers import serving
from xchm import AssetError, CubeError, XchmWarning
from xchm.cli import main
from xchm.imagery.stac.selection import may_leave_out

pytestmark = pytest.mark.filterwarnings("error::xchm.XchmWarning")

DAYS = pd.date_range("2023-04-01T10:00", periods=48, freq="3D")


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    """Each item's pixels tell its number, and its cloud cover rises with that number."""
    folder = tmp_path_factory.mktemp("year")
    items = [
        write_item(
            folder,
            f"day{i:02}",
            day,
            dict.fromkeys(("B04", "B08"), np.full((24, 24), 1100 + 40 * i, np.uint16)),
            properties={"eo:cloud_cover": i},
        )
        for i, day in enumerate(DAYS)
    ]
    return folder, items


def with_faults(items, lacking=(0,), gone=(8,), unknown=(16,)):
    items = copy.deepcopy(items)
    for i in lacking:
        del items[i]["assets"]["B08"]
    for i in gone:
        items[i]["assets"]["B04"]["href"] += ".gone.tif"
    for i in unknown:
        items[i]["properties"]["s2:processing_baseline"] = "99.99"
    return items


@pytest.mark.parametrize("remote", [False, True])
def test_the_next_best_acquisition_fills_the_place_of_a_faulty_item(clean, remote, tmp_path):
    folder, items = clean
    slots = tuple((90 + 24 * i, 114 + 24 * i) for i in range(6))
    model = random_model(xchm.open_stac(items), 1, "attention", slots=slots, min_slots=1)
    others = [item for i, item in enumerate(items) if i not in (0, 8, 16)]
    expected = xchm.open_stac(others).chm.predict(model).compute()
    assert not expected.aleatoric.equals(xchm.open_stac(items).chm.predict(model).aleatoric)
    with serving(folder) as server:
        given = with_faults(items)
        given = moved(given, folder, f"{server.url}/files") if remote else given
        with pytest.warns(XchmWarning, match=r"3 of 48 items are left out.*day00.*day08.*day16"):
            cube = xchm.open_stac(given)
        cube.chm.predict(model).chm.to_zarr(tmp_path / "map.zarr")
    stored = xchm.open_map(tmp_path / "map.zarr")
    np.testing.assert_array_equal(stored.aleatoric, expected.aleatoric)
    assert (stored.n_obs == 6).all()
    assert stored.skipped_items == "day00 day08 day16"
    assert "a file is gone: day08 (B04)" in stored.skipped_causes
    assert "a file is gone: day08" in stored.chm.report(tmp_path / "a.html").read_text("utf-8")


def test_too_many_are_refused_with_every_cause_and_one_fix(clean):
    items = with_faults(clean[1], lacking=(0, 1, 2), gone=(8, 9))
    with pytest.raises(
        CubeError, match=r"(?s)6 of 48.*day00, day01, day02.*day09.*day16"
    ) as caught:
        xchm.open_stac(items)
    assert "skip=['ambiguous', 'unreadable']" in str(caught.value)
    assert len(xchm.open_stac(items, skip=["ambiguous", "unreadable"]).skipped_items.split()) == 6


def test_a_band_that_is_not_asked_for_is_no_fault(clean):
    items = with_faults(clean[1], range(20), (), ())
    assert "skipped_items" not in xchm.open_stac(items, bands=["B04"]).attrs


@pytest.mark.parametrize("fault", [503, 500, 429, "reset"])
def test_an_outage_skips_nothing(clean, fault):
    folder, items = clean
    with serving(folder) as server, xchm.set_options(attempts=2):
        server.broken, remote = {"day05": fault}, moved(items, folder, f"{server.url}/files")
        with pytest.warns(XchmWarning, match="could not be checked"):
            cube = xchm.open_stac(remote)
        assert "skipped_items" not in cube.attrs
        with pytest.raises(AssetError, match=r"day05.*Try again later"):
            cube.compute()
        with pytest.raises(AssetError, match="Try again later"):
            xchm.open_stac(remote, skip="unreadable")


def test_a_server_that_has_lost_every_file_is_refused(clean):
    folder, items = clean
    with serving(folder) as server:
        server.broken = {"day": 404}
        with pytest.raises(AssetError, match="48 of 48"):
            xchm.open_stac(moved(items, folder, f"{server.url}/files"))


def test_fits_cache_does_not_bring_back_a_skipped_item(clean, tmp_path):
    items, labels = clean[1][:4], raster(np.indices((24, 24))[0] + 5.0)

    def scaling(cache, **search):
        cube = xchm.open_stac(items, **search)
        return cube.chm.fit(labels, cache=tmp_path / cache, dates=1, **QUICK).spec.scalings

    assert scaling("a") != scaling("a", skip="day00") == scaling("b", skip="day00")


def test_the_command_says_in_one_line_what_it_left_out(clean, tmp_path, capsys):
    pd.Series(with_faults(clean[1])).to_json(tmp_path / "items.json", orient="values")
    random_model(xchm.open_stac(clean[1]), 1, "attention").save(tmp_path / "m.safetensors")
    given = ["--source", tmp_path / "items.json", "-m", tmp_path / "m.safetensors"]
    assert main(["predict", *map(str, given), "-q", "-o", str(tmp_path / "map.zarr")]) == 0
    assert capsys.readouterr().err.startswith("xchm: 3 of 48 items are left out")
    main(["info", str(tmp_path / "map.zarr")])
    assert "a band is not listed: day00 (B08)" in capsys.readouterr().out


def write_product(folder, day, baseline="05.09"):
    safe = folder / f"S2A_MSIL2A_{day}T100000_N0509_R122_T33TWM_{day}T150000.SAFE"
    images = {
        f"GRANULE/L2A_T33TWM/IMG_DATA/R{m}m/T33TWM_{day}T100000_{band}_{m}m": (m, value)
        for band, m, value in [("B04", 10, 1400), ("B04", 20, 9000), ("B8A", 20, 4000)]
    }
    for image, (m, value) in images.items():
        values = np.full((160 // m,) * 2, value, np.uint16)
        write_raster(safe / f"{image}.jp2", values, TRANSFORM @ TRANSFORM.scale(m / 10), 32633, JP2)
    (safe / "MTD_MSIL2A.xml").write_text(
        '<n1:Level-2A_User_Product xmlns:n1="urn:product"><n1:General_Info><Product_Info>'
        f"<PRODUCT_START_TIME>{pd.Timestamp(day):%Y-%m-%d}T10:00:00.024Z</PRODUCT_START_TIME>"
        f"<PRODUCT_TYPE>S2MSI2A</PRODUCT_TYPE><PROCESSING_BASELINE>{baseline}</PROCESSING_BASELINE>"
        + "".join(f"<IMAGE_FILE>{image}</IMAGE_FILE>" for image in images)
        + "</Product_Info></n1:General_Info></n1:Level-2A_User_Product>"
    )
    return safe


def test_safe_products_zipped_or_not(tmp_path):
    old, new = write_product(tmp_path, "20210501", "03.01"), write_product(tmp_path, "20230501")
    zipped = shutil.make_archive(str(new), "zip", tmp_path, new.name)
    shutil.rmtree(new)
    np.testing.assert_allclose(xchm.open_stac(old).B04, 0.14, atol=1e-6)
    np.testing.assert_allclose(xchm.open_stac(zipped).B8A, 0.3, atol=1e-6)
    for source in tmp_path, [old, zipped]:
        np.testing.assert_allclose(xchm.open_stac(source).B04[:, 3, 3], [0.14, 0.04], atol=1e-6)
    (old / "MTD_MSIL2A.xml").unlink()
    with pytest.raises(AssetError, match="no whole SAFE product"):
        xchm.open_stac(tmp_path)


@pytest.mark.parametrize("prefix", ["s2", "sentinel2"])
def test_a_file_without_a_crs_takes_its_items(tmp_path, prefix):
    layers = {"B04": np.full((8, 8), 1400, np.uint16)}
    item = write_item(tmp_path, "a", "2023-05-01", layers)
    del item["properties"]["s2:processing_baseline"]
    item["properties"][f"{prefix}:processing_baseline"] = "05.09"
    write_raster(tmp_path / "a/B04.tif", layers["B04"], TRANSFORM, None)
    np.testing.assert_allclose(xchm.open_stac(item).B04, 0.04, atol=1e-6)


def test_landsat_items_are_refused(clean):
    item = copy.deepcopy(clean[1][0])
    item["properties"]["platform"] = "landsat-9"
    with pytest.raises(CubeError, match="not from Sentinel-2"):
        xchm.open_stac(item)


@pytest.mark.parametrize(("items", "most"), [(19, 0), (20, 1), (60, 3), (122, 7)])
def test_the_limit_for_one_cause(items, most):
    assert may_leave_out(most, items)
    assert not may_leave_out(most + 1, items)


def test_one_listing_checks_a_copernicus_product(clean, s3):
    folder, items = clean
    s3.fs.makedirs("eodata", exist_ok=True)
    s3.fs.put(f"{folder}/", "s3://eodata/year", recursive=True)
    s3.fs.rm_file("s3://eodata/year/day03/B08.tif")
    s3.log.clear()
    with pytest.warns(XchmWarning, match="B08 of item day03"):
        xchm.open_stac(moved(items[:20], folder, "s3://eodata/year"))
    assert len(s3.log) == 20
