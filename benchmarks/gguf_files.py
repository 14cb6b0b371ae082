"""litgen and llama.cpp on the very same GGUF files."""

import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

from benchmarks import models
from benchmarks.fastest import Case
from benchmarks.peers import WORKERS, Worker, python_of
from benchmarks.table import Table
from litgen.checkpoints.ggml_types import GGML_TYPES
from litgen.generate.bench import DECODE_PROMPT_TOKENS

_CONTEXT = 1024
_DECODE = Case("decode", "decode", DECODE_PROMPT_TOKENS, new_tokens=24)
_PREFILL = Case("prefill", "prefill of 256", 256)


def _random_file(architecture: str, kind: str) -> Path:
    def write(path: Path) -> None:
        command = [WORKERS / "write_random_gguf.py", architecture, kind, models.gguf("135M"), path]
        subprocess.run([python_of("llama_cpp"), *command], check=True)

    return models.written_once(f"random-{architecture}-{kind}.gguf", write)


def _litgen(path: Path) -> Worker:
    return Worker("litgen", path, max_seq_length=_CONTEXT, max_batch_size=1)


def _llama_cpp(path: Path, *, flash: bool = True) -> Worker:
    return Worker("llama_cpp", path, flash=flash, context=_CONTEXT)


def _compare(table: Table, title: str, path: Path) -> None:
    with _litgen(path) as ours, _llama_cpp(path) as flash, _llama_cpp(path, flash=False) as plain:
        for case in (_DECODE, _PREFILL):
            peer = {"llama.cpp": [flash, plain]}
            table.compare(f"{title} {case.title}", "tokens/s", case.tokens_per_second, ours, peer)


def _first_token_seconds(start: Callable[[], Worker]) -> float:
    """Time a new process, with its imports. The file is in the page cache, and the kernels in theirs."""
    began = time.perf_counter()
    with start() as worker:
        worker.call("complete", prompts=[list(range(16))], new_tokens=1)
        return time.perf_counter() - began


def gguf(table: Table) -> None:
    _compare(table, "1.7B Q4_K_M", models.gguf("1.7B", "Q4_K_M"))


def gguf_start(table: Table) -> None:
    path = models.gguf("1.7B", "Q4_K_M")
    peer = {"llama.cpp": [partial(_llama_cpp, path)]}
    table.compare("1.7B Q4_K_M first token", "s", _first_token_seconds, partial(_litgen, path), peer)


def gguf_experts(table: Table) -> None:
    _compare(table, "gpt-oss 2B MXFP4", _random_file("gpt-oss", "MXFP4"))


def gguf_types(table: Table) -> None:
    for kind in GGML_TYPES:
        _compare(table, f"0.4B {kind}", _random_file("llama", kind))


GROUPS = (gguf, gguf_start, gguf_experts, gguf_types)
