"""Check and time every CUDA engine and training step. It needs only PyTorch, Triton and NumPy.

    python -m benchmarks.cuda [check] [train] [predict] [compile]

The imagery is simulated, and the members are trained on it here. A failed check ends the run.
A tiny run without a GPU uses the CPU and Triton's interpreter. It checks no recovery from a lack
of memory, and no learning.
"""

import copy
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import torch

from benchmarks.networks import (
    BANDS,
    DATES,
    FLOP,
    MEMBERS,
    SCALINGS,
    deviations,
    scene,
    seconds,
    trained,
    training_steps,
)
from benchmarks.sizes import TINY, sized
from tests.engines.checks import check_engine, check_gradients, fused_ensemble, reference
from xchm.engines.pytorch import TileRunner, TorchEngine
from xchm.engines.select import gpu_ensemble, trainable
from xchm.networks.inputs import standardise
from xchm.networks.registry import ARCHITECTURES

ON_CPU = TINY and not torch.cuda.is_available()
GPU = torch.device("cpu") if ON_CPU else torch.device("cuda", 0)
TILE, HALO = sized((512, 8), (16, 2))
SIDE, STEPS, MATRIX = sized((256, 150, 8192), (16, 2, 64))
KEEP = (slice(HALO, HALO + TILE),) * 2
SHAPES = [(5, 13, 70, 131), (3, 12, 33, 16), (4, 4, 9, 14), (6, 10, 1, 1), (2, 1, 1, 40)]
SHAPES = sized(SHAPES, [(2, 4, 3, 5)])


@cache
def members(architecture):
    return [trained(architecture, seed, STEPS, GPU) for seed in range(MEMBERS)]


def build(networks, scaling, device, half):
    if ON_CPU:
        return TileRunner(TorchEngine(networks, scaling, device, half), device)
    return gpu_ensemble(networks, scaling, device, half)


def ensemble(architecture, half):
    return build(copy.deepcopy(members(architecture)), SCALINGS, GPU, half)


def check():
    def fused(networks, scaling):
        return fused_ensemble(networks, scaling, GPU)

    for name in ARCHITECTURES:
        engines = {
            "exact": (lambda *model: build(*model, GPU, False), 1e-4),
            "plain half": (lambda *model: TileRunner(TorchEngine(*model, GPU, True), GPU), 0.01),
            **({} if name == "mean" else {"fused": (fused, 0.002)}),
        }
        for label, (make, limit) in engines.items():
            worst = max(check_engine(make, name, shape, limit) for shape in SHAPES)
            print(f"{name}, {label}: largest error {worst:.1e}")
        limit = 0.03 if name == "convlstm" else 1e-3
        worst = max(check_gradients(trainable, name, shape, GPU, limit) for shape in SHAPES)
        print(f"{name}, training: largest error of a gradient {worst:.1e}")

    tile, height = scene(DATES, SIDE, SIDE, seed=100)
    whole = (slice(0, SIDE),) * 2
    for name in "convlstm", "attention":
        expected = reference(members(name), tile, SCALINGS, GPU)
        error = np.abs(expected[:, 0].mean(0) - height).mean() / np.abs(height).mean()
        assert TINY or error < 0.5, f"{name} has not learnt: {error:.2f} of the mean's error"
        exact, auto = (
            deviations(ensemble(name, half)(tile, whole), expected) for half in (False, True)
        )
        tail = np.quantile(auto, 0.999)
        print(
            f"{name}, trained to {error:.2f} of the mean's error: |Δ|/σ exact at most "
            f"{exact.max():.1e}; auto mean {auto.mean():.1e}, 99.9th percentile {tail:.1e}"
        )
        assert exact.max() <= 0.001
        assert auto.mean() <= 0.02
        assert tail <= 0.15
    if not TINY:
        check_recovery()
    again = trained("convlstm", 0, STEPS, GPU).gates.weight
    assert torch.equal(again, members("convlstm")[0].gates.weight), "training is not repeatable"


