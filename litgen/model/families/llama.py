"""Llama 1 to 3, and what the many families that share their layout build on."""

from collections.abc import Callable

from litgen.model.families.family import (
    BlockMappings,
    Family,
    Settings,
    activation,
    in_blocks,
    refuse,
    stored,
    unsupported,
)
from litgen.model.families.rope import rotary

ARCHITECTURE: Settings = dict(
    norm_class_name="RMSNorm",
    mlp_class_name="LLaMAMLP",
    parallel_residual=False,
    bias=False,
    rotary_percentage=1.0,
    padding_multiple=1,
)
DEFAULTS: Settings = dict(
    max_position_embeddings=2048,
    vocab_size=32000,
    num_hidden_layers=32,
    hidden_size=4096,
    num_attention_heads=32,
    intermediate_size=11008,
    hidden_act="silu",
    rms_norm_eps=1e-6,
    rope_theta=10000,
)
_BLOCK: BlockMappings = {
    "norm_1": "input_layernorm",
    "attn.qkv": stored("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    "attn.norm_q": "self_attn.q_norm",
    "attn.norm_k": "self_attn.k_norm",
    "attn.proj": "self_attn.o_proj",
    "norm_2": "post_attention_layernorm",
    "mlp.fc_1": "mlp.gate_proj",
    "mlp.fc_2": "mlp.up_proj",
    "mlp.proj": "mlp.down_proj",
}


def read_config(settings: Settings, *, partly_rotary: bool = False) -> Settings:
    """Translate a config like Llama's. Only a `partly_rotary` family may rotate a fraction of each head."""
    settings = DEFAULTS | settings
    refuse(settings, "rope_interleaved")
    positions = rotary(settings, settings["rope_theta"], settings.get("partial_rotary_factor") or 1.0)
    if not partly_rotary and positions["rotary_percentage"] % 1:
        raise unsupported("partial_rotary_factor", positions["rotary_percentage"])
    values = dict(
        vocab_size=settings["vocab_size"],
        n_layer=settings["num_hidden_layers"],
        n_embd=settings["hidden_size"],
        n_head=settings["num_attention_heads"],
        n_query_groups=settings.get("num_key_value_heads"),
        head_size=settings.get("head_dim"),
        intermediate_size=settings["intermediate_size"],
        activation=activation(settings["hidden_act"]),
        norm_eps=settings["rms_norm_eps"],
        bias=settings.get("attention_bias", False),
        mlp_bias=settings.get("mlp_bias", False),
        tie_embeddings=settings.get("tie_word_embeddings", False),
    )
    return ARCHITECTURE | positions | values


def family(
    read: Callable[[Settings], Settings], block: BlockMappings | None = None, aliases: BlockMappings | None = None
) -> Family:
    """Build a family whose tensors have Llama's names.

    Args:
        read: Translates its config.
        block: The modules of a block that Llama lacks, or stores otherwise.
        aliases: Other ways in which some checkpoints store a block's modules.
    """
    modules = {"transformer.wte": stored("embed_tokens"), "transformer.ln_f": stored("norm")}
    modules |= in_blocks("layers.{}.", {**_BLOCK, **(block or {})})
    return Family(
        read,
        modules,
        aliases=in_blocks("layers.{}.", aliases or {}),
        prefixes=("model.", "language_model."),
        ignore_suffixes=(".inv_freq",),
    )


FAMILY = family(read_config)
