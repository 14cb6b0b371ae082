"""Rows of float32 times a packed matrix.

Integer codes meet inputs that are rounded a block at a time (see `packed_inputs`). With 16 bits that multiplies twice
as fast as float32, and its error is a hundredth of what 8-bit weights already have. With 8 bits, which needs VNNI, it
is twice as fast again. A vector's lanes are outputs, so no sum crosses lanes.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from litgen.ops.cpu.packed_inputs import BYTE_INPUTS, codes_per_word
from litgen.ops.cpu.partition import expert_rows, largest_within, part_range
from litgen.ops.cpu.registers import (
    FLOATS,
    INTS,
    add_dot_pairs,
    add_dot_quads,
    dot_pairs,
    multiply_add,
    offset,
    read,
    write,
    write_masked,
)
from litgen.ops.cpu.simd import (
    F32,
    FP8,
    HAS_AVX512,
    I32,
    I64,
    INT4,
    LANES,
    WIDTH,
    Intrinsic,
    Pointer,
    at,
    emit_prefetch,
    first_lanes,
    helper,
    load,
    reduce_sum,
    repeat,
    store,
    widen,
)
from litgen.ops.packed import GROUP_ALIGNMENT, PANEL

type _Matrix = tuple[Pointer, Pointer, Pointer, int, int, int, int, int]  # as `_multiply` unpacks it
type _Strip = tuple[int, int]  # a register of outputs: its panel in the tile, and its first lane in the panel

# A tile's sums and totals fill the registers. Its panels lie far apart, so that memory is read as several streams.
_TILE_ROWS = (6, 4, 2, 1) if HAS_AVX512 else (4, 2, 1)
_TILE_PANELS = 2 if HAS_AVX512 else 1
_ONE_ROW_PANELS = 2
_LINE = 4 * PANEL  # bytes: a word of each of a panel's outputs
_AHEAD = 2048  # bytes


def _fp8(builder: ir.IRBuilder, word: ir.Value, index: int) -> ir.Value:
    """Move a code's fields to float32's places, then correct the exponent's bias."""
    ints = word.type
    fields = builder.and_(builder.ashr(builder.shl(word, ints(24 - 8 * index)), ints(4)), ints(0x87F00000))
    floats = ir.VectorType(F32, ints.count)
    return builder.fmul(builder.bitcast(fields, floats), floats(2.0**120))


class _FloatProduct:
    """FP8 codes times float32 inputs. The other products have the same methods."""

    inputs_per_word = 1

    def __init__(self, builder: ir.IRBuilder, bits: int) -> None:
        self.builder = builder
        self.bits = bits

    def broadcast(self, pointer: ir.Value, kind: ir.Type) -> ir.Value:
        return repeat(self.builder, read(self.builder, pointer, kind), LANES)

    def start(self, zeros: ir.Value, stats: ir.Value) -> ir.Value:
        """Return a block's sums before its first input, given its zero points and the row's step and sum."""
        return FLOATS(None)

    def unpack(self, words: ir.Value, index: int) -> ir.Value:
        """Pick out of a word the codes that meet the `index`-th word of inputs."""
        return _fp8(self.builder, words, index)

    def add(self, sums: ir.Value, codes: ir.Value, inputs: ir.Value) -> ir.Value:
        return multiply_add(self.builder, codes, self.builder.bitcast(inputs, FLOATS), sums)

    def finish(self, sums: ir.Value, scales: ir.Value, zeros: ir.Value, stats: ir.Value) -> tuple[ir.Value, ir.Value]:
        """Return two factors whose product is a block's part of the outputs."""
        return sums, scales


class _ShortProduct(_FloatProduct):
    """Integer codes times 16-bit inputs."""

    inputs_per_word = 2

    def start(self, zeros: ir.Value, stats: ir.Value) -> ir.Value:
        return INTS(None)

    def unpack(self, words: ir.Value, index: int) -> ir.Value:
        return self.builder.and_(self.builder.lshr(words, INTS(self.bits * index)), INTS((2**self.bits - 1) * 0x10001))

    def add(self, sums: ir.Value, codes: ir.Value, inputs: ir.Value) -> ir.Value:
        return add_dot_pairs(self.builder, codes, inputs, sums)

    def finish(self, sums: ir.Value, scales: ir.Value, zeros: ir.Value, stats: ir.Value) -> tuple[ir.Value, ir.Value]:
        builder = self.builder
        input_sum = self.broadcast(offset(builder, stats, 1), F32)
        shift = builder.fneg(builder.sitofp(zeros, FLOATS))
        centred = multiply_add(builder, shift, input_sum, builder.sitofp(sums, FLOATS))
        return centred, builder.fmul(scales, self.broadcast(stats, F32))


