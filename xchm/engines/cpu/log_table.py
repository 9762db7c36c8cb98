"""Standardise reflectance by a table of logarithms, straight into the kernels' layout."""

from __future__ import annotations

from functools import cache

import numpy as np
import torch

from xchm.core.jit import kernel
from xchm.networks.inputs import Scaling, transformed

Array = np.ndarray
Tables = tuple[Array, Array]


@cache
def _logarithms() -> Array:
    return transformed(torch.arange(2**15), "reflectance").numpy()


def make_tables(scaling: Scaling) -> Tables:
    return _logarithms(), np.array([scaling.mean, np.reciprocal(scaling.std)], np.float32)


@kernel
def read_row(pixels: Array, valid: Array, y: int, left: int, tables: Tables, row: Array) -> None:
    """Copy from (band, y, x) into (x × band), with zeros where missing and beyond the image."""
    (bands, height, width), (logs, scaling) = pixels.shape, tables
    row[:] = 0
    if 0 <= y < height:
        first, last = max(left, 0), min(left + len(row) // bands, width)
        seen = valid[y, first:last]
        for b in range(bands):
            centre, scale = scaling[0, b], scaling[1, b]
            numbers, out = pixels[b, y, first:last], row[(first - left) * bands + b :]
            for x in range(len(numbers)):
                if seen[x]:
                    out[np.uint64(x * bands)] = (logs[numbers[x] & 0x7FFF] - centre) * scale


@kernel
def read_image(pixels: Array, valid: Array, tables: Tables, image: Array) -> None:
    for y in range(len(image)):
        read_row(pixels, valid, y, 0, tables, image[y])
