"""Tiny random checkpoints, written by transformers, and what transformers computes from them."""

import json
from functools import cache
from pathlib import Path

import tokenizers
import torch
import transformers

from litgen import GPT, Config, sequential

VOCABULARY = 272
SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_SHAPE = dict(
    vocab_size=VOCABULARY, hidden_size=64, intermediate_size=96, num_hidden_layers=3, num_attention_heads=4,
    max_position_embeddings=512, bos_token_id=None, eos_token_id=258, pad_token_id=None,
)  # fmt: skip
_GROUPED = dict(num_key_value_heads=2)
_LLAMA3 = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, rope_theta=500.0)
_SHORT = dict(original_max_position_embeddings=64)
_WINDOW = dict(sliding_window=8, **_GROUPED)
_EXPERTS = dict(num_experts=5, num_experts_per_tok=2, moe_intermediate_size=24, **_GROUPED)
_HYBRID = dict(
    layer_types=["linear_attention", "full_attention", "linear_attention"], head_dim=16, linear_num_key_heads=2,
    linear_num_value_heads=4, linear_key_head_dim=12, linear_value_head_dim=40, **_GROUPED,
)  # fmt: skip
_GEMMA = dict(head_dim=24, query_pre_attn_scalar=20, sliding_window_pattern=2, **_WINDOW)
_MINISTRAL_ROPE = dict(
    rope_type="yarn", factor=16.0, rope_theta=500.0, original_max_position_embeddings=32, mscale=1.0,
    mscale_all_dim=1.0, llama_4_scaling_beta=0.3,
)  # fmt: skip
_SIGMOID = dict(
    n_routed_experts=12, num_experts_per_tok=3, n_group=4, topk_group=2, routed_scaling_factor=2.5, n_shared_experts=2,
    moe_intermediate_size=32, first_k_dense_replace=1,
)  # fmt: skip
_LATENT = _SIGMOID | dict(
    kv_lora_rank=40, q_lora_rank=24, qk_nope_head_dim=12, qk_rope_head_dim=8, v_head_dim=16, num_key_value_heads=4,
)  # fmt: skip
_DEEPSEEK_ROPE = dict(rope_type="yarn", factor=8.0, rope_theta=500.0, mscale=0.8, mscale_all_dim=1.0, **_SHORT)
_OSS = dict(
    num_local_experts=5, num_experts_per_tok=2, intermediate_size=64, head_dim=16, swiglu_limit=1.5, swiglu_alpha=1.6,
    rope_parameters=dict(rope_type="yarn", factor=8.0, rope_theta=500.0, truncate=False, **_SHORT), **_WINDOW,
)  # fmt: skip
_GEMMA4 = dict(
    head_dim=8, global_head_dim=16, final_logit_softcapping=5.0, vocab_size_per_layer_input=VOCABULARY,
    hidden_size_per_layer_input=16, use_bidirectional_attention="vision", use_double_wide_mlp=True, pad_token_id=0,
    **_WINDOW,
)  # fmt: skip
_GEMMA4_EXPERTS = dict(
    enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=32, hidden_size_per_layer_input=0,
    attention_k_eq_v=True, num_global_key_value_heads=1,
)  # fmt: skip
_FULL, _SLIDING = "full_attention", "sliding_attention"

