"""Run contenders turn about, and print each comparison as a row."""

import statistics
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch

from benchmarks import models
from benchmarks.peers import Worker

_PRECISIONS = {"float32": "32-true", "bfloat16": "bf16-true"}
# For many rows at once. Without instructions for it, bfloat16 multiplies them several times slower than float32.
PREFILL_DTYPES = ["float32", *["bfloat16"] * torch.ops.mkldnn._is_mkldnn_bf16_supported()]


class Table:
    def __init__(self, rounds: int) -> None:
        self.rounds = rounds
        self.workers = ExitStack()

    def litgen(self, size: str, **options: Any) -> Worker:
        return self.workers.enter_context(Worker("litgen", models.hugging_face(size), **options))

    def peers(
        self, size: str, *names: str, dtypes: Sequence[str] = tuple(_PRECISIONS), **llama_cpp: Any
    ) -> dict[str, list[Worker]]:
        """Each peer in all the settings that might be its best."""
        settings = {
            "llama.cpp": lambda: [
                Worker("llama_cpp", models.gguf(size), flash=on, **llama_cpp) for on in (False, True)
            ],
            "transformers": lambda: [Worker("transformers", models.hugging_face(size), dtype=d) for d in dtypes],
            "LitGPT": lambda: [Worker("litgpt", models.litgpt(size), precision=_PRECISIONS[d]) for d in dtypes],
        }
        return {name: [self.workers.enter_context(worker) for worker in settings[name]()] for name in names}

    def compare(
        self,
        title: str,
        unit: str,
        run: Callable[[Any], float],
        ours: Any,
        others: dict[str, list[Any]],
        warm_up: Any = None,
    ) -> float:
        """Print the median of our figure, and of its ratio to each other's within a round."""
        better = min if unit == "s" else max
        for contender in (ours, *(setting for settings in others.values() for setting in settings)):
            (warm_up or run)(contender)
        best = {
            name: better(settings, key=run) if len(settings) > 1 else settings[0] for name, settings in others.items()
        }
        rounds = [(run(ours), {name: run(other) for name, other in best.items()}) for _ in range(self.rounds)]
        median = statistics.median(mine for mine, _ in rounds)
        for name in others:
            theirs = statistics.median(figures[name] for _, figures in rounds)
            ratios = sorted(mine / figures[name] for mine, figures in rounds)
            ratio = f"{statistics.median(ratios):.2f} ({ratios[0]:.2f} to {ratios[-1]:.2f})"
            print(f"| {title} | {median:.4g} {unit} | {name} | {theirs:.4g} {unit} | {ratio} |", flush=True)
        return median

    def decode(self, title: str, prompts: list[list[int]], tokens: int, ours: Worker, others: Any) -> float:
        return self.compare(
            title, "tokens/s", lambda w: w.call("decode", prompts=prompts, new_tokens=tokens), ours, others
        )

    def note(self, title: str, ours: str, name: str, theirs: str, ratio: float) -> None:
        print(f"| {title} | {ours} | {name} | {theirs} | {ratio:.2f} |", flush=True)

    def weights_read(self, title: str, tokens_per_second: float, ours: Worker) -> None:
        """Print the rate at which one stream's decode reads weights, as a share of what a plain loop reads."""
        with Worker("bandwidth") as reader:
            bandwidth = reader.call("bytes_per_second")
        rate = tokens_per_second * ours.call("bytes_per_token")
        self.sizes(f"{title} weights read", "GB/s", rate, "read bandwidth", bandwidth)

    def sizes(self, title: str, unit: str, ours: float, name: str, theirs: float) -> None:
        self.note(title, f"{ours / 1e9:.3g} {unit}", name, f"{theirs / 1e9:.3g} {unit}", ours / theirs)
