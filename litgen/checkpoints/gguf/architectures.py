"""What GGUF calls each of our weights, and what has to be undone for each architecture."""

import re
from typing import NamedTuple

from litgen.checkpoints.files import StoredTensor
from litgen.checkpoints.gguf import undoing
from litgen.checkpoints.gguf.tensors import open_tensors
from litgen.checkpoints.quantised import StoredQuantized
from litgen.model import Config
from litgen.model.families.family import BlockMappings, Family, SourceTensor, in_blocks, stored
from litgen.source.gguf.config import check_supported
from litgen.source.gguf.model import GgufModel
from litgen.source.gguf.rope import ROPE_TENSORS

_ENDS = {
    "transformer.wte": stored("token_embd"),
    "transformer.wpe": stored("position_embd"),
    "transformer.ln_e": stored("token_embd_norm"),
    "transformer.ln_f": stored("output_norm"),
    "transformer.per_layer.wte": stored("per_layer_token_embd"),
    "transformer.per_layer.proj": stored("per_layer_model_proj"),
    "transformer.per_layer.norm": stored("per_layer_proj_norm"),
    "lm_head": stored("output"),
}
_BLOCK: BlockMappings = {
    "norm_1": "attn_norm",
    "attn.qkv": stored("attn_q", "attn_k", "attn_v"),
    "attn.norm_q": "attn_q_norm",
    "attn.norm_k": "attn_k_norm",
    "attn.q": "attn_q",
    "attn.sinks": "attn_sinks",
    "attn.gate": "attn_gate",
    "attn.proj": "attn_output",
    "attn.in_proj_qkv": "attn_qkv",
    "attn.conv": stored("ssm_conv1d", transposed=True),
    "attn.in_proj_a": "ssm_alpha",
    "attn.in_proj_b": "ssm_beta",
    "attn.A_log": SourceTensor("ssm_a", is_bare=True),
    "attn.dt_bias": SourceTensor("ssm_dt.bias", is_bare=True),
    "attn.norm": "ssm_norm",
    "attn.in_proj_z": "attn_gate",
    "attn.out_proj": "ssm_out",
    "post_attention_norm": "post_attention_norm",
    "norm_2": "ffn_norm",
    "mlp.fc": "ffn_up",
    "mlp.fc_1": "ffn_gate",
    "mlp.fc_2": "ffn_up",
    "mlp.proj": "ffn_down",
    "mlp.gate": "ffn_gate_inp",
    "mlp.choice_bias": SourceTensor("exp_probs_b.bias", is_bare=True),
    "mlp.experts.fc_1": "ffn_gate_exps",
    "mlp.experts.fc_2": "ffn_up_exps",
    "mlp.experts.proj": "ffn_down_exps",
    "mlp.shared.fc_1": "ffn_gate_shexp",
    "mlp.shared.fc_2": "ffn_up_shexp",
    "mlp.shared.proj": "ffn_down_shexp",
    "mlp.shared_gate": "ffn_gate_inp_shexp",
    "post_mlp_norm": "post_ffw_norm",
}
_IN_BLOCK = re.compile(r"blk\.(\d{1,9})\.")
_OTHER_MODALITIES = ("v.", "a.", "mm.")  # Ollama keeps their towers in the same file


class _Layout(NamedTuple):
    """How an architecture's tensors differ from the usual."""

    steps: tuple[undoing.Step, ...] = ()
    names: BlockMappings | None = None


_NORM_AFTER_ATTENTION: BlockMappings = {"norm_2": "post_attention_norm"}
_LATENT_ATTENTION: BlockMappings = {
    "attn.q_down": "attn_q_a",
    "attn.norm_q": "attn_q_a_norm",
    "attn.q_up": "attn_q_b",
    "attn.kv_down": "attn_kv_a",
    "attn.k_rope": "attn_k_rope",
    "attn.norm_kv": "attn_kv_a_norm",
    "attn.kv_up": "attn_kv_b",
}
_GEMMA4: BlockMappings = {
    "post_dense_norm": "post_ffw_norm_1",
    "router_norm": SourceTensor("ffn_gate_inp.scale", is_bare=True),
    "moe_norm": "pre_ffw_norm_2",
    "moe.gate": "ffn_gate_inp",
    "moe.expert_scales": SourceTensor("ffn_down_exps.scale", is_bare=True),
    "moe.experts.fc_1": "ffn_gate_exps",
    "moe.experts.fc_2": "ffn_up_exps",
    "moe.experts.proj": "ffn_down_exps",
    "post_moe_norm": "post_ffw_norm_2",
    "per_layer.gate": "inp_gate",
    "per_layer.proj": "proj",
    "per_layer.norm": "post_norm",
    "output_scale": "layer_output_scale",
}
_QWEN3_5 = _Layout(
    (
        undoing.subtract_norm_offset,
        undoing.split_attention_gate,
        undoing.restore_delta_net,
        undoing.restore_shared_gate,
    ),
    _NORM_AFTER_ATTENTION,
)
_LAYOUTS = {  # by `general.architecture`
    "deepseek2": _Layout((undoing.restore_latent_attention,), _LATENT_ATTENTION),
    "gemma3": _Layout((undoing.subtract_norm_offset,)),
    "gemma4": _Layout((undoing.restore_shared_kv,), _GEMMA4),
    "glm4moe": _Layout(names=_NORM_AFTER_ATTENTION),
    "gpt-oss": _Layout((undoing.flatten_expert_biases,), _NORM_AFTER_ATTENTION),
    "llama": _Layout((undoing.rotate_halves,)),
    "mistral3": _Layout((undoing.rotate_halves,)),
    "phi3": _Layout((undoing.split_gate_and_up,)),
    "qwen35": _QWEN3_5,
    "qwen35moe": _QWEN3_5,
}


def open_gguf(model: GgufModel, config: Config) -> tuple[dict[str, StoredTensor | StoredQuantized], Family]:
    """Return a model's tensors with the converter's changes undone, and their names. Only headers are read."""
    check_supported(model)
    layout = _LAYOUTS.get(model.architecture, _Layout())
    num_blocks = model.require(f"{model.architecture}.block_count", int)
    draft_blocks = range(num_blocks - model.get(f"{model.architecture}.nextn_predict_layers", 0), num_blocks)

    def is_used(name: str) -> bool:
        if match := _IN_BLOCK.match(name):
            return int(match[1]) not in draft_blocks
        return name not in ROPE_TENSORS and not name.startswith(_OTHER_MODALITIES)

    blocks: dict[str, undoing.Block] = {}  # by their prefixes
    for name, tensor in open_tensors(model, is_used).items():
        match = _IN_BLOCK.match(name)
        prefix = match[0] if match else ""
        block = blocks.setdefault(prefix, undoing.Block(int(match[1]) if match else None))
        block[name.removeprefix(prefix)] = tensor
    tensors: dict[str, StoredTensor | StoredQuantized] = {}
    for prefix, block in blocks.items():
        for step in (undoing.split_attention, undoing.split_experts, *layout.steps):
            step(block, config)
        tensors |= {prefix + name: tensor.as_stored() for name, tensor in block.items()}
    modules = _ENDS | in_blocks("blk.{}.", {**_BLOCK, **(layout.names or {})})
    return tensors, Family(dict, modules)
