"""Open a checkpoint's tensors, whichever layout its files have."""

from typing import Any

import torch

from litgen.checkpoints.engine_shards import join_ranks
from litgen.checkpoints.saved import MERGED, open_saved
from litgen.checkpoints.schemes import scheme_of
from litgen.checkpoints.tensors import open_tensors
from litgen.errors import LitgenError
from litgen.model import Config
from litgen.model.families import family_of, llama, phi3
from litgen.model.families.family import Family
from litgen.source import PART, Source


def stored_dtype(source: Source) -> torch.dtype:
    """What the config says that the weights are."""
    config = source.settings("config.json")
    named = (
        settings.get(key) for settings in (config, config.get("text_config") or {}) for key in ("dtype", "torch_dtype")
    )
    return next((getattr(torch, name) for name in named if name in ("float16", "bfloat16", "float32")), torch.float32)


def open_checkpoint(source: Source, config: Config) -> tuple[dict[str, Any], Family]:
    """Whole tensors, and the family whose names they have."""
    family = family_of(source)[0]
    if source.manifest is not None:
        return {name: tensor for name, tensor in open_saved(source).items() if not name.endswith(MERGED)}, family
    ranks = [open_tensors(source, files) for files in source.rank_files()] or [open_tensors(source)]
    is_fused = any(".gate_up_proj." in name or ".qkv_proj." in name for name in ranks[0]) and family is not phi3.FAMILY
    is_marked = any(getattr(tensor.file, "markers", None) for tensor in ranks[0].values())
    if len(ranks) == 1 and not (is_fused or is_marked or source.weight_files()[0] == PART.format(0, 0)):
        return ranks[0], family
    if scheme_of(source) is not None:
        raise LitgenError(f"{source.name} holds an engine's shards of quantised weights, which are not supported.")
    return join_ranks(ranks, config, source.name), llama.FAMILY if family is phi3.FAMILY else family
