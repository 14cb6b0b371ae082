"""Which blocks go on which device, and the memory that each stage takes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from litgen.model.kv_cache import FullAttentionSpec
from litgen.ops.batch import PAGE_SIZE, MaxBatchShape


@dataclass(frozen=True, kw_only=True)
class StagePlan:
    device: torch.device
    blocks: range
    weight_bytes: int
    cache_bytes: int  # a GPU's whole pool; on the CPU one whole context, since the pool takes memory as it is used
    working_bytes: int
    usable_bytes: int  # what it may take; stages on one device share what is left of it evenly

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.cache_bytes + self.working_bytes


@dataclass(frozen=True, kw_only=True)
class Plan:
    stages: tuple[StagePlan, ...]  # the first is on the root, and also holds everything outside the blocks
    max_seq_length: int
    max_batch_size: int
    max_batch_shape: MaxBatchShape
    max_prompt_logits: int  # the most prompt tokens that a step scores
    num_pages: Mapping[str, int]  # by `KVCacheSpec.group`
    shortfall: int  # bytes; 0 if the model fits
    token_bytes: int  # of weights, read for one token

    @property
    def root(self) -> torch.device:
        return self.stages[0].device

    @property
    def stage_starts(self) -> set[int]:
        """The first block of each stage."""
        return {stage.blocks.start for stage in self.stages}

    @property
    def block_devices(self) -> list[torch.device]:
        return [stage.device for stage in self.stages for _ in stage.blocks]

    @property
    def cache_tokens(self) -> int:
        return self.num_pages[FullAttentionSpec.group] * PAGE_SIZE

    @property
    def num_offloaded_blocks(self) -> int:
        """Blocks that are on the CPU although there are faster devices."""
        if all(stage.device.type == "cpu" for stage in self.stages):
            return 0
        return sum(device.type == "cpu" for device in self.block_devices)

    def __str__(self) -> str:
        runs = [f"{stage.blocks[0]}-{stage.blocks[-1]} on {stage.device}" for stage in self.stages if stage.blocks]
        return f"blocks {', '.join(runs)}; embedding and head on {self.root}"

    def to_json(self) -> dict[str, object]:
        stages = [
            vars(stage) | {"device": str(stage.device), "blocks": [stage.blocks.start, stage.blocks.stop]}
            for stage in self.stages
        ]
        return vars(self) | {"stages": stages}

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "Plan":
        stages = tuple(
            StagePlan(**stage | {"device": torch.device(stage["device"]), "blocks": range(*stage["blocks"])})
            for stage in data["stages"]
        )
        return cls(**{**data, "stages": stages, "max_batch_shape": MaxBatchShape(*data["max_batch_shape"])})
