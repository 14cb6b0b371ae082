"""Loading and saving, with the imports done and the files in the page cache."""

import time
from typing import Any

import psutil
import tensorizer
import torch
from protocol import seconds, serve
from transformers import AutoModelForCausalLM

import litgen.generate.saving  # noqa: F401  # so that it counts among the bare imports
from litgen import LLM, SamplingParams
from litgen.cli.main import main
from litgen.ops.memory import peak_memory

PROMPT = list(range(16))


class Start:
    def __init__(self, model: str, threads: int, how: str = "litgen", **options: Any) -> None:
        torch.set_num_threads(threads)
        self.model, self.how, self.options = model, how, options

    def first_token(self, generate: bool = True) -> float:
        start = time.perf_counter()
        if self.how == "tensorizer":
            with tensorizer.TensorDeserializer(self.model, device="cpu", **self.options):
                return time.perf_counter() - start
        if self.how == "transformers":
            model = AutoModelForCausalLM.from_pretrained(self.model, **self.options)
            model.generate(torch.tensor([PROMPT]), max_new_tokens=1, do_sample=False)
            return time.perf_counter() - start
        with LLM(self.model, devices="cpu", max_batch_size=1, **self.options) as llm:
            return (
                time.perf_counter()
                - start
                + seconds(lambda: generate and llm.generate(PROMPT, SamplingParams(max_new_tokens=1)))
            )

    def save(self, flags: list[str]) -> int:
        """The peak memory above the bare imports."""
        bare = psutil.Process().memory_info().rss
        assert main(["save", self.model, "--overwrite", *flags]) == 0
        return peak_memory([])["cpu"] - bare


serve(Start)
