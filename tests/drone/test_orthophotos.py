"""Reading orthophotos and plots as people have them, and what the methods load and share."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict

import geopandas
import numpy as np
import pandas as pd
import pytest
import rasterio
import rioxarray

import xchm
from xchm import CubeError, LabelError
from xchm.drone import regressors
from xchm.drone.field_plots import read_plots
from xchm.drone.methods import PlotSettings, make_learner
from xchm.drone.orthophoto import ResampledOrthophoto, open_orthophoto
from xchm.drone.plot_dataset import PlotSplit, open_plot_dataset

BANDS = "red", "green", "blue", "nir"


@pytest.fixture(scope="module")
def meadow():
    return xchm.sample.meadow(6, pixel=0.05, plots=24)


def write(path, ortho, values=None, names=BANDS, mask=None, **profile):
    values = ortho.values if values is None else values
    profile |= {"crs": ortho.rio.crs, "transform": ortho.rio.transform(), "dtype": values.dtype}
    with rasterio.open(path, "w", "GTiff", *values.shape[::-1], **profile) as file:
        file.write(values)
        file.descriptions = names or [None] * len(values)
        if mask is not None:
            file.write_mask(mask)
    return path


def fit(ortho, plots, targets, size, **options):
    return xchm.fit_plots(ortho, plots, targets=targets, size=size, **options)


def pixels(source, bands=None, used=BANDS):
    return ResampledOrthophoto(open_orthophoto(source, bands), used, 0.05, 1.0).read(
        (0, 0), (120, 120)
    )


def test_bands_go_by_name_whatever_their_order_depth_or_container(meadow, tmp_path):
    ortho, expected = meadow[0], meadow[0].values / np.float32(255)
    backwards = ortho.values[::-1]
    sources = [
        write(
            tmp_path / "a.tif",
            ortho,
            backwards,
            ["Near infrared", "Blue", "GREEN", "Red (660)"],
        ),
        write(tmp_path / "b.tif", ortho, ortho.values.astype(np.uint16) * 257),
        write(tmp_path / "c.tif", ortho, expected),
        rioxarray.open_rasterio(tmp_path / "a.tif", masked=True, chunks=50).isel(band=[1, 0, 3, 2]),
        rioxarray.open_rasterio(tmp_path / "b.tif", band_as_variable=True),
        ortho.assign_coords(band=list(BANDS)).to_dataset("band"),
        ortho.where(ortho > 0).transpose("x", "band", "y").sortby("y"),
    ]
    for source in sources:
        np.testing.assert_allclose(pixels(source), expected, rtol=1e-6)
    unnamed = write(tmp_path / "d.tif", ortho, backwards, None)
    np.testing.assert_allclose(pixels(unnamed, BANDS[::-1]), expected, rtol=1e-6)


def test_bands_are_never_guessed(meadow, tmp_path):
    ortho, plots = meadow
    with pytest.raises(CubeError, match=r"alpha band .* looks like imagery.*bands="):
        fit(write(tmp_path / "a.tif", ortho, names=None), plots, "cover", 1)
    deep = write(tmp_path / "b.tif", ortho, ortho.values.astype(np.uint16), None)
    with pytest.raises(CubeError, match=r"doesn't say what band 1 is.*bands="):
        fit(deep, plots, "cover", 1)
    with pytest.raises(CubeError, match="has 4 bands"):
        fit(deep, plots, "cover", 1, bands=["red", "green", "blue"])
    with pytest.raises(CubeError, match="called red"):
        fit(deep, plots, "cover", 1, bands=["red", "red", "green", "blue"])
    with pytest.raises(CubeError, match="needs red, green and blue, or nir"):
        fit(deep, plots, "cover", 1, bands=["red", "red edge", "blue", "nir"])
    with pytest.raises(CubeError, match="Can't open"):
        fit(tmp_path / "none.tif", plots, "cover", 1)


@pytest.mark.parametrize("kind", ["alpha", "nodata", "mask", "black"])
@pytest.mark.parametrize("masked", [None, True])
def test_each_kind_of_missing_pixel(meadow, tmp_path, kind, masked):
    ortho, shown = meadow[0], np.ones((120, 120), bool)
    shown[:30, 50:], rgb = False, ortho.values[:3].copy()
    rgb[0, 60, 60] = 200  # One band at the nodata value is no gap.
    options = {
        "alpha": {"values": np.vstack([rgb, 255 * shown[None].astype(np.uint8)])},
        "nodata": {"values": np.where(shown, rgb, 200), "nodata": 200},
        "mask": {"values": rgb, "mask": shown},
        "black": {"values": rgb * shown},
    }
    path = write(tmp_path / "a.tif", ortho, names=None, **options[kind])
    found = pixels(rioxarray.open_rasterio(path, masked=True) if masked else path, used=BANDS[:3])
    np.testing.assert_allclose(found, np.where(shown, rgb / 255, np.nan), rtol=1e-6)


def test_reflectance_with_nodata_in_one_band(meadow, tmp_path):
    values = meadow[0].values / np.float32(255)
    values[3, 5, 7] = -10_000
    found = pixels(write(tmp_path / "a.tif", meadow[0], values, nodata=-10_000))
    assert np.argwhere(np.isnan(found).all(0)).tolist() == [[5, 7]]


def test_finer_imagery_is_averaged_and_coarser_refused(meadow):
    orthophoto = open_orthophoto(meadow[0], None)
    expected = meadow[0].coarsen(x=3, y=3).mean().values / 255
    found = ResampledOrthophoto(orthophoto, BANDS, 0.15, 1.0).read((-1, 38), (3, 4))
    np.testing.assert_allclose(found[:, 1:, :2], expected[:, :2, 38:], rtol=1e-5)
    assert np.isnan(found[:, 0]).all()
    assert np.isnan(found[..., 2:]).all()
    with pytest.raises(CubeError, match=r"pixels of 0\.02 m.* are 0\.05 m"):
        ResampledOrthophoto(orthophoto, BANDS, 0.02, 1.0)


def test_points_and_polygons_in_any_crs_give_the_same_tiles(meadow, tmp_path):
    ortho, plots = meadow
    expected = open_plot_dataset(ortho, plots, ["cover", "height"], None)
    row, column = (expected.positions.centres[0] - 10).round().astype(int)
    tile = ortho.values[:, row : row + 20, column : column + 20] / 255
    np.testing.assert_allclose(expected.tiles[0], tile, rtol=1e-6)
    np.testing.assert_allclose(expected.labels[:, 1], plots["height (cm)"] / 100, rtol=1e-6)
    assert expected.units == {"cover": "%", "height": "m"}
    points = geopandas.points_from_xy(plots.x, plots.y, crs=ortho.rio.crs)
    squares = geopandas.GeoDataFrame(plots.drop(columns=["x", "y"]), geometry=points)
    squares = squares.set_geometry(squares.buffer(0.25, cap_style="square")).to_crs(4326)
    squares.to_file(tmp_path / "plots.gpkg")
    found = open_plot_dataset(ortho, tmp_path / "plots.gpkg", ["cover", "height"], None)
    assert (found.size, found.side) == (0.5, 10)
    np.testing.assert_array_equal(found.tiles, expected.tiles[..., 5:15, 5:15])
    in_degrees = open_plot_dataset(ortho.rio.reproject(4326, nodata=0), squares, "cover", 1)
    colours = (np.nanmean(dataset.tiles, (2, 3)) for dataset in (in_degrees, expected))
    np.testing.assert_allclose(*colours, atol=0.02)


def test_plots_that_cant_be_placed_are_named(meadow):
    ortho, plots = meadow

    def changed(row, **cells):
        table = plots.copy()
        table.loc[row, list(cells)] = list(cells.values())
        return table

    far = changed(3, x=plots.x[3] + 50)
    with pytest.raises(LabelError, match=r"Outside.*: plot P4\. .*skip_outside"):
        fit(ortho, far, "cover", 1)
    with pytest.warns(UserWarning, match="plot P4"):
        assert len(open_plot_dataset(ortho, far, "cover", 1, skip_outside=True).labels) == 23
    with pytest.raises(LabelError, match="plot P6 look swapped"):
        fit(ortho, changed(5, x=plots.y[5], y=plots.x[5]), "cover", 1)
    with pytest.raises(LabelError, match="No position is given for plot P8"):
        fit(ortho, changed(7, x=np.nan, y=np.nan), "cover", 1)
    with pytest.raises(LabelError, match=r"row 0, .* and 12 more.*crs="):
        fit(ortho, plots.drop(columns="plot"), "cover", 1, crs="EPSG:32630")
    with pytest.raises(LabelError, match=r"which column is 'volume'.*cover"):
        fit(ortho, plots, "volume", 1)
    with pytest.raises(LabelError, match="cover has 10 plots"):
        fit(ortho, plots[:10], "cover", 1)
    with pytest.raises(LabelError, match="names differ"):
        fit(ortho, plots, {"a": "cover", "a_variance": "height"}, 1)
    with pytest.raises(CubeError, match=r"2\.0 px wide.*size=0\.4"):
        fit(ortho, plots, "cover", 0.1)


def test_the_kalahari_plots_read_the_same_however_they_are_saved(real_data, tmp_path):
    source, targets = (
        real_data / "uav/kalahari_plots.csv",
        ["total_AGB", "AGB_g_m_2", "Mean_Canopy_Height_m"],
    )
    table, expected = pd.read_csv(source), read_plots(source, targets, site_column="AOI")
    assert expected.units == dict(zip(targets, ["g", None, "m"], strict=True))
    np.testing.assert_allclose(expected.values["AGB_g_m_2"], table["AGB_g_m_2"], rtol=1e-6)
    table.to_csv(tmp_path / "commas.csv", sep=";", decimal=",", index=False, encoding="utf-8-sig")
    table.to_excel(tmp_path / "sheet.xlsx", index=False, startrow=2)
    (tmp_path / "title.csv").write_text("Kalahari harvest, 2022\n\n" + source.read_text())
    table.rename(columns=str.upper).to_csv(tmp_path / "UPPER.CSV", index=False)
    table.rename(columns=str.lower).to_csv(tmp_path / "lower.csv", index=False)
    for path in tmp_path.iterdir():
        found = read_plots(path, targets, site_column="AOI")
        pd.testing.assert_frame_equal(found.values, expected.values)
        assert (
            geopandas.GeoSeries(found.shapes)
            .geom_equals_exact(geopandas.GeoSeries(expected.shapes), 1e-6)
            .all()
        )
        assert [*found.names, *found.sites] == [*expected.names, *expected.sites]
        assert [u and u.lower() for u in found.units.values()] == ["g", None, "m"]


def test_real_orthophotos_name_their_bands(real_data):
    names = {
        "kootenayOrtho": BANDS[:3],
        "soy_ortho": BANDS[:3],
        "cassava_nir_red_green": ("nir", "red", "green"),
    }
    for file, bands in names.items():
        assert tuple(open_orthophoto(real_data / "uav" / f"{file}.tif", None).names) == bands


def test_splits_that_train_side_by_side_pretrain_the_autoencoder_once(meadow, monkeypatch):
    decoders, build = [], regressors.decoder

    def slow_decoder(bands):
        time.sleep(0.2)  # The other thread then asks for the same network.
        decoders.append(build(bands))
        return decoders[-1]

    monkeypatch.setattr(regressors, "decoder", slow_decoder)
    settings = PlotSettings(device="cpu", max_steps=1, unlabelled=24)
    learn = make_learner("autoencoder", open_plot_dataset(*meadow, "cover", 1), settings)
    number = np.arange(24)
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(learn, [PlotSplit(number > 3, number < 3, number == 3)] * 2)
    assert len(decoders) == 1
    np.testing.assert_array_equal(first.estimates, second.estimates)


def test_a_forest_predicts_without_scikit_learn(meadow, tmp_path):
    xchm.fit_plots(*meadow, targets="cover").save(path := tmp_path / "model.safetensors")
    program = (
        "import sys; sys.modules['sklearn'] = None; import xchm\n"
        "ortho, _ = xchm.sample.meadow(2, pixel=0.05, plots=1)\n"
        "assert xchm.predict(ortho, sys.argv[1]).cover.notnull().all()"
    )
    subprocess.run([sys.executable, "-c", program, path], check=True)


def test_compare_methods_shows_every_option_with_its_default():
    expected = asdict(PlotSettings()) | open_plot_dataset.__kwdefaults__ | read_plots.__kwdefaults__
    assert expected.items() <= xchm.compare_methods.__kwdefaults__.items()
