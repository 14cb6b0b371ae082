"""Pointers and vectors for Numba kernels, as LLVM intrinsics.

Kernels spell out their vector arithmetic, so the order of every sum is ours and not the optimiser's. That is what keeps
a row's bits independent of its neighbours and of the thread count.
"""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from itertools import zip_longest

from llvmlite import binding, ir
from numba import config, njit, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.codegen import get_host_cpu_features
from numba.core.datamodel import DataModelManager
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

# For annotations only: Numba takes its types from the arguments of each call.
type Pointer = types.CPointer
type Intrinsic = tuple[Signature, Callable[..., ir.Value | None]]  # a signature, and what emits its code
type _Combine = Callable[[ir.Value, ir.Value], ir.Value]

# Numba has no 16-bit floats, so two integer types stand for them in pointers.
BFLOAT16 = types.uint16
FLOAT16 = types.int16

# Those that Numba compiles for, which are also in the key of a cached kernel.
_FEATURES = (get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES).split(",")
IS_X86 = binding.get_process_triple().startswith("x86")
HAS_AVX2 = "+avx2" in _FEATURES
HAS_AVX512 = "+avx512bw" in _FEATURES
HAS_VNNI = ("+avx512vnni" if HAS_AVX512 else "+avxvnni") in _FEATURES
HAS_BF16_DOT = "+avx512bf16" in _FEATURES
_CONVERTS_FLOAT16 = not IS_X86 or "+f16c" in _FEATURES

WIDTH = 32  # floats in a `Vector`; LLVM spreads them over as many registers as the CPU needs
if HAS_AVX512:
    LANES = 16  # floats in a register
elif IS_X86:
    LANES = 8
else:
    LANES = 4

# For functions that only kernels call. Leaving out the wrappers for Python and C saves compiling them.
_HELPER = dict(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, _nrt=False)
helper = njit(**_HELPER)
inlined = njit(forceinline=True, **_HELPER)

F32 = ir.FloatType()
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
BYTES = ir.IntType(8).as_pointer()
_FLOATS = ir.VectorType(F32, WIDTH)
_INTS = ir.VectorType(I32, WIDTH)


class Vector(types.Type):
    """`WIDTH` float32 lanes, with `+ - * /` against vectors and numbers."""

    def __init__(self) -> None:
        super().__init__("litgen.Vector")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: DataModelManager, kind: Vector) -> None:
        super().__init__(manager, kind, _FLOATS)


vector = Vector()


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *values: ir.Value) -> ir.Value:
    """Emit a call to an LLVM intrinsic or a C function."""
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def shuffle(builder: ir.IRBuilder, first: ir.Value, second: ir.Value, lanes: list[int]) -> ir.Value:
    """Emit a vector of these lanes of `first` followed by `second`."""
    return builder.shuffle_vector(first, second, ir.VectorType(I32, len(lanes))(lanes))


def widen(builder: ir.IRBuilder, stored: ir.Value, dtype: types.Type) -> ir.Value:
    """Turn a vector as loaded from a pointer to `dtype` into float32, exactly."""
    lanes = stored.type.count
    floats = ir.VectorType(F32, lanes)
    ints = ir.VectorType(I32, lanes)
    if dtype == types.float32:
        return stored
    if dtype == FLOAT16 and _CONVERTS_FLOAT16:
        return builder.fpext(builder.bitcast(stored, ir.VectorType(ir.HalfType(), lanes)), floats)
    bits = builder.shl(builder.zext(stored, ints), ints(16))
    if dtype == BFLOAT16:
        return builder.bitcast(bits, floats)
    # Move float16's fields to float32's places, then correct the exponent's bias.
    fields = builder.and_(builder.ashr(bits, ints(3)), ints(0x8FFFE000))
    finite = builder.icmp_unsigned("!=", builder.and_(bits, ints(0x7C000000)), ints(0x7C000000))
    rebiased = builder.fmul(builder.bitcast(fields, floats), floats(2.0**112))
    inf_or_nan = builder.bitcast(builder.or_(fields, ints(0x7F800000)), floats)
    return builder.select(finite, rebiased, inf_or_nan)


