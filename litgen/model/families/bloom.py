"""BLOOM."""

from litgen.model.families import gpt2
from litgen.model.families.family import Family, Settings, SourceTensor, by_kv_head, in_blocks, refuse, stored


def read_config(settings: Settings) -> Settings:
    refuse(settings, "apply_residual_connection_post_layernorm")
    if settings.get("pretraining_tp", 1) > 1:
        refuse(settings, "slow_but_exact")
    return gpt2.ARCHITECTURE | dict(
        learned_positions=False,
        alibi=True,
        embedding_norm=True,
        block_size=settings.get("max_position_embeddings") or settings.get("seq_length") or 2048,
        vocab_size=settings.get("vocab_size", 250880),
        n_layer=settings.get("num_hidden_layers", settings.get("n_layer", 2)),
        n_embd=settings.get("n_embed") or settings.get("hidden_size", 64),
        n_head=settings.get("num_attention_heads", settings.get("n_head", 8)),
        norm_eps=settings.get("layer_norm_epsilon", 1e-5),
        tie_embeddings=settings.get("tie_word_embeddings", True),
    )


FAMILY = Family(
    read_config,
    {
        "transformer.wte": stored("word_embeddings"),
        "transformer.ln_e": stored("word_embeddings_layernorm"),
        "transformer.ln_f": stored("ln_f"),
        **in_blocks(
            "h.{}.",
            {
                "norm_1": "input_layernorm",
                "attn.qkv": SourceTensor("self_attention.query_key_value", by_kv_head),
                "attn.proj": "self_attention.dense",
                "norm_2": "post_attention_layernorm",
                "mlp.fc": "mlp.dense_h_to_4h",
                "mlp.proj": "mlp.dense_4h_to_h",
            },
        ),
    },
    prefixes=("transformer.",),
)
