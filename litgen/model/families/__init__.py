"""Model families as data: how a checkpoint's config becomes ours, and what it calls each tensor."""

from litgen.errors import LitgenError
from litgen.model.families import (
    bloom,
    deepseek_v3,
    gemma3,
    gemma4,
    glm4_moe,
    gpt2,
    gpt_neo,
    gpt_neox,
    gpt_oss,
    gptj,
    litgpt,
    llama,
    minimax_m2,
    mistral,
    opt,
    phi3,
    qwen,
    qwen3_5,
    qwen3_moe,
    qwen_vl,
)
from litgen.model.families.family import Family, Settings
from litgen.model.families.limits import check_sizes
from litgen.source import ADAPTER_CONFIG, LITGPT_CONFIG, Source, read_settings

FAMILIES = {  # by `model_type`
    "bloom": bloom.FAMILY,
    "deepseek_v3": deepseek_v3.FAMILY,
    "gemma3_text": gemma3.FAMILY,
    "gemma4_text": gemma4.FAMILY,
    "gemma4_unified_text": gemma4.UNIFIED,
    "glm4_moe": glm4_moe.FAMILY,
    "glm4_moe_lite": glm4_moe.LITE,
    "glm4v_moe_text": glm4_moe.VISION,
    "gpt2": gpt2.FAMILY,
    "gpt_neo": gpt_neo.FAMILY,
    "gpt_neox": gpt_neox.FAMILY,
    "gpt_oss": gpt_oss.FAMILY,
    "gptj": gptj.FAMILY,
    "llama": llama.FAMILY,
    "minimax_m2": minimax_m2.FAMILY,
    "ministral3": mistral.MINISTRAL3,
    "mistral": mistral.FAMILY,
    "mixtral": mistral.MIXTRAL,
    "opt": opt.FAMILY,
    "phi3": phi3.FAMILY,
    "qwen2": qwen.QWEN2,
    "qwen2_5_vl_text": qwen_vl.QWEN2,
    "qwen2_vl_text": qwen_vl.QWEN2,
    "qwen3": qwen.QWEN3,
    "qwen3_5_moe_text": qwen3_5.MOE,
    "qwen3_5_text": qwen3_5.FAMILY,
    "qwen3_moe": qwen3_moe.FAMILY,
    "qwen3_vl_moe_text": qwen_vl.QWEN3_MOE,
    "qwen3_vl_text": qwen_vl.QWEN3,
}
# Multimodal models whose text decoder runs unchanged, each with the decoder that it has by default.
MULTIMODAL = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "glm4v_moe": "glm4v_moe_text",
    "llava": "llama",
    "mistral3": "mistral",
    "qwen2_5_vl": "qwen2_5_vl_text",
    "qwen2_vl": "qwen2_vl_text",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
}
_ONCE_FLAT = ("qwen2_5_vl", "qwen2_vl")  # their first configs have the decoder's settings at the top


def _decoder_settings(source: Source) -> Settings:
    """Return `config.json`, or for a multimodal model its text decoder's part."""
    if "config.json" not in source and ADAPTER_CONFIG in source:
        raise LitgenError(
            f"{source.name} is an adapter. Give its base model as the checkpoint, and it as merge_adapter."
        )
    if "config.json" not in source:
        raise LitgenError(
            f"{source.name} is not a checkpoint: it has neither config.json nor {LITGPT_CONFIG}. "
            "For bare weights, name a model_config."
        )
    settings = source.settings("config.json")
    text_config = settings.get("text_config") or {}
    if not isinstance(text_config, dict):
        raise LitgenError(f"text_config in the config of {source.name} must be an object.")
    check_sizes(settings)
    check_sizes(text_config)
    kind = str(settings.get("model_type"))
    if kind not in MULTIMODAL:
        return settings
    if kind in _ONCE_FLAT:
        text_config = (text_config or settings) | {"model_type": MULTIMODAL[kind]}
    decoder = {"model_type": MULTIMODAL[kind], **text_config}
    if settings.get("tie_word_embeddings", kind == "mistral3"):  # a stored head that differs is kept all the same
        decoder["tie_word_embeddings"] = True
    return decoder


def is_native(source: Source) -> bool:
    """Tell whether `GPT` covers a checkpoint. If not, it runs through transformers."""
    return bool(source.manifest) or source.is_litgpt or str(_decoder_settings(source).get("model_type")) in FAMILIES


def family_of(source: Source) -> tuple[Family, Settings]:
    """Return a checkpoint's family and its decoder's settings."""
    if source.manifest is not None:
        return litgpt.FAMILY, source.manifest["config"] | {"name": source.name}
    if source.is_litgpt:
        return litgpt.FAMILY, read_settings(source.path(LITGPT_CONFIG))
    settings = _decoder_settings(source)
    if not is_native(source):
        raise LitgenError(
            f"{source.name} has model_type {settings.get('model_type')!r}, which litgen.GPT does not cover. "
            "LLM runs it through transformers, and sequential() takes a transformers model."
        )
    return FAMILIES[settings["model_type"]], settings
