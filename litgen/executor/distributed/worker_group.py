"""The other ranks, as the first one sees them: it calls them, and names any that fails."""

import os
import time
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import ALL_COMPLETED, FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, Protocol

from torch import Tensor

from litgen.errors import LitgenError
from litgen.executor.distributed.channel import ChannelError, Message, RpcChannel
from litgen.executor.distributed.rendezvous import JOIN_SECONDS, Rendezvous
from litgen.executor.distributed.watchdog import SilenceError

_GRACE_SECONDS = 2  # for the first failure to show, before those that it caused are blamed

Calls = dict[int, Future[Any]]  # by rank; a result is JSON data or a tensor


class Launcher(Protocol):
    """Starts the other ranks, or finds them."""

    num_ranks: int
    is_external: bool  # something else started them, deals out the cores, and cannot be asked about them

    def start(self) -> Rendezvous: ...

    def find_dead_rank(self) -> str | None:
        """Say which rank has ended and how, if one is known to have."""

    def stop(self) -> None:
        """End the ranks that it started."""


class _RemoteUserError(Exception):
    """A rank could not do what it was asked, and is unharmed."""


def _stop(launcher: Launcher, channels: Mapping[int, RpcChannel], owner_pid: int) -> None:
    if os.getpid() != owner_pid:  # a forked child is exiting
        return
    launcher.stop()
    for channel in channels.values():
        channel.close()


def _shut_down(channels: Mapping[int, RpcChannel], owner_pid: int) -> None:
    if os.getpid() != owner_pid:
        return
    for channel in channels.values():
        with suppress(ChannelError):
            channel.send({"command": "stop"})


class WorkerGroup:
    def __init__(self, launcher: Launcher) -> None:
        self.launcher = launcher
        self.channels: dict[int, RpcChannel] = {}
        self._ranks = range(1, launcher.num_ranks)
        self._failure: str | None = None
        self._threads = {rank: ThreadPoolExecutor(1, f"litgen-rank-{rank}") for rank in self._ranks}
        self._stop = weakref.finalize(self, _stop, launcher, self.channels, os.getpid())
        self._shut_down = weakref.finalize(self, _shut_down, self.channels if launcher.is_external else {}, os.getpid())
        self.rendezvous = launcher.start()

    def connect(self) -> None:
        """Wait for every rank to start, and open a channel to each."""
        store = self.rendezvous.store
        deadline = time.monotonic() + JOIN_SECONDS
        while absent := [rank for rank in self._ranks if not store.check([f"started {rank}"])]:
            self.check_health()
            if time.monotonic() > deadline:
                raise self._fail(f"Rank {absent[0]} did not start within {JOIN_SECONDS} s.")
            time.sleep(0.02)
        store.set("all started", "")
        for rank in self._ranks:
            try:
                self.channels[rank] = RpcChannel(self.rendezvous.group(f"line {rank}", [0, rank], 0), owes=True)
            except RuntimeError as error:
                reason = str(error).partition("\n")[0]
                raise self._fail(f"Rank {rank} cannot be reached: {reason}") from None

    def rpc(self, rank: int, command: str, *tensors: Tensor, **arguments: object) -> Future[Any]:
        """Start a call to a method of one rank's `Worker`."""
        self.check_health()
        return self._threads[rank].submit(self._exchange, rank, {"command": command, **arguments}, tensors)

    def rpc_all(self, command: str, **arguments: object) -> Calls:
        return {rank: self.rpc(rank, command, **arguments) for rank in self._ranks}

    def gather(self, calls: Calls, *, may_refuse: bool = False) -> dict[int, Any]:
        """Wait for the calls. A failure ends the group, unless it is a user's error and `may_refuse` is set."""
        wait(calls.values(), return_when=ALL_COMPLETED if may_refuse else FIRST_EXCEPTION)
        self.check_health(calls, may_refuse=may_refuse)
        return {rank: call.result() for rank, call in calls.items()}

    def check_health(self, calls: Calls | None = None, *, may_refuse: bool = False) -> None:
        """Raise if a rank has died, or one of these calls has failed."""
        if self._failure is not None:
            raise LitgenError(self._failure)
        calls = calls or {}
        if any(call.done() and call.exception() for call in calls.values()):
            wait(calls.values(), _GRACE_SECONDS)
        if death := self.launcher.find_dead_rank():
            raise self._fail(death)
        errors = {rank: call.exception() for rank, call in calls.items() if call.done() and call.exception()}
        # The likeliest cause comes first.
        for rank, error in errors.items():
            if isinstance(error, ChannelError):
                raise self._fail(self._own_pause() or f"Rank {rank} {error}.")
        for rank, error in errors.items():
            if isinstance(error, _RemoteUserError):
                message = f"Rank {rank} failed: {error}"
                raise LitgenError(message) if may_refuse else self._fail(message)
        for rank, error in errors.items():
            raise self._fail(f"Rank {rank} failed: {error}")

    def attribute_failure(self, calls: Calls, error: Exception) -> LitgenError:
        """End the group after this rank's own part of a step failed, which another's failure may explain."""
        wait(calls.values(), _GRACE_SECONDS)
        self.check_health(calls)
        stuck = [rank for rank, call in calls.items() if not call.done()]
        if stuck and isinstance(error, SilenceError):
            return self._fail(f"Rank {stuck[0]} is running, but did not do its part of a step in time.")
        return self._fail(f"Rank 0 failed: {error}")

    def close(self) -> None:
        self._failure = self._failure or "This LLM is closed."
        if self.launcher.is_external:  # their calls must end before they are told to stop
            self._join_threads()
        self._shut_down()
        self._stop()
        self._join_threads()
        self.channels.clear()

    def _join_threads(self) -> None:
        for thread in self._threads.values():
            thread.shutdown()

    def _exchange(self, rank: int, message: Message, tensors: Sequence[Tensor]) -> object:
        self.channels[rank].send(message, tensors)
        reply, returned = self.channels[rank].receive()
        if "error" in reply:
            raise _RemoteUserError(reply["error"]) if reply["is_user_error"] else RuntimeError(reply["error"])
        return returned[0] if returned else reply.get("result")

    def _own_pause(self) -> str | None:
        """Say that this process was paused, if so. A cluster's ranks cannot tell that from a cut link, and give up."""
        seconds = max(channel.watchdog.recent_pause() for channel in self.channels.values())
        if not self.launcher.is_external or not seconds:
            return None
        return (
            f"Rank 0 was paused for {seconds:.0f} s, so the other ranks stopped waiting for it. "
            "Raise LITGEN_RANK_TIMEOUT to allow longer pauses."
        )

    def _fail(self, message: str) -> LitgenError:
        self._failure = self._failure or message
        self._shut_down.detach()
        self._stop()
        return LitgenError(self._failure)
