"""The ConvLSTM ensemble in float16, with a float32 cell state: one launch a date."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor

from xchm.networks.convlstm import ConvLSTM
from xchm.networks.cuda.canvas import canvas_shape, count_blocks, inside
from xchm.networks.cuda.gates import SPILL, advance
from xchm.networks.cuda.lines import LINE, Lines, row_taps
from xchm.networks.dimensions import GATES, HIDDEN
from xchm.networks.folding import Folded, Ring, borders
from xchm.networks.scaling import Scaling, standardise
from xchm.windows import Window, widen

_ROWS = range(-2, 3)


class Tiling(NamedTuple):
    """One program's block of pixels and of hidden channels, and how Triton runs it."""

    block: tuple[int, int]
    channels: int
    warps: int
    stages: int


# It needs 96 kB of shared memory, which every GPU from Ampere on has.
TILING = Tiling((8, 16), 32, 4, 3)


class FusedConvLSTM:
    def __init__(
        self, networks: Sequence[ConvLSTM], scaling: Scaling, device: torch.device
    ) -> None:
        self.networks = [network.requires_grad_(False).to(device) for network in networks]
        self.scaling, self.tiling = torch.tensor(scaling, device=device), TILING
        folds = [Folded(network) for network in self.networks]
        taps = row_taps(len(scaling[0]), 2)
        self.lines = Lines(taps[:LINE], LINE, self.scaling)
        self.weights = torch.stack([self._taps(fold) for fold in folds]).half()
        self.bias = torch.stack([fold.bias for fold in folds])
        self.ring = Ring.joined([fold.ring for fold in folds])
        self.spill = self.spill_weights = None
        if spilt := [(band, y, x) for y, (band, _, x) in product(_ROWS, taps[LINE:])]:
            self.spill = Lines(spilt, SPILL.value, self.scaling)
            self.spill_weights = torch.stack([self.spill.weights(f.kernel) for f in folds]).half()

    def _taps(self, fold: Folded) -> Tensor:
        rows = [self.lines.weights(fold.kernel, row) for row in _ROWS]
        return torch.stack([*fold.recurrent.flatten(2).unbind(2), *rows])

    def bytes_needed(self, dates: int, height: int, width: int) -> int:
        members = len(self.networks)
        state, lines = members * HIDDEN * (2 + 2 + 4), dates * (LINE + SPILL.value) * 2
        return (state + lines) * height * width + 8 * dates * members * GATES * (height + width)

    def __call__(self, pixels: Tensor, days: Tensor, keep: Window) -> Tensor:
        cells = inside(self._last_cells(pixels, keep))
        around, inner = widen(keep, 1, pixels.shape[2:])
        pairs = zip(self.networks, cells[:, None, :, *around], strict=True)
        return torch.cat([network.read_out(cell) for network, cell in pairs])[:, :, *inner]

    def _last_cells(self, pixels: Tensor, keep: Window) -> Tensor:
        (dates, _, height, width), members = pixels.shape, len(self.networks)
        with torch.autocast(pixels.device.type, torch.float16):
            edges = self.ring.edges(*(standardise(b, self.scaling)[0] for b in borders(pixels)))
        lines, spill = self.lines(pixels), self.spill(pixels) if self.spill else [None] * dates
        shape = members, *canvas_shape(height, width, HIDDEN)
        hidden, spare = pixels.new_zeros(2, *shape, dtype=torch.float16)
        cell = pixels.new_zeros(shape, dtype=torch.float32)
        block, channels, warps, stages = self.tiling
        for date, (line, valid, spilt, edge) in enumerate(
            zip(lines, pixels, spill, edges, strict=True)
        ):
            # Pixels further from the window can no longer affect it.
            rows, columns = widen(keep, dates - date, (height, width))[0]
            advance[(count_blocks(rows, columns, block) * members * (HIDDEN // channels),)](
                line, valid, hidden, cell, spare, cell, self.weights, self.bias,
                spilt, self.spill_weights, edge, None,
                members, height, width, rows.start, columns.start, columns.stop,
                *block, channels, pixels.is_cuda,
                num_warps=warps, num_stages=stages, enable_fp_fusion=True,
            )  # fmt: skip
            hidden, spare = spare, hidden
        return cell