def repeat(builder: ir.IRBuilder, scalar: ir.Value, lanes: int = WIDTH) -> ir.Value:
    """Emit a vector with the scalar in every lane."""
    single = builder.insert_element(ir.VectorType(scalar.type, 1)(None), scalar, I32(0))
    return shuffle(builder, single, single, [0] * lanes)


def _as_vectors(
    context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]
) -> list[ir.Value]:
    return [
        value if kind == vector else repeat(builder, context.cast(builder, value, kind, types.float32))
        for kind, value in zip(signature.args, args, strict=True)
    ]


def first_lanes(builder: ir.IRBuilder, count: ir.Value, lanes: int = WIDTH) -> ir.Value:
    """Emit a mask of the first `count` lanes."""
    numbers = ir.VectorType(I32, lanes)(list(range(lanes)))
    return builder.icmp_signed("<", numbers, repeat(builder, builder.trunc(count, I32), lanes))


def _define_operator(symbol: Callable[..., object], instruction: str) -> None:
    type_callable(symbol)(lambda _: lambda left, right: vector if vector in (left, right) else None)

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> ir.Value:
        return getattr(builder, instruction)(*_as_vectors(context, builder, signature, args))

    for operands in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(symbol, *operands)(emit)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


@intrinsic
def at(_: TypingContext, pointer: types.Type, offset: types.Type) -> Intrinsic:
    """Advance a pointer by `offset` elements. `None` stays `None`."""
    if pointer == types.none:
        return pointer(pointer, types.int64), lambda _, __, ___, args: args[0]
    return pointer(pointer, types.int64), lambda _, builder, __, args: builder.gep(args[0], [args[1]])


@intrinsic
def stack_floats(_: TypingContext, count: types.Type) -> Intrinsic | None:
    """Reserve a constant number of floats on the stack, until the calling function returns."""
    if not isinstance(count, types.IntegerLiteral):
        return None

    def emit(_: BaseContext, builder: ir.IRBuilder, *__: object) -> ir.Value:
        room = cgutils.alloca_once(builder, F32, count.literal_value)
        room.align = 64
        return room

    return types.CPointer(types.float32)(count), emit


@intrinsic
def load(_: TypingContext, pointer: types.Type, start: types.Type, end: types.Type) -> Intrinsic:
    """Read `pointer[start:end]` as float32, at most `WIDTH` of them. Lanes past `end` are zero and are not read."""

    def emit(_: BaseContext, builder: ir.IRBuilder, __: Signature, args: Sequence[ir.Value]) -> ir.Value:
        stored = ir.VectorType(F32 if pointer.dtype == types.float32 else I16, WIDTH)
        address = builder.bitcast(builder.gep(args[0], [args[1]]), stored.as_pointer())
        count = builder.sub(args[2], args[1])
        value = cgutils.alloca_once(builder, stored)
        with builder.if_else(builder.icmp_signed(">=", count, I64(WIDTH)), likely=True) as (whole, part):
            with whole:
                builder.store(builder.load(address, align=2), value)
            with part:
                name = f"llvm.masked.load.v{WIDTH}{stored.element.intrinsic_name}.p0"
                mask = first_lanes(builder, count)
                builder.store(call(builder, name, stored, address, I32(2), mask, stored(None)), value)
        return widen(builder, builder.load(value), pointer.dtype)

    return vector(pointer, types.int64, types.int64), emit


