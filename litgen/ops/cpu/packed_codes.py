"""Read a packed matrix into registers, as LLVM IR. A register has one word of each of `LANES` outputs."""

from typing import NamedTuple

from llvmlite import ir

from litgen.ops.cpu.packed_layout import Layout
from litgen.ops.cpu.registers import FLOATS, INTS, multiply_add, offset, read
from litgen.ops.cpu.simd import F32, FLOAT16, HAS_AVX2, HAS_AVX512, I16, I32, I64, LANES, call, emit_prefetch, widen
from litgen.ops.packed import PANEL, TABLES, split_bits

LINE = 4 * PANEL  # bytes: a word of each of a panel's outputs
OCTETS = ir.VectorType(ir.IntType(8), 4 * LANES)


class Matrix(NamedTuple):
    """A `Packed` as a kernel's arguments. Its buffers are pointers to bytes."""

    words: ir.Value
    scales: ir.Value
    zeros: ir.Value  # or the offsets
    sub_scales: ir.Value
    padded: ir.Value
    group: ir.Value


def _look_up(builder: ir.IRBuilder, table: list[int], indices: ir.Value) -> ir.Value:
    """Replace each byte, which is under 16, with that entry of the table."""
    indices = builder.bitcast(indices, OCTETS)
    if HAS_AVX2:
        name = "llvm.x86.avx512.pshuf.b.512" if HAS_AVX512 else "llvm.x86.avx2.pshuf.b"
        return builder.bitcast(call(builder, name, OCTETS, OCTETS(table * (OCTETS.count // 16)), indices), INTS)
    entries = ir.VectorType(OCTETS.element, 16)(table)
    found = OCTETS(None)
    for lane in map(I32, range(OCTETS.count)):
        entry = builder.extract_element(entries, builder.extract_element(indices, lane))
        found = builder.insert_element(found, entry, lane)
    return builder.bitcast(found, INTS)


def _fp8(builder: ir.IRBuilder, words: ir.Value, index: int) -> ir.Value:
    """Move a code's fields to float32's places, then correct the exponent's bias."""
    fields = builder.and_(builder.ashr(builder.shl(words, INTS(24 - 8 * index)), INTS(4)), INTS(0x87F00000))
    return builder.bitcast(builder.fmul(builder.bitcast(fields, FLOATS), FLOATS(2.0**120)), INTS)


class PanelReader:
    """Reads one panel. A `unit` counts in the layout's units of inputs, and `lane` is a register's first output."""

    def __init__(self, builder: ir.IRBuilder, layout: Layout, matrix: Matrix, panel: ir.Value) -> None:
        self.builder = builder
        self.layout = layout
        self.unit_lines = layout.unit * layout.bits // 32
        num_units = builder.udiv(matrix.padded, I64(layout.unit))
        first_unit = builder.mul(panel, num_units)
        first_group = builder.mul(panel, builder.udiv(matrix.padded, matrix.group))
        self.words = offset(builder, matrix.words, (first_unit, self.unit_lines * LINE))
        self._scales = offset(builder, matrix.scales, (first_group, PANEL * layout.scale_bytes))
        self._zero_bytes = 1 if layout.zero == "stored" else layout.scale_bytes
        if layout.has_offsets:
            self._zeros = offset(builder, matrix.zeros, (first_group, PANEL * self._zero_bytes))
        if layout.sub_group:
            self._sub_scale_pitch = layout.unit // layout.sub_group * PANEL * layout.sub_scale_bytes
            self._sub_scales = offset(builder, matrix.sub_scales, (first_unit, self._sub_scale_pitch))
        # A unit's group is found by a multiplication, since a division is slow.
        units_per_group = builder.udiv(matrix.group, I64(layout.unit))
        self._reciprocal = builder.add(builder.udiv(I64(2**40), units_per_group), I64(1))

    def _read(self, pointer: ir.Value, lane: int, element: ir.Type, size: int) -> ir.Value:
        return read(self.builder, offset(self.builder, pointer, lane * size), ir.VectorType(element, LANES))

    def _group(self, unit: ir.Value) -> ir.Value:
        return self.builder.lshr(self.builder.mul(unit, self._reciprocal), I64(40))

    def _field(self, words: ir.Value, start: int, bits: int, target: int) -> ir.Value:
        """Move so many bits from `start` to `target` in each input's part of a word, and clear the rest."""
        builder = self.builder
        ones = 0x01010101 if self.layout.inputs_per_word == 4 else 0x00010001
        moved = (
            builder.lshr(words, INTS(start - target)) if start > target else builder.shl(words, INTS(target - start))
        )
        return (
            moved
            if bits * self.layout.inputs_per_word == 32
            else builder.and_(moved, INTS(ones * (2**bits - 1) << target))
        )

    def codes(self, unit: ir.Value, first_word: ir.Value, word: int, lane: int) -> ir.Value:
        """Return the codes that meet word `first_word + word` of a unit's inputs. `first_word` starts a line."""
        builder = self.builder
        layout = self.layout
        low, high = split_bits(layout.bits)
        words_per_line = layout.codes_per_word // layout.inputs_per_word
        line, index = divmod(word, words_per_line)
        first_line = builder.udiv(first_word, I64(words_per_line))
        lines = offset(builder, self.words, (unit, self.unit_lines * LINE), (first_line, LINE))
        words = self._read(offset(builder, lines, line * LINE), lane, I32, 4)
        if layout.kind == "fp8":
            return _fp8(builder, words, index)
        codes = self._field(words, low * index, low, 0)
        if high:  # see `pack_words`
            byte, field = divmod(index, 8 // low)
            high_line, place = divmod(high * (line * 8 // low + field), 8)
            high_words = self._read(offset(builder, lines, (low + high_line) * LINE), lane, I32, 4)
            codes = builder.or_(codes, self._field(high_words, 8 * byte + place, high, low))
        if layout.kind in TABLES:
            codes = _look_up(builder, [value + layout.centre for value in TABLES[layout.kind]], codes)
            if layout.inputs_per_word == 2:
                codes = builder.and_(codes, INTS(0x00FF00FF))
        return codes

    def _floats(self, table: ir.Value, unit: ir.Value, lane: int) -> ir.Value:
        builder = self.builder
        size = self.layout.scale_bytes
        pointer = offset(builder, table, (self._group(unit), PANEL * size))
        if size == 4:
            return self._read(pointer, lane, F32, size)
        if size == 2:
            return widen(builder, self._read(pointer, lane, I16, size), FLOAT16)
        exponents = builder.zext(self._read(pointer, lane, ir.IntType(8), size), INTS)
        normal = builder.shl(builder.sub(exponents, INTS(1)), INTS(23))
        denormal = builder.shl(builder.add(exponents, INTS(1)), INTS(21))  # the larger for just 0 and 1
        return builder.bitcast(builder.select(builder.icmp_signed("<", normal, denormal), denormal, normal), FLOATS)

    def factors(self, unit: ir.Value, block: int, lane: int) -> list[ir.Value]:
        """Return the scales of one of a unit's blocks, and its offsets if it has any."""
        builder = self.builder
        layout = self.layout
        factors = [self._floats(self._scales, unit, lane)]
        if layout.zero == "offset":
            factors.append(self._floats(self._zeros, unit, lane))
        elif layout.has_offsets:
            stored = self._read(offset(builder, self._zeros, (self._group(unit), PANEL)), lane, ir.IntType(8), 1)
            zeros = builder.sitofp(builder.zext(stored, INTS), FLOATS)
            factors.append(builder.fmul(factors[0], builder.fmul(zeros, FLOATS(-(2.0 ** (layout.bits - 8))))))
        if layout.sub_group:
            size = layout.sub_scale_bytes
            pointer = offset(builder, self._sub_scales, (unit, self._sub_scale_pitch), block * PANEL * size)
            stored = self._read(pointer, lane, ir.IntType(8 * size), size)
            if layout.has_offsets:
                both = builder.zext(stored, INTS)
                multipliers = [builder.and_(both, INTS(16**size - 1)), builder.lshr(both, INTS(4 * size))]
            else:
                multipliers = [builder.sext(stored, INTS)]
            factors = [builder.fmul(f, builder.sitofp(m, FLOATS)) for f, m in zip(factors, multipliers, strict=True)]
        if layout.has_offsets and layout.centre:
            factors[1] = multiply_add(builder, factors[0], FLOATS(float(layout.centre)), factors[1])
        return factors

    def prefetch_factors(self, unit: ir.Value) -> None:
        """Start to fetch a unit's scales and offsets. It may lie in a later panel, or past the matrix."""
        builder = self.builder
        if self.layout.sub_group:
            emit_prefetch(builder, offset(builder, self._sub_scales, (unit, self._sub_scale_pitch)))
        emit_prefetch(builder, offset(builder, self._scales, (self._group(unit), PANEL * self.layout.scale_bytes)))
        if self.layout.has_offsets:
            emit_prefetch(builder, offset(builder, self._zeros, (self._group(unit), PANEL * self._zero_bytes)))
