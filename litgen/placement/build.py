"""Turn a model and a plan into a model that runs."""

import warnings
from itertools import pairwise

import torch

from litgen.errors import LitgenError
from litgen.model import GPT
from litgen.model.gpt import check_length
from litgen.ops.memory import memory_errors
from litgen.ops.transfer import copies_directly
from litgen.placement.hooks import join_blocks
from litgen.placement.matching import some
from litgen.placement.plan import Plan
from litgen.placement.weights import load_weights, move_weights, randomise_weights
from litgen.source import Source


def is_on_meta(model: GPT) -> bool:
    """Whether the model has no weights. Having only some is an error."""
    absent = [name for name, parameter in model.named_parameters() if parameter.is_meta]
    if 0 < len(absent) < len(list(model.parameters())):
        raise LitgenError(f"The model is only partly loaded. These are still on the meta device: {some(absent)}.")
    return bool(absent)


def place(model: GPT, plan: Plan, max_seq_length: int, precision: str | None, source: Source | None) -> None:
    """Give the model its weights, rotary tables and hooks. It is left without a cache."""
    check_length(max_seq_length, model.config)
    model.clear_kv_cache()
    for neighbours in pairwise([plan.root, *plan.block_devices, plan.root]):
        copies_directly(*neighbours)  # found out before the long load
    with torch.inference_mode(False), torch.no_grad(), memory_errors("Use more devices, or split to spare that one."):
        if source is not None:
            load_weights(model, plan, precision, source)
        elif is_on_meta(model):
            warnings.warn(
                "The model is on the meta device and has no checkpoint, so it gets random weights.", stacklevel=3
            )
            randomise_weights(model, plan, precision)
        else:
            move_weights(model, plan, precision)
        model.max_seq_length = max_seq_length
    join_blocks(model, plan)
