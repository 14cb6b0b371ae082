"""Rows of float32 times a packed matrix.

Integer codes meet inputs that are rounded a block at a time (see `packed_inputs`). With 16 bits that multiplies twice
as fast as float32, and its error is a hundredth of what 8-bit weights already have. With 8 bits it is twice as fast
again. A few rows unpack the codes in registers. Many rows share a copy that is unpacked into the first-level cache.
"""

from collections.abc import Sequence

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from litgen.ops.cpu.packed_codes import LINE, Matrix, PanelReader
from litgen.ops.cpu.packed_layout import Layout, LayoutType, per_layout
from litgen.ops.cpu.packed_tile import Outputs, UnpackedPanel, emit_store, emit_unit, strips_of, unpacked_unit_bytes
from litgen.ops.cpu.partition import expert_rows, largest_within, part_range
from litgen.ops.cpu.registers import FLOATS, offset, read
from litgen.ops.cpu.runtime import Kernel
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
    repeat,
    stack_floats,
)
from litgen.ops.packed import PANEL

# A tile's sums fill the registers. Its panels lie far apart, so that memory is read as several streams.
_TILE_ROWS = (6, 4, 2, 1) if HAS_AVX512 else (4, 2, 1)
_TILE_PANELS = 2 if HAS_AVX512 else 1
_ONE_ROW_PANELS = 2
_AHEAD = 2048  # bytes
_UNPACKED_ROWS = _TILE_ROWS[0]
_FEWEST_TO_UNPACK = 16  # rows
_UNPACKED_BYTES = 20 << 10
_ROWS_AT_ONCE = 120  # so that their inputs stay in the second-level cache
_UNPACKED_FLOATS = _UNPACKED_BYTES // 4
_PARTIAL_FLOATS = _ROWS_AT_ONCE * _TILE_PANELS * PANEL


def _readers(
    builder: ir.IRBuilder, layout: Layout, matrix: ir.Value, panels: ir.Value, count: int
) -> list[PanelReader]:
    """Open a tile's panels, given the first and their gap."""
    first, gap = cgutils.unpack_tuple(builder, panels)
    buffers = Matrix(*cgutils.unpack_tuple(builder, matrix))
    return [PanelReader(builder, layout, buffers, builder.add(first, builder.mul(gap, I64(i)))) for i in range(count)]


def _row_pointers(builder: ir.IRBuilder, inputs: ir.Value, count: int) -> list[ir.Value]:
    x, pitch = cgutils.unpack_tuple(builder, inputs)
    return [offset(builder, x, (pitch, row)) for row in range(count)]


