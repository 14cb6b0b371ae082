"""Prepare rows of float32 for a product with a packed matrix.

A rounded row is its integers, then `WIDTH` spare words, then two words for each block: its step, and its sum.
"""

from collections.abc import Sequence

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from litgen.ops.cpu.partition import part_range
from litgen.ops.cpu.simd import (
    F32,
    I32,
    I64,
    INT4,
    ROUNDER,
    WIDTH,
    Intrinsic,
    Pointer,
    Vector,
    at,
    inlined,
    load,
    magnitude,
    maximum,
    reduce_max,
    reduce_sum,
    shuffle,
    splat,
    vector,
)

BYTE_INPUTS = types.int32  # the type of a pointer to rows that are rounded to 8 bits. Those of 16 bits have float32's.


def inputs_per_word(rounded: types.Type) -> int:
    return 4 if rounded == BYTE_INPUTS else 2


@intrinsic
def _inputs_per_word(_: TypingContext, rounded: types.Type) -> Intrinsic:
    return types.int64(rounded), lambda *_: I64(inputs_per_word(rounded.dtype))


@intrinsic
def codes_per_word(_: TypingContext, words: types.Type) -> Intrinsic:
    return types.int64(words), lambda *_: I64(8 if words.dtype == INT4 else 4)


@intrinsic
def _as_floats(_: TypingContext, pointer: types.Type) -> Intrinsic:
    return types.CPointer(types.float32)(pointer), lambda _, builder, __, args: builder.bitcast(
        args[0], F32.as_pointer()
    )


@intrinsic
def _store_integers(_: TypingContext, pointer: types.Type, rounded: types.Type, words: types.Type) -> Intrinsic:
    """Write integers so that a word holds those whose codes one shift and mask pick out of a word of the matrix."""
    num_codes = 8 if words.dtype == INT4 else 4
    num_inputs = inputs_per_word(pointer.dtype)
    num_shifts = num_codes // num_inputs
    order = [
        word + shift + num_shifts * i
        for word in range(0, WIDTH, num_codes)
        for shift in range(num_shifts)
        for i in range(num_inputs)
    ]

    def emit(_: BaseContext, builder: ir.IRBuilder, __: Signature, args: Sequence[ir.Value]) -> None:
        narrow = ir.VectorType(ir.IntType(32 // num_inputs), WIDTH)
        values = builder.trunc(builder.bitcast(args[1], ir.VectorType(I32, WIDTH)), narrow)
        builder.store(shuffle(builder, values, values, order), builder.bitcast(args[0], narrow.as_pointer()), 1)

    return types.void(pointer, vector, words), emit


@inlined
def _input(x: Pointer, channel_scales: Pointer, start: int, end: int) -> Vector:
    if channel_scales is None:
        return load(x, start, end)
    return load(x, start, end) * load(channel_scales, start, end)


def round_inputs(
    part: int,
    parts: int,
    rows: int,
    out: Pointer,
    x: Pointer,
    channel_scales: Pointer,
    words: Pointer,
    inputs: int,
    padded: int,
    block: int,
    pitch: int,
) -> None:
    """Round each block of each row to 8 or 16 bits, by the type of `out`."""
    per_word = _inputs_per_word(out)
    largest = np.float32(127 if per_word == 4 else 32767)
    zero_step = np.float32(4 / codes_per_word(words)) ** 4  # 4-bit zeros count in sixteenths
    for row in range(*part_range(rows, part, parts)):
        source = at(x, row * inputs)
        target = at(out, row * pitch)
        stats = at(target, padded // per_word + WIDTH)
        for index in range(padded // block):
            start = index * block
            end = min(start + block, inputs)
            highest = splat(1e-30)
            for i in range(start, end, WIDTH):
                highest = maximum(highest, magnitude(_input(source, channel_scales, i, end)))
            step = reduce_max(highest) / largest
            sums = splat(0.0)
            for i in range(start, start + block, WIDTH):
                rounded = _input(source, channel_scales, i, end) * (np.float32(1) / step) + ROUNDER
                _store_integers(at(target, i // per_word), rounded, words)
                sums = sums + (rounded - ROUNDER)
            total = reduce_sum(sums)  # NaN if an input is not finite, which it passes on to the outputs
            if per_word == 4:  # 4-bit codes are multiplied in sixteenths too
                _as_floats(stats)[2 * index] = step * zero_step + total * np.float32(0)
                stats[2 * index + 1] = -total
            else:
                _as_floats(stats)[2 * index] = step
                stats[2 * index + 1] = total * zero_step


@inlined
def _copy_row(target: Pointer, source: Pointer, order: Pointer, inputs: int, padded: int) -> None:
    for i in range(inputs):
        if order is None:
            target[i] = source[i]
        else:
            target[i] = source[order[i]]
    for i in range(inputs, padded):
        target[i] = 0


def copy_inputs(
    part: int, parts: int, rows: int, out: Pointer, x: Pointer, order: Pointer, inputs: int, padded: int
) -> None:
    """Put a row in the stored order, and fill it up with zeros."""
    for row in range(*part_range(rows, part, parts)):
        _copy_row(at(out, row * padded), at(x, row * inputs), order, inputs, padded)


def copy_expert_inputs(
    part: int,
    parts: int,
    rows: int,
    out: Pointer,
    x: Pointer,
    orders: Pointer,
    starts: Pointer,
    experts: int,
    inputs: int,
    padded: int,
) -> None:
    """Put each row in its own expert's stored order, and fill it up with zeros."""
    expert = 0
    for row in range(*part_range(rows, part, parts)):
        while expert + 1 < experts and starts[expert + 1] <= row:
            expert += 1
        _copy_row(at(out, row * padded), at(x, row * inputs), at(orders, expert * inputs), inputs, padded)
