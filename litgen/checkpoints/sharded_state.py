"""What vLLM and Aphrodite save: each tensor-parallel rank's slices of a model, with some matrices fused."""

from collections.abc import Callable, Sequence

import numpy as np
from torch import Tensor

from litgen.checkpoints.files import StoredTensor
from litgen.checkpoints.merge_shards import TensorShard, merge_shards
from litgen.checkpoints.names import is_unused_part
from litgen.errors import LitgenError
from litgen.model import Config

_BUFFERS = ("._q_scale", "._k_scale", "._v_scale", "._prob_scale", ".cos_sin_cache")

# How a module is cut among the ranks, by its name in Llama, OPT or GPT-NeoX. Every rank has the whole of any other.
_COLUMN_PARALLEL = ("fc1", "dense_h_to_4h")  # by output rows, bias included
_ROW_PARALLEL = ("o_proj", "down_proj", "out_proj", "fc2", "dense", "dense_4h_to_h")  # by input columns
_VOCAB_PARALLEL = ("embed_tokens", "lm_head", "embed_in", "embed_out")

_VOCAB_PADDING = 64
_LORA_VOCAB_PADDING = 256  # of the head with LoRA on. The rows kept for adapters' tokens are a multiple of it too


def _from_row(tensor: StoredTensor, start: int) -> Callable[[slice], Tensor]:
    return lambda which: tensor.rows(slice(start + which.start, start + which.stop))


def _wrong_shard_size(part: StoredTensor, num_ranks: int) -> LitgenError:
    return LitgenError(
        f"{part.name} in {part.file.path} has {part.shape[0]} rows, which is not one rank's share if there are "
        f"{num_ranks}. Is a rank's file missing, or is the config another model's?"
    )


