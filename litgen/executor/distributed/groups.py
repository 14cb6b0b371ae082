"""Process groups whose waits have no timeout, and which any thread can abort.

Every use of the private API of `torch.distributed` is here.
"""

import ctypes
import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from queue import SimpleQueue
from typing import ClassVar, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from litgen.executor.distributed.watchdog import TICK_SECONDS

_FOR_EVER = timedelta(days=10_000)
_DATA_TAG = 0
_UNUSED_TAG = 1
_ABORTED = "its process group was aborted"


class GroupError(RuntimeError):
    """An exchange failed because of another rank, or because the group was aborted."""


class TorchBackend(Protocol):
    """What `ProcessGroupGloo` and `ProcessGroupNCCL` have in common."""

    def rank(self) -> int: ...

    def size(self) -> int: ...

    def send(self, tensors: list[Tensor], peer: int, tag: int, /) -> dist.Work: ...

    def recv(self, tensors: list[Tensor], peer: int, tag: int, /) -> dist.Work: ...

    def broadcast(self, tensor: Tensor, root: int, /) -> dist.Work: ...

    def allreduce(self, tensors: list[Tensor], /) -> dist.Work: ...

    def abort(self) -> None: ...


def gloo_backend(store: dist.Store, rank: int, size: int, *, address: str | None, join_seconds: int) -> TorchBackend:
    """Join a gloo group. With no `address` to listen on, GLOO_SOCKET_IFNAME names the interface."""
    if address is None:
        interface = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
        device = dist.ProcessGroupGloo.create_device(interface=interface)
    else:
        device = dist.ProcessGroupGloo.create_device(hostname=address)
    options = dist.ProcessGroupGloo._Options()  # type: ignore[attr-defined]
    options._devices = [device]
    options._timeout = timedelta(seconds=join_seconds)
    backend = dist.ProcessGroupGloo(store, rank, size, options)
    backend.set_timeout(_FOR_EVER)
    return backend  # type: ignore[return-value]


def nccl_backend(store: dist.Store, rank: int, size: int) -> TorchBackend:
    """Make an NCCL group, which connects on first use. PyTorch's own watchdog, which kills the process, is off."""
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = _FOR_EVER
    variable = "TORCH_NCCL_ASYNC_ERROR_HANDLING"  # each group reads it once
    given = os.environ.get(variable)
    os.environ[variable] = "0"
    try:
        return dist.ProcessGroupNCCL(store, rank, size, options)  # type: ignore[return-value]
    finally:
        if given is None:
            del os.environ[variable]
        else:
            os.environ[variable] = given


class Group(ABC):
    """Some ranks that exchange tensors. `isend` and `irecv` are for groups of two."""

    is_on_gpus: ClassVar[bool]

    def __init__(self, backend: TorchBackend) -> None:
        self.backend = backend
        self._is_aborted = False
        self._abort_lock = threading.Lock()

    @abstractmethod
    def isend(self, tensor: Tensor) -> dist.Work:
        """Start to send to the other member."""

    @abstractmethod
    def irecv(self, tensor: Tensor) -> dist.Work:
        """Start to receive from the other member."""

    @abstractmethod
    def wait(self, work: dist.Work) -> None:
        """Wait for an `isend` or an `irecv`. One thread at a time may do so."""

    def broadcast(self, tensor: Tensor) -> None:
        """Copy the first member's tensor into the others'."""
        with self._errors(), self._staged(tensor) as staged:
            self._wait_for_collective(self.backend.broadcast(staged, 0))

    def allreduce(self, tensors: list[Tensor]) -> dist.Work:
        """Sum over the members in place, and return the work, which has been waited for."""
        (tensor,) = tensors
        with self._errors(), self._staged(tensor) as staged:
            work = self.backend.allreduce([staged])
            self._wait_for_collective(work)
        return work

    def abort(self) -> None:
        """End every wait, and refuse all further use."""
        with self._abort_lock:
            if not self._is_aborted:
                self._is_aborted = True
                self._abort_backend()

    @abstractmethod
    def _wait_for_collective(self, work: dist.Work) -> None: ...

    @abstractmethod
    def _abort_backend(self) -> None: ...

    @contextmanager
    def _staged(self, tensor: Tensor) -> Iterator[Tensor]:
        """Give gloo a copy on the host, and copy it back. gloo's own threads would make a CUDA context on card 0."""
        if self.is_on_gpus or tensor.is_cpu:
            yield tensor
            return
        on_host = tensor.cpu()
        yield on_host
        tensor.copy_(on_host)

    @contextmanager
    def _errors(self) -> Iterator[None]:
        if self._is_aborted:
            raise GroupError(_ABORTED)
        try:
            yield
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:
            raise GroupError(str(error)) from None


