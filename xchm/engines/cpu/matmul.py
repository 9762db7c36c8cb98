"""Batches of small matrix products whose right-hand side is packed once.

BLAS packs both operands at every call, which is a large share of products this small, and
has a thread pool of its own to keep in check.

For int16 products, all rows and columns are scaled to the same length.
No number can then pass 2¹⁵ and, by Cauchy and Schwarz, no sum 2³¹, whatever the imagery. The
rounding is about a ten-thousandth of a typical number: a tenth of bfloat16's.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from xchm.core.jit import kernel
from xchm.engines.cpu.simd import (
    LANES,
    add_product,
    inlined,
    load,
    repeat,
    store,
    to_floats,
    total,
    zeros,
)

ROWS = 6  # Twelve accumulator registers, which leaves AVX2 four for the operands.

_LENGTH = 32_760
_TINY = 1e-12


def pack(matrices: Tensor) -> np.ndarray:
    """Copy (batch, k, n) into panels of (batch, n / LANES, k, LANES)."""
    return matrices.detach().unflatten(2, (-1, LANES)).transpose(1, 2).contiguous().numpy()


@inlined
def accumulate(
    sums: Any, left: np.ndarray, at: Any, step: int, right: np.ndarray, batch: int, n: int
) -> Any:
    """Add to `ROWS` vectors: rows of ``left``, ``step`` apart from ``at``, times one panel."""
    s0, s1, s2, s3, s4, s5 = sums
    row, first = at[:-1], at[-1]
    for k in range(right.shape[2]):
        column = load(right, (batch, n // LANES, k, 0))
        s0 = s0 + repeat(left, (*row, first + k)) * column
        s1 = s1 + repeat(left, (*row, first + k + step)) * column
        s2 = s2 + repeat(left, (*row, first + k + 2 * step)) * column
        s3 = s3 + repeat(left, (*row, first + k + 3 * step)) * column
        s4 = s4 + repeat(left, (*row, first + k + 4 * step)) * column
        s5 = s5 + repeat(left, (*row, first + k + 5 * step)) * column
    return s0, s1, s2, s3, s4, s5


def depths(packed: np.ndarray) -> np.ndarray:
    """Count the rows of each matrix after which all are zero."""
    return packed.shape[2] - np.flip(packed.any((1, 3)), 1).argmax(1)


@inlined
def _finish(sums: Any, units: Any, out: np.ndarray, batch: int, row: int, n: int) -> None:
    if units is not None:
        sums = to_floats(sums) * repeat(units[0], (batch, row)) * load(units[1], (batch, n))
    store(out, (batch, row, n), sums)


@kernel
def matmul(
    left: np.ndarray, right: np.ndarray, depth: np.ndarray, units: Any, out: np.ndarray, rows: int
) -> None:
    """Compute ``out = left @ right`` for the first ``rows`` rows, with ``right`` from `pack`.

    For pairs of int16, ``units`` are those of the rows and of the columns; else None.
    """
    last = rows - 1
    for batch in range(right.shape[0]):
        for panel in range(right.shape[1]):
            n = panel * LANES
            for r0 in range(0, last + 1, ROWS):
                # Past the end, the last row is computed again, to the same value.
                r1, r2, r3 = min(r0 + 1, last), min(r0 + 2, last), min(r0 + 3, last)
                r4, r5 = min(r0 + 4, last), min(r0 + 5, last)
                s0 = s1 = s2 = s3 = s4 = s5 = zeros()
                for k in range(depth[batch]):
                    column = load(right, (batch, panel, k, 0))
                    s0 = add_product(s0, repeat(left, (batch, r0, k)), column, right)
                    s1 = add_product(s1, repeat(left, (batch, r1, k)), column, right)
                    s2 = add_product(s2, repeat(left, (batch, r2, k)), column, right)
                    s3 = add_product(s3, repeat(left, (batch, r3, k)), column, right)
                    s4 = add_product(s4, repeat(left, (batch, r4, k)), column, right)
                    s5 = add_product(s5, repeat(left, (batch, r5, k)), column, right)
                _finish(s0, units, out, batch, r0, n)
                _finish(s1, units, out, batch, r1, n)
                _finish(s2, units, out, batch, r2, n)
                _finish(s3, units, out, batch, r3, n)
                _finish(s4, units, out, batch, r4, n)
                _finish(s5, units, out, batch, r5, n)


def quantise_columns(matrices: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """Turn (batch, k, n) into packed pairs of rows, and give the value of one unit, (batch, n)."""
    units = (matrices.norm(dim=1) + _TINY) / _LENGTH
    whole = (matrices / units[:, None]).round().short()
    return pack(whole.mT.contiguous().view(torch.int32).mT), units.numpy()


@kernel
def quantise_row(source: np.ndarray, k: int, out: np.ndarray, units: np.ndarray, row: int) -> None:
    """Put ``source[:, 0, :k]`` into a row of each matrix, and the value of one unit beside it."""
    for batch in range(len(source)):
        squares = zeros()
        store(source, (batch, 0, k), squares)
        for c in range(0, k, LANES):
            values = load(source, (batch, 0, c))
            squares = squares + values * values
        units[batch, row] = (np.sqrt(total(squares)) + np.float32(_TINY)) * np.float32(1 / _LENGTH)
    for batch in range(len(source)):
        gain = np.float32(1) / units[batch, row]
        for c in range(0, k, LANES):
            store(out, (batch, row, c), load(source, (batch, 0, c)) * gain)
