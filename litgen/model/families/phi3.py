"""Phi-3 and Phi-4."""

from litgen.model.families import llama
from litgen.model.families.family import Settings, SourceTensor, split_fused

DEFAULTS: Settings = llama.DEFAULTS | dict(
    max_position_embeddings=4096,
    original_max_position_embeddings=4096,
    vocab_size=32064,
    hidden_size=3072,
    intermediate_size=8192,
    rms_norm_eps=1e-5,
)


def read_config(settings: Settings) -> Settings:
    settings = DEFAULTS | settings
    scaling = settings.get("rope_scaling") or {}
    if scaling.get("rope_type", scaling.get("type")) in ("su", "yarn"):  # earlier names of LongRoPE
        settings["rope_scaling"] = scaling | {"rope_type": "longrope"}
    window = settings.get("sliding_window")
    slides = window is not None and window < settings["max_position_embeddings"]
    kinds = ["sliding" if slides else "full"] * settings["num_hidden_layers"]
    return llama.read_config(settings, partly_rotary=True) | dict(sliding_window_size=window, block_kinds=kinds)


FAMILY = llama.family(
    read_config,
    {
        "attn.qkv": "self_attn.qkv_proj",
        "mlp.fc_1": SourceTensor("mlp.gate_up_proj", split_fused(0, lambda config: (1, config.intermediate_size))),
        "mlp.fc_2": SourceTensor("mlp.gate_up_proj", split_fused(1, lambda config: (1, config.intermediate_size))),
    },
)
