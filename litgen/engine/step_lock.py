"""Let several threads share one engine, and keep Ctrl-C out of the middle of a step."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from litgen.errors import LitgenError


class StepLock:
    """There is no background thread: one of the callers that are waiting runs each step, for all of them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holder: int | None = None
        self._released = threading.Condition()
        self._num_releases = 0

    @property
    def is_held(self) -> bool:
        return self._lock.locked()

    @property
    def is_held_by_this_thread(self) -> bool:
        return self._holder == threading.get_ident()

    def run(self, work: Callable[[], None]) -> None:
        """Do the work between steps, waiting for the lock."""
        self._refuse_reentry()
        self._lock.acquire()
        self._run_and_release(work)

    def try_run(self, work: Callable[[], None]) -> bool:
        """Do the work unless another thread has the lock, and say whether it was done."""
        if not self._lock.acquire(blocking=False):
            return False
        self._run_and_release(work)
        return True

    def run_until(self, is_ready: Callable[[], bool], step: Callable[[], None]) -> None:
        """Run steps, or wait for those that another thread runs, until `is_ready`."""

        def step_unless_ready() -> None:
            if not is_ready():  # another thread's step may have ended since it was asked
                step()

        self._refuse_reentry()
        with self._interrupts_deferred() as deliver_interrupt:
            while True:
                num_releases = self._num_releases
                if is_ready():
                    return
                if not self.try_run(step_unless_ready):
                    with self._released:
                        while self._num_releases == num_releases:
                            self._released.wait(0.1)
                            deliver_interrupt()
                deliver_interrupt()

    def _run_and_release(self, work: Callable[[], None]) -> None:
        try:
            self._holder = threading.get_ident()
            work()
        finally:
            self._holder = None
            self._lock.release()
            with self._released:
                self._num_releases += 1
                self._released.notify_all()

    def _refuse_reentry(self) -> None:
        if self.is_held_by_this_thread:
            raise LitgenError("An LLM cannot be called from inside its own step, as from a hook.")

    @staticmethod
    @contextmanager
    def _interrupts_deferred() -> Iterator[Callable[[], None]]:
        """Hold a first Ctrl-C until the yielded function is called. A second goes through at once."""
        previous = signal.getsignal(signal.SIGINT)
        if threading.current_thread() is not threading.main_thread() or not callable(previous):
            yield lambda: None
            return
        held: list[tuple[int, FrameType | None]] = []

        def deliver() -> None:
            if held:
                previous(*held.pop())

        def hold(number: int, frame: FrameType | None) -> None:
            if held:
                deliver()
            else:
                held.append((number, frame))

        signal.signal(signal.SIGINT, hold)
        try:
            yield deliver
        finally:
            signal.signal(signal.SIGINT, previous)
            deliver()
