"""What several commands do alike: open the model, style a prompt and report on stderr."""

import os
import sys
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TextIO

from litgen.errors import LitgenError
from litgen.options import EngineOptions, LoadOptions, llm_options, names_of, pick
from litgen.source import Source, as_source

if TYPE_CHECKING:
    from litgen.generate.llm import LLM
    from litgen.text.tokenizer import Tokenizer


def discard(stream: TextIO) -> None:
    """Send all further output of a standard stream to the null device."""
    with open(os.devnull, "w") as null:
        os.dup2(null.fileno(), stream.fileno())


def say(message: str) -> None:
    """Report on stderr. The work goes on if nobody can read it."""
    try:
        print(message, file=sys.stderr, flush=True)
    except OSError:
        discard(sys.stderr)


def open_source(values: Mapping[str, Any]) -> Source:
    """Open the checkpoint, without fetching any weight."""
    if values.get("adapter") not in (None, *(values.get("adapters") or ())):
        raise LitgenError(
            f"There is no adapter {values['adapter']!r}. Load it with --adapters {values['adapter']}=PATH."
        )
    return as_source(values["checkpoint"], pick(LoadOptions, values))


def open_text(values: Mapping[str, Any]) -> tuple[Source, "Tokenizer"]:
    """The checkpoint and its tokenizer, with which input can be checked before any weight is fetched."""
    from litgen.text.tokenizer import Tokenizer

    source = open_source(values)
    return source, Tokenizer(values["tokenizer"] or source, chat_template=values["chat_template"])


def open_llm(values: Mapping[str, Any], source: Source, tokenizer: "Tokenizer") -> "LLM":
    from litgen.generate.llm import LLM

    start = time.perf_counter()
    # A model may be unable to use these, which is an error only if they were asked for.
    options = {
        name: value
        for name, value in llm_options(values).items()
        if name in values["given"] or name not in names_of(EngineOptions)
    }
    llm = LLM(source, **options | {"tokenizer": tokenizer, "chat_template": None})
    say(f"Placement: {llm.plan}; context of {llm.max_seq_length} tokens")
    say(f"Loaded in {time.perf_counter() - start:.2f} s")
    return llm


def uses_template(values: Mapping[str, Any], tokenizer: "Tokenizer") -> bool:
    """Whether a plain prompt goes through the chat template."""
    style = values["prompt_style"]
    if style == "chat" or (style == "auto" and tokenizer.template):
        tokenizer.template.check()
        return True
    if values["sys_prompt"] is not None:
        raise LitgenError("sys_prompt needs a chat template: use --prompt_style chat, with --chat_template if need be.")
    return False
