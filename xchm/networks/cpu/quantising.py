"""Rows and columns of a matrix product as int16, each scaled to the same length.

No number can then pass 2¹⁵ and, by Cauchy and Schwarz, no sum 2³¹, whatever the imagery. The
rounding is about a ten-thousandth of a typical number: a tenth of bfloat16's.
"""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from xchm.compiled import kernel
from xchm.networks.cpu.matmul import pack
from xchm.networks.cpu.simd import LANES, load, store, total, zeros

_LENGTH = 32_760
_TINY = 1e-12


def quantise_columns(matrices: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """From (batch, k, n) to packed pairs of rows, and the value of one unit, (batch, n)."""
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
