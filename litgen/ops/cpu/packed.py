"""Rows of float32 times a packed matrix.

Integer codes meet inputs that are rounded to 16 bits, a block at a time. That multiplies twice as fast as float32, and
its error is a hundredth of what 8-bit weights already have. A vector's lanes are outputs, so no sum crosses lanes.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from litgen.ops.cpu.simd import (
    F32,
    FP8,
    HAS_AVX2,
    HAS_AVX512,
    I16,
    I32,
    I64,
    INT4,
    ROUNDER,
    WIDTH,
    Intrinsic,
    Pointer,
    Vector,
    at,
    call,
    emit_prefetch,
    expert_rows,
    first_lanes,
    helper,
    inlined,
    load,
    part_range,
    reduce_max,
    reduce_sum,
    repeat,
    shuffle,
    splat,
    store,
    vector,
    where_less,
    widen,
)
from litgen.ops.packed import GROUP_ALIGNMENT, PANEL

_Matrix: TypeAlias = tuple[Pointer, Pointer, Pointer, int, int, int, int, int]  # as `_multiply` unpacks it

_LANES = 16 if HAS_AVX512 else 8
_TILE_ROWS = 8 if HAS_AVX512 else 4
_SPREAD = 2  # for one row, panels that are far apart, so that memory is read as several streams
_PANELS_IN_CACHE = 4
_AHEAD = 2048  # bytes
_INTS = ir.VectorType(I32, _LANES)
_SHORTS = ir.VectorType(I16, 2 * _LANES)
_FLOATS = ir.VectorType(F32, _LANES)


@intrinsic
def _codes_per_word(_: TypingContext, words: types.Type) -> Intrinsic:
    return types.int64(words), lambda *_: I64(8 if words.dtype == INT4 else 4)


@intrinsic
def _store_pairs(_: TypingContext, pointer: types.Type, rounded: types.Type, words: types.Type) -> Intrinsic:
    """Write 16-bit integers, each beside the one whose code is in the other half of the same word."""
    half = 4 if words.dtype == INT4 else 2
    order = [word + i + other for word in range(0, WIDTH, 2 * half) for i in range(half) for other in (0, half)]

    def emit(_: BaseContext, builder: ir.IRBuilder, __: Signature, args: Sequence[ir.Value]) -> None:
        shorts = builder.trunc(builder.bitcast(args[1], ir.VectorType(I32, WIDTH)), ir.VectorType(I16, WIDTH))
        builder.store(shuffle(builder, shorts, shorts, order), builder.bitcast(args[0], shorts.type.as_pointer()), 2)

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
    """Round each row to 16 bits: pairs of integers, `WIDTH` spare floats, and then each block's scale and sum."""
    zero_step = np.float32(4 / _codes_per_word(words)) ** 4  # 4-bit zeros count in sixteenths
    for row in range(*part_range(rows, part, parts)):
        source = at(x, row * inputs)
        target = at(out, row * pitch)
        block_stats = at(target, padded // 2 + WIDTH)
        for index in range(padded // block):
            start = index * block
            highest = splat(1e-30)
            sums = splat(0.0)
            end = min(start + block, inputs)
            for i in range(start, end, WIDTH):
                value = _input(source, channel_scales, i, end)
                value = where_less(value, 0.0, 0.0 - value, value)
                highest = where_less(highest, value, value, highest)
            scale = reduce_max(highest) / np.float32(32767)
            for i in range(start, start + block, WIDTH):
                rounded = _input(source, channel_scales, i, end) * (np.float32(1) / scale) + ROUNDER
                _store_pairs(at(target, i // 2), rounded, words)
                sums = sums + (rounded - ROUNDER)
            block_stats[2 * index] = scale
            block_stats[2 * index + 1] = reduce_sum(sums) * zero_step


def copy_inputs(
    part: int, parts: int, rows: int, out: Pointer, x: Pointer, order: Pointer, inputs: int, padded: int
) -> None:
    """Put a row in the stored order, and fill it up with zeros."""
    for row in range(*part_range(rows, part, parts)):
        source = at(x, row * inputs)
        target = at(out, row * padded)
        for i in range(inputs):
            if order is None:
                target[i] = source[i]
            else:
                target[i] = source[order[i]]
        for i in range(inputs, padded):
            target[i] = 0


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
        source = at(x, row * inputs)
        target = at(out, row * padded)
        order = at(orders, expert * inputs)
        for i in range(inputs):
            target[i] = source[order[i]]
        for i in range(inputs, padded):
            target[i] = 0


def _multiply_pairs(builder: ir.IRBuilder, codes: ir.Value, pair: ir.Value) -> ir.Value:
    """In each lane, multiply the two 16-bit halves and add the products."""
    if HAS_AVX2:
        name = "llvm.x86.avx512.pmaddw.d.512" if HAS_AVX512 else "llvm.x86.avx2.pmadd.wd"
        return call(builder, name, _INTS, codes, builder.bitcast(pair, _SHORTS))
    codes = builder.bitcast(codes, _INTS)
    sixteen = _INTS(16)
    low = builder.mul(builder.and_(codes, _INTS(0xFFFF)), builder.ashr(builder.shl(pair, sixteen), sixteen))
    return builder.add(low, builder.mul(builder.lshr(codes, sixteen), builder.ashr(pair, sixteen)))


def _fp8(builder: ir.IRBuilder, word: ir.Value, index: int) -> ir.Value:
    """Move a code's fields to float32's places, then correct the exponent's bias."""
    ints = word.type
    fields = builder.and_(builder.ashr(builder.shl(word, ints(24 - 8 * index)), ints(4)), ints(0x87F00000))
    floats = ir.VectorType(F32, ints.count)
    return builder.fmul(builder.bitcast(fields, floats), floats(2.0**120))


def _emit_tile(
    builder: ir.IRBuilder, kind: types.Type, scale_kind: types.Type, rows: int, spread: int, arguments: list[ir.Value]
) -> None:
    out, x, words, scales, zeros, gap, hidden, visible, outputs, pitch, padded, group, block = arguments
    bits = 4 if kind == INT4 else 8
    is_float = kind == FP8
    per_word = 32 // bits
    groups = builder.udiv(padded, group)
    strips = [(panel, lane) for panel in range(spread) for lane in range(0, PANEL, _LANES)]
    cells = [(row, strip) for row in range(rows) for strip in strips]

    def offset(base: ir.Value, *terms: tuple[ir.Value, int]) -> ir.Value:
        for value, times in terms:
            base = builder.gep(base, [builder.mul(value, I64(times))])
        return base

    def read(pointer: ir.Value, element: ir.Type) -> ir.Value:
        return builder.load(builder.bitcast(pointer, ir.VectorType(element, _LANES).as_pointer()), align=1)

    def fma(*values: ir.Value) -> ir.Value:
        return call(builder, f"llvm.fmuladd.v{_LANES}f32", _FLOATS, *values)

    def each_lane(pointer: ir.Value) -> ir.Value:
        return repeat(builder, builder.load(pointer), _LANES)

    totals = {cell: cgutils.alloca_once_value(builder, _FLOATS(None)) for cell in cells}
    words_gap = builder.mul(builder.mul(gap, padded), I64(PANEL * bits // 8))
    scales_gap = builder.mul(gap, groups)
    blocks = builder.udiv(group, block)
    chunks = builder.udiv(block, I64(GROUP_ALIGNMENT))
    with cgutils.for_range(builder, groups) as in_row, cgutils.for_range(builder, blocks) as in_group:
        index = builder.add(builder.mul(in_row.index, blocks), in_group.index)
        sums = {cell: cgutils.alloca_once_value(builder, (_FLOATS if is_float else _INTS)(None)) for cell in cells}
        with cgutils.for_range(builder, chunks) as in_block:
            chunk = builder.add(builder.mul(index, chunks), in_block.index)
            for word in range(GROUP_ALIGNMENT // per_word):
                lines = [
                    offset(
                        words, (words_gap, panel), (chunk, GROUP_ALIGNMENT * PANEL * bits // 8), (I64(word), 4 * PANEL)
                    )
                    for panel in range(spread)
                ]
                for line in lines:
                    emit_prefetch(builder, offset(line, (I64(1), _AHEAD)))
                loaded = {(panel, lane): read(offset(lines[panel], (I64(lane), 4)), I32) for panel, lane in strips}
                steps = per_word if is_float else per_word // 2
                for step in range(steps):
                    codes = {}
                    for strip, value in loaded.items():
                        shifted = builder.lshr(builder.bitcast(value, _SHORTS), _SHORTS(bits * step % 16))
                        codes[strip] = (
                            _fp8(builder, value, step) if is_float else builder.and_(shifted, _SHORTS(2**bits - 1))
                        )
                    for row in range(rows):
                        place = (I64(1), word * steps + step)
                        value = each_lane(offset(x, (pitch, row), (chunk, GROUP_ALIGNMENT * steps // per_word), place))
                        for strip in strips:
                            so_far = builder.load(sums[row, strip])
                            if is_float:
                                so_far = fma(codes[strip], value, so_far)
                            else:
                                product = _multiply_pairs(builder, codes[strip], builder.bitcast(value, _INTS))
                                so_far = builder.add(so_far, product)
                            builder.store(so_far, sums[row, strip])
        for panel, lane in strips:
            where = ((scales_gap, panel * PANEL), (in_row.index, PANEL), (I64(lane), 1))
            scale = widen(builder, read(offset(scales, *where), scales.type.pointee), scale_kind)
            zero = builder.uitofp(read(offset(zeros, *where), ir.IntType(8)), _FLOATS)
            for row in range(rows):
                cell = row, (panel, lane)
                value = builder.load(sums[cell])
                factor = scale
                if not is_float:
                    block_stats = offset(
                        x, (pitch, row), (builder.lshr(padded, I64(1)), 1), (I64(1), WIDTH), (index, 2)
                    )
                    value = fma(
                        builder.fneg(zero), each_lane(offset(block_stats, (I64(1), 1))), builder.sitofp(value, _FLOATS)
                    )
                    factor = builder.fmul(scale, each_lane(block_stats))
                builder.store(fma(value, factor, builder.load(totals[cell])), totals[cell])

    for row, (panel, lane) in cells:
        column = builder.add(builder.mul(gap, I64(panel * PANEL)), I64(lane))
        target = builder.bitcast(offset(out, (outputs, row), (column, 1)), _FLOATS.as_pointer())
        before = first_lanes(builder, builder.sub(hidden, column), _LANES)
        mask = builder.and_(first_lanes(builder, builder.sub(visible, column), _LANES), builder.not_(before))
        value = builder.load(totals[row, (panel, lane)])
        ends = [builder.extract_element(mask, I32(i)) for i in (0, _LANES - 1)]
        with builder.if_else(builder.and_(*ends), likely=True) as (whole, part):
            with whole:
                builder.store(value, target, align=4)
            with part:
                call(builder, f"llvm.masked.store.v{_LANES}f32.p0", ir.VoidType(), value, target, I32(4), mask)


@intrinsic
def _tile(_: TypingContext, rows: types.Type, arguments: types.Type) -> Intrinsic:
    """Multiply up to `_TILE_ROWS` rows by a panel; or, if `rows` is 0, one row by `_SPREAD` panels `gap` apart."""

    def emit(_: BaseContext, builder: ir.IRBuilder, __: Signature, args: Sequence[ir.Value]) -> None:
        kinds = arguments[2].dtype, arguments[3].dtype
        for count in range(_TILE_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", args[0], I64(count))):
                _emit_tile(builder, *kinds, count or 1, 1 if count else _SPREAD, cgutils.unpack_tuple(builder, args[1]))

    return types.void(types.int64, arguments), emit


@helper
def _multiply(rows: int, panel: int, gap: int, out: Pointer, x: Pointer, matrix: _Matrix, pitch: int) -> None:
    words, scales, zeros, padded, group, block, first_row, outputs = matrix
    row = panel * PANEL
    first = panel * PANEL * (padded // group)
    words = at(words, row * padded * 4 // _codes_per_word(words))
    scales = at(scales, first)
    zeros = at(zeros, first)
    hidden = first_row - row  # rows of the panel that belong to the expert before
    sizes = (gap, hidden, hidden + outputs, outputs, pitch, padded, group, block)
    _tile(rows, (at(out, -hidden), x, words, scales, zeros) + sizes)  # noqa: RUF005


def matmul(
    part: int,
    parts: int,
    rows: int,
    out: Pointer,
    x: Pointer,
    starts: Pointer,
    experts: int,
    pitch: int,
    outputs: int,
    words: Pointer,
    scales: Pointer,
    zeros: Pointer,
    padded: int,
    group: int,
    block: int,
) -> None:
    """Compute `x @ weight.T`. With `starts`, the matrix stacks the experts, and each one's rows of `x` start there."""
    for expert in range(experts):
        begin, end = expert_rows(starts, expert, rows)
        if begin == end:
            continue
        matrix = (words, scales, zeros, padded, group, block, expert * outputs, outputs)
        base = expert * outputs // PANEL
        first, last = part_range(((expert + 1) * outputs + PANEL - 1) // PANEL - base, part, parts)
        gap = (last - first) // _SPREAD if end - begin == 1 else 0
        for panel in range(base + first, base + first + gap):
            _multiply(0 * gap, panel, gap, at(out, begin * outputs), at(x, begin * pitch), matrix, pitch)
        for start in range(base + first + gap * _SPREAD, base + last, _PANELS_IN_CACHE):
            for row in range(begin, end, _TILE_ROWS):
                count = min(_TILE_ROWS, end - row)
                target = at(out, row * outputs)
                values = at(x, row * pitch)
                for panel in range(start, min(start + _PANELS_IN_CACHE, base + last)):
                    _multiply(count, panel, gap, target, values, matrix, pitch)


@intrinsic
def _weight(
    _: TypingContext, words: types.Type, row: types.Type, column: types.Type, row_words: types.Type, zero: types.Type
) -> Intrinsic:
    """Dequantise one weight, short of its scale."""
    bits = 4 if words.dtype == INT4 else 8

    def emit(_: BaseContext, builder: ir.IRBuilder, __: Signature, args: Sequence[ir.Value]) -> ir.Value:
        pointer, row, column, row_words, zero = args
        word = builder.add(builder.mul(builder.udiv(row, I64(PANEL)), row_words), builder.udiv(column, I64(32 // bits)))
        index = builder.add(builder.mul(word, I64(PANEL)), builder.urem(row, I64(PANEL)))
        value = builder.load(builder.gep(builder.bitcast(pointer, I32.as_pointer()), [index]))
        code = builder.lshr(value, builder.trunc(builder.urem(builder.mul(column, I64(bits)), I64(32)), I32))
        if words.dtype == FP8:
            return builder.extract_element(_fp8(builder, repeat(builder, code, 1), 0), I32(0))
        code = builder.uitofp(builder.and_(code, I32(2**bits - 1)), F32)
        return builder.fsub(code, builder.fmul(builder.uitofp(zero, F32), F32(2.0 ** (bits - 8))))

    return types.float32(words, types.int64, types.int64, types.int64, types.uint8), emit


def embedding(
    part: int,
    parts: int,
    rows: int,
    out: Pointer,
    ids: Pointer,
    width: int,
    words: Pointer,
    scales: Pointer,
    zeros: Pointer,
    padded: int,
    group: int,
    block: int,
) -> None:
    """Look up and dequantise rows of the matrix."""
    for row in range(*part_range(rows, part, parts)):
        source = max(ids[row], 0)
        target = at(out, row * width)
        for start in range(0, width, group):
            where = (source // PANEL * padded + start) // group * PANEL + source % PANEL
            end = min(start + group, width)
            for i in range(start, end):
                target[i] = _weight(words, source, i, padded // _codes_per_word(words), zeros[where])
            scale = reduce_sum(load(scales, where, where + 1))
            for i in range(start, end, WIDTH):
                store(target, i, end, load(target, i, end) * scale)
