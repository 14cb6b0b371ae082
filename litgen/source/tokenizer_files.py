"""The files from which a tokenizer and its chat templates are read."""

from litgen.source.file_names import BPE_FILES, KNOWN_TEMPLATES, MAIN_TOKENIZER_FILES, MODEL_FILES, TEMPLATE_FOLDER
from litgen.source.reading import read_settings
from litgen.source.stores import Folder


def _named_templates(store: Folder) -> list[str]:
    names = {file for file in store.list_folder(TEMPLATE_FOLDER) if file.endswith(".jinja")}
    return sorted(names.union(KNOWN_TEMPLATES))


def tokenizer_files(store: Folder) -> list[str]:
    """List the tokenizer and template files of `store` that a run reads, leaving out those that others supersede."""
    config = {}
    if "tokenizer_config.json" in store:
        config = read_settings(store.paths(["tokenizer_config.json"])[0])
    files = [*MAIN_TOKENIZER_FILES, *_named_templates(store)]
    if "tokenizer.json" not in store:
        files += [*BPE_FILES, *MODEL_FILES]
    if "added_tokens_decoder" not in config:
        files.append("added_tokens.json")
    if "chat_template.jinja" not in store and not config.get("chat_template"):
        files.append("chat_template.json")
    return [file for file in files if file in store]
