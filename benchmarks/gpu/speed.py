"""Time whole models of real shapes. On a card that cannot hold one, it has fewer layers, and the row says so."""

import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.gpu.models import Shape, write_config
from litgen import LLM
from litgen.generate import bench
from litgen.options import LLMOptions

_NEW_TOKENS = 128
_PROMPT_TOKENS = 4096
_BYTES_PER_WEIGHT = {None: 2.0, "int4": 0.65}
_SPARE_BYTES = 3 << 30  # for the cache and working memory


def decode(llm: LLM, streams: int = 1, **sampling: float) -> float:
    prompts = bench.random_prompts(streams, bench.DECODE_PROMPT_TOKENS, llm.config.vocab_size)
    return bench.time_decoding(llm, prompts, _NEW_TOKENS, **sampling).tokens_per_second


def prefill(llm: LLM) -> float:
    prompts = bench.random_prompts(1, _PROMPT_TOKENS, llm.config.vocab_size)
    return _PROMPT_TOKENS / bench.generation_seconds(llm, prompts, 1)


def _layers_that_fit(shape: Shape, quantize: str | None, free_bytes: int) -> int:
    for num_layers in range(shape.num_hidden_layers, 1, -1):
        if shape.with_layers(num_layers).num_weights() * _BYTES_PER_WEIGHT[quantize] + _SPARE_BYTES <= 0.9 * free_bytes:
            return num_layers
    return 1


def measure(shape: Shape, rate: Callable[[LLM], float], *, target: int, quantize: str | None = None) -> str:
    """Report the median of three runs on the first card, after a warm-up, beside the target for an H100."""
    free_bytes, _ = torch.cuda.mem_get_info(0)
    num_layers = _layers_that_fit(shape, quantize, free_bytes)
    options = {"devices": "cuda:0", "quantize": quantize, "max_seq_length": 2 * _PROMPT_TOKENS, **bench.PLAIN}
    with tempfile.TemporaryDirectory() as folder:
        write_config(Path(folder), shape.with_layers(num_layers))
        with bench.random_llm(folder, LLMOptions.from_dict(options)) as llm:
            rate(llm)
            median = statistics.median(rate(llm) for _ in range(3))
    if num_layers < shape.num_hidden_layers:
        return f"{median:,.0f} tokens/s with only {num_layers} of {shape.num_hidden_layers} layers"
    return f"{median:,.0f} tokens/s (the target on an H100 is {target:,})"
