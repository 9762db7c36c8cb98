"""The LSTM's gates in one pass over memory, forward and backward.

States are (image, y, x, channel) with a border of one zero pixel. The gates of one pixel are
a flat vector: input, forget, output, candidate.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from xchm.compiled import kernel
from xchm.networks.cpu.simd import LANES, clip, inlined, load, store
from xchm.networks.dimensions import GATES, HIDDEN

Array = np.ndarray
Pixel = tuple[int, int, int]


@inlined
def tanh(x: Any) -> Any:
    """Lambert's continued fraction, cut where it reaches 1; the error is under 1e-5."""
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
    """The pixel's place in `Ring.edges` for one of the four sides, or -1."""
    if side < 2:
        return side * width + x if y == side * (height - 1) else -1
    return 2 * width + (side - 2) * height + y if x == (side - 2) * (width - 1) else -1


@inlined
def update_pixel(
    gates: Array,
    row: int,
    pixel: Pixel,
    valid: Array,
    edges: Array,
    before: tuple[Array, Array],
    after: tuple[Array, Array],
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
    gates: Array,
    row: int,
    pixel: Pixel,
    valid: Array,
    d_edges: Array,
    cells: tuple[Array, Array],
    d_state: tuple[Array, Array],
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


@kernel
def update_rows(
    terms: tuple[Array, Array],
    bias: Array,
    top: int,
    valid: Array,
    edges: Array,
    before: tuple[Array, Array],
    after: tuple[Array, Array],
) -> None:
    """Advance the rows from ``top`` on, given their two convolutions as (y, x, gate)."""
    gates = np.empty((1, GATES), np.float32)
    for y in range(terms[0].shape[0]):
        for x in range(terms[0].shape[1]):
            for c in range(0, GATES, LANES):
                total = load(terms[0], (y, x, c)) + load(terms[1], (y, x, c))
                store(gates, (0, c), total + load(bias, (c,)))
            update_pixel(gates, 0, (0, top + y, x), valid, edges, before, after)
