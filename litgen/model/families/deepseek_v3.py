"""DeepSeek V3 and R1, whose latent attention and routing other families build on."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from litgen.model.families import llama, qwen3_moe
from litgen.model.families.family import BlockMappings, Family, Settings, SourceTensor, require

if TYPE_CHECKING:
    from litgen.model.config import Config

DEFAULTS: Settings = dict(
    max_position_embeddings=4096,
    vocab_size=129280,
    num_hidden_layers=61,
    hidden_size=7168,
    intermediate_size=18432,
    num_attention_heads=128,
    kv_lora_rank=512,
    q_lora_rank=1536,
    qk_nope_head_dim=128,
    qk_rope_head_dim=64,
    v_head_dim=128,
    rope_interleave=True,
    first_k_dense_replace=3,
    n_routed_experts=256,
    n_shared_experts=1,
    num_experts_per_tok=8,
    moe_intermediate_size=2048,
    n_group=8,
    topk_group=4,
    norm_topk_prob=True,
    routed_scaling_factor=2.5,
)
_DRAFT_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers", "num_mtp_modules")


def _latent_rows(config: "Config") -> tuple[int, np.ndarray]:
    latent_size = config.kv_lora_rank or 0
    return latent_size + config.qk_rope_head_dim, np.arange(latent_size)


def _rotary_key_rows(config: "Config") -> tuple[int, np.ndarray]:
    num_rows, latent_rows = _latent_rows(config)
    return num_rows, np.arange(len(latent_rows), num_rows)


_BLOCK: BlockMappings = {
    "attn.q": "self_attn.q_proj",
    "attn.q_down": "self_attn.q_a_proj",
    "attn.norm_q": "self_attn.q_a_layernorm",
    "attn.q_up": "self_attn.q_b_proj",
    "attn.kv_down": SourceTensor("self_attn.kv_a_proj_with_mqa", _latent_rows),
    "attn.k_rope": SourceTensor("self_attn.kv_a_proj_with_mqa", _rotary_key_rows),
    "attn.norm_kv": "self_attn.kv_a_layernorm",
    "attn.kv_up": "self_attn.kv_b_proj",
}
_EXPERTS: BlockMappings = {
    **qwen3_moe.EXPERTS,
    "mlp.choice_bias": SourceTensor("mlp.gate.e_score_correction_bias", is_bare=True),
    "mlp.shared.fc_1": "mlp.shared_experts.gate_proj",
    "mlp.shared.fc_2": "mlp.shared_experts.up_proj",
    "mlp.shared.proj": "mlp.shared_experts.down_proj",
}


def experts(settings: Settings) -> Settings:
    """Read grouped sigmoid routing, the shared experts and the leading dense blocks."""
    require(settings, scoring_func="sigmoid", topk_method="noaux_tc", moe_layer_freq=1)
    num_dense = min(settings["first_k_dense_replace"], settings["num_hidden_layers"])
    return dict(
        n_expert=settings.get("num_local_experts", settings["n_routed_experts"]),
        n_expert_per_token=settings["num_experts_per_tok"],
        moe_intermediate_size=settings["moe_intermediate_size"],
        router_scoring="sigmoid",
        n_expert_groups=settings["n_group"],
        n_topk_groups=settings["topk_group"],
        norm_topk_prob=bool(settings["norm_topk_prob"]),
        routed_scaling_factor=settings["routed_scaling_factor"],
        shared_expert_size=int(settings["n_shared_experts"] or 0) * settings["moe_intermediate_size"] or None,
        shared_expert_gate=False,
        dense_blocks=list(range(num_dense)),
        mlp_bias=False,
    )


def _yarn_score_factor(scaling: Settings | None) -> float:
    """Return what YaRN multiplies whole scores by, besides what it does to their rotary parts."""
    if not scaling or not scaling.get("mscale_all_dim"):
        return 1.0
    return (1 + 0.1 * scaling["mscale_all_dim"] * math.log(max(scaling["factor"], 1))) ** 2


def read_config(settings: Settings) -> Settings:
    settings = DEFAULTS | settings
    head_size = settings["qk_nope_head_dim"] + settings["qk_rope_head_dim"]
    values = llama.read_config(settings | dict(head_dim=head_size, num_key_value_heads=None))
    attention = dict(
        kv_lora_rank=int(settings["kv_lora_rank"]),
        q_lora_rank=settings["q_lora_rank"],
        qk_rope_head_dim=settings["qk_rope_head_dim"],
        v_head_dim=settings["v_head_dim"],
        rope_interleave=bool(settings["rope_interleave"]),
        attention_scores_scalar=head_size / _yarn_score_factor(values["rope_scaling"]) ** 2,
    )
    return values | attention | experts(settings)


def count_draft_blocks(settings: Settings) -> int:
    """Return how many blocks for multi-token prediction a config declares."""
    return next((settings[key] for key in _DRAFT_COUNTS if type(settings.get(key)) is int and settings[key]), 0)


def draft_blocks(settings: Settings) -> list[str]:
    """Name the blocks for multi-token prediction, which are stored after the model's own."""
    if "num_hidden_layers" not in settings:
        return []
    count = count_draft_blocks(settings) or 1
    return [f"layers.{settings['num_hidden_layers'] + index}" for index in range(count)]


def family(read: Callable[[Settings], Settings], *, latent_attention: bool) -> Family:
    """Build a family whose experts have DeepSeek's names, and perhaps its attention too."""
    block = {**_EXPERTS, **_BLOCK} if latent_attention else _EXPERTS
    return replace(llama.family(read, block, aliases=qwen3_moe.FUSED_EXPERTS), unused_modules=draft_blocks)


FAMILY = family(read_config, latent_attention=True)
