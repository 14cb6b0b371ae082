"""Gemma 3."""

from litgen.model.families import llama
from litgen.model.families.family import Settings, block_kinds, full_attention_every, refuse, unsupported
from litgen.model.families.rope import rotary

DEFAULTS: Settings = dict(
    max_position_embeddings=131072,
    vocab_size=262208,
    num_hidden_layers=26,
    hidden_size=2304,
    intermediate_size=9216,
    num_attention_heads=8,
    num_key_value_heads=4,
    head_dim=256,
    hidden_activation="gelu_pytorch_tanh",
    rope_theta=1e6,
    rope_local_base_freq=1e4,
    sliding_window=4096,
    sliding_window_pattern=6,
    query_pre_attn_scalar=256,
    tie_word_embeddings=True,
)
NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "norm_2": "pre_feedforward_layernorm",
    "post_mlp_norm": "post_feedforward_layernorm",
}


def read_config(settings: Settings) -> Settings:
    settings = DEFAULTS | settings
    refuse(settings, "final_logit_softcapping", "attn_logit_softcapping", "use_bidirectional_attention")
    rope_by_kind = settings.get("rope_parameters") or {}
    full = (rope_by_kind.get("full_attention") or {}) | (settings.get("rope_scaling") or {})
    local = rotary({"rope_parameters": rope_by_kind.get("sliding_attention")}, settings["rope_local_base_freq"], 1.0)
    if local["rope_scaling"]:
        raise unsupported("rope_parameters", {"sliding_attention": local["rope_scaling"]})
    as_llama = settings | dict(hidden_act=settings["hidden_activation"], rope_scaling=full, rope_parameters=None)
    period = settings["sliding_window_pattern"]
    return llama.read_config(as_llama) | dict(
        block_kinds=block_kinds(settings, full_attention_every(period, "sliding")),
        sliding_window_size=settings["sliding_window"],
        rope_local_base_freq=local["rope_base"],
        attention_scores_scalar=settings["query_pre_attn_scalar"],
        scale_embeddings=True,
        norm_qk=True,
        norm_offset=1.0,
        post_attention_norm=True,
        post_mlp_norm=True,
    )


FAMILY = llama.family(read_config, NORMS)
