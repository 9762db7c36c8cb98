"""A vector of float32 for Numba kernels, two registers wide, and matrix products made of it.

Numba's automatic vectoriser gives up on loops with dozens of loads and stores, which is what
a Winograd transform is. With this type the kernels say what is a vector, and LLVM picks the
instructions. `load` and `store` check no bounds: callers pad their arrays.

An x86 processor multiplies pairs of int16 at up to twice the rate of float32. For those products,
each lane of a vector carries two int16, or one int32 sum, in the bits of its float.

The matrix products are small, and their right-hand side is packed once. BLAS packs both operands
at every call, which is a large share of products this small, and has a thread pool of its own to
keep in check.

For int16 products, all rows and columns are scaled to the same length. No number can then pass 2¹⁵
and, by Cauchy and Schwarz, no sum 2³¹, whatever the imagery. The rounding is about a ten-thousandth
of a typical number: a tenth of bfloat16's.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable
from torch import Tensor

from xchm.core.internals import numba_code_helpers, numba_instructions
from xchm.core.jit import kernel

cgutils = numba_code_helpers()

INSTRUCTIONS = numba_instructions()
LANES = 32 if "+avx512f" in INSTRUCTIONS else 16

inlined: Callable[..., Any] = numba.njit(forceinline=True, error_model="numpy", _nrt=False)

_FLOATS, _WORDS, _HALVES = (
    ir.VectorType(element, LANES) for element in (ir.FloatType(), ir.IntType(32), ir.IntType(16))
)


HAS_INT16_PRODUCTS = "+avx2" in INSTRUCTIONS
# Where there is VNNI, LLVM merges this instruction with the sum that follows it.
_WIDTH = 16 if "+avx512bw" in INSTRUCTIONS else 8
_NAME = {16: "llvm.x86.avx512.pmaddw.d.512", 8: "llvm.x86.avx2.pmadd.wd"}[_WIDTH]
_SUMS = ir.VectorType(ir.IntType(32), LANES)


ROWS = 6  # Twelve accumulator registers, which leaves AVX2 four for the operands.

_LENGTH = 32_760
_TINY = 1e-12


class Vector(types.Type):
    def __init__(self) -> None:
        super().__init__(name=f"float32x{LANES}")


vector = Vector()


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, _FLOATS)


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    array_type, index_type = signature.args[:2]
    array = context.make_array(array_type)(context, builder, args[0])
    index = [
        context.cast(builder, value, kind, types.intp)
        for value, kind in zip(cgutils.unpack_tuple(builder, args[1]), index_type, strict=True)
    ]
    return cgutils.get_item_pointer(context, builder, array_type, array, index)


def _vector_address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    stored = {32: _FLOATS, 16: _HALVES}[signature.args[0].dtype.bitwidth]
    pointer = _address(context, builder, signature, args)
    return builder.bitcast(pointer, stored.as_pointer()), stored


def _broadcast(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    if kind == vector:
        return value
    scalar = context.cast(builder, value, kind, types.float32)
    first = builder.insert_element(_FLOATS(ir.Undefined), scalar, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, _WORDS(0))


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """Load `LANES` values from ``array[index]`` on. An int32 array's bits come as they are."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, stored = _vector_address(context, builder, signature, args)
        return builder.load(address, typ=stored, align=2)

    return vector(array, index), generate


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Store a vector from ``array[index]`` on. For int16 it is rounded, and must fit."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address, _ = _vector_address(context, builder, signature, args)
        result = _broadcast(context, builder, args[2], value)
        if array.dtype == types.int16:  # A sum this large keeps a whole number in its low bits.
            result = builder.fadd(result, _FLOATS(1.5 * 2**23), flags=["contract"])
            result = builder.trunc(builder.bitcast(result, _WORDS), _HALVES)
        builder.store(result, address, align=2)

    return types.void(array, index, value), generate


