"""Time out waits for other ranks, counting only the time for which this process runs.

The timeouts of gloo and NCCL follow the wall clock, so a process that is stopped and continued would find that its
peers had been silent. Waits therefore have no timeout there, and a thread here aborts those that last too long.
"""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from litgen.errors import LitgenError

TICK_SECONDS = 0.25


def heartbeat_timeout() -> int:
    """Return the seconds for which a rank that owes a message may be silent. One at work speaks four times as often."""
    given = os.environ.get("LITGEN_RANK_TIMEOUT", "60")
    if not given.isdecimal() or not 1 <= int(given) <= 10**7:
        raise LitgenError(f"LITGEN_RANK_TIMEOUT must be a whole number of seconds, not {given!r}.")
    return int(given)


@dataclass(eq=False)
class _Wait:
    seconds: float = 0


class Watchdog:
    """Calls `abort`, once, when a wait inside `timed()` outlasts the heartbeat timeout.

    Args:
        abort: Makes the wait end.
        is_excused: Time does not count while this returns true.
    """

    def __init__(self, abort: Callable[[], None], is_excused: Callable[[], bool]) -> None:
        self.limit_seconds = heartbeat_timeout()
        self.has_expired = False
        self._abort = abort
        self._is_excused = is_excused
        self._waits: set[_Wait] = set()
        self._last_tick = time.monotonic()
        self._last_success = self._last_tick
        self._pause_seconds = 0.0
        self._pause_end = 0.0
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._watch, name="litgen-watchdog", daemon=True)
        self._thread.start()

    @contextmanager
    def timed(self) -> Iterator[None]:
        """Enclose a wait that should not last."""
        wait = _Wait()
        self._waits.add(wait)
        try:
            yield
            self._last_success = time.monotonic()
        finally:
            self._waits.remove(wait)

    def recent_pause(self) -> float:
        """Return the seconds of this process's last long pause, or 0 if its peers have outlasted it."""
        self._note_pause()
        if self._last_success - self._pause_end > self.limit_seconds:
            return 0
        return self._pause_seconds

    def close(self) -> None:
        self._closed.set()
        self._thread.join(1)  # a daemon thread that frees a process group as Python exits aborts the process

    def _note_pause(self) -> None:
        now = time.monotonic()
        gap = now - self._last_tick
        if gap > self.limit_seconds / 2 and not self._closed.is_set():  # the last heartbeat may be half a limit older
            self._pause_seconds = gap
            self._pause_end = now

    def _watch(self) -> None:
        while not self._closed.wait(TICK_SECONDS):
            self._note_pause()
            self._last_tick = time.monotonic()
            if self._is_excused():
                continue
            for wait in self._waits.copy():
                wait.seconds += TICK_SECONDS  # a pause of any length is one tick
                if wait.seconds > self.limit_seconds and not self.has_expired:
                    self.has_expired = True
                    self._abort()
