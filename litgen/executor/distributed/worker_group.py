"""The other ranks, as the first one sees them: it calls them, and names any that fails."""

import os
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, Protocol

import torch

from litgen.errors import LitgenError
from litgen.executor.distributed.channel import ChannelError, Json, RpcChannel
from litgen.executor.distributed.communicator import Communicator, GroupSpec, SilenceError
from litgen.executor.distributed.groups import GroupError
from litgen.executor.distributed.rendezvous import JOIN_SECONDS, Rendezvous, first_line
from litgen.executor.distributed.watchdog import TICK_SECONDS, heartbeat_timeout

_GRACE_SECONDS = 2  # for the first failure to show, before those that it caused are blamed

Calls = dict[int, Future[Any]]  # by rank; a result is JSON data


class Launcher(Protocol):
    """Starts the other ranks, or finds them."""

    num_ranks: int
    is_external: bool  # something else started them, deals out the cores, and cannot be asked about them

    def start(self) -> Rendezvous: ...

    def find_dead_rank(self) -> str | None:
        """Say which rank has ended and how, if one is known to have."""

    def stop(self) -> None:
        """End the ranks that it started."""


def _remote_error(reply: Json) -> RuntimeError:
    if reply["is_silence"]:
        return SilenceError(reply["error"])
    if reply["is_group_error"]:
        return GroupError(reply["error"])
    return RuntimeError(reply["error"])


def _stop(launcher: Launcher, channels: Mapping[int, RpcChannel], communicator: Communicator, owner_pid: int) -> None:
    if os.getpid() != owner_pid:  # a forked child is exiting
        return
    launcher.stop()
    communicator.close()
    for channel in channels.values():
        channel.close()


def _shut_down(channels: Mapping[int, RpcChannel], owner_pid: int) -> None:
    if os.getpid() != owner_pid:
        return
    for channel in channels.values():
        with suppress(ChannelError):
            channel.send({"command": "stop"})


