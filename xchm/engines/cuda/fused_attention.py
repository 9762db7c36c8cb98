"""The attention ensemble: one kernel takes a block of pixels through all dates in registers."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from xchm.core.windows import Window, widen
from xchm.engines.cuda.im2col import (
    LINE,
    Im2Col,
    block_corner,
    block_pixels,
    count_blocks,
    pitch_and_plane,
    row_taps,
)
from xchm.networks.attention import FEATURES, SCORE_LIMIT, Attention
from xchm.networks.inputs import InputTile, Scalings

_BLOCK = 8, 8


class FusedAttention:
    def __init__(
        self, networks: Sequence[Attention], scalings: Scalings, device: torch.device
    ) -> None:
        self.networks = [network.requires_grad_(False).to(device) for network in networks]
        self.scalings, scaling = scalings, scalings[0][:2]
        self.im2col = Im2Col(
            row_taps(len(scaling[0]), 1), LINE, torch.tensor(scaling, device=device)
        )
        kernels = [network.features.weight for network in self.networks]
        rows = [self.im2col.weights(kernel, row) for kernel in kernels for row in (-1, 0, 1)]
        self.kernels = torch.stack(rows).half()
        self.scorers = torch.stack([n.scores.weight.flatten(1) for n in self.networks]).half()

    def bytes_needed(self, dates: int, height: int, width: int) -> int:
        return (dates * LINE * 2 + (len(self.networks) + 4) * 3 * FEATURES * 4) * height * width

    def __call__(self, tile: InputTile, keep: Window) -> Tensor:
        pixels, valid = tile.optical.values, tile.optical.valid.view(torch.int8)
        (dates, height, width), members = valid.shape, len(self.networks)
        biases = torch.stack([network.day_biases(tile.days) for network in self.networks])
        sums = biases.new_empty(members, height, width, 3 * FEATURES)
        (rows, columns), inner = widen(keep, 1, (height, width))
        _pool[(count_blocks(rows, columns, _BLOCK) * members,)](
            self.im2col(pixels, valid), valid, self.kernels, self.scorers, biases.contiguous(),
            sums, members, dates, height, width, rows.start, columns.start, columns.stop,
            *_BLOCK, LINE, FEATURES, SCORE_LIMIT, num_stages=2, enable_fp_fusion=True,
        )  # fmt: skip
        pairs = zip(self.networks, sums[:, None, rows, columns].movedim(-1, 2), strict=True)
        return torch.cat([network.read_out(summary) for network, summary in pairs])[:, :, *inner]


@triton.jit(do_not_specialize=["members", "dates", "height", "width", "top", "left", "right"])
def _pool(
    lines, valid, kernels, scorers, biases, sums,
    members, dates, height, width, top, left, right,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, LINE: tl.constexpr, FEATURES: tl.constexpr,
    LIMIT: tl.constexpr,
):  # fmt: skip
    member = tl.program_id(0) % members
    y0, x0 = block_corner(tl.program_id(0) // members, top, left, right, ROWS, COLUMNS)
    y, x, place, real = block_pixels(y0, x0, height, width, ROWS, COLUMNS)
    pitch, plane = pitch_and_plane(height, width)
    k, c = tl.arange(0, LINE), tl.arange(0, FEATURES)
    kernel = kernels + (member * 3 * FEATURES + c[None, :]) * LINE + k[:, None]
    above, level = tl.load(kernel), tl.load(kernel + FEATURES * LINE)
    below = tl.load(kernel + 2 * FEATURES * LINE)
    scorer = tl.load(scorers + (member * FEATURES + c[None, :]) * FEATURES + c[:, None])

    total = tl.zeros((ROWS * COLUMNS, FEATURES), tl.float32)
    first, second = total, total
    at, area = place[:, None] * LINE + k[None, :], height.to(tl.int64) * width
    for date in range(dates):
        line = lines + date * plane * LINE + at
        features = tl.dot(tl.load(line - pitch * LINE), above)
        features = tl.dot(tl.load(line), level, features)
        features = tl.dot(tl.load(line + pitch * LINE), below, features)
        features += tl.load(biases + (member * dates + date) * FEATURES + c)[None, :]
        features *= tl.sigmoid(features)
        scores = tl.dot(features.to(tl.float16), scorer)
        seen = tl.load(valid + date * area + (y * width + x))[:, None] > 0
        weights = tl.where(seen, tl.exp(tl.clamp(scores, -LIMIT, LIMIT)), 0.0)
        total += weights
        first += weights * features
        second += weights * features * features
    out = sums + (member * area + y[:, None] * width + x[:, None]) * (3 * FEATURES) + c[None, :]
    tl.store(out, total, real[:, None])
    tl.store(out + FEATURES, first, real[:, None])
    tl.store(out + 2 * FEATURES, second, real[:, None])
