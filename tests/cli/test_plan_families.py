"""`plan` on the published configs of large models, against the weights that transformers builds from them."""

import json

import pytest
import torch
import transformers

_FP8 = dict(quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=[128, 128])
_GEMMA4 = dict(
    model_type="gemma4_text", vocab_size=262144, head_dim=256, global_head_dim=512, final_logit_softcapping=30.0,
    use_bidirectional_attention="vision", max_position_embeddings=262144, sliding_window=1024,
    hidden_size_per_layer_input=0,
)  # fmt: skip
CONFIGS = {
    "Ministral-3-8B": dict(model_type="ministral3"),  # transformers' defaults
    "GLM-4.7": dict(
        model_type="glm4_moe", num_hidden_layers=92, hidden_size=5120, num_attention_heads=96, num_key_value_heads=8,
        head_dim=128, intermediate_size=12288, n_routed_experts=160, moe_intermediate_size=1536,
        first_k_dense_replace=3, routed_scaling_factor=2.5, max_position_embeddings=202752, use_qk_norm=True,
        attention_bias=True,
    ),
    "GLM-4.7-Flash": dict(
        model_type="glm4_moe_lite", num_hidden_layers=47, hidden_size=2048, num_attention_heads=20, head_dim=64,
        intermediate_size=10240, n_routed_experts=64, num_experts_per_tok=4, moe_intermediate_size=1536,
        first_k_dense_replace=1, kv_lora_rank=512, q_lora_rank=768, qk_nope_head_dim=192, qk_rope_head_dim=64,
        v_head_dim=256, routed_scaling_factor=1.8, max_position_embeddings=202752,
    ),
    "MiniMax-M2.7": dict(
        model_type="minimax_m2", num_hidden_layers=62, attn_type_list=[1] * 62, hidden_size=3072, head_dim=128,
        intermediate_size=1536, num_local_experts=256, max_position_embeddings=204800, qk_norm_type="per_layer",
        rotary_dim=64, scoring_func="sigmoid", shared_intermediate_size=0, use_mtp=True, use_qk_norm=True,
        use_routing_bias=True, quantization_config=_FP8 | dict(fmt="float8_e4m3fn"),
    ),
    "gpt-oss-120b": dict(
        model_type="gpt_oss", num_hidden_layers=36, layer_types=["sliding_attention", "full_attention"] * 18,
        hidden_size=2880, intermediate_size=2880, num_local_experts=128, num_experts_per_tok=4, sliding_window=128,
        max_position_embeddings=131072, rope_theta=150000, swiglu_limit=7.0,
        rope_scaling=dict(rope_type="yarn", factor=32.0, original_max_position_embeddings=4096, truncate=False),
        quantization_config=dict(quant_method="mxfp4"),
    ),
    "DeepSeek-V3.1": dict(
        model_type="deepseek_v3", num_hidden_layers=61, hidden_size=7168, n_routed_experts=256, n_group=8, topk_group=4,
        max_position_embeddings=163840, moe_layer_freq=1, num_nextn_predict_layers=1, scoring_func="sigmoid",
        topk_method="noaux_tc", quantization_config=_FP8 | dict(scale_fmt="ue8m0"),
        rope_scaling=dict(type="yarn", factor=40, mscale=1, mscale_all_dim=1, original_max_position_embeddings=4096),
    ),
    "gemma-4-E2B": _GEMMA4 | dict(
        num_hidden_layers=35, layer_types=(["sliding_attention"] * 4 + ["full_attention"]) * 7, hidden_size=1536,
        intermediate_size=6144, num_attention_heads=8, num_key_value_heads=1, num_kv_shared_layers=20,
        use_double_wide_mlp=True, hidden_size_per_layer_input=256, sliding_window=512, max_position_embeddings=131072,
    ),
    "gemma-4-26B-A4B": _GEMMA4 | dict(
        num_hidden_layers=30, hidden_size=2816, intermediate_size=2112, num_attention_heads=16, num_key_value_heads=8,
        num_global_key_value_heads=2, attention_k_eq_v=True, enable_moe_block=True, num_experts=128, top_k_experts=8,
        moe_intermediate_size=704,
    ),
}  # fmt: skip


@pytest.fixture
def plan(litgen, tmp_path):
    def run(name, num_cards, *flags):
        (tmp_path / "config.json").write_text(json.dumps(CONFIGS[name] | {"dtype": "bfloat16"}))
        devices = f"[{','.join(f'cuda:{index}' for index in range(num_cards))}]"
        return json.loads(litgen("plan", tmp_path, "--devices", devices, "--max_memory", "80GiB", *flags, "--json").out)

    return run


def total(plan, field):
    return sum(stage[field] for stage in plan["stages"])


@pytest.mark.parametrize(
    ("name", "num_cards", "bits"),
    [
        ("Ministral-3-8B", 1, 16),
        ("GLM-4.7", 10, 16),
        ("GLM-4.7-Flash", 1, 16),
        ("MiniMax-M2.7", 4, 8.36),  # with a float32 scale and a byte for each 128, and the rest in 16 bits
        ("gpt-oss-120b", 1, 4.47),
        ("DeepSeek-V3.1", 10, 8.35),
        ("gemma-4-E2B", 1, 16),
        ("gemma-4-26B-A4B", 1, 16),
    ],
)
def test_it_fits_with_its_whole_context(plan, tmp_path, name, num_cards, bits):
    found = plan(name, num_cards)
    config = transformers.AutoConfig.from_pretrained(tmp_path)
    with torch.device("meta"):
        num_weights = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    assert found["fits"]
    assert found["max_seq_length"] == config.max_position_embeddings
    assert 8 * total(found, "weight_bytes") / num_weights == pytest.approx(bits, rel=0.002)


def test_deepseeks_cache_is_compressed(plan):
    found = plan("DeepSeek-V3.1", 10, "--max_seq_length", 32768, "--max_batch_size", 1)
    assert total(found, "cache_bytes") == 61 * 32768 * (512 + 64) * 2


def test_gemma_e2b_caches_only_the_blocks_that_make_keys(plan):
    lengths = (32768, 65536)
    short, long = (
        total(plan("gemma-4-E2B", 1, "--max_seq_length", n, "--max_batch_size", 1), "cache_bytes") for n in lengths
    )
    assert long - short == 3 * 32768 * 2 * 512 * 2  # of its seven blocks with full attention