# By name: a `model_type` and the settings that differ from the shape above.
MODELS = {
    "llama": ("llama", _GROUPED),
    "llama-tied": ("llama", dict(tie_word_embeddings=True, num_key_value_heads=1, head_dim=24)),
    "llama-biased": ("llama", dict(attention_bias=True, mlp_bias=True, hidden_act="gelu")),
    "llama-linear": ("llama", dict(rope_parameters=dict(rope_type="linear", factor=4.0, rope_theta=100.0))),
    "llama-llama3": ("llama", dict(rope_parameters=_LLAMA3 | _SHORT)),
    "llama-yarn": ("llama", dict(rope_parameters=dict(rope_type="yarn", factor=8.0, rope_theta=500.0, **_SHORT))),
    "gpt_neox": ("gpt_neox", {}),
    "gpt_neox-serial": ("gpt_neox", dict(use_parallel_residual=False, attention_bias=False, rotary_pct=0.5)),
    "gpt2": ("gpt2", {}),
    "gpt2-scaled": ("gpt2", dict(scale_attn_by_inverse_layer_idx=True, activation_function="relu", n_inner=40)),
    "opt": ("opt", dict(ffn_dim=96)),
    "opt-350m": ("opt", dict(ffn_dim=96, word_embed_proj_dim=32, do_layer_norm_before=False)),
    "bloom": ("bloom", dict(hidden_size=48, num_attention_heads=6)),
    "gptj": ("gptj", dict(rotary_dim=6)),
    "gpt_neo": ("gpt_neo", dict(attention_types=[[["local", "global", "local"], 1]], window_size=8, num_layers=3)),
    "mistral": ("mistral", _WINDOW),
    "qwen2": ("qwen2", dict(use_sliding_window=True, max_window_layers=2, **_WINDOW)),
    "qwen3": ("qwen3", dict(head_dim=24, **_GROUPED)),
    "gemma3": ("gemma3_text", dict(rope_scaling=dict(rope_type="linear", factor=8.0), **_GEMMA)),
    "phi3": ("phi3", dict(partial_rotary_factor=0.5, sliding_window=40, **_GROUPED)),
    "mixtral": ("mixtral", dict(num_local_experts=4, **_GROUPED)),
    "qwen3_moe": ("qwen3_moe", dict(mlp_only_layers=[1], **_EXPERTS)),
    "qwen3_moe-normalised": ("qwen3_moe", dict(norm_topk_prob=True, **_EXPERTS)),
    "qwen3_5": ("qwen3_5_text", _HYBRID),
    "qwen3_5_moe": ("qwen3_5_moe_text", _HYBRID | _EXPERTS | dict(shared_expert_intermediate_size=40)),
    "ministral3": ("ministral3", dict(head_dim=24, rope_parameters=_MINISTRAL_ROPE, **_GROUPED)),
    "glm4_moe": ("glm4_moe", dict(head_dim=24, use_qk_norm=True, attention_bias=True, **_SIGMOID, **_GROUPED)),
    "glm4_moe-lite": (
        "glm4_moe_lite",
        _LATENT | dict(n_group=1, topk_group=1, mlp_layer_types=["sparse", "dense", "sparse"]),
    ),
    "minimax_m2": (
        "minimax_m2",
        dict(head_dim=16, rotary_dim=8, num_local_experts=6, num_experts_per_tok=2, **_GROUPED),
    ),
    "gpt_oss": ("gpt_oss", _OSS),
    "deepseek_v3": ("deepseek_v3", _LATENT | dict(rope_parameters=_DEEPSEEK_ROPE)),
    "deepseek_v3-plain": (
        "deepseek_v3",
        _LATENT | dict(q_lora_rank=None, rope_interleave=False, attention_bias=True, norm_topk_prob=False),
    ),
    "gemma4": ("gemma4_text", _GEMMA4 | dict(layer_types=[_FULL, _SLIDING, _FULL], num_kv_shared_layers=1)),
    "gemma4-shared": (
        "gemma4_text",
        _GEMMA4 | dict(num_hidden_layers=6, layer_types=[_SLIDING, _SLIDING, _FULL] * 2, num_kv_shared_layers=3),
    ),
    "gemma4_moe": ("gemma4_text", _GEMMA4 | _GEMMA4_EXPERTS | dict(layer_types=[_SLIDING, _SLIDING, _FULL])),
}


def write_tokenizer(folder):
    """A token for each byte, then three special ones."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|start|>", "<|im_start|>", "<|im_end|>"])
    tokenizer.save(str(Path(folder, "tokenizer.json")))
    Path(folder, "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|im_end|>", "chat_template": TEMPLATE}))


def randomise(model):
    """Every weight, since the usual zeros and ones in biases and norms hide faults."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            noise = torch.randn(weight.shape, generator=generator)
            is_gain = weight.dim() == 1 and bool(weight.all()) and name.endswith(("weight", "scale"))
            weight.copy_(noise * 0.15 + is_gain - 3 * name.endswith("A_log"))  # a state that fades slowly
        for name, buffer in model.named_buffers():
            if name.endswith(("e_score_correction_bias", "layer_scalar")):
                buffer += torch.randn(buffer.shape, generator=generator) * 0.15
    return model.eval()


def write_checkpoint(folder, name, dtype=torch.float32, shard="1GB", **overrides):
    kind, settings = MODELS[name]
    config = transformers.AutoConfig.for_model(kind, **json.loads(json.dumps(_SHAPE | settings | overrides)))
    model = randomise(transformers.AutoModelForCausalLM.from_config(config))
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    write_tokenizer(folder)
    return Path(folder)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@cache
def theirs(checkpoint):
    return transformers.AutoModelForCausalLM.from_pretrained(checkpoint, dtype="float32", attn_implementation="eager")


@torch.no_grad()
def their_logits(checkpoint, ids):
    return theirs(str(checkpoint))(torch.as_tensor(ids), use_cache=False).logits


def their_greedy(checkpoint, prompt, count, vocabulary=259):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(int(their_logits(checkpoint, [tokens])[0, -1, :vocabulary].argmax()))
    return tokens[len(prompt) :]


def load(checkpoint, devices=1, root="cpu", length=None, **options):
    with torch.device("meta"):
        model = GPT(Config.from_checkpoint(checkpoint))
    return sequential(model, root, length, devices, checkpoint=checkpoint, **options)


def random_ids(*shape, seed=0):
    return torch.randint(256, shape, generator=torch.Generator().manual_seed(seed))


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)
