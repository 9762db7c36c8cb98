"""The code in the README, the manual and the providers' recipes runs as it is written."""

import json
import re
import runpy
import shlex
import shutil
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import numpy as np
import pytest
import xarray as xr
from distributed import LocalCluster
from markdown_it import MarkdownIt

import xchm
from tests.catalogues import COG, JP2, moved, write_item
from tests.servers import serving
from tests.workspace import BANDS, write_workspace
from xchm.cli import main
from xchm.cli.parser import make_parser
from xchm.drone.methods import PlotSettings
from xchm.imagery import sentinel2
from xchm.imagery.stac import providers

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
_NOT_OURS = r"(\w+=\S+ )?(\./run|\.ci/run|pip|python -m benchmarks)|xchm demo$|$"


def steps(page):
    """Each block of Python, and each of our commands. `test_demo` runs the demo."""
    for token in MarkdownIt().parse(page.read_text("utf-8")):
        if token.info == "python":
            yield token.content
        elif token.info == "sh":
            lines = token.content.splitlines()
            yield from (shlex.split(line) for line in lines if not re.match(_NOT_OURS, line))


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    return write_workspace(tmp_path_factory.mktemp("workspace"))


@pytest.fixture
def user(workspace, tmp_path, monkeypatch):
    """A folder of the user's files, in which fits are short and every provider is our server."""
    monkeypatch.chdir(shutil.copytree(workspace.files, tmp_path / "user"))
    monkeypatch.setattr("xchm.training.sites._MEMBERS", 1)
    monkeypatch.setattr("xchm.training.config._STEPS", (2, 2))
    brief = partial(PlotSettings, max_steps=1, unlabelled=8)
    monkeypatch.setattr("xchm.drone.fit_plots.PlotSettings", brief)
    with serving(workspace.imagery) as server:
        server.pages = [moved(workspace.items, workspace.imagery, f"{server.url}/files")]
        for name, provider in providers.PROVIDERS.items():
            ours = provider._replace(url=f"{server.url}/stac")
            monkeypatch.setitem(providers.PROVIDERS, name, ours)
        yield server


@pytest.mark.parametrize("page", [p for p in PAGES if any(steps(p))], ids=lambda page: page.name)
def test_a_page_runs(page, workspace, user, request):
    text, files = page.read_text("utf-8"), workspace.files
    written = set(re.findall(r'(?:save\("|to_zarr\("| -o )(forest.safetensors|map.zarr)', text))
    for name in written:
        Path(name).rename(f"earlier-{name}")
    ds = xchm.open_stac(workspace.items, datetime="2023")
    names = {"xchm": xchm, "ds": ds, "cube_a": ds, "cube_b": ds}
    names["model"] = xchm.Model.load(files / "forest.safetensors")
    names["out"] = xchm.open_map(files / "map.zarr")
    places = {}
    if "s3://bucket" in text:
        cluster = LocalCluster(n_workers=1, processes=False, dashboard_address=None)
        request.addfinalizer(cluster.close)
        places["s3://bucket"] = request.getfixturevalue("s3").bucket
        places["tcp://scheduler:8786"] = cluster.scheduler_address
    for step in steps(page):
        if isinstance(step, list):
            assert (step[0], main(step[1:])) == ("xchm", 0), step
            continue
        for theirs, ours in places.items():
            step = step.replace(theirs, ours)
        exec(compile(step, str(page), "exec"), names)
    assert all(Path(name).exists() for name in written)


def test_the_reference_pages_are_complete_and_the_readme_has_no_dead_link():
    listed = re.findall(r"\.\. auto\w+:: (\w+)", (ROOT / "docs/api.md").read_text("utf-8"))
    assert set(xchm.__all__) - set(listed) == {"accessor", "sample"}
    commands = re.findall(r":path: (\S+)", (ROOT / "docs/commands.md").read_text("utf-8"))
    assert set(commands) == set(re.search("{(.*)}", make_parser().format_usage())[1].split(","))
    links = re.findall(r"\]\(([^)#]+)", PAGES[0].read_text("utf-8"))
    assert links
    assert [link for link in links if not (ROOT / link).exists()] == []


def test_notebooks_are_kept_without_outputs():
    books = [json.loads(path.read_text("utf-8")) for path in ROOT.glob("examples/*.ipynb")]
    assert books
    assert not any(cell.get("outputs") for book in books for cell in book["cells"])


# Each provider's asset keys, the offset in its pixels, and what its items say of that.
_BASELINE = {"s2:processing_baseline": "05.00"}
_PROVIDERS = {
    "earth_search": (sentinel2.BANDS.get, 0, _BASELINE | {"earthsearch:boa_offset_applied": True}),
    "planetary_computer": (str, 1000, _BASELINE),
    "copernicus": (
        "{}_10m".format,
        1000,
        {"s2:processing_baseline": None, "processing:version": "05.00"},
    ),
}


@pytest.mark.parametrize(
    "recipe", sorted(ROOT.glob("examples/providers/*.py")), ids=lambda p: p.stem
)
def test_a_providers_recipe(recipe, workspace, user, tmp_path, monkeypatch, request):
    (key, offset, properties), folder = _PROVIDERS[recipe.stem], tmp_path / "provider"
    cube, items = workspace.cube[list(BANDS)], []
    west, _, _, north = cube.rio.bounds()
    for number, time in enumerate(cube.time.values):
        scene = (cube.sel(time=time) * 10_000 + offset).round().astype(np.uint16)
        layers = {key(band): scene[band].values for band in BANDS}
        profile = JP2 if recipe.stem == "copernicus" else COG
        place = (west, north), 32633, properties | {"xchm:simulated": True}
        items.append(write_item(folder, f"day{number}", time, layers, *place, profile=profile))
    user.folder, address = folder, f"{user.url}/files"
    if recipe.stem == "planetary_computer":
        monkeypatch.setattr(providers, "PLANETARY_HOST", urlsplit(user.url).netloc)
        monkeypatch.setenv("PC_SDK_SAS_URL", f"{user.url}/token")
        user.token_uses = 20
    elif recipe.stem == "copernicus":
        store, address = request.getfixturevalue("s3").fs, "s3://eodata/recipe"
        store.makedirs("eodata", exist_ok=True)
        store.put(f"{folder}/", address, recursive=True)
    user.pages = [moved(items, folder, address)]
    shutil.rmtree("map.zarr")
    ds = runpy.run_path(str(recipe))["ds"]
    for band in BANDS:
        xr.testing.assert_allclose(ds[band].variable, cube[band].variable, atol=1e-6)
    assert user.searches[0]["collections"] == ["sentinel-2-l2a"]
    assert xchm.open_map("map.zarr").height.notnull().all()
