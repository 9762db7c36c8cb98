"""Models of field plots, from the fit to the stored map."""

import sys
from dataclasses import replace
from importlib.util import find_spec

import baycomp
import msgspec
import numpy as np
import pandas as pd
import pytest
import rioxarray
import shapely
import xarray as xr
from matplotlib import pyplot
from skimage.segmentation import felzenszwalb
from sklearn.ensemble import RandomForestRegressor
from sklearn.metrics import adjusted_rand_score

import xchm
from tests.drone.plots import derived_plots
from xchm import CubeError, ModelError, XchmError
from xchm.cli import main
from xchm.drone import forest, pseudolabel, regressors
from xchm.drone.compare_methods import rope_probabilities
from xchm.drone.features import FeatureExtractor, segment
from xchm.drone.forest import forest_to_arrays, predict_trees
from xchm.drone.methods import PlotSettings, estimate, make_learner
from xchm.drone.plot_dataset import (
    UnlabelledTiles,
    assign_folds,
    cross_validation_splits,
    open_plot_dataset,
)
from xchm.engines.devices import one_thread

TARGETS = ["cover", "biomass"]


@pytest.fixture(scope="module", autouse=True)
def small_searches():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(forest, "_GRID", forest._GRID[2:3])
        patch.setattr(forest, "_TRIAL_TREES", 30)
        patch.setattr(forest, "_TREES", 30)
        patch.setattr(regressors, "_GRID", regressors._GRID[:2])
        with one_thread():
            yield


@pytest.fixture(scope="module")
def meadow():
    ortho, plots = xchm.sample.meadow(10, pixel=0.05, plots=40)
    plots.loc[::4, "biomass (g/m2)"] = np.nan
    return ortho, plots


@pytest.fixture(scope="module")
def dataset(meadow):
    return open_plot_dataset(*meadow, TARGETS, 1)


@pytest.fixture(scope="module")
def split(dataset):
    return next(
        cross_validation_splits(
            dataset, assign_folds(dataset, np.ones(40, bool), np.random.default_rng(0))
        )
    )


@pytest.fixture(scope="module")
def model(meadow):
    return meadow[0].chm.fit_plots(meadow[1], targets=TARGETS)


@pytest.fixture(scope="module")
def mapped(meadow, model):
    return meadow[0].chm.predict(model).compute()


def test_segments_are_scikit_images():
    image, scales = np.random.default_rng(0).random((40, 53), np.float32), [(20.0, 5), (200.0, 30)]
    for ours, (scale, smallest) in zip(segment(image, scales), scales, strict=True):
        theirs = felzenszwalb(image, scale, min_size=smallest)
        assert len(np.unique(theirs)) > 3
        assert adjusted_rand_score(ours.ravel(), theirs.ravel()) == 1


def test_the_papers_features_of_a_known_picture(monkeypatch):
    """Soil, with a plant of 10 by 20 px and NDVI 0.45, a shadow, and a missing strip."""
    tile, labels = np.full((4, 40, 40), 0.4, np.float32), np.zeros((4, 40, 40), np.int32)
    tile[:, :10, :20], labels[:, :10, :20] = np.array([0.22, 0.4, 0.2, 0.58])[:, None, None], 1
    tile[:, 20:30, :10], labels[:, 20:30, :10], tile[:, 35:] = 0.05, 2, np.nan
    monkeypatch.setattr("xchm.drone.features.segment", lambda *_: labels)
    features = FeatureExtractor(["red", "green", "blue", "nir"], 40, (0.3, 0.4, 0.5))
    found = features.from_sums(features.sums(tile)[None])[0, :40]
    plant = [200 / 1400, 1100 / 1400, 200, 0, 60 / (4 * 200**0.5), 0]
    expected = [100 / 1400, 3 * 1600 / 1400, *plant, *plant, 0, 1300 / 1400, 0, 0, 0, 0]
    np.testing.assert_allclose(found, expected * 2, atol=1e-4)


def test_stored_trees_predict_as_scikit_learns():
    features = np.random.default_rng(0).normal(size=(300, 6)).astype(np.float32)
    fitted = RandomForestRegressor(9, random_state=0).fit(features[:80], features[:80, 0] ** 2)
    np.testing.assert_allclose(
        predict_trees(forest_to_arrays(fitted), features), fitted.predict(features), atol=1e-6
    )


