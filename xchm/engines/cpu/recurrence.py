"""The ConvLSTM on one processor core, by Winograd's convolution, for prediction and training.

Each date goes over the image in strips that fit in the cache. So the image can be large, and its
halo a small share of it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from xchm.core.jit import kernel
from xchm.core.windows import Window, widen
from xchm.engines.cpu import simd, winograd
from xchm.engines.cpu.log_table import make_tables, read_image
from xchm.engines.cpu.simd import HAS_INT16_PRODUCTS, depths, matmul, pack
from xchm.engines.cpu.winograd import PATCH, STRIP, Array
from xchm.engines.devices import one_thread, true_float32
from xchm.engines.folding import FoldedGates, borders
from xchm.networks.convlstm import GATES, HIDDEN, ConvLSTM
from xchm.networks.inputs import InputTile, Scalings, is_reflectance, standardise

_HEAD_ROWS = 32

# It gives one date's standardised image (channel, y, x), and where that is valid.
ReadDate = Callable[[int], tuple[Tensor, Tensor]]
# The value of one int16 unit in each row of a product's left side, and in each right column.
Units = tuple[Array, Array]

_training_buffers: WeakKeyDictionary[ConvLSTM, _Buffers] = WeakKeyDictionary()


class ConvLSTMEnsemble:
    """Runs the members one after another. With ``half``, an x86 processor multiplies in int16."""

    def __init__(self, networks: Sequence[ConvLSTM], scalings: Scalings, half: bool) -> None:
        engine = Int16Engine if half and HAS_INT16_PRODUCTS else WinogradEngine
        self.members, self.scalings = [engine(network) for network in networks], scalings
        self.tables = make_tables(scalings[0]) if is_reflectance(scalings) else None

    def __call__(self, tile: InputTile, keep: Window) -> Array:
        dates = tile.observed_dates(self.scalings)
        image = torch.empty(*tile.shape, len(self.scalings[0].mean), dtype=torch.float32)

        def read(number: int) -> tuple[Tensor, Tensor]:
            date = tile.on_dates(slice(dates[number], dates[number] + 1))
            date = date.apply(lambda array: np.require(array, requirements=["C", "W"]))
            if self.tables is None:
                images, valid = standardise(date, self.scalings)
                return images[0], valid[0]
            pixels, mask = date.optical
            read_image(pixels[0], mask[0], self.tables, image.flatten(1).numpy())
            return image.permute(2, 0, 1), torch.from_numpy(mask[0])

        shape = len(dates), *tile.shape
        with one_thread(), true_float32():
            return np.stack([member(read, shape, keep).numpy() for member in self.members])


class WinogradEngine:
    """One member in true float32, with under a quarter of the reference's multiplications."""

    def __init__(self, network: ConvLSTM) -> None:
        self.network = network.requires_grad_(False)
        self.folded = FoldedGates(network)
        spectra = winograd.weight_spectra(self.folded)
        self.channels, self.weights = spectra.shape[1], self._pack(spectra)
        self.depths = depths(self.weights)

    def __call__(self, read: ReadDate, shape: tuple[int, int, int], keep: Window) -> Tensor:
        """Give the outputs in ``keep``, for a series of ``shape`` (date, y, x)."""
        dates, height, width = shape
        cell = torch.zeros(winograd.state_shape(1, height, width), dtype=torch.float32)
        hidden, spare = torch.zeros(2, *cell.shape, dtype=torch.float32)
        for date in range(dates):
            image, valid = read(date)
            # Pixels further from the window can no longer affect it.
            needed, _ = widen(keep, dates - date, (height, width))
            self._forward(image[None], valid[None].numpy(), needed, (hidden, spare, cell))
            hidden, spare = spare, hidden
        del hidden, spare
        rows, columns = keep
        around = cell[:, rows.start : rows.stop + 2, columns.start : columns.stop + 2]
        # The head runs in strips, as its convolution copies its input twice.
        tops = range(0, around.shape[1] - 2, _HEAD_ROWS)
        strips = (around[:, top : top + _HEAD_ROWS + 2].permute(0, 3, 1, 2) for top in tops)
        return torch.cat([self.network.read_out(strip)[0, :, 1:-1, 1:-1] for strip in strips], 1)

    def _forward(
        self, image: Tensor, valid: Array, needed: Window, state: tuple[Tensor, ...]
    ) -> None:
        """Update the cell state in place, and write the next hidden state to the spare."""
        hidden, spare, cell = (part.numpy() for part in state)
        rows, columns = (slice(axis.start - axis.start % PATCH, axis.stop) for axis in needed)
        edges = self.folded.correction.edges(*borders(image)).numpy()
        _forward_date(
            winograd.pad_images(image).numpy(),
            winograd.skip_empty(winograd.patches_in(1, rows, columns), valid, hidden, spare),
            (self.weights, self.depths, self.folded.bias.numpy(), edges),
            valid,
            ((hidden, cell), (spare, cell)),
            _aligned(winograd.spectrum_shape(STRIP, GATES)),
            *self._workspace(),
        )

    def _pack(self, spectra: Tensor) -> Array:
        return pack(spectra)

    def _workspace(self) -> tuple[Array, Array, Units | None]:
        """Make room for spectra, for the products' left side, and for that side's units."""
        spectra = _aligned(winograd.spectrum_shape(STRIP, self.channels))
        return spectra, spectra, None


