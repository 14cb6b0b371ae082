"""Rows of float32 times a 16-bit matrix, multiplied as 16-bit integers, which is twice as fast as float32.

Weights are read in PyTorch's own layout and rounded on every call (see `rounding16`), so nothing goes stale when a user
changes them. A few rows meet them straight away. For more, a panel of outputs is first rounded into the L1 cache, where
each 128 bits of a register hold a piece: eight consecutive weights of one output. Both ways give the same bits.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import reduce

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from litgen.ops.cpu.partition import expert_rows, part_range
from litgen.ops.cpu.registers import (
    FLOATS,
    INTS,
    add_dot_pairs,
    offset,
    read,
    read_first,
    write,
    write_masked,
)
from litgen.ops.cpu.rounding16 import MAX_BLOCK, Squares, emit_steps, float_order, round_weights
from litgen.ops.cpu.simd import (
    BYTES,
    F32,
    HAS_AVX512,
    I32,
    I64,
    LANES,
    Intrinsic,
    Pointer,
    at,
    emit_prefetch,
    first_lanes,
    helper,
    repeat,
    shuffle,
    stack_floats,
)

type _Rounded = tuple[Pointer, Pointer, int, int]  # the integers, their steps, the rows in all and the block
type _Sizes = tuple[int, int, int, int]  # rows and outputs to compute, then the matrix's outputs and inputs

_PIECE = 8  # weights
_PIECES = LANES // 4  # in a register
_PANEL = LANES  # outputs that are rounded together. Piece `j` of register `i` belongs to output `4 * j + i`.
_REGISTERS = 4  # for one piece of each output of a panel
_BAND = 16 if HAS_AVX512 else 32  # outputs, in whole panels, that a tile of rows meets while it is in the L1 cache
_BAND_FLOATS = _BAND * MAX_BLOCK // 2
_TURN = _PIECE if HAS_AVX512 else 2 * _PIECE  # inputs in one turn of a loop over a panel, which also prefetches
_TILE_ROWS = 6 if HAS_AVX512 else 2
_FEW_ROWS = 4 if HAS_AVX512 else 3  # up to this many, weights go from memory to the product without a panel
_FEW_OUTPUTS = 4
_AHEAD = 1024  # weights that a stream is prefetched by
_STREAMS = 4 if HAS_AVX512 else 2  # in which the next band is prefetched


def _sum_pieces(builder: ir.IRBuilder, sums: Sequence[ir.Value], add: Callable[..., ir.Value]) -> ir.Value:
    """Reduce a panel's registers to one with a lane for each output."""

    def fold(first: ir.Value, second: ir.Value, distance: int) -> ir.Value:
        own = [lane + LANES if lane & distance else lane for lane in range(LANES)]
        neighbours = [lane ^ distance for lane in own]
        return add(shuffle(builder, first, second, own), shuffle(builder, first, second, neighbours))

    return fold(fold(sums[0], sums[1], 1), fold(sums[2], sums[3], 1), 2)