class WorkerGroup:
    """Starts the other ranks and calls them, each on a thread of its own. Any failure ends them all."""

    def __init__(self, launcher: Launcher) -> None:
        self.launcher = launcher
        self.channels: dict[int, RpcChannel] = {}
        self.communicator = Communicator(rank=0)
        self._ranks = range(1, launcher.num_ranks)
        self._last_calls: Calls = {}
        self._errors: dict[int, Exception] = {}  # each rank's first, in the order in which they came
        self._failure: str | None = None
        self._threads = {rank: ThreadPoolExecutor(1, f"litgen-rank-{rank}") for rank in self._ranks}
        self._stop = weakref.finalize(self, _stop, launcher, self.channels, self.communicator, os.getpid())
        self._shut_down = weakref.finalize(self, _shut_down, self.channels, os.getpid())
        if not launcher.is_external:  # its ranks are killed, not asked
            self._shut_down.detach()
        self._rendezvous = launcher.start()

    def connect(self) -> None:
        """Wait for every rank to start, and open a channel to each."""
        store = self._rendezvous.store
        deadline = time.monotonic() + JOIN_SECONDS
        while absent := [rank for rank in self._ranks if not store.check([f"started {rank}"])]:
            self.check_health()
            if time.monotonic() > deadline:
                raise self._fail(f"Rank {absent[0]} did not start within {JOIN_SECONDS} s.")
            time.sleep(0.02)
        store.set("all started", "")
        for rank in self._ranks:
            try:
                self.channels[rank] = RpcChannel(self._rendezvous.channel_group(rank, 0), speaks_first=True)
            except RuntimeError as error:
                raise self._fail(f"Rank {rank} cannot be reached: {first_line(error)}") from None

    def init_groups(self, specs: Sequence[GroupSpec], device: torch.device, num_threads: int | None) -> None:
        """Have every rank form its process groups."""
        calls = self.rpc_all("init_groups", specs=specs, num_threads=num_threads)
        own: Future[None] = Future()

        def connect() -> None:
            try:
                self.communicator.connect(self._rendezvous, specs, device)
            except Exception as error:
                self._record(0, error)
            own.set_result(None)

        # Nothing can abort a group that is being formed, so its thread must be one that we can leave behind.
        threading.Thread(target=connect, name="litgen-connect", daemon=True).start()
        self.gather(calls)
        while wait([own], TICK_SECONDS).not_done:
            self.check_health()
        self.check_health()

    def rpc(self, rank: int, command: str, payload: bytes = b"", **arguments: object) -> Future[Any]:
        """Start a call to a method of one rank's `Worker`. A `payload` is its first argument."""
        self.check_health()
        call = self._threads[rank].submit(self._exchange, rank, {"command": command, **arguments}, payload)
        self._last_calls[rank] = call
        return call

    def rpc_all(self, command: str, **arguments: object) -> Calls:
        """Start the same call on every rank."""
        return {rank: self.rpc(rank, command, b"", **arguments) for rank in self._ranks}

    def gather(self, calls: Calls) -> dict[int, Any]:
        """Wait for calls and return their results, or raise if any rank fails meanwhile."""
        blocked_seconds = 0.0
        while True:
            pending = wait(calls.values(), TICK_SECONDS, return_when=FIRST_EXCEPTION).not_done
            self.check_health()
            if not pending:
                return {rank: call.result() for rank, call in calls.items()}
            ranks = [rank for rank, call in calls.items() if call in pending]
            if all(self.channels[rank].is_peer_blocked for rank in ranks):
                blocked_seconds += TICK_SECONDS
            else:
                blocked_seconds = 0
            if blocked_seconds > heartbeat_timeout() + _GRACE_SECONDS:  # a rank that fell silent is named first
                raise self._fail(
                    f"Rank {ranks[0]} is running, but no activations passed between it and the next or previous stage "
                    f"for {heartbeat_timeout()} s. Check the network between them."
                )

    def check_health(self) -> None:
        """Raise if a rank has died, or a call has failed."""
        if self._failure is not None:
            raise LitgenError(self._failure)
        if self._errors:
            raise self._fail(self._find_cause())
        if death := self.launcher.find_dead_rank():
            raise self._fail(death)

    def attribute_failure(self, error: Exception) -> LitgenError:
        """End the group after rank 0's own part of a step failed, which another rank's failure may explain."""
        self._record(0, error)
        return self._fail(self._failure or self._find_cause())

    def close(self) -> None:
        self._failure = self._failure or "This LLM is closed."
        if self.launcher.is_external:  # their calls must end before they are told to stop
            self.communicator.abort()
            self._join_threads()
        self._shut_down()
        self._stop()
        self._join_threads()
        self.channels.clear()

    def _join_threads(self) -> None:
        for thread in self._threads.values():
            thread.shutdown()

    def _exchange(self, rank: int, message: Json, payload: bytes) -> object:
        try:
            self.channels[rank].send(message, payload)
            reply, _ = self.channels[rank].receive()
            if "error" in reply:
                raise _remote_error(reply)
        except Exception as error:
            self._record(rank, error)
            raise
        return reply["result"]

    def _record(self, rank: int, error: Exception) -> None:
        """Note a rank's failure, and free rank 0 from any wait for it."""
        self._errors.setdefault(rank, error)
        self.communicator.abort()

    def _find_cause(self) -> str:
        """Describe the failure that best explains the others. One rank's makes its neighbours' exchanges fail too."""
        wait(list(self._last_calls.values()), _GRACE_SECONDS)
        if death := self.launcher.find_dead_rank():
            return death
        errors = self._errors.copy()
        for rank, error in errors.items():
            if isinstance(error, ChannelError):
                return self._own_pause() or f"Rank {rank} {error}."
        for rank, error in errors.items():
            if not isinstance(error, GroupError):
                return f"Rank {rank} failed: {error}"
        if any(isinstance(error, SilenceError) for error in errors.values()):
            for rank, call in sorted(self._last_calls.items()):
                if not call.done() and not self.channels[rank].is_peer_blocked:
                    return f"Rank {rank} is running, but did not do its part of a step in time."
        rank, error = next(iter(errors.items()))
        return f"Rank {rank} failed: {error}"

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