class Int16Engine(WinogradEngine):
    """The same with its products in int16, which rounds less than bfloat16 does."""

    def _pack(self, spectra: Tensor) -> Array:
        packed, self.units = simd.quantise_columns(spectra)
        return packed

    def _workspace(self) -> tuple[Array, Array, Units | None]:
        left = _aligned(winograd.spectrum_shape(STRIP, self.channels), torch.int16).view(np.int32)
        units = _aligned(left.shape[:2]), self.units
        return _aligned(winograd.spectrum_shape(1, self.channels)), left, units


def _aligned(shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Array:
    """Allocate through PyTorch, which, unlike NumPy, aligns its memory to cache lines."""
    return torch.empty(shape, dtype=dtype).numpy()


@kernel
def _forward_date(
    image: Array,
    patches: Array,
    terms: tuple[Array, Array, Array, Array],
    valid: Array,
    state: tuple[tuple[Array, Array], tuple[Array, Array]],
    products: Array,
    spectra: Array,
    left: Array,
    units: Units | None,
) -> None:
    weights, depth, bias, edges = terms
    gates = np.empty((1, PATCH * PATCH, GATES), np.float32)
    for start in range(0, len(patches), STRIP):
        strip = patches[start : start + STRIP]
        if units is None:
            winograd.input_transform(image, state[0][0], strip, spectra)
        else:
            for p in range(len(strip)):
                winograd.input_transform(image, state[0][0], strip[p : p + 1], spectra)
                simd.quantise_row(spectra, 2 * weights.shape[2], left.view(np.int16), units[0], p)
        matmul(left, weights, depth, units, products, len(strip))
        winograd.output_transform(products, bias, strip, valid, edges, state, gates)


def winograd_forward(network: ConvLSTM, images: Tensor, valid: Tensor, days: Tensor) -> Tensor:
    """Give what the network gives, with the same gradients for its weights.

    A network keeps its buffers from call to call, so each backward pass must come before its next
    call.
    """
    folded, buffers = FoldedGates(network), _training_buffers.setdefault(network, _Buffers())
    images, valid = images.transpose(0, 1), valid.transpose(0, 1).contiguous()
    edges = folded.correction.edges(*borders(images.flatten(0, 1))).unflatten(0, images.shape[:2])
    weights = winograd.weight_spectra(folded)
    cell = _WinogradRecurrence.apply(weights, folded.bias, edges, images, valid.numpy(), buffers)
    return network.read_out(cell)


class _Buffers(dict[str, Tensor]):
    """Arrays that are used again. Fresh memory costs a page fault every 4 kB, which is slow."""

    def array(self, name: str, *shape: int) -> Array:
        size = int(np.prod(shape))
        if name not in self or len(self[name]) < size:
            self[name] = torch.empty(size, dtype=torch.float32)
        return self[name][:size].view(shape).numpy()


def _strips(patches: np.ndarray) -> list[slice]:
    return [slice(start, start + STRIP) for start in range(0, len(patches), STRIP)]


class _WinogradRecurrence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        weights: Tensor,
        bias: Tensor,
        edges: Tensor,
        images: Tensor,
        valid: np.ndarray,
        buffers: _Buffers,
    ) -> Tensor:
        dates, batch, height, width = valid.shape
        patches = winograd.patches_in(batch, slice(0, height), slice(0, width))
        strips = _strips(patches)
        shape = winograd.state_shape(batch, height, width)
        hidden, cells = (
            buffers.array("hidden", 2, *shape),
            buffers.array("cells", dates + 1, *shape),
        )
        hidden[:] = cells[0] = 0
        spectrum = winograd.spectrum_shape(STRIP, weights.shape[1])
        spectra = buffers.array("spectra", dates, len(strips), *spectrum)
        products = buffers.array("products", *winograd.spectrum_shape(STRIP, GATES))
        activations = buffers.array("activations", dates, len(patches), PATCH * PATCH, GATES)
        packed, padded = pack(weights), winograd.pad_images(images).numpy()
        depth = depths(packed)
        offsets, ring = bias.detach().numpy(), edges.detach().numpy()
        for t in range(dates):
            state = (hidden[t % 2], cells[t]), (hidden[1 - t % 2], cells[t + 1])
            for strip, spectrum in zip(strips, spectra[t], strict=True):
                some = patches[strip]
                winograd.input_transform(padded[t], hidden[t % 2], some, spectrum)
                matmul(spectrum, packed, depth, None, products, len(some))
                kept = activations[t, strip]
                winograd.output_transform(products, offsets, some, valid[t], ring[t], state, kept)
        ctx.kept = weights.detach(), edges.shape, valid, patches, cells, spectra, activations
        ctx.buffers = buffers
        return torch.tensor(cells[-1, :, 1 : height + 1, 1 : width + 1]).permute(0, 3, 1, 2)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        weights, edges_shape, valid, patches, cells, spectra, activations = ctx.kept
        dates, _, height, width = valid.shape
        d_hidden, d_earlier, d_cell = np.zeros((3, *cells.shape[1:]), np.float32)
        d_cell[:, 1 : height + 1, 1 : width + 1] = gradients[0].permute(0, 2, 3, 1).numpy()
        d_weights, d_bias = torch.zeros_like(weights), weights.new_zeros(GATES)
        d_edges = np.zeros(edges_shape, np.float32)
        d_products = ctx.buffers.array("products", *winograd.spectrum_shape(STRIP, GATES))
        d_spectrum = ctx.buffers.array("d_spectrum", *winograd.spectrum_shape(STRIP, HIDDEN))
        recurrent = pack(weights[:, :HIDDEN].mT)
        depth = depths(recurrent)
        for t in reversed(range(dates)):
            around, d_state = (cells[t], cells[t + 1]), (d_hidden, d_cell)
            for strip, spectrum in zip(_strips(patches), spectra[t], strict=True):
                some, kept = patches[strip], activations[t, strip]
                winograd.output_transform_backward(
                    kept, some, valid[t], d_edges[t], around, d_state, d_products
                )
                inputs = torch.from_numpy(spectrum[:, : len(some), : weights.shape[1]])
                d_outputs = torch.from_numpy(d_products[:, : len(some), :GATES])
                d_weights.baddbmm_(inputs.mT, d_outputs)
                d_bias += d_outputs[winograd.SUM_POINT].sum(0)
                if t:
                    matmul(d_products, recurrent, depth, None, d_spectrum, len(some))
                    winograd.input_transform_backward(d_spectrum, some, d_earlier)
            d_hidden += d_earlier
            d_earlier[:] = 0
        return d_weights, d_bias, torch.from_numpy(d_edges), None, None, None
