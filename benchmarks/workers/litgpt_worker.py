import time

import torch
from litgpt import LLM
from litgpt.generate.base import generate_fn
from protocol import serve


class LitGPT:
    def __init__(self, model: str, threads: int, precision: str) -> None:
        torch.set_num_threads(threads)
        llm = LLM.load(model, distribute=None)
        llm.distribute(accelerator="cpu", precision=precision)
        self.model = llm.model

    def _times(self, prompt: list[int], new_tokens: int) -> list[float]:
        """The start, and when each token arrived."""
        self.model.clear_kv_cache()
        self.model.max_seq_length = total = len(prompt) + new_tokens
        self.model.set_kv_cache(1, total, dtype=self.model.lm_head.weight.dtype)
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
