"""One date of the ConvLSTM in one kernel: both convolutions, the gates and the new state.

A block of pixels is the rows of a matrix product, whose columns are gates and whose inner
dimension runs over the taps. The gates never leave the registers, unless training keeps them.
"""

import triton
import triton.language as tl

from xchm.engines.cuda.im2col import block_corner, block_pixels, pitch_and_plane
from xchm.networks import convlstm

HIDDEN, GATES = tl.constexpr(convlstm.HIDDEN), tl.constexpr(convlstm.GATES)
SPILL = tl.constexpr(16)  # Room for the taps of 13 bands that don't fit in five lines.
_SIZES = ["images", "height", "width", "top", "left", "right"]


@triton.jit
def _tanh(x, PTX: tl.constexpr):
    if PTX:  # One instruction, and as exact as float16. Triton's interpreter lacks it.
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], x.dtype, True, 1)
    else:  # noqa: RET505
        return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def _sigmoid(x, PTX: tl.constexpr):
    return 0.5 * _tanh(0.5 * x, PTX) + 0.5


@triton.jit
def _halves(x):
    return x.reshape(x.shape[0], 2, x.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit(do_not_specialize=_SIZES)
def forward_step(
    inputs, valid, hidden, cell, new_hidden, new_cell, weights, bias,
    spill, spill_weights, edges, activations,
    images, height, width, top, left, right,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, CHANNELS: tl.constexpr, PTX: tl.constexpr,
):  # fmt: skip
    """``weights`` are (image, tap, gate, channel), the hidden state's nine taps first.

    With ``edges``, the images are members. They share ``valid`` and ``inputs``, which are the
    lines of a folded kernel's five rows. With ``activations``, the images are a batch. They
    share the weights, and ``inputs`` are features under nine taps.
    """
    FOLDED: tl.constexpr = edges is not None
    TAPS: tl.constexpr = 14 if FOLDED else 18
    # Programs that read the same inputs run together, and find them in the cache.
    part, rest = tl.program_id(0) % (HIDDEN // CHANNELS), tl.program_id(0) // (HIDDEN // CHANNELS)
    image = rest % images
    y0, x0 = block_corner(rest // images, top, left, right, ROWS, COLUMNS)
    y, x, place, real = block_pixels(y0, x0, height, width, ROWS, COLUMNS)
    pitch, plane = pitch_and_plane(height, width)
    own = image * plane * HIDDEN
    if FOLDED:
        weights += image * (TAPS * GATES * HIDDEN)
        bias += image * GATES
    else:
        inputs += own
        valid += image * height * width

    column, k = tl.arange(0, 4 * CHANNELS), tl.arange(0, HIDDEN)
    gate = column // CHANNELS * HIDDEN + part * CHANNELS + column % CHANNELS
    total = tl.zeros((ROWS * COLUMNS, 4 * CHANNELS), tl.float32)
    for tap in range(TAPS):
        shift = (tap % 9 // 3 - 1) * pitch + tap % 3 - 1
        if FOLDED:
            shift = tl.where(tap < 9, shift, (tap - 11) * pitch)
        source = tl.where(tap < 9, hidden + own, inputs) + shift * HIDDEN
        left_side = tl.load(source + (place[:, None] * HIDDEN + k[None, :]))
        right_side = tl.load(weights + tap * GATES * HIDDEN + (gate[None, :] * HIDDEN + k[:, None]))
        total = tl.dot(left_side, right_side, total)
    if spill is not None:
        s = tl.arange(0, SPILL)
        spilt = tl.load(spill + place[:, None] * SPILL + s[None, :])
        spill_weights += image * GATES * SPILL
        total = tl.dot(spilt, tl.load(spill_weights + gate[None, :] * SPILL + s[:, None]), total)
    if FOLDED:
        for side in range(4):  # In the order of `EdgeCorrection.edges`.
            level = side < 2
            line = side % 2 * (tl.where(level, height, width) - 1)
            ahead = line - tl.where(level, y0, x0)
            if (ahead >= 0) & (ahead < tl.where(level, ROWS, COLUMNS)):
                entry = tl.where(level, side * width + x, 2 * width + (side - 2) * height + y)
                ring = edges + (entry[:, None] * images + image) * GATES + gate[None, :]
                total -= tl.load(ring, (tl.where(level, y, x) == line)[:, None], 0.0)

    first, second = _halves(total + tl.load(bias + gate)[None, :])
    i, f = _halves(first)
    o, g = _halves(second)
    i, f, o, g = _sigmoid(i, PTX), _sigmoid(f, PTX), _sigmoid(o, PTX), _tanh(g, PTX)
    channel = part * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    at, real = place[:, None] * HIDDEN + channel, real[:, None]
    seen = tl.load(valid + y * width + x)[:, None] > 0
    before = tl.load(cell + own + at)
    after = tl.where(seen, f * before + i * g, before)
    tl.store(new_cell + own + at, after, real)
    output = (o * _tanh(after, PTX)).to(hidden.dtype.element_ty)
    tl.store(new_hidden + own + at, tl.where(seen, output, tl.load(hidden + own + at, ~seen)), real)
    if activations is not None:
        _store_gates(activations + 4 * own + (place[:, None] * GATES + channel), i, f, o, g, real)


@triton.jit
def _store_gates(where, i, f, o, g, mask):
    tl.store(where, i, mask)
    tl.store(where + HIDDEN, f, mask)
    tl.store(where + 2 * HIDDEN, o, mask)
    tl.store(where + 3 * HIDDEN, g, mask)


@triton.jit(do_not_specialize=_SIZES[:3])
def backward_step(
    activations, d_later, valid, cell, new_cell, d_hidden, d_cell, weights,
    images, height, width,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, PTX: tl.constexpr,
):  # fmt: skip
    """Undo `forward_step` for a batch: its ``activations`` become the gates' gradients.

    ``d_later`` are those of the next date, and ``weights`` the hidden state's nine taps.
    ``d_hidden`` holds only what passed unchanged through dates on which a pixel was missing.
    """
    image = tl.program_id(0) % images
    y0, x0 = block_corner(tl.program_id(0) // images, 0, 0, width, ROWS, COLUMNS)
    y, x, place, real = block_pixels(y0, x0, height, width, ROWS, COLUMNS)
    pitch, plane = pitch_and_plane(height, width)
    own, k = image * plane * HIDDEN, tl.arange(0, HIDDEN)
    at, gates_at = place[:, None] * HIDDEN + k[None, :], place[:, None] * GATES + k[None, :]

    d_output = tl.load(d_hidden + own + at)
    for piece in range(9 * 4):
        tap = piece // 4
        shift = (1 - tap // 3) * pitch + 1 - tap % 3
        left_side = tl.load(d_later + 4 * own + (shift * GATES + piece % 4 * HIDDEN) + gates_at)
        right_side = tl.load(weights + piece * HIDDEN * HIDDEN + (k[:, None] * HIDDEN + k[None, :]))
        d_output = tl.dot(left_side, right_side, d_output)

    kept = activations + 4 * own + gates_at
    i, f = tl.load(kept).to(tl.float32), tl.load(kept + HIDDEN).to(tl.float32)
    o, g = tl.load(kept + 2 * HIDDEN).to(tl.float32), tl.load(kept + 3 * HIDDEN).to(tl.float32)
    seen, real = tl.load(valid + (image * height + y) * width + x)[:, None] > 0, real[:, None]
    tl.store(d_hidden + own + at, tl.where(seen, 0.0, d_output), real)
    d_output, squashed = tl.where(seen, d_output, 0.0), _tanh(tl.load(new_cell + own + at), PTX)
    d_after = tl.load(d_cell + own + at, seen, 0.0) + d_output * o * (1 - squashed * squashed)
    tl.store(d_cell + own + at, d_after * f, real & seen)
    d_i, d_f = d_after * g * i * (1 - i), d_after * tl.load(cell + own + at) * f * (1 - f)
    _store_gates(kept, d_i, d_f, d_output * squashed * o * (1 - o), d_after * i * (1 - g * g), real)