@intrinsic
def store(_: TypingContext, pointer: types.Type, start: types.Type, end: types.Type, value: types.Type) -> Intrinsic:
    """Write the first lanes of `value` to the floats `pointer[start:end]`."""

    def emit(_: BaseContext, builder: ir.IRBuilder, __: Signature, args: Sequence[ir.Value]) -> None:
        address = builder.bitcast(builder.gep(args[0], [args[1]]), _FLOATS.as_pointer())
        count = builder.sub(args[2], args[1])
        with builder.if_else(builder.icmp_signed(">=", count, I64(WIDTH)), likely=True) as (whole, part):
            with whole:
                builder.store(args[3], address, align=4)
            with part:
                mask = first_lanes(builder, count)
                call(builder, f"llvm.masked.store.v{WIDTH}f32.p0", ir.VoidType(), args[3], address, I32(4), mask)

    return types.void(types.CPointer(types.float32), types.int64, types.int64, vector), emit


@inlined
def load_whole(pointer: Pointer, start: int) -> Vector:
    return load(at(pointer, start), 0, WIDTH)


@inlined
def load_one(pointer: Pointer, index: int) -> float:
    """Read one number as float32, whatever its type."""
    return reduce_sum(load(pointer, index, index + 1))


@inlined
def store_whole(pointer: Pointer, start: int, value: Vector) -> None:
    store(at(pointer, start), 0, WIDTH, value)


@intrinsic
def splat(_: TypingContext, number: types.Type) -> Intrinsic:
    """Put a number in every lane."""
    return vector(number), lambda *emitting: _as_vectors(*emitting)[0]


@intrinsic
def lanes(_: TypingContext) -> Intrinsic:
    """Return a vector of 0, 1, 2 and so on."""
    return vector(), lambda *_: _FLOATS([float(lane) for lane in range(WIDTH)])


@intrinsic
def keep_first(_: TypingContext, value: types.Type, count: types.Type, filler: types.Type) -> Intrinsic:
    """Keep the first `count` lanes of `value`, and put `filler` in the rest."""

    def emit(_: BaseContext, builder: ir.IRBuilder, __: Signature, args: Sequence[ir.Value]) -> ir.Value:
        return builder.select(first_lanes(builder, args[1]), args[0], repeat(builder, args[2]))

    return vector(vector, types.int64, types.float32), emit


