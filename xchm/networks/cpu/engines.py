"""What the ConvLSTM's engines for one processor core share. Each equals the reference network.

All sweep a date over the image in strips that fit in cache, so the image can be large and
its halo a small share of it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from xchm.networks.convlstm import ConvLSTM
from xchm.networks.cpu import winograd
from xchm.networks.cpu.gates import Array
from xchm.networks.cpu.reading import make_tables, read_image
from xchm.networks.devices import true_float32
from xchm.networks.folding import Folded
from xchm.networks.scaling import Scaling
from xchm.networks.threads import one_thread
from xchm.windows import Window, widen

Read = Callable[[int], tuple[Tensor, Tensor]]
_HEAD_ROWS = 32


class ConvLSTMEnsemble:
    def __init__(
        self, networks: Sequence[ConvLSTM], scaling: Scaling, engine: type[Engine]
    ) -> None:
        self.members = [engine(network) for network in networks]
        self.tables = make_tables(scaling)

    def __call__(self, pixels: Array, days: Array, keep: Window) -> Array:
        dates = [date for date in pixels if date[0].any()]
        _, bands, height, width = pixels.shape
        image = torch.empty(height, width, bands, dtype=torch.float32)

        def read(date: int) -> tuple[Tensor, Tensor]:
            numbers = np.require(dates[date], requirements=["C", "W"])
            read_image(numbers, self.tables, image.flatten(1).numpy())
            return image.permute(2, 0, 1), torch.from_numpy(numbers[0] > 0)

        shape = len(dates), height, width
        with one_thread(), true_float32():
            return np.stack([member(read, shape, keep).numpy() for member in self.members])


class Engine(ABC):
    hidden_dtype = torch.float32

    def __init__(self, network: ConvLSTM) -> None:
        self.network = network.requires_grad_(False)
        self.folded = Folded(network)

    def __call__(self, read: Read, shape: tuple[int, int, int], keep: Window) -> Tensor:
        """Mean and log variance in ``keep``. ``read(date)`` gives an image and its mask."""
        dates, height, width = shape
        cell = torch.zeros(winograd.state_shape(1, height, width), dtype=torch.float32)
        hidden, spare = torch.zeros(2, *cell.shape, dtype=self.hidden_dtype)
        rows, columns = keep
        for date in range(dates):
            image, valid = read(date)
            # Pixels further from the window can no longer affect it.
            needed = widen(keep, dates - date, (height, width))[0]
            self._advance(image[None], valid[None].numpy(), needed, (hidden, spare, cell))
            hidden, spare = spare, hidden
        del hidden, spare
        around = cell[:, rows.start : rows.stop + 2, columns.start : columns.stop + 2]
        # In strips, as the convolution copies its input twice.
        tops = range(0, around.shape[1] - 2, _HEAD_ROWS)
        strips = (around[:, top : top + _HEAD_ROWS + 2].permute(0, 3, 1, 2) for top in tops)
        return torch.cat([self.network.read_out(strip)[0, :, 1:-1, 1:-1] for strip in strips], 1)

    @abstractmethod
    def _advance(
        self, image: Tensor, valid: Array, needed: Window, state: tuple[Tensor, ...]
    ) -> None:
        """Update the cell state in place, and write the next hidden state to the spare."""
