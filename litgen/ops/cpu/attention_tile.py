"""The register tile of attention: a few queries' factors times rows of `WIDTH` floats, which are keys or values."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.typing import Context as TypingContext
from numba.core.typing import Signature
from numba.extending import intrinsic

from litgen.ops.cpu.registers import FLOATS, INTS, add_dot_pairs, multiply_add, offset, read, read_first, write
from litgen.ops.cpu.simd import HAS_AVX512, I64, LANES, WIDTH, Intrinsic, emit_prefetch, repeat, shuffle

TILE_QUERIES = (12, 8, 4, 3, 2, 1) if HAS_AVX512 else (8, 4, 3, 2, 1)  # which share one pass of the softmax
# The queries whose sums fit in registers at once. Without VNNI, an integer product takes a register too.
_FLOAT_QUERIES = TILE_QUERIES if HAS_AVX512 else (3, 2, 1)
_INTEGER_QUERIES = TILE_QUERIES if HAS_AVX512 else (2, 1)
_LINE = 16  # floats
_REGISTERS = range(0, WIDTH, LANES)  # the first lane of each that a row takes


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
    ahead: ir.Value  # `count * WIDTH` floats from here are prefetched


class _Paging(NamedTuple):
    """The pages that the integer tile runs through. `rows` and `ahead` are then addresses within page 0."""

    pages: ir.Value
    pages_ahead: ir.Value
    table_stride: ir.Value
    num_pages: ir.Value
    page_stride: ir.Value


type _Sums = dict[tuple[int, int], ir.Value]  # a register for each query and first lane


def _zero_sums(builder: ir.IRBuilder, num_queries: int, kind: ir.Type) -> _Sums:
    places = [(query, lane) for query in range(num_queries) for lane in _REGISTERS]
    return {place: cgutils.alloca_once_value(builder, kind(None)) for place in places}


def _target(builder: ir.IRBuilder, tile: _Arguments, query: int, lane: int) -> ir.Value:
    return offset(builder, tile.sums, (tile.sums_stride, query), lane)


def _each_share(
    builder: ir.IRBuilder, num_queries: ir.Value, tile: _Arguments, sizes: Sequence[int]
) -> Iterator[tuple[int, ir.Value, _Arguments]]:
    """Emit loops that cut a tile's queries into shares of these sizes. Yield each one's size, start and arguments."""
    start = I64(0)
    for size in sizes:
        num_shares = builder.udiv(builder.sub(num_queries, start), I64(size))
        with cgutils.for_range(builder, num_shares) as loop:
            first = builder.add(start, builder.mul(loop.index, I64(size)))
            sums = builder.gep(tile.sums, [builder.mul(first, tile.sums_stride)])
            factors = builder.gep(tile.factors, [builder.mul(first, tile.factors_stride)])
            yield size, first, tile._replace(sums=sums, factors=factors)
        start = builder.add(start, builder.mul(num_shares, I64(size)))


def _emit_products(builder: ir.IRBuilder, sums: _Sums, tile: _Arguments, kind: ir.Type, *, is_whole: bool) -> None:
    add_product = add_dot_pairs if kind == INTS else multiply_add
    places = list(sums)
    if len(places) <= len(_REGISTERS) ** 2:  # whichever is fewer, factors or values, stays in registers
        places.sort(key=lambda place: place[1])
    with cgutils.for_range(builder, tile.count) as loop:
        for line in range(0, WIDTH, _LINE):
            emit_prefetch(builder, offset(builder, tile.ahead, (loop.index, WIDTH), line))
        row = builder.gep(tile.rows, [builder.mul(loop.index, tile.rows_stride)])
        values = {}
        factors = {}
        for query, lane in places:
            if lane not in values and is_whole:
                values[lane] = read(builder, offset(builder, row, lane), kind)
            elif lane not in values:
                values[lane] = read_first(builder, offset(builder, row, lane), builder.sub(tile.width, I64(lane)))
            if query not in factors:
                factor = offset(builder, tile.factors, (tile.factors_stride, query), (loop.index, 1))
                factors[query] = repeat(builder, read(builder, factor, kind.element), LANES)
            cell = sums[query, lane]
            builder.store(add_product(builder, values[lane], factors[query], builder.load(cell)), cell)


def _emit_tile(builder: ir.IRBuilder, num_queries: int, tile: _Arguments, *, is_whole: bool) -> None:
    sums = _zero_sums(builder, num_queries, FLOATS)
    with builder.if_then(tile.accumulate):
        for place, cell in sums.items():
            builder.store(read(builder, _target(builder, tile, *place), FLOATS), cell)
    _emit_products(builder, sums, tile, FLOATS, is_whole=is_whole)
    for place, cell in sums.items():
        write(builder, _target(builder, tile, *place), builder.load(cell))


def _emit_paged_products(builder: ir.IRBuilder, sums: _Sums, tile: _Arguments, paging: _Paging) -> None:
    with cgutils.for_range(builder, paging.num_pages) as loop:

        def in_page(address: ir.Value, table: ir.Value) -> ir.Value:
            page = builder.load(builder.gep(table, [builder.mul(loop.index, paging.table_stride)]))
            return builder.gep(address, [builder.mul(builder.sext(page, I64), paging.page_stride)])

        page_tile = tile._replace(
            factors=builder.gep(tile.factors, [builder.mul(loop.index, tile.count)]),
            rows=in_page(tile.rows, paging.pages),
            ahead=in_page(tile.ahead, paging.pages_ahead),
        )
        _emit_products(builder, sums, page_tile, INTS, is_whole=True)


def _emit_scaled_sums(
    builder: ir.IRBuilder, sums: _Sums, tile: _Arguments, query_steps: ir.Value, lane_steps: ir.Value | None
) -> None:
    for (query, lane), cell in sums.items():
        total = builder.sitofp(builder.load(cell), FLOATS)
        if lane_steps is not None:
            total = builder.fmul(total, read(builder, offset(builder, lane_steps, lane), FLOATS))
        step = repeat(builder, builder.load(offset(builder, query_steps, query)), LANES)
        target = _target(builder, tile, query, lane)
        before = builder.select(tile.accumulate, read(builder, target, FLOATS), FLOATS(-0.0))
        write(builder, target, multiply_add(builder, total, step, before))


@intrinsic
def add_rows(_: TypingContext, num_queries: types.Type, arguments: types.Type) -> Intrinsic:
    """Add rows to each query's sums, in order, times its own factors."""

    def emit(_: BaseContext, builder: ir.IRBuilder, __: Signature, args: Sequence[ir.Value]) -> None:
        tile = _Arguments(*cgutils.unpack_tuple(builder, args[1]))
        is_whole = builder.icmp_signed(">=", tile.width, I64(WIDTH))
        for count, _first, share in _each_share(builder, args[0], tile, _FLOAT_QUERIES):
            with builder.if_else(is_whole) as cases:
                for case, whole in zip(cases, (True, False), strict=True):
                    with case:
                        _emit_tile(builder, count, share, is_whole=whole)

    return types.void(types.int64, arguments), emit


