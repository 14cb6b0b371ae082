"""Hold a conversation in the terminal.

Ctrl-C stops an answer. /clear forgets the conversation, and /exit or Ctrl-D leaves.
"""

import contextlib
import json
import sys
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from litgen.cli.common import open_llm, open_text, say
from litgen.errors import LitgenError
from litgen.options import LLM_OPTIONS, SamplingParams, pick

if TYPE_CHECKING:
    from litgen.generate.completion import Generation


@dataclass(frozen=True)
class ChatOptions:
    """The conversation.

    Args:
        sys_prompt: A system message to open with.
        json: Print each answer as a line of JSON.
    """

    sys_prompt: str | None = None
    json: bool = False


OPTIONS = (ChatOptions, SamplingParams, *LLM_OPTIONS)
DEFAULTS = {"max_batch_size": 1}
_HELP = "Ctrl-C stops an answer. /clear forgets the conversation, and /exit or Ctrl-D leaves."


def _next_line() -> str | None:
    """What the user typed, or `None` at the end of input."""
    while True:
        try:
            if sys.stdin.isatty() and not sys.stdout.isatty():
                print("> ", end="", file=sys.stderr, flush=True)
            return input("> " if sys.stdin.isatty() and sys.stdout.isatty() else "").removeprefix("\ufeff").rstrip("\r")
        except EOFError:
            return None
        except KeyboardInterrupt:
            if not sys.stdin.isatty():
                raise
            say("\n/exit or Ctrl-D leaves.")


def _answer(generation: "Generation", as_json: bool) -> str:
    """Print the answer, and return as much of it as came before any Ctrl-C."""
    pieces = []
    try:
        for piece in generation:
            pieces.append(piece)
            print("" if as_json else piece, end="", flush=True)
        print(json.dumps(asdict(generation.result()), ensure_ascii=False) if as_json else "", flush=True)
        if generation.result().finish_reason == "length":
            say("The answer was cut off at max_new_tokens or the end of the context.")
    except KeyboardInterrupt:
        print(file=sys.stderr if as_json else sys.stdout, flush=True)
    finally:
        generation.cancel()
    return "".join(pieces)


def run(values: dict[str, Any]) -> int:
    params = pick(SamplingParams, values)
    if params.num_samples != 1:
        raise LitgenError("A conversation has one answer at a time, so num_samples must be 1.")
    if not values["json"] and (params.logprobs is not None or params.prompt_logprobs is not None):
        raise LitgenError("Log-probabilities are printed only with --json.")
    source, tokenizer = open_text(values)
    tokenizer.template.check()
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  # gives `input` line editing and a history
    opening = [] if values["sys_prompt"] is None else [{"role": "system", "content": values["sys_prompt"]}]
    messages = opening
    with open_llm(values, source, tokenizer) as llm:
        say(_HELP)
        while (line := _next_line()) is not None and line.strip() not in ("/exit", "/quit"):
            if line.strip() == "/help":
                say(_HELP)
            elif line.strip() == "/clear":
                messages = opening
            elif line.strip():
                asked = [*messages, {"role": "user", "content": line}]
                try:
                    answer = _answer(llm.start(asked, params)[0], values["json"])
                except LitgenError as error:
                    if not sys.stdin.isatty():
                        raise
                    say(f"{error} That message was left out; /clear starts afresh.")
                else:
                    messages = [*asked, {"role": "assistant", "content": answer}]
    return 0
