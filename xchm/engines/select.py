"""Choose the fastest way to run and to train a network on a device.

A fast engine is registered for one exact class, because a subclass may compute something else.
Whatever no engine supports runs in plain PyTorch. An engine is imported only when it is chosen:
those for processors need Numba, and those for GPUs need Triton.
"""

from __future__ import annotations

import copy
import os
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from pkgutil import resolve_name
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from xchm.core.windows import Window
from xchm.engines.devices import CPU, exclusive, one_thread, true_float32, with_fallback
from xchm.engines.pytorch import TileRunner, TorchEngine
from xchm.errors import warn
from xchm.networks.attention import FEATURES, Attention
from xchm.networks.convlstm import HIDDEN, ConvLSTM
from xchm.networks.inputs import InputTile, Scalings, is_reflectance
from xchm.networks.mean import Mean

# It maps a tile, and gives (member, output, y, x) in a window of it.
Ensemble = Callable[[InputTile, Window], np.ndarray]
Backend = Literal["cpu", "cuda", "triton"]


class FastEngine(NamedTuple):
    """An engine's ``path`` in this package, and the models that it supports.

    ``width`` is the number of features that its kernels are written for. With ``most_bands``, it
    reads only one group, of up to so many bands of reflectance.
    """

    path: str
    width: int | None = None
    most_bands: int | None = None

    def supports(self, network: Any, scalings: Scalings) -> bool:
        if self.width not in (None, network.features.out_channels):
            return False
        if self.most_bands is None:
            return True
        return is_reflectance(scalings) and len(scalings[0].mean) <= self.most_bands


Engines = dict[tuple[type, Backend], FastEngine]

# Each is built from the members and the scalings, and from ``half`` or, for Triton, the device.
PREDICTION_ENGINES: Engines = {
    (ConvLSTM, "cpu"): FastEngine("cpu.recurrence:ConvLSTMEnsemble", HIDDEN),
    (ConvLSTM, "triton"): FastEngine("cuda.fused_convlstm:FusedConvLSTM", HIDDEN, 13),
    (Attention, "cpu"): FastEngine("cpu.pooling:AttentionEnsemble", FEATURES, 64),
    (Attention, "triton"): FastEngine("cuda.fused_attention:FusedAttention", FEATURES, 21),
}
# Each is called with the network and then with the network's own arguments.
TRAINING_ENGINES: Engines = {
    (ConvLSTM, "cpu"): FastEngine("cpu.recurrence:winograd_forward", HIDDEN),
    (ConvLSTM, "triton"): FastEngine("cuda.fused_convlstm:fused_forward", HIDDEN),
    (Attention, "cpu"): FastEngine("cpu.pooling:pooled_forward", FEATURES),
    (Attention, "cuda"): FastEngine("pytorch:summed_forward"),
    (Mean, "cuda"): FastEngine("pytorch:summed_forward"),
}


def build_ensemble(
    networks: Sequence[nn.Module], scalings: Scalings, device: torch.device, half: bool
) -> Ensemble:
    """``half`` allows 16-bit arithmetic. A processor uses it only where that is faster."""
    if device.type == "cuda":
        return _with_cpu_fallback(networks, scalings, device, half)
    with one_thread(), true_float32():
        if engine := find_engine(PREDICTION_ENGINES, networks[0], "cpu", scalings):
            return engine(networks, scalings, half)
        return TileRunner(TorchEngine(networks, scalings, device, half=False), device)


def gpu_ensemble(
    networks: Sequence[nn.Module], scalings: Scalings, device: torch.device, half: bool
) -> TileRunner:
    fused = None
    if half and runs_triton(device):
        fused = find_engine(PREDICTION_ENGINES, networks[0], "triton", scalings)
    with one_thread(), exclusive(device):
        engine = fused or partial(TorchEngine, half=half)
        return TileRunner(engine(networks, scalings, device), device)


def rounding_ensembles(networks: Sequence[nn.Module], scalings: Scalings) -> list[Ensemble]:
    """Run what ``half`` may mean, a GPU's arithmetic and a processor's, on the processor."""
    float16 = TileRunner(TorchEngine(networks, scalings, CPU, half=True), CPU)
    return [float16, build_ensemble(copy.deepcopy(networks), scalings, CPU, half=True)]


def trainable(network: nn.Module) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """Give a function that equals the network, and has the same gradients."""
    device = next(network.parameters()).device
    backends: list[Backend] = ["cpu"]
    if device.type == "cuda":
        backends = ["triton", "cuda"] if runs_triton(device) else ["cuda"]
    for backend in backends:
        if forward := find_engine(TRAINING_ENGINES, network, backend):
            return partial(forward, network)
    return network


def find_engine(
    engines: Engines, network: nn.Module, backend: Backend, scalings: Scalings = ()
) -> Any:
    """Import the engine that supports this network and its inputs, or give None."""
    engine = engines.get((type(network), backend))
    if engine and engine.supports(network, scalings):
        return resolve_name(f"xchm.engines.{engine.path}")
    return None


def _with_cpu_fallback(
    networks: Sequence[nn.Module], scalings: Scalings, gpu: torch.device, half: bool
) -> Ensemble:
    """Run on a GPU, and on the CPU once that GPU has failed."""
    # Weights can't be fetched back from a GPU that has failed, so each device gets copies.
    originals, building = [copy.deepcopy(network).cpu() for network in networks], threading.Lock()

    @cache
    def build(device: torch.device) -> Ensemble:
        builder = build_ensemble if device.type == "cpu" else gpu_ensemble
        return builder(copy.deepcopy(originals), scalings, device, half)

    def run(tile: InputTile, keep: Window, device: torch.device) -> np.ndarray:
        with building:
            ensemble = build(device)
        return ensemble(tile, keep)

    return lambda *call: with_fallback(gpu, partial(run, *call), lambda a: np.isfinite(a).all())


@cache
def runs_triton(device: torch.device) -> bool:
    """Say whether our kernels can run. They need NVIDIA's Ampere or later, and a C compiler."""
    if os.environ.get("XCHM_TRITON") != "1":  # They have not run on a GPU.
        return False
    if torch.version.hip or torch.cuda.get_device_capability(device) < (8, 0):
        return False
    try:
        from triton.runtime import driver

        driver.active.get_current_target()
    except Exception as error:
        warn(
            f"The GPU runs several times slower than it could, as Triton does not start: {error}. "
            "Install triton, a C compiler and Python's headers."
        )
        return False
    return True
