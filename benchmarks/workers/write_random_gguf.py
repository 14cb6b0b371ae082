"""Write a random model with matrices of one type: `write_random_gguf.py llama|gpt-oss TYPE TOKENIZER.gguf OUTPUT`.

`llama` is four of the 1.7B model's blocks. `gpt-oss` is four of gpt-oss-20b's with half of the experts, 2B in all. As
in the published file, only its experts take the type, and its other matrices are Q8_0.
"""

import ctypes
import sys

import gguf
import numpy as np
from llama_cpp._ggml import libggml

NUM_BLOCKS = 4
DISTINCT_ROWS = 64  # a matrix repeats them, since quantising is slow

architecture, kind, tokenizer_file, output = sys.argv[1:]
writer = gguf.GGUFWriter(output, architecture)
random = np.random.default_rng(0)


def add_floats(name: str, *shape: int, mean: float = 0.0) -> None:
    writer.add_tensor(name, random.normal(mean, 0.02, shape).astype(np.float32))


def add_matrix(name: str, kind: str, *shape: int) -> None:
    """Add a matrix, or a stack of them, as llama.cpp quantises it."""
    ggml_type = gguf.GGMLQuantizationType[kind]
    values = random.normal(0, 0.02, (DISTINCT_ROWS, shape[-1])).astype(np.float32)
    rows = np.empty(gguf.quant_shape_to_byte_shape(values.shape, ggml_type), np.uint8)
    pointers = [ctypes.c_void_p(array.ctypes.data) for array in (values, rows)]
    libggml.ggml_quantize_chunk(int(ggml_type), *pointers, *map(ctypes.c_int64, (0, *values.shape)), None)
    writer.add_tensor(f"{name}.weight", rows[random.integers(DISTINCT_ROWS, size=shape[:-1])], raw_dtype=ggml_type)


def add_sizes(*, width: int, num_heads: int, num_kv_heads: int, features: int) -> None:
    writer.add_block_count(NUM_BLOCKS)
    writer.add_context_length(4096)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(features)
    writer.add_head_count(num_heads)
    writer.add_head_count_kv(num_kv_heads)
    writer.add_key_length(64)
    writer.add_value_length(64)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(150000.0)
    add_floats("output_norm.weight", width, mean=1)


def add_llama(vocabulary: int) -> None:
    width = 2048
    features = 8192
    add_sizes(width=width, num_heads=32, num_kv_heads=32, features=features)
    add_matrix("token_embd", kind, vocabulary, width)
    for block in range(NUM_BLOCKS):
        for norm in ("attn_norm", "ffn_norm"):
            add_floats(f"blk.{block}.{norm}.weight", width, mean=1)
        for name in ("attn_q", "attn_k", "attn_v", "attn_output"):
            add_matrix(f"blk.{block}.{name}", kind, width, width)
        for name in ("ffn_gate", "ffn_up"):
            add_matrix(f"blk.{block}.{name}", kind, features, width)
        add_matrix(f"blk.{block}.ffn_down", kind, width, features)


def add_gpt_oss(vocabulary: int) -> None:
    width = 2880
    num_experts = 16
    add_sizes(width=width, num_heads=64, num_kv_heads=8, features=width)
    writer.add_expert_count(num_experts)
    writer.add_expert_used_count(4)
    writer.add_expert_feed_forward_length(width)
    writer.add_sliding_window(128)
    for name in ("token_embd", "output"):
        add_matrix(name, "Q8_0", vocabulary, width)
    attention = {"q": (4096, width), "k": (512, width), "v": (512, width), "output": (width, 4096)}
    for block in range(NUM_BLOCKS):
        for norm in ("attn_norm", "post_attention_norm"):
            add_floats(f"blk.{block}.{norm}.weight", width, mean=1)
        for name, shape in attention.items():
            add_matrix(f"blk.{block}.attn_{name}", "Q8_0", *shape)
            add_floats(f"blk.{block}.attn_{name}.bias", shape[0])
        add_floats(f"blk.{block}.attn_sinks.weight", 64)
        add_floats(f"blk.{block}.ffn_gate_inp.weight", num_experts, width)
        add_floats(f"blk.{block}.ffn_gate_inp.bias", num_experts)
        for name in ("gate", "up", "down"):
            add_matrix(f"blk.{block}.ffn_{name}_exps", kind, num_experts, width, width)
            add_floats(f"blk.{block}.ffn_{name}_exps.bias", num_experts, width)


fields = gguf.GGUFReader(tokenizer_file).fields
for key, field in fields.items():
    if key.startswith("tokenizer."):
        writer.add_key_value(key, field.contents(), *field.types)
{"llama": add_llama, "gpt-oss": add_gpt_oss}[architecture](len(fields["tokenizer.ggml.tokens"].data))
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
