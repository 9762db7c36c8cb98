"""What all networks share, and the base class of those that read one date after another."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

State = tuple[Tensor, ...]
# An image (batch, channel, y, x), where it is valid (batch, y, x), and its day of the year (batch).
Date = tuple[Tensor, Tensor, Tensor]

_seeding = threading.RLock()


class SequenceNetwork(nn.Module):
    """A state that takes in one date after another, and a read-out of its last part.

    A subclass gives `step` and `read_out`. Engines can then run it in memory that does not grow
    with the number of dates.
    """

    state_channels: tuple[int, ...]
    features: nn.Conv2d
    output: nn.Conv2d

    def step(self, image: Tensor, day: Tensor, state: State) -> State:
        raise NotImplementedError

    def read_out(self, summary: Tensor) -> Tensor:
        """Turn the last part of the state into each target's mean and log variance."""
        raise NotImplementedError

    def forward(
        self, images: Tensor, valid: Tensor | None = None, days: Tensor | None = None
    ) -> Tensor:
        """Map (batch, date, channel, y, x) to means and log variances, (batch, output, y, x).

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
        """Take in all dates, and give the last part of the state."""
        state: State = ()
        for image, valid, day in series:
            if not state:
                blank = image.new_zeros(*valid.shape, sum(self.state_channels)).permute(0, 3, 1, 2)
                state = blank.split(list(self.state_channels), 1)
            pairs = zip(self.step(image, day, state), state, strict=True)
            state = tuple(new.where(valid[:, None], old) for new, old in pairs)
        return state[-1]

    @torch.no_grad()
    def initialise(self, seed: int) -> None:
        """Draw starting weights from NumPy, so that they are the same in every PyTorch."""
        generator = np.random.default_rng(seed)
        for name, layer in self.named_modules():
            if isinstance(layer, nn.Conv2d):
                bound = (0.1 if name == "output" else 1.0) / layer.weight[0].numel() ** 0.5
                values = generator.uniform(-bound, bound, layer.weight.shape)
                layer.weight.copy_(torch.from_numpy(values))
                if layer.bias is not None:
                    layer.bias.zero_()


def receptive_radius(network: Any, dates: int) -> int:
    """Say from how many pixels away the input can change an output."""
    return network.receptive_radius + getattr(network, "radius_per_date", 0) * dates


def weights_of(network: nn.Module) -> dict[str, np.ndarray]:
    """Copy a network's weights and buffers."""
    state = network.state_dict().items()
    return {name: np.array(value.cpu().numpy(), order="C") for name, value in state}


def load_weights[N: nn.Module](network: N, weights: Mapping[str, np.ndarray]) -> N:
    """Give the network copies of these weights, which must be all of its own."""
    network.load_state_dict({name: torch.tensor(value) for name, value in weights.items()})
    return network


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed PyTorch's global generator, from which new layers draw, and restore it afterwards."""
    with _seeding, torch.random.fork_rng([]), torch.device("cpu"):
        torch.default_generator.manual_seed(seed)
        yield
