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
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from litgen.cli.common import open_llm, open_text, say, uses_template
from litgen.errors import LitgenError
from litgen.generate.batch.output import OutputFile
from litgen.generate.batch.rows import InputFile
from litgen.options import LLM_OPTIONS, SamplingParams, names_of, pick
from litgen.source import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Source

if TYPE_CHECKING:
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


def _digests(adapter: str) -> list[str]:
    source = Source(adapter)
    return [source.digest(file) for file in [f for f in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS) if f in source][:2]]


def _job(values: dict[str, Any], input_digest: str, source: Source, tokenizer: "Tokenizer") -> dict[str, Any]:
    """All that decides the output. An option that is unset is left out, so that adding one does not orphan old jobs."""
    options = [
        *names_of(SamplingParams),
        "shard",
        "prompt_style",
        "sys_prompt",
        "precision",
        "quantize",
        "max_seq_length",
    ]
    text, adapters = tokenizer.source, {name: _digests(path) for name, path in (values["adapters"] or {}).items()}
    return {
        **({"adapters": adapters} if adapters else {}),
        **({"merge_adapter": _digests(values["merge_adapter"])} if values["merge_adapter"] else {}),
        "input": input_digest,
        "checkpoint": {f: source.digest(f) for f in (*source.weight_files(), *source.text_files())},
        "tokenizer": {f: text.digest(f) for f in text.text_files() if text is not source},
        "chat_template": tokenizer.template.text,
        **{name: values[name] for name in options if values[name] is not None},
    }


@contextmanager
def _progress(done: int, total: int) -> Iterator[Callable[[], None]]:
    from rich.console import Console
    from rich.progress import MofNCompleteColumn, Progress

    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(file=sys.stderr), refresh_per_second=1, redirect_stdout=False) as bar:
        task = bar.add_task("Rows", total=total, completed=done)
        yield lambda: bar.advance(task)


def run(values: dict[str, Any]) -> int:
    if values["input"] is None or values["output"] is None:
        raise LitgenError("A batch job needs --input FILE and --output FILE.")
    if "-" in (values["input"], values["output"]):
        raise LitgenError("A batch job needs real files, so that it can resume: - does not stand for stdin or stdout.")
    rows = InputFile(Path(values["input"]).expanduser(), pick(SamplingParams, values), _shard(values["shard"]))
    total, digest = rows.survey()
    source, tokenizer = open_text(values)
    styled = uses_template(values, tokenizer)
    if values["chat_template"] is not None and not (styled or rows.has_messages()):
        raise LitgenError("chat_template has no effect, since no row has messages. Add --prompt_style chat.")
    tokens, seconds = 0, 0.0
    with OutputFile(Path(values["output"]).expanduser()) as output:
        output.claim(_job(values, digest, source, tokenizer))
        remaining = output.skip_done(iter(rows))
        resumed = output.rows
        if resumed < total:
            from litgen.generate.batch.job import results

            with open_llm(values, source, tokenizer) as llm, _progress(resumed, total) as advance:
                start = time.perf_counter()
                for lines in results(llm, remaining, styled, values["sys_prompt"]):
                    output.write(lines)
                    tokens += sum(len(line.get("token_ids", ())) for line in lines)
                    advance()
                seconds = time.perf_counter() - start
    earlier = f" ({resumed} done earlier)" if resumed else ""
    say(
        f"{output.rows} rows in {output.path}{earlier}, {output.errors} with errors; {tokens} tokens in {seconds:.1f} s"
    )
    if values["json"]:
        summary = {
            "rows": output.rows,
            "errors": output.errors,
            "resumed": resumed,
            "tokens": tokens,
            "seconds": seconds,
        }
        print(json.dumps(summary))
    return 1 if output.errors else 0
