"""Multiply a few rows of prepared inputs by a few panels of a packed matrix, as LLVM IR.

A vector's lanes are outputs, so no sum crosses lanes. A block's products are summed as integers, which is exact, and
the blocks are then added in order. So every shape of tile gives the same bits.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

from llvmlite import ir
from numba.core import cgutils

from litgen.ops.cpu.packed_codes import LINE, OCTETS, PanelReader
from litgen.ops.cpu.packed_layout import Layout
from litgen.ops.cpu.registers import (
    FLOATS,
    INTS,
    SHORTS,
    add_dot_pairs,
    add_dot_quads,
    dot_pairs,
    multiply_add,
    offset,
    read,
    write,
    write_masked,
)
from litgen.ops.cpu.simd import F32, HAS_AVX2, HAS_AVX512, I32, I64, LANES, call, first_lanes, repeat
from litgen.ops.packed import PANEL, split_bits

type Strip = tuple[int, int]  # a register of outputs: its panel in the tile, and its first lane in the panel
type Cells = list[dict[Strip, ir.Value]]  # a variable for each row and strip
type Prefetch = Callable[[ir.Value, int], None]  # is called at each step through a unit, with their count

_UNROLLED_WORDS = 8  # of inputs


class Reader(Protocol):
    """Where a tile gets one panel's weights. `PanelReader` describes the methods."""

    def codes(self, unit: ir.Value, first_word: ir.Value, word: int, lane: int) -> ir.Value: ...

    def factors(self, unit: ir.Value, block: int, lane: int) -> list[ir.Value]: ...


