"""Kernels that apply each row's own adapter. With no `slots`, every row has the first."""

from typing import Any

from litgen.ops.cpu.simd import WIDTH, at, fma, inlined, load, prefetch, share, splat, store, total

_AHEAD = 256  # elements
_RANKS_AT_ONCE = 8


@inlined
def _ranks(starts: Any, slots: Any, row: int) -> tuple[int, int]:
    if slots is None:
        return starts[1], starts[2]
    return starts[slots[row]], starts[slots[row] + 1]


@inlined
def _stream(weights: Any, i: int, end: int) -> Any:
    prefetch(at(weights, i + _AHEAD))
    prefetch(at(weights, i + _AHEAD + WIDTH // 2))
    return load(weights, i, end)


def shrink(
    part: int, parts: int, rows: int, hidden: Any, x: Any, down: Any, starts: Any, slots: Any, ranks: int, inputs: int
) -> None:
    for row in range(rows):
        (first, end), values = _ranks(starts, slots, row), at(x, row * inputs)
        low, high = share(end - first, part, parts)
        for rank in range(first + low, first + high, 2):
            other = min(rank + 1, first + high - 1)
            a = b = splat(0.0)
            for i in range(0, inputs, WIDTH):
                value = load(values, i, inputs)
                a = fma(_stream(at(down, rank * inputs), i, inputs), value, a)
                b = fma(_stream(at(down, other * inputs), i, inputs), value, b)
            hidden[row * ranks + rank], hidden[row * ranks + other] = total(a), total(b)


def expand(
    part: int, parts: int, rows: int, out: Any, hidden: Any, up: Any, reach: Any, starts: Any, slots: Any,
    ranks: int, outputs: int,
) -> None:  # fmt: skip
    low, high = share((outputs + WIDTH - 1) // WIDTH, part, parts)
    for row in range(rows):
        target = at(out, row * outputs)
        first, end = _ranks(starts, slots, row)
        for rank in range(first, end, _RANKS_AT_ONCE):
            last, begin, stop = min(rank + _RANKS_AT_ONCE, end), outputs, 0
            for each in range(rank, last):
                begin, stop = min(begin, reach[2 * each]), max(stop, reach[2 * each + 1])
            for i in range(max(low, begin // WIDTH) * WIDTH, min(high * WIDTH, stop), WIDTH):
                sums = load(target, i, outputs)
                for each in range(rank, last):
                    sums = fma(_stream(at(up, each * outputs), i, outputs), hidden[row * ranks + each], sums)
                store(target, i, outputs, sums)


def where_lora(part: int, parts: int, rows: int, out: Any, other: Any, slots: Any, slot: int, width: int) -> None:
    for row in range(*share(rows, part, parts)):
        for i in range(0, width * (slots[row] == slot), WIDTH):
            store(at(out, row * width), i, width, load(at(other, row * width), i, width))
