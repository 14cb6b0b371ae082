"""Hold a conversation in the terminal.

Ctrl-C stops an answer. /clear forgets the conversation, and /exit or Ctrl-D leaves.
"""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from litgen.cli.common import (
    check_adapter_is_loaded,
    check_logprobs_are_printed,
    completion_json,
    log,
    open_llm,
    open_text,
)
from litgen.errors import LitgenError
from litgen.options import LLMOptions, SamplingParams

if TYPE_CHECKING:
    from litgen.generate.completion import Generation
    from litgen.generate.llm import LLM

DEFAULTS = {"max_batch_size": 1}
_HELP = "Ctrl-C stops an answer. /clear forgets the conversation, and /exit or Ctrl-D leaves."


@dataclass(frozen=True)
class ChatOptions:
    """The conversation.

    Args:
        sys_prompt: A system message to open with.
        json: Print each answer as a line of JSON.
    """

    sys_prompt: str | None = None
    json: bool = False


def run(checkpoint: str, *, options: ChatOptions, params: SamplingParams, llm_options: LLMOptions) -> None:
    if params.num_samples != 1:
        raise LitgenError("A conversation has one answer at a time, so num_samples must be 1.")
    check_logprobs_are_printed(params, as_json=options.json)
    check_adapter_is_loaded(params, llm_options)
    source, tokenizer = open_text(checkpoint, llm_options)
    tokenizer.template.check()
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  # gives `input` line editing and a history
    with open_llm(source, tokenizer, llm_options) as llm:
        log(_HELP)
        _converse(llm, params, options)


def _converse(llm: "LLM", params: SamplingParams, options: ChatOptions) -> None:
    opening = []
    if options.sys_prompt is not None:
        opening.append({"role": "system", "content": options.sys_prompt})
    history = opening

    for line in _input_lines():
        match line.strip():
            case "/exit" | "/quit":
                return
            case "/help":
                log(_HELP)
            case "/clear":
                history = opening
            case "":
                pass
            case _:
                messages = [*history, {"role": "user", "content": line}]
                try:
                    (generation,) = llm.start(messages, params)
                    answer = _print_answer(generation, as_json=options.json)
                except LitgenError as error:
                    if not sys.stdin.isatty():
                        raise
                    log(f"{error} That message was left out; /clear starts afresh.")
                else:
                    history = [*messages, {"role": "assistant", "content": answer}]


def _input_lines() -> Iterator[str]:
    """Yield each line that the user types, until the end of input."""
    while True:
        try:
            line = _prompt_for_line()
        except EOFError:
            return
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            log("\n/exit or Ctrl-D leaves.")
        else:
            yield line.removeprefix("\ufeff").rstrip("\r")


def _prompt_for_line() -> str:
    if not sys.stdin.isatty():
        return input()
    if sys.stdout.isatty():
        return input("> ")
    print("> ", end="", file=sys.stderr, flush=True)  # to keep it out of the redirected answers
    return input()


def _print_answer(generation: "Generation", *, as_json: bool) -> str:
    """Print the answer, and return as much of it as came before any Ctrl-C."""
    pieces = []
    try:
        for piece in generation:
            pieces.append(piece)
            if not as_json:
                print(piece, end="", flush=True)
        completion = generation.result()
        if as_json:
            print(completion_json(completion), end="")
        print(flush=True)
        if completion.finish_reason == "length":
            log("The answer was cut off at max_new_tokens or the end of the context.")
    except KeyboardInterrupt:
        print(file=sys.stderr if as_json else sys.stdout, flush=True)
    finally:
        generation.cancel()
    return "".join(pieces)
