"""The ConvLSTM ensemble in float16, with a float32 cell state: one launch per date.

Products are in bfloat16, whose range spares gradients any scaling. Weights, sums and the cell
state stay in float32.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight

from xchm.core.windows import Window, widen
from xchm.engines.cuda.fused_gates import SPILL, backward_step, forward_step
from xchm.engines.cuda.im2col import LINE, Im2Col, count_blocks, pad, padded_shape, row_taps, unpad
from xchm.engines.folding import EdgeCorrection, FoldedGates, borders
from xchm.networks.convlstm import GATES, HIDDEN, ConvLSTM
from xchm.networks.inputs import InputTile, Observations, Scalings, scalings_on, standardise

_ROWS = range(-2, 3)

# Batches are small, so blocks are too: otherwise most of the GPU would have none.
_BLOCK, _CHANNELS = (8, 8), 32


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
        self, networks: Sequence[ConvLSTM], scalings: Scalings, device: torch.device
    ) -> None:
        self.networks = [network.requires_grad_(False).to(device) for network in networks]
        self.scalings, self.tiling = scalings_on(device, scalings), TILING
        scaling = torch.tensor(scalings[0][:2], device=device)
        folds = [FoldedGates(network) for network in self.networks]
        taps = row_taps(len(scaling[0]), 2)
        self.im2col = Im2Col(taps[:LINE], LINE, scaling)
        self.weights = torch.stack([self._taps(fold) for fold in folds]).half()
        self.bias = torch.stack([fold.bias for fold in folds])
        self.correction = EdgeCorrection.joined([fold.correction for fold in folds])
        self.spill = self.spill_weights = None
        if spilt := [(band, y, x) for y, (band, _, x) in product(_ROWS, taps[LINE:])]:
            self.spill = Im2Col(spilt, SPILL.value, scaling)
            self.spill_weights = torch.stack([self.spill.weights(f.kernel) for f in folds]).half()

    def _taps(self, fold: FoldedGates) -> Tensor:
        rows = [self.im2col.weights(fold.kernel, row) for row in _ROWS]
        return torch.stack([*fold.recurrent.flatten(2).unbind(2), *rows])

    def bytes_needed(self, dates: int, height: int, width: int) -> int:
        members = len(self.networks)
        state, lines = members * HIDDEN * (2 + 2 + 4), dates * (LINE + SPILL.value) * 2
        return (state + lines) * height * width + 8 * dates * members * GATES * (height + width)

    def __call__(self, tile: InputTile, keep: Window) -> Tensor:
        cells = unpad(self._last_cells(tile, keep))
        around, inner = widen(keep, 1, tile.shape)
        pairs = zip(self.networks, cells[:, None, :, *around], strict=True)
        return torch.cat([network.read_out(cell) for network, cell in pairs])[:, :, *inner]

    def _last_cells(self, tile: InputTile, keep: Window) -> Tensor:
        pixels, masks = tile.optical.values, tile.optical.valid.view(torch.int8)
        (dates, height, width), members = masks.shape, len(self.networks)
        sides = map(Observations, borders(pixels), borders(tile.optical.valid))
        with torch.autocast(pixels.device.type, torch.float16):
            images = (
                standardise(InputTile((side,), tile.days), self.scalings)[0] for side in sides
            )
            edges = self.correction.edges(*images)
        lines = self.im2col(pixels, masks)
        spill = self.spill(pixels, masks) if self.spill else [None] * dates
        shape = members, *padded_shape(height, width, HIDDEN)
        hidden, spare = pixels.new_zeros(2, *shape, dtype=torch.float16)
        cell = pixels.new_zeros(shape, dtype=torch.float32)
        block, channels, warps, stages = self.tiling
        for date, (line, valid, spilt, edge) in enumerate(
            zip(lines, masks, spill, edges, strict=True)
        ):
            # Pixels further from the window can no longer affect it.
            rows, columns = widen(keep, dates - date, (height, width))[0]
            forward_step[(count_blocks(rows, columns, block) * members * (HIDDEN // channels),)](
                line, valid, hidden, cell, spare, cell, self.weights, self.bias,
                spilt, self.spill_weights, edge, None,
                members, height, width, rows.start, columns.start, columns.stop,
                *block, channels, pixels.is_cuda,
                num_warps=warps, num_stages=stages, enable_fp_fusion=True,
            )  # fmt: skip
            hidden, spare = spare, hidden
        return cell


def fused_forward(network: ConvLSTM, images: Tensor, valid: Tensor, days: Tensor) -> Tensor:
    """Give what the network gives, with the same gradients for its weights."""
    # Triton's interpreter, which the tests use, has no bfloat16 products.
    narrow = torch.bfloat16 if images.is_cuda else torch.float16
    stacked = images.transpose(0, 1).flatten(0, 1).contiguous(memory_format=torch.channels_last)
    with torch.autocast(images.device.type, narrow):
        features = pad(network.features(stacked)).unflatten(0, (-1, len(images)))
    by_date = valid.transpose(0, 1).contiguous().view(torch.int8)
    cell = _FusedRecurrence.apply(features, network.gates.weight, network.gates.bias, by_date)
    return network.read_out(unpad(cell))


def _channels_first(padded: Tensor) -> Tensor:
    return padded.flatten(0, 1).permute(0, 3, 1, 2)


class _FusedRecurrence(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Tensor, valid: Tensor) -> Tensor:
        dates, batch, height, width = valid.shape
        halves = weight.to(features.dtype).split(HIDDEN, 1)
        taps = torch.cat([half.flatten(2).permute(2, 0, 1) for half in halves[::-1]]).contiguous()
        hidden = features.new_zeros(dates + 1, *features.shape[1:])
        cells = torch.zeros_like(hidden, dtype=torch.float32)
        # The last stays zero: it is the gradient from the date after the last.
        activations = features.new_zeros(*hidden.shape[:-1], GATES)
        blocks = batch * count_blocks(slice(0, height), slice(0, width), _BLOCK)
        x, v, h, c, a = (part.unbind() for part in (features, valid, hidden, cells, activations))
        for t in range(dates):
            forward_step[(blocks * (HIDDEN // _CHANNELS),)](
                x[t], v[t], h[t], c[t], h[t + 1], c[t + 1], taps, bias, None, None, None, a[t],
                batch, height, width, 0, 0, width, *_BLOCK, _CHANNELS, valid.is_cuda,
                enable_fp_fusion=True,
            )  # fmt: skip
        ctx.kept = features.detach(), halves[0], taps, hidden, activations, blocks, (v, c, a)
        return c[-1].clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        features, from_features, taps, hidden, activations, blocks, (v, c, a) = ctx.kept
        del ctx.kept
        d_cell = gradients[0].clone(memory_format=torch.contiguous_format)
        d_hidden = torch.zeros_like(d_cell)
        for t in reversed(range(len(v))):
            backward_step[(blocks,)](
                a[t], a[t + 1], v[t], c[t], c[t + 1], d_hidden, d_cell, taps,
                *v[t].shape, *_BLOCK, d_cell.is_cuda, enable_fp_fusion=True,
            )  # fmt: skip
        d_gates = _channels_first(activations[:-1])
        sources = _channels_first(features), _channels_first(hidden[:-1])
        d_weight = [conv2d_weight(s, from_features.shape, d_gates, padding=1) for s in sources]
        d_features = conv2d_input(sources[0].shape, from_features, d_gates, padding=1)
        d_bias = activations.sum((0, 1, 2, 3), dtype=torch.float32)
        d_features = d_features.permute(0, 2, 3, 1).unflatten(0, features.shape[:2])
        return d_features, torch.cat(d_weight, 1).float(), d_bias, None