class _ByteProduct(_FloatProduct):
    """Integer codes times 8-bit inputs. A 4-bit code is moved to the top of its byte, in the unit of its zero point."""

    inputs_per_word = 4

    def start(self, zeros: ir.Value, stats: ir.Value) -> ir.Value:
        return dot_pairs(self.builder, zeros, self.broadcast(offset(self.builder, stats, 1), I32))

    def unpack(self, words: ir.Value, index: int) -> ir.Value:
        if self.bits == 8:
            return words
        return self.builder.and_(self.builder.shl(words, INTS(4 - 4 * index)), INTS(0xF0F0F0F0))

    def add(self, sums: ir.Value, codes: ir.Value, inputs: ir.Value) -> ir.Value:
        return add_dot_quads(self.builder, sums, codes, inputs)

    def finish(self, sums: ir.Value, scales: ir.Value, zeros: ir.Value, stats: ir.Value) -> tuple[ir.Value, ir.Value]:
        return self.builder.sitofp(sums, FLOATS), self.builder.fmul(scales, self.broadcast(stats, F32))


class _TileArguments(NamedTuple):
    out: ir.Value
    x: ir.Value
    words: ir.Value
    scales: ir.Value
    zeros: ir.Value
    gap: ir.Value  # in panels
    first_lane: ir.Value  # of the outputs that are wanted, counted from the first panel's start
    end_lane: ir.Value
    outputs: ir.Value
    pitch: ir.Value  # of `x`
    padded: ir.Value
    group: ir.Value
    block: ir.Value
    lead: ir.Value  # bytes from `words` to where the prefetching starts
    pace: ir.Value  # bytes that it advances for each line that is read


