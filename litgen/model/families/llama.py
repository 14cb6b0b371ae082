"""Llama 1 to 3, and the many models that share their layout."""

from litgen.model.families.family import Family, Settings, activation, refuse, rotary, stored

ARCHITECTURE: Settings = dict(
    norm_class_name="RMSNorm",
    mlp_class_name="LLaMAMLP",
    parallel_residual=False,
    bias=False,
    rotary_percentage=1.0,
    padding_multiple=1,
)


def read_config(settings: Settings) -> Settings:
    refuse(settings, "rope_interleaved")
    positions = rotary(settings, settings.get("rope_theta", 10000), settings.get("partial_rotary_factor") or 1.0)
    refuse({"partial_rotary_factor": positions["rotary_percentage"] % 1}, "partial_rotary_factor")
    return ARCHITECTURE | positions | dict(
        block_size=settings.get("max_position_embeddings", 2048),
        vocab_size=settings.get("vocab_size", 32000),
        n_layer=settings.get("num_hidden_layers", 32),
        n_embd=settings.get("hidden_size", 4096),
        n_head=settings.get("num_attention_heads", 32),
        n_query_groups=settings.get("num_key_value_heads"),
        head_size=settings.get("head_dim"),
        intermediate_size=settings.get("intermediate_size", 11008),
        activation=activation(settings.get("hidden_act", "silu")),
        norm_eps=settings.get("rms_norm_eps", 1e-6),
        bias=settings.get("attention_bias", False),
        mlp_bias=settings.get("mlp_bias", False),
        tie_embeddings=settings.get("tie_word_embeddings", False),
    )  # fmt: skip


FAMILY = Family(
    read_config,
    {
        "transformer.wte": stored("embed_tokens"),
        "transformer.h.{}.norm_1": stored("layers.{}.input_layernorm"),
        "transformer.h.{}.attn.qkv": stored(*(f"layers.{{}}.self_attn.{part}_proj" for part in "qkv")),
        "transformer.h.{}.attn.proj": stored("layers.{}.self_attn.o_proj"),
        "transformer.h.{}.norm_2": stored("layers.{}.post_attention_layernorm"),
        "transformer.h.{}.mlp.fc_1": stored("layers.{}.mlp.gate_proj"),
        "transformer.h.{}.mlp.fc_2": stored("layers.{}.mlp.up_proj"),
        "transformer.h.{}.mlp.proj": stored("layers.{}.mlp.down_proj"),
        "transformer.ln_f": stored("norm"),
    },
    prefixes=("model.",),
    not_weights=(".inv_freq",),
)
