"""Prepare rows of float32 for a product with a packed matrix.

A prepared row is its blocks in turn. Each has its values in `Layout.input_order`, then `Layout.statistics`.
"""

from collections.abc import Callable, Sequence

from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from litgen.ops.cpu.packed_layout import Layout, LayoutType, per_layout
from litgen.ops.cpu.partition import expert_rows, part_range
from litgen.ops.cpu.registers import offset, read, write
from litgen.ops.cpu.runtime import Kernel
from litgen.ops.cpu.simd import (
    F32,
    I16,
    I32,
    ROUNDER,
    Intrinsic,
    Pointer,
    at,
    inlined,
    repeat,
    shuffle,
    stack_floats,
)

_SMALLEST_STEP = 1e-32  # so that a block of zeros has a finite reciprocal


def _fold(
    builder: ir.IRBuilder, values: ir.Value, combine: Callable[[ir.Value, ir.Value], ir.Value], count: int
) -> ir.Value:
    """Combine the halves of a vector until `count` lanes are left."""
    while values.type.count > count:
        half = values.type.count // 2
        values = combine(*(shuffle(builder, values, values, list(range(i, i + half))) for i in (0, half)))
    return values


def _emit_rounding(builder: ir.IRBuilder, layout: Layout, target: ir.Value, values: ir.Value) -> None:
    ints = ir.VectorType(I32, layout.block)
    bits = 32 // layout.inputs_per_word

    def larger(first: ir.Value, second: ir.Value) -> ir.Value:
        return builder.select(builder.icmp_signed("<", first, second), second, first)

    # As integers, NaN is the largest of all. A step that is not finite passes that on to the outputs.
    highest = _fold(builder, builder.and_(builder.bitcast(values, ints), ints(0x7FFFFFFF)), larger, 1)
    step = builder.fmul(builder.bitcast(highest, F32), F32(1 / (2 ** (bits - 1) - 1)))
    step = builder.select(builder.fcmp_ordered("<", step, F32(_SMALLEST_STEP)), F32(_SMALLEST_STEP), step)
    scaled = builder.fmul(values, repeat(builder, builder.fdiv(F32(1), step), layout.block))
    rounder = values.type(ROUNDER)
    rounded = builder.sub(builder.bitcast(builder.fadd(scaled, rounder), ints), builder.bitcast(rounder, ints))
    rounded = shuffle(builder, rounded, rounded, layout.input_order())
    write(builder, target, builder.trunc(rounded, ir.VectorType(ir.IntType(bits), layout.block)))

    sums = _fold(builder, rounded, builder.add, 4)
    halves = builder.add(shuffle(builder, sums, sums, [0, 2]), shuffle(builder, sums, sums, [1, 3]))  # of a word
    total = builder.bitcast(_fold(builder, halves, builder.add, 1), I32)
    if layout.arithmetic == "pairs":
        start = builder.trunc(builder.mul(halves, halves.type(-layout.centre)), ir.VectorType(I16, 2))
    else:
        start = builder.mul(total, I32(-layout.centre))
    statistics = {"step": step, "sum": builder.fmul(step, builder.sitofp(total, F32)), "start": start}
    for index, name in enumerate(layout.statistics):
        write(builder, offset(builder, target, layout.block // layout.inputs_per_word + index), statistics[name])


@intrinsic
def _prepare_block(
    _: TypingContext, layout_type: LayoutType, target: types.Type, source: types.Type, channel_scales: types.Type
) -> Intrinsic:
    layout = layout_type.layout

    def emit(_: BaseContext, builder: ir.IRBuilder, __: Signature, args: Sequence[ir.Value]) -> None:
        floats = ir.VectorType(F32, layout.block)
        values = read(builder, args[2], floats)
        if channel_scales != types.none:
            values = builder.fmul(values, read(builder, args[3], floats))
        if layout.arithmetic == "floats":
            write(builder, args[1], values)
        else:
            _emit_rounding(builder, layout, args[1], values)

    return types.void(layout_type, target, source, channel_scales), emit


@inlined
def _input(x: Pointer, channel_scales: Pointer, column: int) -> float:
    if channel_scales is None:
        return x[column]
    return x[column] * channel_scales[column]


@per_layout
def prepare(layout: Layout) -> Kernel:
    """Make the kernel that scales, pads and rounds rows."""
    block = layout.block
    block_words = layout.block_words

    def prepare_inputs(
        part: int,
        parts: int,
        rows: int,
        out: Pointer,
        x: Pointer,
        channel_scales: Pointer,
        inputs: int,
        padded: int,
        pitch: int,
    ) -> None:
        tail = stack_floats(block)
        for row in range(*part_range(rows, part, parts)):
            source = at(x, row * inputs)
            for start in range(0, padded, block):
                target = at(out, row * pitch + start // block * block_words)
                if start + block <= inputs:
                    _prepare_block(layout, target, at(source, start), at(channel_scales, start))
                    continue
                for i in range(block):
                    tail[i] = _input(source, channel_scales, start + i) if start + i < inputs else 0
                _prepare_block(layout, target, tail, None)

    return prepare_inputs


def reorder(
    part: int,
    parts: int,
    rows: int,
    out: Pointer,
    x: Pointer,
    orders: Pointer,
    starts: Pointer,
    experts: int,
    inputs: int,
) -> None:
    """Put each row in the stored order of columns. With `starts`, each expert has its own."""
    first, last = part_range(rows, part, parts)
    for expert in range(experts):
        begin, end = expert_rows(starts, expert, rows)
        for row in range(max(begin, first), min(end, last)):
            for i in range(inputs):
                out[row * inputs + i] = x[row * inputs + orders[expert * inputs + i]]
