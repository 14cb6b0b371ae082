"""GPT-NeoX and Pythia."""

from litgen.model.families.family import Family, Settings, SourceTensor, activation, by_kv_head, stored
from litgen.model.families.rope import rotary


def read_config(settings: Settings) -> Settings:
    return rotary(settings, settings.get("rotary_emb_base", 10000), settings.get("rotary_pct", 0.25)) | dict(
        vocab_size=settings.get("vocab_size", 50432),
        padding_multiple=1,
        n_layer=settings.get("num_hidden_layers", 44),
        n_embd=settings.get("hidden_size", 6144),
        n_head=settings.get("num_attention_heads", 64),
        intermediate_size=settings.get("intermediate_size", 24576),
        activation=activation(settings.get("hidden_act", "gelu")),
        norm_eps=settings.get("layer_norm_eps", 1e-5),
        parallel_residual=settings.get("use_parallel_residual", True),
        bias=settings.get("attention_bias", True),
        mlp_bias=True,
        tie_embeddings=settings.get("tie_word_embeddings", False),
    )


FAMILY = Family(
    read_config,
    {
        "transformer.wte": stored("embed_in"),
        "transformer.h.{}.norm_1": stored("layers.{}.input_layernorm"),
        "transformer.h.{}.attn.qkv": stored(SourceTensor("layers.{}.attention.query_key_value", by_kv_head)),
        "transformer.h.{}.attn.proj": stored("layers.{}.attention.dense"),
        "transformer.h.{}.norm_2": stored("layers.{}.post_attention_layernorm"),
        "transformer.h.{}.mlp.fc": stored("layers.{}.mlp.dense_h_to_4h"),
        "transformer.h.{}.mlp.proj": stored("layers.{}.mlp.dense_4h_to_h"),
        "transformer.ln_f": stored("final_layer_norm"),
        "lm_head": stored("embed_out"),
    },
    aliases={"lm_head": stored("lm_head")},
    prefixes=("gpt_neox.",),
    ignore_suffixes=(".attention.bias", ".masked_bias", ".inv_freq"),
)
