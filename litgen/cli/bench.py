"""Measure decode, prefill and many-stream speed on this machine's devices.

Speculation and prefix reuse are off, and the prompts are random tokens.
"""

import json
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING

from litgen.cli.arguments import option_names
from litgen.cli.common import log
from litgen.options import AdapterOptions, ContextOptions, EngineOptions, LLMOptions, TextOptions
from litgen.validation import check_number

if TYPE_CHECKING:
    from litgen.generate.bench import Speed

LEFT_OUT = option_names(AdapterOptions, TextOptions, ContextOptions, EngineOptions)


@dataclass(frozen=True)
class BenchOptions:
    """What to measure.

    Args:
        random_weights: Fetch only the config. CHECKPOINT may then also be a preset, such as Llama-3.2-1B.
        prompt_tokens: The length of the prompt for prefill.
        new_tokens: Decode steps to time.
        streams: How many requests decode at once.
        repeats: Each figure is the median of this many runs.
        json: Print the figures as JSON.
    """

    random_weights: bool = False
    prompt_tokens: int = 256
    new_tokens: int = 32
    streams: int = 16
    repeats: int = 3
    json: bool = False

    def __post_init__(self) -> None:
        for name in ("prompt_tokens", "new_tokens", "repeats"):
            check_number(self, name, int, 1, 1 << 24)
        check_number(self, "streams", int, 1, 4096)


def run(checkpoint: str, *, options: BenchOptions, llm_options: LLMOptions) -> None:
    from litgen.generate import bench
    from litgen.generate.llm import LLM

    llm_options = replace(
        llm_options,
        context=ContextOptions(max_batch_size=options.streams),
        engine=EngineOptions(**bench.PLAIN),
    )
    if options.random_weights:
        llm = bench.random_llm(checkpoint, llm_options)
    else:
        llm = LLM.from_options(checkpoint, llm_options)
    with llm:
        log(f"Placement: {llm.plan}")
        speed = bench.measure(
            llm,
            prompt_tokens=options.prompt_tokens,
            new_tokens=options.new_tokens,
            streams=options.streams,
            repeats=options.repeats,
        )
    if options.json:
        print(json.dumps(asdict(speed)))
    else:
        _print_table(speed, options)


def _print_table(speed: "Speed", options: BenchOptions) -> None:
    bandwidth = f"reading weights at {speed.decode_bytes_per_second / 1e9:.1f} GB/s"
    rows = [
        ("Decode", f"{speed.decode_tokens_per_second:10.1f} tokens/s, {bandwidth}"),
        (f"Prefill of {options.prompt_tokens} tokens", f"{speed.prefill_tokens_per_second:10.1f} tokens/s"),
        (f"Decode of {options.streams} streams", f"{speed.streams_tokens_per_second:10.1f} tokens/s"),
    ]
    for stage in speed.stages:
        rows.append((f"  {stage['name']} on {stage['device']}", f"{stage['busy']:10.0%} busy"))
    for label, figure in rows:
        print(f"{label:28}{figure}")
