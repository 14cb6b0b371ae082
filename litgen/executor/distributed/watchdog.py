"""Time out waits for other ranks, counting only the time for which this process runs.

gloo's own timeouts follow the wall clock, so a process that is stopped and continued would find that its peers had been
silent. Waits therefore have no timeout there, and a thread here breaks off those that last too long.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist

from litgen.executor.distributed.rendezvous import heartbeat_timeout

FOR_EVER = timedelta(days=10_000)
_TICK_SECONDS = 0.25
_UNUSED_TAG = 1


class SilenceError(RuntimeError):
    """A wait for another rank lasted too long."""


@dataclass
class _Wait:
    seconds: float = 0


class Watchdog:
    """Watches one wait at a time on a gloo group. A wait that it breaks off leaves the group unusable."""

    def __init__(self, group: "dist.ProcessGroupGloo", is_excused: Callable[[], bool] = lambda: False) -> None:
        """Time does not count while `is_excused()`."""
        self.limit_seconds = heartbeat_timeout().total_seconds()
        self.has_expired = False
        self._group = group
        self._is_excused = is_excused
        self._wait: _Wait | None = None
        self._last_tick = time.monotonic()
        self._last_success = self._last_tick
        self._pause_seconds = 0.0
        self._pause_end = 0.0
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="litgen-watchdog", daemon=True)
        self._thread.start()

    def wait(self, work: dist.Work) -> None:
        self._wait = _Wait()
        try:
            work.wait(FOR_EVER)
            self._last_success = time.monotonic()
        except RuntimeError:
            if self.has_expired:
                raise SilenceError(f"the other ranks did not answer for {self.limit_seconds:.0f} s") from None
            raise
        finally:
            self._wait = None

    def recent_pause(self) -> float:
        """Return the seconds of this process's last long pause, or 0 if its peers have outlasted it."""
        self._note_pause()
        if self._last_success - self._pause_end > self.limit_seconds:
            return 0
        return self._pause_seconds

    def close(self) -> None:
        """Break off any wait, and stop watching."""
        self._closed.set()
        if self._wait is not None and self._thread.is_alive():  # a forked child must leave the sockets alone
            self._break_off()
        self._thread.join(1)  # a daemon thread that frees a process group as Python exits aborts the process

    def _note_pause(self) -> None:
        now = time.monotonic()
        gap = now - self._last_tick
        if gap > self.limit_seconds / 2 and not self._closed.is_set():  # the last heartbeat may be half a limit older
            self._pause_seconds = gap
            self._pause_end = now

    def _watch(self) -> None:
        while not self._closed.wait(_TICK_SECONDS):
            self._note_pause()
            self._last_tick = time.monotonic()
            wait = self._wait
            if wait is None or self._is_excused():
                continue
            wait.seconds += _TICK_SECONDS  # a pause of any length is one tick
            if wait.seconds > self.limit_seconds and not self.has_expired:
                self.has_expired = True
                self._break_off()

    def _break_off(self) -> None:
        """Fail the group's pending operations. gloo has no call for it, but does so when any one of them times out."""
        for peer in set(range(self._group.size())) - {self._group.rank()}:
            with suppress(RuntimeError):
                never_sent = torch.empty(1, device="cpu")
                work = self._group.recv([never_sent], peer, _UNUSED_TAG)  # type: ignore[attr-defined]
                work.wait(timedelta(milliseconds=1))


class WatchedGroup:
    """A gloo group for tensor parallelism, whose `allreduce` times out by a `Watchdog`."""

    def __init__(self, group: "dist.ProcessGroupGloo", is_excused: Callable[[], bool] = lambda: False) -> None:
        group.set_timeout(FOR_EVER)
        self._group = group
        self._watchdog = Watchdog(group, is_excused)

    def allreduce(self, tensors: list[torch.Tensor]) -> dist.Work:
        """Sum over the ranks in place, and return the finished work."""
        work = self._group.allreduce(tensors)  # type: ignore[attr-defined]
        self._watchdog.wait(work)
        return work

    def close(self) -> None:
        self._watchdog.close()
