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
)
from litgen.model.families.rope import without_unused_keys

_UNSUPPORTED = (
    "attention_logit_softcapping", "latent_attention", "rope_interleave", "final_logit_softcapping", "n_shared_expert",
    "n_expert_groups", "n_topk_groups", "n_topk_scores_per_group", "first_k_dense_replace",
)  # fmt: skip
_ONLY_AS = {"norm_1": True, "norm_2": True, "norm_qk_type": "default", "routed_scaling_factor": 1}
# What early versions of LitGPT called some fields.
_RENAMED = {"_norm_class": "norm_class_name", "_mlp_class": "mlp_class_name", "condense_ratio": "rope_condense_ratio"}
_WINDOW_STRIDES = ("sliding_window_layer_placing", "sliding_window_layer_stride")
_NOT_FIELDS = (*_UNSUPPORTED, *_ONLY_AS, *_WINDOW_STRIDES, "hf_config", "org", "rope_n_elem")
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
        refuse({"rope_condense_ratio": condense_ratio != 1 and condense_ratio}, "rope_condense_ratio")
        renamed = {"original_max_seq_len": ORIGINAL_MAX_POSITIONS}
        scaling = {renamed.get(name, name): value for name, value in adjustments.items()}
        return without_unused_keys(scaling | {"rope_type": "llama3"})
    factor = adjustments.get("factor", 1) * condense_ratio
    return None if factor == 1 else {"rope_type": "linear", "factor": factor}


def _windows(values: Settings) -> Settings:
    count, local = values.get("n_layer", 16), values.pop("rope_indices", None)
    slides = (values.pop("sliding_window_indices", None) or [1] * count)[:count]
    slides = [bool(flag and values.get("sliding_window_size")) for flag in slides]
    if values.get("rope_local_base_freq") and list(map(bool, local or [1] * count))[:count] != slides:
        raise LitgenError("rope_indices that differ from sliding_window_indices are not supported.")
    return {"block_kinds": ["sliding" if flag else "full" for flag in slides]}


def read_config(settings: Settings) -> Settings:
    if "activation" in settings:  # a field that only our own config has
        return settings
    settings = {_RENAMED.get(name, name): value for name, value in settings.items()}
    refuse(settings, *_UNSUPPORTED)
    for name in _WINDOW_STRIDES:
        if settings.get(name) not in (1, "all"):
            refuse(settings, name)
    for name, value in _ONLY_AS.items():
        refuse({name: settings.get(name, value) != value and str(settings[name])}, name)
    values = {name: value for name, value in settings.items() if name not in _NOT_FIELDS}
    name, norm = str(values.get("name")), values.get("norm_class_name", "LayerNorm")
    if "OLMo" in name and norm == "LayerNorm":
        raise LitgenError(f"LitGPT changes the norm of a model named {name!r}, which is not supported.")
    mlp, gelu = values.get("mlp_class_name", "GptNeoxMLP"), values.pop("gelu_approximate", "none")
    if mlp in ("GptNeoxMLP", "GemmaMLP"):
        values["activation"] = "gelu_tanh" if gelu == "tanh" else "gelu"
    windows = _windows(values)
    scaling = _rope_scaling(values.pop("rope_adjustments", None) or {}, values.pop("rope_condense_ratio", 1))
    return values | windows | dict(
        rope_scaling=scaling,
        norm_offset=float("Gemma" in name and norm == "RMSNorm"),
        mlp_class_name="LLaMAMLP" if mlp in ("GemmaMLP", "LLaMAMoE") else mlp,
        n_expert=values.get("n_expert", 0) * (mlp == "LLaMAMoE"),
        norm_topk_prob=True,  # its softmax is over the chosen experts
    )  # fmt: skip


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
