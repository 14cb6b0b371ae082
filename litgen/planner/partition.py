"""Cut a row of blocks into a run for each stage. Pure arithmetic."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from litgen.errors import LitgenError


def chunk_sizes(n_layer: int, devices: int) -> list[int]:
    """Count the blocks for each device: as even as possible, with the larger chunks last."""
    if not 1 <= devices <= n_layer:
        raise LitgenError(f"The model's {n_layer} blocks cannot be split over {devices} devices.")
    return [(n_layer + index) // devices for index in range(devices)]


class StageCapacity(NamedTuple):
    """A stage as the partition sees it."""

    free_bytes: int  # less what it holds whatever its blocks are, so it may be negative
    block_bytes: Sequence[int]  # what each block would take here
    overhead_bytes: int = 0  # what it takes once it has any block
    extra_work: int = 0  # that it does besides its blocks
    is_last_resort: bool = False  # far slower than the others


class _Cost(NamedTuple):
    """How bad a partition is, compared field by field."""

    overflow_bytes: int = 0
    num_slow_blocks: int = 0
    num_idle_stages: int = 0
    loads: tuple[int, ...] = ()  # each stage's work, the heaviest first

    def with_stage(self, stage: StageCapacity, num_blocks: int, num_bytes: int, work: int) -> "_Cost":
        if num_blocks:
            num_bytes += stage.overhead_bytes
        num_slow_blocks = num_blocks if stage.is_last_resort else 0
        is_idle = not num_blocks and not stage.is_last_resort
        return _Cost(
            self.overflow_bytes + max(0, num_bytes - stage.free_bytes),
            self.num_slow_blocks + num_slow_blocks,
            self.num_idle_stages + int(is_idle),
            tuple(sorted((*self.loads, work + stage.extra_work), reverse=True)),
        )


def partition(block_work: Sequence[int], stages: Sequence[StageCapacity]) -> list[int]:
    """Count the blocks that each stage gets, at the least cost, by dynamic programming."""
    num_blocks = len(block_work)
    work_before = list(accumulate(block_work, initial=0))
    best: dict[int, tuple[_Cost, list[int]]] = {0: (_Cost(), [])}  # by the number of blocks dealt so far
    for stage in stages:
        bytes_before = list(accumulate(stage.block_bytes, initial=0))
        previous = best
        best = {}
        for start, (cost, sizes) in previous.items():
            for end in range(start, num_blocks + 1):
                num_bytes = bytes_before[end] - bytes_before[start]
                extended = cost.with_stage(stage, end - start, num_bytes, work_before[end] - work_before[start])
                if end not in best or extended < best[end][0]:
                    best[end] = (extended, [*sizes, end - start])
    return best[num_blocks][1]
