"""Cut a row of blocks into a run for each stage. Pure arithmetic."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from litgen.errors import LitgenError


def chunk_sizes(n_layer: int, devices: int) -> list[int]:
    """Blocks for each device: as even as possible, with the larger chunks last."""
    if not 1 <= devices <= n_layer:
        raise LitgenError(f"The model's {n_layer} blocks cannot be split over {devices} devices.")
    return [(n_layer + index) // devices for index in range(devices)]


class StageCapacity(NamedTuple):
    """A stage as the partition sees it."""

    room: int  # bytes, less what it holds whatever its blocks are; so it may be negative
    block_bytes: Sequence[int]  # what each block would take here
    overhead: int = 0  # what it takes once it has any block
    work: int = 0  # that it does besides its blocks
    is_last_resort: bool = False  # far slower than the others


class Cost(NamedTuple):
    """Compared field by field."""

    overflow: int = 0  # bytes
    slow_blocks: int = 0
    idle_stages: int = 0
    loads: tuple[int, ...] = ()  # each stage's work, the heaviest first


def partition(work: Sequence[int], slots: Sequence[StageCapacity]) -> list[int]:
    """How many blocks each slot gets, at the least `Cost`."""
    done = list(accumulate(work, initial=0))
    best: dict[int, tuple[Cost, list[int]]] = {0: (Cost(), [])}  # by the number of blocks dealt so far
    for slot in slots:
        held, before, best = list(accumulate(slot.block_bytes, initial=0)), best, {}
        for start, (cost, sizes) in before.items():
            for end in range(start, len(work) + 1):
                count = end - start
                extended = Cost(
                    cost.overflow + max(0, held[end] - held[start] + slot.overhead * bool(count) - slot.room),
                    cost.slow_blocks + count * slot.is_last_resort,
                    cost.idle_stages + (not count and not slot.is_last_resort),
                    tuple(sorted((*cost.loads, done[end] - done[start] + slot.work), reverse=True)),
                )
                if end not in best or extended < best[end][0]:
                    best[end] = extended, [*sizes, count]
    return best[len(work)][1]
