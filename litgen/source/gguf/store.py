"""Present a GGUF file's metadata as the settings files of a Hugging Face folder, which is what the rest reads."""

import copy

from litgen.source.gguf.config import model_config
from litgen.source.gguf.model import GgufModel
from litgen.source.gguf.text import chat_templates, generation_config, tokenizer_config
from litgen.source.reading import Settings
from litgen.source.stores import Folder

_TRANSLATORS = {
    "config.json": model_config,
    "generation_config.json": generation_config,
    "tokenizer_config.json": tokenizer_config,
    "chat_template.json": chat_templates,
}


class GgufSettings(Folder):
    """Files in memory. Each is made when it is first read, so a tokenizer needs no known architecture."""

    def __init__(self, model: GgufModel) -> None:
        self.model = model
        self._settings: dict[str, Settings] = {}

    def __contains__(self, file: str) -> bool:
        return file in _TRANSLATORS

    def settings(self, file: str) -> Settings:
        if file not in self._settings:
            self._settings[file] = _TRANSLATORS[file](self.model)
        return copy.deepcopy(self._settings[file])

    def digest(self, file: str) -> str:
        return self.model.store.digest(self.model.files[0])
