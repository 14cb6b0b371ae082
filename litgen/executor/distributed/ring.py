"""Rank 0's two ends of the ring, as stages of its pipeline. Several steps can be between them at once."""

from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from litgen.executor.base import StageStats
from litgen.executor.distributed.communicator import Transfer
from litgen.executor.distributed.worker import dtype_name
from litgen.executor.distributed.worker_group import Calls, WorkerGroup
from litgen.executor.io import ModelInput
from litgen.executor.stages import BlockStage
from litgen.ops.batch import pack, shapes_of
from litgen.ops.streams import wait_for_queued
from litgen.planner.plan import Plan


@dataclass
class _InFlightStep:
    calls: Calls = field(default_factory=dict)
    sent: Transfer | None = None  # these two are `None` if no other stage has blocks
    received: Transfer | None = None


class Ring:
    """Sends each step to the other ranks, and takes back the last stage's hidden states.

    Args:
        workers: The other ranks.
        plan: Which stage has which blocks.
        dtypes: What each rank that has blocks computes in.
        width: The hidden size.
    """

    def __init__(self, workers: WorkerGroup, plan: Plan, dtypes: Mapping[int, torch.dtype], width: int) -> None:
        self._workers = workers
        self._communicator = workers.communicator
        self._tp_size = workers.communicator.tp.ranks
        self._plan = plan
        self._dtypes = dtypes
        self._width = width
        self._leaves_first_stage = any(stage.blocks for stage in plan.stages[1:])
        self._in_flight: deque[_InFlightStep] = deque()
        self._last_finished: _InFlightStep | None = None
        self._busy_seconds: Counter[int] = Counter()  # by rank

    def start(self, model_input: ModelInput, x: Tensor, own_blocks: BlockStage | None) -> Tensor:
        """Start a step, and run rank 0's part of a tensor-parallel first stage. Return that stage's output."""
        step = _InFlightStep()
        self._in_flight.append(step)
        returned_dtype = self._call_ranks(step, model_input, x.dtype)
        communicator = self._communicator
        try:
            if own_blocks is not None:
                with communicator.timed():
                    communicator.broadcast(x)
                x = own_blocks.run(model_input, x)
                communicator.wait_for_blocks()
            if self._leaves_first_stage:
                step.sent = communicator.start_send(x.to(self._dtypes.get(0, x.dtype), copy=True))
                num_rows = len(model_input.metadata.logits_indices)
                step.received = communicator.start_receive((num_rows, self._width), returned_dtype)
        except Exception as error:
            raise self._workers.attribute_failure(error) from None
        return x

    def finish(self) -> Tensor | None:
        """Wait for the oldest step, and return its hidden states if they came from another stage."""
        step = self._in_flight[0]
        self._busy_seconds.update(self._workers.gather(step.calls))
        x = None
        try:
            with self._communicator.timed():  # every rank has done its part, so what is left is on its way
                if step.sent is not None and step.received is not None:
                    step.sent.wait()
                    x = step.received.wait().to(self._plan.root)
                wait_for_queued(self._plan.root)
        except Exception as error:
            raise self._workers.attribute_failure(error) from None
        # The pipeline queues a copy of `x`. It is held until the next step's wait for this stream, just above.
        self._last_finished = self._in_flight.popleft()
        return x

    def reset(self) -> None:
        """Finish any step that an interruption left without a second half, and count busy time afresh."""
        while self._in_flight:
            self.finish()
        self._busy_seconds.clear()

    def stats(self) -> list[StageStats]:
        """Report on the stages that other ranks run, or help to."""
        stats = []
        for index, stage in enumerate(self._plan.stages):
            ranks = self._stage_ranks(index)
            if stage.blocks and ranks[-1] > 0:
                name = f"blocks {stage.blocks[0]}-{stage.blocks[-1]} in rank {', '.join(map(str, ranks))}"
                stats.append(StageStats(name, str(stage.device), self._busy_seconds[ranks[-1]]))
        return stats

    def _stage_ranks(self, index: int) -> range:
        return range(index * self._tp_size, (index + 1) * self._tp_size)

    def _call_ranks(self, step: _InFlightStep, model_input: ModelInput, dtype: torch.dtype) -> torch.dtype:
        """Tell each rank the step, and the dtype of the activations to expect. Return that of the last stage's."""
        metadata = pack(model_input.metadata).tobytes()
        shapes = shapes_of(model_input.metadata)
        for index, stage in enumerate(self._plan.stages):
            ranks = self._stage_ranks(index)
            if stage.blocks:
                called = [rank for rank in ranks if rank > 0]
            elif index > 0 and self._leaves_first_stage:
                called = [ranks[0]]  # it only passes the activations on
            else:
                called = []
            for rank in called:
                step.calls[rank] = self._workers.rpc(rank, "step", metadata, shapes=shapes, dtype=dtype_name(dtype))
            dtype = self._dtypes.get(ranks[0], dtype)
        return dtype


class SendStage:
    """Starts a step round the ring. `own_blocks` is rank 0's part of a tensor-parallel first stage."""

    name = "send"

    def __init__(self, ring: Ring, device: torch.device, own_blocks: BlockStage | None) -> None:
        self.device = device
        self._ring = ring
        self._own_blocks = own_blocks

    def run(self, model_input: ModelInput, x: Tensor | None) -> Tensor:
        assert x is not None
        return self._ring.start(model_input, x, self._own_blocks)


class ReceiveStage:
    """Waits for a step to come back."""

    name = "receive"

    def __init__(self, ring: Ring, device: torch.device) -> None:
        self.device = device
        self._ring = ring

    def run(self, model_input: ModelInput, x: Tensor | None) -> Tensor:
        assert x is not None
        received = self._ring.finish()
        return x if received is None else received
