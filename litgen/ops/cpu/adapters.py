"""Kernels that apply each row's own adapter. With no `slots`, every row has the first."""

from typing import Any

from numba import njit

from litgen.ops.cpu.simd import WIDTH, at, fma, load, prefetch, share, splat, store, total

_AHEAD = 512  # elements


@njit(forceinline=True)
def _ranks(starts: Any, slots: Any, row: int) -> tuple[int, int]:
    if slots is None:
        return starts[1], starts[2]
    return starts[slots[row]], starts[slots[row] + 1]


@njit(forceinline=True)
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
        for rank in range(first + low, first + high):
            sums, weights = splat(0.0), at(down, rank * inputs)
            for i in range(0, inputs, WIDTH):
                sums = fma(_stream(weights, i, inputs), load(values, i, inputs), sums)
            hidden[row * ranks + rank] = total(sums)


def expand(
    part: int, parts: int, rows: int, out: Any, hidden: Any, up: Any, reach: Any, starts: Any, slots: Any,
    ranks: int, outputs: int,
) -> None:  # fmt: skip
    low, high = share((outputs + WIDTH - 1) // WIDTH, part, parts)
    for row in range(rows):
        target = at(out, row * outputs)
        for rank in range(*_ranks(starts, slots, row)):
            factor, weights = hidden[row * ranks + rank], at(up, rank * outputs)
            for i in range(max(low, reach[2 * rank] // WIDTH) * WIDTH, min(high * WIDTH, reach[2 * rank + 1]), WIDTH):
                store(target, i, outputs, fma(_stream(weights, i, outputs), factor, load(target, i, outputs)))


def select(part: int, parts: int, rows: int, out: Any, other: Any, slots: Any, slot: int, width: int) -> None:
    for row in range(*share(rows, part, parts)):
        for i in range(0, width * (slots[row] == slot), WIDTH):
            store(at(out, row * width), i, width, load(at(other, row * width), i, width))
