"""The attention ensemble on one processor core, in true float32.

Six pixels at a time go through every date of a member while its weights and their sums stay in
the first-level cache. No feature of any date reaches main memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import torch

from xchm.compiled import kernel
from xchm.networks.attention import Attention
from xchm.networks.cpu.matmul import ROWS, accumulate, pack
from xchm.networks.cpu.pooling import Array, moments, weight
from xchm.networks.cpu.reading import Tables, make_tables, read_row
from xchm.networks.cpu.simd import LANES, exp, inlined, load, store, zeros
from xchm.networks.devices import true_float32
from xchm.networks.dimensions import FEATURES
from xchm.networks.scaling import Scaling
from xchm.networks.threads import one_thread

# With the context's pixel on each side, a block is a whole number of `ROWS` wide, and three of
# its rows of every date fit in the second-level cache.
_BLOCK = 94, 8 * ROWS - 2


class AttentionEnsemble:
    def __init__(self, networks: Sequence[Attention], scaling: Scaling) -> None:
        layout = torch.channels_last
        self.networks = [n.requires_grad_(False).to(memory_format=layout) for n in networks]
        self.tables = make_tables(scaling)
        # Each row of a kernel meets three pixels' bands, which lie side by side.
        kernels = [n.features.weight.permute(2, 3, 1, 0).flatten(1, 2) for n in networks]
        self.weights = (
            pack(torch.cat(kernels)),
            pack(torch.stack([n.scores.weight.flatten(1).T for n in networks])),
        )

    def __call__(self, pixels: Array, days: Array, keep: tuple[slice, slice]) -> Array:
        when = torch.tensor(days, dtype=torch.float32)
        result = np.empty((len(self.networks), 2, *(s.stop - s.start for s in keep)), np.float32)
        with one_thread(), true_float32():
            biases = [n.day_biases(when) for n in self.networks]
            terms = (torch.stack(biases).numpy(), *self.weights)
            memory = torch.empty(len(biases) * int(np.prod(np.add(_BLOCK, 2))) * 2 * FEATURES)
            for rows, columns in product(*map(_blocks, keep, _BLOCK, pixels.shape[2:])):
                shape = len(biases), rows[1] - rows[0], columns[1] - columns[0], 2 * FEATURES
                pooled = memory[: np.prod(shape)].view(shape)
                top, left = max(rows[0] - 1, 0), max(columns[0] - 1, 0)
                block = np.array(pixels[:, :, top : rows[1] + 1, left : columns[1] + 1], order="C")
                corner = rows[0] - top, columns[0] - left
                _pool(block, corner, self.tables, terms, pooled.numpy())
                for member, network in enumerate(self.networks):
                    output = network.head(pooled[member, None].permute(0, 3, 1, 2))
                    result[member, :, rows[3], columns[3]] = output[0, :, rows[2], columns[2]]
        return result


def _blocks(keep: slice, side: int, size: int) -> list[tuple[int, int, slice, slice]]:
    """Each block's edges with its context, its own part of that, and its place in ``keep``."""
    found = []
    for start in range(keep.start, keep.stop, side):
        stop, low = min(start + side, keep.stop), max(start - 1, 0)
        place = slice(start - keep.start, stop - keep.start)
        found.append((low, min(stop + 1, size), slice(start - low, stop - low), place))
    return found


@inlined
def _silu(x: Any) -> Any:
    return x / (1.0 + exp(0.0 - x))


@kernel
def _pool(
    pixels: Array,
    corner: tuple[int, int],
    tables: Tables,
    terms: tuple[Array, Array, Array],
    pooled: Array,
) -> None:
    """Fill (member, y, x, mean or deviation) for the block from ``corner`` on."""
    dates, bands = pixels.shape[:2]
    members, height, width, _ = pooled.shape
    top, left = corner
    biases, kernels, scorers = terms
    rows = np.empty((3, dates, (width + ROWS + 2) * bands), np.float32)
    features, scores = np.empty((2, ROWS, FEATURES), np.float32)
    sums = np.empty((3, ROWS, FEATURES), np.float32)
    for y in range(-2, height):
        for t in range(dates):
            read_row(pixels[t], top + y + 1, left - 1, tables, rows[(y + 2) % 3, t])
        for member in range(members if y >= 0 else 0):
            for x in range(0, width, ROWS):
                count = min(ROWS, width - x)
                sums[:] = 0
                for t in range(dates):
                    seen = 0
                    for i in range(count):
                        seen |= (pixels[t, 0, top + y, left + x + i] > 0) << i
                    if not seen:
                        continue
                    for c in range(0, FEATURES, LANES):
                        bias = load(biases, (member, t, c))
                        six = bias, bias, bias, bias, bias, bias
                        for dy in range(3):
                            at = (y + dy) % 3, t, x * bands
                            six = accumulate(six, rows, at, bands, kernels, 3 * member + dy, c)
                        for i in range(ROWS):
                            store(features, (i, c), _silu(six[i]))
                    for c in range(0, FEATURES, LANES):
                        six = zeros(), zeros(), zeros(), zeros(), zeros(), zeros()
                        six = accumulate(six, features, (0, 0), FEATURES, scorers, member, c)
                        for i in range(ROWS):
                            store(scores, (i, c), weight(six[i]))
                    _add(features, scores, seen, sums)
                for i in range(count):
                    for c in range(0, FEATURES, LANES):
                        mean, deviation = moments(
                            load(sums, (0, i, c)), load(sums, (1, i, c)), load(sums, (2, i, c))
                        )
                        store(pooled, (member, y, x + i, c), mean)
                        store(pooled, (member, y, x + i, FEATURES + c), deviation)


@inlined
def _add(features: Array, weights: Array, seen: int, sums: Array) -> None:
    for i in range(ROWS):
        if seen >> i & 1:
            for c in range(0, FEATURES, LANES):
                f, w = load(features, (i, c)), load(weights, (i, c))
                store(sums, (0, i, c), load(sums, (0, i, c)) + w)
                store(sums, (1, i, c), load(sums, (1, i, c)) + w * f)
                store(sums, (2, i, c), load(sums, (2, i, c)) + w * f * f)
