"""Carry steps through the stages: in the caller's thread, or several at once with a thread for each stage."""

import time
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import torch
from torch import Tensor

from litgen.engine.stages import Stage
from litgen.engine.step import Step


def micro_batches_for(devices: Sequence[torch.device]) -> int:
    """How many steps can usefully be under way: one for each piece of hardware."""
    return len(set(devices)) if all(device.type in ("cpu", "cuda") for device in devices) else 1


class Pipeline:
    """One step at a time, for stages that share their hardware."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        self.stages = stages
        self.busy_seconds = [0.0] * len(stages)
        self.in_flight: deque[tuple[Step, Any]] = deque()

    def submit(self, step: Step) -> None:
        x = None
        for index, stage in enumerate(self.stages):
            start = time.perf_counter()
            x = stage.run(step, x)
            self.busy_seconds[index] += time.perf_counter() - start
        self.in_flight.append((step, x))

    def collect(self) -> tuple[Step, Tensor]:
        """The oldest step, with its logits."""
        return self.in_flight.popleft()

    def close(self) -> None:
        self.in_flight.clear()


class OverlappedPipeline(Pipeline):
    """Each stage works through the steps in order, on its own thread and, on a GPU, its own stream."""

    def __init__(self, stages: Sequence[Stage]) -> None:
        super().__init__(stages)
        self._workers = [ThreadPoolExecutor(1, f"litgen-stage-{index}") for index in range(len(stages))]
        self._streams = [torch.cuda.Stream(stage.device) if stage.device.type == "cuda" else None for stage in stages]
        for stream in filter(None, self._streams):
            torch.cuda.synchronize(stream.device)  # weights and pools were written on the default stream

    def submit(self, step: Step) -> None:
        result: Future[Tensor] | None = None
        for index, worker in enumerate(self._workers):
            result = worker.submit(self._run, index, step, result)
        self.in_flight.append((step, result))

    def collect(self) -> tuple[Step, Tensor]:
        step, result = self.in_flight.popleft()
        return step, result.result()

    def close(self) -> None:
        wait([result for _, result in self.in_flight])
        super().close()
        for worker in self._workers:
            worker.shutdown()

    def _run(self, index: int, step: Step, before: "Future[Tensor] | None") -> Tensor:
        x = None if before is None else before.result()
        start, stream = time.perf_counter(), self._streams[index]
        with torch.no_grad(), torch.cuda.stream(stream):
            x = self.stages[index].run(step, x).clone()  # the stage goes on to its next step at once
            if stream is not None:
                stream.synchronize()  # so whatever is handed on is complete, and no stream waits for another
        self.busy_seconds[index] += time.perf_counter() - start
        return x
