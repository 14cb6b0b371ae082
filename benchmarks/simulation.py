"""The real scheduler, pipeline and sampler, over stages that only sleep. It shows how busy they can be kept."""

import time
from dataclasses import dataclass

import torch

from litgen.engine.engine import run_step
from litgen.engine.pipeline import OverlappedPipeline
from litgen.engine.request import Request
from litgen.engine.sampler import Sampler
from litgen.engine.scheduler import Limits, Scheduler
from litgen.engine.step import Step

STAGE_SECONDS, HEAD_SECONDS = 0.010, 0.002


@dataclass
class SleepingStage:
    seconds: float
    name: str = "simulated"
    device = torch.device("cpu")

    def run(self, step: Step, x: object) -> torch.Tensor:
        time.sleep(self.seconds)
        return torch.zeros(len(step.scored_rows), 8)


def least_busy_share(stages: int, streams: int = 32, new_tokens: int = 64) -> float:
    """The busy share of the idlest stage over a whole job, with the filling and draining of the pipeline."""
    scheduler = Scheduler(Limits(pages=1024, sequences=streams, step_tokens=2048, micro_batches=stages))
    pipeline = OverlappedPipeline([*(SleepingStage(STAGE_SECONDS) for _ in range(stages)), SleepingStage(HEAD_SECONDS)])
    requests = [Request([stream] * 16, 16 + new_tokens) for stream in range(streams)]
    scheduler.waiting.extend(requests)
    start, sampler = time.perf_counter(), Sampler(8, "float32")
    while not all(request.done for request in requests):
        run_step(scheduler, pipeline, sampler)
    elapsed = time.perf_counter() - start
    pipeline.close()
    return min(pipeline.busy_seconds[:stages]) / elapsed
