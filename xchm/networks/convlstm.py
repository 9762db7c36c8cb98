"""The network of Alagialoglou et al. (2022), doi:10.1109/TGRS.2022.3171407."""

from __future__ import annotations

from typing import ClassVar

import torch
from torch import Tensor, nn

from xchm.networks.base import SequenceNetwork, State

HIDDEN = 64
GATES = 4 * HIDDEN


class ConvLSTM(SequenceNetwork):
    """An input convolution, a ConvLSTM cell, and a head on the last cell state.

    ``gates`` reads the features and then the hidden state, and gives the input, forget and
    output gates and the candidate, in that order. It knows the dates' order, not their days.

    >>> sum(p.numel() for p in ConvLSTM(channels=13).parameters())
    321250
    """

    receptive_radius, radius_per_date = 2, 1
    training_defaults: ClassVar = {"rate": 0.3, "epochs": 24}

    def __init__(self, channels: int, outputs: int = 2, width: int = HIDDEN) -> None:
        super().__init__()
        self.state_channels = width, width
        self.features = nn.Conv2d(channels, width, 3, padding=1)
        self.gates = nn.Conv2d(2 * width, 4 * width, 3, padding=1)
        self.head = nn.Conv2d(width, 32, 3, padding=1)
        self.output = nn.Conv2d(32, outputs, 1)

    def step(self, image: Tensor, day: Tensor, state: State) -> State:
        hidden, cell = state
        i, f, o, g = self.gates(torch.cat([self.features(image), hidden], 1)).chunk(4, 1)
        cell = f.sigmoid() * cell + i.sigmoid() * g.tanh()
        return o.sigmoid() * cell.tanh(), cell

    def read_out(self, summary: Tensor) -> Tensor:
        return self.output(self.head(summary))

    @torch.no_grad()
    def initialise(self, seed: int) -> None:
        super().initialise(seed)
        _, forget, _, _ = self.get_parameter("gates.bias").chunk(4)
        forget.fill_(1)  # The cell starts out remembering.
