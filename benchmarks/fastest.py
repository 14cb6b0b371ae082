"""Prefill, decode and batches against whichever peer is fastest at each.

Each setting of each peer first runs every case alone. Only the leaders stay loaded, which bounds the memory, and
litgen then runs turn about with each case's leader.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import torch

from benchmarks import models
from benchmarks.generating import VOCABULARY
from benchmarks.peers import VLLM_PYTHON, Worker
from benchmarks.table import Table
from litgen.generate.bench import DECODE_PROMPT_TOKENS, random_prompts

SIZES = ("135M", "1.7B", "MoE")
PRECISIONS = ("16-bit", "int8", "int4")
CASES = ("decode", "prefill", "streams", "long-prefill", "long-decode")
PEERS = ("OpenVINO", "llama.cpp", "vLLM", "transformers")


@dataclass(frozen=True)
class Case:
    name: str
    title: str
    prompt_tokens: int
    new_tokens: int = 0  # none for a prefill
    num_streams: int = 1

    @property
    def is_long(self) -> bool:
        return self.prompt_tokens > 512

    def tokens_per_second(self, worker: Worker) -> float:
        prompts = random_prompts(self.num_streams, self.prompt_tokens, VOCABULARY)
        if self.new_tokens:
            return worker.call("decode", prompts=prompts, new_tokens=self.new_tokens)
        return self.prompt_tokens / worker.call("complete", prompts=prompts, new_tokens=1)

    def warm_up(self, worker: Worker) -> None:
        """Run this case, or a short one in place of a long one."""
        case = Case("warm-up", "warm-up", 256, new_tokens=2) if self.is_long else self
        case.tokens_per_second(worker)


_CASES_BY_SIZE = {
    "135M": [
        Case("decode", "decode", DECODE_PROMPT_TOKENS, new_tokens=48),
        Case("prefill", "prefill of 512", 512),
        Case("streams", "16 streams", DECODE_PROMPT_TOKENS, new_tokens=24, num_streams=16),
        Case("long-prefill", "prefill of 4,000", 4000),
        Case("long-decode", "decode at 8,000 tokens", 8000, new_tokens=32),
    ],
    "1.7B": [
        Case("decode", "decode", DECODE_PROMPT_TOKENS, new_tokens=12),
        Case("prefill", "prefill of 256", 256),
        Case("streams", "16 streams", 4, new_tokens=6, num_streams=16),
    ],
    "MoE": [Case("prefill", "prefill of 512", 512)],
}


class Setting(NamedTuple):
    """One way to run a peer."""

    name: str  # opens with the peer's
    model: Callable[[], Path]  # converts it, the first time
    start: Callable[[Path], Worker]
    runs_short: bool = True
    runs_long: bool = True  # a long case takes up to half a minute, so a setting that is far behind there sits out


class Leader(NamedTuple):
    name: str
    worker: Worker
    tokens_per_second: float


def _context_length(size: str) -> int:
    return 8192 if size == "135M" else 1024


def _settings(size: str, precision: str) -> Iterator[Setting]:
    """Yield every setting that might be a peer's best."""
    is_16_bit = precision == "16-bit"
    context = _context_length(size)

    weight_format = "fp16" if is_16_bit else precision
    export = partial(models.openvino, size, weight_format)
    yield Setting(f"OpenVINO {weight_format}", export, partial(Worker, "openvino", batched_tokens=512))
    unchunked = partial(Worker, "openvino", batched_tokens=context)
    yield Setting(f"OpenVINO {weight_format}, unchunked", export, unchunked, runs_short=False)

    kinds = ("F16", "BF16") if is_16_bit else (models.GGUF_KINDS[precision],)
    flash_choices = (True, False) if size == "135M" else (True,)  # attention is a sliver of the others' time
    for kind, flash in product(kinds, flash_choices):
        name = f"llama.cpp {kind}" if flash else f"llama.cpp {kind}, no flash attention"
        start = partial(Worker, "llama_cpp", flash=flash, context=context)
        yield Setting(name, partial(models.gguf, size, kind), start, runs_long=kind != "BF16")

    if not is_16_bit:
        return
    checkpoint = partial(models.hugging_face, size)
    if VLLM_PYTHON.exists():
        yield Setting("vLLM bf16", checkpoint, partial(Worker, "vllm", context=context))
    dtypes = ["bfloat16", "float32"]
    if size == "1.7B" and torch.cpu._is_avx512_bf16_supported():
        dtypes.remove("float32")  # twice the memory, at half the arithmetic
    for dtype in dtypes:
        yield Setting(
            f"transformers {dtype}", checkpoint, partial(Worker, "transformers", dtype=dtype), runs_long=False
        )


def _find_leaders(table: Table, title: str, cases: list[Case], settings: list[Setting]) -> dict[Case, Leader]:
    leaders: dict[Case, Leader] = {}
    workers = []
    for setting in settings:
        its_cases = [case for case in cases if (setting.runs_long if case.is_long else setting.runs_short)]
        if not its_cases:
            continue
        worker = table.workers.enter_context(setting.start(setting.model()))
        workers.append(worker)
        for case in its_cases:
            if case.is_long:
                case.warm_up(worker)
                rate = case.tokens_per_second(worker)
            else:
                rate = max(case.tokens_per_second(worker) for _ in range(2))  # the first also warms up
            print(f"  {title} {case.title}: {setting.name}, {rate:.4g} tokens/s", file=sys.stderr)
            if case not in leaders or rate > leaders[case].tokens_per_second:
                leaders[case] = Leader(setting.name, worker, rate)
        for beaten in set(workers) - {leader.worker for leader in leaders.values()}:
            beaten.close()
    return leaders


def _compare(table: Table, size: str, precision: str, cases: list[Case], settings: list[Setting]) -> None:
    title = f"{size} {precision}"
    leaders = _find_leaders(table, title, cases, settings)
    quantize = None if precision == "16-bit" else precision
    start = partial(table.litgen, size, quantize=quantize, max_seq_length=_context_length(size), max_batch_size=16)
    plain = start()
    for case in filter(leaders.__contains__, cases):
        ours = plain
        if case.name == "long-decode":
            ours = start(prefix_cache=True)  # spares each round a prefill, which is no part of the figure
        peer = {leaders[case].name: [leaders[case].worker]}
        rate = table.compare(f"{title} {case.title}", "tokens/s", case.tokens_per_second, ours, peer, case.warm_up)
        if case.name == "decode":
            table.weights_read(title, rate, ours)


def fastest(
    table: Table, *, sizes: Sequence[str], precisions: Sequence[str], cases: Sequence[str], peers: Sequence[str]
) -> None:
    """Print a row for each chosen size, precision and case. The long cases and the experts run in 16 bits only."""
    if "vLLM" in peers and not VLLM_PYTHON.exists():
        print(f"vLLM is left out, as there is no {VLLM_PYTHON}.", file=sys.stderr)
    for size, precision in product(sizes, precisions):
        chosen = [case for case in _CASES_BY_SIZE[size] if case.name in cases]
        if precision != "16-bit":
            chosen = [case for case in chosen if not case.is_long and size != "MoE"]
        settings = [setting for setting in _settings(size, precision) if setting.name.split()[0] in peers]
        if not chosen or not settings:
            continue
        for setting in settings:
            setting.model()  # a conversion takes much memory, so it comes before any worker starts
        with table.workers:
            _compare(table, size, precision, chosen, settings)
