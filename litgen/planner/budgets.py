"""How much memory each stage may take."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

from litgen.errors import LitgenError
from litgen.model.decoder import Decoder
from litgen.model.weights import named_weights
from litgen.ops.memory import free_memory
from litgen.options import LoadOptions

_MOST_HEADROOM = 1536 << 20


class MemoryBudget(NamedTuple):
    device: torch.device
    pool: Hashable  # stages with the same pool share its bytes
    size: int


def less_headroom(size: int) -> int:
    """Spare a tenth, for fragmentation, libraries' workspaces and other programs."""
    return size - min(size // 10, _MOST_HEADROOM)


def rooms_for(
    devices: Sequence[torch.device], limits: Sequence[int | None] | int | None, model: Decoder, *, here: bool = True
) -> list[MemoryBudget]:
    """`limits` has a size for each stage, or one for every device. Unless `here`, they need not be free."""
    held: Counter[torch.device] = Counter()
    for weight in set(named_weights(model.module).values()):
        held[weight.device] += weight.nbytes  # the plan counts these again
    is_each = isinstance(limits, Sequence)
    each = list(limits) if isinstance(limits, Sequence) else [limits] * len(devices)
    rooms = []
    for index, (device, limit) in enumerate(zip(devices, each, strict=True)):
        size = limit if limit is None or device.type == "cpu" else less_headroom(limit)
        if size is None or here:
            free = less_headroom(free_memory(device) + held[device])
            claimed = sum(other or 0 for d, other in zip(devices, each, strict=True) if d == device) if is_each else 0
            size = free if size is None else min(size, free, free * size // max(claimed, 1) if claimed > size else free)
        rooms.append(MemoryBudget(device, index if is_each else device, size))
    return rooms


def limits_of(options: LoadOptions, listed: int, stages: int, spare_cpu: bool) -> Sequence[int | None] | int | None:
    """`max_memory` for each stage. Those before the `listed` ones, and a spare CPU after them, need not have one."""
    sizes = options.memory_limits
    if not isinstance(sizes, Sequence):
        return sizes
    if len(sizes) not in (listed, listed + spare_cpu):
        raise LitgenError(f"max_memory has {len(sizes)} entries for {listed} devices.")
    return [*[None] * (stages - listed - spare_cpu), *sizes, *[None] * (listed + spare_cpu - len(sizes))]
