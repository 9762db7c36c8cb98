"""The ConvLSTM's forward and backward pass for training, on the Winograd kernels."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from xchm.networks.convlstm import ConvLSTM
from xchm.networks.cpu import winograd
from xchm.networks.cpu.matmul import depths, matmul, pack
from xchm.networks.cpu.winograd import PATCH, STRIP
from xchm.networks.dimensions import GATES, HIDDEN
from xchm.networks.folding import Folded, borders


class Trainer:
    """Gives what ``network(images, valid)`` gives, with the same gradients for its weights.

    It keeps its buffers from call to call, so each backward pass must come before the next call.
    """

    def __init__(self, network: ConvLSTM) -> None:
        self.network = network
        self._buffers: dict[str, Tensor] = {}

    def __call__(self, images: Tensor, valid: Tensor, days: Tensor | None = None) -> Tensor:
        folded = Folded(self.network)
        images, valid = images.transpose(0, 1), valid.transpose(0, 1).contiguous()
        edges = folded.ring.edges(*borders(images.flatten(0, 1))).unflatten(0, images.shape[:2])
        weights = winograd.weight_spectra(folded)
        cell = _Recurrence.apply(weights, folded.bias, edges, images, valid.numpy(), self)
        return self.network.read_out(cell)

    def buffer(self, name: str, *shape: int) -> np.ndarray:
        """Fresh memory costs a page fault every 4 kB, which is dearer than the gates."""
        size = int(np.prod(shape))
        if name not in self._buffers or len(self._buffers[name]) < size:
            self._buffers[name] = torch.empty(size, dtype=torch.float32)
        return self._buffers[name][:size].view(shape).numpy()


def _strips(patches: np.ndarray) -> list[slice]:
    return [slice(start, start + STRIP) for start in range(0, len(patches), STRIP)]


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        weights: Tensor,
        bias: Tensor,
        edges: Tensor,
        images: Tensor,
        valid: np.ndarray,
        trainer: Trainer,
    ) -> Tensor:
        dates, batch, height, width = valid.shape
        patches = winograd.patches_in(batch, slice(0, height), slice(0, width))
        strips = _strips(patches)
        shape = winograd.state_shape(batch, height, width)
        hidden, cells = (
            trainer.buffer("hidden", 2, *shape),
            trainer.buffer("cells", dates + 1, *shape),
        )
        hidden[:] = cells[0] = 0
        spectrum = winograd.spectrum_shape(STRIP, weights.shape[1])
        spectra = trainer.buffer("spectra", dates, len(strips), *spectrum)
        products = trainer.buffer("products", *winograd.spectrum_shape(STRIP, GATES))
        activations = trainer.buffer("activations", dates, len(patches), PATCH * PATCH, GATES)
        packed, padded = pack(weights), winograd.pad_images(images).numpy()
        depth = depths(packed)
        offsets, ring = bias.detach().numpy(), edges.detach().numpy()
        for t in range(dates):
            state = (hidden[t % 2], cells[t]), (hidden[1 - t % 2], cells[t + 1])
            for strip, spectrum in zip(strips, spectra[t], strict=True):
                some = patches[strip]
                winograd.analyse(padded[t], hidden[t % 2], some, spectrum)
                matmul(spectrum, packed, depth, None, products, len(some))
                kept = activations[t, strip]
                winograd.synthesise(products, offsets, some, valid[t], ring[t], state, kept)
        ctx.kept = weights.detach(), edges.shape, valid, patches, cells, spectra, activations
        ctx.trainer = trainer
        return torch.tensor(cells[-1, :, 1 : height + 1, 1 : width + 1]).permute(0, 3, 1, 2)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        weights, edges_shape, valid, patches, cells, spectra, activations = ctx.kept
        dates, _, height, width = valid.shape
        d_hidden, d_earlier, d_cell = np.zeros((3, *cells.shape[1:]), np.float32)
        d_cell[:, 1 : height + 1, 1 : width + 1] = gradients[0].permute(0, 2, 3, 1).numpy()
        d_weights, d_bias = torch.zeros_like(weights), weights.new_zeros(GATES)
        d_edges = np.zeros(edges_shape, np.float32)
        d_products = ctx.trainer.buffer("products", *winograd.spectrum_shape(STRIP, GATES))
        d_spectrum = ctx.trainer.buffer("d_spectrum", *winograd.spectrum_shape(STRIP, HIDDEN))
        recurrent = pack(weights[:, :HIDDEN].mT)
        depth = depths(recurrent)
        for t in reversed(range(dates)):
            around, d_state = (cells[t], cells[t + 1]), (d_hidden, d_cell)
            for strip, spectrum in zip(_strips(patches), spectra[t], strict=True):
                some, kept = patches[strip], activations[t, strip]
                winograd.synthesise_back(
                    kept, some, valid[t], d_edges[t], around, d_state, d_products
                )
                inputs = torch.from_numpy(spectrum[:, : len(some), : weights.shape[1]])
                d_outputs = torch.from_numpy(d_products[:, : len(some), :GATES])
                d_weights.baddbmm_(inputs.mT, d_outputs)
                d_bias += d_outputs[winograd.SUM_POINT].sum(0)
                if t:
                    matmul(d_products, recurrent, depth, None, d_spectrum, len(some))
                    winograd.analyse_back(d_spectrum, some, d_earlier)
            d_hidden += d_earlier
            d_earlier[:] = 0
        return d_weights, d_bias, torch.from_numpy(d_edges), None, None, None
