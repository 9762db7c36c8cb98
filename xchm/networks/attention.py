"""Our light network: each date's features, pooled by attention, and a convolution for context."""

from __future__ import annotations

import math
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from xchm.networks.base import SequenceNetwork, State

FEATURES = 32
_HARMONICS = 2
# With bounded scores, a softmax over dates is a running sum.
SCORE_LIMIT = 15.0
LEAST_WEIGHT = 1e-12
LEAST_VARIANCE = 0.01


class Attention(SequenceNetwork):
    """Each feature has its own weights over the dates, and gives its mean and deviation."""

    receptive_radius = 2
    training_defaults: ClassVar = {"rate": 1.0, "epochs": 50, "thinned": 0.85}

    def __init__(self, channels: int, outputs: int = 2, width: int = FEATURES) -> None:
        super().__init__()
        self.state_channels = (3 * width,)
        self.features = nn.Conv2d(channels, width, 3, padding=1)
        self.season = nn.Conv2d(2 * _HARMONICS, width, 1, bias=False)
        self.scores = nn.Conv2d(width, width, 1, bias=False)
        self.mix = nn.Conv2d(2 * width, 2 * width, 1)
        self.context = nn.Conv2d(2 * width, 2 * width, 3, padding=1)
        self.output = nn.Conv2d(2 * width, outputs, 1)

    def step(self, image: Tensor, day: Tensor, state: State) -> State:
        features = F.silu(self.features(image) + self.day_code(day)).to(state[0].dtype)
        weights = self.scores(features).to(features.dtype).clamp(-SCORE_LIMIT, SCORE_LIMIT).exp()
        return (state[0] + torch.cat([weights, weights * features, weights * features**2], 1),)

    def day_code(self, days: Tensor) -> Tensor:
        """Encode each day as a term that is added to the features, (day, feature, 1, 1)."""
        angles = days[:, None] * (2 * math.pi / 365) * torch.arange(1, _HARMONICS + 1).to(days)
        return self.season(torch.cat([angles.sin(), angles.cos()], 1)[..., None, None])

    def day_biases(self, days: Tensor) -> Tensor:
        """Add the features' own bias to each day's code, giving (day, feature)."""
        assert self.features.bias is not None
        return self.day_code(days)[..., 0, 0] + self.features.bias

    def read_out(self, summary: Tensor) -> Tensor:
        total, first, second = summary.chunk(3, 1)
        mean = first / (total + LEAST_WEIGHT)
        variance = second / (total + LEAST_WEIGHT) - mean**2
        return self.head(torch.cat([mean, (variance.clamp(min=0) + LEAST_VARIANCE).sqrt()], 1))

    def head(self, pooled: Tensor) -> Tensor:
        mixed = F.silu(self.mix(pooled))
        return self.output(mixed + F.silu(self.context(mixed)))
