"""GPT-2."""

from litgen.model.families.family import Family, Settings, activation, refuse, stored

ARCHITECTURE: Settings = dict(
    learned_positions=True,
    rotary_percentage=0.0,
    parallel_residual=False,
    activation="gelu_tanh",
    tie_embeddings=True,
    padding_multiple=1,
)


def read_config(settings: Settings) -> Settings:
    refuse(settings, "add_cross_attention")
    return ARCHITECTURE | dict(
        block_size=settings.get("n_positions", 1024),
        vocab_size=settings.get("vocab_size", 50257),
        n_layer=settings.get("n_layer", 12),
        n_embd=settings.get("n_embd", 768),
        n_head=settings.get("n_head", 12),
        intermediate_size=settings.get("n_inner"),
        activation=activation(settings.get("activation_function", "gelu_new")),
        norm_eps=settings.get("layer_norm_epsilon", 1e-5),
        attention_scores_scalar=None if settings.get("scale_attn_weights", True) else 1,
        scale_attention_by_layer=settings.get("scale_attn_by_inverse_layer_idx", False),
        tie_embeddings=settings.get("tie_word_embeddings", True),
    )


FAMILY = Family(
    read_config,
    {
        "transformer.wte": stored("wte"),
        "transformer.wpe": stored("wpe"),
        "transformer.h.{}.norm_1": stored("h.{}.ln_1"),
        "transformer.h.{}.attn.qkv": stored("h.{}.attn.c_attn", transposed=True),
        "transformer.h.{}.attn.proj": stored("h.{}.attn.c_proj", transposed=True),
        "transformer.h.{}.norm_2": stored("h.{}.ln_2"),
        "transformer.h.{}.mlp.fc": stored("h.{}.mlp.c_fc", transposed=True),
        "transformer.h.{}.mlp.proj": stored("h.{}.mlp.c_proj", transposed=True),
        "transformer.ln_f": stored("ln_f"),
    },
    prefixes=("transformer.",),
    ignore_suffixes=(".attn.bias", ".masked_bias"),
)
