"""Run rows through an `LLM`, a bounded window of them at a time, and give their results in order."""

from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from litgen.errors import LitgenError, RequestError
from litgen.generate.batch.output import OutputLine
from litgen.generate.batch.rows import Row
from litgen.generate.batch.spec import JobSpec
from litgen.text.template import conversation

if TYPE_CHECKING:
    from litgen.generate.completion import Generation
    from litgen.generate.llm import LLM

_BATCHES_AHEAD = 8  # enough that one long row does not leave the batch empty behind it


class _StartedRow(NamedTuple):
    row: Row
    generations: list["Generation"]
    error: str | None = None


def generate_results(llm: "LLM", rows: Iterator[Row], spec: JobSpec) -> Iterator[list[OutputLine]]:
    """Yield the output lines of each row: one for each sample, or one for an error."""
    window: deque[_StartedRow] = deque()
    num_sequences = 0
    for row in rows:
        window.append(_start(llm, row, spec))
        num_sequences += row.params.num_samples
        while num_sequences >= _BATCHES_AHEAD * llm.max_batch_size:
            oldest = window.popleft()
            num_sequences -= oldest.row.params.num_samples
            yield _finish(oldest)
    while window:
        yield _finish(window.popleft())


def _start(llm: "LLM", row: Row, spec: JobSpec) -> _StartedRow:
    if row.error is not None:
        return _StartedRow(row, [], row.error)
    prompt = row.prompt
    if spec.is_chat and isinstance(prompt, str):
        prompt = conversation(prompt, spec.options.sys_prompt)
    try:
        return _StartedRow(row, llm.start(prompt, row.params))
    except LitgenError as error:
        return _StartedRow(row, [], str(error))


def _finish(started: _StartedRow) -> list[OutputLine]:
    row_id = started.row.id
    if started.error is not None:
        return [{"id": row_id, "error": started.error}]
    try:
        completions = [generation.result() for generation in started.generations]
    except RequestError as error:  # any other error is the engine's, and the row must be tried again on resuming
        return [{"id": row_id, "error": str(error)}]
    if len(completions) == 1:
        return [{"id": row_id, **vars(completions[0])}]
    return [{"id": row_id, "sample": index, **vars(completion)} for index, completion in enumerate(completions)]
