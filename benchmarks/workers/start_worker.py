"""Loading and saving, with the imports done and the files in the page cache."""

import time
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import tensorizer
import torch
from protocol import serve
from transformers import AutoModelForCausalLM

import litgen.generate.saving  # noqa: F401  # so that it counts among the bare imports
from litgen import LLM, SamplingParams, Tokenizer
from litgen.cli.main import main
from litgen.ops.memory import peak_memory

PROMPT = list(range(16))


class Start:
    def __init__(self, model: str, threads: int, how: str = "litgen", **options: Any) -> None:
        torch.set_num_threads(threads)
        self.model, self.how, self.options = model, how, options

    def first_token(self) -> float:
        start = time.perf_counter()
        if self.how == "transformers":
            model = AutoModelForCausalLM.from_pretrained(self.model, **self.options)
            model.generate(torch.tensor([PROMPT]), max_new_tokens=1, do_sample=False)
            return time.perf_counter() - start
        with LLM(self.model, devices="cpu", max_batch_size=1, **self.options) as llm:
            llm.generate(PROMPT, SamplingParams(max_new_tokens=1))
            return time.perf_counter() - start

    def load(self) -> float:
        """The weights alone, since tensorizer reads no tokenizer."""
        if self.how == "tensorizer":
            key = self.options.get("key_file")
            key = key and tensorizer.DecryptionParams.from_key(Path(key).read_bytes())
            opener = partial(
                tensorizer.TensorDeserializer, f"{self.model}/model-rank-00.tensors", "cpu", encryption=key
            )
        else:
            opener = partial(LLM, self.model, devices="cpu", tokenizer=Tokenizer(self.model), **self.options)
        start = time.perf_counter()
        with opener():
            return time.perf_counter() - start

    def save(self, flags: list[str]) -> int:
        """The peak memory above the bare imports."""
        bare = psutil.Process().memory_info().rss
        assert main(["save", self.model, "--overwrite", *flags]) == 0
        return peak_memory([])["cpu"] - bare


serve(Start)
