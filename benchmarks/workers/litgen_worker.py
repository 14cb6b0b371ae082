import os
import time
from functools import cached_property
from typing import Any

import numpy as np
import psutil
import torch
from protocol import mean_seconds, serve

import litgen.ops.cpu  # noqa: F401  # so that it counts among the bare imports
from litgen import LLM, SamplingParams, sequential
from litgen.generate import bench
from litgen.model.kv_pools import find_mixers
from litgen.model.weights import base_weights
from litgen.ops.batch import PAGE_SIZE
from litgen.ops.memory import peak_memory
from litgen.options import LLMOptions
from litgen.planner.memory_estimate import process_bytes


class Litgen:
    def __init__(self, model: str, threads: int, sampling: dict[str, Any] | None = None, **options: Any) -> None:
        torch.set_num_threads(threads)
        self.bare = psutil.Process().memory_info().rss
        pinned = options.pop("pinned", False)
        is_random = options.pop("random", False)
        options = {"devices": "cpu", **bench.PLAIN, **options}
        self.llm = bench.random_llm(model, LLMOptions.from_dict(options)) if is_random else LLM(model, **options)
        self.sampling = sampling or {}
        self.workers = getattr(self.llm._engine.executor, "workers", None)

        if pinned:
            ranks = [os.getpid(), *(self.workers.launcher.process_ids if self.workers else ())]
            for rank, core in zip(ranks, sorted(os.sched_getaffinity(0)), strict=False):
                for thread in psutil.Process(rank).threads():
                    os.sched_setaffinity(thread.id, {core})

    def second_rank_memory(self, tokens: int) -> list[int]:
        """Its peak above the bare imports, and its weights with the cache of so many tokens."""
        stage = self.llm.plan.stages[1]
        peak = self.workers.gather(self.workers.rpc_all("peak_memory"))[1]["cpu"]
        return [peak - self.bare, stage.weight_bytes + stage.cache_bytes * tokens // self.llm.max_seq_length]

    def decode(self, prompts: list[list[int]], new_tokens: int) -> float:
        return bench.time_decoding(self.llm, prompts, new_tokens, **self.sampling).tokens_per_second

    def sample(self, prompts: list[list[int]], new_tokens: int, **sampling: Any) -> float:
        params, start = SamplingParams(max_new_tokens=new_tokens, **sampling), time.perf_counter()
        return sum(len(done.token_ids) for done in self.llm.generate(prompts, params)) / (time.perf_counter() - start)

    def forward(self, rows: list[list[int]], cached: bool, gradients: bool) -> float:
        """The seconds of `model(x)`; if `cached`, for one token after those."""
        model, ids = self.module, torch.tensor(rows)
        with torch.set_grad_enabled(gradients):
            if not cached:
                return mean_seconds(lambda: model(ids))
            model(ids, torch.arange(ids.shape[1]))
            return mean_seconds(lambda: model(ids[:, :1], torch.tensor([ids.shape[1]])))

    @cached_property
    def module(self) -> torch.nn.Module:
        model = self.llm.model
        self.llm.close()
        return sequential(model, "cpu", 1024, 2)

    def complete(self, prompts: list[list[int]], new_tokens: int) -> float:
        return bench.generation_seconds(self.llm, prompts, new_tokens)

    def answer(self, text: str, most: int) -> tuple[list[int], list[int]]:
        completion = self.llm.chat(
            [{"role": "user", "content": text}], SamplingParams(temperature=0, max_new_tokens=most)
        )
        return completion[0].prompt_token_ids, completion[0].token_ids

    @torch.no_grad()
    def save_logits(self, texts: list[list[int]], path: str) -> None:
        np.save(path, torch.cat([self.llm.model(torch.tensor([text]))[0] for text in texts]).float().numpy())

    def memory(self, tokens: int) -> dict[str, int]:
        config = self.llm.model.config
        mixers = find_mixers(self.llm.model.blocks)
        page_bytes = sum(buffer[0].nbytes for mixer in mixers for buffer in mixer.kv_cache.buffers())
        return {
            "peak": peak_memory([])["cpu"] - self.bare,
            "weights": sum(weight.nbytes for weight in base_weights(self.llm.model).values()),
            "planned": process_bytes(config) + sum(s.weight_bytes + s.working_bytes for s in self.llm.plan.stages),
            "cache": tokens * page_bytes // PAGE_SIZE,
        }

    def bytes_per_token(self) -> int:
        return self.llm.plan.token_bytes


serve(Litgen)
