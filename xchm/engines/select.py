"""Each architecture's reference module, and the fastest ways to run and to train it.

An engine is imported when it is chosen: a processor's need Numba, and a GPU's need Triton.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xchm.core.windows import Window
from xchm.engines.devices import CPU, exclusive, one_thread, true_float32, with_fallback
from xchm.engines.pytorch import DeviceEngine, TileRunner, TorchEngine, summed_forward
from xchm.errors import warn
from xchm.networks.attention import Attention
from xchm.networks.base import Network
from xchm.networks.convlstm import ConvLSTM
from xchm.networks.inputs import Scaling
from xchm.networks.mean import Mean

NETWORKS: dict[str, type[Network]] = {
    kind.architecture: kind for kind in (ConvLSTM, Attention, Mean)
}
# From int16 pixels (date, band, y, x) and their days of the year to
# (member, mean or log variance, y, x) in a window.
Ensemble = Callable[[np.ndarray, np.ndarray, Window], np.ndarray]


def build_ensemble(
    networks: Sequence[Any], scaling: Scaling, device: torch.device, half: bool
) -> Ensemble:
    """``half`` allows 16-bit arithmetic; a processor uses it only where that is faster."""
    if device.type == "cuda":
        return GuardedEnsemble(networks, scaling, device, half)
    with one_thread(), true_float32():
        if isinstance(networks[0], ConvLSTM):
            from xchm.engines.cpu.recurrence import ConvLSTMEnsemble, WinogradEngine, fastest_engine

            kind = fastest_engine(len(scaling[0])) if half else WinogradEngine
            return ConvLSTMEnsemble(networks, scaling, kind)
        if isinstance(networks[0], Attention):
            from xchm.engines.cpu.pooling import AttentionEnsemble

            return AttentionEnsemble(networks, scaling)
        return TileRunner(TorchEngine(networks, scaling, device, half=False), device)


def gpu_ensemble(
    networks: Sequence[Any], scaling: Scaling, device: torch.device, half: bool
) -> TileRunner:
    fused = half and not isinstance(networks[0], Mean) and runs_triton(device)
    with one_thread(), exclusive(device):
        engine = fused_engine if fused else partial(TorchEngine, half=half)
        return TileRunner(engine(networks, scaling, device), device)


class GuardedEnsemble:
    """Runs on a GPU, and on the CPU once that GPU has failed."""

    def __init__(
        self, networks: Sequence[Any], scaling: Scaling, device: torch.device, half: bool
    ) -> None:
        # Weights can't be fetched back from a GPU that has failed.
        self._kind, self._weights = type(networks[0]), [n.weights() for n in networks]
        self._scaling, self._device, self._half = scaling, device, half
        self._ensembles: dict[torch.device, Ensemble] = {}
        self._building = threading.Lock()

    def __call__(self, pixels: np.ndarray, days: np.ndarray, keep: Window) -> np.ndarray:
        return with_fallback(
            self._device,
            lambda device: self._on(device)(pixels, days, keep),
            lambda outputs: bool(np.isfinite(outputs).all()),
        )

    def _on(self, device: torch.device) -> Ensemble:
        with self._building:
            if device not in self._ensembles:
                build = build_ensemble if device.type == "cpu" else gpu_ensemble
                networks = [self._kind.from_weights(weights) for weights in self._weights]
                self._ensembles[device] = build(networks, self._scaling, device, self._half)
            return self._ensembles[device]


def fused_engine(networks: Sequence[Any], scaling: Scaling, device: torch.device) -> DeviceEngine:
    from xchm.engines.cuda.fused_attention import FusedAttention
    from xchm.engines.cuda.fused_convlstm import FusedConvLSTM

    kind = FusedConvLSTM if isinstance(networks[0], ConvLSTM) else FusedAttention
    return kind(networks, scaling, device)


def rounding_ensembles(networks: Sequence[Any], scaling: Scaling) -> list[Ensemble]:
    """The kinds of arithmetic that ``half`` may mean, or coarser ones, run on the processor."""
    if isinstance(networks[0], ConvLSTM):
        from xchm.engines.cpu.recurrence import ROUNDING_ENGINES, ConvLSTMEnsemble

        return [ConvLSTMEnsemble(networks, scaling, kind) for kind in ROUNDING_ENGINES]
    return [TileRunner(TorchEngine(networks, scaling, CPU, half=True), CPU)]


def trainable(network: Network) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """What calling the network gives, with the same gradients."""
    device = network.output.weight.device
    if isinstance(network, ConvLSTM):
        if device.type == "cpu":
            from xchm.engines.cpu.recurrence import WinogradForward

            return WinogradForward(network)
        if runs_triton(device):
            from xchm.engines.cuda.fused_convlstm import fused_forward

            return partial(fused_forward, network)
        return network
    if device.type == "cuda":
        return partial(summed_forward, network)
    if isinstance(network, Attention):
        from xchm.engines.cpu.pooling import pooled_forward

        return partial(pooled_forward, network)
    return network


@cache
def runs_triton(device: torch.device) -> bool:
    """The kernels are for NVIDIA's GPUs from Ampere on. Triton itself needs a C compiler."""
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
