"""Run rows through an `LLM`, a bounded window of them at a time, and give their results in order."""

import re
from collections import deque
from collections.abc import Iterator

from litgen.errors import LitgenError, RequestError
from litgen.generate.batch.output import RpcChannel
from litgen.generate.batch.rows import Row
from litgen.generate.completion import Generation
from litgen.generate.llm import LLM
from litgen.text.template import conversation

_BATCHES_AHEAD = 8  # enough that one long row does not leave the batch empty behind it
_PROMPT_TOO_LONG = re.compile(r"in the context of \d+|\d+ characters")

Started = tuple[Row, list[Generation], str | None]


def _start(llm: LLM, row: Row, styled: bool, system: str | None) -> Started:
    if row.error is not None:
        return row, [], row.error
    prompt = conversation(row.prompt, system) if styled and isinstance(row.prompt, str) else row.prompt
    try:
        return row, llm.start(prompt, row.params), None
    except LitgenError as error:
        return row, [], str(error)


def _finish(row: Row, generations: list[Generation], error: str | None) -> list[RpcChannel]:
    try:
        completions = [vars(generation.result()) for generation in generations]
    except RequestError as failure:  # any other error is the engine's, and the row must be tried again on resuming
        error = str(failure)
    if error is not None:
        return [{"id": row.id, "error": error}]
    numbered = len(completions) > 1
    return [{"id": row.id, **({"sample": i} if numbered else {}), **fields} for i, fields in enumerate(completions)]


def needs_longer_context(lines: list[RpcChannel], max_seq_length: int) -> bool:
    """Tell whether a row's result might have been different in a longer context."""
    for line in lines:
        if "error" in line:
            return bool(_PROMPT_TOO_LONG.search(line["error"]))
        num_tokens = len(line["prompt_token_ids"]) + len(line["token_ids"])
        if line["finish_reason"] == "length" and num_tokens >= max_seq_length:
            return True
    return False


def results(llm: LLM, rows: Iterator[Row], styled: bool, system: str | None) -> Iterator[list[RpcChannel]]:
    """The output lines of each row. If `styled`, text prompts go through the chat template, after `system`."""
    window: deque[Started] = deque()
    weight = 0
    for row in rows:
        window.append(_start(llm, row, styled, system))
        weight += row.params.num_samples
        while weight >= _BATCHES_AHEAD * llm.engine.limits.sequences:
            weight -= window[0][0].params.num_samples
            yield _finish(*window.popleft())
    while window:
        yield _finish(*window.popleft())
