"""Which blocks go on which device."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby

import torch

from litgen.errors import LitgenError
from litgen.model import GPT
from litgen.options import LoadOptions
from litgen.placement.devices import resolve_devices


def chunk_sizes(n_layer: int, devices: int) -> list[int]:
    """Blocks for each device: as even as possible, with the larger chunks last."""
    if not 1 <= devices <= n_layer:
        raise LitgenError(f"The model's {n_layer} blocks cannot be split over {devices} devices.")
    return [(n_layer + index) // devices for index in range(devices)]


@dataclass(frozen=True)
class Plan:
    root: torch.device  # holds everything outside the blocks
    stages: tuple[tuple[torch.device, range], ...]  # a device and its blocks

    @classmethod
    def of_sizes(cls, root: torch.device, devices: Sequence[torch.device], sizes: Sequence[int]) -> "Plan":
        runs = (range(end - size, end) for size, end in zip(sizes, accumulate(sizes), strict=True))
        return cls(root, tuple(zip(devices, runs, strict=True)))

    @classmethod
    def make(cls, n_layer: int, options: LoadOptions, root: torch.device | None = None) -> "Plan":
        split = options.split
        if split is not None and not (
            isinstance(split, Sequence) and all(type(size) is int and size >= 0 for size in split) and all(split[1:])
        ):
            raise LitgenError(
                f"split must list a count of blocks for each device; only the first may be 0. Got {split!r}."
            )
        if split is not None and sum(split) != n_layer:
            raise LitgenError(f"split {list(split)} adds up to {sum(split)} blocks, but the model has {n_layer}.")
        devices = resolve_devices(options.devices, root, n_layer, len(split or ()))
        if split is not None and len(split) != len(devices):
            raise LitgenError(f"split {list(split)} has {len(split)} entries for {len(devices)} devices.")
        return cls.of_sizes(root or devices[0], devices, split or chunk_sizes(n_layer, len(devices)))

    @classmethod
    def of_model(cls, model: GPT) -> "Plan":
        """Where a model's blocks already are."""
        runs = [(device, len(list(run))) for device, run in groupby(next(b.parameters()).device for b in model.blocks)]
        return cls.of_sizes(model.root, [device for device, _ in runs], [size for _, size in runs])

    @property
    def block_devices(self) -> list[torch.device]:
        return [device for device, blocks in self.stages for _ in blocks]

    def __str__(self) -> str:
        runs = [f"{blocks[0]}-{blocks[-1]} on {device}" for device, blocks in self.stages if blocks]
        return f"blocks {', '.join(runs)}; embedding and head on {self.root}"
