"""Undo what llama.cpp's converter does to an architecture's tensors, so that they are as transformers has them."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np
from torch import Tensor

from litgen.checkpoints.gguf.latent import LatentUp
from litgen.checkpoints.gguf.tensors import GgufTensor
from litgen.errors import LitgenError
from litgen.model import Config


class Block(dict[str, GgufTensor]):
    """A block's tensors by their names within it. Those that are in no block have the index None."""

    def __init__(self, index: int | None) -> None:
        super().__init__()
        self.index = index


type Step = Callable[[Block, Config], None]


def _split(block: Block, fused: str, sizes: dict[str, int]) -> None:
    """Replace a module that is several stacked with those, each of so many rows."""
    for kind in ("weight", "bias"):
        if f"{fused}.{kind}" in block:
            parts = block.pop(f"{fused}.{kind}").split(list(sizes.values()))
            for name, part in zip(sizes, parts, strict=True):
                if block.setdefault(f"{name}.{kind}", part) is not part:
                    raise LitgenError(f"{part.file.path} holds {name}.{kind} both alone and within {part.name}.")


def _reorder(block: Block, module: str, rows: np.ndarray) -> None:
    for name in (module, f"{module}.weight", f"{module}.bias"):
        if name in block:
            block[name] = block[name].take(rows)


def split_attention(block: Block, config: Config) -> None:
    """Separate queries, keys and values. Some architectures always have them fused, and any other may."""
    if block.index is None or block.index >= config.n_layer or config.is_recurrent(block.index):
        return
    queries, keys, values = config.qkv_rows_of(block.index)
    if config.attention_gate:  # it is stored beside each head's query
        queries *= 2
    _split(block, "attn_qkv", {"attn_q": queries, "attn_k": keys, "attn_v": values})


def split_experts(block: Block, config: Config) -> None:
    """Separate the gate and up matrices, where the converter was asked to store each expert's together."""
    fused = block.pop("ffn_gate_up_exps.weight", None)
    if fused is not None:
        rows = np.arange(config.n_expert * 2 * config.moe_intermediate_size).reshape(config.n_expert, 2, -1)
        block["ffn_gate_exps.weight"] = fused.take(rows[:, 0].ravel(), out_of=rows.size)
        block["ffn_up_exps.weight"] = fused.take(rows[:, 1].ravel(), out_of=rows.size)


def split_gate_and_up(block: Block, config: Config) -> None:
    _split(block, "ffn_up", dict.fromkeys(("ffn_gate", "ffn_up"), config.intermediate_size))


def rotate_halves(block: Block, config: Config) -> None:
    """Reorder each head's queries and keys: llama.cpp's Llama rotates neighbours, and we rotate halves."""
    for module, num_heads in (("attn_q", config.n_head), ("attn_k", config.n_query_groups)):
        rows = np.arange(num_heads * config.head_size).reshape(num_heads, config.head_size)
        size = config.rotary_size
        _reorder(block, module, np.concatenate([rows[:, 0:size:2], rows[:, 1:size:2], rows[:, size:]], 1).ravel())


def subtract_norm_offset(block: Block, config: Config) -> None:
    """Take back the one that the converter adds to each norm that adds it itself in transformers."""
    for name, tensor in block.items():
        if name.endswith("norm.weight") and name != "ssm_norm.weight":
            block[name] = replace(tensor, change=lambda weight: weight - config.norm_offset)


def split_attention_gate(block: Block, config: Config) -> None:
    """Separate each head's query from the gate of its output."""
    if "attn_q.weight" in block:
        both = block["attn_q.weight"]
        rows = np.arange(config.n_head * 2 * config.head_size).reshape(config.n_head, 2, -1)
        block["attn_q.weight"] = both.take(rows[:, 0].ravel(), out_of=rows.size)
        block["attn_gate.weight"] = both.take(rows[:, 1].ravel(), out_of=rows.size)


def _log_of_rate(negated_rate: Tensor) -> Tensor:
    return negated_rate.neg().log()


def restore_delta_net(block: Block, config: Config) -> None:
    """Group the value heads by their key head again: llama.cpp deals them out to the key heads in turn."""
    if "ssm_out.weight" not in block:
        return
    shape = config.recurrence
    width = shape.num_value_heads * shape.value_size
    _split(block, "attn_qkv_gate", {"attn_qkv": shape.channels, "attn_gate": width})
    _split(block, "ssm_beta_alpha", dict.fromkeys(("ssm_beta", "ssm_alpha"), shape.num_value_heads))
    if "ssm_a" in block:
        block["ssm_a"] = replace(block["ssm_a"], change=_log_of_rate)
    if shape.num_value_heads == shape.num_key_heads:
        return

    heads = np.arange(shape.num_value_heads).reshape(-1, shape.num_key_heads).T.ravel()
    values = np.arange(width).reshape(shape.num_value_heads, -1)[heads].ravel()
    num_queries_and_keys = shape.channels - width
    channels = np.concatenate([np.arange(num_queries_and_keys), num_queries_and_keys + values])
    for module in ("ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"):
        _reorder(block, module, heads)
    _reorder(block, "attn_qkv", channels)
    _reorder(block, "ssm_conv1d", channels)
    _reorder(block, "attn_gate", values)
    block["ssm_out.weight"] = block["ssm_out.weight"].reorder_columns(values)


def flatten_expert_biases(block: Block, config: Config) -> None:
    for name, tensor in block.items():
        if name.endswith("_exps.bias"):
            block[name] = replace(tensor, shape=(math.prod(tensor.shape),))


def restore_latent_attention(block: Block, config: Config) -> None:
    """Separate the latent from the rotary key, and join the two halves of the matrix that expands the latent."""
    _split(block, "attn_kv_a_mqa", {"attn_kv_a": config.kv_lora_rank or 0, "attn_k_rope": config.qk_rope_head_dim})
    if "attn_k_b.weight" in block and "attn_v_b.weight" in block:
        keys = block.pop("attn_k_b.weight")
        values = block.pop("attn_v_b.weight")
        block.setdefault("attn_kv_b.weight", LatentUp.join(keys, values))  # some files have the whole as well


def restore_shared_kv(block: Block, config: Config) -> None:
    """Give a block whose keys are also its values both, and take them from one that uses an earlier block's."""
    if block.index is None or block.index >= config.n_layer:
        return
    if config.reuses_kv(block.index):
        for name in ("attn_k.weight", "attn_v.weight", "attn_k_norm.weight"):
            block.pop(name, None)
    elif config.full_k_eq_v and config.block_kinds[block.index] == "full" and "attn_k.weight" in block:
        block.setdefault("attn_v.weight", block["attn_k.weight"])


def restore_shared_gate(block: Block, config: Config) -> None:
    """Make the shared expert's gate, which is stored as a vector, a matrix of one row."""
    name = "ffn_gate_inp_shexp.weight"
    if name in block and len(block[name].shape) == 1:
        block[name] = replace(block[name], shape=(1, *block[name].shape))
