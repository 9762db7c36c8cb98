"""The ConvLSTM's engines for one processor core. Each equals the reference network.

All sweep a date over the image in strips that fit in cache, so the image can be large and
its halo a small share of it.
"""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from xchm.core.jit import kernel
from xchm.core.windows import Window, widen
from xchm.engines.cpu import winograd
from xchm.engines.cpu.log_table import make_tables, read_image
from xchm.engines.cpu.matmul import depths, matmul, pack, quantise_columns, quantise_row
from xchm.engines.cpu.simd import HAS_INT16_PRODUCTS
from xchm.engines.cpu.winograd import PATCH, STRIP, Array, update_rows
from xchm.engines.devices import one_thread, true_float32
from xchm.engines.folding import FoldedGates, borders
from xchm.networks.convlstm import ConvLSTM
from xchm.networks.inputs import Scaling
from xchm.networks.registry import GATES, HIDDEN

Read = Callable[[int], tuple[Tensor, Tensor]]
_HEAD_ROWS = 32

Units = tuple[Array, Array]

_STRIP_PIXELS = 2048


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
        self.folded = FoldedGates(network)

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


class WinogradEngine(Engine):
    """True float32, with under a quarter of the reference's multiplications."""

    def __init__(self, network: ConvLSTM) -> None:
        super().__init__(network)
        spectra = winograd.weight_spectra(self.folded)
        self.channels, self.weights = spectra.shape[1], self._pack(spectra)
        self.depths = depths(self.weights)

    def _pack(self, spectra: Tensor) -> Array:
        return pack(spectra)

    def _work(self) -> tuple[Array, Array, Units | None]:
        """Room for spectra, for the products' left side, and for that side's units."""
        spectra = _aligned(winograd.spectrum_shape(STRIP, self.channels))
        return spectra, spectra, None

    def _advance(
        self, image: Tensor, valid: Array, needed: Window, state: tuple[Tensor, ...]
    ) -> None:
        hidden, spare, cell = (part.numpy() for part in state)
        rows, columns = (slice(axis.start - axis.start % PATCH, axis.stop) for axis in needed)
        edges = self.folded.ring.edges(*borders(image)).numpy()
        _forward_date(
            winograd.pad_images(image).numpy(),
            winograd.skip_empty(winograd.patches_in(1, rows, columns), valid, hidden, spare),
            (self.weights, self.depths, self.folded.bias.numpy(), edges),
            valid,
            ((hidden, cell), (spare, cell)),
            _aligned(winograd.spectrum_shape(STRIP, GATES)),
            *self._work(),
        )


class Int16Engine(WinogradEngine):
    """The same with its products in int16, which rounds less than bfloat16 does."""

    def _pack(self, spectra: Tensor) -> Array:
        packed, self.units = quantise_columns(spectra)
        return packed

    def _work(self) -> tuple[Array, Array, Units | None]:
        pairs = _aligned(winograd.spectrum_shape(STRIP, self.channels), torch.int16).view(np.int32)
        units = _aligned(pairs.shape[:2]), self.units
        return _aligned(winograd.spectrum_shape(1, self.channels)), pairs, units


def _aligned(shape: tuple[int, ...], dtype: torch.dtype = torch.float32) -> Array:
    """PyTorch, unlike NumPy, aligns its memory to cache lines."""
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
                quantise_row(spectra, 2 * weights.shape[2], left.view(np.int16), units[0], p)
        matmul(left, weights, depth, units, products, len(strip))
        winograd.output_transform(products, bias, strip, valid, edges, state, gates)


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


ROUNDING_ENGINES: list[type[Engine]] = [BFloat16Engine, *[Int16Engine] * HAS_INT16_PRODUCTS]
_racing = threading.Lock()


def fastest_engine(bands: int) -> type[Engine]:
    """The faster engine here, by a short race once a process.

    bfloat16 is anything from slower than float32 (emulated on AVX-512) to many times faster
    (AMX), while Winograd's saving is fixed, so no instruction flag names the winner.
    """
    steady = Int16Engine if HAS_INT16_PRODUCTS else WinogradEngine
    if not has_bfloat16():
        return steady
    with _racing:
        return _race(bands, steady)


@cache
def _race(bands: int, steady: type[Engine]) -> type[Engine]:
    shape = _, height, width = 4, 32, 256
    image = torch.ones(bands, height, width, dtype=torch.float32)
    date = image, image[0] > 0
    network = ConvLSTM.from_seed(bands, 0)

    def seconds(kind: type[Engine]) -> float:
        engine, laps = kind(network), []
        for _ in range(3):
            start = time.perf_counter()
            engine(lambda _: date, shape, (slice(0, height), slice(0, width)))
            laps.append(time.perf_counter() - start)
        return min(laps)

    kinds: list[type[Engine]] = [steady, BFloat16Engine]
    return min(kinds, key=seconds)


class WinogradForward:
    """Gives what ``network(images, valid)`` gives, with the same gradients for its weights.

    It keeps its buffers from call to call, so each backward pass must come before the next call.
    """

    def __init__(self, network: ConvLSTM) -> None:
        self.network = network
        self._buffers: dict[str, Tensor] = {}

    def __call__(self, images: Tensor, valid: Tensor, days: Tensor | None = None) -> Tensor:
        folded = FoldedGates(self.network)
        images, valid = images.transpose(0, 1), valid.transpose(0, 1).contiguous()
        edges = folded.ring.edges(*borders(images.flatten(0, 1))).unflatten(0, images.shape[:2])
        weights = winograd.weight_spectra(folded)
        cell = _WinogradRecurrence.apply(weights, folded.bias, edges, images, valid.numpy(), self)
        return self.network.read_out(cell)

    def buffer(self, name: str, *shape: int) -> np.ndarray:
        """Fresh memory costs a page fault every 4 kB, which is dearer than the gates."""
        size = int(np.prod(shape))
        if name not in self._buffers or len(self._buffers[name]) < size:
            self._buffers[name] = torch.empty(size, dtype=torch.float32)
        return self._buffers[name][:size].view(shape).numpy()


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
        trainer: WinogradForward,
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
                winograd.input_transform(padded[t], hidden[t % 2], some, spectrum)
                matmul(spectrum, packed, depth, None, products, len(some))
                kept = activations[t, strip]
                winograd.output_transform(products, offsets, some, valid[t], ring[t], state, kept)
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