def _emit_block(
    product: _FloatProduct, tile: _TileArguments, index: ir.Value, sums: Sequence[dict[_Strip, ir.Value]]
) -> None:
    """Add the products of one block of inputs to each row's sums."""
    builder = product.builder
    codes_per_line = 32 // product.bits
    words_per_line = codes_per_line // product.inputs_per_word  # of inputs
    words_gap = builder.mul(builder.mul(tile.gap, tile.padded), I64(PANEL * product.bits // 8))
    num_lines = builder.udiv(tile.block, I64(codes_per_line))

    def multiply(line: ir.Value, word: int) -> None:
        codes = {}
        for panel, lane in sums[0]:
            words = offset(builder, tile.words, (words_gap, panel))
            if word == 0 and lane == 0:
                emit_prefetch(builder, builder.gep(words, [builder.add(tile.lead, builder.mul(line, tile.pace))]))
            codes[panel, lane] = product.unpack(
                read(builder, offset(builder, words, (line, _LINE), 4 * lane), INTS), word
            )
        for row, cells in enumerate(sums):
            inputs = product.broadcast(offset(builder, tile.x, (tile.pitch, row), (line, words_per_line), word), I32)
            for strip, cell in cells.items():
                builder.store(product.add(builder.load(cell), codes[strip], inputs), cell)

    first_line = builder.mul(index, num_lines)
    if len(sums) == 1 and product.inputs_per_word > 1:  # one row waits on loops, and integers add up in any order
        with cgutils.for_range(builder, builder.udiv(tile.block, I64(GROUP_ALIGNMENT))) as chunks:
            lines_per_chunk = GROUP_ALIGNMENT // codes_per_line
            chunk_start = builder.add(first_line, builder.mul(chunks.index, I64(lines_per_chunk)))
            for line, word in itertools.product(range(lines_per_chunk), range(words_per_line)):
                multiply(builder.add(chunk_start, I64(line)), word)
        return
    for word in range(words_per_line):  # a loop each: in a longer body, LLVM spills sums to overlap its steps
        with cgutils.for_range(builder, num_lines) as lines:
            multiply(builder.add(first_line, lines.index), word)


def _emit_store(builder: ir.IRBuilder, tile: _TileArguments, strip: _Strip, values: Sequence[ir.Value]) -> None:
    """Write one strip of each row, without the lanes that belong to another expert or to none."""
    column = builder.add(builder.mul(tile.gap, I64(strip[0] * PANEL)), I64(strip[1]))
    before = first_lanes(builder, builder.sub(tile.first_lane, column), LANES)
    mask = builder.and_(first_lanes(builder, builder.sub(tile.end_lane, column), LANES), builder.not_(before))
    targets = [offset(builder, tile.out, (tile.outputs, row), (column, 1)) for row in range(len(values))]
    ends = [builder.extract_element(mask, I32(i)) for i in (0, LANES - 1)]
    with builder.if_else(builder.and_(*ends), likely=True) as (whole, part):
        with whole:
            for target, value in zip(targets, values, strict=True):
                write(builder, target, value)
        with part:
            for target, value in zip(targets, values, strict=True):
                write_masked(builder, target, value, mask)


def _emit_tile(product: _FloatProduct, tile: _TileArguments, scale_dtype: types.Type, shape: tuple[int, int]) -> None:
    builder = product.builder
    rows, panels = shape
    strips = [(panel, lane) for panel in range(panels) for lane in range(0, PANEL, LANES)]
    totals = [{strip: cgutils.alloca_once_value(builder, FLOATS(None)) for strip in strips} for _ in range(rows)]
    num_groups = builder.udiv(tile.padded, tile.group)
    blocks_per_group = builder.udiv(tile.group, tile.block)
    num_words = builder.udiv(tile.padded, I64(product.inputs_per_word))

    with cgutils.for_range(builder, num_groups) as groups, cgutils.for_range(builder, blocks_per_group) as blocks:
        index = builder.add(builder.mul(groups.index, blocks_per_group), blocks.index)
        stats = [offset(builder, tile.x, (tile.pitch, row), (num_words, 1), WIDTH, (index, 2)) for row in range(rows)]

        def of_group(table: ir.Value, strip: _Strip) -> ir.Value:
            place = (builder.mul(tile.gap, num_groups), strip[0] * PANEL), (groups.index, PANEL), strip[1]
            return read(builder, offset(builder, table, *place), ir.VectorType(table.type.pointee, LANES))

        zeros = {strip: builder.zext(of_group(tile.zeros, strip), INTS) for strip in strips}
        sums = [
            {strip: cgutils.alloca_once_value(builder, product.start(zeros[strip], stats[row])) for strip in strips}
            for row in range(rows)
        ]
        _emit_block(product, tile, index, sums)
        scales = {strip: widen(builder, of_group(tile.scales, strip), scale_dtype) for strip in strips}
        for row in range(rows):
            for strip, total in totals[row].items():
                factors = product.finish(builder.load(sums[row][strip]), scales[strip], zeros[strip], stats[row])
                builder.store(multiply_add(builder, *factors, builder.load(total)), total)

    for strip in strips:
        _emit_store(builder, tile, strip, [builder.load(cells[strip]) for cells in totals])


@intrinsic
def _tile(_: TypingContext, rows: types.Type, panels: types.Type, arguments: types.Type) -> Intrinsic:
    """Multiply so many rows by so many panels, which must be a size that a tile can have."""
    _out, x, words, scales, *_rest = arguments
    kind: type[_FloatProduct] = _ByteProduct if x.dtype == BYTE_INPUTS else _ShortProduct
    if words.dtype == FP8:
        kind = _FloatProduct

    def emit(_: BaseContext, builder: ir.IRBuilder, __: Signature, args: Sequence[ir.Value]) -> None:
        product = kind(builder, 4 if words.dtype == INT4 else 8)
        tile = _TileArguments(*cgutils.unpack_tuple(builder, args[2]))
        for shape in sorted({(count, _TILE_PANELS) for count in _TILE_ROWS} | {(1, _ONE_ROW_PANELS)}):
            matches = [builder.icmp_signed("==", args[i], I64(shape[i])) for i in (0, 1)]
            with builder.if_then(builder.and_(*matches)):
                _emit_tile(product, tile, scales.dtype, shape)

    return types.void(types.int64, types.int64, arguments), emit


@helper
def _multiply(out: Pointer, x: Pointer, rows: int, pitch: int, matrix: _Matrix, panels: tuple[int, int, int]) -> None:
    """Pass all rows over one tile's panels: the first, how many, and their gap."""
    words, scales, zeros, padded, group, block, first_row, outputs = matrix
    panel, num_panels, gap = panels
    panel_bytes = padded * _LINE // codes_per_word(words)
    first_group = panel * PANEL * (padded // group)
    weights = (at(words, panel * panel_bytes), at(scales, first_group), at(zeros, first_group))
    first_lane = first_row - panel * PANEL  # those before it belong to the expert before
    sizes = (gap, first_lane, first_lane + outputs, outputs, pitch, padded, group, block)
    row = 0
    while row < rows:
        count = largest_within(_TILE_ROWS, rows - row)
        lead = _AHEAD
        if count < rows:  # each pass prefetches its share of the next panels
            lead = panel_bytes + panel_bytes * row // rows
        pace = (_LINE * count + rows - 1) // rows
        operands = (at(out, row * outputs - first_lane), at(x, row * pitch))
        _tile(count, num_panels, operands + weights + sizes + (lead, pace))
        row += count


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
        while first < last:
            num_panels = _ONE_ROW_PANELS if end - begin == 1 else _TILE_PANELS
            gap = (last - first) // num_panels  # with 0, a panel that is left over stands for all of its tile
            for panel in range(base + first, base + first + max(gap, 1)):
                panels = (panel, num_panels, gap)
                _multiply(at(out, begin * outputs), at(x, begin * pitch), end - begin, pitch, matrix, panels)
            first += max(gap * num_panels, 1)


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
                target[i] = _weight(words, source, i, padded // codes_per_word(words), zeros[where])
            scale = reduce_sum(load(scales, where, where + 1))
            for i in range(start, end, WIDTH):
                store(target, i, end, load(target, i, end) * scale)
