"""MiniMax M2."""

from dataclasses import replace

from litgen.model.families import deepseek_v3, llama, mistral
from litgen.model.families.family import Settings, SourceTensor, refuse, require, unsupported

DEFAULTS: Settings = dict(
    max_position_embeddings=196608,
    vocab_size=200064,
    num_hidden_layers=62,
    hidden_size=3072,
    intermediate_size=1536,
    num_attention_heads=48,
    num_key_value_heads=8,
    head_dim=128,
    rope_theta=5e6,
    num_local_experts=256,
    num_experts_per_tok=8,
)


def read_config(settings: Settings) -> Settings:
    settings = DEFAULTS | settings
    require(settings, scoring_func="sigmoid", use_routing_bias=True, use_qk_norm=True, qk_norm_type="per_layer")
    refuse(settings, "shared_intermediate_size", "sliding_window", "attention_bias")
    if not all(settings.get("attn_type_list") or ()):  # a 0 is linear attention
        raise unsupported("attn_type_list", settings["attn_type_list"])
    if settings.get("rotary_dim"):
        settings.setdefault("partial_rotary_factor", settings["rotary_dim"] / settings["head_dim"])
    return llama.read_config(settings, partly_rotary=True) | dict(
        norm_qk=True,
        norm_qk_across_heads=True,
        n_expert=settings.get("num_experts", settings["num_local_experts"]),
        n_expert_per_token=settings["num_experts_per_tok"],
        router_scoring="sigmoid",
        norm_topk_prob=True,
    )


def _choice_bias(module: str) -> dict[str, SourceTensor]:
    return {"mlp.choice_bias": SourceTensor(f"{module}.e_score_correction_bias", is_bare=True)}


_FAMILY = llama.family(
    read_config,
    {**mistral.MIXTRAL_EXPERTS, **_choice_bias("block_sparse_moe")},
    aliases={**mistral.MIXTRAL_ALIASES, **_choice_bias("mlp")},
)
FAMILY = replace(_FAMILY, unused_modules=deepseek_v3.draft_blocks)
