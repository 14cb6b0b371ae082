"""The real scheduler, pipeline and sampler, over stages that only sleep. It shows how busy they can be kept."""

import time
from dataclasses import dataclass

import torch

from litgen.engine.engine import run_step
from litgen.engine.request import Request
from litgen.engine.scheduled import Step
from litgen.engine.scheduler import Limits, Scheduler
from litgen.executor.pipeline import Pipeline
from litgen.executor.sampler import Sampler

STAGE_SECONDS, HEAD_SECONDS = 0.010, 0.002


@dataclass
class SleepingStage:
    seconds: float
    sampler: Sampler | None = None
    name: str = "simulated"
    device = torch.device("cpu")

    def run(self, step: Step, x: object) -> torch.Tensor:
        time.sleep(self.seconds)
        logits = torch.zeros(len(step.layout.logits_indices), 8)
        return logits if self.sampler is None else self.sampler.pick(step, logits)


def least_busy_share(stages: int, streams: int = 32, new_tokens: int = 64) -> float:
    """The busy share of the idlest stage over a whole job, with the filling and draining of the pipeline."""
    scheduler = Scheduler(Limits(pages=1024, sequences=streams, step_tokens=2048, micro_batches=stages))
    sampler = Sampler(8, "float32")
    blocks = [SleepingStage(STAGE_SECONDS) for _ in range(stages)]
    pipeline = Pipeline([*blocks, SleepingStage(HEAD_SECONDS, sampler)], threads=True)
    requests = [Request([stream] * 16, 16 + new_tokens) for stream in range(streams)]
    scheduler.waiting.extend(requests)
    start = time.perf_counter()
    while not all(request.done for request in requests):
        run_step(scheduler, pipeline, sampler)
    elapsed = time.perf_counter() - start
    pipeline.close()
    return min(pipeline.busy_seconds[:stages]) / elapsed
