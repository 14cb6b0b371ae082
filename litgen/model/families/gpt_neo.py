"""GPT-Neo."""

from litgen.model.families import gpt2
from litgen.model.families.family import Family, Settings, activation, in_blocks, stored
from litgen.model.families.limits import MAX_LAYERS, check_limit


def _attention_layers(settings: Settings) -> list[str]:
    """Return "global" or "local" for each block, from a list of them or from patterns that repeat."""
    if settings.get("attention_layers"):
        return settings["attention_layers"]
    patterns = settings.get("attention_types") or [[["global", "local"], 12]]
    num_blocks = sum(len(pattern) * abs(times) for pattern, times in patterns)
    check_limit("number of attention_types", num_blocks, MAX_LAYERS)
    return [kind for pattern, times in patterns for kind in pattern * times]


def read_config(settings: Settings) -> Settings:
    kinds = _attention_layers(settings)
    return gpt2.ARCHITECTURE | dict(
        block_size=settings.get("max_position_embeddings", 2048),
        vocab_size=settings.get("vocab_size", 50257),
        n_layer=settings.get("num_layers", 24),
        n_embd=settings.get("hidden_size", 2048),
        n_head=settings.get("num_heads", 16),
        intermediate_size=settings.get("intermediate_size"),
        activation=activation(settings.get("activation_function", "gelu_new")),
        norm_eps=settings.get("layer_norm_epsilon", 1e-5),
        block_kinds=[{"global": "full", "local": "sliding"}.get(kind, kind) for kind in kinds],
        sliding_window_size=settings.get("window_size", 256),
        attention_scores_scalar=1,
        bias=False,
        proj_bias=True,
        mlp_bias=True,
        tie_embeddings=settings.get("tie_word_embeddings", True),
    )


FAMILY = Family(
    read_config,
    {
        **{f"transformer.{name}": stored(name) for name in ("wte", "wpe", "ln_f")},
        **in_blocks(
            "h.{}.",
            {
                "norm_1": "ln_1",
                "attn.qkv": stored("attn.attention.q_proj", "attn.attention.k_proj", "attn.attention.v_proj"),
                "attn.proj": "attn.attention.out_proj",
                "norm_2": "ln_2",
                "mlp.fc": "mlp.c_fc",
                "mlp.proj": "mlp.c_proj",
            },
        ),
    },
    prefixes=("transformer.",),
    ignore_suffixes=(".attention.bias", ".masked_bias"),
)
