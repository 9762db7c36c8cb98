"""How the kernels see an image: channels last, in a border of zeros, a block at a time.

With the border, a convolution's tap is a fixed offset, and no load needs a mask.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

BORDER = 2
_BORDER = tl.constexpr(BORDER)


def canvas_shape(height: int, width: int, channels: int) -> tuple[int, int, int]:
    return height + 2 * BORDER, width + 2 * BORDER, channels


def inside(canvas: Tensor) -> Tensor:
    """From (image, y, x, channel) with its border to a view (image, channel, y, x) without."""
    return canvas[:, BORDER:-BORDER, BORDER:-BORDER].permute(0, 3, 1, 2)


def on_canvas(images: Tensor) -> Tensor:
    """The inverse of `inside`."""
    return torch.nn.functional.pad(images.permute(0, 2, 3, 1), (0, 0, *(BORDER,) * 4)).contiguous()


def count_blocks(rows: slice, columns: slice, block: tuple[int, int]) -> int:
    return -((rows.start - rows.stop) // block[0]) * -((columns.start - columns.stop) // block[1])


@triton.jit
def pitch_and_plane(height, width):
    """The pixels in a canvas's row, and in all of it."""
    return width + 2 * _BORDER, (width + 2 * _BORDER).to(tl.int64) * (height + 2 * _BORDER)


@triton.jit
def block_corner(block, top, left, right, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    across = tl.cdiv(right - left, COLUMNS)
    return top + block // across * ROWS, left + block % across * COLUMNS


@triton.jit
def block_pixels(y0, x0, height, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Rows, columns, places on the canvas, and which are real: the rest repeat the last."""
    i = tl.arange(0, ROWS * COLUMNS)
    y, x = y0 + i // COLUMNS, x0 + i % COLUMNS
    real = (y < height) & (x < width)
    y, x = tl.minimum(y, height - 1), tl.minimum(x, width - 1)
    return y, x, (y + _BORDER) * (width + 2 * _BORDER) + x + _BORDER, real
