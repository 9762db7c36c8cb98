"""The ConvLSTM's forward and backward pass in mixed precision, with one launch a date each.

Products are in bfloat16, whose range spares gradients any scaling. Weights, sums and the cell
state stay in float32.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight

from xchm.networks.convlstm import ConvLSTM
from xchm.networks.cuda.canvas import count_blocks, inside, on_canvas
from xchm.networks.cuda.gates import advance, retreat
from xchm.networks.dimensions import GATES, HIDDEN

# Batches are small, so blocks are too: otherwise most of the GPU would have none.
_BLOCK, _CHANNELS = (8, 8), 32


def fused_forward(network: ConvLSTM, images: Tensor, valid: Tensor, days: Tensor) -> Tensor:
    """What ``network(images, valid)`` gives, with the same gradients for its weights."""
    # Triton's interpreter, which the tests use, has no bfloat16 products.
    narrow = torch.bfloat16 if images.is_cuda else torch.float16
    stacked = images.transpose(0, 1).flatten(0, 1).contiguous(memory_format=torch.channels_last)
    with torch.autocast(images.device.type, narrow):
        features = on_canvas(network.features(stacked)).unflatten(0, (-1, len(images)))
    by_date = valid.transpose(0, 1).contiguous().view(torch.int8)
    cell = _Recurrence.apply(features, network.gates.weight, network.gates.bias, by_date)
    return network.read_out(inside(cell))


def _channels_first(canvases: Tensor) -> Tensor:
    return canvases.flatten(0, 1).permute(0, 3, 1, 2)


class _Recurrence(torch.autograd.Function):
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
            advance[(blocks * (HIDDEN // _CHANNELS),)](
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
            retreat[(blocks,)](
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
