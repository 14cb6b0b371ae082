"""Measure decode, prefill and many-stream speed on this machine's devices.

Speculation and prefix reuse are off, and the prompts are random tokens.
"""

import json
from dataclasses import asdict, dataclass
from typing import Any

from litgen.cli.common import say
from litgen.options import LoadOptions, ParallelOptions, llm_options
from litgen.validation import check_number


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
        for name in ("prompt_tokens", "new_tokens", "streams", "repeats"):
            check_number(self, name, int, 1, 4096 if name == "streams" else 1 << 24)


OPTIONS = (BenchOptions, LoadOptions, ParallelOptions)
DEFAULTS: dict[str, Any] = {}


def run(values: dict[str, Any]) -> None:
    from litgen.generate import bench
    from litgen.generate.llm import LLM

    options = llm_options(values) | bench.PLAIN | {"max_batch_size": values["streams"]}
    opener = bench.random_llm if values["random_weights"] else LLM
    with opener(values["checkpoint"], **options) as llm:
        say(f"Placement: {llm.plan}")
        speed = bench.measure(llm, *(values[name] for name in ("prompt_tokens", "new_tokens", "streams", "repeats")))
    if values["json"]:
        print(json.dumps(asdict(speed)))
        return
    bandwidth = speed.decode_bytes_per_second / 1e9
    print(f"{'Decode':28}{speed.decode_tokens_per_second:10.1f} tokens/s, reading weights at {bandwidth:.1f} GB/s")
    print(
        f"Prefill of {values['prompt_tokens']} tokens".ljust(28) + f"{speed.prefill_tokens_per_second:10.1f} tokens/s"
    )
    print(f"Decode of {values['streams']} streams".ljust(28) + f"{speed.streams_tokens_per_second:10.1f} tokens/s")
    for stage in speed.stages:
        print(f"  {stage['name']} on {stage['device']}".ljust(28) + f"{stage['busy']:10.0%} busy")
