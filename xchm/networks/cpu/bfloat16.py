"""The engine for processors that multiply bfloat16 much faster than anything else."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from xchm.networks.convlstm import ConvLSTM
from xchm.networks.cpu.engines import Engine
from xchm.networks.cpu.gates import Array, update_rows
from xchm.networks.folding import borders
from xchm.windows import Window

_STRIP_PIXELS = 2048


class BFloat16Engine(Engine):
    """oneDNN's convolutions in bfloat16; the gates and the cell state stay in float32.

    Without the instructions it rounds at the same places but multiplies in float32, so that
    `fit` can measure on any machine what a model tolerates.
    """

    hidden_dtype = torch.bfloat16

    def __init__(self, network: ConvLSTM) -> None:
        super().__init__(network)
        self.arithmetic = torch.bfloat16 if has_bfloat16() else torch.float32
        self.kernels = [
            weight.bfloat16().to(self.arithmetic).contiguous(memory_format=torch.channels_last)
            for weight in (self.folded.kernel, self.folded.recurrent)
        ]

    def _advance(
        self, image: Tensor, valid: Array, needed: Window, state: tuple[Tensor, ...]
    ) -> None:
        hidden, spare, cell = state
        width = image.shape[3]
        padded = F.pad(image.bfloat16().permute(0, 2, 3, 1), (0, 0, 2, 2, 2, 2)).contiguous()
        bias, edges = self.folded.bias.numpy(), self.folded.ring.edges(*borders(image)).numpy()
        before, after = (_bits(hidden), cell.numpy()), (_bits(spare), cell.numpy())
        step = max(_STRIP_PIXELS // width, 1)
        for top in range(needed[0].start, needed[0].stop, step):
            bottom = min(top + step, needed[0].stop)
            terms = (
                self._convolve(padded[:, top : bottom + 4], self.kernels[0]),
                self._convolve(hidden[:, top : bottom + 2, : width + 2], self.kernels[1]),
            )
            update_rows(terms, bias, top, valid, edges, before, after)

    def _convolve(self, strip: Tensor, weight: Tensor) -> Array:
        result = F.conv2d(strip.permute(0, 3, 1, 2).to(self.arithmetic), weight)
        return _bits(result.bfloat16()[0].permute(1, 2, 0).contiguous())


def _bits(values: Tensor) -> Array:
    return values.view(torch.uint16).numpy()


def has_bfloat16() -> bool:
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()
