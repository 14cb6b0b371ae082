"""Start or resume a job, and write a row only while the model's files, the output and the record are unchanged."""

import re
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from litgen.errors import LitgenError
from litgen.generate.batch.output import OutputFile, OutputLine
from litgen.generate.batch.record import JobRecord, RecordFile
from litgen.generate.batch.results import generate_results
from litgen.generate.batch.resume import resume
from litgen.generate.batch.rows import InputFile
from litgen.generate.batch.spec import JobSpec

if TYPE_CHECKING:  # a job that is already done needs no PyTorch
    from litgen.generate.llm import LLM

_PROMPT_TOO_LONG = re.compile(r"in the context of \d+|\d+ characters")


@dataclass
class Summary:
    rows: int = 0  # in the output
    errors: int = 0  # among those
    resumed: int = 0  # rows that earlier runs wrote
    tokens: int = 0  # that this run generated
    seconds: float = 0.0  # that it took over them


class BatchJob:
    """One run of a job. Creating it records a new job, or checks a started one and finds where that stopped."""

    def __init__(self, spec: JobSpec, rows: InputFile, output: OutputFile) -> None:
        self._spec = spec
        self._output = output
        self._record_file = RecordFile(output.path)
        self.is_new = output.is_empty
        if self.is_new:
            self._record = JobRecord(spec.identity(rows))
            self._record_file.write(self._record)
        else:
            self._record, rows = resume(spec, rows, output=output, record_file=self._record_file)
        self._rows = rows
        self._remaining_rows = output.skip_done(rows)
        self._summary = Summary(resumed=output.num_rows)

    @property
    def num_rows(self) -> int:
        return self._rows.num_rows

    @property
    def max_seq_length(self) -> int | None:
        """The context that the job began with, if that is known."""
        return self._record.max_seq_length

    def run(self, llm: "LLM", on_row: Callable[[], None]) -> None:
        """Answer the remaining rows, and call `on_row` after each is written."""
        self._spec.files.check_after_loading()
        self._record_context(llm)

        start = time.perf_counter()
        for lines in generate_results(llm, self._remaining_rows, self._spec):
            self._check_context(lines, llm.max_seq_length)
            self._spec.files.check_while_running()
            self._output.check_unchanged()
            self._record_file.check_unchanged()
            self._output.write(lines)
            self._summary.tokens += sum(len(line.get("token_ids", ())) for line in lines)
            on_row()
        self._summary.seconds = time.perf_counter() - start

    def finish(self) -> Summary:
        """Check that the output, the record and the input are as they should be, and sum up."""
        self._output.check_contents()
        self._record_file.check_unchanged()
        self._rows.check_unchanged()
        return replace(self._summary, rows=self._output.num_rows, errors=self._output.num_errors)

    def _record_context(self, llm: "LLM") -> None:
        """Record this run's context as the job's, unless earlier rows may have had a longer one."""
        is_automatic = self._spec.llm_options.context.max_seq_length is None
        is_cut_by_memory = is_automatic and llm.max_seq_length < llm.config.block_size
        if self.max_seq_length is None and (self.is_new or not is_cut_by_memory):
            self._record = replace(self._record, max_seq_length=llm.max_seq_length)
        self._record_file.write(self._record)

    def _check_context(self, lines: list[OutputLine], context: int) -> None:
        """Raise an error if a row was cut short by a context that is not the job's own."""
        if context == self.max_seq_length or not _needs_longer_context(lines, context):
            return
        problem = f"The row with id {lines[0]['id']!r} reaches the end of this run's context of {context} tokens"
        if self.max_seq_length is None:
            raise LitgenError(
                f"{problem}, and the job may have begun with more. "
                f"Resume with more memory, or accept this context with --max_seq_length {context}."
            )
        raise LitgenError(f"{problem}, and the job began with {self.max_seq_length}. Resume with a longer context.")


def _needs_longer_context(lines: list[OutputLine], max_seq_length: int) -> bool:
    """Tell whether a row's result might have been different in a longer context."""
    for line in lines:
        if "error" in line:
            return bool(_PROMPT_TOO_LONG.search(line["error"]))
        num_tokens = len(line["prompt_token_ids"]) + len(line["token_ids"])
        if line["finish_reason"] == "length" and num_tokens >= max_seq_length:
            return True
    return False