def check_recovery():
    """PyTorch's cap on this process stands in for another program that has taken the memory."""
    run, (tile, _) = ensemble("convlstm", True), scene(DATES, *(TILE + 2 * HALO,) * 2, 1)
    torch.cuda.reset_peak_memory_stats()
    expected = run(tile, KEEP)
    peak, foreseen = torch.cuda.max_memory_allocated(), run.engine.bytes_needed(DATES, 528, 528)
    foreseen += tile.optical.values.nbytes
    torch.cuda.empty_cache()
    before = torch.cuda.memory_stats()["num_ooms"]
    torch.cuda.set_per_process_memory_fraction(1e9 / torch.cuda.mem_get_info()[1])
    difference = deviations(run(tile, KEEP), expected).max()
    torch.cuda.set_per_process_memory_fraction(1.0)
    failures = torch.cuda.memory_stats()["num_ooms"] - before
    print(
        f"A tile takes {peak / 1e9:.1f} GB ({foreseen / 1e9:.1f} foreseen). In "
        f"1 GB it recovers from {failures} failures, and differs by {difference:.1e} σ"
    )
    assert failures > 0
    assert difference < 0.001


def train():
    for name in ARCHITECTURES:
        for preset in "default", "paper":
            print(training_steps(name, preset, GPU, sized(5, 1)))


@cache
def our_speed(name, half):
    """From pageable host memory and back, halo included, on four threads as under Dask."""
    run = ensemble(name, half)
    tiles = [scene(DATES, *(TILE + 2 * HALO,) * 2, seed)[0] for seed in (1, 2)]
    tiles *= 16 if half and name != "mean" else 2
    with ThreadPoolExecutor(4) as pool:
        taken = seconds(lambda: list(pool.map(lambda tile: run(tile, KEEP), tiles)), GPU)
    return len(tiles) * TILE**2 / 1e4 / taken


def predict():
    matrix = torch.randn(MATRIX, MATRIX, device=GPU, dtype=torch.float16)
    ceiling = 200 * MATRIX**3 / seconds(lambda: [matrix @ matrix for _ in range(100)], GPU)
    print(f"float16 ceiling: {ceiling / 1e12:.0f} TFLOP/s, or {ceiling / FLOP / 1e4:.0f} km²/s")
    for name in ARCHITECTURES:
        auto, exact = our_speed(name, True), our_speed(name, False)
        print(f"{name}: auto {auto:.0f} km²/s, exact {exact:.1f} km²/s")


def compile_():
    """The peers get standardised input that is already on the GPU, no mask and no halo."""

    def step(network, image, hidden, cell):
        return network.step(image, None, (hidden, cell))

    def speed(step, dtype, side):
        layout = {"dtype": dtype, "memory_format": torch.channels_last}
        networks = [n.to(**layout) for n in copy.deepcopy(members("convlstm"))]
        images = standardise(scene(DATES, SIDE, SIDE, 1)[0], SCALINGS)[0].to(GPU)
        images = images.repeat(1, 1, side // SIDE, side // SIDE)
        # cuDNN's fastest kernels want a multiple of eight channels.
        images = torch.nn.functional.pad(images, (0, 0, 0, 0, 0, -BANDS % 8)).to(**layout)
        for network in networks:
            padded = torch.nn.functional.pad(network.features.weight, (0, 0, 0, 0, 0, -BANDS % 8))
            network.features.weight.data = padded.to(**layout)

        @torch.no_grad()
        def run():
            for network in networks:
                state = [torch.zeros(1, 64, side, side, device=GPU).to(**layout) for _ in "hc"]
                for image in images.split(1):
                    state = step(network, image, *state)
                network.read_out(state[1])

        return side**2 / 1e4 / seconds(run, GPU)

    torch.backends.cudnn.benchmark = True
    peers = {"eager float32": (step, torch.float32), "eager float16": (step, torch.float16)}
    for mode in "default", "max-autotune-no-cudagraphs":
        peers[f"torch.compile float16, {mode}"] = (
            torch.compile(step, mode=mode, dynamic=False, disable=ON_CPU),
            torch.float16,
        )
    ours = our_speed("convlstm", True)
    for name, peer in peers.items():
        best, side = max((speed(*peer, side), side) for side in sized((256, 512, 1024), (SIDE,)))
        print(f"{name}: {best:.0f} km²/s at {side} px; ours, {ours:.0f}, is {ours / best:.2f}×")


if __name__ == "__main__":
    parts = {"check": check, "train": train, "predict": predict, "compile": compile_}
    os.environ["XCHM_TRITON"] = "1"
    os.environ["TRITON_INTERPRET"] = str(int(ON_CPU))
    print("No GPU," if ON_CPU else torch.cuda.get_device_name(), "with PyTorch", torch.__version__)
    for part in sys.argv[1:] or parts:
        start = time.perf_counter()
        parts[part]()
        print(f"({part} took {time.perf_counter() - start:.0f} s)")
