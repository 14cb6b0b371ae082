"""Readers of the settings that several GGUF architectures share. Each returns keys of a `config.json`."""

from litgen.errors import LitgenError
from litgen.source.gguf.hyperparameters import Hyperparameters
from litgen.source.gguf.rope import rope_parameters
from litgen.source.reading import Settings

_EMBEDDING = "token_embd.weight"


def read_shape(keys: Hyperparameters) -> Settings:
    """Read what every architecture has."""
    if not keys.has_tensor(_EMBEDDING):
        raise LitgenError(f"{keys.model.name} is not a whole model: it has no {_EMBEDDING}.")
    return dict(
        vocab_size=keys.model.tensors[_EMBEDDING].shape[0],
        max_position_embeddings=keys.size("context_length"),
        num_hidden_layers=keys.size("block_count") - keys.get("nextn_predict_layers", 0),  # less the draft head's
        hidden_size=keys.size("embedding_length"),
        num_attention_heads=keys.size("attention.head_count"),
        tie_word_embeddings=not keys.has_tensor("output.weight"),
    )


def like_llama(keys: Hyperparameters, model_type: str) -> Settings:
    shape = read_shape(keys)
    num_heads = shape["num_attention_heads"]
    head_size = keys.size("attention.key_length", shape["hidden_size"] // num_heads)
    keys.expect("attention.value_length", head_size)
    return shape | dict(
        model_type=model_type,
        num_key_value_heads=keys.size("attention.head_count_kv", num_heads),
        head_dim=head_size,
        rms_norm_eps=keys.require("attention.layer_norm_rms_epsilon", float),
        rope_parameters=rope_parameters(keys, head_size),
        partial_rotary_factor=1.0,  # unless the rotary settings have another
    )


def dense_mlp(keys: Hyperparameters) -> Settings:
    return dict(intermediate_size=keys.size("feed_forward_length"))


def routed_experts(keys: Hyperparameters) -> Settings:
    return dict(num_local_experts=keys.size("expert_count"), num_experts_per_tok=keys.size("expert_used_count"))


def biases(keys: Hyperparameters) -> Settings:
    return dict(
        attention_bias=keys.has_tensor("blk.0.attn_output.bias"), mlp_bias=keys.has_tensor("blk.0.ffn_down.bias")
    )


def read_layer_types(keys: Hyperparameters, *, listed: str, period: str, default_period: int, kind: str) -> list[str]:
    """Read which blocks are of `kind` and not full: those flagged in a list, or all but the last of each period."""
    if keys.is_list(listed):
        flags = [bool(flag) for flag in keys.numbers(listed)]
        if listed != period:
            keys.find(period, int)  # the list supersedes it
    else:
        length = keys.size(period, default_period)
        flags = [(index + 1) % length > 0 for index in range(min(keys.size("block_count"), len(keys.model.tensors)))]
    return [kind if flag else "full_attention" for flag in flags]


def sliding_window(keys: Hyperparameters, default_period: int) -> Settings:
    window = keys.get("attention.sliding_window", 0)
    key = "attention.sliding_window_pattern"
    kind = "sliding_attention" if window else "full_attention"
    layer_types = read_layer_types(keys, listed=key, period=key, default_period=default_period, kind=kind)
    return dict(sliding_window=window or None, layer_types=layer_types)
