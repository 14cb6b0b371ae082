"""Which blocks go on which device, and the memory that each stage takes."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from litgen.ops.batch import PAGE_SIZE


@dataclass(frozen=True)
class StagePlan:
    device: torch.device
    blocks: range
    weight_bytes: int
    cache_bytes: int  # a GPU's whole pool; on the CPU one whole context, since the pool takes memory as it is used
    working_bytes: int
    room: int  # what it may take; stages on one device share what is left of it evenly

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.cache_bytes + self.working_bytes


@dataclass(frozen=True)
class Plan:
    stages: tuple[StagePlan, ...]  # the first is on the root, and also holds everything outside the blocks
    length: int  # of the longest sequence
    pools: Mapping[str, int]  # the pages of each kind of block; for a recurrent one, its slots
    shortfall: int  # bytes
    token_bytes: int  # of weights, read for one token

    @property
    def root(self) -> torch.device:
        return self.stages[0].device

    @property
    def block_devices(self) -> list[torch.device]:
        return [stage.device for stage in self.stages for _ in stage.blocks]

    @property
    def cache_tokens(self) -> int:
        return self.pools["full"] * PAGE_SIZE

    @property
    def spilt(self) -> int:
        """Blocks that are on the CPU although there are faster devices."""
        on_cpu = sum(device.type == "cpu" for device in self.block_devices)
        return on_cpu if any(stage.device.type != "cpu" for stage in self.stages) else 0

    def __str__(self) -> str:
        runs = [f"{stage.blocks[0]}-{stage.blocks[-1]} on {stage.device}" for stage in self.stages if stage.blocks]
        return f"blocks {', '.join(runs)}; embedding and head on {self.root}"
