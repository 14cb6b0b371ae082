"""Limits on the sizes in a config. They are far beyond any real model, and are checked before anything is built."""

from litgen.errors import LitgenError
from litgen.model.families.family import Settings

MAX_LAYERS = 1024
MAX_HEADS_OR_EXPERTS = 1 << 14
MAX_WIDTH = 1 << 20
MAX_VOCABULARY = 1 << 24
MAX_CONTEXT = 1 << 24  # float32 cannot tell later positions apart

# By the names of both `Config` and Hugging Face's configs.
_NAMES_BY_LIMIT = {
    MAX_LAYERS: (
        "n_layer",
        "n_layers",
        "num_layers",
        "num_hidden_layers",
        "decoder_layers",
        "num_nextn_predict_layers",
        "num_mtp_layers",
        "num_mtp_modules",
    ),
    MAX_HEADS_OR_EXPERTS: (
        "n_head",
        "n_query_groups",
        "num_attention_heads",
        "num_key_value_heads",
        "head_size",
        "head_dim",
        "recurrent_key_heads",
        "recurrent_value_heads",
        "recurrent_value_size",
        "n_expert",
        "num_experts",
        "num_local_experts",
        "n_routed_experts",
        "n_expert_groups",
        "full_head_size",
        "full_n_query_groups",
        "kv_lora_rank",
        "v_head_dim",
        "per_layer_embedding_size",
    ),
    MAX_WIDTH: (
        "n_embd",
        "hidden_size",
        "embedding_size",
        "intermediate_size",
        "moe_intermediate_size",
        "shared_expert_size",
        "shared_kv_intermediate_size",
        "q_lora_rank",
    ),
    MAX_VOCABULARY: (
        "vocab_size",
        "padded_vocab_size",
        "padding_multiple",
        "per_layer_vocab_size",
        "query_scale_period",
    ),
}


def check_limit(name: str, value: object, limit: int) -> None:
    """Refuse a number above `limit`. Other types are left to other checks."""
    if isinstance(value, int | float) and value > limit:
        raise LitgenError(f"The config's {name} is {value!r:.30}, which is more than the limit of {limit}.")


def check_sizes(settings: Settings) -> None:
    """Refuse a config in which any size is above its limit."""
    for limit, names in _NAMES_BY_LIMIT.items():
        for name in names:
            check_limit(name, settings.get(name), limit)