@intrinsic
def _tile(
    _: TypingContext,
    layout_type: LayoutType,
    shape: types.Type,
    outputs: types.Type,
    inputs: types.Type,
    matrix: types.Type,
    panels: types.Type,
) -> Intrinsic:
    """Multiply so many rows by so many panels, which must be a shape that a tile can have."""
    layout = layout_type.layout

    def emit_shape(builder: ir.IRBuilder, args: Sequence[ir.Value], num_rows: int, num_panels: int) -> None:
        outputs, inputs, matrix, panels = args[2:]
        readers = _readers(builder, layout, matrix, panels, num_panels)
        rows = _row_pointers(builder, inputs, num_rows)
        totals = [
            {strip: cgutils.alloca_once_value(builder, FLOATS(None)) for strip in strips_of(num_panels)} for _ in rows
        ]
        padded = Matrix(*cgutils.unpack_tuple(builder, matrix)).padded
        with cgutils.for_range(builder, builder.udiv(padded, I64(layout.unit))) as units:
            for reader in readers:
                reader.prefetch(builder.add(units.index, I64(_AHEAD // (reader.unit_lines * LINE))))
            emit_unit(builder, layout, readers, units.index, rows, totals)
        emit_store(builder, Outputs(*cgutils.unpack_tuple(builder, outputs)), builder.extract_value(panels, 1), totals)

    def emit(_: BaseContext, builder: ir.IRBuilder, __: Signature, args: Sequence[ir.Value]) -> None:
        for shape in sorted({(count, _TILE_PANELS) for count in _TILE_ROWS} | {(1, _ONE_ROW_PANELS)}):
            matches = [builder.icmp_signed("==", builder.extract_value(args[1], i), I64(shape[i])) for i in (0, 1)]
            with builder.if_then(builder.and_(*matches)):
                emit_shape(builder, args, *shape)

    return types.void(layout_type, shape, outputs, inputs, matrix, panels), emit


def _unpacked_panels(builder: ir.IRBuilder, layout: Layout, memory: ir.Value) -> list[UnpackedPanel]:
    starts = range(0, _UNPACKED_BYTES, _UNPACKED_BYTES // _TILE_PANELS)
    return [UnpackedPanel(builder, layout, offset(builder, builder.bitcast(memory, BYTES), start)) for start in starts]


@intrinsic
def _unpack(
    _: TypingContext,
    layout_type: LayoutType,
    memory: types.Type,
    matrix: types.Type,
    panels: types.Type,
    span: types.Type,
) -> Intrinsic:
    """Unpack a span of units of a tile's panels."""
    layout = layout_type.layout

    def emit(_: BaseContext, builder: ir.IRBuilder, __: Signature, args: Sequence[ir.Value]) -> None:
        memory, matrix, panels, span = args[1:]
        first, end = cgutils.unpack_tuple(builder, span)
        readers = _readers(builder, layout, matrix, panels, _TILE_PANELS)
        with cgutils.for_range(builder, builder.sub(end, first)) as units:
            for target, reader in zip(_unpacked_panels(builder, layout, memory), readers, strict=True):
                target.fill(units.index, reader, builder.add(first, units.index))

    return types.void(layout_type, memory, matrix, panels, span), emit


@intrinsic
def _prefetch(
    _: TypingContext, layout_type: LayoutType, matrix: types.Type, panels: types.Type, span: types.Type
) -> Intrinsic:
    """Start to fetch a span of units of a tile's panels."""

    def emit(_: BaseContext, builder: ir.IRBuilder, __: Signature, args: Sequence[ir.Value]) -> None:
        matrix, panels, span = args[1:]
        first, end = cgutils.unpack_tuple(builder, span)
        readers = _readers(builder, layout_type.layout, matrix, panels, _TILE_PANELS)
        with cgutils.for_range(builder, builder.sub(end, first)) as units:
            for reader in readers:
                reader.prefetch(builder.add(first, units.index))

    return types.void(layout_type, matrix, panels, span), emit


@intrinsic
def _unpacked_tile(
    _: TypingContext,
    layout_type: LayoutType,
    outputs: types.Type,
    partials: types.Type,
    inputs: types.Type,
    memory: types.Type,
    sizes: types.Type,
) -> Intrinsic:
    """Multiply a tile of rows by a span of unpacked units. Until the last span, the totals wait in `partials`."""
    layout = layout_type.layout

    def emit(_: BaseContext, builder: ir.IRBuilder, __: Signature, args: Sequence[ir.Value]) -> None:
        outputs, partials, inputs, memory, sizes = args[1:]
        first, end, num_units, gap = cgutils.unpack_tuple(builder, sizes)
        unit_words = layout.unit // layout.block * layout.block_words
        rows = [offset(builder, row, (first, unit_words)) for row in _row_pointers(builder, inputs, _UNPACKED_ROWS)]
        totals = [
            {
                (panel, lane): builder.bitcast(
                    offset(builder, partials, (row * _TILE_PANELS + panel) * PANEL + lane), FLOATS.as_pointer()
                )
                for panel, lane in strips_of(_TILE_PANELS)
            }
            for row in range(_UNPACKED_ROWS)
        ]
        with builder.if_then(builder.icmp_signed("==", first, I64(0))):
            for cells in totals:
                for cell in cells.values():
                    builder.store(FLOATS(None), cell)
        with cgutils.for_range(builder, builder.sub(end, first)) as units:
            emit_unit(builder, layout, _unpacked_panels(builder, layout, memory), units.index, rows, totals)
        with builder.if_then(builder.icmp_signed("==", end, num_units)):
            emit_store(builder, Outputs(*cgutils.unpack_tuple(builder, outputs)), gap, totals)

    return types.void(layout_type, outputs, partials, inputs, memory, sizes), emit


@per_layout
def matmul(layout: Layout) -> Kernel:
    """Make the kernel that computes `x @ weight.T` into the columns of `out` from `first_column` on.

    With `starts`, the matrix stacks the experts, and each one's rows of `x` start there.
    """
    unit = layout.unit
    most_units = _UNPACKED_BYTES // _TILE_PANELS // unpacked_unit_bytes(layout)

    def packed_matmul(
        part: int,
        parts: int,
        rows: int,
        out: Pointer,
        out_pitch: int,
        first_column: int,
        x: Pointer,
        pitch: int,
        starts: Pointer,
        experts: int,
        outputs: int,
        words: Pointer,
        scales: Pointer,
        zeros: Pointer,
        sub_scales: Pointer,
        padded: int,
        group: int,
    ) -> None:
        matrix = (words, scales, zeros, sub_scales, padded, group)
        num_units = padded // unit
        memory = stack_floats(_UNPACKED_FLOATS)
        partials = stack_floats(_PARTIAL_FLOATS)
        for expert in range(experts):
            begin, last_row = expert_rows(starts, expert, rows)
            base = expert * outputs // PANEL
            while begin < last_row:
                end = min(begin + _ROWS_AT_ONCE, last_row)
                num_panels = _ONE_ROW_PANELS if end - begin == 1 else _TILE_PANELS
                num_tiles = (end - begin) // _UNPACKED_ROWS if end - begin >= _FEWEST_TO_UNPACK else 0
                first, last = part_range(((expert + 1) * outputs + PANEL - 1) // PANEL - base, part, parts)
                while first < last:
                    gap = (last - first) // num_panels  # with 0, a panel that is left over stands for all of its tile
                    for panel in range(base + first, base + first + max(gap, 1)):
                        first_lane = expert * outputs - panel * PANEL  # those before it belong to the expert before
                        target = at(out, first_column - first_lane)
                        for start in range(0, num_units if num_tiles else 0, most_units):
                            stop = min(start + most_units, num_units)
                            _unpack(layout, memory, matrix, (panel, gap), (start, stop))
                            for tile in range(num_tiles):
                                a, b = part_range(most_units, tile, num_tiles)
                                _prefetch(layout, matrix, (panel, gap), (stop + a, stop + b))
                                row = begin + tile * _UNPACKED_ROWS
                                where = (at(target, row * out_pitch), out_pitch, first_lane, first_lane + outputs)
                                own = at(partials, tile * _UNPACKED_ROWS * _TILE_PANELS * PANEL)
                                _unpacked_tile(
                                    layout,
                                    where,
                                    own,
                                    (at(x, row * pitch), pitch),
                                    memory,
                                    (start, stop, num_units, gap),
                                )
                        row = begin + num_tiles * _UNPACKED_ROWS
                        while row < end:
                            count = largest_within(_TILE_ROWS, end - row)
                            where = (at(target, row * out_pitch), out_pitch, first_lane, first_lane + outputs)
                            _tile(layout, (count, num_panels), where, (at(x, row * pitch), pitch), matrix, (panel, gap))
                            row += count
                    first += max(gap * num_panels, 1)
                begin = end

    return packed_matmul


class _RowReader(PanelReader):
    """Reads a single row, into every lane."""

    def __init__(self, builder: ir.IRBuilder, layout: Layout, matrix: Matrix, row: ir.Value) -> None:
        super().__init__(builder, layout, matrix, builder.udiv(row, I64(PANEL)))
        self._lane = builder.urem(row, I64(PANEL))

    def _read(self, pointer: ir.Value, lane: int, element: ir.Type, size: int) -> ir.Value:
        return repeat(
            self.builder, read(self.builder, offset(self.builder, pointer, (self._lane, size)), element), LANES
        )


@intrinsic
def _dequantise(
    _: TypingContext, layout_type: LayoutType, out: types.Type, matrix: types.Type, row: types.Type, unit: types.Type
) -> Intrinsic:
    """Write one unit of a row as float32."""
    layout = layout_type.layout

    def emit(_: BaseContext, builder: ir.IRBuilder, __: Signature, args: Sequence[ir.Value]) -> None:
        out, matrix, row, unit = args[1:]
        reader = _RowReader(builder, layout, Matrix(*cgutils.unpack_tuple(builder, matrix)), row)
        num_words = layout.block // layout.inputs_per_word
        for block in range(layout.unit // layout.block):
            scale, *offsets = (builder.extract_element(each, I32(0)) for each in reader.factors(unit, block, 0))
            for index, column in enumerate(layout.input_order()):
                word, half = divmod(index, layout.inputs_per_word)
                codes = builder.extract_element(reader.codes(unit, I64(0), block * num_words + word, 0), I32(0))
                if layout.arithmetic == "floats":
                    value = builder.bitcast(codes, F32)
                else:
                    code = builder.and_(builder.lshr(codes, I32(16 * half)), I32(0xFFFF))
                    value = builder.sitofp(builder.sub(code, I32(layout.centre)), F32)
                weight = builder.fmul(value, scale)
                if offsets:
                    weight = builder.fadd(weight, offsets[0])
                builder.store(weight, offset(builder, out, block * layout.block + column))

    return types.void(layout_type, out, matrix, types.int64, types.int64), emit


@per_layout
def embedding(layout: Layout) -> Kernel:
    """Make the kernel that looks up and dequantises rows of a matrix. The arithmetic must not be of 8 bits."""
    unit = layout.unit

    def packed_embedding(
        part: int,
        parts: int,
        rows: int,
        out: Pointer,
        ids: Pointer,
        width: int,
        words: Pointer,
        scales: Pointer,
        zeros: Pointer,
        sub_scales: Pointer,
        padded: int,
        group: int,
    ) -> None:
        matrix = (words, scales, zeros, sub_scales, padded, group)
        values = stack_floats(unit)
        for row in range(*part_range(rows, part, parts)):
            for start in range(0, width, unit):
                _dequantise(layout, values, matrix, max(ids[row], 0), start // unit)
                for i in range(min(unit, width - start)):
                    out[row * width + start + i] = values[i]

    return packed_embedding
