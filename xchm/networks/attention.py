"""Our light network: features a date, pooled by attention, and one convolution for context."""

from __future__ import annotations

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from xchm.networks.base import Network, State
from xchm.networks.registry import FEATURES, HARMONICS

# With bounded scores, a softmax over dates is a running sum.
SCORE_LIMIT = 15.0
LEAST_WEIGHT = 1e-12
LEAST_VARIANCE = 0.01


class Attention(Network):
    """Each feature has its own weights over the dates, and gives its mean and deviation."""

    architecture = "attention"
    state_channels = (3 * FEATURES,)
    season: nn.Conv2d
    scores: nn.Conv2d
    mix: nn.Conv2d
    context: nn.Conv2d

    def step(self, image: Tensor, day: Tensor, state: State) -> State:
        features = F.silu(self.features(image) + self.day_code(day)).to(state[0].dtype)
        weights = self.scores(features).to(features.dtype).clamp(-SCORE_LIMIT, SCORE_LIMIT).exp()
        return (state[0] + torch.cat([weights, weights * features, weights * features**2], 1),)

    def day_code(self, days: Tensor) -> Tensor:
        """What is added to the features, (day, feature, 1, 1)."""
        angles = days[:, None] * (2 * math.pi / 365) * torch.arange(1, HARMONICS + 1).to(days)
        return self.season(torch.cat([angles.sin(), angles.cos()], 1)[..., None, None])

    def day_biases(self, days: Tensor) -> Tensor:
        """The code with the features' own bias, (day, feature)."""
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
