"""The other ranks, as the first one sees them: it starts or meets them, commands them, and names any that fails."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

from torch import Tensor

from litgen.cluster import Cluster
from litgen.errors import LitgenError
from litgen.executor.distributed.channel import ChannelError, Message, RpcChannel
from litgen.executor.distributed.rendezvous import JOIN_SECONDS, Rendezvous
from litgen.executor.distributed.watchdog import SilenceError

# The parent's path, so that the worker imports the same packages; and not its `__main__`, which may have no guard.
_START = "import json, sys; sys.path[:] = json.loads(sys.argv.pop()); from litgen.executor.distributed.worker import main; main()"
_GRACE_SECONDS = 2  # for the first failure to show, before those that it caused are blamed

Calls = dict[int, "Future[Any]"]  # by rank


class _Refusal(Exception):
    """A rank could not do what it was asked, and is unharmed."""


def _end(
    processes: Iterable[subprocess.Popen[bytes]], folder: str | None, lines: Mapping[int, RpcChannel], owner: int
) -> None:
    if os.getpid() != owner:  # a forked child is exiting
        return
    for process in processes:
        process.kill()
        process.communicate()
    for line in lines.values():
        line.close()
    if folder is not None:
        shutil.rmtree(folder, ignore_errors=True)


def _dismiss(lines: Mapping[int, RpcChannel], owner: int) -> None:
    if os.getpid() != owner:  # a forked child is exiting
        return
    for line in lines.values():
        with suppress(ChannelError):
            line.send({"command": "stop"})


class WorkerGroup:
    has_met_cluster = False  # a launcher's ranks serve one crew, and then exit

    def __init__(self, ranks: int, cluster: Cluster | None) -> None:
        if cluster and WorkerGroup.has_met_cluster:
            raise LitgenError("Under torchrun or SLURM a job opens one LLM, since the other ranks exit when it closes.")
        WorkerGroup.has_met_cluster |= cluster is not None
        self.lines: dict[int, RpcChannel] = {}
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._failure: str | None = None
        self._in_cluster = cluster is not None
        self._others, folder = range(1, ranks), None if cluster else tempfile.mkdtemp(prefix="litgen-")
        self._end = weakref.finalize(self, _end, self._processes.values(), folder, self.lines, os.getpid())
        self._dismiss = weakref.finalize(self, _dismiss, self.lines if cluster else {}, os.getpid())
        self._threads = {rank: ThreadPoolExecutor(1, f"litgen-rank-{rank}") for rank in self._others}
        self.rendezvous = Rendezvous.of_cluster(cluster) if cluster else Rendezvous.on_this_host(f"{folder}/store")
        for rank in () if cluster else self._others:
            command = [
                sys.executable,
                "-c",
                _START,
                f"{folder}/store",
                str(rank),
                json.dumps(list(map(os.path.abspath, sys.path))),
            ]
            # In a session of its own, so that Ctrl-C reaches only the parent.
            self._processes[rank] = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
            )

    @property
    def process_ids(self) -> list[int]:
        """Of the workers that it started."""
        return [process.pid for process in self._processes.values()]

    def connect(self) -> None:
        deadline = time.monotonic() + JOIN_SECONDS
        while absent := [rank for rank in self._others if not self.rendezvous.store.check([f"started {rank}"])]:
            self.check()
            if time.monotonic() > deadline:
                raise self._fail(f"Rank {absent[0]} did not start within {JOIN_SECONDS} s.")
            time.sleep(0.02)
        self.rendezvous.store.set("all started", "")
        for rank in self._others:
            try:
                self.lines[rank] = RpcChannel(self.rendezvous.group(f"line {rank}", [0, rank], 0), owes=True)
            except RuntimeError as error:
                raise self._fail(f"Rank {rank} cannot be reached: {str(error).partition(chr(10))[0]}") from None

    def ask(self, rank: int, command: str, *tensors: Tensor, **arguments: Any) -> "Future[Any]":
        self.check()
        return self._threads[rank].submit(self._exchange, rank, {"command": command, **arguments}, tensors)

    def ask_all(self, command: str, **arguments: Any) -> Calls:
        return {rank: self.ask(rank, command, **arguments) for rank in self._others}

    def _exchange(self, rank: int, message: Message, tensors: Sequence[Tensor]) -> Any:
        self.lines[rank].send(message, tensors)
        reply, returned = self.lines[rank].receive()
        if "error" in reply:
            raise (_Refusal if reply["is_refusal"] else RuntimeError)(reply["error"])
        return returned[0] if returned else reply.get("result")

    def answers(self, calls: Calls, *, may_refuse: bool = False) -> dict[int, Any]:
        """Wait for the calls. A failure ends the crew, unless it is a refusal that the caller can bear."""
        wait(calls.values(), return_when="ALL_COMPLETED" if may_refuse else FIRST_EXCEPTION)
        self.check(calls, may_refuse=may_refuse)
        return {rank: call.result() for rank, call in calls.items()}

    def check(self, calls: Calls | None = None, *, may_refuse: bool = False) -> None:
        """Raise if a rank has failed."""
        if self._failure is not None:
            raise LitgenError(self._failure)
        calls = calls or {}
        if any(call.done() and call.exception() for call in calls.values()):
            wait(calls.values(), _GRACE_SECONDS)
        for rank, process in self._processes.items():
            if (status := process.poll()) is not None:
                how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
                raise self._fail(f"Rank {rank} {how}.")
        errors = {rank: call.exception() for rank, call in calls.items() if call.done() and call.exception()}
        # A launcher's ranks cannot tell a pause from a cut link, so they give up.
        if self._in_cluster and any(isinstance(error, ChannelError) for error in errors.values()):
            pause = max(line.watchdog.recent_pause() for line in self.lines.values())
            if pause:
                raise self._fail(
                    f"Rank 0 was paused for {pause:.0f} s, so the other ranks stopped waiting for it. "
                    "Raise LITGEN_RANK_TIMEOUT to allow longer pauses."
                )
        for kind in (ChannelError, _Refusal, Exception):  # the likeliest cause first
            for rank, error in errors.items():
                if isinstance(error, kind):
                    message = f"Rank {rank} {error}." if kind is ChannelError else f"Rank {rank} failed: {error}"
                    raise LitgenError(message) if may_refuse and kind is _Refusal else self._fail(message)

    def blame(self, calls: Calls, error: Exception) -> LitgenError:
        """This rank's own part of a step failed, which another's failure may explain."""
        wait(calls.values(), _GRACE_SECONDS)
        self.check(calls)
        stuck = [rank for rank, call in calls.items() if not call.done()]
        if stuck and isinstance(error, SilenceError):
            return self._fail(f"Rank {stuck[0]} is running, but did not do its part of a step in time.")
        return self._fail(f"Rank 0 failed: {error}")

    def _fail(self, message: str) -> LitgenError:
        self._failure = self._failure or message
        self._dismiss.detach()
        self._end()
        return LitgenError(self._failure)

    def close(self) -> None:
        self._failure = self._failure or "This LLM is closed."
        if not self._processes:
            for thread in self._threads.values():
                thread.shutdown()
        self._dismiss()
        self._end()
        for thread in self._threads.values():
            thread.shutdown()
        self.lines.clear()
