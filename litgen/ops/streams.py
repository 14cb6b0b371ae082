"""Streams and events that work on any device. A CPU has no streams, so its work is done as soon as it is issued."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

import torch

DEVICE_MODULES: dict[str, ModuleType] = {"cuda": torch.cuda}  # the device types that have streams

# cuBLAS keeps a workspace of up to 64 MiB for each stream that it has ever seen, so streams are used again.
_released: dict[tuple[ModuleType, torch.device], list[torch.cuda.Stream]] = defaultdict(list)


def wait_for_queued(device: torch.device) -> None:
    """Wait for the work that this thread has queued on a device."""
    if device.type in DEVICE_MODULES:
        DEVICE_MODULES[device.type].current_stream(device).synchronize()


def empty_cache(device: torch.device) -> None:
    """Give the memory that PyTorch holds unused on GPUs back to the driver."""
    if device.type in DEVICE_MODULES:
        DEVICE_MODULES[device.type].empty_cache()


class Event:
    """A point in a stream's work. On a CPU it holds only the time at which it was made."""

    def __init__(self, device_event: torch.cuda.Event | None = None) -> None:
        self.device_event = device_event
        self._created_at = time.perf_counter()

    def synchronize(self) -> None:
        """Block the calling thread until the work before this event is done."""
        if self.device_event is not None:
            self.device_event.synchronize()

    def seconds_since(self, earlier: "Event") -> float:
        """Return the time between two events, both of which have completed."""
        if self.device_event is None or earlier.device_event is None:
            return self._created_at - earlier._created_at
        return earlier.device_event.elapsed_time(self.device_event) / 1000


class Stream:
    """A queue of work on a device: a stream that nobody else has, or the default one if `own_stream` is false."""

    def __init__(self, device: torch.device, *, own_stream: bool = True) -> None:
        self._device = device
        self._is_own = own_stream
        self._stream: torch.cuda.Stream | None = None
        if device.type not in DEVICE_MODULES:
            return
        self._device_module = DEVICE_MODULES[device.type]
        self._device_module.synchronize(device)  # weights and pools were written on other streams
        if not own_stream:
            self._stream = self._device_module.default_stream(device)
            return
        try:
            self._stream = _released[self._device_module, device].pop()
        except IndexError:
            self._stream = self._device_module.Stream(device)

    def wait_event(self, event: Event | None) -> None:
        """Hold back the work that is queued from now on until `event` has completed."""
        if event is None or event.device_event is None:
            return
        if self._stream is None:
            event.synchronize()
        else:
            self._stream.wait_event(event.device_event)

    @contextmanager
    def after(self, event: Event | None) -> Iterator[None]:
        """Queue the work inside the `with` block on this stream, to start once `event` has completed."""
        self.wait_event(event)
        if self._stream is None:
            yield
            return
        # The device first: entering a stream looks up the current device's, which would create a context there.
        with self._device_module.device(self._device), self._device_module.stream(self._stream):
            yield

    def record_event(self) -> Event:
        """Return an event that completes when all the work queued so far is done."""
        if self._stream is None:
            return Event()
        device_event = self._device_module.Event(enable_timing=True)
        device_event.record(self._stream)
        return Event(device_event)

    def close(self) -> None:
        """Wait for the queued work, and leave the device's stream to the next `Stream`."""
        self.record_event().synchronize()
        if self._stream is not None and self._is_own:
            _released[self._device_module, self._device].append(self._stream)
        self._stream = None
