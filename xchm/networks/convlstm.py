"""The reference network of Alagialoglou et al. (2022), doi:10.1109/TGRS.2022.3171407."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor, nn

from xchm.networks.base import Network, State
from xchm.networks.registry import HIDDEN


class ConvLSTM(Network):
    """An input convolution, a ConvLSTM cell, and a head on the last cell state.

    ``gates`` reads the features and then the hidden state, and gives the input, forget and
    output gates and the candidate, in that order. It knows the dates' order, not their days.

    >>> sum(p.numel() for p in ConvLSTM(bands=13).parameters())
    321250
    """

    architecture = "convlstm"
    state_channels = HIDDEN, HIDDEN
    gates: nn.Conv2d
    head: nn.Conv2d

    def step(self, image: Tensor, day: Tensor, state: State) -> State:
        hidden, cell = state
        i, f, o, g = self.gates(torch.cat([self.features(image), hidden], 1)).chunk(4, 1)
        cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
        return o.sigmoid() * cell.tanh(), cell

    def read_out(self, summary: Tensor) -> Tensor:
        return self.output(self.head(summary))

    @classmethod
    def starting_weights(cls, bands: int, seed: int) -> dict[str, np.ndarray]:
        weights = super().starting_weights(bands, seed)
        weights["gates.bias"][HIDDEN : 2 * HIDDEN] = 1  # Start out remembering.
        return weights
