"""The real engine, pipeline and sampler, over stages that only sleep. It shows how busy they can be kept."""

import time
from dataclasses import dataclass
from types import SimpleNamespace

import torch

from litgen.engine.config import SchedulerConfig
from litgen.engine.engine import Engine
from litgen.engine.request import Request
from litgen.executor.base import Capabilities
from litgen.executor.io import ModelInput
from litgen.executor.pipeline import Pipeline
from litgen.executor.sampler import Sampler, SamplerOutput

STAGE_SECONDS = 0.010
HEAD_SECONDS = 0.002
VOCAB_SIZE = 8
MAX_BATCH_TOKENS = 2048


@dataclass
class SleepingStage:
    seconds: float
    sampler: Sampler | None = None
    name: str = "simulated"
    device = torch.device("cpu")

    def run(self, model_input: ModelInput, x: object) -> torch.Tensor | SamplerOutput:
        time.sleep(self.seconds)
        logits = torch.zeros(len(model_input.metadata.logits_indices), VOCAB_SIZE)
        return logits if self.sampler is None else self.sampler(logits, model_input.sampling)


def least_busy_share(stages: int, streams: int = 32, new_tokens: int = 64) -> float:
    """Return the busy share of the idlest stage over a whole job, with the filling and draining of the pipeline."""
    blocks = [SleepingStage(STAGE_SECONDS) for _ in range(stages)]
    pipeline = Pipeline([*blocks, SleepingStage(HEAD_SECONDS, Sampler(VOCAB_SIZE))], threads=True)
    executor = SimpleNamespace(
        model=SimpleNamespace(module=torch.nn.Identity()),
        capabilities=Capabilities(max_batch_tokens=MAX_BATCH_TOKENS, num_micro_batches=stages),
        submit=pipeline.submit,
        collect=pipeline.collect,
        rebuild_if_changed=lambda thorough: False,
    )
    engine = Engine(
        executor, SchedulerConfig(num_pages=1024, max_batch_size=streams, max_batch_tokens=MAX_BATCH_TOKENS)
    )
    requests = [Request([stream] * 16, 16 + new_tokens) for stream in range(streams)]
    start = time.perf_counter()
    engine.submit(requests)
    engine.run_until(lambda: all(request.done for request in requests))
    elapsed = time.perf_counter() - start
    pipeline.close()
    return min(stage.busy_seconds for stage in pipeline.stats()[:stages]) / elapsed
