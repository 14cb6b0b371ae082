"""What users call, on models and sizes that the kernels were not tuned to."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks import models
from benchmarks.peers import Worker
from benchmarks.table import PREFILL_DTYPES, Table
from litgen.generate.bench import random_prompts

_VOCABULARY = 49152
_IN_LITGPT = ("pythia-14m", "135M")
_LONGEST = {"pythia-14m": 490, "gpt2": 1000, "gpt-neo-125m": 2000, "135M": 8000, "1B": 1000}  # prompts to time
_SAMPLINGS = {
    "greedy": {"temperature": 0},
    "top-p": {"top_p": 0.9},
    "penalties": {"repetition_penalty": 1.2},
    "logprobs": {"logprobs": 5},
    "stop strings": {"stop": ["\n\nQuestion:", "The end.", "</answer>"]},
}


def _python_peers(table: Table, size: str) -> dict[str, list[Worker]]:
    return table.peers(size, "transformers", *["LitGPT"] * (size in _IN_LITGPT))


def _narrowed(peers: dict[str, list[Worker]], rows: int) -> dict[str, list[Worker]]:
    """Without the settings that are sure to lose on so many rows."""
    return {name: settings[: len(PREFILL_DTYPES) if rows > 16 else None] for name, settings in peers.items()}


def module(table: Table) -> None:
    for size in _LONGEST:
        with table.workers:
            ours, peers = table.litgen(size), _python_peers(table, size)
            for title, shape, cached, gradients in (
                ("one cached token", (1, 16), True, False),
                ("16 tokens", (1, 16), False, False),
                ("4 x 100 tokens", (4, 100), False, False),
                ("100 tokens, with gradients", (1, 100), False, True),
            ):
                call = dict(rows=random_prompts(*shape, _VOCABULARY), cached=cached, gradients=gradients)
                others = _narrowed(peers, shape[0] * shape[1])
                table.compare(
                    f"{size} `model(x)`, {title}", "per s", lambda w, c=call: 1 / w.call("forward", **c), ours, others
                )


def lengths(table: Table) -> None:
    for size, longest in _LONGEST.items():
        with table.workers:
            ours, peers = table.litgen(size), _python_peers(table, size)
            for length in (1, longest // 10, longest):
                prompts = random_prompts(1, length, _VOCABULARY)
                table.compare(
                    f"{size}, a prompt of {length} and 16 new",
                    "per s",
                    lambda worker, prompts=prompts: 1 / worker.call("complete", prompts=prompts, new_tokens=16),
                    ours,
                    _narrowed(peers, length),
                    warm_up=lambda worker: worker.call("complete", prompts=[[1]], new_tokens=2),
                )


def crowds(table: Table) -> None:
    for size in ("pythia-14m", "gpt2", "135M"):
        with table.workers:
            ours = table.litgen(size)
            peer = table.workers.enter_context(
                Worker("transformers", models.hugging_face(size), dtype="float32", batch_size=256)
            )
            for count in (3, 25, 256):
                prompts = random_prompts(count, 8, _VOCABULARY)
                table.compare(
                    f"{size}, {count} streams, 16 new each",
                    "tokens/s",
                    lambda worker, prompts=prompts: (
                        16 * len(prompts) / worker.call("complete", prompts=prompts, new_tokens=16)
                    ),
                    ours,
                    {"transformers": [peer]},
                )


def sampling(table: Table) -> None:
    ours, peers = table.litgen("128k"), table.peers("128k", "transformers", dtypes=["float32"])
    schema = {"type": "object", "properties": {"story": {"type": "string", "minLength": 900}}, "required": ["story"]}
    for count in (1, 32):
        call = dict(prompts=random_prompts(count, 16, _VOCABULARY), new_tokens=32, temperature=0.8)
        for title, options in _SAMPLINGS.items():
            given = call | options
            table.compare(
                f"128k, {count} streams, {title}",
                "tokens/s",
                lambda w, given=given: w.call("sample", **given),
                ours,
                peers,
            )
        table.compare(
            f"128k, {count} streams, a schema",
            "tokens/s",
            lambda given: ours.call("sample", **given),
            call | {"json_schema": schema},
            {"no schema": [call]},
        )


def batch_file(table: Table) -> None:
    def run(rows: int) -> tuple[float, int]:
        """Rows a second, and the peak memory."""
        with tempfile.TemporaryDirectory() as folder:
            lines = (json.dumps({"id": f"q{row}", "prompt": f"{row} llamas"}) + "\n" for row in range(rows))
            Path(folder, "in.jsonl").write_text("".join(lines))
            command = [sys.executable, "-m", "litgen", "batch", models.hugging_face("pythia-14m"), "--max_new_tokens=2"]
            files, start = [f"--input={folder}/in.jsonl", f"--output={folder}/out.jsonl"], time.perf_counter()
            _, status, usage = os.wait4(subprocess.Popen([*command, *files], stderr=subprocess.DEVNULL).pid, 0)
            assert status == 0
            return rows / (time.perf_counter() - start), usage.ru_maxrss * 1024

    (rate, peak), (large_rate, large_peak) = run(10_000), run(100_000)
    table.note(
        "pythia-14m `batch`, 100,000 rows",
        f"{large_rate:.0f} rows/s",
        "10,000",
        f"{rate:.0f} rows/s",
        large_rate / rate,
    )
    table.sizes("pythia-14m `batch`, peak memory", "GB", large_peak, "10,000", peak)


GROUPS = (module, lengths, crowds, sampling, batch_file)
