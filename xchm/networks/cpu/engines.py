"""Three engines for one ConvLSTM on one processor core. Each equals the reference network.

All sweep a date over the image in strips that fit in cache, so the image can be large and
its halo a small share of it.
"""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from xchm.compiled import kernel
from xchm.networks.convlstm import ConvLSTM
from xchm.networks.cpu import winograd
from xchm.networks.cpu.gates import Array, update_rows
from xchm.networks.cpu.matmul import depths, matmul, pack
from xchm.networks.cpu.pairs import HAS_PAIRS
from xchm.networks.cpu.quantising import quantise_columns, quantise_row
from xchm.networks.cpu.reading import make_tables, read_image
from xchm.networks.cpu.winograd import PATCH, STRIP
from xchm.networks.dimensions import GATES
from xchm.networks.folding import Folded, borders
from xchm.networks.scaling import Scaling
from xchm.networks.threads import one_thread
from xchm.windows import Window

Read = Callable[[int], tuple[Tensor, Tensor]]
Units = tuple[Array, Array]
_STRIP_PIXELS = 2048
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
        with one_thread():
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
            reach = dates - date  # Pixels further from the window can no longer affect it.
            needed = (
                slice(max(rows.start - reach, 0), min(rows.stop + reach, height)),
                slice(max(columns.start - reach, 0), min(columns.stop + reach, width)),
            )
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
        _sweep(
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
def _sweep(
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
            winograd.analyse(image, state[0][0], strip, spectra)
        else:
            for p in range(len(strip)):
                winograd.analyse(image, state[0][0], strip[p : p + 1], spectra)
                quantise_row(spectra, 2 * weights.shape[2], left.view(np.int16), units[0], p)
        matmul(left, weights, depth, units, products, len(strip))
        winograd.synthesise(products, bias, strip, valid, edges, state, gates)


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


ROUNDING_ENGINES: list[type[Engine]] = [BFloat16Engine, *[Int16Engine] * HAS_PAIRS]
_racing = threading.Lock()


def fastest_engine(bands: int) -> type[Engine]:
    """The faster engine here, by a short race once a process.

    bfloat16 is anything from slower than float32 (emulated on AVX-512) to many times faster
    (AMX), while Winograd's saving is fixed, so no instruction flag names the winner.
    """
    steady = Int16Engine if HAS_PAIRS else WinogradEngine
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
