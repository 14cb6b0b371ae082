"""Write checkpoints of real models' widths with random weights, without transformers or PEFT."""

import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from safetensors.torch import save_file

from litgen.generate.bench import write_number_tokenizer

# Weights have a deviation of gain / sqrt(inputs). Peaked scores make an error in attention or routing show.
_GAINS = {"q_proj": 1.5, "k_proj": 1.5, "q_norm": 1.5, "k_norm": 1.5, "gate": 2.0, "lm_head": 2.0}
_LORA_RANK = 16


@dataclass(frozen=True, kw_only=True)
class Shape:
    """A Llama, or with experts a Qwen3-MoE. The fields have the names of `config.json`."""

    num_hidden_layers: int
    hidden_size: int
    intermediate_size: int
    head_dim: int
    num_attention_heads: int = 32
    num_key_value_heads: int = 8
    vocab_size: int = 128256
    num_experts: int = 0
    tie_word_embeddings: bool = False

    def with_layers(self, num_layers: int) -> "Shape":
        return replace(self, num_hidden_layers=num_layers)

    def matrices(self) -> Iterator[tuple[str, int, int]]:
        """Yield the name, outputs and inputs of each linear layer in the blocks."""
        width = self.hidden_size
        for index in range(self.num_hidden_layers):
            block = f"model.layers.{index}"
            yield f"{block}.self_attn.q_proj", self.num_attention_heads * self.head_dim, width
            yield f"{block}.self_attn.k_proj", self.num_key_value_heads * self.head_dim, width
            yield f"{block}.self_attn.v_proj", self.num_key_value_heads * self.head_dim, width
            yield f"{block}.self_attn.o_proj", width, self.num_attention_heads * self.head_dim
            mlps = [f"{block}.mlp"]
            if self.num_experts:
                yield f"{block}.mlp.gate", self.num_experts, width
                mlps = [f"{block}.mlp.experts.{expert}" for expert in range(self.num_experts)]
            for mlp in mlps:
                yield f"{mlp}.gate_proj", self.intermediate_size, width
                yield f"{mlp}.up_proj", self.intermediate_size, width
                yield f"{mlp}.down_proj", width, self.intermediate_size

    def num_weights(self) -> int:
        return 2 * self.vocab_size * self.hidden_size + sum(outputs * inputs for _, outputs, inputs in self.matrices())


LLAMA_1B = Shape(num_hidden_layers=16, hidden_size=2048, intermediate_size=8192, head_dim=64, tie_word_embeddings=True)
LLAMA_8B = Shape(num_hidden_layers=32, hidden_size=4096, intermediate_size=14336, head_dim=128)
QWEN3_30B = Shape(
    num_hidden_layers=48,
    hidden_size=2048,
    intermediate_size=768,
    head_dim=128,
    num_key_value_heads=4,
    vocab_size=151936,
    num_experts=128,
)


def write_config(folder: Path, shape: Shape) -> None:
    config = dict(vars(shape), model_type="llama", dtype="bfloat16", max_position_embeddings=32768, rope_theta=5e5)
    if shape.num_experts:
        config.update(model_type="qwen3_moe", num_experts_per_tok=8, norm_topk_prob=True)
        config.update(moe_intermediate_size=shape.intermediate_size)
    else:
        del config["num_experts"]
    (folder / "config.json").write_text(json.dumps(config))


def _noise(size: tuple[int, ...], deviation: float, device: str, mean: float = 0.0) -> torch.Tensor:
    return torch.empty(size, dtype=torch.bfloat16, device=device).normal_(mean, deviation).cpu()


def write_checkpoint(folder: Path, shape: Shape, device: str) -> None:
    """Write a model and its tokenizer. The weights are drawn on `device`, which is quicker."""
    torch.manual_seed(0)
    width = shape.hidden_size
    weights = {"model.embed_tokens": _noise((shape.vocab_size, width), 1.0, device)}
    for name, outputs, inputs in [*shape.matrices(), ("lm_head", shape.vocab_size, width)]:
        gain = _GAINS.get(name.rpartition(".")[2], 1.0)
        weights[name] = _noise((outputs, inputs), gain / inputs**0.5, device)
    norms = {"input_layernorm": width, "post_attention_layernorm": width}
    if shape.num_experts:
        norms |= {"self_attn.q_norm": shape.head_dim, "self_attn.k_norm": shape.head_dim}
    for index in range(shape.num_hidden_layers):
        for name, size in norms.items():
            gain = _GAINS.get(name.rpartition(".")[2], 1.0)
            weights[f"model.layers.{index}.{name}"] = _noise((size,), 0.1, device, mean=gain)
    weights["model.norm"] = _noise((width,), 0.1, device, mean=1.0)
    save_file({f"{name}.weight": weight for name, weight in weights.items()}, folder / "model.safetensors")
    # A tied head would only ever predict the token that it was given.
    write_config(folder, replace(shape, tie_word_embeddings=False))
    write_number_tokenizer(folder, shape.vocab_size)


def write_adapter(folder: Path, shape: Shape) -> None:
    """Write a LoRA adapter on every linear layer of the blocks, in PEFT's format."""
    torch.manual_seed(1)
    weights = {}
    for name, outputs, inputs in shape.matrices():
        weights[f"base_model.model.{name}.lora_A.weight"] = _noise((_LORA_RANK, inputs), inputs**-0.5, "cpu")
        weights[f"base_model.model.{name}.lora_B.weight"] = _noise((outputs, _LORA_RANK), 0.1, "cpu")
    targets = sorted({name.rpartition(".")[2] for name, _, _ in shape.matrices()})
    config = {"peft_type": "LORA", "r": _LORA_RANK, "lora_alpha": _LORA_RANK, "target_modules": targets}
    folder.mkdir()
    save_file(weights, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps(config))
