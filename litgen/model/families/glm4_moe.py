"""GLM 4.5 to 4.7, and GLM 4.7 Flash with its latent attention."""

from litgen.model.families import deepseek_v3, llama
from litgen.model.families.family import Settings, unsupported

DEFAULTS: Settings = dict(
    max_position_embeddings=131072,
    vocab_size=151552,
    num_hidden_layers=46,
    hidden_size=4096,
    intermediate_size=10944,
    num_attention_heads=96,
    num_key_value_heads=8,
    partial_rotary_factor=0.5,
    rms_norm_eps=1e-5,
    first_k_dense_replace=1,
    n_routed_experts=128,
    n_shared_experts=1,
    num_experts_per_tok=8,
    moe_intermediate_size=1408,
    n_group=1,
    topk_group=1,
    norm_topk_prob=True,
    routed_scaling_factor=1.0,
)
_VISION_DEFAULTS: Settings = dict(max_position_embeddings=65536, vocab_size=151424, attention_bias=True)
_LITE_DEFAULTS: Settings = dict(
    max_position_embeddings=202752,
    vocab_size=154880,
    num_hidden_layers=47,
    hidden_size=2048,
    intermediate_size=10240,
    num_attention_heads=20,
    q_lora_rank=768,
    qk_nope_head_dim=192,
    v_head_dim=256,
    rms_norm_eps=1e-5,
    n_routed_experts=64,
    num_experts_per_tok=4,
    moe_intermediate_size=1536,
    n_group=1,
    topk_group=1,
    routed_scaling_factor=1.8,
)


def read_config(settings: Settings) -> Settings:
    settings = DEFAULTS | settings
    attention = dict(
        bias=False, attn_bias=settings.get("attention_bias", False), norm_qk=settings.get("use_qk_norm", False)
    )
    return llama.read_config(settings, partly_rotary=True) | attention | deepseek_v3.experts(settings)


def read_vision(settings: Settings) -> Settings:
    return read_config(_VISION_DEFAULTS | settings)


def read_lite(settings: Settings) -> Settings:
    settings = _LITE_DEFAULTS | {"first_k_dense_replace": 1} | settings
    values = deepseek_v3.read_config(settings)
    if kinds := settings.get("mlp_layer_types"):
        if not {"dense", "sparse"}.issuperset(kinds):
            raise unsupported("mlp_layer_types", kinds)
        values["dense_blocks"] = [index for index, kind in enumerate(kinds) if kind == "dense"]
    return values


FAMILY = deepseek_v3.family(read_config, latent_attention=False)
VISION = deepseek_v3.family(read_vision, latent_attention=False)
LITE = deepseek_v3.family(read_lite, latent_attention=True)
