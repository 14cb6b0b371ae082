"""Time an `LLM` through the calls that its users make."""

import random
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle
from pathlib import Path
from typing import NamedTuple, TypedDict, Unpack

import tokenizers
import torch

from litgen.checkpoints.dtypes import stored_dtype
from litgen.checkpoints.gguf.tensors import is_quantised
from litgen.checkpoints.quant_config import scheme_of
from litgen.errors import LitgenError
from litgen.generate.completion import Generation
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
_TIMED = SamplingParams(temperature=0, stop="\0\1\0", ignore_eos=True)


class TimedSampling(TypedDict, total=False):
    """The options of `SamplingParams` that a measurement may set. By default it is greedy."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    seed: int
    logprobs: int
    prompt_logprobs: int
    json_schema: str | Mapping[str, object]


def write_number_tokenizer(folder: str | Path, size: int) -> None:
    """Write a tokenizer that spells each id as its number."""
    numbers = tokenizers.models.WordLevel({str(token): token for token in range(size)}, "0")
    tokenizers.Tokenizer(numbers).save(f"{folder}/tokenizer.json")


def random_llm(name: str, options: LLMOptions) -> LLM:
    """Open a preset's or a checkpoint's shape with random weights."""
    if name in PRESETS and not Path(name).exists():
        with torch.device("meta"):
            model: Decoder = GPT.from_name(name).bfloat16()
    else:
        source = as_source(name, options.load)
        if scheme_of(source) is not None or (source.gguf is not None and is_quantised(source.gguf)):
            raise LitgenError("Random weights cannot stand for a quantised checkpoint. Use --quantize on the original.")
        model = build_model(source)
        model.module.to(stored_dtype(source)).eval()
    llm = LLM.__new__(LLM)
    with warnings.catch_warnings(), tempfile.TemporaryDirectory() as folder:
        warnings.filterwarnings("ignore", ".*random weights")
        write_number_tokenizer(folder, model.config.vocab_size)
        llm._open(ResolvedModel(model, None, options), Tokenizer(folder))
    return llm


def random_prompts(count: int, length: int, vocab_size: int) -> list[list[int]]:
    """Draw prompts of random tokens, which are the same for the same arguments."""
    draw = random.Random(length)
    return [[draw.randrange(vocab_size) for _ in range(length)] for _ in range(count)]


def generation_seconds(llm: LLM, prompts: list[list[int]], new_tokens: int, **sampling: Unpack[TimedSampling]) -> float:
    """Time one call of `generate`, from its prompts to its last token."""
    params = replace(_TIMED, max_new_tokens=new_tokens, **sampling)
    start = time.perf_counter()
    completions = llm.generate(prompts, params)
    seconds = time.perf_counter() - start
    if any(len(completion.token_ids) != new_tokens for completion in completions):
        raise _too_short(llm)
    return seconds


class Decoding(NamedTuple):
    tokens_per_second: float  # over all streams
    busy: list[float]  # each stage's share of the time


class _Progress(NamedTuple):
    time: float
    num_tokens: int
    busy_seconds: list[float]  # of each stage


def _run_until(llm: LLM, generations: list[Generation], num_tokens: int) -> _Progress:
    """Generate until the last stream has this many tokens."""
    generations[-1].wait_for_tokens(num_tokens)
    return _Progress(
        time=time.perf_counter(),
        num_tokens=sum(generation.token_count for generation in generations),
        busy_seconds=[stage.busy_seconds for stage in llm.stats().stages],
    )


def time_decoding(
    llm: LLM,
    prompts: list[list[int]],
    new_tokens: int,
    *,
    adapters: Sequence[str | None] = (None,),
    **sampling: Unpack[TimedSampling],
) -> Decoding:
    """Time `new_tokens` steps, from the last stream's first token. The others run on, so the batch stays full."""
    params = replace(_TIMED, max_new_tokens=llm.max_seq_length, **sampling)
    generations = []
    for prompt, adapter in zip(prompts, cycle(adapters)):
        generations += llm.start(prompt, replace(params, adapter=adapter))
    try:
        start = _run_until(llm, generations, 1)
        end = _run_until(llm, generations, 1 + new_tokens)
        if generations[-1].token_count <= new_tokens:
            generations[-1].result()  # raises the cause, if it failed
            raise _too_short(llm)
    finally:
        for generation in generations:
            generation.cancel()
    seconds = end.time - start.time
    busy = [(after - before) / seconds for before, after in zip(start.busy_seconds, end.busy_seconds, strict=True)]
    return Decoding((end.num_tokens - start.num_tokens) / seconds, busy)


def _too_short(llm: LLM) -> LitgenError:
    return LitgenError(f"The context of {llm.max_seq_length} tokens is too short for this measurement.")


class StageLoad(TypedDict):
    name: str
    device: str
    busy: float  # its share of the time while the many streams ran


@dataclass(frozen=True, kw_only=True)
class Speed:
    decode_tokens_per_second: float
    decode_bytes_per_second: float
    prefill_tokens_per_second: float
    streams_tokens_per_second: float
    stages: list[StageLoad]


def _median[Figure: (float, "Decoding")](run: Callable[[], Figure], repeats: int) -> Figure:
    run()  # warms up
    return sorted(run() for _ in range(repeats))[repeats // 2]


def measure(llm: LLM, *, prompt_tokens: int, new_tokens: int, streams: int, repeats: int) -> Speed:
    """Time prefill, one stream and many streams. Each figure is the median of `repeats` runs."""
    short_prompts = random_prompts(streams, DECODE_PROMPT_TOKENS, llm.config.vocab_size)
    long_prompt = random_prompts(1, prompt_tokens, llm.config.vocab_size)
    prefill_seconds = _median(lambda: generation_seconds(llm, long_prompt, 1), repeats)
    alone = _median(lambda: time_decoding(llm, short_prompts[:1], new_tokens), repeats)
    together = _median(lambda: time_decoding(llm, short_prompts, new_tokens), repeats)
    stages = [
        StageLoad(name=stage.name, device=stage.device, busy=busy)
        for stage, busy in zip(llm.stats().stages, together.busy, strict=True)
    ]
    return Speed(
        decode_tokens_per_second=alone.tokens_per_second,
        decode_bytes_per_second=alone.tokens_per_second * llm.plan.token_bytes,
        prefill_tokens_per_second=prompt_tokens / prefill_seconds,
        streams_tokens_per_second=together.tokens_per_second,
        stages=stages,
    )