def test_splits_are_even_and_spread_over_the_ground(meadow, dataset):
    folds = assign_folds(dataset, np.ones(40, bool), np.random.default_rng(0))
    assert np.bincount(folds).tolist() == [8] * 5
    assert np.bincount(folds[np.isnan(dataset.labels[:, 1])]).tolist() == [2] * 5
    west = dataset.positions.centres[:, 1] < 100
    assert np.ptp(np.bincount(folds[west])) <= 2
    for one in cross_validation_splits(dataset, folds):
        assert (np.sum(one, 0) == 1).all()
    twice = open_plot_dataset(meadow[0], pd.concat([meadow[1]] * 2), TARGETS, 1)
    for one in cross_validation_splits(
        twice, assign_folds(twice, np.ones(80, bool), np.random.default_rng(0))
    ):
        assert not (np.roll(one.test, 40) & (one.training | one.validation)).any()


def test_no_unlabelled_tile_overlaps_a_held_out_plot(meadow):
    """The second flight shows the same ground again."""
    ortho, plots = meadow
    dataset = open_plot_dataset([ortho[:, :, :120], ortho[:, 7:, 43:]], plots, TARGETS, 1)
    unlabelled = UnlabelledTiles(dataset, 10**4, seed=0)
    split = next(
        cross_validation_splits(
            dataset, assign_folds(dataset, np.ones(40, bool), np.random.default_rng(0))
        )
    )

    def squares(places):
        corners = np.array([[0, 0], [7, 43]])[places.orthophoto_numbers] + places.centres
        return shapely.buffer(shapely.points(corners), 9.999, cap_style="square")

    held = shapely.union_all(squares(dataset.positions[split.validation | split.test]))
    allowed = unlabelled._all[unlabelled.allowed(split)]
    assert np.bincount(allowed.orthophoto_numbers).min() > 50
    assert not shapely.intersects(squares(allowed), held).any()
    assert shapely.intersects(squares(unlabelled._all[unlabelled.numbers]), held).any()


def test_pseudo_labels_come_from_near_plots_by_inverse_distance():
    plane = np.array([[0.0, 0], [3, 0], [1, 0], [40, 0], [90, 0]])
    lent = pseudolabel.propagate(plane, np.array([[10.0, np.nan], [40, 7]]))
    np.testing.assert_allclose(lent, [[20, 7], [np.nan] * 2, [np.nan] * 2])
    generator = np.random.default_rng(0)
    kinds = np.arange(70) % 2
    points = generator.normal(size=(70, 8)) + 20 * kinds[:, None]
    found = pseudolabel.pseudo_labels(
        points[:20], 1.0 * kinds[:20, None], points[20:], 2, generator
    )
    known = np.isfinite(found[:, 0])
    assert known.sum() > 10
    np.testing.assert_allclose(found[known, 0], kinds[20:][known])
    kept = pseudolabel.subsample(many := generator.exponential(size=(9000, 1)), generator)
    assert len(set(kept)) == 5000
    assert many[kept].mean() > 1.2 * many.mean()


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """Untrained weights in the hub's form, so that the tests need no network."""
    timm, folder = pytest.importorskip("timm"), tmp_path_factory.mktemp("weights")
    from safetensors.torch import save_file

    for name in "resnet18.a1_in1k", "efficientnet_b0.ra_in1k":
        with regressors.seeded(0):
            save_file(timm.create_model(name).state_dict(), folder / f"{name}.safetensors")
    return folder


@pytest.mark.parametrize("method", ["forest", "autoencoder", "pseudolabel"])
def test_each_method_is_blind_to_test_plots_and_survives_its_file(
    request, dataset, split, model, tmp_path, method
):
    folder = request.getfixturevalue("pretrained") if method == "pseudolabel" else None
    settings = PlotSettings(
        max_steps=1 if folder else 60, unlabelled=24, trials=1, pretrained=folder
    )
    blind = replace(dataset, labels=np.where(split.test[:, None], 1e6, dataset.labels))
    fitted, again = (make_learner(method, one, settings)(split) for one in (dataset, blind))
    np.testing.assert_array_equal(fitted.estimates, again.estimates)
    if not folder:
        errors = np.abs(fitted.estimates - dataset.labels)[split.test, 0]
        assert (
            errors.mean() < 0.5 * np.abs(dataset.labels[:, 0] - dataset.labels[:, 0].mean()).mean()
        )
    spec = msgspec.structs.replace(model.spec, method=method)
    replace(model, spec=spec, weights=fitted.weights).save(tmp_path / "model.safetensors")
    loaded = xchm.Model.load(tmp_path / "model.safetensors")
    np.testing.assert_allclose(estimate(loaded.predictor(), dataset.tiles), fitted.estimates, 1e-5)
    assert xchm.sample.meadow(2, 0.05, plots=1)[0].chm.predict(loaded).cover.notnull().all()


