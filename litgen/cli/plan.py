"""Show what would go on which device and whether it fits, from the config alone.

With --max_memory it plans for any machine, such as --devices cuda:0,cuda:1,cpu --max_memory 24GiB,12GiB,64GiB.
"""

import json
from dataclasses import dataclass

from litgen.cli.arguments import option_names
from litgen.generate.batch import interim
from litgen.generate.batch.interim import EngineOptions, LLMOptions
from litgen.options import TextOptions
from litgen.validation import JsonObject, format_bytes

LEFT_OUT = option_names(TextOptions, EngineOptions)  # they take no memory
_BAR_WIDTH = 40
_GLYPHS = {"weight_bytes": "█", "cache_bytes": "▓", "working_bytes": "▒"}
_LABELS = {"weight_bytes": "weights", "cache_bytes": "cache", "working_bytes": "working"}


@dataclass(frozen=True)
class PlanOptions:
    """How to show it.

    Args:
        json: Print the plan as JSON.
    """

    json: bool = False


def run(checkpoint: str, *, options: PlanOptions, llm_options: LLMOptions) -> int:
    from litgen.generate.plan_report import forecast

    plan = forecast(checkpoint, **interim.flat(llm_options))
    if options.json:
        print(json.dumps(plan))
        return 0

    for index, stage in enumerate(plan["stages"]):
        print(f"{stage['device']:8}{_format_bar(stage)}  {_format_layers(stage, is_root=index == 0)}")
        print(f"{'':8}{_format_ranks(stage)}{_format_sizes(stage)}")
    print("\n█ weights  ▓ cache  ▒ working memory  · free")
    if plan["fits"]:
        print(f"It fits, with a context of {plan['max_seq_length']} tokens. The cache holds {plan['cache_tokens']}.")
    if plan["advice"]:
        print(plan["advice"])
    if plan["download_bytes"]:
        print(f"The download is {format_bytes(plan['download_bytes'])}.")
    return 0 if plan["fits"] else 1


def _used_bytes(stage: JsonObject) -> int:
    return sum(stage[part] for part in _GLYPHS)


def _format_bar(stage: JsonObject) -> str:
    full_width_bytes = max(stage["usable_bytes"], _used_bytes(stage), 1)
    bar = ""
    drawn_bytes = 0
    for part, glyph in _GLYPHS.items():
        drawn_bytes += stage[part]
        bar = bar.ljust(round(_BAR_WIDTH * drawn_bytes / full_width_bytes), glyph)
    return bar.ljust(_BAR_WIDTH, "·")


def _format_layers(stage: JsonObject, *, is_root: bool) -> str:
    text = "no blocks"
    if stage["blocks"]:
        last_block = stage["first_block"] + stage["blocks"] - 1
        text = f"blocks {stage['first_block']}-{last_block}"
    if is_root:
        text += ", embedding and head"
    return text


def _format_ranks(stage: JsonObject) -> str:
    ranks = [f"{rank['rank']} on {rank['device']}" for rank in stage["ranks"]]
    if not ranks:
        return ""
    if len(ranks) == 1:
        return f"rank {ranks[0]}: "
    return f"each of ranks {', '.join(ranks)}: "


def _format_sizes(stage: JsonObject) -> str:
    sizes = [f"{label} {format_bytes(stage[part])}" for part, label in _LABELS.items()]
    free_bytes = stage["usable_bytes"] - _used_bytes(stage)
    if free_bytes >= 0:
        sizes.append(f"free {format_bytes(free_bytes)}")
    else:
        sizes.append(f"SHORT BY {format_bytes(-free_bytes)}")
    return ", ".join(sizes)
