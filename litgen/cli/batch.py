"""Work through a file of prompts, writing a line of JSON for each completion, in order.

If the job is stopped in any way, the same command finishes it. A bad row gets a line with an error and the job goes
on, but the exit status is then 1.
"""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING

from litgen.cli.common import check_adapter_is_loaded, discard, log, open_llm, uses_template
from litgen.errors import DoesNotFitError, LitgenError
from litgen.generate.batch.options import BatchOptions, Shard
from litgen.generate.batch.output import OutputFile
from litgen.generate.batch.rows import InputFile
from litgen.options import LLMOptions, SamplingParams

if TYPE_CHECKING:
    from litgen.generate.batch.job import BatchJob, Summary
    from litgen.generate.batch.spec import JobSpec
    from litgen.generate.llm import LLM

DEFAULTS = {"seed": 1234}


def run(checkpoint: str, *, options: BatchOptions, params: SamplingParams, llm_options: LLMOptions) -> int:
    if options.input is None or options.output is None:
        raise LitgenError("A batch job needs --input FILE and --output FILE.")
    if "-" in (options.input, options.output):
        raise LitgenError("A batch job needs real files, so that it can resume: - does not stand for stdin or stdout.")
    check_adapter_is_loaded(params, llm_options)
    rows = InputFile(Path(options.input).expanduser(), params, Shard.parse(options.shard))
    output_path = Path(options.output).expanduser()
    try:
        spec = _open_spec(checkpoint, rows, options=options, llm_options=llm_options)
        summary = _run_job(spec, rows, output_path)
    except BrokenPipeError as error:  # `main` could take it for a reader that has seen enough, and exit with 0
        raise LitgenError(f"The job stopped early: {error}. The same command resumes.") from None

    _report(summary, output_path, as_json=options.json)
    return 1 if summary.errors else 0


def _open_spec(checkpoint: str, rows: InputFile, *, options: BatchOptions, llm_options: LLMOptions) -> "JobSpec":
    """Open the checkpoint and its tokenizer, watching their files from before they are read."""
    from litgen.generate.batch.model_files import ModelFiles
    from litgen.generate.batch.spec import JobSpec
    from litgen.source import as_source, tokenizer_source
    from litgen.text.tokenizer import Tokenizer

    rows.scan()  # a missing input is reported before anything is fetched
    source = as_source(checkpoint, llm_options.load)
    text_source = tokenizer_source(llm_options.text.tokenizer or source, None)
    files = ModelFiles()
    files.watch(source, source.text_files())
    files.watch(text_source, text_source.text_files())
    tokenizer = Tokenizer(text_source, chat_template=llm_options.text.chat_template)

    is_chat = uses_template(tokenizer, options.prompt_style, options.sys_prompt)
    if llm_options.text.chat_template is not None and not (is_chat or rows.has_messages()):
        raise LitgenError("chat_template has no effect, since no row has messages. Add --prompt_style chat.")
    return JobSpec(
        options=options, llm_options=llm_options, source=source, tokenizer=tokenizer, files=files, is_chat=is_chat
    )


def _run_job(spec: "JobSpec", rows: InputFile, output_path: Path) -> "Summary":
    from litgen.generate.batch.job import BatchJob

    with OutputFile(output_path) as output:
        job = BatchJob(spec, rows, output)
        if output.num_rows < job.num_rows:
            with _load(spec, job) as llm, _progress(output.num_rows, job.num_rows) as advance:
                job.run(llm, on_row=advance)
        return job.finish()


def _load(spec: "JobSpec", job: "BatchJob") -> "LLM":
    """Load the model with the context that the job began with, whatever memory is free now."""
    context = spec.llm_options.context
    if context.max_seq_length is None and job.max_seq_length is not None:
        log(f"Resuming with the job's context of {job.max_seq_length} tokens")
        context = replace(context, max_seq_length=job.max_seq_length)
    try:
        return open_llm(spec.source, spec.tokenizer, replace(spec.llm_options, context=context))
    except DoesNotFitError as error:
        if job.is_new:
            raise
        raise error.keeping("quantize", "max_seq_length") from None  # a resumed job may not change these


@contextmanager
def _progress(num_done: int, num_rows: int) -> Iterator[Callable[[], None]]:
    """Show a progress bar on stderr, and yield a function that advances it by a row."""
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    class StderrConsole(Console):
        def on_broken_pipe(self) -> None:  # rich would exit
            discard(stderr)

    stderr = sys.stderr
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=StderrConsole(file=stderr), refresh_per_second=1, redirect_stdout=False) as bar:
        task = bar.add_task("Rows", total=num_rows, completed=num_done)
        yield lambda: bar.advance(task)


def _report(summary: "Summary", output_path: Path, *, as_json: bool) -> None:
    rows = f"{summary.rows} rows in {output_path}"
    if summary.resumed:
        rows += f" ({summary.resumed} done earlier)"
    log(f"{rows}, {summary.errors} with errors; {summary.tokens} tokens in {summary.seconds:.1f} s")
    if as_json:
        try:
            print(json.dumps(asdict(summary)), flush=True)
        except BrokenPipeError:
            discard(sys.stdout)
