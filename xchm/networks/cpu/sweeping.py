"""The engines that use Winograd's convolution, in float32 and in int16."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from xchm.compiled import kernel
from xchm.networks.convlstm import ConvLSTM
from xchm.networks.cpu import winograd
from xchm.networks.cpu.engines import Engine
from xchm.networks.cpu.gates import Array
from xchm.networks.cpu.matmul import depths, matmul, pack
from xchm.networks.cpu.quantising import quantise_columns, quantise_row
from xchm.networks.cpu.winograd import PATCH, STRIP
from xchm.networks.dimensions import GATES
from xchm.networks.folding import borders
from xchm.windows import Window

Units = tuple[Array, Array]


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
