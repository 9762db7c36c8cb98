"""An architecture from outside the package trains, is stored, and maps without seams."""

import subprocess
import sys

import pytest
import torch
from torch import nn

import xchm
from tests.helpers import assert_same_map
from xchm import ModelError, XchmError
from xchm.networks import registry

OURS = {"architecture": "residual", "members": 2, "max_steps": 60, "crop": 12}


def define_network():
    """Like a class in a notebook, this one can't be imported by a worker."""

    class Residual(nn.Module):
        receptive_radius = 2
        training_defaults = {"rate": 1.0, "pasted": 0.0}  # noqa: RUF012

        def __init__(self, channels, outputs, width=16):
            super().__init__()
            self.first = nn.Conv2d(channels, width, 3, padding=1)
            self.norm = nn.BatchNorm2d(width)
            self.register_buffer("unused", torch.empty(0))
            self.second = nn.Conv2d(width, width, 3, padding=1)
            self.last = nn.Conv2d(width, outputs, 1)

        def forward(self, images, valid, days):
            mean = images.sum(1) / valid.sum(1, keepdim=True).clamp(min=1)
            features = self.norm(self.first(mean)).relu()
            return self.last(features + self.second(features).relu())

    return Residual


@pytest.fixture(scope="module", autouse=True)
def residual():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(registry, "_registered", {})
        xchm.register_architecture("residual", network := define_network())
        yield network


@pytest.fixture(scope="module")
def fitted(scene, residual):
    return scene[0].chm.fit(scene[1], architecture_config={"width": 12}, **OURS)


def test_it_learns_is_stored_and_maps_without_seams(scene, fitted, residual, tmp_path):
    cube, height = scene
    fitted.save(tmp_path / "model.safetensors")
    model = xchm.Model.load(tmp_path / "model.safetensors")
    assert model.identity == fitted.identity
    assert [(type(n), n.first.out_channels) for n in model.networks()] == [(residual, 12)] * 2
    whole = cube.chm.predict(model, precision="exact", chunks=999).compute()
    assert abs(whole.height - height).mean() < 0.8 * abs(height.mean() - height).mean()
    assert_same_map(cube.chm.predict(model, precision="exact", chunks=11).compute(), whole)
    assert cube.chm.fit(height, init=model, max_steps=1).spec.architecture_config == {"width": 12}


def test_workers_train_and_map_without_registering_it(scene, fitted, client):
    cube, height = scene
    assert (
        cube.chm.fit(height, architecture_config={"width": 12}, **OURS).identity == fitted.identity
    )
    lazy = cube.chm.predict(fitted, precision="exact", chunks=20)
    assert_same_map(lazy.compute(), lazy.compute(scheduler="synchronous"))


def test_a_file_says_which_package_it_needs(cube, fitted, monkeypatch):
    monkeypatch.setattr(registry, "_registered", {})
    with pytest.raises(ModelError, match=r"'residual'\. Install and import the package tests"):
        cube.chm.predict(fitted)


def test_an_entry_point_needs_no_call(fitted, tmp_path):
    (folder := tmp_path / "plugin-1.0.dist-info").mkdir()
    (folder / "METADATA").write_text("Name: plugin\nVersion: 1.0\n")
    (folder / "entry_points.txt").write_text("[xchm.architectures]\nresidual = plugin:Network\n")
    (tmp_path / "plugin.py").write_text(
        "from tests.networks.test_registry import define_network\nNetwork = define_network()\n"
    )
    fitted.save(tmp_path / "model")
    program = f"import sys, xchm; sys.path.append({str(tmp_path)!r}); "
    program += f"print(type(xchm.Model.load({str(tmp_path / 'model')!r}).networks()[0]).__name__)"
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "Residual\n"


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"receptive_radius": 1}, {}, "looks further"),
        ({"receptive_radius": None}, {}, "Give Changed a receptive_radius"),
        ({"forward": lambda self, x, *_: self.first(x.mean(1))}, {}, "and must give"),
        ({"training_defaults": {"speed": 1}}, {}, "speed"),
        ({}, {"architecture_config": {"depth": 3}}, "Can't build.*depth"),
        ({}, {"architecture_config": {"width": torch.relu}}, "stored as JSON"),
        ({}, {"architecture_config": {"width": 300}, "members": 64}, "at most 128 MiB"),
        ({}, {"loss": "mse"}, "only for"),
    ],
)
def test_a_faulty_network_is_refused_before_training(scene, residual, changes, options, message):
    xchm.register_architecture("changed", type("Changed", (residual,), changes))
    with pytest.raises(XchmError, match=message):
        scene[0].chm.fit(scene[1], architecture="changed", **options)


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
@pytest.mark.parametrize("architecture", ["attention", "convlstm"])
@pytest.mark.parametrize("width", [0, -1, 2.5, "wide"])
def test_an_impossible_width_is_refused(scene, architecture, width):
    with pytest.raises(XchmError, match="Correct architecture_config="):
        scene[0].chm.fit(scene[1], architecture=architecture, architecture_config={"width": width})


def test_names_and_classes_are_checked(residual):
    for name, network in ("convlstm", residual), ("a b", residual), ("fine", residual(1, 2)):
        with pytest.raises(XchmError, match=r"can't name|subclass"):
            xchm.register_architecture(name, network)
