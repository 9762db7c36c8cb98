"""How the kernels see an image: channels last, padded with zeros, with neighbours side by side.

With the padding, a convolution's tap is a fixed offset, and no load needs a mask. With each
pixel's neighbours in its row beside it (im2col), a convolution on the bands is one matrix product
per kernel row, for all members alike.
"""

from collections.abc import Sequence
from itertools import product

import torch
import triton
import triton.language as tl
from torch import Tensor

from xchm.networks.inputs import DARK_LEVEL

BORDER = 2
_BORDER = tl.constexpr(BORDER)

LINE = 64
_BLOCK = 128
Tap = tuple[int, int, int]  # A band, and an offset in rows and in columns.


def padded_shape(height: int, width: int, channels: int) -> tuple[int, int, int]:
    return height + 2 * BORDER, width + 2 * BORDER, channels


def unpad(padded: Tensor) -> Tensor:
    """View padded (image, y, x, channel) as (image, channel, y, x) without its padding."""
    return padded[:, BORDER:-BORDER, BORDER:-BORDER].permute(0, 3, 1, 2)


def pad(images: Tensor) -> Tensor:
    """Undo `unpad`."""
    return torch.nn.functional.pad(images.permute(0, 2, 3, 1), (0, 0, *(BORDER,) * 4)).contiguous()


def count_blocks(rows: slice, columns: slice, block: tuple[int, int]) -> int:
    return -((rows.start - rows.stop) // block[0]) * -((columns.start - columns.stop) // block[1])


@triton.jit
def pitch_and_plane(height, width):
    """Count the pixels in a padded image's row, and in all of it."""
    return width + 2 * _BORDER, (width + 2 * _BORDER).to(tl.int64) * (height + 2 * _BORDER)


@triton.jit
def block_corner(block, top, left, right, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    across = tl.cdiv(right - left, COLUMNS)
    return top + block // across * ROWS, left + block % across * COLUMNS


@triton.jit
def block_pixels(y0, x0, height, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Give rows, columns, padded places, and which are real: the rest repeat the last."""
    i = tl.arange(0, ROWS * COLUMNS)
    y, x = y0 + i // COLUMNS, x0 + i % COLUMNS
    real = (y < height) & (x < width)
    y, x = tl.minimum(y, height - 1), tl.minimum(x, width - 1)
    return y, x, (y + _BORDER) * (width + 2 * _BORDER) + x + _BORDER, real


class Im2Col:
    """What to gather for each pixel. Channels beyond ``taps`` hold zeros."""

    def __init__(self, taps: Sequence[Tap], channels: int, scaling: Tensor) -> None:
        self.count, self.channels, self.scaling = len(taps), channels, scaling
        padded = [*taps, *[(-1, 0, 0)] * (channels - len(taps))]
        self.taps = torch.tensor(padded, dtype=torch.int32, device=scaling.device)

    def __call__(self, pixels: Tensor, valid: Tensor) -> Tensor:
        """Standardise and gather int16 (date, band, y, x) into one padded image per date."""
        dates, bands, height, width = pixels.shape
        shape = padded_shape(height, width, self.channels)
        lines = pixels.new_empty(dates, *shape, dtype=torch.float16)
        _gather[-(-shape[0] * shape[1] // _BLOCK), dates](
            pixels, valid, self.taps, self.scaling, lines, bands, height, width,
            DARK_LEVEL, BORDER, self.channels, _BLOCK, enable_fp_fusion=True,
        )  # fmt: skip
        return lines

    def weights(self, kernel: Tensor, row: int = 0) -> Tensor:
        """Give the (output, channel) matrix of an (output, band, y, x) kernel's ``row``."""
        band, down, across = self.taps[: self.count].long().T
        radius = kernel.shape[2] // 2
        chosen = kernel[:, band, down + row + radius, across + radius]
        return torch.nn.functional.pad(chosen, (0, self.channels - self.count))


def row_taps(bands: int, radius: int) -> list[Tap]:
    return [(band, 0, x) for x, band in product(range(-radius, radius + 1), range(bands))]


@triton.jit(do_not_specialize=["bands", "height", "width"])
def _gather(
    pixels, valid, taps, scaling, lines, bands, height, width,
    DARK_LEVEL: tl.constexpr, BORDER: tl.constexpr, CHANNELS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    date, pitch = tl.program_id(1).to(tl.int64), width + 2 * BORDER
    plane = pitch * (height + 2 * BORDER)
    place = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    channel = tl.arange(0, CHANNELS)[:, None]
    band = tl.load(taps + 3 * channel)
    y = place // pitch - BORDER + tl.load(taps + 3 * channel + 1)
    x = place % pitch - BORDER + tl.load(taps + 3 * channel + 2)
    real = (band >= 0) & (y >= 0) & (y < height) & (x >= 0) & (x < width)
    first = pixels + date * bands * height * width
    seen = tl.load(valid + date * height * width + (y * width + x), real, 0) > 0
    number = tl.load(first + ((band * height + y) * width + x), real, 0).to(tl.float32)
    centre = tl.load(scaling + band, band >= 0, 0.0)
    scale = 1 / tl.load(scaling + bands + band, band >= 0, 1.0)
    value = tl.where(seen, (tl.log(number + DARK_LEVEL) - centre) * scale, 0.0)
    tl.store(lines + date * plane * CHANNELS + (place * CHANNELS + channel), value, place < plane)
