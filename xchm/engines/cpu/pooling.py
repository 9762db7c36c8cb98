"""The attention network on one processor core, for prediction and for training.

Six pixels at a time go through every date of a member while its weights and their sums stay in
the first-level cache. No feature of any date reaches main memory.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import product
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from xchm.core.jit import kernel
from xchm.core.windows import Window, window_shape
from xchm.engines.cpu import simd
from xchm.engines.cpu.log_table import Tables, make_tables, read_row
from xchm.engines.cpu.simd import LANES, ROWS, clip, exp, inlined, load, store, zeros
from xchm.engines.devices import one_thread, true_float32
from xchm.networks.attention import FEATURES, LEAST_VARIANCE, LEAST_WEIGHT, SCORE_LIMIT, Attention
from xchm.networks.inputs import InputTile, Scalings

# With the context's pixel on each side, a block is a whole number of `ROWS` wide, and three of
# its rows of every date fit in the second-level cache.
_BLOCK = 94, 8 * ROWS - 2

Array = np.ndarray
Corner = tuple[int, int]
Terms = tuple[Array, Array, Array]  # The biases of each date, the kernels, and the scores' weights.


class AttentionEnsemble:
    """It runs in true float32 even with ``half``, because 16 bits would not be faster."""

    def __init__(self, networks: Sequence[Attention], scalings: Scalings, half: bool) -> None:
        layout = torch.channels_last
        self.networks = [n.requires_grad_(False).to(memory_format=layout) for n in networks]
        self.tables = make_tables(scalings[0])
        # Each row of a kernel meets three pixels' bands, which lie side by side.
        kernels = [n.features.weight.permute(2, 3, 1, 0).flatten(1, 2) for n in networks]
        self.weights = (
            simd.pack(torch.cat(kernels)),
            simd.pack(torch.stack([n.scores.weight.flatten(1).T for n in networks])),
        )

    def __call__(self, tile: InputTile, keep: Window) -> Array:
        when, outputs = (
            torch.tensor(tile.days, dtype=torch.float32),
            self.networks[0].output.out_channels,
        )
        result = np.empty((len(self.networks), outputs, *window_shape(keep)), np.float32)
        with one_thread(), true_float32():
            biases = [n.day_biases(when) for n in self.networks]
            terms = (torch.stack(biases).numpy(), *self.weights)
            memory = torch.empty(len(biases) * int(np.prod(np.add(_BLOCK, 2))) * 2 * FEATURES)
            for rows, columns in product(*map(_blocks, keep, _BLOCK, tile.shape)):
                shape = len(biases), rows[1] - rows[0], columns[1] - columns[0], 2 * FEATURES
                pooled = memory[: np.prod(shape)].view(shape)
                top, left = max(rows[0] - 1, 0), max(columns[0] - 1, 0)
                block = tile[slice(top, rows[1] + 1), slice(left, columns[1] + 1)].optical
                pixels, valid = (np.array(array, order="C") for array in block)
                corner = rows[0] - top, columns[0] - left
                _pool(pixels, valid, corner, self.tables, terms, pooled.numpy())
                for member, network in enumerate(self.networks):
                    output = network.head(pooled[member, None].permute(0, 3, 1, 2))
                    result[member, :, rows[3], columns[3]] = output[0, :, rows[2], columns[2]]
        return result


def _blocks(keep: slice, side: int, size: int) -> list[tuple[int, int, slice, slice]]:
    """List each block's edges with its context, its own part, and its place in ``keep``."""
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
    pixels: Array, valid: Array, corner: Corner, tables: Tables, terms: Terms, pooled: Array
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
            read_row(pixels[t], valid[t], top + y + 1, left - 1, tables, rows[(y + 2) % 3, t])
        for member in range(members if y >= 0 else 0):
            for x in range(0, width, ROWS):
                count = min(ROWS, width - x)
                sums[:] = 0
                for t in range(dates):
                    seen = 0
                    for i in range(count):
                        seen |= valid[t, top + y, left + x + i] << i
                    if not seen:
                        continue
                    for c in range(0, FEATURES, LANES):
                        bias = load(biases, (member, t, c))
                        six = bias, bias, bias, bias, bias, bias
                        for dy in range(3):
                            at = (y + dy) % 3, t, x * bands
                            six = simd.accumulate(six, rows, at, bands, kernels, 3 * member + dy, c)
                        for i in range(ROWS):
                            store(features, (i, c), _silu(six[i]))
                    for c in range(0, FEATURES, LANES):
                        six = zeros(), zeros(), zeros(), zeros(), zeros(), zeros()
                        six = simd.accumulate(six, features, (0, 0), FEATURES, scorers, member, c)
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


