"""Fold the input convolution into the gates.

No activation lies between the two 3×3 convolutions, so they equal one 5×5 on the bands. At
the image's edge they don't: the network pads its *features* with zeros, whereas the folded
kernel sees a ring of features computed from the padded image. `EdgeCorrection` takes that ring
out again.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional as F

from xchm.networks.convlstm import HIDDEN, ConvLSTM

_ALL, _FIRST, _LAST = slice(None), slice(0, 1), slice(2, 3)
# The gates' first taps reach the ring, which reaches the image through its last taps.
_OPPOSITE = {0: (_FIRST, _LAST), -1: (_LAST, _FIRST), None: (_ALL, _ALL)}
Place = tuple[int | None, int | None]
_RING = [place for place in product(_OPPOSITE, _OPPOSITE) if place != (None, None)]


class FoldedGates:
    """A network's gate weights in folded form. Gradients flow back to the network."""

    def __init__(self, network: ConvLSTM) -> None:
        from_features, self.recurrent = network.gates.weight.split(HIDDEN, 1)
        features = network.features
        assert features.bias is not None
        assert network.gates.bias is not None
        self._parts = from_features, features.weight, features.bias
        self.kernel, bias = self._fold(None, None)
        self.bias = bias + network.gates.bias
        self.correction = EdgeCorrection({place: self._fold(*place) for place in _RING})

    def _fold(self, row: int | None, column: int | None) -> tuple[Tensor, Tensor]:
        """Give the kernel and bias of the path through the ring beyond this row and column."""
        gates, features, bias = self._parts
        (gate_rows, rows), (gate_columns, columns) = _OPPOSITE[row], _OPPOSITE[column]
        gates = gates[:, :, gate_rows, gate_columns]
        return F.conv_transpose2d(gates, features[:, :, rows, columns]), gates.sum((2, 3)) @ bias


class EdgeCorrection:
    """The kernels and biases of the paths through the ring's four sides and four corners."""

    def __init__(self, paths: dict[Place, tuple[Tensor, Tensor]]) -> None:
        self._paths = paths

    @classmethod
    def joined(cls, corrections: Sequence[EdgeCorrection]) -> EdgeCorrection:
        """Join several, so that the gates are those of each in turn."""

        def join(place: Place, part: int) -> Tensor:
            return torch.cat([one._paths[place][part] for one in corrections])

        return cls({place: (join(place, 0), join(place, 1)) for place in _RING})

    def edges(self, rows: Tensor, columns: Tensor) -> Tensor:
        """Give what to subtract from the gates along the top, bottom, left and right edges.

        It maps the `borders` of (image, band, y, x) to (image, 2 × width + 2 × height, gate).
        """
        strips = [_along(rows[:, :, row], *self._paths[row, None]) for row in (0, -1)]
        for column in 0, -1:
            strip = _along(columns[..., column], *self._paths[None, column])
            for row in 0, -1:  # The rows have already counted the ring's corners.
                kernel, bias = self._paths[row, column]
                strip[:, row] -= F.linear(rows[:, :, row, column], kernel.flatten(1), bias)
            strips.append(strip)
        return torch.cat(strips, 1)


def borders(images: Tensor) -> tuple[Tensor, Tensor]:
    """View the first and last row, and the first and last column."""
    height, width = images.shape[-2:]
    return images[..., :: max(height - 1, 1), :], images[..., :: max(width - 1, 1)]


def _along(line: Tensor, kernel: Tensor, bias: Tensor) -> Tensor:
    windows = F.pad(line, (2, 2)).unfold(2, 5, 1).transpose(1, 2).flatten(2)
    return F.linear(windows, kernel.flatten(1), bias)
