"""Kernels that apply each row's own adapter. With no `lora_ids`, every row has the first."""

from litgen.ops.cpu.partition import part_range
from litgen.ops.cpu.simd import (
    WIDTH,
    Pointer,
    Vector,
    at,
    fma,
    helper,
    inlined,
    load,
    prefetch,
    reduce_sum,
    splat,
    store,
)

type _Factor = tuple[Pointer, int, int]  # a matrix with a row for each rank, its stride and its width

_AHEAD = 256  # elements
_RANKS_AT_ONCE = 8


@inlined
def own_ranks(starts: Pointer, lora_ids: Pointer, row: int) -> tuple[int, int]:
    """Return the start and end of a row's adapter in the stacked ranks."""
    if lora_ids is None:
        return starts[1], starts[2]
    return starts[lora_ids[row]], starts[lora_ids[row] + 1]


@inlined
def _load_and_prefetch(weights: Pointer, i: int, end: int) -> Vector:
    prefetch(at(weights, i + _AHEAD))
    prefetch(at(weights, i + _AHEAD + WIDTH // 2))
    return load(weights, i, end)


def shrink(
    part: int,
    parts: int,
    rows: int,
    hidden: Pointer,
    x: Pointer,
    down: Pointer,
    starts: Pointer,
    lora_ids: Pointer,
    ranks: int,
    inputs: int,
) -> None:
    """Compute `x @ down.T` over each row's own ranks, two at a time."""
    for row in range(rows):
        first, end = own_ranks(starts, lora_ids, row)
        values = at(x, row * inputs)
        low, high = part_range(end - first, part, parts)
        for rank in range(first + low, first + high, 2):
            other = min(rank + 1, first + high - 1)
            sums = splat(0.0)
            other_sums = splat(0.0)
            for i in range(0, inputs, WIDTH):
                value = load(values, i, inputs)
                sums = fma(_load_and_prefetch(at(down, rank * inputs), i, inputs), value, sums)
                other_sums = fma(_load_and_prefetch(at(down, other * inputs), i, inputs), value, other_sums)
            hidden[row * ranks + rank] = reduce_sum(sums)
            hidden[row * ranks + other] = reduce_sum(other_sums)


def expand(
    part: int,
    parts: int,
    rows: int,
    out: Pointer,
    hidden: Pointer,
    up: Pointer,
    output_ranges: Pointer,
    starts: Pointer,
    lora_ids: Pointer,
    ranks: int,
    outputs: int,
) -> None:
    """Add `hidden @ up` to `out` over each row's own ranks, skipping the outputs that they leave alone."""
    low, high = part_range((outputs + WIDTH - 1) // WIDTH, part, parts)
    for row in range(rows):
        target = at(out, row * outputs)
        first, end = own_ranks(starts, lora_ids, row)
        for rank in range(first, end, _RANKS_AT_ONCE):
            last = min(rank + _RANKS_AT_ONCE, end)
            begin = outputs
            stop = 0
            for each in range(rank, last):
                begin = min(begin, output_ranges[2 * each])
                stop = max(stop, output_ranges[2 * each + 1])
            for i in range(max(low, begin // WIDTH) * WIDTH, min(high * WIDTH, stop), WIDTH):
                sums = load(target, i, outputs)
                for each in range(rank, last):
                    sums = fma(_load_and_prefetch(at(up, each * outputs), i, outputs), hidden[row * ranks + each], sums)
                store(target, i, outputs, sums)


@helper
def add_low_rank(
    target: Pointer, x: Pointer, first: _Factor, second: _Factor, ranks: tuple[int, int], scale: float
) -> None:
    """Add `x @ first.T @ second * scale` to one row, over a range of ranks."""
    first_rows, first_stride, inputs = first
    second_rows, second_stride, outputs = second
    for rank in range(*ranks):
        sums = splat(0.0)
        for i in range(0, inputs, WIDTH):
            sums = fma(load(at(first_rows, rank * first_stride), i, inputs), load(x, i, inputs), sums)
        hidden = reduce_sum(sums) * scale
        row = at(second_rows, rank * second_stride)
        for i in range(0, outputs, WIDTH):
            store(target, i, outputs, fma(load(row, i, outputs), hidden, load(target, i, outputs)))


def where_lora(
    part: int, parts: int, rows: int, out: Pointer, other: Pointer, lora_ids: Pointer, lora_id: int, width: int
) -> None:
    """Copy the rows of one adapter from `other` to `out`."""
    for row in range(*part_range(rows, part, parts)):
        if lora_ids[row] != lora_id:
            continue
        for i in range(0, width, WIDTH):
            store(at(out, row * width), i, width, load(at(other, row * width), i, width))
