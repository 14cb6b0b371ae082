"""Model families as data: how a checkpoint's config becomes ours, and what it calls each tensor."""

from litgen.errors import LitgenError
from litgen.model.families import gpt2, gpt_neox, litgpt, llama
from litgen.model.families.family import Family, Settings
from litgen.source import LITGPT_CONFIG, Source, read_settings

FAMILIES = {"gpt2": gpt2.FAMILY, "gpt_neox": gpt_neox.FAMILY, "llama": llama.FAMILY}  # by `model_type`


def family_of(source: Source) -> tuple[Family, Settings]:
    """A checkpoint's family and the contents of its config file."""
    if source.is_litgpt:
        return litgpt.FAMILY, read_settings(source.path(LITGPT_CONFIG))
    if "config.json" not in source:
        raise LitgenError(f"{source.name} is not a checkpoint: it has neither config.json nor {LITGPT_CONFIG}.")
    settings = source.settings("config.json")
    kind = str(settings.get("model_type"))
    if kind not in FAMILIES:
        raise LitgenError(f"{source.name} has model_type {kind!r}; the supported ones are {', '.join(FAMILIES)}.")
    return FAMILIES[kind], settings
