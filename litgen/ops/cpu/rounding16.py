"""Round inputs and 16-bit weights to 16-bit integers, a block of a row at a time.

A block's step follows its L2 norm. The product of the two sides' norms stays under 2**31, so a block's sum cannot
overflow. The weights' step is a power of two, which keeps all but the smallest bfloat16 weights exact.
"""

import math

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from litgen.ops.cpu.partition import part_range
from litgen.ops.cpu.registers import (
    FLOATS,
    INTS,
    SHORTS,
    multiply_add,
)
from litgen.ops.cpu.simd import (
    BFLOAT16,
    F32,
    FLOAT16,
    HAS_AVX512,
    HAS_BF16_DOT,
    I16,
    I32,
    LANES,
    ROUNDER,
    WIDTH,
    Pointer,
    at,
    call,
    fma,
    load_whole,
    magnitude,
    maximum,
    reduce_max,
    reduce_sum,
    shuffle,
    splat,
    store_shorts,
    widen,
)

MAX_BLOCK = 256  # inputs that share a step
_INPUT_NORM = np.float32(65400)  # the weights' is under 32,768, and rounding adds at most 8 to each
_WIDENED = ir.VectorType(F32, 2 * LANES)  # a register of weights, in float32


def block_size(inputs: int) -> int:
    """Cut a row into blocks of nearly equal length."""
    num_blocks = math.ceil(inputs / MAX_BLOCK)
    return math.ceil(inputs / num_blocks / WIDTH) * WIDTH


def round_inputs(
    part: int, parts: int, rows: int, out: Pointer, steps: Pointer, x: Pointer, inputs: int, block: int
) -> None:
    """Write `x` as (blocks, rows, block) 16-bit integers, and their steps as (blocks, rows)."""
    num_blocks = (inputs + block - 1) // block
    for row in range(*part_range(rows, part, parts)):
        for block_index in range(num_blocks):
            start = block_index * block
            source = at(x, row * inputs + start)
            length = min(block, inputs - start)
            highest = splat(1e-30)
            squares = splat(0.0)
            for i in range(0, length, WIDTH):
                value = load_whole(source, i)
                highest = maximum(highest, magnitude(value))
                squares = fma(value, value, squares)
            largest = reduce_max(highest)
            unit = np.float32(1)
            if not 1e-15 < largest < 1e15:  # the squares are out of float32's range
                unit = largest
                squares = splat(0.0)
                for i in range(0, length, WIDTH):
                    value = load_whole(source, i) / unit
                    squares = fma(value, value, squares)
            step = math.sqrt(reduce_sum(squares)) * (unit / _INPUT_NORM)
            if step < largest / np.float32(32767):  # a NaN stays
                step = largest / np.float32(32767)
            index = block_index * rows + row
            steps[index] = step
            for i in range(0, length, WIDTH):
                rounded = fma(load_whole(source, i), np.float32(1) / step, ROUNDER)
                store_shorts(at(out, (index * block + i) // 2), rounded)


def float_order(dtype: types.Type) -> list[int]:
    """List which of a register's weights each lane of `_to_floats` holds."""
    if dtype == BFLOAT16:
        return [*range(0, 2 * LANES, 2), *range(1, 2 * LANES, 2)]
    return list(range(2 * LANES))


def _to_floats(builder: ir.IRBuilder, words: ir.Value, dtype: types.Type) -> ir.Value:
    if dtype == FLOAT16:
        return widen(builder, builder.bitcast(words, SHORTS), dtype)
    even = builder.shl(words, INTS(16))
    odd = builder.and_(words, INTS(0xFFFF0000))
    return builder.bitcast(shuffle(builder, even, odd, list(range(2 * LANES))), _WIDENED)


def _split_words(builder: ir.IRBuilder, values: ir.Value, dtype: types.Type) -> list[ir.Value]:
    """Sort values in `float_order` into those of each word's first weight and those of its second."""
    sides = ([float_order(dtype).index(2 * lane + side) for lane in range(LANES)] for side in (0, 1))
    return [shuffle(builder, values, values, lanes) for lanes in sides]


class _BFloat(ir.Type):
    """LLVM's bfloat16, for which llvmlite has no class."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


class Squares:
    """Sums the squares of registers of weights."""

    def __init__(self, builder: ir.IRBuilder, dtype: types.Type) -> None:
        self._builder = builder
        self._dtype = dtype
        self._has_dot = dtype == BFLOAT16 and HAS_BF16_DOT
        # Without it a word's two weights have a sum each, so that neither waits for the other.
        self._sums = cgutils.alloca_once_value(builder, (FLOATS if self._has_dot else _WIDENED)(None))

    def add(self, words: ir.Value) -> None:
        builder = self._builder
        sums = builder.load(self._sums)
        if self._has_dot:
            pairs = builder.bitcast(words, ir.VectorType(_BFloat(), 2 * LANES))
            sums = call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, pairs, pairs)
        else:
            values = _to_floats(builder, words, self._dtype)
            sums = multiply_add(builder, values, values, sums)
        builder.store(sums, self._sums)

    def by_word(self) -> ir.Value:
        """Return the sums, with a lane for each word of a register."""
        sums = self._builder.load(self._sums)
        if self._has_dot:
            return sums
        return self._builder.fadd(*_split_words(self._builder, sums, self._dtype))


def emit_steps(builder: ir.IRBuilder, squares: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Return the power of two that brings each norm just under 32,768, and its inverse."""
    floats = squares.type
    ints = ir.VectorType(I32, floats.count)
    bound = multiply_add(builder, squares, floats(1.001), floats(2.0**-120))
    exponent = builder.and_(builder.lshr(builder.bitcast(bound, ints), ints(23)), ints(0xFF))
    half_exponent = builder.lshr(builder.add(exponent, ints(1)), ints(1))  # the norm is under 2 ** (this - 63)
    step = builder.shl(builder.add(half_exponent, ints(127 - 63 - 15)), ints(23))
    inverse = builder.sub(ints(254 << 23), step)
    # The step of weights that are not finite is NaN, and so are their outputs.
    step = multiply_add(builder, bound, floats(0.0), builder.bitcast(step, floats))
    return step, builder.bitcast(inverse, floats)


def round_weights(builder: ir.IRBuilder, words: ir.Value, factors: ir.Value, dtype: types.Type) -> ir.Value:
    """Turn a register of weights into 16-bit integers. `factors` are in `float_order`."""
    rounded = multiply_add(builder, _to_floats(builder, words, dtype), factors, factors.type(ROUNDER))
    if dtype == BFLOAT16 and not HAS_AVX512:  # a shift and a blend, where the shuffle would take three instructions
        even, odd = (builder.bitcast(side, INTS) for side in _split_words(builder, rounded, dtype))
        return builder.or_(builder.and_(even, INTS(0xFFFF)), builder.shl(odd, INTS(16)))
    shorts = builder.bitcast(rounded, ir.VectorType(I16, 4 * LANES))
    return shuffle(builder, shorts, shorts, [2 * float_order(dtype).index(weight) for weight in range(2 * LANES)])
