"""Rows of float32 times a 32- or 16-bit matrix, read in PyTorch's own `(outputs, inputs)` layout.

One register tile serves every number of rows, so an output is summed in the same order in a prompt as in a decode step.
"""

from collections.abc import Sequence

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from litgen.ops.cpu.partition import expert_rows, part_range
from litgen.ops.cpu.registers import FLOATS, multiply_add, read
from litgen.ops.cpu.simd import (
    BFLOAT16,
    HAS_AVX2,
    HAS_AVX512,
    I32,
    I64,
    IS_X86,
    LANES,
    WIDTH,
    Intrinsic,
    Pointer,
    at,
    call,
    emit_prefetch,
    helper,
    load,
    reduce_sum,
    shuffle,
    widen,
)

# The tile fills the registers: one for each sum, one for each matrix row and one for the input.
if HAS_AVX512:
    TILE_OUTPUTS = 4
    TILE_ROWS = 5
elif IS_X86:
    TILE_OUTPUTS = 3
    TILE_ROWS = 4
else:
    TILE_OUTPUTS = 4
    TILE_ROWS = 6
SPAN = 2048  # inputs summed in registers at a time, so that the rows of a tile stay in cache
PANEL = 16  # tiles of the matrix that stay in the L2 cache while many rows pass


def _lane_totals(builder: ir.IRBuilder, sums: list[ir.Value]) -> list[ir.Value]:
    """Sum each vector's lanes, folding two vectors at a time. The order within a vector is always the same."""
    count = len(sums)
    group = LANES
    while group > 1:
        half = group // 2
        low = [start + i for start in range(0, 2 * LANES, group) for i in range(half)]
        high = [lane + half for lane in low]
        pairs = zip(sums[::2], [*sums[1::2], sums[-1]], strict=False)
        sums = [builder.fadd(shuffle(builder, *p, low), shuffle(builder, *p, high)) for p in pairs]
        group = half
    return [builder.extract_element(sums[i // LANES], I32(i % LANES)) for i in range(count)]


def _widen_all(builder: ir.IRBuilder, stored: list[ir.Value], dtype: types.Type, turn: ir.Value) -> list[ir.Value]:
    """Upcast to float32. For bfloat16 one shuffle does what extending and shifting do in two instructions."""
    if dtype == BFLOAT16 and HAS_AVX512:
        order = [lane for i in range(LANES) for lane in (0, LANES + i)]
        return [builder.bitcast(shuffle(builder, v.type(None), v, order), FLOATS) for v in stored]
    if dtype == BFLOAT16 and HAS_AVX2:
        octets = ir.VectorType(ir.IntType(8), 32)
        # LLVM would keep a constant order in a register and spill a sum, so copies of it in memory take turns.
        order = octets([byte for i in range(0, 16, 2) for byte in (-1, -1, i, i + 1)])
        copies = ir.ArrayType(octets, 8)([order] * 8)
        home = builder.module.globals.get("orders") or cgutils.global_constant(builder, "orders", copies)
        mask = builder.load(builder.gep(home, [I64(0), turn]))
        doubled = (builder.bitcast(shuffle(builder, v, v, [*range(LANES)] * 2), octets) for v in stored)
        return [builder.bitcast(call(builder, "llvm.x86.avx2.pshuf.b", octets, v, mask), FLOATS) for v in doubled]
    return [widen(builder, v, dtype) for v in stored]


def _emit_tile(builder: ir.IRBuilder, dtype: types.Type, rows: int, arguments: list[ir.Value]) -> None:
    out, x, weight, outputs, inputs, gap, length, accumulate, ahead, pace = arguments
    stored = ir.VectorType(weight.type.pointee, LANES)
    weight_gap = builder.mul(gap, inputs)

    def address(base: ir.Value, stride: ir.Value, row: int, column: ir.Value) -> ir.Value:
        return builder.gep(base, [builder.add(builder.mul(stride, I64(row)), column)])

    columns = range(TILE_OUTPUTS)
    sums = {(i, j): cgutils.alloca_once_value(builder, FLOATS(None)) for i in range(rows) for j in columns}
    with cgutils.for_range(builder, builder.udiv(length, I64(WIDTH))) as loop:
        for j in columns:
            emit_prefetch(builder, address(ahead, weight_gap, j, builder.mul(loop.index, pace)))
        for lane in range(0, WIDTH, LANES):
            k = builder.add(builder.mul(loop.index, I64(WIDTH)), I64(lane))
            turn = builder.add(builder.and_(loop.index, I64(1)), I64(lane // LANES))
            weights = _widen_all(
                builder, [read(builder, address(weight, weight_gap, j, k), stored) for j in columns], dtype, turn
            )
            for i in range(rows):
                values = read(builder, address(x, inputs, i, k), FLOATS)
                for j in columns:
                    so_far = builder.load(sums[i, j])
                    updated = multiply_add(builder, weights[j], values, so_far)
                    builder.store(updated, sums[i, j])

    totals = _lane_totals(builder, [builder.load(cell) for cell in sums.values()])
    targets = [address(out, outputs, i, builder.mul(gap, I64(j))) for i, j in sums]
    with builder.if_else(accumulate) as (later_span, first_span):
        with later_span:  # all reads come first: with no gap, several targets are one
            added = [builder.fadd(builder.load(target), value) for target, value in zip(targets, totals, strict=True)]
            for target, value in zip(targets, added, strict=True):
                builder.store(value, target)
        with first_span:
            for target, value in zip(targets, totals, strict=True):
                builder.store(value, target)


@intrinsic
def _tile(_: TypingContext, rows: types.Type, arguments: types.Type) -> Intrinsic:
    """Multiply up to `TILE_ROWS` rows by `TILE_OUTPUTS` matrix rows that lie `gap` apart, over `length` inputs."""

    def emit(_: BaseContext, builder: ir.IRBuilder, __: Signature, args: Sequence[ir.Value]) -> None:
        for count in range(1, TILE_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", args[0], I64(count))):
                _emit_tile(builder, arguments[2].dtype, count, cgutils.unpack_tuple(builder, args[1]))

    return types.void(types.int64, arguments), emit


@helper
def _tiles(
    out: Pointer, x: Pointer, weight: Pointer, rows: int, outputs: int, inputs: int, count: int, gap: int
) -> None:
    """Run `count` tiles of the matrix over all rows, in an order that keeps both in cache."""
    passes = (rows + TILE_ROWS - 1) // TILE_ROWS
    panel = 1 if passes <= 4 else PANEL
    pace = (WIDTH + passes - 1) // passes  # each pass over a panel prefetches its own share of the next
    for first in range(0, count, panel):
        for k in range(0, inputs, SPAN):
            length = min(SPAN, inputs - k)
            for row in range(0, rows, TILE_ROWS):
                lead = panel * inputs + row // TILE_ROWS * length // passes
                for n in range(first, min(first + panel, count)):
                    w = at(weight, n * inputs + k)
                    target = at(out, row * outputs + n)
                    values = at(x, row * inputs + k)
                    arguments = (target, values, w, outputs, inputs, gap, length, k > 0, at(w, lead), pace)
                    _tile(min(TILE_ROWS, rows - row), arguments)


@helper
def multiply_part(
    part: int, parts: int, rows: int, out: Pointer, x: Pointer, weight: Pointer, outputs: int, inputs: int
) -> None:
    """Compute one part's share of the outputs, for all rows."""
    first, last = part_range((outputs + TILE_OUTPUTS - 1) // TILE_OUTPUTS, part, parts)
    first = first * TILE_OUTPUTS
    last = min(last * TILE_OUTPUTS, outputs)
    # A tile takes matrix rows that are far apart, so that memory is read as a few long streams.
    gap = (last - first) // TILE_OUTPUTS
    _tiles(at(out, first), x, at(weight, first * inputs), rows, outputs, inputs, gap, gap)
    odd = first + gap * TILE_OUTPUTS
    _tiles(at(out, odd), x, at(weight, odd * inputs), rows, outputs, inputs, last - odd, 0 * gap)
    tail = inputs - inputs % WIDTH
    if tail < inputs:
        for n in range(first, last):
            weights = load(at(weight, n * inputs), tail, inputs)
            for row in range(rows):
                out[row * outputs + n] += reduce_sum(weights * load(at(x, row * inputs), tail, inputs))


def matmul(
    part: int,
    parts: int,
    rows: int,
    out: Pointer,
    x: Pointer,
    starts: Pointer,
    experts: int,
    weight: Pointer,
    outputs: int,
    inputs: int,
) -> None:
    """Compute `x @ weight.T`. With `starts`, the matrix stacks the experts, and each one's rows of `x` start there."""
    for expert in range(experts):
        first, end = expert_rows(starts, expert, rows)
        if first < end:
            target = at(out, first * outputs)
            own = at(weight, expert * outputs * inputs)
            multiply_part(part, parts, end - first, target, at(x, first * inputs), own, outputs, inputs)
