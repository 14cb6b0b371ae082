"""Which of a base model's text files a merged adapter replaces."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from litgen.source.file_names import CONFIG_FILES, is_template_file, is_tokenizer_file, is_vocabulary_file

if TYPE_CHECKING:
    from litgen.source.source import Source


@dataclass(frozen=True)
class AdapterOverlay:
    """The tokenizer, templates and generation config of an adapter, which win over those of its base."""

    files: tuple[str, ...] = ()
    has_template: bool = False

    @classmethod
    def from_adapter(cls, adapter: "Source") -> "AdapterOverlay":
        files = tuple(file for file in adapter.text_files() if file not in CONFIG_FILES)
        if any(map(is_template_file, files)):
            return cls(files, has_template=True)
        inline_template = adapter.settings("tokenizer_config.json").get("chat_template")
        return cls(files, has_template=bool(inline_template))

    def hides(self, file: str) -> bool:
        """Tell whether the adapter replaces a file of the base's with something under another name."""
        if file in self.files:
            return False
        if is_template_file(file):
            return self.has_template
        return is_tokenizer_file(file) and any(map(is_vocabulary_file, self.files))
