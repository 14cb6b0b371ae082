"""Write a Llama or Qwen3-MoE checkpoint folder as a GGUF file in F16: `write_gguf.py FOLDER FILE`."""

import json
import re
import sys
from collections import defaultdict
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  # teaches NumPy bfloat16
import numpy as np
from safetensors import safe_open

folder, target = Path(sys.argv[1]), sys.argv[2]
config = json.loads((folder / "config.json").read_text())
size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
has_experts = config["model_type"] == "qwen3_moe"
architecture = gguf.MODEL_ARCH.QWEN3MOE if has_experts else gguf.MODEL_ARCH.LLAMA
writer = gguf.GGUFWriter(target, gguf.MODEL_ARCH_NAMES[architecture])
if has_experts:
    writer.add_expert_count(config.get("num_experts") or config["num_local_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
writer.add_context_length(config["max_position_embeddings"])
writer.add_embedding_length(config["hidden_size"])
writer.add_block_count(config["num_hidden_layers"])
writer.add_feed_forward_length(config["intermediate_size"])
writer.add_head_count(config["num_attention_heads"])
writer.add_head_count_kv(config["num_key_value_heads"])
writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
writer.add_rope_freq_base(config.get("rope_parameters", config)["rope_theta"])
writer.add_rope_dimension_count(size)
writer.add_vocab_size(config["vocab_size"])
bpe = json.loads((folder / "tokenizer.json").read_text())["model"]  # SmolLM2's, in every benchmark model
writer.add_tokenizer_model("gpt2")
writer.add_tokenizer_pre("smollm")
writer.add_token_list(sorted(bpe["vocab"], key=bpe["vocab"].get))
writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in bpe["merges"]])
writer.add_bos_token_id(1)
writer.add_eos_token_id(2)
writer.add_add_bos_token(False)
names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
experts = defaultdict(dict)
with safe_open(folder / "model.safetensors", "np") as file:
    for name in file.offset_keys():
        tensor = file.get_tensor(name)
        if not has_experts and ("q_proj" in name or "k_proj" in name):  # its Llama rotates neighbours, not halves
            tensor = tensor.reshape(-1, 2, size // 2, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        is_matrix = tensor.ndim == 2 and not name.endswith("mlp.gate.weight")  # a router stays in float32
        stored = tensor.astype(np.float16 if is_matrix else np.float32)
        if match := re.fullmatch(r"(.*\.experts)\.(\d+)(\..*)", name):
            experts[match[1] + match[3]][int(match[2])] = stored
        else:
            writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored)
for name, by_index in experts.items():
    stacked = np.stack([by_index[index] for index in sorted(by_index)])
    writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stacked)
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
