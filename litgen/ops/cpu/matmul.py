"""Rows of float32 times a 32- or 16-bit matrix, read in PyTorch's own `(outputs, inputs)` layout.

One register tile serves every number of rows, so an output is summed in the same order in a prompt as in a decode step.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from litgen.ops.cpu.simd import (
    BFLOAT16,
    F32,
    HAS_AVX2,
    HAS_AVX512,
    I32,
    I64,
    IS_X86,
    LANES,
    WIDTH,
    at,
    bounds,
    call,
    emit_prefetch,
    helper,
    load,
    share,
    shuffle,
    total,
    widen,
)

# The tile fills the registers: one for each sum, one for each matrix row and one for the input.
TILE_OUTPUTS, TILE_ROWS = (4, 5) if HAS_AVX512 else (3, 4) if IS_X86 else (4, 6)
SPAN = 2048  # inputs summed in registers at a time, so that the rows of a tile stay in cache
PANEL = 16  # tiles of the matrix that stay in the L2 cache while many rows pass


def _lane_totals(builder: Any, sums: list[Any]) -> list[Any]:
    """Each vector's total, folding two vectors at a time. The order within a vector is always the same."""
    count, group = len(sums), LANES
    while (half := group // 2) > 0:
        low = [start + i for start in range(0, 2 * LANES, group) for i in range(half)]
        high = [lane + half for lane in low]
        pairs = zip(sums[::2], [*sums[1::2], sums[-1]], strict=False)
        sums, group = [builder.fadd(shuffle(builder, *p, low), shuffle(builder, *p, high)) for p in pairs], half
    return [builder.extract_element(sums[i // LANES], I32(i % LANES)) for i in range(count)]


def _widen_all(builder: Any, stored: list[Any], dtype: Any, turn: Any) -> list[Any]:
    """To float32. Widening bfloat16 by extending and shifting takes two instructions, and here one shuffle does."""
    floats = ir.VectorType(F32, LANES)
    if dtype == BFLOAT16 and HAS_AVX512:
        order = [lane for i in range(LANES) for lane in (0, LANES + i)]
        return [builder.bitcast(shuffle(builder, v.type(None), v, order), floats) for v in stored]
    if dtype == BFLOAT16 and HAS_AVX2:
        octets = ir.VectorType(ir.IntType(8), 32)
        # LLVM would keep a constant order in a register and spill a sum, so copies of it in memory take turns.
        order = octets([byte for i in range(0, 16, 2) for byte in (-1, -1, i, i + 1)])
        copies = ir.ArrayType(octets, 8)([order] * 8)
        home = builder.module.globals.get("orders") or cgutils.global_constant(builder, "orders", copies)
        mask = builder.load(builder.gep(home, [I64(0), turn]))
        doubled = (builder.bitcast(shuffle(builder, v, v, [*range(LANES)] * 2), octets) for v in stored)
        return [builder.bitcast(call(builder, "llvm.x86.avx2.pshuf.b", octets, v, mask), floats) for v in doubled]
    return [widen(builder, v, dtype) for v in stored]


def _emit_tile(builder: Any, dtype: Any, rows: int, arguments: list[Any]) -> None:
    out, x, weight, outputs, inputs, gap, length, accumulate, ahead, pace = arguments
    floats, stored = ir.VectorType(F32, LANES), ir.VectorType(weight.type.pointee, LANES)
    weight_gap = builder.mul(gap, inputs)

    def address(base: Any, stride: Any, row: int, column: Any) -> Any:
        return builder.gep(base, [builder.add(builder.mul(stride, I64(row)), column)])

    def read(pointer: Any, kind: Any) -> Any:
        return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=2)

    columns = range(TILE_OUTPUTS)
    sums = {(i, j): cgutils.alloca_once_value(builder, floats(None)) for i in range(rows) for j in columns}
    with cgutils.for_range(builder, builder.udiv(length, I64(WIDTH))) as loop:
        for j in columns:
            emit_prefetch(builder, address(ahead, weight_gap, j, builder.mul(loop.index, pace)))
        for lane in range(0, WIDTH, LANES):
            k = builder.add(builder.mul(loop.index, I64(WIDTH)), I64(lane))
            turn = builder.add(builder.and_(loop.index, I64(1)), I64(lane // LANES))
            weights = _widen_all(
                builder, [read(address(weight, weight_gap, j, k), stored) for j in columns], dtype, turn
            )
            for i in range(rows):
                values = read(address(x, inputs, i, k), floats)
                for j in columns:
                    so_far = builder.load(sums[i, j])
                    updated = call(builder, f"llvm.fmuladd.v{LANES}f32", floats, weights[j], values, so_far)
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
def _tile(_: Any, rows: Any, arguments: Any) -> Any:
    """Multiply up to `TILE_ROWS` rows by `TILE_OUTPUTS` matrix rows that lie `gap` apart, over `length` inputs."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        for count in range(1, TILE_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", args[0], I64(count))):
                _emit_tile(builder, arguments[2].dtype, count, cgutils.unpack_tuple(builder, args[1]))

    return types.void(types.int64, arguments), emit


@helper
def _tiles(out: Any, x: Any, weight: Any, rows: int, outputs: int, inputs: int, count: int, gap: int) -> None:
    passes = (rows + TILE_ROWS - 1) // TILE_ROWS
    panel = 1 if passes <= 4 else PANEL
    pace = (WIDTH + passes - 1) // passes  # each pass over a panel prefetches its own share of the next
    for first in range(0, count, panel):
        for k in range(0, inputs, SPAN):
            length = min(SPAN, inputs - k)
            for row in range(0, rows, TILE_ROWS):
                lead = panel * inputs + row // TILE_ROWS * length // passes
                for n in range(first, min(first + panel, count)):
                    w, target, values = at(weight, n * inputs + k), at(out, row * outputs + n), at(x, row * inputs + k)
                    arguments = (target, values, w, outputs, inputs, gap, length, k > 0, at(w, lead), pace)
                    _tile(min(TILE_ROWS, rows - row), arguments)


@helper
def _product(part: int, parts: int, rows: int, out: Any, x: Any, weight: Any, outputs: int, inputs: int) -> None:
    first, last = share((outputs + TILE_OUTPUTS - 1) // TILE_OUTPUTS, part, parts)
    first, last = first * TILE_OUTPUTS, min(last * TILE_OUTPUTS, outputs)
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
                out[row * outputs + n] += total(weights * load(at(x, row * inputs), tail, inputs))


def matmul(
    part: int,
    parts: int,
    rows: int,
    out: Any,
    x: Any,
    starts: Any,
    experts: int,
    weight: Any,
    outputs: int,
    inputs: int,
) -> None:
    """With `starts`, the matrix is a stack of experts', and each expert's rows of `x` start there."""
    for expert in range(experts):
        first, end = bounds(starts, expert, rows)
        if first < end:
            target, own = at(out, first * outputs), at(weight, expert * outputs * inputs)
            _product(part, parts, end - first, target, at(x, first * inputs), own, outputs, inputs)
