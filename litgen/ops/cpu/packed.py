"""Rows of float32 times a packed matrix.

Integer codes meet inputs that are rounded a block at a time (see `packed_inputs`). With 16 bits that multiplies twice
as fast as float32, and its error is a hundredth of what 8-bit weights already have. With 8 bits it is twice as fast
again. A few rows unpack the codes in registers. Many rows share a copy that is unpacked into the first-level cache.
"""

import itertools
import math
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
from litgen.ops.cpu.packed_tile import (
    Cells,
    Prefetch,
    UnpackedPanel,
    emit_store,
    emit_unit,
    strips_of,
    unpacked_unit_bytes,
)
from litgen.ops.cpu.partition import expert_rows, largest_within, part_range
from litgen.ops.cpu.registers import FLOATS, offset
from litgen.ops.cpu.runtime import Kernel
from litgen.ops.cpu.simd import (
    BYTES,
    HAS_AVX512,
    I64,
    Intrinsic,
    Pointer,
    at,
    emit_prefetch,
    inlined,
    stack_floats,
)
from litgen.ops.packed import PANEL

type _Matrix = tuple[Pointer, Pointer, Pointer, Pointer, int, int]  # the fields of `Matrix`
type _Panels = tuple[int, int]  # a tile's first panel, and the gap to its next
type _Rows = tuple[Pointer, int]  # the first row, and the pitch
type _Lanes = tuple[int, int]  # the range of outputs that are wanted, counted from the first panel's start

# A tile's sums fill the registers. Its panels lie far apart, so that memory is read as several streams.
_TILE_ROWS = (6, 4, 2, 1) if HAS_AVX512 else (4, 2, 1)
_TILE_PANELS = 2 if HAS_AVX512 else 1
_ONE_ROW_PANELS = 2
_MOST_TILE_ROWS = _TILE_ROWS[0]
_ROWS_AT_ONCE = 120  # so that their inputs stay in the second-level cache
_FEWEST_UNPACKED_TILES = 4  # of rows; fewer do not repay the unpacking
_UNPACKED_BYTES = 20 << 10
_UNPACKED_FLOATS = _UNPACKED_BYTES // 4
_PARTIAL_FLOATS = _ROWS_AT_ONCE * _TILE_PANELS * PANEL
_AHEAD = 2048  # bytes
_PACE_BITS = 16  # prefetching counts in units, with so many bits after the point


def _units_ahead(layout: Layout) -> int:
    return _AHEAD * 8 // (layout.unit * layout.bits * PANEL)


def _readers(builder: ir.IRBuilder, layout: Layout, source: ir.Value, count: int) -> list[PanelReader]:
    """Open a tile's panels, given a `_Matrix` and `_Panels`."""
    matrix, (first, gap) = (cgutils.unpack_tuple(builder, each) for each in cgutils.unpack_tuple(builder, source))
    panels = [builder.add(first, builder.mul(gap, I64(index))) for index in range(count)]
    return [PanelReader(builder, layout, Matrix(*matrix), panel) for panel in panels]