class NcclGroup(Group):
    """An NCCL group. A wait only makes the current stream wait. After `abort`, kernels end early and leave rubbish.

    A transfer is a broadcast between the two members, since PyTorch's `send` would make a second communicator and warn.
    """

    is_on_gpus = True

    def isend(self, tensor: Tensor) -> dist.Work:
        with self._errors():
            return self.backend.broadcast(tensor, self.backend.rank())

    def irecv(self, tensor: Tensor) -> dist.Work:
        with self._errors():
            return self.backend.broadcast(tensor, 1 - self.backend.rank())

    def wait(self, work: dist.Work) -> None:
        with self._errors():
            self._wait_for_collective(work)

    def _wait_for_collective(self, work: dist.Work) -> None:
        work.wait()  # given a timeout, it would hold up the host and poll

    def _abort_backend(self) -> None:
        # NCCL stops its kernels at once, but may not return while a CUDA graph refers to the group.
        thread = threading.Thread(target=self.backend.abort, name="litgen-abort", daemon=True)
        thread.start()
        thread.join(1)


def _wait_for_each(works: "SimpleQueue[dist.Work | None]", errors: "SimpleQueue[str | None]") -> None:
    while (work := works.get()) is not None:
        message = None
        try:
            work.wait(_FOR_EVER)
        except RuntimeError as error:
            message = str(error)
        del work  # a daemon thread that frees it as Python exits aborts the process
        errors.put(message)


class GlooGroup(Group):
    """A gloo group, whose waits hold up the host.

    If a peer is lost in the middle of a transfer, gloo never ends that wait. So only a thread that we can leave behind
    waits for gloo without a limit.
    """

    is_on_gpus = False

    def __init__(self, backend: TorchBackend) -> None:
        super().__init__(backend)
        self._works: SimpleQueue[dist.Work | None] = SimpleQueue()
        self._outcomes: SimpleQueue[str | None] = SimpleQueue()  # an error's message, or `None` for success
        self._waiter = threading.Thread(
            target=_wait_for_each, args=(self._works, self._outcomes), name="litgen-gloo", daemon=True
        )
        self._waiter.start()

    def isend(self, tensor: Tensor) -> dist.Work:
        with self._errors():
            return self.backend.send([tensor], 1 - self.backend.rank(), _DATA_TAG)

    def irecv(self, tensor: Tensor) -> dist.Work:
        with self._errors():
            return self.backend.recv([tensor], 1 - self.backend.rank(), _DATA_TAG)

    def wait(self, work: dist.Work) -> None:
        with self._errors():
            self._works.put(work)
            message = self._outcomes.get()
        if message is not None:
            raise GroupError(message)

    def _wait_for_collective(self, work: dist.Work) -> None:
        """Wait for one of gloo's own threads. Unlike a transfer's, this wait can time out and do no harm."""
        while not work.is_completed():
            was_aborted = self._is_aborted
            with suppress(RuntimeError):
                work.wait(timedelta(seconds=TICK_SECONDS))
            if was_aborted and not work.is_completed():
                # Never free the group, since that would wait for its thread.
                ctypes.pythonapi.Py_IncRef(ctypes.py_object(self.backend))
                raise RuntimeError(_ABORTED)
        work.wait()

    def _abort_backend(self) -> None:
        """Close the connections. gloo has no call for it, but does so when any one transfer times out."""
        for peer in set(range(self.backend.size())) - {self.backend.rank()}:
            with suppress(RuntimeError):
                never_sent = torch.empty(1, device="cpu")
                self.backend.recv([never_sent], peer, _UNUSED_TAG).wait(timedelta(milliseconds=1))
        self._works.put(None)
        self._waiter.join(1)
        self._outcomes.put(_ABORTED)
