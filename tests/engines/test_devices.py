"""GPUs that fail, PyTorch's settings, and an install that can't be written to."""

import ast
import os
import subprocess
import sys
import tomllib
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.helpers import QUICK, assert_same_map
from xchm import XchmWarning
from xchm.engines import devices, select
from xchm.mapping import tile
from xchm.training import trainer

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="The GPU here is made up")


@pytest.fixture
def counted_gpu(monkeypatch):
    """PyTorch counts one GPU, which can't start on this machine."""
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(devices, "_working", {})
    monkeypatch.setattr(tile, "_loaded", type(tile._loaded)(tile._loaded.default_factory))


@pytest.mark.parametrize("device", [None, "cuda"])
def test_a_gpu_that_cannot_start_gives_way_to_the_cpu(counted_gpu, scene, model, expected, device):
    cube, height = scene
    with pytest.warns(XchmWarning, match="GPU cuda:0 can't start") as caught:
        result = cube.chm.predict(model, precision="exact", chunks=16, device=device).compute()
    assert [str(warning.message).count("\n") for warning in caught] == [0]
    assert_same_map(result, expected)
    fitted = cube.chm.fit(height, **QUICK, device=device)
    assert fitted.identity == cube.chm.fit(height, **QUICK, device="cpu").identity


def failing(*_):
    raise torch.AcceleratorError("CUDA error: an illegal memory access\nDetails")


@pytest.mark.parametrize(
    ("run", "message"), [(lambda *_: np.full(4, np.nan), "gives NaN"), (failing, "illegal memory")]
)
def test_a_gpu_that_fails_later_gives_way(
    counted_gpu, monkeypatch, cube, model, expected, run, message
):
    monkeypatch.setattr(devices, "_try_convolution", lambda _: None)
    monkeypatch.setattr(select, "gpu_ensemble", lambda *_: run)
    with pytest.warns(XchmWarning, match=message) as caught:
        result = cube.chm.predict(model, precision="exact", chunks=16).compute()
    assert len(caught) == 1
    assert_same_map(result, expected)


def test_training_that_gives_nan_on_a_gpu_is_repeated_on_the_cpu(counted_gpu, monkeypatch, scene):
    cube, height = scene
    expected, run = cube.chm.fit(height, **QUICK, device="cpu"), trainer._run

    def spoilt_on_a_gpu(job, cache, progress, device):
        if device.type == "cpu":
            return run(job, cache, progress, device)
        return type(progress)(0, None, {"weight": np.array(np.nan)})

    monkeypatch.setattr(devices, "_try_convolution", lambda _: None)
    monkeypatch.setattr(trainer, "_run", spoilt_on_a_gpu)
    with pytest.warns(XchmWarning, match="gives NaN"):
        assert cube.chm.fit(height, **QUICK).identity == expected.identity


def test_a_gpu_is_not_blamed_for_a_models_nan(counted_gpu):
    gpu = torch.device("cuda", 0)
    assert np.isnan(devices.with_fallback(gpu, lambda _: np.nan, np.isfinite))
    assert not devices.has_failed(gpu)


@pytest.mark.parametrize("setting", ["ieee", "tf32", "bf16"])
def test_fp32_precision_changes_nothing(scene, model, expected, monkeypatch, setting):
    cube, height = scene
    fitted, backends = cube.chm.fit(height, **QUICK), torch.backends
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(backends, "fp32_precision", setting)
    operations = backends.cudnn.conv, backends.cuda.matmul, backends.mkldnn.conv
    before = [operation.fp32_precision for operation in operations]
    with devices.exclusive(torch.device("cuda:0")):
        assert {operation.fp32_precision for operation in operations[:2]} <= {"ieee", "none"}
    assert_same_map(cube.chm.predict(model, precision="exact").compute(), expected)
    assert cube.chm.fit(height, **QUICK).identity == fitted.identity
    assert [operation.fp32_precision for operation in operations] == before
    backends.fp32_precision = "none"
    assert backends.mkldnn.conv.fp32_precision == "none"


def test_it_runs_without_a_user_name_or_a_folder_for_numbas_cache(tmp_path):
    program = """
import pwd, numba.core.caching, xchm
pwd.getpwuid = {}.__getitem__
numba.core.caching.CacheImpl._locator_classes = []
cube, height = xchm.sample.forest(32, 2)
model = cube.chm.fit(height, architecture="mean", members=1, max_steps=1)
print(int(cube.chm.predict(model).chm.score(height, include_seen=True)["count"]))
"""
    bare = {"PATH": os.environ["PATH"], "TMPDIR": str(tmp_path), "XCHM_PROGRESS": "0"}
    assert int(subprocess.check_output([sys.executable, "-c", program], env=bare, cwd=ROOT)) > 500


def test_the_gpu_benchmark_imports_only_files_for_python_3_12():
    """Ruff checks the syntax of the files that are listed for it."""
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["ruff"]
    listed = set()
    for pattern in settings["per-file-target-version"]:
        start, _, rest = pattern.partition("{")
        names, _, end = rest.partition("}")
        for name in names.split(","):
            listed |= set(ROOT.glob(start + name + end))
    program = "import sys, benchmarks.cuda\n"
    program += "print([getattr(m, '__file__', 0) for m in list(sys.modules.values())])"
    files = ast.literal_eval(
        subprocess.check_output([sys.executable, "-c", program], text=True, cwd=ROOT)
    )
    ours = {Path(f) for f in files if str(f).startswith(str(ROOT / "xchm"))}
    assert len(ours) > 10
    assert not [path for path in ours - listed if len(ast.parse(path.read_text()).body) > 1]
