"""Undo what llama.cpp's converter does to an architecture's tensors, so that they are as transformers has them.

Each step changes a dict of one block's tensors, which are by their names within the block.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from torch import Tensor

from litgen.checkpoints.gguf.tensors import GgufTensor
from litgen.errors import LitgenError
from litgen.model import Config

Block = dict[str, GgufTensor]
Step = Callable[[Block, Config], None]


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
    if "ssm_out.weight" in block:  # a recurrent block has its own `attn_qkv`
        return
    queries, keys, values = config.qkv_rows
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


def restore_shared_gate(block: Block, config: Config) -> None:
    """Make the shared expert's gate, which is stored as a vector, a matrix of one row."""
    name = "ffn_gate_inp_shexp.weight"
    if name in block and len(block[name].shape) == 1:
        block[name] = replace(block[name], shape=(1, *block[name].shape))
