"""OpenVINO GenAI's continuous batching, with its default precisions for this CPU."""

from itertools import count

import numpy as np
import openvino
import openvino_genai as genai
from protocol import SteppedEngine, serve


class OpenVino(SteppedEngine):
    def __init__(self, model: str, threads: int, batched_tokens: int) -> None:
        scheduler = genai.SchedulerConfig()
        scheduler.cache_size = 1  # GB
        scheduler.enable_prefix_caching = False
        scheduler.max_num_batched_tokens = batched_tokens
        self.pipeline = genai.ContinuousBatchingPipeline(model, scheduler, "CPU", {"INFERENCE_NUM_THREADS": threads})
        self.request_ids = count()

    def submit(self, prompts: list[list[int]], new_tokens: int) -> None:
        config = genai.GenerationConfig(max_new_tokens=new_tokens, ignore_eos=True, do_sample=False)
        tensors = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in prompts]
        self.handles = [self.pipeline.add_request(next(self.request_ids), tensor, config) for tensor in tensors]
        self.counts = [0] * len(prompts)

    def step(self) -> list[int]:
        assert self.pipeline.has_non_finished_requests()
        self.pipeline.step()
        for index, handle in enumerate(self.handles):
            while handle.can_read():
                self.counts[index] += sum(len(output.generated_ids) for output in handle.read().values())
        return self.counts


serve(OpenVino)
