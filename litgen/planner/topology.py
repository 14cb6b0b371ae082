"""From the `devices`, `split` and `max_memory` options to the stages that a plan may use."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import torch

from litgen.errors import LitgenError
from litgen.model.decoder import Decoder
from litgen.model.weights import named_weights
from litgen.options import LLMOptions, LoadOptions
from litgen.planner.budgets import DeviceInfo, Limits, MemoryBudget, budgets_for, query_device
from litgen.planner.devices import as_count, resolve_devices
from litgen.planner.partition import chunk_sizes


@dataclass(frozen=True, kw_only=True)
class Topology:
    budgets: Sequence[MemoryBudget]  # one for each stage; the first is on the root
    split: Sequence[int] | None = None  # blocks for each stage that takes any, unless that is the planner's to choose
    root_has_no_blocks: bool = False
    tp_size: int = 1
    has_static_cache: bool = False  # for calling the model as a module, where sliding blocks keep every key
    # Lists the stages for other options. `None` if the weights stay as and where they are.
    rebuild: Callable[[LoadOptions], "Topology"] | None = None
    can_add_devices: bool = False

    @property
    def first_block_stage(self) -> int:
        """The first stage that may take blocks."""
        return 1 if self.root_has_no_blocks else 0

    @property
    def device_names(self) -> list[str]:
        """The devices of the stages that may take blocks."""
        return [str(budget.device) for budget in self.budgets[self.first_block_stage :]]


def _check_split(split: Sequence[int], n_layer: int) -> None:
    if not isinstance(split, Sequence) or not all(type(size) is int and size >= 0 for size in split):
        raise LitgenError(f"split must list a count of blocks for each device, not {split!r}.")
    if sum(split) != n_layer:
        raise LitgenError(f"split {list(split)} adds up to {sum(split)} blocks, but the model has {n_layer}.")


def _local_budgets(
    model: Decoder, devices: Sequence[torch.device], limits: Limits, *, is_here: bool = True
) -> list[MemoryBudget]:
    held_bytes: Counter[torch.device] = Counter()
    for weight in set(named_weights(model.module).values()):
        held_bytes[weight.device] += weight.nbytes
    each = limits if isinstance(limits, Sequence) else [limits] * len(devices)
    infos = [
        query_device(device, is_here=is_here or limit is None, held_bytes=held_bytes[device])
        for device, limit in zip(devices, each, strict=True)
    ]
    return budgets_for(infos, limits)


def local_topology(
    model: Decoder, options: LoadOptions, *, root: torch.device | None = None, is_here: bool = True
) -> Topology:
    """List the stages of one process.

    Args:
        model: Its weights count as free memory where they are already.
        options: The devices and their limits.
        root: Given by `sequential()`, for which a count of devices means even chunks.
        is_here: If not, `max_memory` describes another machine.
    """
    n_layer = model.config.n_layer
    split = options.split
    if split is not None:
        _check_split(split, n_layer)
    must_exist = is_here or options.max_memory is None
    listed = resolve_devices(
        options.devices, num_layers=n_layer, root=root, num_stages=len(split or ()), must_exist=must_exist
    )
    if split is not None and len(split) != len(listed):
        raise LitgenError(f"split {list(split)} has {len(split)} entries for {len(listed)} devices.")
    if split is None and root is not None and as_count(options.devices) is not None:
        split = chunk_sizes(n_layer, len(listed))

    devices = list(listed)
    if options.devices == "auto" and split is None and listed[0].type != "cpu":
        devices.append(torch.device("cpu"))  # for the blocks that fit on no GPU
    limits: Limits = options.memory_limits
    if isinstance(limits, Sequence):
        if len(limits) not in (len(listed), len(devices)):
            raise LitgenError(
                f"max_memory has {len(limits)} entries for {len(listed)} devices: {', '.join(map(str, listed))}. "
                "Name a device for each size, as in devices cuda:0,cpu."
            )
        limits = [*limits, None][: len(devices)]
    root_has_no_blocks = root is not None and root != listed[0]
    if root is not None and root_has_no_blocks:
        devices.insert(0, root)
        if isinstance(limits, Sequence):
            limits = [None, *limits]
    return Topology(
        budgets=_local_budgets(model, devices, limits, is_here=is_here),
        split=split,
        root_has_no_blocks=root_has_no_blocks,
        has_static_cache=root is not None,
        rebuild=partial(local_topology, model, root=root, is_here=is_here),
        can_add_devices=True,
    )


def current_topology(model: Decoder) -> Topology:
    """List the stages of a model that stays where it is."""
    block_devices = (next(block.parameters()).device for block in model.blocks)
    runs = [(device, len(list(run))) for device, run in groupby(block_devices)]
    if runs[0][0] != model.root:
        runs.insert(0, (model.root, 0))
    devices = [device for device, _ in runs]
    return Topology(budgets=_local_budgets(model, devices, None), split=[size for _, size in runs])


def rank_device_names(model: Decoder, options: LLMOptions) -> Sequence[str | None]:
    """Name each rank's device, after refusing what cannot work. `None` leaves the choice to the rank."""
    n_layer = model.require_native("processes and tensor_parallel").config.n_layer
    num_stages = options.parallel.processes
    if num_stages > n_layer:
        raise LitgenError(f"The model's {n_layer} blocks cannot be split over {num_stages} processes.")
    if (split := options.load.split) is not None:
        _check_split(split, n_layer)
        if len(split) != num_stages:
            raise LitgenError(f"split {list(split)} needs an entry for each of the {num_stages} processes.")

    num_ranks = options.parallel.ranks
    limits = options.load.memory_limits
    if isinstance(limits, Sequence) and len(limits) != num_ranks:
        raise LitgenError(f"max_memory has {len(limits)} entries for {num_ranks} ranks.")
    given = options.load.devices
    if given in ("auto", num_ranks, str(num_ranks)):
        return [None] * num_ranks
    devices = []
    if as_count(given) is None:
        devices = resolve_devices(given, num_layers=n_layer, must_exist=False)
    if len(devices) not in (1, num_ranks):
        raise LitgenError(f"There are {num_ranks} ranks, so devices must name one for each, or one for all.")
    return [str(device) for device in devices] * (num_ranks // len(devices))


def distributed_topology(ranks: Sequence[DeviceInfo], options: LLMOptions) -> Topology:
    """List the stages of several processes."""
    tp_size = options.parallel.tensor_parallel

    def build(load: LoadOptions) -> Topology:
        budgets = budgets_for(ranks, load.memory_limits, tp_size)
        return Topology(budgets=budgets, split=load.split, tp_size=tp_size, rebuild=build)

    return build(options.load)
