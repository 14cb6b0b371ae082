import time
from typing import Any

import numpy as np
import torch
from protocol import mean_seconds, seconds, serve
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast


class Clock:
    """A streamer that notes when the prompt and each token arrive."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, _: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


class Transformers:
    def __init__(
        self, model: str, threads: int, dtype: str, batch_size: int = 32, random: bool = False, adapter: str = ""
    ) -> None:
        torch.set_num_threads(threads)
        self.batch_size, self.folder = batch_size, model
        self.tokenizer = None
        if random:
            self.model = AutoModelForCausalLM.from_config(
                AutoConfig.from_pretrained(model), dtype=getattr(torch, dtype)
            ).eval()
        else:
            self.model = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
        self.model.generation_config.eos_token_id = None
        if adapter:
            from peft import PeftModel

            self.model = PeftModel.from_pretrained(self.model, adapter)

    def _generate(self, prompts: list[list[int]], new_tokens: int, clock: Clock | None = None) -> None:
        width = max(map(len, prompts))
        ids = torch.tensor([[0] * (width - len(prompt)) + prompt for prompt in prompts])
        mask = torch.tensor([[0] * (width - len(prompt)) + [1] * len(prompt) for prompt in prompts])
        out = self.model.generate(ids, attention_mask=mask, max_new_tokens=new_tokens, do_sample=False, streamer=clock)
        assert out.shape[1] == width + new_tokens

    def sample(
        self, prompts: list[list[int]], new_tokens: int, logprobs: int = 0, stop: Any = None, **sampling: Any
    ) -> float:
        if stop:
            self.tokenizer = self.tokenizer or PreTrainedTokenizerFast(tokenizer_file=f"{self.folder}/tokenizer.json")
            sampling |= {"stop_strings": stop, "tokenizer": self.tokenizer}
        options = {"do_sample": sampling["temperature"] > 0, "top_k": 0, "output_logits": bool(logprobs), **sampling}
        ids, start = torch.tensor(prompts), time.perf_counter()
        out = self.model.generate(ids, max_new_tokens=new_tokens, return_dict_in_generate=True, **options)
        for logits in out.logits or ():
            logits.log_softmax(-1).topk(logprobs)
        return (out.sequences.numel() - ids.numel()) / (time.perf_counter() - start)

    def forward(self, rows: list[list[int]], cached: bool, gradients: bool) -> float:
        ids = torch.tensor(rows)
        with torch.set_grad_enabled(gradients):
            if not cached:
                return mean_seconds(lambda: self.model(ids, use_cache=False))
            cache = self.model(ids).past_key_values
            return mean_seconds(lambda: self.model(ids[:, :1], past_key_values=cache))

    @torch.no_grad()
    def save_logits(self, texts: list[list[int]], path: str) -> None:
        np.save(path, torch.cat([self.model(torch.tensor([text])).logits[0] for text in texts]).float().numpy())

    def decode(self, prompts: list[list[int]], new_tokens: int) -> float:
        clock = Clock()
        self._generate(prompts, new_tokens + 1, clock)
        return len(prompts) * new_tokens / (clock.times[-1] - clock.times[1])

    def complete(self, prompts: list[list[int]], new_tokens: int) -> float:
        ordered = sorted(prompts, key=len)
        batches = [ordered[i : i + self.batch_size] for i in range(0, len(ordered), self.batch_size)]
        return seconds(lambda: [self._generate(batch, new_tokens) for batch in batches])


serve(Transformers)
