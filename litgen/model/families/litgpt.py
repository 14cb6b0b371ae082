"""Folders in LitGPT's layout, whose tensors have our own names. A dumped `Config` of ours reads the same way."""

from litgen.errors import LitgenError
from litgen.model.families.family import Family, Settings, refuse, stored

_UNSUPPORTED = (
    "post_attention_norm", "post_mlp_norm", "norm_qk", "attention_logit_softcapping", "sliding_window_size",
    "latent_attention", "rope_interleave", "rope_local_base_freq", "n_expert", "scale_embeddings",
    "final_logit_softcapping",
)  # fmt: skip
# These matter only beside one of the above, or not at all.
_INERT = (
    "hf_config", "norm_qk_type", "sliding_window_indices", "rope_indices", "n_expert_per_token",
    "moe_intermediate_size", "n_shared_expert", "n_expert_groups", "n_topk_groups", "n_topk_scores_per_group",
    "first_k_dense_replace", "routed_scaling_factor", "norm_topk_prob",
)  # fmt: skip


def _rope_scaling(adjustments: Settings, condense_ratio: float) -> Settings | None:
    if adjustments.keys() & {"beta_fast", "beta_slow"}:
        raise LitgenError(
            "YaRN in rope_adjustments is not supported, because LitGPT and transformers compute it differently. "
            "Load the model from its Hugging Face files."
        )
    if adjustments.keys() & {"low_freq_factor", "high_freq_factor"}:
        refuse({"rope_condense_ratio": condense_ratio != 1 and condense_ratio}, "rope_condense_ratio")
        renamed = {"original_max_seq_len": "original_max_position_embeddings"}
        return {"rope_type": "llama3", **{renamed.get(name, name): value for name, value in adjustments.items()}}
    factor = adjustments.get("factor", 1) * condense_ratio
    return None if factor == 1 else {"rope_type": "linear", "factor": factor}


def read_config(settings: Settings) -> Settings:
    refuse(settings, *_UNSUPPORTED)
    values = {name: value for name, value in settings.items() if name not in _UNSUPPORTED + _INERT}
    name, norm = str(values.get("name")), values.get("norm_class_name", "LayerNorm")
    if ("Gemma" in name and norm == "RMSNorm") or ("OLMo" in name and norm == "LayerNorm"):
        raise LitgenError(f"LitGPT changes the norm of a model named {name!r}, which is not supported.")
    for norm in ("norm_1", "norm_2"):
        if not values.pop(norm, True):
            raise LitgenError(f"The checkpoint's config turns {norm} off, which is not supported.")
    if values.pop("gelu_approximate", "none") == "tanh" and values.get("mlp_class_name") != "LLaMAMLP":
        values["activation"] = "gelu_tanh"
    if scaling := _rope_scaling(values.pop("rope_adjustments", None) or {}, values.pop("rope_condense_ratio", 1)):
        values["rope_scaling"] = scaling
    return values


FAMILY = Family(
    read_config,
    {},
    other_spellings={"transformer.h.{}.attn.qkv": stored("transformer.h.{}.attn.attn", interleaved=True)},
    prefixes=("_orig_mod.", "_forward_module."),
)