def test_missing_weights_and_extras_are_named(meadow, tmp_path, monkeypatch):
    options = {"targets": TARGETS, "method": "pseudolabel", "pretrained": tmp_path}
    if find_spec("timm"):
        with pytest.raises(ModelError, match=r"lacks timm's resnet18.*pretrained="):
            xchm.fit_plots(*meadow, **options)
    monkeypatch.setitem(sys.modules, "timm", None)
    with pytest.raises(ModelError, match=r"xchm\[uav\]"):
        xchm.fit_plots(*meadow, **options)


def test_a_damaged_forest_is_refused(model, tmp_path):
    for i, (part, value) in enumerate([("children", 0), ("children", 10**8), ("features", 999)]):
        weights = {**model.weights, f"0.{part}": np.full_like(model.weights[f"0.{part}"], value)}
        replace(model, weights=weights).save(tmp_path / str(i))
        with pytest.raises(ModelError, match="don't fit"):
            xchm.Model.load(tmp_path / str(i))


def test_the_map_interpolates_what_a_plot_in_each_place_would_get(meadow, model, mapped):
    resampled, steps = open_plot_dataset(*meadow, TARGETS, 1).orthophotos[0], np.arange(4, 9)
    tiles = np.stack([resampled.tile((10 * i, 10 * j), 20) for i in steps for j in steps])
    west, _, _, north = meadow[0].rio.bounds()
    corners = {"y": north - steps / 2, "x": west + steps / 2}
    nodes = xr.DataArray(estimate(model.predictor(), tiles)[:, 0].reshape(5, 5), corners)
    part = mapped.cover[16:32, 16:32]
    np.testing.assert_allclose(part, nodes.interp(x=part.x, y=part.y), rtol=1e-5)
    np.testing.assert_allclose(mapped.rio.bounds(), meadow[0].rio.bounds(), rtol=0, atol=1e-6)
    assert mapped.cover.notnull().all()
    assert not mapped.unfamiliar.any()


def test_maps_are_lazy_and_chunking_doesnt_show(meadow, model, mapped):
    lazy = meadow[0].chunk(70).chm.predict(model, chunks=(23, 50))
    assert lazy.cover.chunks == ((23, 23, 23, 11), (50, 30))
    xr.testing.assert_identical(lazy.compute(), mapped)


def test_gaps_stay_gaps_and_strange_imagery_is_flagged_or_refused(meadow, model, mapped):
    ortho = meadow[0].copy()
    ortho[:, :55, :55], ortho[2, 140:] = 0, 250
    result = ortho.chm.predict(model).compute()
    assert result.cover[:22, :22].isnull().all()
    assert result.cover.isnull().sum() == 22 * 22
    assert result.unfamiliar[60:].mean() > 0.99
    xr.testing.assert_equal(result.isel(y=slice(32, 48)), mapped.isel(y=slice(32, 48)))
    with pytest.raises(CubeError, match="same scale"):
        (meadow[0].astype(np.uint16) * 16).chm.predict(model)
    with pytest.raises(CubeError, match=r"needs \['nir'\]"):
        meadow[0][:3].chm.predict(model)
    cube = xchm.sample.forest(8, 2, seed=0)[0]
    with pytest.raises(CubeError, match="An orthophoto has"):
        cube.chm.predict(model)
    with pytest.raises(ModelError, match="from fit_plots"):
        cube.chm.plan(model)


def test_stored_maps_serve_every_verb_by_target(meadow, model, mapped, tmp_path):
    meadow[0].chm.predict(model).chm.to_zarr(tmp_path / "map.zarr")
    stored = xchm.open_map(tmp_path / "map.zarr")
    xr.testing.assert_equal(stored.reset_coords(drop=True), mapped.reset_coords(drop=True))
    stored.chm.to_cog(tmp_path / "cogs")
    cog = rioxarray.open_rasterio(tmp_path / "cogs/biomass_variance.tif")
    np.testing.assert_array_equal(cog[0], mapped.biomass_variance)
    with pytest.raises(XchmError, match=r"\['cover', 'biomass'\].*target="):
        stored.chm.interval()
    bounds = stored.chm.interval(0.9, target="biomass")
    assert (
        (bounds.lower >= 0) & (bounds.lower < stored.biomass) & (bounds.upper > stored.biomass)
    ).all()
    assert bounds.lower.units == "g/m2"
    every = xchm.sample.meadow(10, pixel=0.05, plots=100)[1]
    score = stored.chm.score(every, target="cover")
    assert score["count"] == 60
    assert score.mae < 6
    whole = stored.chm.zonal([shapely.box(*stored.rio.bounds())], target="cover")
    assert whole["mean"][0] == pytest.approx(every["cover (%)"].mean(), abs=2)
    assert stored.chm.summary(target="cover")["mean"] == pytest.approx(whole["mean"][0], 1e-4)
    assert len(stored.chm.plot().axes) == 8
    pyplot.close("all")
    page = stored.chm.report(tmp_path / "report.html", every, target="cover").read_text()
    assert "orthophoto" in page
    assert "g/m2" in model._repr_html_()