def _transpose_pieces(builder: ir.IRBuilder, registers: list[ir.Value]) -> list[ir.Value]:
    """Move piece `j` of register `i` to piece `i` of register `j`."""
    half = len(registers) // 2
    even = [lane for lane in range(2 * LANES) if lane // 4 % 2 == 0]
    odd = [lane + 4 for lane in even]
    for _ in range(half):
        pairs = list(zip(registers[::2], registers[1::2], strict=True))
        registers = [shuffle(builder, *pair, lanes) for lanes in (even, odd) for pair in pairs]
    return registers


class _Prefetcher:
    """Asks for the next band's weights at an even pace, so that memory is busy all the time."""

    def __init__(self, builder: ir.IRBuilder, state: ir.Value) -> None:
        self._builder = builder
        start, self._gap, self._pace = cgutils.unpack_tuple(builder, state)  # the last two in bytes
        self._cursor = cgutils.alloca_once_value(builder, builder.bitcast(start, BYTES))

    def advance(self) -> None:
        cursor = self._builder.load(self._cursor)
        for stream in range(_STREAMS):
            emit_prefetch(self._builder, offset(self._builder, cursor, (self._gap, stream)))
        self._builder.store(self._builder.gep(cursor, [self._pace]), self._cursor)


def _each_piece(builder: ir.IRBuilder, length: ir.Value, ahead: _Prefetcher) -> Iterator[ir.Value]:
    """Emit a loop over a block, and yield the index of each piece of a turn."""
    with cgutils.for_range(builder, builder.udiv(length, I64(_TURN))) as loop:
        ahead.advance()
        first = builder.mul(loop.index, I64(_TURN // _PIECE))
        for piece in range(_TURN // _PIECE):
            yield builder.add(first, I64(piece))


def _emit_gather(builder: ir.IRBuilder, dtype: types.Type, args: Sequence[ir.Value], ahead: _Prefetcher) -> ir.Value:
    """Copy a block of weights into the panel's layout, and return each output's sum of squares."""
    panel, weight, inputs, num_outputs, length = args
    last_output = builder.sub(num_outputs, I64(1))
    totals = []
    for register in range(_REGISTERS):
        sources = []
        for output in range(register, _PANEL, _REGISTERS):  # those past the matrix's end repeat the last
            row = builder.select(builder.icmp_signed("<", I64(output), last_output), I64(output), last_output)
            sources.append(builder.gep(weight, [builder.mul(row, inputs)]))
        squares = [Squares(builder, dtype) for _ in sources]
        with cgutils.for_range(builder, builder.udiv(length, I64(2 * LANES))) as loop:
            if register * _TURN < 2 * LANES:  # as many turns in all as the other loops have
                ahead.advance()
            loaded = [read(builder, offset(builder, source, (loop.index, 2 * LANES)), INTS) for source in sources]
            for piece, words in enumerate(_transpose_pieces(builder, loaded)):
                place = (loop.index, _PIECES * _REGISTERS * LANES), (piece * _REGISTERS + register) * LANES
                write(builder, offset(builder, panel, *place), words)
                squares[piece].add(words)
        totals.append(reduce(builder.fadd, map(Squares.by_word, squares)))
    return _sum_pieces(builder, totals, builder.fadd)


@intrinsic
def _round_panel(_: TypingContext, steps: types.Type, arguments: types.Type, ahead: types.Type) -> Intrinsic:
    """Round one block of a panel's weights, and write each output's step to `steps`."""
    dtype = arguments[1].dtype
    order = float_order(dtype)

    def emit(_: BaseContext, builder: ir.IRBuilder, __: Signature, args: Sequence[ir.Value]) -> None:
        values = cgutils.unpack_tuple(builder, args[1])
        panel, *_sizes, length = values
        prefetcher = _Prefetcher(builder, args[2])
        step, inverse = emit_steps(builder, _emit_gather(builder, dtype, values, prefetcher))
        write(builder, args[0], step)
        factors = [
            shuffle(builder, inverse, inverse, [weight // _PIECE * _REGISTERS + register for weight in order])
            for register in range(_REGISTERS)
        ]
        for piece in _each_piece(builder, length, prefetcher):
            for register, factor in enumerate(factors):
                address = offset(builder, panel, (piece, _REGISTERS * LANES), register * LANES)
                write(builder, address, round_weights(builder, read(builder, address, INTS), factor, dtype))

    return types.void(steps, arguments, ahead), emit


def _scale_sums(builder: ir.IRBuilder, sums: ir.Value, steps: ir.Value, x_step: ir.Value) -> ir.Value:
    """Turn a block's integer sums into floats, given the weights' steps and a pointer to the row's."""
    factors = builder.fmul(steps, repeat(builder, builder.load(x_step), steps.type.count))
    return builder.fmul(builder.sitofp(sums, steps.type), factors)


def _emit_tile(builder: ir.IRBuilder, rows: int, arguments: Sequence[ir.Value], ahead: _Prefetcher) -> None:
    out, outputs, num_outputs, accumulate, x, x_steps, block, panel, steps, length = arguments
    targets = [offset(builder, out, (outputs, row)) for row in range(rows)]
    for target in targets:
        emit_prefetch(builder, target)
    row_floats = builder.lshr(block, I64(1))
    sums = [[cgutils.alloca_once_value(builder, INTS(None)) for _ in range(_REGISTERS)] for _ in range(rows)]
    for piece in _each_piece(builder, length, ahead):
        first = offset(builder, panel, (piece, _REGISTERS * LANES))
        weights = [read(builder, offset(builder, first, register * LANES), INTS) for register in range(_REGISTERS)]
        for row in range(rows):
            words = read(builder, offset(builder, x, (row_floats, row), (piece, 4)), ir.VectorType(I32, 4))
            values = shuffle(builder, words, words, [*range(4)] * _PIECES)
            for cell, pairs in zip(sums[row], weights, strict=True):
                builder.store(add_dot_pairs(builder, pairs, values, builder.load(cell)), cell)

    products = []
    for row in range(rows):
        total = _sum_pieces(builder, list(map(builder.load, sums[row])), builder.add)
        products.append(_scale_sums(builder, total, read(builder, steps, FLOATS), offset(builder, x_steps, row)))
    with builder.if_else(builder.icmp_signed("==", num_outputs, I64(_PANEL)), likely=True) as (whole, part):
        with whole:
            for target, product in zip(targets, products, strict=True):
                so_far = builder.select(accumulate, read(builder, target, FLOATS), FLOATS(None))
                write(builder, target, builder.fadd(so_far, product))
        with part:
            for target, product in zip(targets, products, strict=True):
                so_far = builder.select(accumulate, read_first(builder, target, num_outputs), FLOATS(None))
                write_masked(builder, target, builder.fadd(so_far, product), first_lanes(builder, num_outputs, LANES))


@intrinsic
def _tile(_: TypingContext, rows: types.Type, arguments: types.Type, ahead: types.Type) -> Intrinsic:
    """Multiply up to `_TILE_ROWS` rows by one rounded block of a panel."""

    def emit(_: BaseContext, builder: ir.IRBuilder, __: Signature, args: Sequence[ir.Value]) -> None:
        for count in range(1, _TILE_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", args[0], I64(count))):
                _emit_tile(builder, count, cgutils.unpack_tuple(builder, args[1]), _Prefetcher(builder, args[2]))

    return types.void(types.int64, arguments, ahead), emit


def _sum_registers(builder: ir.IRBuilder, sums: Sequence[ir.Value], add: Callable[..., ir.Value]) -> ir.Value:
    """Reduce a register for each of `_FEW_OUTPUTS` outputs to a lane each, in the order in which a panel is summed."""
    first, second = (shuffle(builder, sums[i], sums[i + 1], list(range(2 * LANES))) for i in (0, 2))
    pieces = [
        shuffle(
            builder, first, second, [output * LANES + 4 * piece + i for output in range(_FEW_OUTPUTS) for i in range(4)]
        )
        for piece in range(_PIECES)
    ]
    total = reduce(add, pieces)
    for _ in range(2):
        count = total.type.count
        total = add(*(shuffle(builder, total, total, list(range(side, count, 2))) for side in (0, 1)))
    return total


def _emit_few_rows(builder: ir.IRBuilder, dtype: types.Type, rows: int, arguments: Sequence[ir.Value]) -> None:
    out, outputs, gap, x, x_steps, all_rows, block, weight, inputs = arguments
    totals = [cgutils.alloca_once_value(builder, ir.VectorType(F32, _FEW_OUTPUTS)(None)) for _ in range(rows)]
    num_blocks = builder.udiv(builder.add(inputs, builder.sub(block, I64(1))), block)
    with cgutils.for_range(builder, num_blocks) as blocks:
        start = builder.mul(blocks.index, block)
        rest = builder.sub(inputs, start)
        length = builder.select(builder.icmp_signed("<", rest, block), rest, block)
        num_registers = builder.udiv(length, I64(2 * LANES))
        sources = [offset(builder, weight, (builder.mul(gap, inputs), i), (start, 1)) for i in range(_FEW_OUTPUTS)]

        squares = [Squares(builder, dtype) for _ in sources]
        with cgutils.for_range(builder, num_registers) as loop:
            for own, source in zip(squares, sources, strict=True):
                own.add(read(builder, offset(builder, source, (loop.index, 2 * LANES)), INTS))
        squared_norms = _sum_registers(builder, list(map(Squares.by_word, squares)), builder.fadd)
        steps, inverses = emit_steps(builder, squared_norms)
        factors = [shuffle(builder, inverses, inverses, [i] * 2 * LANES) for i in range(_FEW_OUTPUTS)]

        indices = [builder.add(builder.mul(blocks.index, all_rows), I64(row)) for row in range(rows)]
        x_rows = [builder.gep(x, [builder.mul(index, builder.lshr(block, I64(1)))]) for index in indices]
        sums = [[cgutils.alloca_once_value(builder, INTS(None)) for _ in sources] for _ in range(rows)]
        with cgutils.for_range(builder, num_registers) as loop:
            values = [read(builder, offset(builder, x_row, (loop.index, LANES)), INTS) for x_row in x_rows]
            for i, source in enumerate(sources):
                address = offset(builder, source, (loop.index, 2 * LANES))
                emit_prefetch(builder, offset(builder, address, _AHEAD))
                pairs = round_weights(builder, read(builder, address, INTS), factors[i], dtype)
                for row in range(rows):
                    cell = sums[row][i]
                    builder.store(add_dot_pairs(builder, pairs, values[row], builder.load(cell)), cell)
        for row, index in enumerate(indices):
            total = _sum_registers(builder, list(map(builder.load, sums[row])), builder.add)
            product = _scale_sums(builder, total, steps, builder.gep(x_steps, [index]))
            builder.store(builder.fadd(builder.load(totals[row]), product), totals[row])

    for row in range(rows):
        for i in range(_FEW_OUTPUTS):
            value = builder.extract_element(builder.load(totals[row]), I32(i))
            builder.store(value, offset(builder, out, (outputs, row), (gap, i)))


@intrinsic
def _multiply_few_rows(_: TypingContext, rows: types.Type, arguments: types.Type) -> Intrinsic:
    """Multiply up to `_FEW_ROWS` rows by `_FEW_OUTPUTS` matrix rows that lie `gap` apart, with a panel's bits."""

    def emit(_: BaseContext, builder: ir.IRBuilder, __: Signature, args: Sequence[ir.Value]) -> None:
        for count in range(1, _FEW_ROWS + 1):
            with builder.if_then(builder.icmp_signed("==", args[0], I64(count))):
                _emit_few_rows(builder, arguments[7].dtype, count, cgutils.unpack_tuple(builder, args[1]))

    return types.void(types.int64, arguments), emit


@helper
def _multiply_streams(out: Pointer, rounded: _Rounded, weight: Pointer, sizes: _Sizes) -> None:
    """Compute `num_outputs` outputs for a few rows, reading memory as a few long streams."""
    rows, num_outputs, outputs, inputs = sizes
    length = num_outputs // _FEW_OUTPUTS
    for i in range(length + num_outputs % _FEW_OUTPUTS):
        output = i
        gap = length
        if i >= length:  # one that is left over stands for all of its tile
            output += (_FEW_OUTPUTS - 1) * length
            gap = 0
        _multiply_few_rows(rows, (at(out, output), outputs, gap, *rounded, at(weight, output * inputs), inputs))


@helper
def _multiply_band(out: Pointer, rounded: _Rounded, weight: Pointer, sizes: _Sizes) -> None:
    """Compute one band's outputs for `rows` rows."""
    x, x_steps, all_rows, block = rounded
    rows, num_outputs, outputs, inputs = sizes
    band = stack_floats(_BAND_FLOATS)
    steps = stack_floats(_BAND)
    num_tiles = (rows + _TILE_ROWS - 1) // _TILE_ROWS
    # Rounding has two loops as long as a tile's. Each turn of any of them prefetches `pace` bytes of each stream.
    stream_bytes = 2 * _BAND * inputs // _STREAMS
    pace = (2 * _PANEL * _TURN // _STREAMS + num_tiles + 1) // (num_tiles + 2)
    for start in range(0, inputs, block):
        length = min(block, inputs - start)
        ahead = at(weight, _BAND * inputs + _BAND * start // _STREAMS)
        per_loop = length // _TURN * pace // 2
        for first in range(0, num_outputs, _PANEL):
            panel = at(band, first * MAX_BLOCK // 2)
            source = (at(weight, first * inputs + start), inputs, min(_PANEL, num_outputs - first), length)
            _round_panel(at(steps, first), (panel, *source), (ahead, stream_bytes, pace))
            ahead = at(ahead, 2 * per_loop)
        for row in range(0, rows, _TILE_ROWS):
            index = start // block * all_rows + row
            x_rows = (at(x, index * block // 2), at(x_steps, index), block)
            for first in range(0, num_outputs, _PANEL):
                target = (at(out, row * outputs + first), outputs, min(_PANEL, num_outputs - first), start > 0)
                weights = (at(band, first * MAX_BLOCK // 2), at(steps, first), length)
                _tile(min(_TILE_ROWS, rows - row), target + x_rows + weights, (ahead, stream_bytes, pace))
                ahead = at(ahead, per_loop)


def matmul(
    part: int,
    parts: int,
    rows: int,
    out: Pointer,
    x: Pointer,
    starts: Pointer,
    experts: int,
    x_steps: Pointer,
    weight: Pointer,
    outputs: int,
    inputs: int,
    block: int,
) -> None:
    """Compute `x @ weight.T`. With `starts`, the matrix stacks the experts, and each one's rows of `x` start there."""
    first_band, end_band = part_range((outputs + _BAND - 1) // _BAND, part, parts)
    first_output = first_band * _BAND
    end_output = min(end_band * _BAND, outputs)
    for expert in range(experts):
        first, end = expert_rows(starts, expert, rows)
        if first == end or first_output >= end_output:
            continue
        rounded = (at(x, first * block // 2), at(x_steps, first), rows, block)
        is_few = end - first <= _FEW_ROWS
        at_once = end_output - first_output if is_few else _BAND
        for output in range(first_output, end_output, at_once):
            target = at(out, first * outputs + output)
            own = at(weight, (expert * outputs + output) * inputs)
            sizes = (end - first, min(at_once, end_output - output), outputs, inputs)
            if is_few:
                _multiply_streams(target, rounded, own, sizes)
            else:
                _multiply_band(target, rounded, own, sizes)
