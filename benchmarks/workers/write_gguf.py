"""Write a Llama checkpoint folder as a GGUF file in F16: `write_gguf.py FOLDER FILE`."""

import json
import sys
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401  # teaches NumPy bfloat16
import numpy as np
from safetensors import safe_open

folder, target = Path(sys.argv[1]), sys.argv[2]
config = json.loads((folder / "config.json").read_text())
size = config["hidden_size"] // config["num_attention_heads"]
writer = gguf.GGUFWriter(target, "llama")
writer.add_context_length(config["max_position_embeddings"])
writer.add_embedding_length(config["hidden_size"])
writer.add_block_count(config["num_hidden_layers"])
writer.add_feed_forward_length(config["intermediate_size"])
writer.add_head_count(config["num_attention_heads"])
writer.add_head_count_kv(config["num_key_value_heads"])
writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
writer.add_rope_freq_base(config["rope_theta"])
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
names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
with safe_open(folder / "model.safetensors", "np") as file:
    for name in file.offset_keys():
        tensor = file.get_tensor(name)
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, not halves
            tensor = tensor.reshape(-1, 2, size // 2, tensor.shape[1]).swapaxes(1, 2).reshape(tensor.shape)
        stored = tensor.astype(np.float16 if tensor.ndim == 2 else np.float32)
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored)
writer.write_header_to_file()
writer.write_kv_data_to_file()
writer.write_tensors_to_file()
writer.close()