@intrinsic
def add_row_pairs(
    _: TypingContext,
    num_queries: types.Type,
    arguments: types.Type,
    paging: types.Type,
    query_steps: types.Type,
    lane_steps: types.Type,
) -> Intrinsic:
    """Do the same in integers, for `count` rows of each of some pages.

    A factor and a lane of a row are each two integers of 16 bits. Their products are summed in 32 bits, and then
    multiplied by the query's step, and by the lane's unless `lane_steps` is `None`.
    """

    def emit(_: BaseContext, builder: ir.IRBuilder, __: Signature, args: Sequence[ir.Value]) -> None:
        tile = _Arguments(*cgutils.unpack_tuple(builder, args[1]))
        pages = _Paging(*cgutils.unpack_tuple(builder, args[2]))
        for count, first, share in _each_share(builder, args[0], tile, _INTEGER_QUERIES):
            sums = _zero_sums(builder, count, INTS)
            _emit_paged_products(builder, sums, share, pages)
            steps = (builder.gep(args[3], [first]), None if lane_steps == types.none else args[4])
            _emit_scaled_sums(builder, sums, share, *steps)

    return types.void(types.int64, arguments, paging, query_steps, lane_steps), emit


@intrinsic
def transpose_square(
    _: TypingContext, target: types.Type, target_stride: types.Type, source: types.Type, source_stride: types.Type
) -> Intrinsic:
    """Copy `LANES` rows of `LANES` floats, transposed."""
    half = LANES // 2
    interleavings = [[lane for i in range(start, start + half) for lane in (i, LANES + i)] for start in (0, half)]

    def emit(_: BaseContext, builder: ir.IRBuilder, __: Signature, args: Sequence[ir.Value]) -> None:
        rows = [read(builder, offset(builder, args[2], (args[3], row)), FLOATS) for row in range(LANES)]
        for _round in range(half.bit_length()):  # each rotates the bits of an element's index by one
            rows = [shuffle(builder, rows[i], rows[half + i], lanes) for i in range(half) for lanes in interleavings]
        for index, row in enumerate(rows):
            write(builder, offset(builder, args[0], (args[1], index)), row)

    return types.void(target, types.int64, source, types.int64), emit
