"""Write a tokenizer as it was loaded, so that reading it back needs no conversion and no class."""

import json
import shutil
from pathlib import Path

from litgen.text.declared_tokens import TOKEN_LISTS
from litgen.text.tokenizer import Tokenizer
from litgen.text.tokenizer_classes import GENERIC

# What `tokenizer.json` now holds, or is written anew.
_SUPERSEDED = (*TOKEN_LISTS, "added_tokens_decoder", "add_prefix_space", "legacy", "auto_map", "chat_template")


def save_tokenizer(tokenizer: Tokenizer, folder: Path) -> None:
    """Write the tokenizer and all its templates to files directly in `folder`."""
    (folder / "tokenizer.json").write_bytes(tokenizer.to_json().encode())

    original = tokenizer.source.settings("tokenizer_config.json")
    settings = {name: value for name, value in original.items() if name not in _SUPERSEDED}
    settings = {name: value for name, value in settings.items() if not name.endswith("_token")}
    settings["tokenizer_class"] = GENERIC
    settings["extra_special_tokens"] = {}
    for name, token in tokenizer.named_tokens.items():
        if name.endswith("_token"):
            settings[name] = token
        else:
            settings["extra_special_tokens"][name] = token

    templates = tokenizer.template.named
    if not tokenizer.template.writes_special_tokens:
        shutil.copyfile(tokenizer.source.path("prompt_style.yaml"), folder / "prompt_style.yaml")
    elif list(templates) == ["default"]:
        (folder / "chat_template.jinja").write_bytes(templates["default"].encode())
    elif templates:
        settings["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
