"""Carry steps through the stages, each of which works through them in order on a lane of its own.

On GPUs the caller's thread only queues the work, and marks order the hand-offs. A CPU stage keeps its thread busy, so
beside other hardware every stage gets a thread.
"""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from litgen.engine.scheduled import Step
from litgen.executor.stages import Stage
from litgen.ops.streams import DEVICE_MODULES, Event, Stream
from litgen.ops.transfer import transfer


def micro_batches_for(devices: Sequence[torch.device]) -> int:
    """How many steps can usefully be under way: one for each piece of hardware."""
    return len(set(devices)) if all(device.type in ("cpu", *DEVICE_MODULES) for device in devices) else 1


class Handoff(NamedTuple):
    tensor: Any = None
    ready: Event | None = None


@dataclass
class Flight:
    """A step under way. It holds each tensor that passes between lanes, so that none is reused before it is read."""

    step: Step
    result: "Handoff | Future[Handoff]" = field(default_factory=Handoff)
    held: list[Handoff] = field(default_factory=list)
    timings: list[tuple[Event, Event]] = field(default_factory=list)


def _resolved(result: "Handoff | Future[Handoff]") -> Handoff:
    return result.result() if isinstance(result, Future) else result


class Link:
    """Copies between two devices. It has its own lanes, since a copy holds up a lane at both ends."""

    def __init__(self, source: torch.device, target: torch.device) -> None:
        self._target, self.lanes = target, (Stream(source), Stream(target))

    def carry(self, given: Handoff) -> Handoff:
        with self.lanes[0].after(given.ready), self.lanes[1].after(None):
            return Handoff(transfer(given.tensor, self._target), self.lanes[1].record_event())


class Pipeline:
    def __init__(self, stages: Sequence[Stage], *, threads: bool = False, own_streams: bool = True) -> None:
        self.stages = stages
        self.busy_seconds = [0.0] * len(stages)
        self.in_flight: deque[Flight] = deque()
        devices = [stage.device for stage in stages]
        self._lanes = [Stream(device, own_stream=own_streams) for device in devices]
        self._links = {
            i: Link(devices[i - 1], devices[i]) for i in range(1, len(stages)) if devices[i - 1] != devices[i]
        }
        self._workers = [ThreadPoolExecutor(1, f"litgen-stage-{index}") for index in range(len(stages)) if threads]
        self._overlaps = threads or any(device.type in DEVICE_MODULES for device in devices)

    def submit(self, step: Step, *, after: Flight | None = None) -> None:
        """Start a step. If it continues from tokens that are unread, `after` is the one that draws them."""
        flight = Flight(step, Handoff() if after is None else after.result)
        self.in_flight.append(flight)
        for index in range(len(self.stages)):
            work = (index, flight, flight.result)
            flight.result = self._workers[index].submit(self._run, *work) if self._workers else self._run(*work)

    def collect(self) -> Step:
        """Wait for the oldest step."""
        _resolved(self.in_flight[0].result)
        self.in_flight[0].timings[-1][1].synchronize()
        flight = self.in_flight.popleft()
        for index, (start, end) in enumerate(flight.timings):
            self.busy_seconds[index] += end.seconds_since(start)
        return flight.step

    def close(self) -> None:
        wait([flight.result for flight in self.in_flight if isinstance(flight.result, Future)])
        for worker in self._workers:
            worker.shutdown()
        for lane in (*self._lanes, *(lane for link in self._links.values() for lane in link.lanes)):
            lane.record_event().synchronize()
        self.in_flight.clear()

    def _run(self, index: int, flight: Flight, before: "Handoff | Future[Handoff]") -> Handoff:
        given, lane = _resolved(before), self._lanes[index]
        flight.held.append(given)
        with torch.no_grad():
            if index in self._links:
                given = self._links[index].carry(given)
                flight.held.append(given)
            with lane.after(given.ready):
                start = lane.record_event()
                out = self.stages[index].run(flight.step, given.tensor)
                out = out.clone() if self._overlaps else out  # the stage goes on to its next step at once
                end = lane.record_event()
        flight.timings.append((start, end))
        return Handoff(out, end)
