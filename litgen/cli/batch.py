"""Work through a file of prompts, writing a line of JSON for each completion, in order.

If the job is stopped in any way, the same command finishes it. A bad row gets a line with an error and the job goes
on, but the exit status is then 1.
"""

import json
import re
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from litgen.cli.common import discard, open_llm, open_source, say, uses_template
from litgen.errors import LitgenError
from litgen.generate.batch.identity import job_identity
from litgen.generate.batch.model_files import ModelFiles
from litgen.generate.batch.output import OutputFile
from litgen.generate.batch.record import JobRecord, RecordFile
from litgen.generate.batch.rows import InputFile
from litgen.options import LLM_OPTIONS, SamplingParams, pick
from litgen.source import Source, tokenizer_source

if TYPE_CHECKING:
    from litgen.generate.llm import LLM
    from litgen.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class BatchOptions:
    """The job.

    Args:
        input: JSON Lines with prompt or messages, and optionally id and sampling options; or a .txt file of prompts.
        output: The JSON Lines file to write. The job is recorded beside it.
        shard: I/N takes every Nth row, starting at row I, counted from 0.
        prompt_style: chat puts text prompts through the checkpoint's template, and auto does if there is one.
        sys_prompt: A system message to put before such prompts.
        json: Print the summary as JSON, on stdout.
    """

    input: str | None = None
    output: str | None = None
    shard: str = "0/1"
    prompt_style: Literal["auto", "chat", "raw"] = "raw"
    sys_prompt: str | None = None
    json: bool = False


OPTIONS = (BatchOptions, SamplingParams, *LLM_OPTIONS)
DEFAULTS = {"seed": 1234}


def _shard(text: str) -> tuple[int, int]:
    parts = re.fullmatch(r"(\d{1,9})/(\d{1,9})", str(text))
    if not parts or int(parts[1]) >= int(parts[2]):
        raise LitgenError(f"shard must be I/N with I from 0 to N - 1, such as 0/4, not {text!r}.")
    return int(parts[1]), int(parts[2])


@dataclass
class _Summary:
    rows: int = 0
    errors: int = 0
    resumed: int = 0
    tokens: int = 0
    seconds: float = 0.0


@contextmanager
def _progress(done: int, total: int) -> Iterator[Callable[[], None]]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    class StderrConsole(Console):
        def on_broken_pipe(self) -> None:  # rich would exit
            discard(stderr)

    stderr = sys.stderr
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=StderrConsole(file=stderr), refresh_per_second=1, redirect_stdout=False) as bar:
        task = bar.add_task("Rows", total=total, completed=done)
        yield lambda: bar.advance(task)


def _open_text(values: dict[str, Any], files: ModelFiles) -> tuple[Source, "Tokenizer"]:
    """Open the checkpoint and its tokenizer, watching their files from before they are read."""
    from litgen.text.tokenizer import Tokenizer

    source = open_source(values)
    text_source = tokenizer_source(values["tokenizer"] or source, None)
    files.watch(source, source.text_files())
    files.watch(text_source, text_source.text_files())
    return source, Tokenizer(text_source, chat_template=values["chat_template"])


def _load(values: dict[str, Any], record: JobRecord, source: Source, tokenizer: "Tokenizer") -> "LLM":
    """Load the model with the context that the job began with, whatever memory is free now."""
    max_seq_length = values["max_seq_length"] or record.max_seq_length
    if max_seq_length != values["max_seq_length"]:
        say(f"Resuming with the job's context of {max_seq_length} tokens")
    return open_llm(values | {"max_seq_length": max_seq_length}, source, tokenizer)


def _context_error(row_id: object, max_seq_length: int, record: JobRecord) -> LitgenError:
    problem = f"The row with id {row_id!r} reaches the end of this run's context of {max_seq_length} tokens"
    if record.max_seq_length is None:
        return LitgenError(
            f"{problem}, and the job may have begun with more. "
            f"Resume with more memory, or accept this context with --max_seq_length {max_seq_length}."
        )
    return LitgenError(f"{problem}, and the job began with {record.max_seq_length}. Resume with a longer context.")


def _run_job(values: dict[str, Any], rows: InputFile, output_path: Path) -> _Summary:
    from litgen.generate.batch.resume import resume

    input_digest = rows.digest
    files = ModelFiles()
    source, tokenizer = _open_text(values, files)
    styled = uses_template(values, tokenizer)
    if values["chat_template"] is not None and not (styled or rows.has_messages()):
        raise LitgenError("chat_template has no effect, since no row has messages. Add --prompt_style chat.")

    with OutputFile(output_path) as output:
        identity = job_identity(values, input_digest, source, tokenizer, files)
        record_file = RecordFile(output_path)
        is_new = output.is_empty
        if is_new:
            record = JobRecord(identity)
            record_file.write(record)
        else:
            record, rows = resume(
                output=output,
                record_file=record_file,
                identity=identity,
                values=values,
                rows=rows,
                source=source,
                tokenizer=tokenizer,
                styled=styled,
            )
        remaining = output.skip_done(rows)
        summary = _Summary(resumed=output.num_rows)

        if output.num_rows < rows.num_rows:
            from litgen.generate.batch.job import needs_longer_context, results

            with _load(values, record, source, tokenizer) as llm, _progress(output.num_rows, rows.num_rows) as advance:
                files.check_after_loading()
                context = llm.max_seq_length
                is_cut_by_memory = values["max_seq_length"] is None and context < llm.config.block_size
                if record.max_seq_length is None and (is_new or not is_cut_by_memory):
                    record = replace(record, max_seq_length=context)
                record_file.write(record)

                start = time.perf_counter()
                for lines in results(llm, remaining, styled, values["sys_prompt"]):
                    if context != record.max_seq_length and needs_longer_context(lines, context):
                        raise _context_error(lines[0]["id"], context, record)
                    files.check_while_running()
                    output.check_unchanged()
                    record_file.check_unchanged()
                    output.write(lines)
                    summary.tokens += sum(len(line.get("token_ids", ())) for line in lines)
                    advance()
                summary.seconds = time.perf_counter() - start

        output.check_contents()
        record_file.check_unchanged()
        rows.check_unchanged()
    return replace(summary, rows=output.num_rows, errors=output.num_errors)


def run(values: dict[str, Any]) -> int:
    if values["input"] is None or values["output"] is None:
        raise LitgenError("A batch job needs --input FILE and --output FILE.")
    if "-" in (values["input"], values["output"]):
        raise LitgenError("A batch job needs real files, so that it can resume: - does not stand for stdin or stdout.")
    rows = InputFile(Path(values["input"]).expanduser(), pick(SamplingParams, values), _shard(values["shard"]))
    output_path = Path(values["output"]).expanduser()
    try:
        summary = _run_job(values, rows, output_path)
    except BrokenPipeError as error:  # `main` could take it for a reader that has seen enough, and exit with 0
        raise LitgenError(f"The job stopped early: {error}. The same command resumes.") from None

    earlier = f" ({summary.resumed} done earlier)" if summary.resumed else ""
    say(
        f"{summary.rows} rows in {output_path}{earlier}, {summary.errors} with errors; "
        f"{summary.tokens} tokens in {summary.seconds:.1f} s"
    )
    if values["json"]:
        try:
            print(json.dumps(asdict(summary)), flush=True)
        except BrokenPipeError:
            discard(sys.stdout)
    return 1 if summary.errors else 0
