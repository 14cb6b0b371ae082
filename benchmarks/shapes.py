"""A config of about half a billion parameters for each family, and a smaller one for the general path."""

import json
from pathlib import Path
from typing import Any

from benchmarks.peers import HOME

_COMMON = dict(vocab_size=49152, hidden_size=1280, num_attention_heads=20, num_hidden_layers=20, pad_token_id=None)
_GATED = dict(intermediate_size=4096, num_key_value_heads=4, head_dim=64)
_EXPERTS = dict(_GATED, num_experts=16, num_experts_per_tok=4, moe_intermediate_size=384, num_hidden_layers=14)
_HYBRID = dict(linear_num_key_heads=8, linear_num_value_heads=8)
_SIGMOID = dict(
    _GATED, n_routed_experts=16, num_experts_per_tok=4, moe_intermediate_size=384, num_hidden_layers=14,
    first_k_dense_replace=1, n_group=1, topk_group=1,
)  # fmt: skip
_LATENT = dict(_SIGMOID, num_key_value_heads=20, num_hidden_layers=12, q_lora_rank=384)
_LOCAL_EXPERTS = dict(_GATED, num_local_experts=16, num_experts_per_tok=4, intermediate_size=384, num_hidden_layers=14)
_GEMMA4 = dict(global_head_dim=128, hidden_size_per_layer_input=64, vocab_size_per_layer_input=49152)
NATIVE: dict[str, dict[str, Any]] = {
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "gemma3_text", "phi3", "ministral3"), _GATED),
    "gpt_neox": dict(intermediate_size=5120),
    "opt": dict(ffn_dim=5120),
    "gpt_neo": dict(num_layers=20, attention_types=[[["global", "local"], 10]]),
    **{kind: {} for kind in ("gpt2", "bloom", "gptj")},
    "mixtral": dict(_GATED, intermediate_size=1024, num_hidden_layers=11),
    "qwen3_moe": _EXPERTS,
    "qwen3_5_text": _GATED | _HYBRID,
    "qwen3_5_moe_text": _EXPERTS | _HYBRID,
    "glm4_moe": _SIGMOID,
    **dict.fromkeys(("minimax_m2", "gpt_oss"), _LOCAL_EXPERTS),
    **dict.fromkeys(("deepseek_v3", "glm4_moe_lite"), _LATENT),
    "gemma4_text": dict(_GATED | _GEMMA4, num_kv_shared_layers=8),
}
GENERAL: dict[str, dict[str, Any]] = {"olmo2": dict(_GATED, num_hidden_layers=8)}


def config_folder(kind: str) -> Path:
    from transformers import AutoConfig

    folder = HOME / "shapes" / kind
    settings = json.loads(json.dumps(_COMMON | (NATIVE | GENERAL)[kind]))
    AutoConfig.for_model(kind, **settings, dtype="bfloat16").save_pretrained(folder)
    return folder
