import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.engines.checks import check_engine, lively_network, random_tile, reference
from tests.helpers import paper_network
from xchm.engines.cpu.recurrence import Int16Engine, WinogradEngine
from xchm.engines.cpu.simd import HAS_INT16_PRODUCTS, depths, matmul, quantise_columns, quantise_row
from xchm.engines.devices import one_thread
from xchm.engines.pytorch import TileRunner
from xchm.engines.select import build_ensemble, trainable
from xchm.networks.base import receptive_radius
from xchm.networks.convlstm import ConvLSTM
from xchm.networks.registry import ARCHITECTURES

sizes = st.integers(1, 23)
CPU = torch.device("cpu")
channel_counts = st.integers(1, 13) | st.integers(14, 70)  # A vector has 16 or 32 lanes.
TOLERANCES = {WinogradEngine: 5e-5} | ({Int16Engine: 0.002} if HAS_INT16_PRODUCTS else {})


def series(seed, dates, bands, height, width, missing=0.0):
    generator = torch.Generator().manual_seed(seed)
    valid = torch.rand(dates, height, width, generator=generator) >= missing
    return torch.randn(dates, bands, height, width, generator=generator) * valid[:, None], valid


def any_window(data, *shape):
    starts = [data.draw(st.integers(0, size - 1)) for size in shape]
    return tuple(
        slice(start, data.draw(st.integers(start + 1, size)))
        for start, size in zip(starts, shape, strict=True)
    )


def run(engine, images, valid, keep=None):
    keep = keep or (slice(0, valid.shape[1]), slice(0, valid.shape[2]))
    return engine(lambda t: (images[t], valid[t]), valid.shape, keep).numpy()


def test_the_network_has_the_papers_size():
    assert sum(p.numel() for p in ConvLSTM(13).parameters()) == 321_250


@pytest.mark.parametrize("shape", [(3, 13, 9, 14), (2, 4, 1, 1), (2, 1, 1, 6), (2, 10, 5, 2)])
@pytest.mark.parametrize("missing", [0, 0.3])
def test_reference_and_fast_engine_match_the_papers_equations(shape, missing):
    network, (images, valid) = lively_network(shape[1], 0), series(0, *shape, missing)
    literal = paper_network(network, images, valid)
    np.testing.assert_allclose(network(images[None], valid[None])[0].detach(), literal, atol=1e-5)
    np.testing.assert_allclose(run(WinogradEngine(network), images, valid), literal, atol=5e-5)


@given(st.integers(1, 4), channel_counts, sizes, sizes, st.data())
def test_engines_match_the_reference_in_any_window(dates, bands, height, width, data):
    network, (images, valid) = lively_network(bands, 1), series(1, dates, bands, height, width, 0.2)
    keep = any_window(data, height, width)
    expected = network(images[None], valid[None])[0, :, *keep].detach()
    for engine, tolerance in TOLERANCES.items():
        result = run(engine(network), images, valid, keep)
        np.testing.assert_allclose(result, expected, atol=tolerance)


def test_engines_hold_over_forty_dates_and_many_strips():
    network, (images, valid) = lively_network(13, 2), series(2, 40, 13, 30, 70, 0.05)
    expected = network.requires_grad_(False)(images[None], valid[None])[0]
    for engine, tolerance in TOLERANCES.items():
        np.testing.assert_allclose(
            run(engine(network), images, valid), expected, atol=3 * tolerance
        )


def test_patches_without_observations_keep_their_state():
    network, (images, valid) = lively_network(3, 2), series(2, 4, 3, 19, 22)
    valid[1:3, 3:, :13] = valid[3, :9] = False
    images *= valid[:, None]
    expected = network.requires_grad_(False)(images[None], valid[None])[0]
    for engine, tolerance in TOLERANCES.items():
        np.testing.assert_allclose(run(engine(network), images, valid), expected, atol=tolerance)


@pytest.mark.skipif(not HAS_INT16_PRODUCTS, reason="int16 products are for x86")
@pytest.mark.parametrize("size", [0, 1e-6, 1, 1e6])
def test_int16_products_hold_at_their_worst(size):
    """Rows that equal the columns give the largest sums, and lone numbers the largest int16."""
    matrix = size * torch.cat([torch.eye(32), torch.ones(16, 32), -torch.ones(16, 32)])
    weights, column_units = quantise_columns(matrix.T[None])
    shorts, row_units = np.zeros((1, 64, 64), np.int16), np.zeros((1, 64), np.float32)
    for row in range(64):
        source = np.pad(matrix[row].numpy(), (0, 32), constant_values=np.nan)[None, None]
        quantise_row(source, 32, shorts, row_units, row)
    result, units = np.empty((1, 64, 64), np.float32), (row_units, column_units)
    matmul(shorts.view(np.int32), weights, depths(weights), units, result, 64)
    np.testing.assert_allclose(result[0], matrix @ matrix.T, rtol=3e-4)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@given(
    st.integers(1, 4), channel_counts, sizes, sizes, st.sampled_from([None, None, 8, 24]), st.data()
)
def test_every_engine_matches_the_reference(
    architecture, dates, bands, height, width, features, data
):
    """Over band counts, network widths, dates, tile shapes, covariates and numbers of targets."""
    config = {"outputs": data.draw(st.sampled_from([2, 4]))} | (
        {"width": features} if features else {}
    )
    shape, covariates = (
        (dates, bands, height, width),
        data.draw(st.sampled_from([False, False, True])),
    )
    for half, limit in (False, 5e-5), (True, 0.002):
        build = partial(build_ensemble, device=CPU, half=half)
        check_engine(build, architecture, shape, limit, covariates, **config)


