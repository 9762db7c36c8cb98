"""The order-blind baseline of Alagialoglou et al. (2022): features averaged over the dates."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from xchm.networks.base import Network, State
from xchm.networks.registry import FEATURES


class Mean(Network):
    """An encoder–decoder with skip connections on each date, and a linear layer on their mean.

    Its coarser levels dilate their kernels rather than drop pixels, which would make the map
    depend on where a tile starts.
    """

    architecture = "mean"
    state_channels = (FEATURES + 1,)
    down: nn.Conv2d
    bottom: nn.Conv2d
    up: nn.Conv2d
    top: nn.Conv2d

    def step(self, image: Tensor, day: Tensor, state: State) -> State:
        fine = self.features(image).relu()
        coarse = self.down(fine).relu()
        coarse = self.up(coarse + self.bottom(coarse).relu()).relu()
        fine = self.top(fine + coarse).relu()
        return (state[0] + torch.cat([fine, torch.ones_like(fine[:, :1])], 1),)

    def read_out(self, summary: Tensor) -> Tensor:
        return self.output(summary[:, :-1] / summary[:, -1:].clamp(min=1))
