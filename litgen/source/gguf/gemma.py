"""Translate the metadata of Gemma 3 and Gemma 4, whose sliding and full blocks have settings of their own."""

from litgen.errors import LitgenError
from litgen.source.gguf.common import dense_mlp, like_llama, read_shape, sliding_window
from litgen.source.gguf.hyperparameters import Hyperparameters
from litgen.source.gguf.rope import FACTORS
from litgen.source.reading import Settings

_GEMMA3_27B_BLOCKS = 62
_STILL = 1e20  # a divisor of a frequency from which the pair does not rotate


def _with_local_rope(keys: Hyperparameters, full: Settings) -> Settings:
    local = dict(rope_type="default", rope_theta=keys.get("rope.freq_base_swa", 10000.0))
    return dict(full_attention=full, sliding_attention=local)


def gemma3(keys: Hyperparameters) -> Settings:
    config = like_llama(keys, "gemma3_text") | dense_mlp(keys) | sliding_window(keys, default_period=6)
    config["rope_parameters"] = _with_local_rope(keys, config["rope_parameters"])
    # The file does not record this. It is the size of a head in all but the largest model.
    config["query_pre_attn_scalar"] = config["head_dim"]
    if config["num_hidden_layers"] == _GEMMA3_27B_BLOCKS:
        config["query_pre_attn_scalar"] = config["hidden_size"] // config["num_attention_heads"]
    return config


def _proportional_rope(keys: Hyperparameters, head_size: int) -> Settings:
    """Read which of a full block's pairs rotate. The converter gives the others a huge divisor."""
    factors = keys.model.vector(FACTORS) if keys.has_tensor(FACTORS) else []
    num_rotating = factors.count(1.0)
    if 2 * len(factors) != head_size or not all(factor > _STILL for factor in factors[num_rotating:]):
        raise LitgenError(f"{FACTORS} in {keys.model.name} is missing, or is not that of Gemma 4's rotary embedding.")
    return dict(
        rope_type="proportional",
        rope_theta=keys.get("rope.freq_base", 1e6),
        partial_rotary_factor=num_rotating / len(factors),
    )


def _two_sizes(keys: Hyperparameters, key: str, is_second: list[bool]) -> tuple[int, int]:
    """Read a size that may be listed by block. Return that of the blocks that are not `is_second`, and of the rest."""
    if not keys.is_list(key):
        return keys.size(key), keys.size(key)
    sizes = [int(size) for size in keys.numbers(key)]
    by_group = dict(zip(is_second, sizes, strict=False))
    if not sizes or sizes != [by_group.get(group) for group in is_second]:
        raise keys.unsupported(key, sizes)
    return by_group.get(False, sizes[0]), by_group.get(True, sizes[0])


def _gemma4_attention(keys: Hyperparameters) -> Settings:
    config = sliding_window(keys, default_period=6)
    is_full = [kind == "full_attention" for kind in config["layer_types"]]
    if not is_full or not is_full[-1]:
        raise keys.unsupported("attention.sliding_window_pattern", "a sliding last block")
    head_size = keys.size("attention.key_length_swa")
    full_head_size = keys.size("attention.key_length")
    for suffix, size in (("_swa", head_size), ("", full_head_size)):
        keys.expect(f"attention.value_length{suffix}", size)
        keys.expect(f"rope.dimension_count{suffix}", size)
    num_kv_heads, num_full_kv_heads = _two_sizes(keys, "attention.head_count_kv", is_full)
    full_heads = dict(head_dim=full_head_size, num_key_value_heads=num_full_kv_heads)
    first_full = f"blk.{is_full.index(True)}"
    return config | dict(
        head_dim=head_size,
        num_key_value_heads=num_kv_heads,
        per_layer_config={index: full_heads for index, full in enumerate(is_full) if full},
        attention_k_eq_v=not any(keys.has_tensor(f"{first_full}.{name}.weight") for name in ("attn_v", "attn_qkv")),
        num_kv_shared_layers=keys.get("attention.shared_kv_layers", 0),
        rope_parameters=_with_local_rope(keys, _proportional_rope(keys, full_head_size)),
    )


def gemma4(keys: Hyperparameters) -> Settings:
    config = read_shape(keys) | _gemma4_attention(keys)
    num_blocks = len(config["layer_types"])
    reuses_kv = [index >= num_blocks - config["num_kv_shared_layers"] for index in range(num_blocks)]
    size, later_size = _two_sizes(keys, "feed_forward_length", reuses_kv)
    if later_size not in (size, 2 * size):
        raise keys.unsupported("feed_forward_length", [size, later_size])
    num_experts = keys.get("expert_count", 0)
    return config | dict(
        model_type="gemma4_text",
        rms_norm_eps=keys.require("attention.layer_norm_rms_epsilon", float),
        intermediate_size=size,
        use_double_wide_mlp=later_size != size,
        hidden_size_per_layer_input=keys.get("embedding_length_per_layer_input", 0),
        vocab_size_per_layer_input=config["vocab_size"],
        final_logit_softcapping=keys.get("final_logit_softcapping", 0.0) or None,
        enable_moe_block=num_experts > 0,
        num_experts=num_experts,
        top_k_experts=keys.get("expert_used_count", 0),
        moe_intermediate_size=keys.find("expert_feed_forward_length", int),
    )
