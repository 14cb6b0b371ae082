"""Show what would go on which device and whether it fits, from the config alone.

With --max_memory it plans for any machine, such as --devices cuda:0,cuda:1,cpu --max_memory 24GiB,12GiB,64GiB.
"""

import json
from dataclasses import dataclass
from typing import Any

from litgen.options import AdapterOptions, ContextOptions, LoadOptions, ParallelOptions, llm_options
from litgen.validation import format_bytes

_BAR = 40
_PARTS = {"weight_bytes": "█", "cache_bytes": "▓", "working_bytes": "▒"}


@dataclass(frozen=True)
class PlanOptions:
    """How to show it.

    Args:
        json: Print the plan as JSON.
    """

    json: bool = False


OPTIONS = (PlanOptions, LoadOptions, ParallelOptions, AdapterOptions, ContextOptions)
DEFAULTS: dict[str, Any] = {}


def _draw(stage: dict[str, Any], is_root: bool) -> str:
    used, bar = 0, ""
    whole = max(stage["usable_bytes"], sum(stage[part] for part in _PARTS), 1)
    for part, glyph in _PARTS.items():
        used += stage[part]
        bar = bar.ljust(round(_BAR * used / whole), glyph)
    first, count, free = stage["first_block"], stage["blocks"], stage["usable_bytes"] - used
    holds = f"blocks {first}-{first + count - 1}" if count else "no blocks"
    sizes = ", ".join(
        f"{part.removesuffix('_bytes').replace('weight', 'weights')} {format_bytes(stage[part])}" for part in _PARTS
    )
    if ranks := ", ".join(f"{rank['rank']} on {rank['device']}" for rank in stage["ranks"]):
        sizes = f"{'each of ranks' if stage['ranks'][1:] else 'rank'} {ranks}: {sizes}"
    return (
        f"{stage['device']:8}{bar.ljust(_BAR, '·')}  {holds}{', embedding and head' * is_root}\n"
        f"{'':8}{sizes}, {'free' if free >= 0 else 'SHORT BY'} {format_bytes(abs(free))}"
    )


def run(values: dict[str, Any]) -> int:
    from litgen.generate.plan_report import forecast

    plan = forecast(values["checkpoint"], **llm_options(values))
    if values["json"]:
        print(json.dumps(plan))
        return 0
    print(*(_draw(stage, not index) for index, stage in enumerate(plan["stages"])), sep="\n")
    print("\n█ weights  ▓ cache  ▒ working memory  · free")
    if plan["fits"]:
        print(f"It fits, with a context of {plan['max_seq_length']} tokens. The cache holds {plan['cache_tokens']}.")
    if plan["advice"]:
        print(plan["advice"])
    if plan["download_bytes"]:
        print(f"The download is {format_bytes(plan['download_bytes'])}.")
    return 0 if plan["fits"] else 1
