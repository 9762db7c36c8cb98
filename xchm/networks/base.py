"""What every architecture is: a state that takes in one date after another, and a read-out."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import ClassVar, Self

import numpy as np
import torch
from torch import Tensor, nn

from xchm.networks.registry import convolutions, weight_shapes

State = tuple[Tensor, ...]
# An image (batch, band, y, x), where it is valid (batch, y, x), and its day of the year (batch).
Date = tuple[Tensor, Tensor, Tensor]


class Network(nn.Module):
    """A subclass names its row of `convolutions`, and gives `step` and `read_out`."""

    architecture: ClassVar[str]
    state_channels: ClassVar[tuple[int, ...]]
    features: nn.Conv2d
    output: nn.Conv2d

    def __init__(self, bands: int) -> None:
        super().__init__()
        for name, layer in convolutions(self.architecture, bands).items():
            inputs, outputs, width, dilation, bias = layer
            padding = width // 2 * dilation
            self.add_module(name, nn.Conv2d(inputs, outputs, width, 1, padding, dilation, 1, bias))

    def step(self, image: Tensor, day: Tensor, state: State) -> State:
        raise NotImplementedError

    def read_out(self, summary: Tensor) -> Tensor:
        """From the last part of the state to the mean and the log variance."""
        raise NotImplementedError

    def forward(
        self, images: Tensor, valid: Tensor | None = None, days: Tensor | None = None
    ) -> Tensor:
        """Map (batch, date, band, y, x) to mean and log variance, (batch, 2, y, x).

        Where ``valid`` (batch, date, y, x) is false, a pixel keeps its state. ``days``
        (batch, date) are days of the year, by default spread evenly over it.
        """
        batch, dates = images.shape[:2]
        if valid is None:
            valid = torch.ones_like(images[:, :, 0], dtype=torch.bool)
        if days is None:
            days = ((torch.arange(dates).to(images) + 0.5) * 365 / dates).expand(batch, -1)
        series = zip(images.unbind(1), valid.unbind(1), days.unbind(1), strict=True)
        return self.read_out(self.summarise(series))

    def summarise(self, series: Iterable[Date]) -> Tensor:
        state: State = ()
        for image, valid, day in series:
            if not state:
                blank = image.new_zeros(*valid.shape, sum(self.state_channels)).permute(0, 3, 1, 2)
                state = blank.split(list(self.state_channels), 1)
            pairs = zip(self.step(image, day, state), state, strict=True)
            state = tuple(new.where(valid[:, None], old) for new, old in pairs)
        return state[-1]

    @classmethod
    def starting_weights(cls, bands: int, seed: int) -> dict[str, np.ndarray]:
        """They neither use nor disturb PyTorch's global generator."""
        generator, weights = np.random.default_rng(seed), {}
        for name, shape in weight_shapes(cls.architecture, bands).items():
            bound = (0.1 if name == "output.weight" else 1.0) / np.prod(shape[1:]) ** 0.5
            values = generator.uniform(-bound, bound, shape) if shape[1:] else np.zeros(shape)
            weights[name] = values.astype(np.float32)
        return weights

    @classmethod
    def from_seed(cls, bands: int, seed: int) -> Self:
        return cls.from_weights(cls.starting_weights(bands, seed))

    @classmethod
    def from_weights(cls, weights: Mapping[str, np.ndarray]) -> Self:
        with torch.device("meta"):
            network = cls(weights["features.weight"].shape[1])
        state = {name: torch.tensor(value, dtype=torch.float32) for name, value in weights.items()}
        network.load_state_dict(state, assign=True)
        return network

    def weights(self) -> dict[str, np.ndarray]:
        """Copies."""
        state = self.state_dict().items()
        return {name: np.array(value.cpu().numpy(), order="C") for name, value in state}
