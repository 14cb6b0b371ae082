"""Let several threads share one engine, and keep Ctrl-C out of the middle of a step."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from litgen.errors import LitgenError


class StepLock:
    """There is no background thread: one of the callers that are waiting runs each step, for all of them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holder: int | None = None
        self._ended = threading.Condition()
        self._count = 0

    @property
    def is_taken(self) -> bool:
        return self._lock.locked()

    @property
    def is_taken_by_this_thread(self) -> bool:
        return self._holder == threading.get_ident()

    def take(self, work: Callable[[], None], *, wait: bool = False) -> bool:
        """Do the work, unless another thread has the turn and `wait` is off."""
        if wait:
            self._refuse_reentry()
        if not self._lock.acquire(wait):
            return False
        try:
            self._holder = threading.get_ident()
            work()
        finally:
            self._holder = None
            self._lock.release()
            with self._ended:
                self._count += 1
                self._ended.notify_all()
        return True

    def take_until(self, ready: Callable[[], bool], work: Callable[[], None]) -> None:
        self._refuse_reentry()
        with self._interrupts_deferred() as deliver:
            while True:
                seen = self._count
                if ready():
                    return
                if not self.take(lambda: None if ready() else work()):
                    with self._ended:
                        while self._count == seen:
                            self._ended.wait(0.1)
                            deliver()
                deliver()

    def _refuse_reentry(self) -> None:
        if self.is_taken_by_this_thread:
            raise LitgenError("An LLM cannot be called from inside its own step, as from a hook.")

    @staticmethod
    @contextmanager
    def _interrupts_deferred() -> Iterator[Callable[[], None]]:
        """Hold a first Ctrl-C until the yielded function is called. A second goes through at once."""
        previous: Any = signal.getsignal(signal.SIGINT)
        if threading.current_thread() is not threading.main_thread() or not callable(previous):
            yield lambda: None
            return
        held: list[Any] = []

        def deliver() -> None:
            if held:
                previous(*held.pop())

        signal.signal(signal.SIGINT, lambda *caught: deliver() if held else held.append(caught))
        try:
            yield deliver
        finally:
            signal.signal(signal.SIGINT, previous)
            deliver()