def unpacked_unit_bytes(layout: Layout) -> int:
    """Return the size of one unit of a panel in an `UnpackedPanel`."""
    num_factors = layout.unit // layout.block * (1 + layout.has_offsets)
    return LINE * (layout.unit // layout.inputs_per_word + num_factors)


class UnpackedPanel:
    """Part of a panel, stored as the very registers that a `PanelReader` makes, so that many rows share that work."""

    def __init__(self, builder: ir.IRBuilder, layout: Layout, memory: ir.Value) -> None:
        self._builder = builder
        self._layout = layout
        self._memory = memory
        self._num_words = layout.unit // layout.inputs_per_word
        self._num_factors = 1 + layout.has_offsets

    def _place(self, unit: ir.Value, line: int, lane: int) -> ir.Value:
        return offset(self._builder, self._memory, (unit, unpacked_unit_bytes(self._layout)), line * LINE + 4 * lane)

    def _factor_places(self, unit: ir.Value, block: int, lane: int) -> list[ir.Value]:
        first = self._num_words + block * self._num_factors
        return [self._place(unit, first + index, lane) for index in range(self._num_factors)]

    def fill(self, unit: ir.Value, source: PanelReader, source_unit: ir.Value) -> None:
        for lane in range(0, PANEL, LANES):
            for word in range(self._num_words):
                write(self._builder, self._place(unit, word, lane), source.codes(source_unit, I64(0), word, lane))
            for block in range(self._layout.unit // self._layout.block):
                places = self._factor_places(unit, block, lane)
                for place, factor in zip(places, source.factors(source_unit, block, lane), strict=True):
                    write(self._builder, place, factor)

    def codes(self, unit: ir.Value, first_word: ir.Value, word: int, lane: int) -> ir.Value:
        return read(self._builder, offset(self._builder, self._place(unit, word, lane), (first_word, LINE)), INTS)

    def factors(self, unit: ir.Value, block: int, lane: int) -> list[ir.Value]:
        return [read(self._builder, place, FLOATS) for place in self._factor_places(unit, block, lane)]


def _add_byte_pairs(builder: ir.IRBuilder, sums: ir.Value, unsigned: ir.Value, signed: ir.Value) -> ir.Value:
    """In each 16-bit half of a lane, multiply two unsigned bytes by two signed ones and add the products to `sums`.

    The sums may wrap on the way, so long as their last values fit.
    """
    if HAS_AVX2:
        name = "llvm.x86.avx512.pmaddubs.w.512" if HAS_AVX512 else "llvm.x86.avx2.pmadd.ub.sw"
        products = call(builder, name, SHORTS, builder.bitcast(unsigned, OCTETS), builder.bitcast(signed, OCTETS))
    else:  # it lets any CPU test the kernels that call this
        left, right = (builder.bitcast(side, SHORTS) for side in (unsigned, signed))
        eight = SHORTS(8)
        low = builder.mul(builder.and_(left, SHORTS(255)), builder.ashr(builder.shl(right, eight), eight))
        products = builder.add(low, builder.mul(builder.lshr(left, eight), builder.ashr(right, eight)))
    return builder.bitcast(builder.add(builder.bitcast(sums, SHORTS), products), INTS)


def _add_products(builder: ir.IRBuilder, layout: Layout, sums: ir.Value, codes: ir.Value, inputs: ir.Value) -> ir.Value:
    if layout.arithmetic == "floats":
        operands = (builder.bitcast(each, FLOATS) for each in (codes, inputs, sums))
        return builder.bitcast(multiply_add(builder, *operands), INTS)
    if layout.arithmetic == "shorts":
        return add_dot_pairs(builder, codes, inputs, sums)
    if layout.arithmetic == "quads":
        return add_dot_quads(builder, sums, codes, inputs)
    return _add_byte_pairs(builder, sums, codes, inputs)


def _sums_as_floats(builder: ir.IRBuilder, layout: Layout, sums: ir.Value) -> ir.Value:
    if layout.arithmetic == "floats":
        return builder.bitcast(sums, FLOATS)
    if layout.arithmetic == "pairs":
        sums = dot_pairs(builder, sums, INTS(0x00010001))
    return builder.sitofp(sums, FLOATS)


def _in_order(builder: ir.IRBuilder, value: ir.Value) -> ir.Value:
    """Return the value unchanged. Otherwise LLVM regroups the additions of an unrolled loop, and spills their terms."""
    if not HAS_AVX2:
        return value
    return builder.asm(ir.FunctionType(value.type, [value.type]), "", "=v,0", [value], side_effect=True)


def strips_of(num_panels: int) -> list[Strip]:
    return [(panel, lane) for panel in range(num_panels) for lane in range(0, PANEL, LANES)]


def emit_unit(
    builder: ir.IRBuilder,
    layout: Layout,
    panels: Sequence[Reader],
    unit: ir.Value,
    rows: Sequence[ir.Value],
    totals: Cells,
    prefetch: Prefetch,
) -> None:
    """Add one unit's products to the totals. `rows` point to each row's prepared inputs, at unit 0."""
    strips = strips_of(len(panels))
    num_blocks = layout.unit // layout.block
    num_words = layout.block // layout.inputs_per_word
    has_high_bits = split_bits(layout.bits)[1]  # their places depend on the word, so it has to be a constant
    num_unrolled = num_words if has_high_bits else min(num_words, _UNROLLED_WORDS)
    num_steps = num_words // num_unrolled

    def broadcast(pointer: ir.Value, kind: ir.Type) -> ir.Value:
        return repeat(builder, read(builder, pointer, kind), LANES)

    def statistic(inputs: ir.Value, name: str, kind: ir.Type) -> ir.Value:
        return broadcast(offset(builder, inputs, num_words + layout.statistics.index(name)), kind)

    for block in range(num_blocks):
        blocks = [
            offset(builder, row, (unit, num_blocks * layout.block_words), block * layout.block_words) for row in rows
        ]
        starts = [statistic(inputs, "start", I32) if layout.centre else INTS(None) for inputs in blocks]
        sums = [{strip: cgutils.alloca_once_value(builder, start) for strip in strips} for start in starts]

        with cgutils.for_range(builder, I64(num_steps)) as loop:
            prefetch(builder.add(loop.index, I64(block * num_steps)), num_blocks * num_steps)
            first = builder.mul(loop.index, I64(num_unrolled))
            for word in range(num_unrolled):
                codes = {(p, lane): panels[p].codes(unit, first, block * num_words + word, lane) for p, lane in strips}
                for inputs, cells in zip(blocks, sums, strict=True):
                    values = broadcast(offset(builder, inputs, (first, 1), word), I32)
                    for strip, cell in cells.items():
                        added = _add_products(builder, layout, builder.load(cell), codes[strip], values)
                        builder.store(_in_order(builder, added), cell)

        factors = {(panel, lane): panels[panel].factors(unit, block, lane) for panel, lane in strips}
        for inputs, cells, row_totals in zip(blocks, sums, totals, strict=True):
            for strip, (scales, *offsets) in factors.items():
                if layout.statistics:
                    scales = builder.fmul(scales, statistic(inputs, "step", F32))
                block_sums = _sums_as_floats(builder, layout, builder.load(cells[strip]))
                total = multiply_add(builder, block_sums, scales, builder.load(row_totals[strip]))
                if offsets:
                    total = multiply_add(builder, offsets[0], statistic(inputs, "sum", F32), total)
                builder.store(total, row_totals[strip])


def emit_store(
    builder: ir.IRBuilder, rows: Sequence[ir.Value], lanes: Sequence[ir.Value], gap: ir.Value, totals: Cells
) -> None:
    """Write the totals of panels that are `gap` apart. Lanes outside the range belong to another expert, or to none."""
    first_lane, end_lane = lanes
    for strip in totals[0]:
        column = builder.add(builder.mul(gap, I64(strip[0] * PANEL)), I64(strip[1]))
        before = first_lanes(builder, builder.sub(first_lane, column), LANES)
        mask = builder.and_(first_lanes(builder, builder.sub(end_lane, column), LANES), builder.not_(before))
        targets = [offset(builder, row, (column, 1)) for row in rows]
        values = [builder.load(cells[strip]) for cells in totals]
        ends = [builder.extract_element(mask, I32(i)) for i in (0, LANES - 1)]
        with builder.if_else(builder.and_(*ends), likely=True) as (whole, part):
            with whole:
                for target, value in zip(targets, values, strict=True):
                    write(builder, target, value)
            with part:
                for target, value in zip(targets, values, strict=True):
                    write_masked(builder, target, value, mask)
