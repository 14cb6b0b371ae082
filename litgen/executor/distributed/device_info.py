"""Each rank's device, and a plan over them."""

import socket
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from litgen.errors import LitgenError
from litgen.loader.load import check_split, with_adapters
from litgen.loader.shard import ModelShard
from litgen.lora.reader import Adapter
from litgen.model import GPT
from litgen.model.decoder import Decoder, check_length
from litgen.model.tensor_parallel import TPGroup
from litgen.ops.memory import free_address_space, free_host_memory, free_memory
from litgen.options import ContextOptions, LoadOptions, ParallelOptions
from litgen.planner.budgets import MemoryBudget, less_headroom
from litgen.planner.devices import gpu_count, gpu_identity, is_count, resolve_device, resolve_devices
from litgen.planner.planner import Planner
from litgen.planner.weight_spec import WeightSpecs


class DeviceInfo(NamedTuple):
    host: str
    device: str  # as the rank itself names it
    hardware: str  # the same for ranks of a host that share a device, whatever each calls it
    free: int | None = None  # bytes, shared by those ranks; `None` for a machine that is only being planned for
    address_space: int | None = None  # bytes for this rank alone, if `ulimit -v` allows fewer than are free

    @property
    def pool(self) -> tuple[str, str]:
        """Identify the memory that the rank draws on."""
        return self.host, self.hardware


def device_names(options: LoadOptions, ranks: int) -> Sequence[str | None]:
    """For each rank. `None` leaves it to take the GPU of its number on its host, or else the CPU."""
    if options.devices == "auto" or (is_count(options.devices) and int(options.devices) == ranks):  # type: ignore[arg-type]
        return [None] * ranks
    devices = [] if is_count(options.devices) else resolve_devices(options.devices, None, ranks, must_exist=False)
    if len(devices) not in (1, ranks):
        raise LitgenError(f"There are {ranks} ranks, so devices must name one for each, or one for all.")
    return [str(device) for device in devices] * (ranks // len(devices))


def query_device(name: str | None, local_rank: int, *, here: bool = True, in_cluster: bool = False) -> DeviceInfo:
    """Choose a rank's device and, if it is `here`, measure its memory."""
    if name is None and gpu_count():
        # A launcher may show each task only its own GPUs, numbered from 0.
        index = local_rank % gpu_count() if in_cluster else local_rank
        name = f"cuda:{index}"
    device = resolve_device(name or "cpu", must_exist=here)
    seat = DeviceInfo(socket.gethostname(), str(device), hardware=str(device))
    if not here:
        return seat
    if device.type == "cuda":
        return seat._replace(hardware=gpu_identity(device), free=free_memory(device))
    free = free_host_memory()
    address_space = free_address_space()
    if address_space is not None and address_space < free:
        return seat._replace(free=free, address_space=address_space)
    return seat._replace(free=free)


def on_distinct_gpus(seats: Sequence[DeviceInfo]) -> bool:
    """NCCL refuses two ranks on one card."""
    return all(seat.device.startswith("cuda") for seat in seats) and len({seat.pool for seat in seats}) == len(seats)


def _rooms(seats: Sequence[DeviceInfo], options: LoadOptions, width: int) -> list[MemoryBudget]:
    """A stage is planned as its first rank, with the room of its smallest."""
    limits: Any = options.memory_limits
    if isinstance(limits, list) and len(limits) != len(seats):
        raise LitgenError(f"max_memory has {len(limits)} entries for {len(seats)} ranks.")
    # A rank with a limit of its own cannot use what another stage leaves of a device.
    is_per_rank = isinstance(limits, list) or any(seat.address_space is not None for seat in seats)
    rooms = []
    for first in range(0, len(seats), width):
        members = seats[first : first + width]
        sharers = Counter(seat.pool for seat in (seats if is_per_rank else members))
        sizes = []
        for rank, seat in enumerate(members, first):
            if limit := limits[rank] if isinstance(limits, list) else limits and limits // sharers[seat.pool]:
                sizes.append(limit if seat.device == "cpu" else less_headroom(limit))
            if seat.free is not None:
                sizes.append(less_headroom(seat.free) // sharers[seat.pool])
            if seat.address_space is not None:
                sizes.append(less_headroom(seat.address_space))
        rooms.append(
            MemoryBudget(torch.device(members[0].device), first if is_per_rank else members[0].pool, min(sizes))
        )
    return rooms


def check_parallel(model: Decoder, options: LoadOptions, parallel: ParallelOptions, length: int | None) -> GPT:
    """Refuse what cannot work before any process is started."""
    if not isinstance(model, GPT):
        raise LitgenError("processes and tensor_parallel are not supported on the general path.")
    config = model.config
    check_length(length or config.block_size, config)
    if parallel.processes > config.n_layer:
        raise LitgenError(f"The model's {config.n_layer} blocks cannot be split over {parallel.processes} processes.")
    if options.split is not None:
        check_split(options.split, config.n_layer)
        if len(options.split) != parallel.processes:
            raise LitgenError(
                f"split {list(options.split)} needs an entry for each of the {parallel.processes} processes."
            )
    return model


def parallel_planner(
    model: GPT, forms: WeightSpecs, adapters: Sequence[Adapter], merged: Adapter | None, seats: Sequence[DeviceInfo],
    options: LoadOptions, parallel: ParallelOptions, context: ContextOptions,
) -> Planner:  # fmt: skip
    config, width = model.config, parallel.tensor_parallel
    share, last = (ModelShard(config, range(config.n_layer), True, TPGroup(rank, width)) for rank in (0, width - 1))
    last.forms(forms)  # for its errors
    forms = with_adapters(
        model, share.forms(forms), map(share.adapter, adapters), merged and share.adapter(merged), options
    )
    for mixer in (block.attn for block in share.model.blocks):
        config = replace(config, **mixer.sizes)
    rooms, length = _rooms(seats, options, width), context.max_seq_length
    return Planner(
        config, forms, options, rooms, context.max_batch_size, length, config.block_size, options.split, ranks=width
    )
