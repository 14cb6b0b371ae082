"""What several commands do alike: open the model, style a prompt and report on stderr."""

import json
import os
import sys
import time
from dataclasses import asdict
from typing import TYPE_CHECKING, TextIO

from litgen.errors import LitgenError
from litgen.options import LLMOptions, SamplingParams
from litgen.source import Source, as_source

if TYPE_CHECKING:
    from litgen.generate.completion import Completion
    from litgen.generate.llm import LLM
    from litgen.text.tokenizer import Tokenizer


def discard(stream: TextIO) -> None:
    """Send all further output of a standard stream to the null device."""
    with open(os.devnull, "w") as null:
        os.dup2(null.fileno(), stream.fileno())


def log(message: str) -> None:
    """Report on stderr. The work goes on if nobody can read it."""
    try:
        print(message, file=sys.stderr, flush=True)
    except OSError:
        discard(sys.stderr)


def completion_json(completion: "Completion") -> str:
    return json.dumps(asdict(completion), ensure_ascii=False)


def check_logprobs_are_printed(params: SamplingParams, *, as_json: bool) -> None:
    """Raise an error if log-probabilities are asked for and only text would be printed."""
    if not as_json and (params.logprobs is not None or params.prompt_logprobs is not None):
        raise LitgenError("Log-probabilities are printed only with --json.")


def check_adapter_is_loaded(params: SamplingParams, options: LLMOptions) -> None:
    """Raise an error, before the long load, if the sampling options name an adapter that will not be there."""
    name = params.adapter
    if name is not None and name not in (options.adapters.adapters or ()):
        raise LitgenError(f"There is no adapter {name!r}. Load it with --adapters {name}=PATH.")


def open_text(checkpoint: str, options: LLMOptions) -> tuple[Source, "Tokenizer"]:
    """Open the checkpoint and its tokenizer, with which input can be checked before any weight is fetched."""
    from litgen.text.tokenizer import Tokenizer

    source = as_source(checkpoint, options.load)
    tokenizer = Tokenizer(options.text.tokenizer or source, chat_template=options.text.chat_template)
    return source, tokenizer


def open_llm(source: Source, tokenizer: "Tokenizer", options: LLMOptions) -> "LLM":
    """Load the model, and report where it went."""
    from litgen.generate.llm import LLM  # torch is slow to import

    start = time.perf_counter()
    llm = LLM.from_options(source, options, tokenizer)
    log(f"Placement: {llm.plan}; context of {llm.max_seq_length} tokens")
    log(f"Loaded in {time.perf_counter() - start:.2f} s")
    return llm


def uses_template(tokenizer: "Tokenizer", prompt_style: str, sys_prompt: str | None) -> bool:
    """Decide whether a plain prompt goes through the chat template."""
    if prompt_style == "chat" or (prompt_style == "auto" and tokenizer.template):
        tokenizer.template.check()
        return True
    if sys_prompt is not None:
        raise LitgenError("sys_prompt needs a chat template: use --prompt_style chat, with --chat_template if need be.")
    return False