def _unfuse(parts: Sequence[StoredTensor], totals: Sequence[int], min_rows: int = 1) -> list[StoredTensor]:
    """Split a fused matrix into whole ones of `totals` rows. Each rank holds its slice of one after the other.

    A slice has at least `min_rows`: with more ranks than KV heads, several ranks hold each head.
    """
    num_ranks = len(parts)
    sizes = [max(total // num_ranks, min_rows) for total in totals]
    if parts[0].shape[0] != sum(sizes) or any(total % size for total, size in zip(totals, sizes, strict=True)):
        raise _wrong_shard_size(parts[0], num_ranks)
    tensors = []
    start = 0
    for total, size in zip(totals, sizes, strict=True):
        shards = []
        for rank, part in enumerate(parts):
            first = rank * (total // size) // num_ranks * size
            shards.append(TensorShard(_from_row(part, start), np.arange(size) + first))
        tensors.append(merge_shards(parts, shards, (total, *parts[0].shape[1:])))
        start += size
    return tensors


def _interleave_heads(parts: Sequence[StoredTensor], config: Config) -> StoredTensor:
    """Join GPT-NeoX's `query_key_value`, which transformers orders by head and the engines by query, key and value."""
    total = sum(config.qkv_rows)
    rows = np.arange(total).reshape(config.n_head, 3, config.head_size)
    shards = [
        TensorShard(tensor.rows, rows[:, index].ravel()) for index, tensor in enumerate(_unfuse(parts, config.qkv_rows))
    ]
    return merge_shards(parts, shards, (total, *parts[0].shape[1:]))


def _join_rows(parts: Sequence[StoredTensor], shard_size: int, total: int) -> StoredTensor:
    """Stack the first `shard_size` rows of each rank, up to `total`."""
    shards = [TensorShard(part.rows, np.arange(shard_size) + rank * shard_size) for rank, part in enumerate(parts)]
    return merge_shards(parts, shards, (total, *parts[0].shape[1:]))


def _join_columns(parts: Sequence[StoredTensor]) -> StoredTensor:
    num_rows, shard_size = parts[0].shape
    shards = [
        TensorShard(part.rows, np.arange(num_rows), np.arange(shard_size) + rank * shard_size)
        for rank, part in enumerate(parts)
    ]
    return merge_shards(parts, shards, (num_rows, len(parts) * shard_size))


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _check_padding_is_zero(parts: Sequence[StoredTensor], shard_size: int, vocab_size: int) -> None:
    """Refuse a layout that would drop rows with values, which then are probably tokens' rows."""
    for rank, part in enumerate(parts):
        num_tokens = min(max(vocab_size - rank * shard_size, 0), shard_size)
        has_values = num_tokens < part.shape[0] and bool(part.rows(slice(num_tokens, part.shape[0])).any())
        part.file.close()
        if has_values:
            raise LitgenError(
                f"{part.name} in {part.file.path} has values from row {num_tokens} on, where a vocabulary of "
                f"{vocab_size} leaves only padding. Check the config, or save the shards again with LoRA off."
            )


def _join_vocabulary(parts: Sequence[StoredTensor], vocab_size: int) -> StoredTensor:
    """Join an embedding or a head, without its padding.

    The engine pads the vocabulary and cuts it evenly. With LoRA on, each rank's share is followed by rows for the
    adapters' tokens. The two paddings are equal or differ by less than 256, so the count of rows tells them apart.
    """
    num_ranks = len(parts)
    num_rows = parts[0].shape[0]
    if num_rows * num_ranks in (vocab_size, _round_up(vocab_size, _VOCAB_PADDING)):
        return _join_rows(parts, num_rows, vocab_size)
    for multiple in (_VOCAB_PADDING, _LORA_VOCAB_PADDING):
        padded = _round_up(vocab_size, multiple)
        num_lora_rows = num_rows * num_ranks - padded
        if num_lora_rows >= 0 and num_lora_rows % _LORA_VOCAB_PADDING == 0 and padded % num_ranks == 0:
            _check_padding_is_zero(parts, padded // num_ranks, vocab_size)
            return _join_rows(parts, padded // num_ranks, vocab_size)
    raise LitgenError(
        f"{parts[0].name} in {parts[0].file.path} has {num_rows} rows on each of {num_ranks} ranks, which no known "
        f"padding of a vocabulary of {vocab_size} gives. Is a rank's file missing, or is the config another model's?"
    )


def _join(name: str, parts: Sequence[StoredTensor], config: Config) -> dict[str, StoredTensor]:
    """Return the whole tensors that the ranks' parts of one stored tensor hold."""
    path, _, kind = name.rpartition(".")
    module = path.rpartition(".")[2]

    def named(modules: Sequence[str], tensors: Sequence[StoredTensor]) -> dict[str, StoredTensor]:
        return {name.replace(module, own): tensor for own, tensor in zip(modules, tensors, strict=True)}

    if kind not in ("weight", "bias"):
        return {name: parts[0]}
    if module == "qkv_proj":
        return named(("q_proj", "k_proj", "v_proj"), _unfuse(parts, config.qkv_rows, config.head_size))
    if module == "gate_up_proj":
        return named(("gate_proj", "up_proj"), _unfuse(parts, [config.intermediate_size] * 2))
    if module == "query_key_value":
        return {name: _interleave_heads(parts, config)}
    if module in _COLUMN_PARALLEL:
        return named([module], _unfuse(parts, [config.intermediate_size]))
    if module in _ROW_PARALLEL and kind == "weight":
        return {name: _join_columns(parts)}
    if module in _VOCAB_PARALLEL:
        return {name: _join_vocabulary(parts, config.padded_vocab_size)}
    return {name: parts[0]}


def join_ranks(ranks: Sequence[dict[str, StoredTensor]], config: Config, where: str) -> dict[str, StoredTensor]:
    """Return whole tensors, with the names and the order of rows that Llama, OPT or GPT-NeoX has in transformers."""
    tensors: dict[str, StoredTensor] = {}
    for name in dict.fromkeys(name for rank in ranks for name in rank):
        if name.endswith(_BUFFERS) or is_unused_part(name):
            continue
        parts = [rank[name] for rank in ranks if name in rank]
        if len(parts) < len(ranks) or len({part.shape for part in parts}) > 1:
            raise LitgenError(f"The ranks of {where} do not all have {name} alike. Is a part missing?")
        tensors |= _join(name.replace(".base_layer.", "."), parts, config)  # LoRA wraps each layer that it can adapt
    return tensors
