"""Folders in LitGPT's layout, whose tensors have our own names. A dumped `Config` of ours reads the same way."""

import re
from collections.abc import Collection

from litgen.errors import LitgenError
from litgen.model.families.family import (
    ORIGINAL_MAX_POSITIONS,
    Family,
    Settings,
    SourceTensor,
    by_kv_head,
    in_blocks,
    notice_ignored,
    refuse,
    unsupported,
)
from litgen.model.families.rope import without_unused_keys

_UNSUPPORTED = (
    "attention_logit_softcapping",
    "latent_attention",
    "rope_interleave",
    "final_logit_softcapping",
    "n_shared_expert",
    "n_expert_groups",
    "n_topk_groups",
    "n_topk_scores_per_group",
    "first_k_dense_replace",
)
_ONLY_AS = {"norm_1": True, "norm_2": True, "norm_qk_type": "default", "routed_scaling_factor": 1}
# What early versions of LitGPT called some fields.
_RENAMED = {"_norm_class": "norm_class_name", "_mlp_class": "mlp_class_name", "condense_ratio": "rope_condense_ratio"}
_WINDOW_STRIDES = ("sliding_window_layer_placing", "sliding_window_layer_stride")
_TRANSLATED = ("gelu_approximate", "rope_adjustments", "rope_condense_ratio", "rope_indices", "sliding_window_indices")
_NOT_FIELDS = (*_TRANSLATED, *_UNSUPPORTED, *_ONLY_AS, *_WINDOW_STRIDES, "hf_config", "org", "rope_n_elem")
_ARCHITECTURE_WORDS = re.compile(
    r"(?:^|_)(?:rope|rotary|alibi|norm|attention|attn|window|experts?|moe|mlp|softcapping|scale|scaling|bias)(?:_|$)"
)
_TRAINING_WORDS = re.compile(r"dropout|grad|loss|init|implementation")


def without_unknown_keys(values: Settings, fields: Collection[str]) -> Settings:
    """Drop bookkeeping keys from a `model_config.yaml`, with a notice.

    A newer LitGPT may have fields that we do not. So a key that is set and names a part of the model is refused.
    """
    unknown = [key for key in values if key not in fields]
    for key in unknown:
        if _ARCHITECTURE_WORDS.search(str(key)) and not _TRAINING_WORDS.search(key):
            refuse(values, key)
    notice_ignored("config", unknown)
    return {key: value for key, value in values.items() if key in fields}


# What a recurrent layer's modules are called in format 1, and in state dicts that the first release saved.
STORED_RECURRENT_NAMES = {
    "in_proj_qkv": "mix",
    "in_proj_a": "forget",
    "in_proj_b": "learn",
    "A_log": "log_rate",
    "dt_bias": "forget_bias",
    "in_proj_z": "out_gate",
    "out_proj": "out",
}


def _rope_scaling(adjustments: Settings, condense_ratio: float) -> Settings | None:
    if adjustments.keys() & {"beta_fast", "beta_slow"}:
        raise LitgenError(
            "YaRN in rope_adjustments is not supported, because LitGPT and transformers compute it differently. "
            "Load the model from its Hugging Face files."
        )
    if adjustments.keys() & {"low_freq_factor", "high_freq_factor"}:
        if condense_ratio and condense_ratio != 1:
            raise unsupported("rope_condense_ratio", condense_ratio)
        renamed = {"original_max_seq_len": ORIGINAL_MAX_POSITIONS}
        scaling = {renamed.get(name, name): value for name, value in adjustments.items()}
        return without_unused_keys(scaling | {"rope_type": "llama3"})
    factor = adjustments.get("factor", 1) * condense_ratio
    if factor == 1:
        return None
    return {"rope_type": "linear", "factor": factor}


def _block_kinds(settings: Settings) -> list[str]:
    num_blocks = settings.get("n_layer", 16)

    def flags(name: str) -> list[bool]:
        return [bool(flag) for flag in settings.get(name) or [1] * num_blocks][:num_blocks]

    has_window = bool(settings.get("sliding_window_size"))
    slides = [flag and has_window for flag in flags("sliding_window_indices")]
    if settings.get("rope_local_base_freq") and flags("rope_indices") != slides:
        raise LitgenError("rope_indices that differ from sliding_window_indices are not supported.")
    return ["sliding" if flag else "full" for flag in slides]


def _refuse_unsupported(settings: Settings) -> None:
    refuse(settings, *_UNSUPPORTED)
    for name in _WINDOW_STRIDES:
        if settings.get(name) not in (1, "all"):
            refuse(settings, name)
    for name, supported in _ONLY_AS.items():
        if settings.get(name, supported) != supported:
            raise unsupported(name, str(settings[name]))


def read_config(settings: Settings) -> Settings:
    if "activation" in settings:  # a field that only our own config has
        return settings
    settings = {_RENAMED.get(name, name): value for name, value in settings.items()}
    _refuse_unsupported(settings)
    values = {name: value for name, value in settings.items() if name not in _NOT_FIELDS}

    # LitGPT picks some norms by the model's name.
    model_name = str(settings.get("name"))
    norm = settings.get("norm_class_name", "LayerNorm")
    if "OLMo" in model_name and norm == "LayerNorm":
        raise LitgenError(f"LitGPT changes the norm of a model named {model_name!r}, which is not supported.")
    values["norm_offset"] = 1.0 if "Gemma" in model_name and norm == "RMSNorm" else 0.0

    mlp = settings.get("mlp_class_name", "GptNeoxMLP")
    if mlp in ("GptNeoxMLP", "GemmaMLP"):
        values["activation"] = "gelu_tanh" if settings.get("gelu_approximate") == "tanh" else "gelu"
    if mlp in ("GemmaMLP", "LLaMAMoE"):
        values["mlp_class_name"] = "LLaMAMLP"
    if mlp != "LLaMAMoE":
        values["n_expert"] = 0
    values["norm_topk_prob"] = True  # its softmax is over the chosen experts

    values["block_kinds"] = _block_kinds(settings)
    adjustments = settings.get("rope_adjustments") or {}
    values["rope_scaling"] = _rope_scaling(adjustments, settings.get("rope_condense_ratio", 1))
    return values


FAMILY = Family(
    read_config,
    {},
    aliases=in_blocks(
        "transformer.h.{}.",
        {
            "attn.qkv": SourceTensor("attn.attn", by_kv_head),
            **{f"attn.{ours}": f"attn.{stored}" for ours, stored in STORED_RECURRENT_NAMES.items()},
            **{f"mlp.experts.{name}": f"mlp.experts.{{expert}}.{name}" for name in ("fc_1", "fc_2", "proj")},
        },
    ),
    prefixes=("_orig_mod.", "_forward_module."),
)