def test_the_comparison_agrees_with_baycomp_and_leaves_a_site_out(meadow):
    ortho, plots = meadow
    table = xchm.compare_methods(
        [ortho[..., :140], ortho[..., 140:]],
        plots,
        targets="cover",
        methods=["forest", "autoencoder"],
        max_steps=10,
        unlabelled=60,
    )
    one, kept = table.sel(target="cover"), plots["cover (%)"][plots.x < plots.x.min() + 7]
    assert (table.held_out_site, table.sizes["split"]) == ("2", 10)
    assert one.rope == pytest.approx(0.05 * kept.std())
    assert one.site_mae.sel(model="forest") < one.baseline_mae / 2
    pair = one.sel(model="autoencoder", other="forest")
    for rope in float(one.rope), float(pair.difference):
        ours = rope_probabilities(pair.difference.values, pair.difference_scale.values, 9, rope)
        np.testing.assert_allclose(
            ours[::-1], baycomp.two_on_single(*one.split_mae.values[::-1], rope, 2), atol=1e-9
        )
    theirs = baycomp.two_on_single(*one.split_mae.values[::-1], float(one.rope), runs=2)
    np.testing.assert_allclose([pair.p_worse, pair.p_equivalent, pair.p_better], theirs, atol=1e-9)
    assert "equivalent" in table.chm.plot().axes[1].get_title()
    pyplot.close("all")


@pytest.mark.parametrize(("site", "least"), [("kootenay", 0.88), ("soy", 0.92)])
def test_the_forest_on_real_orthophotos(real_data, site, least):
    path, size, plots = derived_plots(real_data / "uav", site, seed=1)
    scores = xchm.fit_plots(path, plots, targets="height", size=size).scores
    assert scores["height, cross-validated"]["r"] >= least
    assert 0.82 <= scores["height, cross-validated"]["coverage_90"] <= 0.98


def test_the_command_line(meadow, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    meadow[0][[3, 0, 1]].drop_attrs(deep=False).rio.to_raster("ortho.tif")
    meadow[1].to_csv("plots.csv", sep=";", decimal=",", index=False)
    bands = ["--bands", "nir", "red", "green"]
    shared = ["ortho.tif", "--plots", "plots.csv", "--targets", "agb=biomass", *bands]
    assert main(["fit-plots", *shared, "-o", "model.safetensors"]) == 0
    assert (
        main(
            [
                "predict",
                "-m",
                "model.safetensors",
                "--source",
                "ortho.tif",
                "-o",
                "map.zarr",
                *bands,
            ]
        )
        == 0
    )
    assert main(["compare-methods", *shared, "--methods", "forest", "-o", "compared"]) == 0
    assert main(["info", "model.safetensors"]) == main(["info", "map.zarr"]) == 0
    assert "agb [g/m2]" in capsys.readouterr().out
    assert list(xchm.open_map("map.zarr")) == ["agb", "unfamiliar", "variance"]
    assert pd.read_csv("compared/scores.csv")["r"].item() > 0.6
    assert main(["predict", "-m", "model.safetensors", "--source", "ortho.tif", "--cog", "x"]) == 1
    assert "--bands red green blue nir" in capsys.readouterr().err


def test_a_simulated_model_stays_so_through_a_file_and_cover_stays_under_100(tmp_path):
    ortho, plots = xchm.sample.meadow(5, 0.1, 20)
    ortho.rio.to_raster(tmp_path / "ortho.tif", alpha="unspecified")
    plots["cover (%)"] = (plots["cover (%)"] * 2).clip(upper=100)
    model = xchm.fit_plots(tmp_path / "ortho.tif", plots, targets="cover")
    assert model.spec.simulated
    with pytest.raises(xchm.CubeError, match="trained on simulated"):
        ortho.assign_attrs(xchm_simulated=0).chm.predict(model)
    assert ortho.chm.predict(model).chm.interval(0.99).upper.max() == 100
