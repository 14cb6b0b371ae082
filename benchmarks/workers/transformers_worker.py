import time

import torch
from protocol import seconds, serve
from transformers import AutoConfig, AutoModelForCausalLM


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
        self.batch_size = batch_size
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

    def decode(self, prompts: list[list[int]], new_tokens: int) -> float:
        clock = Clock()
        self._generate(prompts, new_tokens + 1, clock)
        return len(prompts) * new_tokens / (clock.times[-1] - clock.times[1])

    def complete(self, prompts: list[list[int]], new_tokens: int) -> float:
        ordered = sorted(prompts, key=len)
        batches = [ordered[i : i + self.batch_size] for i in range(0, len(ordered), self.batch_size)]
        return seconds(lambda: [self._generate(batch, new_tokens) for batch in batches])


serve(Transformers)
