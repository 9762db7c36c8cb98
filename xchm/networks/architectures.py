"""Each architecture's reference module, and the fastest ways to run and to train it.

An engine is imported when it is chosen: a processor's need Numba, and a GPU's need Triton.
"""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from xchm.networks.attention import Attention
from xchm.networks.convlstm import ConvLSTM
from xchm.networks.devices import exclusive
from xchm.networks.feeding import Engine, Feeder
from xchm.networks.mean import Mean
from xchm.networks.network import Network
from xchm.networks.plain import Plain, summed_forward
from xchm.networks.scaling import Scaling
from xchm.networks.threads import one_thread
from xchm.windows import Window

NETWORKS: dict[str, type[Network]] = {
    kind.architecture: kind for kind in (ConvLSTM, Attention, Mean)
}
# From int16 pixels (date, band, y, x) and their days of the year to
# (member, mean or log variance, y, x) in a window.
Ensemble = Callable[[np.ndarray, np.ndarray, Window], np.ndarray]
_CPU = torch.device("cpu")


def build_ensemble(
    networks: Sequence[Any], scaling: Scaling, device: torch.device, half: bool
) -> Ensemble:
    """``half`` allows 16-bit arithmetic; a processor uses it only where that is faster."""
    with one_thread():
        if device.type == "cuda":
            fused = half and not isinstance(networks[0], Mean) and runs_triton(device)
            with exclusive(device):
                engine = fused_engine if fused else partial(Plain, half=half)
                return Feeder(engine(networks, scaling, device), device)
        if isinstance(networks[0], ConvLSTM):
            from xchm.networks.cpu.choice import WinogradEngine, fastest_engine
            from xchm.networks.cpu.engines import ConvLSTMEnsemble

            kind = fastest_engine(len(scaling[0])) if half else WinogradEngine
            return ConvLSTMEnsemble(networks, scaling, kind)
        if isinstance(networks[0], Attention):
            from xchm.networks.cpu.attention import AttentionEnsemble

            return AttentionEnsemble(networks, scaling)
        return Feeder(Plain(networks, scaling, device, half=False), device)


def fused_engine(networks: Sequence[Any], scaling: Scaling, device: torch.device) -> Engine:
    from xchm.networks.cuda.attention import FusedAttention
    from xchm.networks.cuda.convlstm import FusedConvLSTM

    kind = FusedConvLSTM if isinstance(networks[0], ConvLSTM) else FusedAttention
    return kind(networks, scaling, device)


def rounding_ensembles(networks: Sequence[Any], scaling: Scaling) -> list[Ensemble]:
    """The kinds of arithmetic that ``half`` may mean, or coarser ones, run on the processor."""
    if isinstance(networks[0], ConvLSTM):
        from xchm.networks.cpu.choice import ROUNDING_ENGINES
        from xchm.networks.cpu.engines import ConvLSTMEnsemble

        return [ConvLSTMEnsemble(networks, scaling, kind) for kind in ROUNDING_ENGINES]
    return [Feeder(Plain(networks, scaling, _CPU, half=True), _CPU)]


def trainable(network: Network) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """What calling the network gives, with the same gradients."""
    device = network.output.weight.device
    if isinstance(network, ConvLSTM):
        if device.type == "cpu":
            from xchm.networks.cpu.training import Trainer

            return Trainer(network)
        if runs_triton(device):
            from xchm.networks.cuda.training import fused_forward

            return partial(fused_forward, network)
        return network
    if device.type == "cuda":
        return partial(summed_forward, network)
    if isinstance(network, Attention):
        from xchm.networks.cpu.pooling import pooled_forward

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
        warnings.warn(
            f"The GPU runs several times slower than it could, as Triton does not start: {error}. "
            "Install triton, a C compiler and Python's headers.",
            stacklevel=2,
        )
        return False
    return True
