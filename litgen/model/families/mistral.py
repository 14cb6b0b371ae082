"""Mistral, Ministral 3, and the mixture of experts Mixtral."""

from litgen.model.families import llama, qwen3_moe
from litgen.model.families.family import ORIGINAL_MAX_POSITIONS, BlockMappings, Settings, block_kinds
from litgen.model.families.rope import rope_parameters

DEFAULTS: Settings = llama.DEFAULTS | dict(
    max_position_embeddings=131072, intermediate_size=14336, num_key_value_heads=8, sliding_window=4096
)
_MIXTRAL_DEFAULTS: Settings = dict(rms_norm_eps=1e-5, rope_theta=1e6, sliding_window=None)
_MINISTRAL3_DEFAULTS: Settings = dict(
    max_position_embeddings=262144,
    vocab_size=131072,
    num_hidden_layers=34,
    head_dim=128,
    rms_norm_eps=1e-5,
    sliding_window=None,
)
_MINISTRAL3_ROPE: Settings = dict(
    rope_type="yarn",
    rope_theta=1e6,
    factor=16.0,
    original_max_position_embeddings=16384,
    mscale=1.0,
    mscale_all_dim=1.0,
    llama_4_scaling_beta=0.1,
)
MIXTRAL_EXPERTS = {
    "mlp.gate": "block_sparse_moe.gate",
    "mlp.experts.fc_1": "block_sparse_moe.experts.{expert}.w1",
    "mlp.experts.fc_2": "block_sparse_moe.experts.{expert}.w3",
    "mlp.experts.proj": "block_sparse_moe.experts.{expert}.w2",
}
MIXTRAL_ALIASES: BlockMappings = {"mlp.gate": "mlp.gate", **qwen3_moe.FUSED_EXPERTS}


def read_config(settings: Settings) -> Settings:
    settings = DEFAULTS | settings
    window = settings["sliding_window"]
    kinds = block_kinds(settings, lambda _: "sliding" if window else "full")
    return llama.read_config(settings) | dict(sliding_window_size=window, block_kinds=kinds)


def read_ministral3(settings: Settings) -> Settings:
    rope = dict(rope_parameters(settings) or _MINISTRAL3_ROPE)
    rope.pop("max_position_embeddings", None)  # a copy of the config's own
    beta = rope.pop("llama_4_scaling_beta", None)
    values = read_config(
        _MINISTRAL3_DEFAULTS | settings | dict(rope_parameters=rope, rope_scaling=None, layer_types=None)
    )
    if beta:
        period = (values["rope_scaling"] or rope)[ORIGINAL_MAX_POSITIONS]
        values |= dict(query_scale_beta=beta, query_scale_period=period)
    return values


def read_mixtral(settings: Settings) -> Settings:
    dense = read_config(_MIXTRAL_DEFAULTS | settings | {"layer_types": None})
    return dense | dict(
        n_expert=settings.get("num_local_experts", 8),
        n_expert_per_token=settings.get("num_experts_per_tok", 2),
        norm_topk_prob=True,
    )


FAMILY = llama.family(read_config)
MINISTRAL3 = llama.family(read_ministral3)
MIXTRAL = llama.family(read_mixtral, MIXTRAL_EXPERTS, aliases=MIXTRAL_ALIASES)
