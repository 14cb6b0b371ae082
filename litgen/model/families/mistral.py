"""Mistral, and its mixture of experts Mixtral."""

from litgen.model.families import llama, qwen3_moe
from litgen.model.families.family import Settings, block_kinds

DEFAULTS: Settings = llama.DEFAULTS | dict(
    max_position_embeddings=131072, intermediate_size=14336, num_key_value_heads=8, sliding_window=4096
)
_MIXTRAL_DEFAULTS: Settings = dict(rms_norm_eps=1e-5, rope_theta=1e6, sliding_window=None)


def read_config(settings: Settings) -> Settings:
    settings = DEFAULTS | settings
    window = settings["sliding_window"]
    kinds = block_kinds(settings, lambda _: "sliding" if window else "full")
    return llama.read_config(settings) | dict(sliding_window_size=window, block_kinds=kinds)


def read_mixtral(settings: Settings) -> Settings:
    dense = read_config(_MIXTRAL_DEFAULTS | settings | {"layer_types": None})
    return dense | dict(
        n_expert=settings.get("num_local_experts", 8),
        n_expert_per_token=settings.get("num_experts_per_tok", 2),
        norm_topk_prob=True,
    )


FAMILY = llama.family(read_config)
MIXTRAL = llama.family(
    read_mixtral,
    {
        "mlp.gate": "block_sparse_moe.gate",
        "mlp.experts.fc_1": "block_sparse_moe.experts.{expert}.w1",
        "mlp.experts.fc_2": "block_sparse_moe.experts.{expert}.w3",
        "mlp.experts.proj": "block_sparse_moe.experts.{expert}.w2",
    },
    aliases={"mlp.gate": "mlp.gate", **qwen3_moe.FUSED_EXPERTS},
)
