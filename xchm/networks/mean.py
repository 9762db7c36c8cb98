"""The order-blind baseline of Alagialoglou et al. (2022): features averaged over the dates."""

from __future__ import annotations

from typing import ClassVar

import torch
from torch import Tensor, nn

from xchm.networks.base import SequenceNetwork, State


class Mean(SequenceNetwork):
    """An encoder–decoder with skip connections on each date, and a linear layer on their mean.

    Its coarser levels dilate their kernels rather than drop pixels, which would make the map
    depend on where a tile starts.
    """

    receptive_radius = 10
    training_defaults: ClassVar = {"epochs": 15, "thinned": 0.35, "shifted": 0.0}

    def __init__(self, channels: int, outputs: int = 2, width: int = 32) -> None:
        super().__init__()
        self.state_channels = (width + 1,)
        self.features = nn.Conv2d(channels, width, 3, padding=1)
        self.down = nn.Conv2d(width, width, 3, padding=2, dilation=2)
        self.bottom = nn.Conv2d(width, width, 3, padding=4, dilation=4)
        self.up = nn.Conv2d(width, width, 3, padding=2, dilation=2)
        self.top = nn.Conv2d(width, width, 3, padding=1)
        self.output = nn.Conv2d(width, outputs, 1)

    def step(self, image: Tensor, day: Tensor, state: State) -> State:
        fine = self.features(image).relu()
        coarse = self.down(fine).relu()
        coarse = self.up(coarse + self.bottom(coarse).relu()).relu()
        fine = self.top(fine + coarse).relu()
        return (state[0] + torch.cat([fine, torch.ones_like(fine[:, :1])], 1),)

    def read_out(self, summary: Tensor) -> Tensor:
        return self.output(summary[:, :-1] / summary[:, -1:].clamp(min=1))
