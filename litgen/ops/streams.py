"""Queues of work on a device, and marks that order one queue after another. On a CPU, work is done at once."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

DEVICE_MODULES: dict[str, Any] = {"cuda": torch.cuda}  # the kinds of device that have streams


def wait_for_queued(device: torch.device) -> None:
    """Wait for the work that this thread has queued on a device."""
    if device.type in DEVICE_MODULES:
        DEVICE_MODULES[device.type].current_stream(device).synchronize()


class Event:
    """A point in a lane's work."""

    def __init__(self, event: Any = None) -> None:
        self.event, self._time = event, time.perf_counter()

    def wait(self) -> None:
        if self.event is not None:
            self.event.synchronize()

    def seconds_since(self, earlier: "Event") -> float:
        """Both marks must have been passed."""
        return self._time - earlier._time if self.event is None else earlier.event.elapsed_time(self.event) / 1000


class Stream:
    def __init__(self, device: torch.device, *, own_stream: bool = True) -> None:
        self._runtime, self._stream = DEVICE_MODULES.get(device.type), None
        if self._runtime is not None:
            self._runtime.synchronize(device)  # weights and pools were written on other streams
            self._stream = self._runtime.Stream(device) if own_stream else self._runtime.default_stream(device)

    @contextmanager
    def after(self, mark: Event | None) -> Iterator[None]:
        """Queue the work inside on this lane, to start once the mark is passed."""
        if self._stream is None:
            if mark is not None:
                mark.wait()
            yield
            return
        if mark is not None and mark.event is not None:
            self._stream.wait_event(mark.event)
        with self._runtime.stream(self._stream):  # type: ignore[union-attr]
            yield

    def mark(self) -> Event:
        if self._stream is None:
            return Event()
        event = self._runtime.Event(enable_timing=True)  # type: ignore[union-attr]
        event.record(self._stream)
        return Event(event)
