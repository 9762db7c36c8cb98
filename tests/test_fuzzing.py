"""Damaged model files and items either work or end in our own errors."""

import json
import os
import random
from contextlib import contextmanager

import numpy as np
import pytest
import shapely
from safetensors.numpy import save

import xchm
from tests.helpers import QUICK
from tests.mutations import damaged, mutated
from xchm import Model, ModelError, XchmError
from xchm.model import file

ROUNDS = int(os.environ.get("XCHM_FUZZ_ROUNDS", 120))
# Absurd numbers overflow on their way to a refusal, or to a map of NaN.
# Doing without damaged input, with a warning, is a right outcome too.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::xchm.XchmWarning")


class Outcomes(list):
    @contextmanager
    def of(self, damage):
        try:
            yield
            self.append("worked")
        except XchmError:
            self.append("refused")
        except Exception as error:
            raise AssertionError(damage) from error


@pytest.fixture(scope="module", params=["satellite", "plots"])
def fitted(request):
    if request.param == "satellite":
        cube, height = xchm.sample.forest(32, 4, 1)
        return cube[["B04", "B08"]].chm.fit(height, **QUICK), cube
    ortho, plots = xchm.sample.meadow(5, 0.1, 20)
    return ortho.chm.fit_plots(plots, targets="cover"), ortho[:, :20, :20]


def use(path, spec, weights, imagery):
    """With a checksum that matches, as whoever edits a file can give it."""
    text = json.dumps(spec)
    header = {"xchm_format": "2", "spec": text, "sha256": file.checksum(text.encode(), weights)}
    path.write_bytes(save(weights, header))
    model = Model.load(path)
    assert model.identity[:12] in repr(model)
    assert model.identity[:12] in model._repr_html_()
    result = imagery.chm.predict(model).compute()
    result.chm.interval()
    result.chm.zonal(shapely.box(*imagery.rio.bounds()))
    result.chm.score(result[result.target].fillna(1).clip(1, 40) + 1)


def test_damaged_bytes_give_the_same_model_or_a_refusal(fitted, tmp_path):
    model, outcomes = fitted[0], Outcomes()
    whole = model.to_bytes()
    for seed in range(3 * ROUNDS):
        (tmp_path / "model").write_bytes(damaged(whole, random.Random(seed)))
        with outcomes.of(seed):
            assert Model.load(tmp_path / "model").identity == model.identity
    assert outcomes.count("refused") > 2 * ROUNDS


def test_a_damaged_description(fitted, tmp_path):
    (model, imagery), outcomes = fitted, Outcomes()
    for seed in range(ROUNDS):
        spec, damage = mutated(json.loads(model.stored_spec.text), random.Random(seed))
        with outcomes.of(damage):
            use(tmp_path / "model", spec, dict(model.weights), imagery)
    assert "refused" in outcomes


def test_damaged_weights_are_refused_on_loading(fitted, tmp_path):
    (model, imagery), spec = fitted, json.loads(fitted[0].stored_spec.text)
    for name, whole in model.weights.items():
        stray = whole.copy()
        stray.flat[-1] = np.nan if whole.dtype.kind == "f" else 10**6
        for part in stray, whole[:0]:
            with pytest.raises(ModelError):
                use(tmp_path / "model", spec, {**model.weights, name: part}, imagery)


@pytest.mark.parametrize(
    "change",
    [{"target": {"name": "x"}}, {"target": {"name": "../up"}}, {"scores": {"split": {"mae": 1}}}],
)
def test_descriptions_that_once_got_through(cube, model, tmp_path, change):
    spec = json.loads(model.stored_spec.text)
    spec["targets"][0] |= change.get("target", {})
    spec["scores"] |= change.get("scores", {})
    with pytest.raises(ModelError, match="description is invalid"):
        use(tmp_path / "model", spec, dict(model.weights), cube)


@pytest.fixture(scope="module")
def items(archive):
    first, second = json.loads(json.dumps(archive.items[:2]))
    second["properties"] |= {"s2:datatake_id": "GS2A_1_N03.01", "platform": "sentinel-2a"}
    second["assets"]["B04"]["raster:bands"][0] |= {"scale": 1e-4, "offset": 0}
    return first, second


def test_damaged_items(items):
    outcomes, loaded = Outcomes(), xchm.open_stac(items).isel(x=slice(9), y=slice(9)).compute()
    loaded = (loaded.drop_vars("xchm_prepared") * 10_000).round().astype("uint16")
    for seed in range(2 * ROUNDS):
        generator = random.Random(seed)
        item, damage = mutated(items[1], generator)
        search = generator.choice([{}, {"bbox": items[0]["bbox"], "datetime": "2023"}])
        with outcomes.of(damage):
            cube = xchm.open_stac(generator.choice([[item], [items[0], item]]), **search)
            cube.isel(x=slice(9), y=slice(9)).compute()
        with outcomes.of(damage):
            loaded.chm.prepare(items=[items[0], item])
    assert set(outcomes) == {"worked", "refused"}


@pytest.mark.parametrize("fields", [{"proj:code": "9999-12-31"}, {"proj:shape": [2**63, 9]}])
def test_an_impossible_grid_gives_way_to_the_files_own(items, fields):
    assets = {key: asset | fields for key, asset in items[1]["assets"].items()}
    cube = xchm.open_stac([items[0], items[1] | {"assets": assets}], bbox=items[0]["bbox"])
    assert cube.equals(xchm.open_stac(items, bbox=items[0]["bbox"]))


def test_a_time_that_is_none(items):
    item = items[0] | {"properties": items[0]["properties"] | {"datetime": "nan"}}
    with pytest.raises(XchmError, match="no time"):
        xchm.open_stac(item, datetime="2023")


def test_damaged_catalogues(items, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    links = [{"rel": "item", "href": "item.json"}, {"rel": "self", "href": "catalog.json"}]
    catalogue = {"type": "Catalog", "id": "all", "stac_version": "1.0.0", "links": links}
    collection = {"type": "FeatureCollection", "features": [items[1]], "links": []}
    (tmp_path / "item.json").write_text(json.dumps(items[0]))
    outcomes = Outcomes()
    for seed in range(ROUNDS):
        generator = random.Random(seed)
        content, damage = mutated(generator.choice([catalogue, collection]), generator)
        text = json.dumps(content).encode()
        (tmp_path / "catalog.json").write_bytes(text if seed % 4 else damaged(text, generator))
        with outcomes.of(damage):
            xchm.open_stac(generator.choice(["catalog.json", ".", content]))
    assert set(outcomes) == {"worked", "refused"}
