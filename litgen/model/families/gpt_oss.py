"""gpt-oss."""

from dataclasses import replace

from litgen.model.families import llama
from litgen.model.families.family import (
    BlockMappings,
    Settings,
    SourceTensor,
    block_kinds,
    full_attention_every,
    split_fused,
)
from litgen.model.families.rope import rope_parameters

DEFAULTS: Settings = dict(
    max_position_embeddings=131072,
    vocab_size=201088,
    num_hidden_layers=36,
    hidden_size=2880,
    intermediate_size=2880,
    num_attention_heads=64,
    num_key_value_heads=8,
    head_dim=64,
    attention_bias=True,
    sliding_window=128,
    rms_norm_eps=1e-5,
    rope_theta=150000.0,
    num_local_experts=128,
    num_experts_per_tok=4,
    swiglu_alpha=1.702,
    swiglu_limit=7.0,
)
_ROPE: Settings = dict(rope_type="yarn", factor=32.0, truncate=False, original_max_position_embeddings=4096)


def _gate_or_up(index: int) -> SourceTensor:
    """Select every other row."""
    rows = split_fused(index, lambda config: (config.n_expert * config.moe_intermediate_size, 1))
    return SourceTensor("mlp.experts.gate_up_proj", rows)


_BLOCK: BlockMappings = {
    "attn.sinks": SourceTensor("self_attn.sinks", is_bare=True),
    "mlp.gate": "mlp.router",
    "mlp.experts.fc_1": _gate_or_up(0),
    "mlp.experts.fc_2": _gate_or_up(1),
    "mlp.experts.proj": "mlp.experts.down_proj",
}


def read_config(settings: Settings) -> Settings:
    settings = DEFAULTS | settings
    if not rope_parameters(settings):
        settings["rope_parameters"] = _ROPE
    return llama.read_config(settings) | dict(
        block_kinds=block_kinds(settings, full_attention_every(2, "sliding")),
        sliding_window_size=settings["sliding_window"],
        attention_sinks=True,
        n_expert=settings.get("num_experts", settings["num_local_experts"]),
        n_expert_per_token=settings["num_experts_per_tok"],
        norm_topk_prob=True,  # its softmax is over the chosen experts
        router_bias=True,
        mlp_bias=True,
        swiglu_alpha=settings["swiglu_alpha"],
        swiglu_limit=float(settings["swiglu_limit"]),
    )


FAMILY = replace(llama.family(read_config, _BLOCK), has_transposed_stacks=True)
