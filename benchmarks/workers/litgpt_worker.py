import time
from functools import cached_property
from typing import Any

import torch
from litgpt import LLM
from litgpt.generate.base import generate_fn
from protocol import mean_seconds, serve


class LitGPT:
    def __init__(self, model: str, threads: int, precision: str) -> None:
        torch.set_num_threads(threads)
        self.folder, self.precision = model, precision

    @cached_property
    def model(self) -> Any:
        llm = LLM.load(self.folder, distribute=None)
        llm.distribute(accelerator="cpu", precision=self.precision)
        return llm.model

    def first_token(self) -> float:
        start = time.perf_counter()
        end = self._times(list(range(16)), 1)[-1]
        del self.model
        return end - start

    def _make_cache(self, length: int) -> None:
        self.model.clear_kv_cache()
        self.model.max_seq_length = length
        self.model.set_kv_cache(1, length, dtype=self.model.lm_head.weight.dtype)

    def forward(self, rows: list[list[int]], cached: bool, gradients: bool) -> float:
        ids = torch.tensor(rows)
        self._make_cache(ids.shape[1] + 1)
        with torch.set_grad_enabled(gradients):
            if not cached:
                return mean_seconds(lambda: self.model(ids))
            self.model(ids, torch.arange(ids.shape[1]))
            return mean_seconds(lambda: self.model(ids[:, :1], torch.tensor([ids.shape[1]])))

    def _times(self, prompt: list[int], new_tokens: int) -> list[float]:
        """The start, and when each token arrived."""
        self._make_cache(total := len(prompt) + new_tokens)
        start = time.perf_counter()
        tokens = generate_fn(
            self.model, torch.tensor(prompt), total, temperature=0, include_prompt=False, include_eos=True
        )
        return [start, *(time.perf_counter() for _ in tokens)]

    def decode(self, prompts: list[list[int]], new_tokens: int) -> float:
        times = self._times(*prompts, new_tokens + 1)
        return new_tokens / (times[-1] - times[1])

    def complete(self, prompts: list[list[int]], new_tokens: int) -> float:
        times = self._times(*prompts, new_tokens)
        return times[-1] - times[0]


serve(LitGPT)
