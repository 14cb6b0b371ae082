"""Look up and dequantise rows of a packed matrix."""

from collections.abc import Sequence

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from litgen.ops.cpu.packed_codes import Matrix, PanelReader
from litgen.ops.cpu.packed_layout import Layout, LayoutType, per_layout
from litgen.ops.cpu.partition import part_range
from litgen.ops.cpu.registers import offset, read
from litgen.ops.cpu.runtime import Kernel
from litgen.ops.cpu.simd import (
    F32,
    I32,
    I64,
    LANES,
    Intrinsic,
    Pointer,
    repeat,
    stack_floats,
)
from litgen.ops.packed import PANEL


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
