"""The register tile of attention: a few queries' factors times rows of `WIDTH` floats, which are keys or values."""

from collections.abc import Sequence
from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from litgen.ops.cpu.registers import FLOATS, INTS, add_dot_pairs, multiply_add, offset, read, read_first, write
from litgen.ops.cpu.simd import HAS_AVX512, I64, LANES, WIDTH, Intrinsic, emit_prefetch, repeat

TILE_QUERIES = (12, 8, 4, 3, 2, 1) if HAS_AVX512 else (3, 2, 1)
_LINE = 16  # floats


class _Arguments(NamedTuple):
    sums: ir.Value  # (queries, WIDTH)
    sums_stride: ir.Value
    accumulate: ir.Value  # if not, the sums start from zero
    factors: ir.Value  # (queries, count)
    factors_stride: ir.Value
    rows: ir.Value  # (count, width)
    rows_stride: ir.Value
    count: ir.Value
    width: ir.Value  # lanes past it are not read
    ahead: ir.Value  # `count * WIDTH` floats from here are prefetched, except by the integer tile


def _emit_tile(
    builder: ir.IRBuilder, num_queries: int, tile: _Arguments, *, is_whole: bool, in_pairs: bool = False
) -> None:
    kind = INTS if in_pairs else FLOATS
    add_product = add_dot_pairs if in_pairs else multiply_add
    lanes = range(0, WIDTH, LANES)
    places = [(query, lane) for query in range(num_queries) for lane in lanes]
    targets = {(query, lane): offset(builder, tile.sums, (tile.sums_stride, query), lane) for query, lane in places}
    sums = {place: cgutils.alloca_once_value(builder, kind(None)) for place in places}
    with builder.if_then(tile.accumulate):
        for place in places:
            builder.store(read(builder, targets[place], kind), sums[place])

    with cgutils.for_range(builder, tile.count) as loop:
        for line in () if in_pairs else range(0, WIDTH, _LINE):
            emit_prefetch(builder, offset(builder, tile.ahead, (loop.index, WIDTH), line))
        row = builder.gep(tile.rows, [builder.mul(loop.index, tile.rows_stride)])
        values = {}
        factors = {}
        # Whichever of the two is fewer stays in registers.
        for query, lane in places if num_queries > len(lanes) else sorted(places, key=lambda place: place[1]):
            if lane not in values and is_whole:
                values[lane] = read(builder, offset(builder, row, lane), kind)
            elif lane not in values:
                values[lane] = read_first(builder, offset(builder, row, lane), builder.sub(tile.width, I64(lane)))
            if query not in factors:
                factor = offset(builder, tile.factors, (tile.factors_stride, query), (loop.index, 1))
                factors[query] = repeat(builder, read(builder, factor, kind.element), LANES)
            cell = sums[query, lane]
            builder.store(add_product(builder, values[lane], factors[query], builder.load(cell)), cell)

    for place in places:
        write(builder, targets[place], builder.load(sums[place]))


@intrinsic
def add_rows(_: TypingContext, num_queries: types.Type, arguments: types.Type) -> Intrinsic:
    """Add rows to each query's sums, in order, times its own factors. `num_queries` is one of `TILE_QUERIES`."""

    def emit(_: BaseContext, builder: ir.IRBuilder, __: Signature, args: Sequence[ir.Value]) -> None:
        tile = _Arguments(*cgutils.unpack_tuple(builder, args[1]))
        is_whole = builder.icmp_signed(">=", tile.width, I64(WIDTH))
        for count in TILE_QUERIES:
            with builder.if_then(builder.icmp_signed("==", args[0], I64(count))), builder.if_else(is_whole) as cases:
                for case, whole in zip(cases, (True, False), strict=True):
                    with case:
                        _emit_tile(builder, count, tile, is_whole=whole)

    return types.void(types.int64, arguments), emit


@intrinsic
def add_row_pairs(_: TypingContext, num_queries: types.Type, arguments: types.Type) -> Intrinsic:
    """Do the same in integers. A factor and a lane of a row are each two of 16 bits, and the sums have 32."""

    def emit(_: BaseContext, builder: ir.IRBuilder, __: Signature, args: Sequence[ir.Value]) -> None:
        tile = _Arguments(*cgutils.unpack_tuple(builder, args[1]))
        for count in TILE_QUERIES:
            with builder.if_then(builder.icmp_signed("==", args[0], I64(count))):
                _emit_tile(builder, count, tile, is_whole=True, in_pairs=True)

    return types.void(types.int64, arguments), emit
