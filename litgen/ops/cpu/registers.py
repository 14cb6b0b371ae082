"""Loads, stores and dot products on one register, as LLVM IR for the kernels that lay out their own tiles."""

from llvmlite import ir

from litgen.ops.cpu.simd import F32, HAS_AVX2, HAS_AVX512, HAS_VNNI, I16, I32, I64, LANES, call, first_lanes

INTS = ir.VectorType(I32, LANES)
SHORTS = ir.VectorType(I16, 2 * LANES)
FLOATS = ir.VectorType(F32, LANES)


def dot_pairs(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    """In each lane, multiply the two signed 16-bit halves and add the products."""
    if HAS_AVX2:  # with VNNI, LLVM fuses this and a following addition into vpdpwssd
        name = "llvm.x86.avx512.pmaddw.d.512" if HAS_AVX512 else "llvm.x86.avx2.pmadd.wd"
        return call(builder, name, INTS, builder.bitcast(left, SHORTS), builder.bitcast(right, SHORTS))
    left, right = (builder.bitcast(side, INTS) for side in (left, right))
    sixteen = INTS(16)
    low = builder.mul(*(builder.ashr(builder.shl(side, sixteen), sixteen) for side in (left, right)))
    high = builder.mul(*(builder.ashr(side, sixteen) for side in (left, right)))
    return builder.add(low, high)


def add_dot_pairs(builder: ir.IRBuilder, left: ir.Value, right: ir.Value, sums: ir.Value) -> ir.Value:
    return builder.add(sums, dot_pairs(builder, left, right))


def add_dot_quads(builder: ir.IRBuilder, sums: ir.Value, unsigned: ir.Value, signed: ir.Value) -> ir.Value:
    """In each lane, multiply four unsigned bytes by four signed ones and add the products to `sums`."""
    if HAS_VNNI:
        return call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", INTS, sums, unsigned, signed)
    for shift in (0, 8):  # no faster than 16-bit inputs, but it lets any CPU test the kernels that call this
        left = builder.and_(builder.lshr(unsigned, INTS(shift)), INTS(0x00FF00FF))
        right = builder.ashr(builder.shl(builder.bitcast(signed, SHORTS), SHORTS(8 - shift)), SHORTS(8))
        sums = add_dot_pairs(builder, left, builder.bitcast(right, INTS), sums)
    return sums


def multiply_add(builder: ir.IRBuilder, left: ir.Value, right: ir.Value, addend: ir.Value) -> ir.Value:
    return call(builder, f"llvm.fmuladd.v{left.type.count}f32", left.type, left, right, addend)


def offset(builder: ir.IRBuilder, pointer: ir.Value, *terms: tuple[ir.Value, int] | int) -> ir.Value:
    """Advance a pointer by constants, and by values times constants."""
    for term in terms:
        elements = I64(term) if isinstance(term, int) else builder.mul(term[0], I64(term[1]))
        pointer = builder.gep(pointer, [elements])
    return pointer


def read(builder: ir.IRBuilder, pointer: ir.Value, kind: ir.Type) -> ir.Value:
    return builder.load(builder.bitcast(pointer, kind.as_pointer()), align=1)


def write(builder: ir.IRBuilder, pointer: ir.Value, value: ir.Value) -> None:
    builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=1)


def read_first(builder: ir.IRBuilder, pointer: ir.Value, count: ir.Value) -> ir.Value:
    """Load the first `count` floats of a register. The other lanes are zero."""
    mask = first_lanes(builder, count, LANES)
    address = builder.bitcast(pointer, FLOATS.as_pointer())
    return call(builder, f"llvm.masked.load.v{LANES}f32.p0", FLOATS, address, I32(4), mask, FLOATS(None))


def write_masked(builder: ir.IRBuilder, pointer: ir.Value, value: ir.Value, mask: ir.Value) -> None:
    address = builder.bitcast(pointer, FLOATS.as_pointer())
    call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), value, address, I32(4), mask)
