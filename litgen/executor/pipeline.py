"""Carry steps through the stages, each of which works through them in order on a stream of its own.

On GPUs the caller's thread only queues the work, and events order the hand-offs. A CPU stage keeps its thread busy, so
beside other hardware every stage gets a thread. Stages that are all on one device cannot overlap, and share one stream.
"""

from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from litgen.executor.base import StageStats
from litgen.executor.io import ModelInput, ModelOutput
from litgen.executor.sampler import SamplerOutput
from litgen.executor.stages import Stage
from litgen.ops.streams import Event, Stream
from litgen.ops.transfer import transfer


class StageOutput(NamedTuple):
    tensor: Tensor | None = None  # hidden states, or the last stage's tokens
    ready: Event | None = None
    sampled: SamplerOutput | None = None


@dataclass
class _InFlightBatch:
    model_input: ModelInput
    output: StageOutput | Future[StageOutput]  # of the last stage that it was handed to
    # Each tensor that passes between streams is held, so that its memory is not reused before it is read.
    held: list[StageOutput] = field(default_factory=list)
    timings: list[tuple[Event, Event]] = field(default_factory=list)  # each stage's start and end


def _wait_for(output: StageOutput | Future[StageOutput]) -> StageOutput:
    return output.result() if isinstance(output, Future) else output


def _as_output(result: Tensor | SamplerOutput, ready: Event | None = None) -> StageOutput:
    if isinstance(result, Tensor):
        return StageOutput(result, ready)
    return StageOutput(result.token_ids, ready, result)


class _PeerCopy:
    """Copies between two devices. It has its own streams, since a copy holds up a stream at both ends."""

    def __init__(self, source: torch.device, target: torch.device) -> None:
        self._target = target
        self.streams = (Stream(source), Stream(target))

    def __call__(self, given: StageOutput) -> StageOutput:
        assert given.tensor is not None
        source_stream, target_stream = self.streams
        with source_stream.after(given.ready), target_stream.after(None):
            return StageOutput(transfer(given.tensor, self._target), target_stream.record_event())


class Pipeline:
    def __init__(self, stages: Sequence[Stage], *, threads: bool = False, own_streams: bool = True) -> None:
        """Give each stage a stream, and with `threads` a thread. Without `own_streams`, it is the device's default."""
        self.stages = stages
        self._busy_seconds = [0.0] * len(stages)
        self._in_flight: deque[_InFlightBatch] = deque()
        devices = [stage.device for stage in stages]
        self._overlaps = threads or len(set(devices)) > 1
        stream_devices = devices if self._overlaps else devices[:1]
        self._streams = [Stream(device, own_stream=own_streams) for device in stream_devices]
        self._copies = {
            index: _PeerCopy(devices[index - 1], devices[index])
            for index in range(1, len(stages))
            if devices[index - 1] != devices[index]
        }
        self._threads = [ThreadPoolExecutor(1, f"litgen-stage-{index}") for index in range(len(stages)) if threads]

    def submit(self, model_input: ModelInput) -> None:
        """Start a step."""
        previous = self._in_flight[0].output if model_input.has_placeholders else StageOutput()
        batch = _InFlightBatch(model_input, previous)
        self._in_flight.append(batch)
        if not self._overlaps:
            batch.output = self._run_on_one_stream(batch)
            return
        for index in range(len(self.stages)):
            if self._threads:
                batch.output = self._threads[index].submit(self._run_stage, index, batch, batch.output)
            else:
                batch.output = self._run_stage(index, batch, batch.output)

    def collect(self) -> ModelOutput:
        """Wait for the oldest step, and return its results."""
        output = _wait_for(self._in_flight[0].output)
        assert output.ready is not None and output.sampled is not None
        output.ready.synchronize()
        for index, (start, end) in enumerate(self._in_flight.popleft().timings):
            self._busy_seconds[index] += end.seconds_since(start)
        return output.sampled.to_model_output()

    def stats(self) -> list[StageStats]:
        return [
            StageStats(stage.name, str(stage.device), seconds)
            for stage, seconds in zip(self.stages, self._busy_seconds, strict=True)
        ]

    def close(self) -> None:
        """Wait for all queued work, and drop its results."""
        wait([batch.output for batch in self._in_flight if isinstance(batch.output, Future)])
        for thread in self._threads:
            thread.shutdown()
        copy_streams = (stream for copy in self._copies.values() for stream in copy.streams)
        for stream in reversed((*self._streams, *copy_streams)):  # so that the next pipeline gets them in this order
            stream.close()
        self._in_flight.clear()

    def _run_on_one_stream(self, batch: _InFlightBatch) -> StageOutput:
        """Run all the stages. Each result is read before its stage runs again, so none is copied or waited for."""
        (stream,) = self._streams
        output = _wait_for(batch.output)
        with torch.no_grad(), stream.after(None):
            start = stream.record_event()
            for stage in self.stages:
                result = stage.run(batch.model_input, output.tensor)
                end = stream.record_event()
                batch.timings.append((start, end))
                output = _as_output(result, end)
                start = end
        return output

    @torch.no_grad()
    def _run_stage(self, index: int, batch: _InFlightBatch, before: StageOutput | Future[StageOutput]) -> StageOutput:
        given = _wait_for(before)
        batch.held.append(given)
        if index in self._copies:
            given = self._copies[index](given)
            batch.held.append(given)
        stream = self._streams[index]
        with stream.after(given.ready):
            start = stream.record_event()
            result = self.stages[index].run(batch.model_input, given.tensor)
            output = _as_output(result)
            assert output.tensor is not None
            tensor = output.tensor.clone()  # the stage goes on to its next step at once
            end = stream.record_event()
        batch.timings.append((start, end))
        return StageOutput(tensor, end, output.sampled)
