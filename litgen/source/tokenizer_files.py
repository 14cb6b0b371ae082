"""The files from which a tokenizer and its chat templates are read."""

from litgen.source.reading import read_settings
from litgen.source.stores import Folder

TEMPLATE_FOLDER = "additional_chat_templates"  # one NAME.jinja for each named template
BPE_FILES = ("vocab.json", "merges.txt")
MODEL_FILES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "tekken.json", "tiktoken.model")
_ALWAYS_READ = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "prompt_style.yaml",
)
# These two are looked for by name, so that they are found on a server that cannot be listed.
_KNOWN_TEMPLATES = (f"{TEMPLATE_FOLDER}/default.jinja", f"{TEMPLATE_FOLDER}/tool_use.jinja")
TOKENIZER_FILES = (*_ALWAYS_READ, "added_tokens.json", "chat_template.json", *_KNOWN_TEMPLATES, *MODEL_FILES)


def _named_templates(store: Folder) -> list[str]:
    names = {file for file in store.list_folder(TEMPLATE_FOLDER) if file.endswith(".jinja")}
    return sorted(names.union(_KNOWN_TEMPLATES))


def tokenizer_files(store: Folder) -> list[str]:
    """List the tokenizer and template files of `store` that a run reads, leaving out those that others supersede."""
    config = {}
    if "tokenizer_config.json" in store:
        config = read_settings(store.paths(["tokenizer_config.json"])[0])
    files = [*_ALWAYS_READ, *_named_templates(store)]
    if "tokenizer.json" not in store:
        files += [*BPE_FILES, *MODEL_FILES]
    if "added_tokens_decoder" not in config:
        files.append("added_tokens.json")
    if "chat_template.jinja" not in store and not config.get("chat_template"):
        files.append("chat_template.json")
    return [file for file in files if file in store]