@inlined
def weight(score: Any) -> Any:
    return exp(clip(score, -SCORE_LIMIT, SCORE_LIMIT))


@inlined
def moments(total: Any, first: Any, second: Any) -> tuple[Any, Any]:
    """Turn the sums into the weighted mean and deviation."""
    share = 1.0 / (total + LEAST_WEIGHT)
    mean = first * share
    return mean, simd.sqrt(clip(second * share - mean * mean, 0.0, np.inf) + LEAST_VARIANCE)


def pooled_forward(network: Attention, images: Tensor, valid: Tensor, days: Tensor) -> Tensor:
    batch, dates, _, height, width = images.shape
    stacked = images.flatten(0, 1).contiguous(memory_format=torch.channels_last)
    features = F.silu(network.features(stacked).add_(network.day_code(days.flatten())))
    features = features.permute(0, 2, 3, 1).reshape(batch, dates, -1, FEATURES).contiguous()
    scores = F.linear(features, network.scores.weight.flatten(1))
    pooled = _Pooling.apply(features, scores, valid.flatten(2).contiguous().numpy())
    return network.head(pooled.view(batch, height, width, -1).permute(0, 3, 1, 2))


class _Pooling(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, scores: Tensor, valid: Array) -> Tensor:
        batch, _, pixels, _ = features.shape
        pooled = features.new_empty(batch, pixels, 2 * FEATURES)
        totals = np.empty((batch, pixels, FEATURES), np.float32)
        inputs = features.detach().numpy(), scores.detach().numpy(), valid
        _pool_features(*inputs, totals, pooled.numpy())
        ctx.kept = *inputs, totals, pooled.detach().numpy()
        return pooled

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        d_features, d_scores = gradients[0].new_empty(2, *ctx.kept[0].shape)
        _pool_features_backward(
            *ctx.kept, gradients[0].contiguous().numpy(), d_features.numpy(), d_scores.numpy()
        )
        # Where the limit holds, a score has no effect.
        within = torch.from_numpy(ctx.kept[1])
        d_scores = torch.ops.aten.hardtanh_backward(d_scores, within, -SCORE_LIMIT, SCORE_LIMIT)
        return d_features, d_scores, None


@kernel
def _pool_features(
    features: Array, scores: Array, valid: Array, inverse_totals: Array, pooled: Array
) -> None:
    for n in range(valid.shape[0]):
        for p in range(valid.shape[2]):
            for c in range(0, FEATURES, LANES):
                total = first = second = zeros()
                for t in range(valid.shape[1]):
                    if valid[n, t, p]:
                        w, f = weight(load(scores, (n, t, p, c))), load(features, (n, t, p, c))
                        total, first, second = total + w, first + w * f, second + w * f * f
                mean, deviation = moments(total, first, second)
                store(inverse_totals, (n, p, c), 1.0 / (total + LEAST_WEIGHT))
                store(pooled, (n, p, c), mean)
                store(pooled, (n, p, FEATURES + c), deviation)


@kernel
def _pool_features_backward(
    features: Array,
    scores: Array,
    valid: Array,
    inverse_totals: Array,
    pooled: Array,
    d_pooled: Array,
    d_features: Array,
    d_scores: Array,
) -> None:
    for n in range(valid.shape[0]):
        for p in range(valid.shape[2]):
            for c in range(0, FEATURES, LANES):
                mean, deviation = load(pooled, (n, p, c)), load(pooled, (n, p, FEATURES + c))
                d_mean = load(d_pooled, (n, p, c))
                d_variance = 0.5 * load(d_pooled, (n, p, FEATURES + c)) / deviation
                variance = deviation * deviation - LEAST_VARIANCE
                for t in range(valid.shape[1]):
                    at = (n, t, p, c)
                    w = weight(load(scores, at)) * load(inverse_totals, (n, p, c))
                    w, off = w * np.float32(valid[n, t, p]), load(features, at) - mean
                    store(d_features, at, w * (d_mean + 2.0 * off * d_variance))
                    store(d_scores, at, w * (d_mean * off + d_variance * (off * off - variance)))
