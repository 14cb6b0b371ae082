"""Time an `LLM` through the calls that its users make."""

import random
import tempfile
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
import torch

from litgen.checkpoints.dtypes import stored_dtype
from litgen.checkpoints.quant_config import scheme_of
from litgen.errors import LitgenError
from litgen.generate.llm import LLM
from litgen.loader.resolve import ResolvedModel, build_model
from litgen.model import GPT
from litgen.model.decoder import Decoder
from litgen.model.presets import PRESETS
from litgen.options import LLMOptions, SamplingParams
from litgen.source import as_source
from litgen.text.tokenizer import Tokenizer

# Both would flatter: a prompt that is timed twice would be reused, and small or random models repeat themselves.
PLAIN = {"prefix_cache": False, "speculate": False}
DECODE_PROMPT_TOKENS = 16
# A stop string that never occurs takes the place of any that the checkpoint has.
_TIMED: dict[str, Any] = {"temperature": 0, "stop": "\0\1\0"}


def write_number_tokenizer(folder: str | Path, size: int) -> None:
    """A tokenizer that spells each id as its number."""
    numbers = tokenizers.models.WordLevel({str(token): token for token in range(size)}, "0")
    tokenizers.Tokenizer(numbers).save(f"{folder}/tokenizer.json")


def random_llm(name: str, options: LLMOptions) -> LLM:
    """Open a preset's or a checkpoint's shape with random weights."""
    if name in PRESETS and not Path(name).exists():
        with torch.device("meta"):
            model: Decoder = GPT.from_name(name).bfloat16()
    else:
        source = as_source(name, options.load)
        if scheme_of(source) is not None:
            raise LitgenError("Random weights cannot stand for a quantised checkpoint. Use --quantize on the original.")
        model = build_model(source)
        model.module.to(stored_dtype(source)).eval()
    llm = LLM.__new__(LLM)
    with warnings.catch_warnings(), tempfile.TemporaryDirectory() as folder:
        warnings.filterwarnings("ignore", ".*random weights")
        write_number_tokenizer(folder, model.config.vocab_size)
        llm._open(ResolvedModel(model, None, options), Tokenizer(folder))
    return llm


def random_prompts(count: int, length: int, vocabulary: int) -> list[list[int]]:
    draw = random.Random(length)
    return [[draw.randrange(vocabulary) for _ in range(length)] for _ in range(count)]


def generation_seconds(llm: LLM, prompts: list[list[int]], new_tokens: int, **sampling: Any) -> float:
    params = SamplingParams(**_TIMED | sampling, max_new_tokens=new_tokens, ignore_eos=True)
    start = time.perf_counter()
    completions = llm.generate(prompts, params)
    seconds = time.perf_counter() - start
    if any(len(completion.token_ids) != new_tokens for completion in completions):
        raise _too_short(llm)
    return seconds


class Decoding(NamedTuple):
    tokens_per_second: float  # over all streams
    busy: list[float]  # each stage's share of the time


def time_decoding(
    llm: LLM, prompts: list[list[int]], new_tokens: int, adapters: Sequence[str | None] = (None,), **sampling: Any
) -> Decoding:
    """Timed from the moment that the last stream has its first token. The others run on, so the batch stays full."""
    params = SamplingParams(**_TIMED | sampling, max_new_tokens=llm.max_seq_length, ignore_eos=True)
    generations = [
        llm.start(prompt, replace(params, adapter=name))[0] for prompt, name in zip(prompts, cycle(adapters))
    ]

    def reach(tokens: int) -> tuple[float, int, list[float]]:
        generations[-1].wait_for_tokens(tokens)
        busy_seconds = [stage.busy_seconds for stage in llm.stats().stages]
        return time.perf_counter(), sum(generation.token_count for generation in generations), busy_seconds

    try:
        (start, before, busy_before), (end, after, busy_after) = reach(1), reach(1 + new_tokens)
        if generations[-1].token_count <= new_tokens:
            generations[-1].result()  # raises the cause, if it failed
            raise _too_short(llm)
    finally:
        for generation in generations:
            generation.cancel()
    busy = [(later - sooner) / (end - start) for sooner, later in zip(busy_before, busy_after, strict=True)]
    return Decoding((after - before) / (end - start), busy)


def _too_short(llm: LLM) -> LitgenError:
    return LitgenError(f"The context of {llm.max_seq_length} tokens is too short for this measurement.")


@dataclass
class Speed:
    decode_tokens_per_second: float
    decode_bytes_per_second: float
    prefill_tokens_per_second: float
    streams_tokens_per_second: float
    stages: list[dict[str, Any]]  # each with its device and its busy share while the many streams ran


def measure(llm: LLM, prompt_tokens: int, new_tokens: int, streams: int, repeats: int) -> Speed:
    """Medians of `repeats` runs, after one that is not counted."""

    def median(run: Callable[[], Any]) -> Any:
        return sorted([run() for _ in range(repeats + 1)][1:])[repeats // 2]

    vocabulary = llm.config.vocab_size
    short = random_prompts(streams, DECODE_PROMPT_TOKENS, vocabulary)
    long = random_prompts(1, prompt_tokens, vocabulary)
    prefill = prompt_tokens / median(lambda: generation_seconds(llm, long, 1))
    decode = median(lambda: time_decoding(llm, short[:1], new_tokens)).tokens_per_second
    together = median(lambda: time_decoding(llm, short, new_tokens))
    stages = [
        {"name": stage.name, "device": stage.device, "busy": busy}
        for stage, busy in zip(llm.stats().stages, together.busy, strict=True)
    ]
    return Speed(decode, decode * llm.plan.token_bytes, prefill, together.tokens_per_second, stages)