@intrinsic
def repeat(_: Any, array: Any, index: Any) -> Any:
    """Put ``array[index]`` in every lane."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = _address(context, builder, signature, args)
        address = builder.bitcast(address, ir.FloatType().as_pointer())
        value = builder.load(address, typ=ir.FloatType())
        return _broadcast(context, builder, value, types.float32)

    return vector(array, index), generate


def _generator(emit: Callable[..., Any]) -> Callable[..., Any]:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        operands = zip(args, signature.args, strict=True)
        return emit(builder, *(_broadcast(context, builder, *operand) for operand in operands))

    return generate


def _define(operation: Any, instruction: str) -> None:
    def emit(builder: Any, a: Any, b: Any) -> Any:
        # "contract" lets LLVM fuse a product and a sum, and changes nothing else.
        return getattr(builder, instruction)(a, b, flags=["contract"])

    @type_callable(operation)
    def result_type(_: Any) -> Any:
        return lambda left, right: vector if vector in (left, right) else None

    for operands in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
        lower_builtin(operation, *operands)(_generator(emit))


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
_define(operator.truediv, "fdiv")


@intrinsic
def clip(_: Any, value: Any, low: Any, high: Any) -> Any:
    def emit(builder: Any, value: Any, low: Any, high: Any) -> Any:
        value = builder.select(builder.fcmp_ordered("<", value, low), low, value)
        return builder.select(builder.fcmp_ordered(">", value, high), high, value)

    return vector(value, low, high), _generator(emit)


@intrinsic
def sqrt(_: Any, value: Any) -> Any:
    def emit(builder: Any, value: Any) -> Any:
        kind = ir.FunctionType(_FLOATS, [_FLOATS])
        root = cgutils.get_or_insert_function(builder.module, kind, f"llvm.sqrt.v{LANES}f32")
        return builder.call(root, [value])

    return vector(value), _generator(emit)


@intrinsic
def _low_bits_as_exponent(_: Any, value: Any) -> Any:
    def emit(builder: Any, value: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(value, _WORDS), _WORDS(23)), _FLOATS)

    return vector(value), _generator(emit)


_ROUNDER = 1.5 * 2**23 + 127  # A sum with this keeps only a whole number, with an exponent's bias.


@inlined
def exp(x: Any) -> Any:
    """Approximate to a relative error of 3e-7 times (1 + |x|), up to ±80."""
    power = clip(x, -80.0, 80.0) * 1.4426950408889634
    whole = power + _ROUNDER
    f = power - (whole - _ROUNDER)
    high = ((1.32764718e-3 * f + 9.67554133e-3) * f + 5.55071327e-2) * f + 0.240221197
    return ((high * f + 0.693146967) * f + 1.00000007) * _low_bits_as_exponent(whole)


@intrinsic
def zeros(_: Any) -> Any:
    return vector(), lambda *_: _FLOATS(None)


@intrinsic
def total(_: Any, value: Any) -> Any:
    """Add up the lanes."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(ir.FloatType(), [ir.FloatType(), _FLOATS])
        name = f"llvm.vector.reduce.fadd.v{LANES}f32"
        add = cgutils.get_or_insert_function(builder.module, kind, name)
        return builder.call(add, [ir.FloatType()(0), args[0]], fastmath=["reassoc", "nsz"])

    return types.float32(value), generate


def _pick(builder: Any, first: Any, second: Any, lanes: range) -> Any:
    return builder.shuffle_vector(
        first, second, ir.VectorType(ir.IntType(32), len(lanes))([*lanes])
    )


def _products(builder: Any, a: Any, b: Any) -> Any:
    shorts = ir.VectorType(ir.IntType(16), 2 * _WIDTH)
    kind = ir.FunctionType(ir.VectorType(ir.IntType(32), _WIDTH), [shorts, shorts])
    multiply, registers = cgutils.get_or_insert_function(builder.module, kind, _NAME), []
    for start in range(0, LANES, _WIDTH):
        parts = (_pick(builder, x, x, range(start, start + _WIDTH)) for x in (a, b))
        registers.append(builder.call(multiply, [builder.bitcast(part, shorts) for part in parts]))
    while len(registers) > 1:
        first, second, *rest = registers
        registers = [*rest, _pick(builder, first, second, range(2 * first.type.count))]
    return registers[0]


@intrinsic
def add_product(_: Any, sums: Any, a: Any, b: Any, source: Any) -> Any:
    """Give ``sums + a * b``, of int16 pairs if they were loaded from an array of int32."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if source.dtype == types.float32:
            product = builder.fmul(args[1], args[2], flags=["contract"])
            return builder.fadd(args[0], product, flags=["contract"])
        whole = builder.add(builder.bitcast(args[0], _SUMS), _products(builder, *args[1:3]))
        return builder.bitcast(whole, args[0].type)

    return vector(sums, a, b, source), generate


@intrinsic
def to_floats(_: Any, sums: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.sitofp(builder.bitcast(args[0], _SUMS), args[0].type)

    return vector(sums), generate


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
