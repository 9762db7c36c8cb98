"""A vector of float32 for Numba kernels, two registers wide on any processor.

Numba's automatic vectoriser gives up on loops with dozens of loads and stores, which is what
a Winograd transform is. With this type the kernels say what is a vector, and LLVM picks the
instructions. `load` and `store` check no bounds: callers pad their arrays.

An x86 processor multiplies pairs of int16 at up to twice the rate of float32. For those products,
each lane of a vector carries two int16, or one int32 sum, in the bits of its float.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from xchm.core.internals import numba_code_helpers, numba_instructions

cgutils = numba_code_helpers()

INSTRUCTIONS = numba_instructions()
LANES = 32 if "+avx512f" in INSTRUCTIONS else 16

inlined: Callable[..., Any] = numba.njit(forceinline=True, error_model="numpy", _nrt=False)

_FLOATS, _WORDS, _HALVES = (
    ir.VectorType(element, LANES) for element in (ir.FloatType(), ir.IntType(32), ir.IntType(16))
)


HAS_INT16_PRODUCTS = "+avx2" in INSTRUCTIONS
# Where there is VNNI, LLVM merges this instruction with the sum that follows it.
_NAME, _WIDTH = (
    ("llvm.x86.avx512.pmaddw.d.512", 16)
    if "+avx512bw" in INSTRUCTIONS
    else ("llvm.x86.avx2.pmadd.wd", 8)
)
_SUMS = ir.VectorType(ir.IntType(32), LANES)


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
