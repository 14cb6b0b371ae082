"""The benchmark models, in the format that each peer reads."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer

from benchmarks import shapes
from benchmarks.peers import HOME, NO_USAGE_REPORTS, WORKERS, python_of
from litgen.source import Source

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ON_HUB = {
    "135M": SMALL,
    "1.7B": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    "pythia-14m": "EleutherAI/pythia-14m",
    "gpt2": "openai-community/gpt2",
    "gpt-neo-125m": "EleutherAI/gpt-neo-125m",
}
GGUF_KINDS = {"int8": "Q8_0", "int4": "Q4_0"}
_LLAMA_1B = dict(
    model_type="llama", hidden_size=2048, intermediate_size=8192, num_hidden_layers=16, num_attention_heads=32,
    num_key_value_heads=8, vocab_size=128256, max_position_embeddings=131072, rope_theta=500000.0, rms_norm_eps=1e-5,
    tie_word_embeddings=True, dtype="bfloat16",
)  # fmt: skip
# "128k" is little but a large vocabulary, so that sampling is a large share of its time.
_RANDOM = {
    "1B": _LLAMA_1B,
    "128k": _LLAMA_1B | dict(hidden_size=256, intermediate_size=1024, num_hidden_layers=4, num_attention_heads=8),
}


def written_once(name: str, write: Callable[[Path], object]) -> Path:
    path = HOME / "models" / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix="draft-", dir=path.parent) as folder:
            draft = Path(folder) / name
            write(draft)
            draft.rename(path)
    return path


def _write_random(settings: dict[str, Any], folder: Path) -> None:
    from transformers import LlamaConfig, LlamaForCausalLM

    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(settings))
    with torch.device("meta"):
        sizes = {name: weight.shape for name, weight in LlamaForCausalLM(LlamaConfig(**settings)).named_parameters()}
    torch.manual_seed(0)
    tensors = {name: (torch.randn(s) * 0.02 if len(s) > 1 else torch.ones(s)).bfloat16() for name, s in sizes.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    # The small model's tokenizer, with filler words so that sampling covers the whole vocabulary.
    text = json.loads((hugging_face("135M") / "tokenizer.json").read_text())
    text["model"]["vocab"] |= {f"word{i}": i for i in range(len(text["model"]["vocab"]), settings["vocab_size"])}
    Tokenizer.from_str(json.dumps(text)).save(str(folder / "tokenizer.json"))


def _write_experts(folder: Path) -> None:
    """Write a random Qwen3 mixture of experts, with the small model's tokenizer."""
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(shapes.config_folder("qwen3_moe"))
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(hugging_face("135M") / name, folder)


def hugging_face(size: str) -> Path:
    if size in _ON_HUB:
        return Source(_ON_HUB[size]).download()
    if size == "MoE":
        return written_once(size, _write_experts)
    return written_once(size, partial(_write_random, _RANDOM[size]))


def gguf(size: str, kind: str = "F16") -> Path:
    def write(path: Path) -> None:
        if kind == "F16":
            command = [WORKERS / "write_gguf.py", hugging_face(size), path]
        else:
            command = [WORKERS / "quantise_gguf.py", gguf(size), kind, path]
        subprocess.run([python_of("llama_cpp"), *command], check=True, capture_output=True)

    return written_once(f"{size}-{kind}.gguf", write)


def openvino(size: str, weight_format: str) -> Path:
    def export(folder: Path) -> None:
        python = Path(python_of("openvino"))
        if weight_format == "fp16":
            command = [python.with_name("optimum-cli"), "export", "openvino", "--model", hugging_face(size)]
            command += ["--task", "text-generation-with-past", "--weight-format", "fp16"]
        else:
            group_size = "64" if size == "135M" else "128"  # 135M's width is no multiple of the default
            command = [python, WORKERS / "quantise_openvino.py", openvino(size, "fp16"), weight_format, group_size]
        subprocess.run([*command, folder], check=True, stdout=sys.stderr, env=os.environ | NO_USAGE_REPORTS)

    return written_once(f"{size}-openvino-{weight_format}", export)


def litgpt(size: str) -> Path:
    def convert(folder: Path) -> None:
        shutil.copytree(hugging_face(size), folder)
        if size in _RANDOM:  # which have the small model's tokenizer
            shutil.copy(hugging_face("135M") / "tokenizer_config.json", folder)
        subprocess.run(
            [python_of("litgpt"), "-m", "litgpt", "convert_to_litgpt", folder], check=True, capture_output=True
        )

    # LitGPT knows a model by its folder's name.
    return written_once("Llama-3.2-1B" if size == "1B" else _ON_HUB[size].partition("/")[2], convert)


def adapter(seed: int) -> Path:
    """For the small model: rank 16 on all its projections."""

    def write(folder: Path) -> None:
        import peft
        from transformers import AutoModelForCausalLM

        torch.manual_seed(seed)
        config = peft.LoraConfig(r=16, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
        peft.get_peft_model(AutoModelForCausalLM.from_pretrained(SMALL), config).save_pretrained(folder)

    return written_once(f"adapter-{seed}", write)