def test_a_subclass_does_not_get_its_parents_engine():
    class Shifted(ConvLSTM):
        def forward(self, images, valid, days):
            return super().forward(images, valid, days) + days.mean()

    (tile, scalings), keep = random_tile(3, 2, 5, 6), (slice(0, 5), slice(0, 6))
    tile.optical.valid[0] = False  # The subclass sees the day of an empty date too.
    network = Shifted(2)
    result = build_ensemble([network], scalings, CPU, half=True)(tile, keep)
    np.testing.assert_allclose(result, reference([network], tile, scalings), atol=1e-4)
    assert trainable(network) is network


def test_our_networks_get_their_fast_engines():
    for name in "convlstm", "attention":
        ensemble = build_ensemble(
            [lively_network(13, 0, name)], random_tile(1, 13, 1, 1)[1], CPU, True
        )
        assert not isinstance(ensemble, TileRunner)


@pytest.mark.parametrize("architecture", ["convlstm", "attention"])
@given(st.integers(1, 3), st.integers(1, 3), channel_counts, sizes, sizes)
def test_fast_training_has_the_references_gradients(
    architecture, batch, dates, bands, height, width
):
    network = lively_network(bands, 4, architecture)
    parts = series(4, batch * dates, bands, height, width, 0.2)
    images, valid = (part.unflatten(0, (batch, dates)) for part in parts)
    trainer, days = trainable(network), 40.0 * torch.arange(batch * dates).view(batch, dates)
    assert trainer is not network
    trainer(images + 1, ~valid, days).sum().backward()  # Leave its buffers dirty.
    results = []
    for forward in network, trainer:
        loss = (forward(images, valid, days) - images[:, 0, :1]).square().mean()
        results.append([loss, *torch.autograd.grad(loss, list(network.parameters()))])
    for expected, result in zip(*results, strict=True):
        assert (result - expected).abs().max() <= 2e-4 * expected.abs().max() + 1e-6


@given(st.integers(1, 5), st.integers(1, 13), st.integers(1, 110), st.integers(1, 60), st.data())
def test_the_attention_engine_matches_its_reference(dates, bands, height, width, data):
    tile, scalings = random_tile(dates, bands, height, width)
    networks, keep = (
        [lively_network(bands, i, "attention") for i in (0, 1)],
        any_window(data, height, width),
    )
    networks[1].scores.weight.data *= 30  # Past the limit on scores.
    expected = reference(networks, tile, scalings)
    result = build_ensemble(networks, scalings, CPU, half=True)(tile, keep)
    np.testing.assert_allclose(result, expected[:, :, *keep], atol=2e-5)


def test_which_networks_know_order_and_season():
    (images, valid), days = series(0, 4, 3, 5, 5, 0.2), torch.tensor([10.0, 90, 180, 300])
    found = {}
    for name in ARCHITECTURES:
        network = lively_network(3, 0, name)
        plain = network(images[None], valid[None], days[None])
        turned = network(*(part.flip(0)[None] for part in (images, valid, days)))
        later = network(images[None], valid[None], days[None] + 60)
        found[name] = [not torch.allclose(plain, other, atol=1e-5) for other in (turned, later)]
    assert found == {"convlstm": [True, False], "attention": [False, True], "mean": [False, False]}


def test_kernels_hold_at_the_other_vector_width(tmp_path):
    """AVX-512 machines use 32 lanes and the others 16; LLVM can split either.

    oneDNN is held to AVX2 here, as on an older processor.
    """
    program = (
        "import xchm.engines.cpu.simd as simd; from llvmlite import ir\n"
        "simd.LANES = 48 - simd.LANES\n"
        "for name in '_FLOATS', '_WORDS', '_HALVES', '_SUMS':\n"
        "    setattr(simd, name, ir.VectorType(getattr(simd, name).element, simd.LANES))\n"
        "import tests.conftest, tests.engines.test_cpu as t\n"
        "t.test_engines_match_the_reference_in_any_window()\n"
        "t.test_fast_training_has_the_references_gradients('convlstm')\n"
        "t.test_fast_training_has_the_references_gradients('attention')\n"
        "t.test_the_attention_engine_matches_its_reference()\n"
    )
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "ONEDNN_MAX_CPU_ISA": "AVX2"}
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", program], env=environment, cwd=root, check=False)
    assert done.returncode == 0


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_the_receptive_radius_is_exact(architecture):
    network, (images, _) = lively_network(2, 5, architecture).double(), series(5, 3, 2, 1, 14)
    images = images.double().requires_grad_()
    network(images[None])[0, 0, 0, 0].backward()
    assert images.grad.abs().sum((0, 1, 2)).nonzero().max() == receptive_radius(network, 3)


def test_overlapping_tasks_take_one_thread_and_restore_the_users_setting():
    original, together = torch.get_num_threads(), threading.Barrier(3)

    def task(_):
        with one_thread():
            with one_thread():
                together.wait()
            return torch.get_num_threads()

    torch.set_num_threads(3)
    try:
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(task, range(3))) == [1, 1, 1]
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(torch.get_num_threads).result() == torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(original)
