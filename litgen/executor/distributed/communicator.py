"""Move one rank's activations: round the ring of stages, and within its stage's tensor-parallel group.

The first rank of each stage, its leader, receives from the leader before, broadcasts to its own stage, and sends to the
next leader. The last sends to rank 0. NCCL can deadlock if ranks use their groups in different orders, so each rank
starts all its transfers and collectives from one thread, in the order of the steps and then of the ring.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from litgen.executor.distributed.groups import Group, GroupError
from litgen.executor.distributed.rendezvous import Rendezvous
from litgen.executor.distributed.watchdog import Watchdog
from litgen.model.tensor_parallel import TPGroup
from litgen.ops.streams import wait_for_queued
from litgen.planner.budgets import DeviceInfo

_WARM_UP_SIZES = (1, 1 << 16, 1 << 22)  # NCCL sets up each algorithm when a size first calls for it


class SilenceError(GroupError):
    """A wait for another rank lasted too long."""


class GroupSpec(NamedTuple):
    """A process group to form: a stage's ranks, or a link from the first of two members to the second."""

    members: list[int]
    is_link: bool
    on_gpus: bool


def on_distinct_gpus(ranks: Sequence[DeviceInfo]) -> bool:
    """Tell whether NCCL can join these ranks. It refuses two on one card."""
    are_gpus = all(info.device.startswith("cuda") for info in ranks)
    return are_gpus and len({info.pool for info in ranks}) == len(ranks)


def plan_groups(ranks: Sequence[DeviceInfo], tp_size: int) -> list[GroupSpec]:
    """List the groups that these ranks need, in the order in which to form them."""

    def spec(members: list[int], *, is_link: bool) -> GroupSpec:
        return GroupSpec(members, is_link, on_distinct_gpus([ranks[member] for member in members]))

    leaders = range(0, len(ranks), tp_size)
    specs = []
    if tp_size > 1:
        specs += [spec(list(range(leader, leader + tp_size)), is_link=False) for leader in leaders]
    if len(leaders) > 1:
        specs += [spec([leader, (leader + tp_size) % len(ranks)], is_link=True) for leader in leaders]
    return specs


class Transfer(NamedTuple):
    """A send or receive that has started. It keeps its tensor alive, so hold it until the device is done with that."""

    tensor: Tensor
    group: Group
    work: dist.Work | None  # an empty tensor is not sent

    def wait(self) -> Tensor:
        """Wait for gloo, or make the current stream wait for NCCL, and return the tensor."""
        if self.work is not None:
            self.group.wait(self.work)
        return self.tensor


class Communicator:
    """One rank's process groups, apart from its channels. Time does not count against others while `is_excused()`."""

    def __init__(self, rank: int, is_excused: Callable[[], bool] = lambda: False) -> None:
        self.rank = rank
        self.is_blocked = False
        self.tp = TPGroup()
        self._device = torch.device("cpu")
        self._tp_group: Group | None = None
        self._from_previous: Group | None = None
        self._to_next: Group | None = None
        self._groups: list[Group] = []
        self._is_aborted = False
        self._watchdog = Watchdog(self.abort, is_excused)

    def connect(self, rendezvous: Rendezvous, specs: Sequence[GroupSpec], device: torch.device) -> None:
        """Form this rank's groups, and have NCCL allocate its buffers. It sets the thread's current device."""
        self._device = device
        if device.type == "cuda":
            torch.cuda.set_device(device)
        for index, spec in enumerate(specs):
            if self.rank not in spec.members:
                continue
            group = rendezvous.group(f"group {index}", spec.members, self.rank, on_gpus=spec.on_gpus)
            self._groups.append(group)
            if self._is_aborted:  # while it was being formed
                self.abort()
            if not spec.is_link:
                self._tp_group = group
                # NCCL's all-reduces are only queued, or captured in a graph, so `wait_for_blocks` times them.
                reducer = group.backend if spec.on_gpus else self
                self.tp = TPGroup(spec.members.index(self.rank), len(spec.members), reducer)
            elif self.rank == spec.members[0]:
                self._to_next = group
            else:
                self._from_previous = group
            if spec.on_gpus:
                self._warm_up(group)

    @property
    def is_leader(self) -> bool:
        return self.tp.rank == 0

    def start_send(self, x: Tensor) -> Transfer:
        """Start to send to the next stage. `x` must not change until the transfer ends."""
        group = self._to_next
        assert group is not None
        x = x.to(self._buffer_device(group)).contiguous()
        if not x.numel():
            return Transfer(x, group, None)
        return Transfer(x, group, group.isend(x))

    def start_receive(self, shape: tuple[int, ...], dtype: torch.dtype) -> Transfer:
        """Start to receive from the stage before. Over gloo, the tensor arrives on the host."""
        group = self._from_previous
        assert group is not None
        x = torch.empty(shape, dtype=dtype, device=self._buffer_device(group))
        if not x.numel():
            return Transfer(x, group, None)
        return Transfer(x, group, group.irecv(x))

    def broadcast(self, x: Tensor) -> None:
        """Copy the leader's `x` into that of the other ranks of its stage, if there are any."""
        if self._tp_group is not None:
            self._tp_group.broadcast(x)

    def allreduce(self, tensors: list[Tensor]) -> dist.Work:
        """Sum over this stage's ranks in place. The model's blocks call this for gloo."""
        assert self._tp_group is not None
        with self.timed():
            return self._tp_group.allreduce(tensors)

    def wait_for_blocks(self) -> None:
        """Wait for this thread's stream. NCCL cannot time all-reduces that a CUDA graph replays, so we do."""
        if self._tp_group is None:
            wait_for_queued(self._device)
            return
        with self.timed():
            wait_for_queued(self._device)

    @contextmanager
    def timed(self) -> Iterator[None]:
        """Enclose a wait for ranks that have nothing else to do first. If it lasts, every group is aborted."""
        try:
            with self._watchdog.timed():
                yield
            self._check_not_aborted()
        except GroupError:
            if self._watchdog.has_expired:
                raise SilenceError(f"the other ranks did not answer for {self._watchdog.limit_seconds} s") from None
            raise

    @contextmanager
    def blocked(self) -> Iterator[None]:
        """Enclose a wait for another stage, which may be busy for any time. Rank 0 notices if all are blocked."""
        self.is_blocked = True
        try:
            yield
        finally:
            self.is_blocked = False
        self._check_not_aborted()

    def abort(self) -> None:
        """End this rank's waits, from any thread, and refuse all further use."""
        self._is_aborted = True
        for group in self._groups:
            group.abort()

    def close(self) -> None:
        self.abort()
        self._watchdog.close()

    def _check_not_aborted(self) -> None:
        if self._is_aborted:  # a wait for the device then ends as usual, with rubbish
            raise GroupError("its process groups were aborted")

    def _buffer_device(self, group: Group) -> torch.device:
        return self._device if group.is_on_gpus else torch.device("cpu")

    def _warm_up(self, group: Group) -> None:
        for size in _WARM_UP_SIZES:
            x = torch.zeros(size, device=self._device)
            if group is self._to_next:
                group.wait(group.isend(x))
            elif group is self._from_previous:
                group.wait(group.irecv(x))
            else:
                group.broadcast(x)
                group.allreduce([x])
            wait_for_queued(self._device)
