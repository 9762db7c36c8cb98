"""One date of the folded ConvLSTM by Winograd's F(4×4, 3×3), forward and backward.

A 4×4 patch of outputs takes 36 products per pair of channels, where a direct convolution takes 144
(Lavin and Gray 2016, doi:10.1109/CVPR.2016.435). The folded 5×5 kernel joins in as a 3×3
kernel on four shifted copies of the bands, so that one matrix product serves both.

Spectra are (36, patch, channel). A patch is its image, top row and left column.

States are (image, y, x, channel) with a border of one zero pixel. The gates of one pixel are
a flat vector: input, forget, output, candidate.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from xchm.core.jit import kernel
from xchm.engines.cpu.simd import LANES, clip, inlined, load, store
from xchm.engines.folding import FoldedGates
from xchm.networks.convlstm import GATES, HIDDEN

PATCH = 4
POINTS = 36
SUM_POINT = 7  # This point of a gradient's spectrum is the plain sum over the patch.
STRIP = 48  # Patches at a time, so that their spectra stay in cache.

_G = torch.tensor([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24

Array = np.ndarray
Pair = tuple[Array, Array]  # Such as the hidden state and the cell state.
Pixel = tuple[int, int, int]


def weight_spectra(folded: FoldedGates) -> Tensor:
    """Transform the kernels into (36, hidden + 4 × bands, gate)."""
    # Taps 0-2 read the bands as they are, and taps 3-4 a copy shifted by two.
    taps = [0, 1, 2, 5, 3, 4]
    spread = F.pad(folded.kernel, (0, 1, 0, 1))[:, :, taps][:, :, :, taps]
    shifted = spread.unflatten(2, (2, 3)).unflatten(4, (2, 3)).permute(3, 5, 2, 4, 1, 0)
    kernels = torch.cat([folded.recurrent.permute(2, 3, 1, 0), shifted.flatten(2, 4)], 2)
    return (torch.kron(_G, _G).float() @ kernels.reshape(9, -1)).view(POINTS, -1, GATES)


def patches_in(images: int, rows: slice, columns: slice) -> Array:
    starts = np.mgrid[:images, rows.start : rows.stop : PATCH, columns.start : columns.stop : PATCH]
    return np.ascontiguousarray(starts.reshape(3, -1).T)


@kernel
def skip_empty(patches: Array, valid: Array, hidden: Array, spare: Array) -> Array:
    """Keep the patches with an observation. The others' hidden state moves on as it is."""
    kept, count = np.empty_like(patches), 0
    for p in range(len(patches)):
        n, y, x = patches[p, 0], patches[p, 1], patches[p, 2]
        seen = False
        for row in range(y, min(y + PATCH, valid.shape[1])):
            for column in range(x, min(x + PATCH, valid.shape[2])):
                seen |= valid[n, row, column]
        if seen:
            kept[count, 0], kept[count, 1], kept[count, 2] = n, y, x
            count += 1
            continue
        for k in range(PATCH * PATCH):
            for c in range(0, HIDDEN, LANES):
                at = (n, y + 1 + k // PATCH, x + 1 + k % PATCH, c)
                store(spare, at, load(hidden, at))
    return kept[:count]


def pad_images(images: Tensor) -> Tensor:
    """Turn (..., band, y, x) channels last, and pad it for the kernel and to whole patches."""
    bands, height, width = images.shape[-3:]
    # A vector read from the last pixel runs on into the spare columns.
    spare = -(-LANES // bands)
    padding = (0, 0, 2, 2 + -width % PATCH + spare, 2, 2 + -height % PATCH)
    return F.pad(images.movedim(-3, -1), padding).contiguous()


def state_shape(images: int, height: int, width: int) -> tuple[int, int, int, int]:
    return images, height + -height % PATCH + 2, width + -width % PATCH + 2, HIDDEN


def spectrum_shape(patches: int, channels: int) -> tuple[int, int, int]:
    """Leave room for a vector's overrun, and keep rows off the same cache sets."""
    return POINTS, patches + 1, channels + -channels % 16 + LANES


@inlined
def _input_line(d0: Any, d1: Any, d2: Any, d3: Any, d4: Any, d5: Any) -> tuple[Any, ...]:
    a, b, c, d = d4 - 4.0 * d2, d3 - 4.0 * d1, d4 - d2, d3 - d1
    return 4.0 * d0 + a - d2, a + b, a - b, c + 2.0 * d, c - 2.0 * d, d5 - d3 - 4.0 * d


@inlined
def _input_line_backward(v0: Any, v1: Any, v2: Any, v3: Any, v4: Any, v5: Any) -> tuple[Any, ...]:
    a, b, c, d = v0 + v1 + v2, v1 - v2, v3 + v4, 2.0 * (v3 - v4) - 4.0 * v5
    return 4.0 * v0, -4.0 * b - d, -4.0 * a - c - v0, b + d - v5, a + c, v5


@inlined
def _output_line(m0: Any, m1: Any, m2: Any, m3: Any, m4: Any, m5: Any) -> tuple[Any, ...]:
    a, b, c, d = m1 + m2, m1 - m2, m3 + m4, m3 - m4
    return m0 + a + c, b + 2.0 * d, a + 4.0 * c, b + 8.0 * d + m5


@inlined
def _output_line_backward(z0: Any, z1: Any, z2: Any, z3: Any) -> tuple[Any, ...]:
    a, b, c, d = z0 + z2, z1 + z3, z0 + 4.0 * z2, 2.0 * z1 + 8.0 * z3
    return z0, a + b, a - b, c + d, c - d, z3


@inlined
def _load_points(array: Array, first: int, step: int, p: int, c: int) -> tuple[Any, ...]:
    return (
        load(array, (first, p, c)),
        load(array, (first + step, p, c)),
        load(array, (first + 2 * step, p, c)),
        load(array, (first + 3 * step, p, c)),
        load(array, (first + 4 * step, p, c)),
        load(array, (first + 5 * step, p, c)),
    )


@inlined
def _store_points(array: Array, first: int, step: int, p: int, c: int, values: Any) -> None:
    for k in range(len(values)):
        store(array, (first + k * step, p, c), values[k])


@inlined
def _input_patch(
    source: Array, at: tuple[int, int, int, int], work: Array, out: Array, p: int, channel: int
) -> None:
    n, y, x, c = at
    for row in range(y, y + 6):
        line = _input_line(
            load(source, (n, row, x, c)),
            load(source, (n, row, x + 1, c)),
            load(source, (n, row, x + 2, c)),
            load(source, (n, row, x + 3, c)),
            load(source, (n, row, x + 4, c)),
            load(source, (n, row, x + 5, c)),
        )
        _store_points(work, 6 * (row - y), 1, 0, 0, line)
    for column in range(6):
        _store_points(out, column, 6, p, channel, _input_line(*_load_points(work, column, 6, 0, 0)))


@inlined
def _output_patch(products: Array, p: int, bias: Array, work: Array, gates: Array) -> None:
    for c in range(0, GATES, LANES):
        for column in range(6):
            line = _output_line(*_load_points(products, column, 6, p, c))
            _store_points(work, column, 6, 0, 0, line)
        for row in range(PATCH):
            line = _output_line(*_load_points(work, 6 * row, 1, 0, 0))
            for column in range(PATCH):
                store(gates, (PATCH * row + column, c), line[column] + load(bias, (c,)))


@kernel
def input_transform(image: Array, hidden: Array, patches: Array, spectra: Array) -> None:
    """Transform the hidden state and the four shifted copies of the bands."""
    work = np.empty((POINTS, 1, LANES), np.float32)
    bands = image.shape[3]
    for p in range(len(patches)):
        n, y, x = patches[p, 0], patches[p, 1], patches[p, 2]
        for c in range(0, HIDDEN, LANES):
            _input_patch(hidden, (n, y, x, c), work, spectra, p, c)
        for shift in range(4):  # Each copy overwrites the lanes that the last one overran.
            for c in range(0, bands, LANES):
                at = (n, y + 2 * (shift // 2), x + 2 * (shift % 2), c)
                _input_patch(image, at, work, spectra, p, HIDDEN + shift * bands + c)


@kernel
def output_transform(
    products: Array,
    bias: Array,
    patches: Array,
    valid: Array,
    edges: Array,
    state: tuple[Pair, Pair],
    activations: Array,
) -> None:
    """Advance the patches' state. ``activations`` has room for every patch, or for one."""
    work = np.empty((POINTS, 1, LANES), np.float32)
    for p in range(len(patches)):
        gates = activations[p % len(activations)]
        _output_patch(products, p, bias, work, gates)
        for k in range(PATCH * PATCH):
            n, y, x = patches[p, 0], patches[p, 1] + k // PATCH, patches[p, 2] + k % PATCH
            if y < valid.shape[1] and x < valid.shape[2]:
                update_pixel(gates, k, (n, y, x), valid, edges, state[0], state[1])


@kernel
def output_transform_backward(
    activations: Array,
    patches: Array,
    valid: Array,
    d_edges: Array,
    cells: Pair,
    d_state: Pair,
    d_products: Array,
) -> None:
    """Differentiate `output_transform`. This uses up ``activations``."""
    work = np.zeros((POINTS, 1, LANES), np.float32)
    for p in range(len(patches)):
        gates = activations[p]
        for k in range(PATCH * PATCH):
            n, y, x = patches[p, 0], patches[p, 1] + k // PATCH, patches[p, 2] + k % PATCH
            if y < valid.shape[1] and x < valid.shape[2] and valid[n, y, x]:
                differentiate_pixel(gates, k, (n, y, x), valid, d_edges, cells, d_state)
            else:
                for c in range(0, GATES, LANES):
                    store(gates, (k, c), 0.0)
        for c in range(0, GATES, LANES):
            for row in range(PATCH):
                k = PATCH * row
                z0, z1 = load(gates, (k, c)), load(gates, (k + 1, c))
                line = _output_line_backward(
                    z0, z1, load(gates, (k + 2, c)), load(gates, (k + 3, c))
                )
                _store_points(work, 6 * row, 1, 0, 0, line)
            for column in range(6):
                z0, z1, z2, z3, _, _ = _load_points(work, column, 6, 0, 0)
                _store_points(d_products, column, 6, p, c, _output_line_backward(z0, z1, z2, z3))


@kernel
def input_transform_backward(d_spectra: Array, patches: Array, d_hidden: Array) -> None:
    """Add the gradient of `input_transform` to ``d_hidden``."""
    work = np.empty((POINTS, 1, LANES), np.float32)
    for p in range(len(patches)):
        n, y, x = patches[p, 0], patches[p, 1], patches[p, 2]
        for c in range(0, HIDDEN, LANES):
            for column in range(6):
                line = _input_line_backward(*_load_points(d_spectra, column, 6, p, c))
                _store_points(work, column, 6, 0, 0, line)
            for row in range(6):
                line = _input_line_backward(*_load_points(work, 6 * row, 1, 0, 0))
                for column in range(6):
                    at = (n, y + row, x + column, c)
                    store(d_hidden, at, load(d_hidden, at) + line[column])


@inlined
def tanh(x: Any) -> Any:
    """Use Lambert's continued fraction, cut where it reaches 1. The error is under 1e-5."""
    x = clip(x, -6.297, 6.297)
    s = x * x
    above = (((s + 990.0) * s + 135135.0) * s + 4729725.0) * s + 34459425.0
    below = (((45.0 * s + 13860.0) * s + 945945.0) * s + 16216200.0) * s + 34459425.0
    return x * above / below


@inlined
def sigmoid(x: Any) -> Any:
    return 0.5 * tanh(0.5 * x) + 0.5


@inlined
def edge_index(side: int, y: int, x: int, height: int, width: int) -> int:
    """Give the pixel's place in `EdgeCorrection.edges` for one of the four sides, or -1."""
    if side < 2:
        return side * width + x if y == side * (height - 1) else -1
    return 2 * width + (side - 2) * height + y if x == (side - 2) * (width - 1) else -1


@inlined
def update_pixel(
    gates: Array, row: int, pixel: Pixel, valid: Array, edges: Array, before: Pair, after: Pair
) -> None:
    """Advance one pixel's state from ``gates[row]``, and leave the activations there."""
    n, y, x = pixel
    if not valid[n, y, x]:
        for c in range(0, HIDDEN, LANES):
            at = (n, y + 1, x + 1, c)
            store(after[0], at, load(before[0], at))
            store(after[1], at, load(before[1], at))
        return
    for side in range(4):
        edge = edge_index(side, y, x, valid.shape[1], valid.shape[2])
        if edge >= 0:
            for c in range(0, GATES, LANES):
                store(gates, (row, c), load(gates, (row, c)) - load(edges, (n, edge, c)))
    # Separate loops keep each chain of dependent operations short.
    for c in range(0, 3 * HIDDEN, LANES):
        store(gates, (row, c), sigmoid(load(gates, (row, c))))
    for c in range(3 * HIDDEN, GATES, LANES):
        store(gates, (row, c), tanh(load(gates, (row, c))))
    for c in range(0, HIDDEN, LANES):
        at = (n, y + 1, x + 1, c)
        i, f, o, g = _activations(gates, row, c)
        cell = f * load(before[1], at) + i * g
        store(after[1], at, cell)
        store(after[0], at, o * tanh(cell))


@inlined
def _activations(gates: Array, row: int, c: int) -> tuple[Any, Any, Any, Any]:
    i, f = load(gates, (row, c)), load(gates, (row, HIDDEN + c))
    return i, f, load(gates, (row, 2 * HIDDEN + c)), load(gates, (row, 3 * HIDDEN + c))


@inlined
def differentiate_pixel(
    gates: Array, row: int, pixel: Pixel, valid: Array, d_edges: Array, cells: Pair, d_state: Pair
) -> None:
    """Undo `update_pixel` for a valid pixel: its activations become the gates' gradients.

    ``cells`` holds the cell state before and after. ``d_state`` is moved back one date, except
    for what reaches the hidden state through the convolution.
    """
    n, y, x = pixel
    for c in range(0, HIDDEN, LANES):
        at = (n, y + 1, x + 1, c)
        i, f, o, g = _activations(gates, row, c)
        squashed, d_hidden = tanh(load(cells[1], at)), load(d_state[0], at)
        d_cell = load(d_state[1], at) + d_hidden * o * (1.0 - squashed * squashed)
        store(gates, (row, c), d_cell * g * i * (1.0 - i))
        store(gates, (row, HIDDEN + c), d_cell * load(cells[0], at) * f * (1.0 - f))
        store(gates, (row, 2 * HIDDEN + c), d_hidden * squashed * o * (1.0 - o))
        store(gates, (row, 3 * HIDDEN + c), d_cell * i * (1.0 - g * g))
        store(d_state[0], at, 0.0)
        store(d_state[1], at, d_cell * f)
    for side in range(4):
        edge = edge_index(side, y, x, valid.shape[1], valid.shape[2])
        if edge >= 0:
            for c in range(0, GATES, LANES):
                store(d_edges, (n, edge, c), 0.0 - load(gates, (row, c)))
