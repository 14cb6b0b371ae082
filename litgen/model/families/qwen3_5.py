"""Qwen 3.5, dense or with experts: most blocks keep a recurrent state in place of keys and values."""

from litgen.model.families import llama, qwen3_moe
from litgen.model.families.family import (
    BlockMappings,
    Settings,
    SourceTensor,
    block_kinds,
    full_attention_every,
    split_fused,
    stored,
    unsupported,
)

DEFAULTS: Settings = llama.DEFAULTS | dict(
    max_position_embeddings=32768,
    vocab_size=248320,
    intermediate_size=12288,
    num_attention_heads=16,
    num_key_value_heads=4,
    head_dim=256,
    partial_rotary_factor=0.25,
    full_attention_interval=4,
)
_MOE_DEFAULTS: Settings = dict(
    hidden_size=2048,
    num_hidden_layers=40,
    num_key_value_heads=2,
    moe_intermediate_size=512,
    num_experts=256,
    num_experts_per_tok=8,
    shared_expert_intermediate_size=512,
)
# Each head's query is stored beside the gate of its output.
_QUERY = SourceTensor("self_attn.q_proj", split_fused(0, lambda config: (config.n_head, config.head_size)))
_GATE = SourceTensor("self_attn.q_proj", split_fused(1, lambda config: (config.n_head, config.head_size)))
_BLOCK: BlockMappings = {
    "attn.qkv": stored(_QUERY, "self_attn.k_proj", "self_attn.v_proj"),
    "attn.gate": _GATE,
    "attn.in_proj_qkv": "linear_attn.in_proj_qkv",
    "attn.conv": stored("linear_attn.conv1d", transposed=True),
    "attn.in_proj_a": "linear_attn.in_proj_a",
    "attn.in_proj_b": "linear_attn.in_proj_b",
    "attn.A_log": SourceTensor("linear_attn.A_log", is_bare=True),
    "attn.dt_bias": SourceTensor("linear_attn.dt_bias", is_bare=True),
    "attn.norm": "linear_attn.norm",
    "attn.in_proj_z": "linear_attn.in_proj_z",
    "attn.out_proj": "linear_attn.out_proj",
    **qwen3_moe.EXPERTS,
    "mlp.shared.fc_1": "mlp.shared_expert.gate_proj",
    "mlp.shared.fc_2": "mlp.shared_expert.up_proj",
    "mlp.shared.proj": "mlp.shared_expert.down_proj",
    "mlp.shared_gate": "mlp.shared_expert_gate",
}


def read_config(settings: Settings) -> Settings:
    settings = DEFAULTS | settings
    if settings["hidden_act"] not in ("silu", "swish"):
        raise unsupported("hidden_act", settings["hidden_act"])
    period = settings["full_attention_interval"]
    return llama.read_config(settings, partly_rotary=True) | dict(
        block_kinds=block_kinds(settings, full_attention_every(period, "recurrent")),
        norm_qk=True,
        norm_offset=1.0,
        attention_gate=True,
        recurrent_key_heads=settings.get("linear_num_key_heads", 16),
        recurrent_value_heads=settings.get("linear_num_value_heads", 32),
        recurrent_key_size=settings.get("linear_key_head_dim", 128),
        recurrent_value_size=settings.get("linear_value_head_dim", 128),
        conv_size=settings.get("linear_conv_kernel_dim", 4),
    )


def read_moe(settings: Settings) -> Settings:
    settings = _MOE_DEFAULTS | settings
    shared = dict(norm_topk_prob=True, shared_expert_size=settings["shared_expert_intermediate_size"])
    return read_config(settings) | qwen3_moe.experts(settings) | shared


FAMILY = llama.family(read_config, _BLOCK)
MOE = llama.family(read_moe, _BLOCK, aliases=qwen3_moe.FUSED_EXPERTS)