@intrinsic
def fma(_: TypingContext, left: types.Type, right: types.Type, addend: types.Type) -> Intrinsic:
    """Compute `left * right + addend`."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> ir.Value:
        return call(builder, f"llvm.fmuladd.v{WIDTH}f32", _FLOATS, *_as_vectors(context, builder, signature, args))

    return vector(left, right, addend), emit


@intrinsic
def where_less(
    _: TypingContext, left: types.Type, right: types.Type, then: types.Type, otherwise: types.Type
) -> Intrinsic:
    """Take `then` in the lanes where `left < right`, and `otherwise` in the rest, NaN lanes among them."""

    def emit(context: BaseContext, builder: ir.IRBuilder, signature: Signature, args: Sequence[ir.Value]) -> ir.Value:
        first, second, *choices = _as_vectors(context, builder, signature, args)
        return builder.select(builder.fcmp_ordered("<", first, second), *choices)

    return vector(left, right, then, otherwise), emit


@inlined
def maximum(so_far: Vector, value: Vector) -> Vector:
    """Take the larger in each lane. A NaN in `value` is passed over."""
    return where_less(so_far, value, value, so_far)


@intrinsic
def magnitude(_: TypingContext, value: types.Type) -> Intrinsic:
    return vector(vector), lambda _, builder, __, args: call(builder, f"llvm.fabs.v{WIDTH}f32", _FLOATS, args[0])


@intrinsic
def sqrt(_: TypingContext, value: types.Type) -> Intrinsic:
    return vector(vector), lambda _, builder, __, args: call(builder, f"llvm.sqrt.v{WIDTH}f32", _FLOATS, args[0])


@intrinsic
def largest_magnitude(_: TypingContext, pointer: types.Type, count: types.Type) -> Intrinsic:
    """Return the largest magnitude among whole vectors of floats, or a NaN if there is one."""

    def emit(_: BaseContext, builder: ir.IRBuilder, __: Signature, args: Sequence[ir.Value]) -> ir.Value:
        def larger(first: ir.Value, second: ir.Value) -> ir.Value:  # as integers, NaN is the largest of all
            return builder.select(builder.icmp_signed("<", first, second), second, first)

        highest = cgutils.alloca_once_value(builder, _INTS(None))
        with cgutils.for_range(builder, builder.udiv(args[1], I64(WIDTH))) as loop:
            bits = builder.load(builder.gep(builder.bitcast(args[0], _INTS.as_pointer()), [loop.index]), align=4)
            builder.store(larger(builder.load(highest), builder.and_(bits, _INTS(0x7FFFFFFF))), highest)
        return builder.bitcast(_fold(builder, builder.load(highest), larger), F32)

    return types.float32(pointer, types.int64), emit


def _fold_to(builder: ir.IRBuilder, value: ir.Value, combine: _Combine, lanes: int) -> ir.Value:
    while value.type.count > lanes:
        half = value.type.count // 2
        value = combine(*(shuffle(builder, value, value, list(range(i, i + half))) for i in (0, half)))
    return value


def _fold(builder: ir.IRBuilder, value: ir.Value, combine: _Combine) -> ir.Value:
    return builder.extract_element(_fold_to(builder, value, combine, 1), I32(0))


@intrinsic
def reduce_sum(_: TypingContext, value: types.Type) -> Intrinsic:
    return types.float32(vector), lambda _, builder, __, args: _fold(builder, args[0], builder.fadd)


def _larger(builder: ir.IRBuilder, first: ir.Value, second: ir.Value) -> ir.Value:
    return builder.select(builder.fcmp_ordered("<", first, second), second, first)


@intrinsic
def reduce_max(_: TypingContext, value: types.Type) -> Intrinsic:
    return types.float32(vector), lambda _, builder, __, args: _fold(builder, args[0], partial(_larger, builder))


def _fold_rows(builder: ir.IRBuilder, pointer: ir.Value, num_rows: int, combine: _Combine) -> ir.Value:
    """Fold each of some vectors to one lane of the result, in `_fold`'s order. Rows share registers as they shrink."""
    rows = builder.bitcast(pointer, _FLOATS.as_pointer())
    registers = [
        _fold_to(builder, builder.load(builder.gep(rows, [I64(row)]), align=4), combine, LANES)
        for row in range(num_rows)
    ]
    half = LANES // 2  # of the lanes that a row still has
    while half:
        low = [lane for lane in range(2 * LANES) if not lane & half]
        high = [lane + half for lane in low]
        pairs = zip_longest(registers[::2], registers[1::2], fillvalue=registers[-1])
        registers = [combine(shuffle(builder, *pair, low), shuffle(builder, *pair, high)) for pair in pairs]
        half //= 2
    (folded,) = registers
    return shuffle(builder, folded, folded.type(None), [min(lane, LANES) for lane in range(WIDTH)])


@intrinsic
def row_sums(_: TypingContext, pointer: types.Type, num_rows: types.Type) -> Intrinsic | None:
    """Sum each of a constant number of vectors, at most `LANES`, into a lane. It is quicker than one by one."""
    if not isinstance(num_rows, types.IntegerLiteral):
        return None

    def emit(_: BaseContext, builder: ir.IRBuilder, __: Signature, args: Sequence[ir.Value]) -> ir.Value:
        return _fold_rows(builder, args[0], num_rows.literal_value, builder.fadd)

    return vector(pointer, num_rows), emit


@intrinsic
def row_maxima(_: TypingContext, pointer: types.Type, num_rows: types.Type) -> Intrinsic | None:
    """Do the same for each vector's largest lane."""
    if not isinstance(num_rows, types.IntegerLiteral):
        return None

    def emit(_: BaseContext, builder: ir.IRBuilder, __: Signature, args: Sequence[ir.Value]) -> ir.Value:
        return _fold_rows(builder, args[0], num_rows.literal_value, partial(_larger, builder))

    return vector(pointer, num_rows), emit


