"""The GPU's engines: on a GPU if there is one, else in Triton's interpreter (see conftest)."""

import json
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.engines.checks import (
    check_engine,
    check_gradients,
    fused_ensemble,
    lively_network,
    random_tile,
    reference,
)
from xchm import XchmError
from xchm.engines import pytorch
from xchm.engines.devices import choose_device, exclusive
from xchm.engines.pytorch import TileRunner, TorchEngine, summed_forward
from xchm.engines.select import PREDICTION_ENGINES, find_engine, runs_triton
from xchm.networks.registry import ARCHITECTURES

DEVICE, CPU = choose_device(None), torch.device("cpu")
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="Triton is for Linux")


@needs_triton
@pytest.mark.parametrize("architecture", ["convlstm", "attention"])
@pytest.mark.parametrize("shape", [(2, 13, 9, 17), (3, 4, 1, 2)])
def test_fused_engines_match_the_reference(architecture, shape):
    def build(*model):
        return fused_ensemble(*model, DEVICE)

    assert check_engine(build, architecture, shape, 1e-3) > 1e-6


@needs_triton
@settings(max_examples=6)
@given(st.integers(1, 2), st.integers(1, 24), st.integers(1, 10), st.integers(1, 18))
@example(1, 21, 3, 3)
@example(1, 14, 3, 3)
def test_fused_engines_match_the_reference_or_decline(dates, bands, height, width):
    shape, build = (dates, bands, height, width), partial(fused_ensemble, device=DEVICE)
    for name, most_bands in ("convlstm", 13), ("attention", 21):
        network, (_, scalings) = lively_network(bands, 0, name), random_tile(*shape)
        if bands <= most_bands:
            check_engine(build, name, shape, 2e-3)
        else:
            assert find_engine(PREDICTION_ENGINES, network, "triton", scalings) is None


@needs_triton
def test_fused_training_has_the_references_gradients():
    from xchm.engines.cuda.fused_convlstm import fused_forward

    limit = 0.002 if DEVICE == CPU else 0.03  # float16 or bfloat16
    check_gradients(lambda n: partial(fused_forward, n), "convlstm", (3, 5, 3, 9), DEVICE, limit)


@pytest.mark.parametrize("architecture", ["attention", "mean"])
def test_all_dates_at_once_have_the_references_gradients(architecture):
    check_gradients(lambda n: partial(summed_forward, n), architecture, (3, 5, 6, 7), DEVICE, 1e-4)


@needs_triton
def test_the_kernels_compile_for_ampere_and_hopper():
    options = {"env": os.environ | {"TRITON_INTERPRET": "0"}, "cwd": Path(__file__).parents[2]}

    def compiled(target):
        command = [sys.executable, "-m", "tests.engines.compile_kernels", target]
        return subprocess.check_output(command, **options).splitlines()

    with ThreadPoolExecutor(2) as pool:
        ampere, hopper = ([*map(json.loads, lines)] for lines in pool.map(compiled, ["80", "90"]))
    for kernels, kilobytes in (ampere, 99), (hopper, 227):
        assert {k["name"] for k in kernels if k["mma"]} == {
            "forward_step",
            "backward_step",
            "_pool",
        }
        assert max(k["shared"] for k in kernels) <= kilobytes * 1024


def test_without_triton_a_gpu_still_runs_and_says_why(monkeypatch):
    monkeypatch.setenv("XCHM_TRITON", "1")
    monkeypatch.setitem(sys.modules, "triton.runtime", None)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    assert not runs_triton.__wrapped__(torch.device("cuda:0"))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    with pytest.warns(UserWarning, match="Install triton"):
        assert not runs_triton.__wrapped__(torch.device("cuda:0"))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize(("half", "limit"), [(False, 1e-5), (True, 2e-3)])
def test_the_plain_engine_matches_the_reference(architecture, half, limit):
    def build(*model):
        return TileRunner(TorchEngine(*model, DEVICE, half), DEVICE)

    assert (check_engine(build, architecture, (3, 4, 6, 7), limit) > 1e-5) == half


class Cramped(TorchEngine):
    """It runs out of memory past ``room`` pixels."""

    def __call__(self, tile, keep):
        self.seen.append(tile.optical.values.shape)
        if tile.optical.valid[0].numel() > self.room:
            raise torch.OutOfMemoryError
        return super().__call__(tile, keep)


@pytest.mark.parametrize("foreseen", [False, True])
def test_a_tile_too_large_for_the_device_is_mapped_in_pieces(monkeypatch, foreseen):
    (tile, scaling), networks = random_tile(4, 2, 70, 90), [lively_network(2, 0)]
    tile.optical.valid[1] = False
    engine, keep = Cramped(networks, scaling, CPU, False), (slice(3, 70), slice(0, 81))
    engine.room, engine.seen = 2000, []
    if foreseen:
        monkeypatch.setattr(pytorch, "free_bytes", lambda _: engine.bytes_needed(3, 40, 50))
    result = TileRunner(engine, CPU)(tile, keep)
    expected = reference(networks, tile, scaling)[..., *keep]
    np.testing.assert_allclose(result, expected, atol=1e-5)
    assert {shape[0] for shape in engine.seen} == {3}
    assert (max(np.prod(shape[2:]) for shape in engine.seen) <= engine.room) == foreseen
    engine.room = 0
    with pytest.raises(XchmError, match=r"no memory left.*device='cpu'"):
        TileRunner(engine, CPU)(tile, keep)


def test_one_forward_pass_at_a_time_on_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    inside, crowds = [], []

    def slow_run(_):
        with exclusive(torch.device("cuda:0")):
            inside.append(None)
            time.sleep(0.01)
            crowds.append(len(inside))
            inside.pop()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(slow_run, range(4)))
    assert crowds == [1] * 4


def test_float32_stays_true_until_the_last_gpu_is_done(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    entered, left = threading.Event(), threading.Event()

    def second():
        with exclusive(torch.device("cuda:1")):
            entered.set()
            assert left.wait(10)
            return torch.backends.cudnn.allow_tf32

    with ThreadPoolExecutor(1) as pool:
        with exclusive(torch.device("cuda:0")):
            rounds = pool.submit(second)
            assert entered.wait(10)
        left.set()
        assert not rounds.result()
    assert torch.backends.cudnn.allow_tf32
