"""Generation script that partitions layers across devices and streams a completion.

The prompt and its completion go to stdout. The placement, timings and memory go to stderr.
"""

import json
import sys
import time
from dataclasses import asdict, dataclass
from typing import Any, Literal

from litgen.cli.common import open_llm, open_text, say, uses_template
from litgen.errors import LitgenError
from litgen.options import LLM_OPTIONS, SamplingParams, pick

_MAX_STDIN_CHARACTERS = 1 << 26


@dataclass(frozen=True)
class PromptOptions:
    """What to generate from.

    Args:
        prompt: The text to continue or answer. A lone - reads it from stdin.
        sys_prompt: A system message to put before it.
        prompt_style: chat applies the checkpoint's template, raw does not, and auto does if there is one.
        json: Print each completion as a line of JSON.
    """

    prompt: str = "What food do llamas eat?"
    sys_prompt: str | None = None
    prompt_style: Literal["auto", "chat", "raw"] = "auto"
    json: bool = False

    def __post_init__(self) -> None:
        if self.prompt is None:
            raise LitgenError("prompt has no value. In a run file, text that starts with # needs quotes.")


OPTIONS = (PromptOptions, SamplingParams, *LLM_OPTIONS)
DEFAULTS = {"max_new_tokens": 50, "top_k": 50, "top_p": 1.0, "temperature": 0.8, "seed": 1234}


def _read_stdin() -> str:
    try:
        with open(sys.stdin.fileno(), encoding="utf-8-sig", closefd=False) as stdin:
            text = stdin.read(_MAX_STDIN_CHARACTERS + 1)
    except UnicodeDecodeError as error:
        raise LitgenError(f"The prompt on stdin is not UTF-8 text ({error.reason} at byte {error.start}).") from None
    if len(text) > _MAX_STDIN_CHARACTERS:
        raise LitgenError(f"The prompt on stdin is longer than the limit of {_MAX_STDIN_CHARACTERS} characters.")
    return text.removesuffix("\n")


def run(values: dict[str, Any]) -> None:
    from litgen.text.template import conversation

    params = pick(SamplingParams, values)
    if not values["json"] and (params.logprobs is not None or params.prompt_logprobs is not None):
        raise LitgenError("Log-probabilities are printed only with --json.")
    text = _read_stdin() if values["prompt"] == "-" else values["prompt"]
    source, tokenizer = open_text(values)
    styled = uses_template(values, tokenizer)
    if not styled and values["chat_template"] is not None:
        raise LitgenError("chat_template has no effect with --prompt_style raw.")
    values["max_batch_size"] = min(values["max_batch_size"], params.num_samples)  # no cache for sequences never run

    with open_llm(values, source, tokenizer) as llm:
        from litgen.ops.memory import peak_memory

        start = time.perf_counter()
        generations = llm.start(conversation(text, values["sys_prompt"]) if styled else text, params)
        generations[0].wait_for_tokens(1)
        first, early = time.perf_counter(), sum(generation.token_count for generation in generations)
        for generation in generations:
            if values["json"]:
                print(json.dumps(asdict(generation.result()), ensure_ascii=False), flush=True)
                continue
            print(text, end="\n" if styled else "", flush=True)
            for piece in generation:
                print(piece, end="", flush=True)
            print(flush=True)
        tokens, seconds = sum(generation.token_count for generation in generations), time.perf_counter() - first
        rate = f", then {(tokens - early) / seconds:.1f} tokens/s" if tokens > early else ""
        say(f"{tokens} tokens: the first after {first - start:.2f} s{rate}")
        peaks = peak_memory([llm.plan.root, *llm.plan.block_devices])
        say("Peak memory: " + ", ".join(f"{size / 2**30:.2f} GiB on {device}" for device, size in peaks.items()))
