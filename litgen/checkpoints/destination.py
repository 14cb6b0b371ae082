"""What a save asks of the place that it goes to. A reader finds the old checkpoint or the new one, never a mixture."""

import posixpath
from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from pathlib import Path

from litgen.errors import LitgenError
from litgen.source import BPE_FILES, MANIFEST, Source

# What a save may hold besides its weights, if its manifest has no `text_files`.
USUAL_TEXT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    *BPE_FILES,
    "chat_template.jinja",
    "prompt_style.yaml",
    "generation_config.json",
)


class Destination(ABC):
    """Takes a save's files one at a time, and then its manifest."""

    staging_dir: Path  # the folder to write the files in
    may_be_published = False  # once it is true, nothing that the new checkpoint needs may be removed

    @abstractmethod
    def finished(self, path: Path) -> None:
        """Take a complete file from `draft`."""

    @abstractmethod
    def publish(self, manifest: dict[str, object]) -> None:
        """Make the new checkpoint the one that readers find."""

    @abstractmethod
    def close(self) -> None:
        """Remove whatever the checkpoint that is now there does not need."""


@dataclass(frozen=True)
class ExistingSave:
    """The checkpoint that is at an output now. Paths are relative to the output."""

    folder: str = ""
    files: set[str] = field(default_factory=set)
    leftovers: set[str] = field(default_factory=set)  # what its save had yet to remove

    @classmethod
    def read(cls, output: str | Path) -> "ExistingSave":
        manifest = Source(output).manifest
        if manifest is None:
            return cls(files=set(USUAL_TEXT_FILES))
        folder = posixpath.basename(manifest.get("folder") or "")
        names = [*manifest.get("files", ()), *manifest.get("text_files", USUAL_TEXT_FILES)]
        files = {posixpath.join(folder, name) for name in names}
        return cls(folder, files, set(manifest.get("leftovers", ())))


def check_replaceable(name: str, present: set[str], overwrite: bool) -> None:
    """Refuse an output that holds these files, unless they are a save that may be overwritten."""
    if MANIFEST not in present:
        raise LitgenError(f"{name} holds files and is not a checkpoint that litgen saved. Choose another output.")
    if not overwrite:
        raise LitgenError(f"{name} holds a checkpoint already. Choose another output, or overwrite it.")