def _unpacked_panels(builder: ir.IRBuilder, layout: Layout, memory: ir.Value) -> list[UnpackedPanel]:
    starts = range(0, _UNPACKED_BYTES, _UNPACKED_BYTES // _TILE_PANELS)
    return [UnpackedPanel(builder, layout, offset(builder, builder.bitcast(memory, BYTES), start)) for start in starts]


def _row_pointers(builder: ir.IRBuilder, rows: ir.Value, count: int) -> list[ir.Value]:
    first, pitch = cgutils.unpack_tuple(builder, rows)
    return [offset(builder, first, (pitch, row)) for row in range(count)]


def _prefetcher(
    builder: ir.IRBuilder, readers: list[PanelReader], prefetching: ir.Value, unit: ir.Value, slowdown: int
) -> Prefetch:
    """Fetch codes a few lines at a time, since a burst would stall. The pace is at most `1 / slowdown`."""
    lead, pace = cgutils.unpack_tuple(builder, prefetching)
    unit_lines = readers[0].unit_lines

    def prefetch(step: ir.Value, num_steps: int) -> None:
        steps = builder.add(builder.mul(unit, I64(num_steps)), step)
        place = builder.add(builder.mul(lead, I64(num_steps)), builder.mul(steps, pace))
        start = builder.lshr(builder.mul(place, I64(unit_lines * LINE // num_steps)), I64(_PACE_BITS))
        for reader, line in itertools.product(readers, range(math.ceil(unit_lines / num_steps / slowdown))):
            emit_prefetch(builder, offset(builder, reader.words, (start, 1), line * LINE))

    return prefetch


def _emit_outputs(builder: ir.IRBuilder, target: ir.Value, source: ir.Value, totals: Cells) -> None:
    out, lanes = cgutils.unpack_tuple(builder, target)
    gap = builder.extract_value(source, [1, 1])
    emit_store(builder, _row_pointers(builder, out, len(totals)), cgutils.unpack_tuple(builder, lanes), gap, totals)


@intrinsic
def _tile(
    _: TypingContext,
    layout_type: LayoutType,
    shape: types.Type,
    target: types.Type,
    x: types.Type,
    source: types.Type,
    num_units: types.Type,
    prefetching: types.Type,
) -> Intrinsic:
    """Multiply so many rows by so many panels, which must be a shape that a tile can have."""
    layout = layout_type.layout

    def emit_shape(builder: ir.IRBuilder, args: Sequence[ir.Value], num_rows: int, num_panels: int) -> None:
        target, x, source, num_units, prefetching = args[2:]
        readers = _readers(builder, layout, source, num_panels)
        rows = _row_pointers(builder, x, num_rows)
        strips = strips_of(num_panels)
        totals = [{strip: cgutils.alloca_once_value(builder, FLOATS(None)) for strip in strips} for _ in rows]
        with cgutils.for_range(builder, num_units) as units:
            for reader in readers:
                reader.prefetch_factors(builder.add(units.index, I64(_units_ahead(layout))))
            prefetch = _prefetcher(builder, readers, prefetching, units.index, slowdown=1)
            emit_unit(builder, layout, readers, units.index, rows, totals, prefetch)
        _emit_outputs(builder, target, source, totals)

    def emit(_: BaseContext, builder: ir.IRBuilder, __: Signature, args: Sequence[ir.Value]) -> None:
        for shape in sorted({(count, _TILE_PANELS) for count in _TILE_ROWS} | {(1, _ONE_ROW_PANELS)}):
            matches = [builder.icmp_signed("==", builder.extract_value(args[1], i), I64(shape[i])) for i in (0, 1)]
            with builder.if_then(builder.and_(*matches)):
                emit_shape(builder, args, *shape)

    return types.void(layout_type, shape, target, x, source, num_units, prefetching), emit


@intrinsic
def _unpack(
    _: TypingContext, layout_type: LayoutType, memory: types.Type, source: types.Type, span: types.Type
) -> Intrinsic:
    """Unpack a span of units of a tile's panels."""
    layout = layout_type.layout

    def emit(_: BaseContext, builder: ir.IRBuilder, __: Signature, args: Sequence[ir.Value]) -> None:
        memory, source, span = args[1:]
        first, end, num_units = cgutils.unpack_tuple(builder, span)
        readers = _readers(builder, layout, source, _TILE_PANELS)
        with cgutils.for_range(builder, builder.sub(end, first)) as units:
            for panel, reader in zip(_unpacked_panels(builder, layout, memory), readers, strict=True):
                unit = builder.add(first, units.index)
                reader.prefetch_factors(builder.add(unit, num_units))
                panel.fill(units.index, reader, unit)

    return types.void(layout_type, memory, source, span), emit


@intrinsic
def _unpacked_tile(
    _: TypingContext,
    layout_type: LayoutType,
    target: types.Type,
    x: types.Type,
    source: types.Type,
    scratch: types.Type,
    span: types.Type,
    prefetching: types.Type,
) -> Intrinsic:
    """Multiply the largest tile of rows by a span of unpacked units. Until the last span, totals stay in `scratch`."""
    layout = layout_type.layout

    def emit(_: BaseContext, builder: ir.IRBuilder, __: Signature, args: Sequence[ir.Value]) -> None:
        target, x, source, scratch, span, prefetching = args[1:]
        memory, partials = cgutils.unpack_tuple(builder, scratch)
        first, end, num_units = cgutils.unpack_tuple(builder, span)
        readers = _readers(builder, layout, source, _TILE_PANELS)
        unit_words = layout.unit // layout.block * layout.block_words
        rows = [offset(builder, row, (first, unit_words)) for row in _row_pointers(builder, x, _MOST_TILE_ROWS)]
        registers = builder.bitcast(partials, FLOATS.as_pointer())
        places = itertools.count()
        totals = [{strip: offset(builder, registers, next(places)) for strip in strips_of(_TILE_PANELS)} for _ in rows]
        with builder.if_then(builder.icmp_signed("==", first, I64(0))):
            for cells in totals:
                for cell in cells.values():
                    builder.store(FLOATS(None), cell)
        with cgutils.for_range(builder, builder.sub(end, first)) as units:
            prefetch = _prefetcher(builder, readers, prefetching, units.index, slowdown=_FEWEST_UNPACKED_TILES)
            emit_unit(builder, layout, _unpacked_panels(builder, layout, memory), units.index, rows, totals, prefetch)
        with builder.if_then(builder.icmp_signed("==", end, num_units)):
            _emit_outputs(builder, target, source, totals)

    return types.void(layout_type, target, x, source, scratch, span, prefetching), emit


@inlined
def _from_row(rows: _Rows, row: int) -> _Rows:
    first, pitch = rows
    return at(first, row * pitch), pitch


@inlined
def _prefetch_share(first: int, num_units: int, row: int, count: int, num_rows: int) -> tuple[int, int]:
    """Return where a pass over `count` of the rows starts to prefetch its share of so many units, and its pace."""
    lead = (first << _PACE_BITS) + (num_units * row << _PACE_BITS) // num_rows
    return lead, (count << _PACE_BITS) // num_rows


@inlined
def _multiply_unpacked(
    layout: Layout,
    target: tuple[_Rows, _Lanes],
    x: _Rows,
    source: tuple[_Matrix, _Panels],
    num_rows: int,
    num_units: int,
    most_units: int,
) -> None:
    """Pass whole tiles of rows over one tile's panels, of which `most_units` are unpacked at a time."""
    out, lanes = target
    memory = stack_floats(_UNPACKED_FLOATS)
    partials = stack_floats(_PARTIAL_FLOATS)
    for first in range(0, num_units, most_units):
        end = min(first + most_units, num_units)
        span = (first, end, num_units)
        _unpack(layout, memory, source, span)
        for row in range(0, num_rows, _MOST_TILE_ROWS):
            scratch = (memory, at(partials, row * _TILE_PANELS * PANEL))
            prefetching = _prefetch_share(num_units + first, end - first, row, _MOST_TILE_ROWS, num_rows)
            _unpacked_tile(layout, (_from_row(out, row), lanes), _from_row(x, row), source, scratch, span, prefetching)


@per_layout
def matmul(layout: Layout) -> Kernel:
    """Make the kernel that computes `x @ weight.T` into the columns of `out` from `first_column` on.

    With `starts`, the matrix stacks the experts, and each one's rows of `x` start there.
    """
    unit = layout.unit
    most_units = _UNPACKED_BYTES // _TILE_PANELS // unpacked_unit_bytes(layout)
    units_ahead = _units_ahead(layout)
    needs_unpacking = layout.bits * layout.inputs_per_word < 32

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
        for expert in range(experts):
            first_row, end_row = expert_rows(starts, expert, rows)
            base = expert * outputs // PANEL
            for begin in range(first_row, end_row, _ROWS_AT_ONCE):
                num_rows = min(end_row - begin, _ROWS_AT_ONCE)
                inputs = _from_row((x, pitch), begin)
                num_panels = _ONE_ROW_PANELS if num_rows == 1 else _TILE_PANELS
                first, last = part_range(((expert + 1) * outputs + PANEL - 1) // PANEL - base, part, parts)
                while first < last:
                    gap = (last - first) // num_panels  # with 0, a panel that is left over stands for all of its tile
                    for panel in range(base + first, base + first + max(gap, 1)):
                        source = (matrix, (panel, gap))
                        first_lane = expert * outputs - panel * PANEL  # those before it belong to the expert before
                        lanes = (first_lane, first_lane + outputs)
                        results = _from_row((at(out, first_column - first_lane), out_pitch), begin)
                        row = 0
                        if needs_unpacking and num_rows >= _FEWEST_UNPACKED_TILES * _MOST_TILE_ROWS:
                            row = num_rows - num_rows % _MOST_TILE_ROWS
                            _multiply_unpacked(layout, (results, lanes), inputs, source, row, num_units, most_units)
                        while row < num_rows:
                            count = largest_within(_TILE_ROWS, num_rows - row)
                            ahead = num_units if count < num_rows else units_ahead  # several passes: the next panels
                            prefetching = _prefetch_share(ahead, num_units, row, count, num_rows)
                            target = (_from_row(results, row), lanes)
                            _tile(
                                layout,
                                (count, num_panels),
                                target,
                                _from_row(inputs, row),
                                source,
                                num_units,
                                prefetching,
                            )
                            row += count
                    first += max(gap * num_panels, 1)

    return packed_matmul
