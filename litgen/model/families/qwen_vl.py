"""The text decoders of Qwen's VL models. Text has one position in all three of their rotary sections."""

from litgen.model.families import llama, qwen, qwen3_moe
from litgen.model.families.family import Settings
from litgen.model.families.rope import rope_parameters

_QWEN2_DEFAULTS: Settings = dict(
    vocab_size=152064,
    hidden_size=8192,
    intermediate_size=29568,
    num_hidden_layers=80,
    num_attention_heads=64,
    num_key_value_heads=8,
    max_window_layers=80,
    rms_norm_eps=1e-5,
    rope_theta=1e6,
)
_QWEN3_DEFAULTS: Settings = dict(max_position_embeddings=128000, rope_theta=5e5)
_QWEN3_MOE_DEFAULTS: Settings = _QWEN3_DEFAULTS | dict(
    intermediate_size=5632,
    num_attention_heads=16,
    num_key_value_heads=16,
    moe_intermediate_size=1408,
    num_experts=60,
    num_experts_per_tok=4,
)
_NO_WINDOWS: Settings = dict(use_sliding_window=False, layer_types=None)


def read_qwen2(settings: Settings) -> Settings:
    rope = {key: value for key, value in rope_parameters(settings).items() if value != "mrope"}  # once a `rope_type`
    return qwen.read_qwen2(_QWEN2_DEFAULTS | settings | dict(rope_parameters=rope, rope_scaling=None))


def read_qwen3(settings: Settings) -> Settings:
    return qwen.read_qwen3(_QWEN3_DEFAULTS | settings | _NO_WINDOWS)


def read_qwen3_moe(settings: Settings) -> Settings:
    return qwen3_moe.read_config(_QWEN3_MOE_DEFAULTS | settings | _NO_WINDOWS | dict(norm_topk_prob=True))


QWEN2 = llama.family(read_qwen2)
QWEN3 = llama.family(read_qwen3)
QWEN3_MOE = llama.family(read_qwen3_moe, qwen3_moe.EXPERTS, aliases=qwen3_moe.FUSED_EXPERTS)
