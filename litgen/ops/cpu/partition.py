"""Divide a kernel's work into threads' parts, tiles and experts."""

from litgen.ops.cpu.simd import Pointer, inlined


@inlined
def part_range(count: int, part: int, parts: int) -> tuple[int, int]:
    """Return the start and end of one part's even share of `count` items."""
    return count * part // parts, count * (part + 1) // parts


@inlined
def largest_within(sizes: tuple[int, ...], limit: int) -> int:
    """Return the first of these tile sizes, which come largest first and end with 1, that is within the limit."""
    for size in sizes:
        if size <= limit:
            return size
    return 1


@inlined
def expert_rows(starts: Pointer, expert: int, rows: int) -> tuple[int, int]:
    """Return the start and end of one expert's rows. With no `starts`, all rows are the only matrix's."""
    if starts is None:
        return 0 * rows, rows  # a literal 0 would have another type
    return int(starts[expert]), int(starts[expert + 1])
