"""Loading, saving and starting the command."""

import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks import models
from benchmarks.peers import HOME, Worker, python_of
from benchmarks.table import Table


def loading(table: Table) -> None:
    original = models.hugging_face("1B")
    saves = {name: HOME / "models" / f"1B-saved-{name}" for name in ("plain", "int4", "tensorizer", "encrypted")}
    key = str(HOME / "key")

    def worker(path: Path, **settings: Any) -> Worker:
        return table.workers.enter_context(Worker("start", path, **settings))

    flags = {"plain": ["--max_shard_size=600MB"], "int4": ["--quantize=int4"], "tensorizer": ["--format=tensorizer"]}
    flags["encrypted"] = [f"--output_key_file={key}"]
    peaks = {
        name: worker(original).call("save", flags=[f"--output={path}", *flags[name]]) for name, path in saves.items()
    }
    table.sizes(
        "1B save, peak memory",
        "GB",
        peaks["plain"],
        "twice the largest tensor, and a part",
        2 * 128256 * 2048 * 2 + 6e8,
    )
    peer = {"transformers": [worker(original, how="transformers", dtype=dtype) for dtype in ("float32", "bfloat16")]}
    peer |= table.peers("1B", "LitGPT")
    for title, ours, others in (
        ("Hugging Face files", original, peer),
        ("saved", saves["plain"], peer),
        ("saved int4", saves["int4"], {"quantising": [worker(original, quantize="int4")]}),
    ):
        table.compare(f"1B first token, {title}", "s", lambda w: w.call("first_token"), worker(ours), others)
    for name, options in (("tensorizer", {}), ("encrypted", {"key_file": key})):
        ours, theirs = (worker(saves[name], how=how, **options) for how in ("litgen", "tensorizer"))
        table.compare(f"1B load, {name}", "s", lambda w: w.call("load"), ours, {"tensorizer": [theirs]})


def start_up(table: Table) -> None:
    def run(command: list[Any], **environment: str) -> float:
        start = time.perf_counter()
        subprocess.run(command, check=True, capture_output=True, env=os.environ | environment)
        return time.perf_counter() - start

    def run_uncached(command: list[Any]) -> float:
        with tempfile.TemporaryDirectory() as empty:
            return run(command, NUMBA_CACHE_DIR=empty)

    litgen, litgpt = (Path(python_of(name)).with_name(name) for name in ("litgen", "litgpt"))
    ours = [litgen, "generate_sequentially"]
    table.compare("`-h`", "s", run, [*ours, "-h"], {"LitGPT": [[litgpt, "generate_sequentially", "-h"]]})
    ours += [models.SMALL, "--ignore_eos"]
    theirs = [[litgpt, "generate", models.litgpt("135M"), "--precision", p] for p in ("32-true", "bf16-true")]
    table.compare("The command, 50 tokens", "s", run, ours, {"LitGPT": theirs})
    table.compare("The command, with no kernel cache", "s", run_uncached, ours, {"LitGPT": theirs})


GROUPS = (loading, start_up)
