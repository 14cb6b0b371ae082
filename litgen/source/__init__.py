"""From a checkpoint's name to its files. The name is a folder, a file in one, a Hub id or a URL."""

from litgen.source.file_names import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    BPE_FILES,
    CONFIG_FILES,
    LITGPT_CONFIG,
    MANIFEST,
    PART,
    VOCABULARY_FILES,
)
from litgen.source.manifest import FORMAT
from litgen.source.opening import Name, read_key
from litgen.source.reading import Settings, YamlLoader, read_settings, read_text
from litgen.source.resolving import as_source, tokenizer_source
from litgen.source.source import Source

__all__ = [
    "ADAPTER_CONFIG",
    "ADAPTER_WEIGHTS",
    "BPE_FILES",
    "CONFIG_FILES",
    "FORMAT",
    "LITGPT_CONFIG",
    "MANIFEST",
    "PART",
    "VOCABULARY_FILES",
    "Name",
    "Settings",
    "Source",
    "YamlLoader",
    "as_source",
    "read_key",
    "read_settings",
    "read_text",
    "tokenizer_source",
]