ROUNDER = 1.5 * 2**23  # adding it rounds a float32 to an integer, left in the low bits


@intrinsic
def store_shorts(_: TypingContext, pointer: types.Type, rounded: types.Type) -> Intrinsic:
    """Write values to which `ROUNDER` was added as 16-bit integers."""

    def emit(_: BaseContext, builder: ir.IRBuilder, __: Signature, args: Sequence[ir.Value]) -> None:
        shorts = builder.trunc(builder.bitcast(args[1], _INTS), ir.VectorType(I16, WIDTH))
        builder.store(shorts, builder.bitcast(args[0], shorts.type.as_pointer()), align=2)

    return types.void(pointer, vector), emit


@intrinsic
def store_alternate_shorts(_: TypingContext, pointer: types.Type, half: types.Type, rounded: types.Type) -> Intrinsic:
    """Write them to the low (0) or high (1) halves of `WIDTH` words. Another thread may be writing the other halves."""

    def emit(_: BaseContext, builder: ir.IRBuilder, __: Signature, args: Sequence[ir.Value]) -> None:
        shorts = builder.bitcast(args[2], ir.VectorType(I16, 2 * WIDTH))
        first = builder.gep(builder.bitcast(args[0], I16.as_pointer()), [args[1]])
        address = builder.bitcast(first, shorts.type.as_pointer())
        mask = ir.VectorType(ir.IntType(1), 2 * WIDTH)([1, 0] * WIDTH)
        call(builder, f"llvm.masked.store.v{2 * WIDTH}i16.p0", ir.VoidType(), shorts, address, I32(2), mask)

    return types.void(pointer, types.int64, vector), emit


@intrinsic
def _power_of_two(_: TypingContext, rounded: types.Type) -> Intrinsic:
    def emit(_: BaseContext, builder: ir.IRBuilder, __: Signature, args: Sequence[ir.Value]) -> ir.Value:
        exponent = builder.add(builder.bitcast(args[0], _INTS), _INTS(127))
        return builder.bitcast(builder.shl(exponent, _INTS(23)), _FLOATS)

    return vector(vector), emit


@inlined
def exp(x: Vector) -> Vector:
    """Compute e**x to float32's precision. Below 1e-30 it is zero, because denormal products are slow."""
    x = where_less(88.0, x, 88.0, x)
    rounded = fma(x, 1 / math.log(2), ROUNDER)
    twos = rounded - ROUNDER
    rest = fma(twos, 0.693359375 - math.log(2), fma(twos, -0.693359375, x))  # ln 2 in two parts, the first exact
    series = fma(fma(fma(fma(rest, 1 / 5040, 1 / 720), rest, 1 / 120), rest, 1 / 24), rest, 1 / 6)
    series = fma(fma(fma(series, rest, 0.5), rest, 1.0), rest, 1.0)
    return where_less(x, -69.0, 0.0, series * _power_of_two(rounded))


@inlined
def fast_exp(x: Vector) -> Vector:
    """Compute e**x for x <= 0 as `exp` does, but only to a relative 4e-6, for results that are rounded to 16 bits."""
    rounded = fma(x, 1 / math.log(2), ROUNDER)
    rest = fma(x, 1 / math.log(2), ROUNDER - rounded)
    series = fma(fma(rest, 0.00958286, 0.05590646), rest, 0.24024099)  # a minimax fit of 2**rest
    series = fma(fma(series, rest, 0.69312419), rest, 1.0)
    return where_less(x, -69.0, 0.0, series * _power_of_two(rounded))


def emit_prefetch(builder: ir.IRBuilder, address: ir.Value) -> None:
    call(builder, "llvm.prefetch.p0", ir.VoidType(), builder.bitcast(address, BYTES), I32(0), I32(2), I32(1))


@intrinsic
def prefetch(_: TypingContext, pointer: types.Type) -> Intrinsic:
    """Start to fetch a cache line. The address need not be valid."""
    return types.void(pointer), lambda _, builder, __, args: emit_prefetch(builder, args[0])
