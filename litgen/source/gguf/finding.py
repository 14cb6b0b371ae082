"""Decide whether a checkpoint's name means a GGUF model, and which."""

from litgen.source.file_names import ADAPTER_CONFIG, LITGPT_LORA_WEIGHTS, LITGPT_WEIGHTS, MANIFEST, WEIGHT_FILES
from litgen.source.gguf.header import MAGIC
from litgen.source.gguf.names import choose_model, is_gguf_name, list_models
from litgen.source.stores import Folder

_OTHER_CHECKPOINTS = (MANIFEST, ADAPTER_CONFIG, LITGPT_WEIGHTS, LITGPT_LORA_WEIGHTS, *WEIGHT_FILES)


def is_gguf_file(store: Folder, file: str) -> bool:
    """Tell by its name, or for a local file by its first bytes: Ollama names its files by their hashes."""
    if is_gguf_name(file):
        return True
    is_local_file = type(store) is Folder and (store.folder / file).is_file()
    return is_local_file and store.size(file) >= len(MAGIC) and store.read_range(file, 0, len(MAGIC)) == MAGIC


def _has_other_weights(store: Folder) -> bool:
    """Tell whether there are weights in another format. An index that was copied without its shards is not."""
    has_shards = any(file.endswith((".safetensors", ".bin")) for file in store.files)
    return any(file in store and (has_shards or not file.endswith(".index.json")) for file in _OTHER_CHECKPOINTS)


def gguf_in_folder(store: Folder, variant: str | None, where: str) -> str | None:
    """Return a file of a folder's GGUF model. Unless a variant is named, weights in any other format come first."""
    if variant is None and (not store.can_be_listed or _has_other_weights(store)):
        return None
    models = list_models(store.files)
    if variant is not None or not models:  # repositories give each large variant a subfolder
        models = list_models(store.files_with_subfolders())
    if variant is None and not models:
        return None
    return choose_model(models, variant, where)
