"""Check the GPU path on this machine's cards and time it, offline and on random weights. It prints one table."""

import argparse
import importlib.util
import statistics
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from litgen import LLM, Config
from litgen.generate import bench
from litgen.options import LLMOptions
from tests.support import gpu_checks

SIZES = {"1B": "Llama-3.2-1B", "8B": "Llama-3.1-8B"}
H100_DECODE = {"1B": 700, "8B": 165}
H100_DECODE_64_STREAMS = {"8B": "6000"}
H100_PREFILL_PERCENT = {"8B": "55"}
NEW_TOKENS = 128


class Table:
    def __init__(self) -> None:
        self.rows: list[str] = []
        self.failed = False

    def add(self, title: str, target: str, work: Callable[[], Any], unit: str = "") -> Any:
        print(title, file=sys.stderr, flush=True)
        try:
            figure = work()
            shown = "passed" if figure is None else f"{figure:.4g} {unit}"
        except Exception as error:  # the other rows still tell something
            traceback.print_exc()
            self.failed = True
            figure = None
            shown = f"FAILED: {' '.join(str(error).split())[:90]}"
        self.rows.append(f"| {title} | {shown} | {target} |")
        return figure


def median(run: Callable[[], float]) -> float:
    run()
    return statistics.median(run() for _ in range(5))


def decode(llm: LLM, streams: int = 1) -> float:
    prompts = bench.random_prompts(streams, bench.DECODE_PROMPT_TOKENS, llm.model.config.vocab_size)
    return median(lambda: bench.time_decoding(llm, prompts, NEW_TOKENS).tokens_per_second)


def seconds(work: Callable[[], object], device: torch.device) -> float:
    torch.get_device_module(device).synchronize()
    start = time.perf_counter()
    work()
    torch.get_device_module(device).synchronize()
    return time.perf_counter() - start


def prefill_share(llm: LLM, tokens: int) -> float:
    """Return the prompt's arithmetic per second, as a percentage of what a large square product reaches."""
    model = llm.model
    config = llm.model.config
    weights = sum(weight.numel() for block in model.blocks for weight in block.parameters())
    operations = 2 * tokens * (weights + config.n_layer * tokens * config.n_head * config.head_size)
    prompts = bench.random_prompts(1, tokens, config.vocab_size)
    rate = operations / median(lambda: bench.generation_seconds(llm, prompts, 1))
    square = torch.randn(2 * tokens, 2 * tokens, dtype=model.lm_head.weight.dtype, device=model.root)
    peak = 10 * 2 * len(square) ** 3 / median(lambda: seconds(lambda: [square @ square for _ in range(10)], model.root))
    return 100 * rate / peak


def transformers_decode(config: Config, dtype: torch.dtype, device: torch.device) -> float:
    import transformers

    shape = transformers.LlamaConfig(
        vocab_size=config.vocab_size,
        hidden_size=config.n_embd,
        intermediate_size=config.intermediate_size,
        num_hidden_layers=config.n_layer,
        num_attention_heads=config.n_head,
        num_key_value_heads=config.n_query_groups,
        tie_word_embeddings=config.tie_embeddings,
        eos_token_id=None,
    )
    with device:
        model = transformers.AutoModelForCausalLM.from_config(shape, dtype=dtype)
    generate = partial(model.generate, torch.ones(1, bench.DECODE_PROMPT_TOKENS, dtype=torch.int64, device=device))

    def rate() -> float:
        short, long = (seconds(partial(generate, max_new_tokens=count), device) for count in (1, 33))
        return 32 / (long - short)

    return median(rate)


def check(table: Table, device: str, dtypes: list[torch.dtype]) -> None:
    for name, kernels in vars(gpu_checks).items():
        if not name.startswith("check_"):
            continue
        for dtype in dtypes:
            table.add(f"{name.removeprefix('check_')} kernels, {dtype}", "", partial(kernels, device, dtype))

    def generates(devices: list[str]) -> None:
        for changes in ({}, gpu_checks.MIXED):
            gpu_checks.same_answers(*(gpu_checks.generate(where, 60, changes) for where in (devices, ["cpu"])))

    cards = [f"cuda:{index}" for index in range(min(torch.cuda.device_count(), 3))]
    placements = [[device], [device] * 3, [device, "cpu"], ["cpu", device]]
    if len(cards) > 1:
        placements.append(cards)
    for devices in placements:
        table.add(f"The CPU's tokens on {', '.join(devices)}", "", partial(generates, devices))


def time_size(table: Table, size: str, preset: str, device: str, prompt_tokens: int) -> None:
    def opened(devices: list[str]) -> LLM:
        options = {"devices": devices, "max_seq_length": 2 * prompt_tokens, **bench.PLAIN}
        return bench.random_llm(preset, LLMOptions.from_dict(options))

    with opened(devices=[device]) as llm:
        rate = table.add(f"{size} decode", f"{H100_DECODE[size]}", lambda: decode(llm), "tokens/s")
        table.add(f"{size} weights read", "", lambda: rate * llm.plan.token_bytes / 1e9, "GB/s")
        table.add(
            f"{size} decode, 64 streams", H100_DECODE_64_STREAMS.get(size, ""), lambda: decode(llm, 64), "tokens/s"
        )
        title = f"{size} prefill of {prompt_tokens}"
        table.add(
            title, H100_PREFILL_PERCENT.get(size, ""), lambda: prefill_share(llm, prompt_tokens), "% of the matmul rate"
        )
        theirs = partial(transformers_decode, llm.model.config, llm.model.lm_head.weight.dtype, llm.model.root)
    with opened(devices=[device] * 4) as llm:
        table.add(f"{size} decode, 4 stages against 1", "0.97", lambda: decode(llm) / rate, "times")
    if importlib.util.find_spec("transformers"):
        table.add(f"{size} decode against transformers", "3", lambda: rate / theirs(), "times")


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--sizes", nargs="*", choices=SIZES, default=list(SIZES))
    arguments = parser.parse_args()
    table = Table()
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU")
    warnings.filterwarnings("error", ".*(slower PyTorch|without CUDA graphs)")  # a fallback would hide a broken kernel
    dtypes = [torch.float32, torch.float16]
    if torch.cuda.is_bf16_supported(including_emulation=False):
        dtypes.append(torch.bfloat16)
    with torch.no_grad():
        check(table, "cuda:0", dtypes)
        for size in arguments.sizes:
            table.add(f"{size} loads and runs", "", partial(time_size, table, size, SIZES[size], "cuda:0", 4096))
    print(f"| {torch.cuda.get_device_name(0)} | Result | Target on an H100 |\n|---|---|---|", *table.rows, sep="\n")
    return table.failed


if __name__ == "__main__":
    sys.exit(main())
