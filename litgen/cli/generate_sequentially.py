"""Generation script that partitions layers across devices and streams a completion.

The prompt and its completion go to stdout. The placement, timings and memory go to stderr.
"""

import sys
import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

from litgen.cli.common import (
    check_adapter_is_loaded,
    check_logprobs_are_printed,
    completion_json,
    log,
    open_llm,
    open_text,
    uses_template,
)
from litgen.errors import LitgenError
from litgen.options import LLMOptions, SamplingParams

if TYPE_CHECKING:
    from litgen.generate.completion import Generation

DEFAULTS = {"max_new_tokens": 50, "top_k": 50, "top_p": 1.0, "temperature": 0.8, "seed": 1234}  # LitGPT's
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


def run(checkpoint: str, *, options: PromptOptions, params: SamplingParams, llm_options: LLMOptions) -> None:
    from litgen.text.template import conversation

    check_logprobs_are_printed(params, as_json=options.json)
    check_adapter_is_loaded(params, llm_options)
    text = _read_stdin() if options.prompt == "-" else options.prompt
    source, tokenizer = open_text(checkpoint, llm_options)
    is_chat = uses_template(tokenizer, options.prompt_style, options.sys_prompt)
    if not is_chat and llm_options.text.chat_template is not None:
        raise LitgenError("chat_template has no effect with --prompt_style raw.")

    max_batch_size = min(llm_options.context.max_batch_size, params.num_samples)  # no cache for sequences never run
    llm_options = replace(llm_options, context=replace(llm_options.context, max_batch_size=max_batch_size))
    with open_llm(source, tokenizer, llm_options) as llm:
        start_time = time.perf_counter()
        if is_chat:
            generations = llm.start(conversation(text, options.sys_prompt), params)
            echo = text + "\n"
        else:
            generations = llm.start(text, params)
            echo = text
        generations[0].wait_for_tokens(1)
        first_token_time = time.perf_counter()
        num_first_tokens = _count_tokens(generations)

        for generation in generations:
            if options.json:
                print(completion_json(generation.result()), flush=True)
            else:
                _print_stream(echo, generation)
        decode_seconds = time.perf_counter() - first_token_time

        num_tokens = _count_tokens(generations)
        timing = f"{num_tokens} tokens: the first after {first_token_time - start_time:.2f} s"
        if num_tokens > num_first_tokens:
            timing += f", then {(num_tokens - num_first_tokens) / decode_seconds:.1f} tokens/s"
        log(timing)
        peaks = [f"{size / 2**30:.2f} GiB on {device}" for device, size in llm.peak_memory().items()]
        log(f"Peak memory: {', '.join(peaks)}")


def _count_tokens(generations: list["Generation"]) -> int:
    return sum(generation.token_count for generation in generations)


def _print_stream(echo: str, generation: "Generation") -> None:
    print(echo, end="", flush=True)
    for piece in generation:
        print(piece, end="", flush=True)
    print(flush=True)


def _read_stdin() -> str:
    try:
        with open(sys.stdin.fileno(), encoding="utf-8-sig", closefd=False) as stdin:
            text = stdin.read(_MAX_STDIN_CHARACTERS + 1)
    except UnicodeDecodeError as error:
        raise LitgenError(f"The prompt on stdin is not UTF-8 text ({error.reason} at byte {error.start}).") from None
    if len(text) > _MAX_STDIN_CHARACTERS:
        raise LitgenError(f"The prompt on stdin is longer than the limit of {_MAX_STDIN_CHARACTERS} characters.")
    return text.removesuffix("\n")
