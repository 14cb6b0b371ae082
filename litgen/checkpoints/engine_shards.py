"""What vLLM and Aphrodite save: each rank's slices of a Llama-shaped model, with some matrices fused."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from litgen.checkpoints.files import StoredTensor
from litgen.checkpoints.stitched import Patch, stitched
from litgen.errors import LitgenError
from litgen.model import Config

_NOT_WEIGHTS = ("._q_scale", "._k_scale", "._v_scale", "._prob_scale", ".cos_sin_cache")
_BY_COLUMNS, _BY_VOCABULARY = ("o_proj.weight", "down_proj.weight"), ("embed_tokens.weight", "lm_head.weight")


def _from_row(tensor: StoredTensor, start: int) -> Callable[[slice], Tensor]:
    return lambda which: tensor.rows(slice(start + which.start, start + which.stop))


def _unfused(name: str, parts: Sequence[StoredTensor], config: Config) -> dict[str, StoredTensor]:
    """`q_proj`, `k_proj` and `v_proj`, or `gate_proj` and `up_proj`."""
    fused, ranks = name.split(".")[-2], len(parts)
    totals = dict.fromkeys(("gate_proj", "up_proj"), config.intermediate_size)
    if fused == "qkv_proj":
        totals = dict(zip(("q_proj", "k_proj", "v_proj"), config.qkv_rows, strict=True))
    least = config.head_size if fused == "qkv_proj" else 1  # with more ranks than KV heads, several hold each
    sizes = [max(total // ranks, least) for total in totals.values()]
    if parts[0].shape[0] != sum(sizes) or any(total % size for total, size in zip(totals.values(), sizes, strict=True)):
        raise LitgenError(
            f"{name} in {parts[0].file.path} has {parts[0].shape[0]} rows, which is not one rank's share if there are "
            f"{ranks}. Is a rank's file missing?"
        )
    tensors, start = {}, 0
    for (own, total), size in zip(totals.items(), sizes, strict=True):
        firsts = (rank * (total // size) // ranks * size for rank in range(ranks))
        patches = [
            Patch(_from_row(part, start), np.arange(size) + first) for part, first in zip(parts, firsts, strict=True)
        ]
        tensors[name.replace(fused, own)], start = stitched(parts, patches, (total, *parts[0].shape[1:])), start + size
    return tensors


def join_ranks(ranks: Sequence[dict[str, StoredTensor]], config: Config, where: str) -> dict[str, StoredTensor]:
    """Whole tensors, with the names that Llama has in transformers."""
    if config.n_expert or "recurrent" in config.block_kinds or config.norm_class_name != "RMSNorm":
        raise LitgenError(f"{where} holds an engine's shards, which are supported only for Llama-shaped families.")
    tensors: dict[str, StoredTensor] = {}
    for name in dict.fromkeys(name for rank in ranks for name in rank if not name.endswith(_NOT_WEIGHTS)):
        parts = [rank[name] for rank in ranks if name in rank]
        if len(parts) < len(ranks) or len({part.shape for part in parts}) > 1:
            raise LitgenError(f"The ranks of {where} do not all have {name} alike. Is a part missing?")
        rows, *width = parts[0].shape or (1,)
        if ".qkv_proj." in name or ".gate_up_proj." in name:
            tensors |= _unfused(name, parts, config)
        elif name.endswith(_BY_COLUMNS):
            patches = [Patch(p.rows, np.arange(rows), np.arange(width[0]) + r * width[0]) for r, p in enumerate(parts)]
            tensors[name] = stitched(parts, patches, (rows, len(parts) * width[0]))
        elif name.endswith(_BY_VOCABULARY):
            # The vocabulary is padded to 64. With LoRA on, each rank has more rows after its share of that.
            wanted = config.padded_vocab_size
            share = min(rows, -(-wanted // 64) * 64 // len(parts))
            patches = [Patch(part.rows, np.arange(share) + rank * share) for rank, part in enumerate(parts)]
            tensors[name] = stitched(parts, patches, (min(wanted, share * len(parts)), *width))
        else:
            tensors[name] = parts[0]
    return tensors
