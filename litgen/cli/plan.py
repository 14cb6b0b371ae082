"""Show what would go on which device and whether it fits, from the config alone.

With --max_memory it plans for any machine, such as --devices cuda:0,cuda:1,cpu --max_memory 24GiB,12GiB,64GiB.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from litgen.cli.arguments import option_names
from litgen.options import EngineOptions, LLMOptions, TextOptions
from litgen.validation import format_bytes, parse_device_sizes

if TYPE_CHECKING:
    from litgen.generate.plan_report import PlanReport, StageReport

LEFT_OUT = option_names(TextOptions, EngineOptions)  # they take no memory
_BAR_WIDTH = 40
_GLYPHS = {"weights": "█", "cache": "▓", "working": "▒"}


@dataclass(frozen=True)
class PlanOptions:
    """How to show it.

    Args:
        bandwidth: How fast the GPUs read their memory, such as 936GB/s, or a figure for each device. It gives the speed
            estimate. By default the devices that are here are measured.
        json: Print the plan as JSON.
    """

    bandwidth: int | str | Sequence[int | str] | None = None
    json: bool = False

    def __post_init__(self) -> None:
        self.bytes_per_second  # noqa: B018  # for its errors

    @property
    def bytes_per_second(self) -> int | list[int] | None:
        return None if self.bandwidth is None else parse_device_sizes(self.bandwidth, "bandwidth", per="/s")


def run(checkpoint: str, *, options: PlanOptions, llm_options: LLMOptions) -> int:
    from litgen.generate.plan_report import plan_report

    plan = plan_report(checkpoint, llm_options, options.bytes_per_second)
    if options.json:
        print(json.dumps(plan))
        return 0

    for index, stage in enumerate(plan["stages"]):
        print(f"{stage['device']:8}{_format_bar(stage)}  {_format_layers(stage, is_root=index == 0)}")
        print(f"{'':8}{_format_ranks(stage)}{_format_sizes(stage)}")
    print("\n█ weights  ▓ cache  ▒ working memory  · free")
    if plan["fits"]:
        context = f"a context of {plan['max_seq_length']} tokens"
        print(f"It fits, with {context}. The cache holds {plan['cache_tokens']} tokens.")
        print(_format_speed(plan))
    if plan["advice"]:
        print(plan["advice"])
    if plan["download_bytes"]:
        print(f"The download is {format_bytes(plan['download_bytes'])}.")
    return 0 if plan["fits"] else 1


def _format_speed(plan: "PlanReport") -> str:
    speed = plan["decode_tokens_per_second"]
    if speed is None:
        unknown = ", ".join(each["device"] for each in plan["bandwidths"] if each["bytes_per_second"] is None)
        return f"For a speed estimate, give the bandwidth of {unknown}, as in --bandwidth 936GB/s."
    figures = []
    for each in plan["bandwidths"]:
        origin = " (measured here)" if each["is_measured"] else ""
        figures.append(f"{each['device']} at {(each['bytes_per_second'] or 0) / 1e9:.0f} GB/s{origin}")
    return f"One stream should decode about {speed:.1f} tokens/s, reading {', '.join(figures)}."


def _bytes_by_use(stage: "StageReport") -> dict[str, int]:
    return {"weights": stage["weight_bytes"], "cache": stage["cache_bytes"], "working": stage["working_bytes"]}


def _used_bytes(stage: "StageReport") -> int:
    return sum(_bytes_by_use(stage).values())


def _format_bar(stage: "StageReport") -> str:
    full_width_bytes = max(stage["usable_bytes"], _used_bytes(stage), 1)
    bar = ""
    drawn_bytes = 0
    for use, size in _bytes_by_use(stage).items():
        drawn_bytes += size
        bar = bar.ljust(round(_BAR_WIDTH * drawn_bytes / full_width_bytes), _GLYPHS[use])
    return bar.ljust(_BAR_WIDTH, "·")


def _format_layers(stage: "StageReport", *, is_root: bool) -> str:
    text = "no blocks"
    if stage["blocks"]:
        last_block = stage["first_block"] + stage["blocks"] - 1
        text = f"blocks {stage['first_block']}-{last_block}"
    if is_root:
        text += ", embedding and head"
    return text


def _format_ranks(stage: "StageReport") -> str:
    ranks = [f"{rank['rank']} on {rank['device']}" for rank in stage["ranks"]]
    if not ranks:
        return ""
    if len(ranks) == 1:
        return f"rank {ranks[0]}: "
    return f"each of ranks {', '.join(ranks)}: "


def _format_sizes(stage: "StageReport") -> str:
    sizes = [f"{use} {format_bytes(size)}" for use, size in _bytes_by_use(stage).items()]
    free_bytes = stage["usable_bytes"] - _used_bytes(stage)
    if free_bytes >= 0:
        sizes.append(f"free {format_bytes(free_bytes)}")
    else:
        sizes.append(f"SHORT BY {format_bytes(-free_bytes)}")
    return ", ".join(sizes)
