"""Products of int16 in pairs, which x86 processors take at up to twice the rate of float32.

A vector then carries two int16 a lane, or one int32 sum, in the bits of its floats.
"""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from xchm.networks.cpu.simd import INSTRUCTIONS, LANES, vector

HAS_PAIRS = "+avx2" in INSTRUCTIONS
# Where there is VNNI, LLVM merges this instruction with the sum that follows it.
_NAME, _WIDTH = (
    ("llvm.x86.avx512.pmaddw.d.512", 16)
    if "+avx512bw" in INSTRUCTIONS
    else ("llvm.x86.avx2.pmadd.wd", 8)
)
_SUMS = ir.VectorType(ir.IntType(32), LANES)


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
    """``sums + a * b``, in pairs if the array that they were loaded from is of int32."""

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
