"""How large an engine's cache can be."""

from collections import Counter

import torch

from litgen.errors import LitgenError
from litgen.model import GPT
from litgen.ops.batch import PAGE_SIZE, pages_for
from litgen.ops.memory import compute_dtype, free_memory

_SHARE_OF_FREE_MEMORY = 0.8  # the rest is for activations, and for others


def cache_capacity(model: GPT, length: int | None, sequences: int) -> tuple[int, int]:
    """The context length and the pages per block. With no `length`, the model's own, or as much of it as fits."""
    config = model.config
    page_bytes: Counter[torch.device] = Counter()
    for block in model.blocks:
        weight = next(block.parameters())
        width = compute_dtype(weight.device, weight.dtype).itemsize
        page_bytes[weight.device] += 2 * config.n_query_groups * config.head_size * PAGE_SIZE * width
    room = {device: int(free_memory(device) * _SHARE_OF_FREE_MEMORY) // size for device, size in page_bytes.items()}
    tightest = min(room, key=room.__getitem__)
    fitting = room[tightest] * PAGE_SIZE
    if fitting < (length or 1):
        raise LitgenError(
            f"{tightest} has memory for a cache of {fitting} tokens, not {length or model.max_seq_length}. "
            "Lower max_seq_length, or give that device fewer blocks."
        )
    length = length or min(model.max_seq_length, fitting)
    return length, min(room[tightest], sequences * pages_for(length))
