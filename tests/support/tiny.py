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
            is_gain = weight.dim() == 1 and bool(weight.all()) and name.endswith("weight")
            weight.copy_(noise * 0.15 + is_gain - 3 * name.endswith("A_log"))  # a state that fades slowly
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
