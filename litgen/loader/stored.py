"""Open a checkpoint's tensors, whichever layout its files have."""

from collections.abc import Mapping

from litgen.checkpoints.files import StoredTensor
from litgen.checkpoints.gguf.architectures import open_gguf
from litgen.checkpoints.names import is_unused_part
from litgen.checkpoints.native import MERGED, open_saved
from litgen.checkpoints.quant_config import scheme_of
from litgen.checkpoints.quantised import join_quantised
from litgen.checkpoints.sharded_state import join_ranks
from litgen.checkpoints.stacks import as_listed
from litgen.checkpoints.tensors import open_tensors
from litgen.errors import LitgenError
from litgen.loader.weight_mapping import Stored
from litgen.model import Config
from litgen.model.families import family_of, gpt_neox, llama, opt, phi3
from litgen.model.families.family import Family
from litgen.source import PART, Source


def _written_by_engine(source: Source, tensors: dict[str, StoredTensor], family: Family) -> bool:
    """Tell whether the tensors of a single rank are in vLLM's layout."""
    if source.weight_files()[0] == PART.format(0, 0):
        return True
    if any(getattr(tensor.file, "markers", None) for tensor in tensors.values()):
        return True
    if family is gpt_neox.FAMILY:  # whose weights have the same names and shapes in both layouts
        return any(name.endswith(".attn._k_scale") for name in tensors)
    if family is phi3.FAMILY:  # which is fused in transformers too
        return False
    fused = [name for name in tensors if ".gate_up_proj." in name or ".qkv_proj." in name]
    return not all(map(is_unused_part, fused))


def _can_join_ranks(family: Family, config: Config) -> bool:
    if family is opt.FAMILY or family is gpt_neox.FAMILY:
        return True
    if config.kv_lora_rank or config.scale_block_output:
        return False
    return config.norm_class_name == "RMSNorm" and not config.n_expert and "recurrent" not in config.block_kinds


def open_checkpoint(source: Source, config: Config) -> tuple[Mapping[str, Stored], Family]:
    """Return a checkpoint's whole tensors, and the family whose names they have."""
    if source.gguf is not None:
        return open_gguf(source.gguf, config)
    family, settings = family_of(source)
    if source.manifest is not None:
        return {name: tensor for name, tensor in open_saved(source).items() if not name.endswith(MERGED)}, family
    ranks = [open_tensors(source, files) for files in source.rank_files()] or [open_tensors(source)]
    scheme = scheme_of(source)
    if len(ranks) == 1 and not _written_by_engine(source, ranks[0], family):
        tensors = as_listed(ranks[0], family, settings, config)
        return (tensors if scheme is None else join_quantised(tensors, scheme, source.name)), family
    if scheme is not None:
        raise LitgenError(f"{source.name} holds an engine's shards of quantised weights, which are not supported.")
    if not _can_join_ranks(family, config):
        raise LitgenError(
            f"{source.name} holds an engine's shards, which are supported only for OPT, GPT-NeoX and Llama-shaped "
            "families with no experts."
        )
    if family is phi3.FAMILY:  # joining splits its fused matrices
        family = llama.FAMILY
    return join_ranks(ranks, config, source.name), family
