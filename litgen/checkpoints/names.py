"""Recognise what training tools and quantisers add to a checkpoint's tensor names."""

import re

# Wrappers that may enclose any submodule: torch.compile, FSDP, activation checkpointing, Fabric and Opacus.
_INNER_WRAPPERS = re.compile(
    r"(?:^|(?<=\.))"
    r"(?:_orig_mod|_fsdp_wrapped_module|_fpw_module|_checkpoint_wrapped_module|_forward_module|_original_module|_module)"
    r"\."
)
# Wrappers of a whole model: DDP, DeepSpeed and trl's value head. PEFT may put its own prefix before them.
_OUTER_WRAPPERS = re.compile(r"^(base_model\.model\.)?(?:module\.|pretrained_model\.)+")

_TASK_HEADS = ("v_head", "value_head", "reward_head", "score", "classifier", "qa_outputs")
_OTHER_MODALITIES = (
    "vision_tower", "vision_model", "vision_encoder", "vision_embed_tokens", "visual", "embed_vision", "image_newline",
    "vision_embedder", "audio_tower", "audio_model", "audio_encoder", "embed_audio",
    "multi_modal_projector", "mm_projector", "vision_projector", "audio_projector", "vision_language_adapter",
)  # fmt: skip
_DRAFT_HEADS = ("mtp", "mtp_layers", "medusa_head")
# These count only outside the blocks, where a `score` or `classifier` could be a router.
_TOP_LEVEL_MODULE = r"(?:[A-Za-z_]+\.)*(?:{})(?:\.|$)"
_TASK_HEAD = re.compile(_TOP_LEVEL_MODULE.format("|".join(_TASK_HEADS)))
_UNUSED_MODULES = re.compile(_TOP_LEVEL_MODULE.format("|".join(_TASK_HEADS + _OTHER_MODALITIES + _DRAFT_HEADS)))
# The KV cache is kept in the model's own dtype, so the scales for quantising it and attention's inputs do not apply.
_CACHE_SCALES = re.compile(
    r"\.\w*(?:attn|attention)\.(?:\w+\.)?(?:(?:kv|k|v|q|prob)_(?:scale|zero_point)|[qkv]_bmm_quantizer\._amax)$"
    r"|\.[qkv]_proj\.output_(?:scale|zero_point)$"
)
# Computed from the config, as transformers does.
_ROTARY_BUFFERS = re.compile(r"(?:^|\.)rotary_emb\w*\.(?:inv_freq|original_inv_freq|_?cos_cached|_?sin_cached)$")


def strip_wrapper_prefixes(name: str) -> str:
    """Return a tensor's name as the bare model has it, without what DDP, FSDP, torch.compile and the like add."""
    return _OUTER_WRAPPERS.sub(r"\1", _INNER_WRAPPERS.sub("", name))


def is_rotary_buffer(name: str) -> bool:
    """Tell whether a stored tensor is a rotary table, which older versions of transformers saved with the weights."""
    return _ROTARY_BUFFERS.search(name) is not None


def is_task_head(name: str) -> bool:
    """Tell whether a stored tensor belongs to a value, reward or classification head."""
    return _TASK_HEAD.match(strip_wrapper_prefixes(name)) is not None


def is_unused_part(name: str) -> bool:
    """Tell whether a stored tensor belongs to a part that generating text does not run.

    Ask only about tensors that the model has no place for: some architecture may give a weight one of these names.

    Args:
        name: The tensor's full name as it is stored, in a checkpoint or an adapter.
    """
    name = strip_wrapper_prefixes(name)
    return bool(_UNUSED_MODULES.match(name) or _CACHE_SCALES.search(name)) or is_rotary_buffer(name)
