"""Gemma 4: dense, with experts, or with per-layer embeddings and shared keys and values."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from litgen.model.families import gemma3, llama, qwen3_moe
from litgen.model.families.family import (
    BlockMappings,
    Family,
    Settings,
    SourceTensor,
    WeightMapping,
    block_kinds,
    full_attention_every,
    in_blocks,
    require,
    stored,
    unsupported,
)

if TYPE_CHECKING:
    from litgen.model.config import Config

DEFAULTS: Settings = gemma3.DEFAULTS | dict(
    vocab_size=262144,
    num_hidden_layers=30,
    global_head_dim=512,
    sliding_window=512,
    hidden_size_per_layer_input=256,
    vocab_size_per_layer_input=262144,
    num_kv_shared_layers=0,
)
_UNIFIED_DEFAULTS: Settings = dict(max_position_embeddings=262144, sliding_window=1024, hidden_size_per_layer_input=0)
_ROPE: Settings = {"full_attention": dict(rope_type="proportional", partial_rotary_factor=0.25)}
_BLOCK: BlockMappings = {
    **gemma3.NORMS,
    "attn.q": "self_attn.q_proj",
    "post_dense_norm": "post_feedforward_layernorm_1",
    "router_norm": SourceTensor("router.scale", is_bare=True),
    "moe_norm": "pre_feedforward_layernorm_2",
    "moe.gate": "router.proj",
    "moe.expert_scales": SourceTensor("router.per_expert_scale", is_bare=True),
    **qwen3_moe.fused_experts("moe.experts", "experts"),
    "post_moe_norm": "post_feedforward_layernorm_2",
    "per_layer.gate": "per_layer_input_gate",
    "per_layer.proj": "per_layer_projection",
    "per_layer.norm": "post_per_layer_input_norm",
    "output_scale": SourceTensor("layer_scalar", is_bare=True),
}
# Quantisers store each expert by itself.
_SEPARATE_EXPERTS = {
    "moe.experts.fc_1": "experts.{expert}.gate_proj",
    "moe.experts.fc_2": "experts.{expert}.up_proj",
    "moe.experts.proj": "experts.{expert}.down_proj",
}
_PER_LAYER_EMBEDDING = {
    "transformer.per_layer.wte": stored("embed_tokens_per_layer"),
    "transformer.per_layer.proj": stored("per_layer_model_projection"),
    "transformer.per_layer.norm": stored("per_layer_projection_norm"),
}
_KEYS_AS_VALUES = in_blocks(
    "layers.{}.", {"attn.qkv": stored("self_attn.q_proj", "self_attn.k_proj", "self_attn.k_proj")}
)


def _full_attention_heads(settings: Settings, kinds: list[str]) -> Settings:
    """Read the heads of the blocks with full attention, which later versions of transformers list block by block."""
    if "per_layer_config" not in settings:
        num_kv_heads = settings.get("num_global_key_value_heads") if settings.get("attention_k_eq_v") else None
        return dict(full_head_size=settings["global_head_dim"], full_n_query_groups=num_kv_heads)
    by_block = {int(index): changes for index, changes in (settings["per_layer_config"] or {}).items() if changes}
    full = by_block.get(len(kinds) - 1, {})
    expected = {index: full for index, kind in enumerate(kinds) if full and kind == "full"}
    if by_block != expected or full.keys() - {"head_dim", "num_key_value_heads"}:
        raise unsupported("per_layer_config", settings["per_layer_config"])
    return dict(full_head_size=full.get("head_dim"), full_n_query_groups=full.get("num_key_value_heads"))


def read_config(settings: Settings) -> Settings:
    settings = DEFAULTS | settings
    require(settings, use_bidirectional_attention="vision")  # which leaves text causal
    rope = settings.get("rope_parameters") or _ROPE
    as_gemma3 = dict(rope_parameters=rope, use_bidirectional_attention=None, final_logit_softcapping=None)
    kinds = list(block_kinds(settings, full_attention_every(6, "sliding")))
    kinds[-1] = "full"  # as transformers makes it
    values = gemma3.read_config(settings | as_gemma3) | _full_attention_heads(settings, kinds)
    values |= dict(
        block_kinds=kinds,
        norm_offset=0.0,
        norm_v=True,
        attention_scores_scalar=1.0,
        full_k_eq_v=bool(settings.get("attention_k_eq_v")),
        n_shared_kv_blocks=settings["num_kv_shared_layers"],
        scale_block_output=True,
        final_logit_softcapping=settings.get("final_logit_softcapping") or None,
    )
    if settings.get("use_double_wide_mlp"):
        values["shared_kv_intermediate_size"] = 2 * settings["intermediate_size"]
    if settings["hidden_size_per_layer_input"]:
        values["per_layer_embedding_size"] = settings["hidden_size_per_layer_input"]
        values["per_layer_vocab_size"] = settings["vocab_size_per_layer_input"]
    if settings.get("enable_moe_block"):
        values |= dict(
            parallel_experts=True,
            n_expert=settings["num_experts"],
            n_expert_per_token=settings["top_k_experts"],
            moe_intermediate_size=settings["moe_intermediate_size"],
            norm_topk_prob=True,
        )
    return values


def read_unified(settings: Settings) -> Settings:
    return read_config(_UNIFIED_DEFAULTS | settings)


def _unused_kv_modules(settings: Settings) -> list[str]:
    """Name what some checkpoints store for the blocks that take their keys and values from another."""
    settings = DEFAULTS | settings
    num_blocks = settings["num_hidden_layers"]
    blocks = range(num_blocks - settings["num_kv_shared_layers"], num_blocks)
    return [f"layers.{index}.self_attn.{name}" for index in blocks for name in ("k_proj", "v_proj", "k_norm")]


def _block_overrides(config: "Config", block_index: int) -> dict[str, WeightMapping]:
    if config.full_k_eq_v and config.block_kinds[block_index] == "full":
        return _KEYS_AS_VALUES
    return {}


def _family(read: Callable[[Settings], Settings]) -> Family:
    family = llama.family(read, _BLOCK, aliases=_SEPARATE_EXPERTS)
    modules = {**family.modules, **_PER_LAYER_EMBEDDING}
    return replace(family, modules=modules, unused_modules=_unused_kv_modules, block_overrides=_block_overrides)


FAMILY = _family(read_config)
UNIFIED = _family(read_unified)
