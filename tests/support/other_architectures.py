"""Tiny shapes of architectures that run through transformers."""

import torch
import transformers

from litgen.model.packed_tensor import PackedTensor
from litgen.model.transformers_weights import get_tensor

_QWEN4 = dict(
    layer_types=["linear_attention", "linear_attention", "full_attention"], num_key_value_heads=2, head_dim=16,
    linear_key_head_dim=16, linear_value_head_dim=16, linear_num_key_heads=2, linear_num_value_heads=4, hc_lowrank=16,
    indexer_n_heads=2, indexer_head_dim=16, indexer_budget=8,
)  # fmt: skip
OTHERS = {
    "qwen4_text": _QWEN4,
    "qwen4_moe_text": dict(
        num_experts=12, num_experts_per_tok=2, moe_intermediate_size=32, shared_expert_intermediate_size=32,
        ple_layer_ids=[1], ple_embed_dim=64, heads_per_ngram=2, ngram_vocab_size_base=100, split_ngram_parts=4,
        **_QWEN4,
    ),
    "deepseek_v4": dict(
        n_routed_experts=4, num_experts_per_tok=2, moe_intermediate_size=24, head_dim=32, q_lora_rank=32, o_groups=2,
        o_lora_rank=16, index_n_heads=2, index_head_dim=16, index_topk=64, sliding_window=8, partial_rotary_factor=0.25,
        layer_types=["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
        mlp_layer_types=["hash_moe", "moe", "moe"],
    ),
    "nemotron_h": dict(
        layers_block_type=["mamba", "moe", "attention"], num_key_value_heads=2, head_dim=16, ssm_state_size=8,
        mamba_num_heads=4, mamba_head_dim=16, n_groups=2, chunk_size=8, n_routed_experts=4, moe_intermediate_size=32,
        moe_shared_expert_intermediate_size=32,
    ),
    "mamba": dict(state_size=4),
    "bamba": dict(mamba_n_heads=4, mamba_d_state=8, attn_layer_indices=[1], num_key_value_heads=2, mamba_chunk_size=8),
    "falcon": dict(alibi=True),
    "lfm2": dict(num_key_value_heads=2, full_attn_idxs=[1]),
}  # fmt: skip


@torch.no_grad()
def dequantised_copy(model):
    """A plain float32 model of transformers' with the values of this one's weights."""
    plain = transformers.AutoModelForCausalLM.from_config(model.config, dtype=torch.float32)
    for name, target in plain.state_dict().items():
        weight = get_tensor(model, name)
        target.copy_(weight.packed.dequantise().view(weight.shape) if isinstance(weight, PackedTensor) else weight)
    return plain.eval()
