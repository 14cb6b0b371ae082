"""How much memory each stage may take, from what its devices have free and from `max_memory`."""

import socket
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch

from litgen.ops.memory import free_address_space, free_host_memory, free_memory
from litgen.planner.devices import gpu_count, gpu_identity, resolve_device

_MAX_HEADROOM = 1536 << 20

Limits = int | Sequence[int | None] | None  # a size for each device, or one for every piece of hardware


class DeviceInfo(NamedTuple):
    """One stage's device, or with several processes one rank's."""

    host: str
    device: str  # as the rank itself names it
    hardware: str  # the same for ranks of a host that share a device, whatever each calls it
    free: int | None = None  # bytes, shared by those ranks; `None` for a machine that is only being planned for
    address_space: int | None = None  # bytes for this rank alone, if `ulimit -v` allows fewer than are free

    @property
    def pool(self) -> tuple[str, str]:
        """Identifies the memory that it draws on."""
        return self.host, self.hardware


class MemoryBudget(NamedTuple):
    device: torch.device
    pool: Hashable  # stages with the same pool share its bytes
    num_bytes: int


def query_device(device: torch.device, *, is_here: bool = True, held_bytes: int = 0) -> DeviceInfo:
    """Measure a device of this process. `held_bytes` are weights on it already, which a plan counts again."""
    free = free_memory(device) + held_bytes if is_here else None
    return DeviceInfo(socket.gethostname(), str(device), str(device), free)


def query_rank(name: str | None, local_rank: int, *, is_here: bool = True, in_cluster: bool = False) -> DeviceInfo:
    """Choose a rank's device and measure it. With no `name` it is the GPU of the rank's number, or else the CPU."""
    if name is None and gpu_count():
        # A launcher may show each task only its own GPUs, numbered from 0.
        index = local_rank % gpu_count() if in_cluster else local_rank
        name = f"cuda:{index}"
    device = resolve_device(name or "cpu", must_exist=is_here)
    info = query_device(device, is_here=is_here)
    if not is_here:
        return info
    if device.type == "cuda":
        return info._replace(hardware=gpu_identity(device))
    info = info._replace(free=free_host_memory())
    address_space = free_address_space()
    if address_space is not None and address_space < (info.free or 0):
        return info._replace(address_space=address_space)
    return info


def _less_headroom(num_bytes: int) -> int:
    """Spare a tenth, for fragmentation, libraries' workspaces and other programs."""
    return num_bytes - min(num_bytes // 10, _MAX_HEADROOM)


def _usable_bytes(info: DeviceInfo, limit: int | None, num_parts: int, total_parts: int) -> int:
    """Count what one rank may take, given its limit and its part of what the hardware has free."""
    sizes = []
    if limit is not None:
        sizes.append(limit if info.device == "cpu" else _less_headroom(limit))
    if info.free is not None:
        sizes.append(_less_headroom(info.free) * num_parts // total_parts)
    if info.address_space is not None:
        sizes.append(_less_headroom(info.address_space))
    return min(sizes)


def budgets_for(devices: Sequence[DeviceInfo], limits: Limits, tp_size: int = 1) -> list[MemoryBudget]:
    """Give each stage of `tp_size` devices a budget: that of its smallest rank, on its first rank's device."""
    # A stage with a limit of its own cannot use what another leaves of the same hardware.
    is_separate = isinstance(limits, Sequence) or any(info.address_space is not None for info in devices)
    budgets = []
    for first in range(0, len(devices), tp_size):
        members = range(first, first + tp_size)
        num_sharers = Counter(devices[rank].pool for rank in (range(len(devices)) if is_separate else members))
        sizes = []
        for rank in members:
            info = devices[rank]
            if not isinstance(limits, Sequence):
                limit = None if limits is None else limits // num_sharers[info.pool]
                sizes.append(_usable_bytes(info, limit, 1, num_sharers[info.pool]))
            elif (limit := limits[rank]) is None:
                sizes.append(_usable_bytes(info, None, 1, 1))
            else:  # what is free is shared in proportion to the limits
                claimed = sum(size or 0 for other, size in zip(devices, limits, strict=True) if other.pool == info.pool)
                sizes.append(_usable_bytes(info, limit, limit, claimed))
        pool = first if is_separate else devices[first].pool
        budgets.append(MemoryBudget(torch.device(devices[first].device), pool, min(sizes)))
    return budgets
