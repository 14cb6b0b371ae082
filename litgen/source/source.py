"""`Source`: one view of a checkpoint's files, wherever they are."""

import copy
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypedDict, cast

from litgen.errors import LitgenError
from litgen.source import downloading, layouts
from litgen.source.file_names import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG_FILES,
    LITGPT_CONFIG,
    LITGPT_LORA_WEIGHTS,
    LITGPT_WEIGHTS,
    MANIFEST,
    TEXT_FILES,
    is_tokenizer_file,
    is_vocabulary_file,
)
from litgen.source.gguf.finding import gguf_in_folder, is_gguf_file
from litgen.source.gguf.model import GgufModel
from litgen.source.gguf.store import GgufSettings
from litgen.source.hub import Hub
from litgen.source.manifest import Manifest, read_manifest, store_of_files
from litgen.source.opening import Name, absolute_path, open_store, read_key
from litgen.source.overlay import AdapterOverlay
from litgen.source.reading import Settings
from litgen.source.remote import RemoteFile, without_secrets
from litgen.source.stores import Folder
from litgen.source.tokenizer_files import tokenizer_files

_MODEL_CONFIG_FILES = ("config.json", LITGPT_CONFIG)


class _SourceJson(TypedDict):
    location: str
    commit: str | None
    key_file: str | None
    config_source: "_SourceJson | None"
    adapter: "_SourceJson | None"


class Source:
    """The files of a checkpoint or an adapter, by their names within it. `"config.json" in source` looks for one.

    Args:
        name: A folder, a file in one, a Hub id or a URL. A folder or Hub id may end in a GGUF variant, as in `:Q8_0`.
        revision: A branch, tag or commit on the Hub.
        model_config: Another checkpoint, whose config and tokenizer go with this one's weights.
        key_file: The file with the key, if the weights are encrypted.
        wanted_files: If no weights are wanted, the files that are. A folder with any is read as it is, not as its GGUF.

    Attributes:
        name: The name as it was given, without a URL's secrets. Use it in messages.
        location: The absolute path, Hub id or whole URL.
        chosen_file: The file that `name` names, or None if it names a folder.
        manifest: The manifest, if litgen saved the checkpoint.
        gguf: The model, if it is in GGUF files. Their metadata then reads as `config.json` and the other settings.
        adapter: The LoRA adapter to merge into the weights. Its tokenizer, templates and generation config win.
    """

    def __init__(
        self,
        name: Name,
        revision: str | None = None,
        model_config: "Name | Source | None" = None,
        key_file: Name | None = None,
        *,
        wanted_files: Sequence[str] = (),
    ) -> None:
        if not isinstance(name, str | os.PathLike) or not os.fspath(name):
            raise LitgenError(f"A checkpoint is a Hub id, a path or a URL, not {name!r}.")
        given = os.fspath(name)
        self.name = without_secrets(given)
        self.store, self.chosen_file, variant = open_store(given, revision)
        self.location = absolute_path(given) if self.is_local else given
        self.gguf = self._find_gguf(variant, wanted_files)
        self._text_store = self.store if self.gguf is None else GgufSettings(self.gguf)
        if self.gguf is not None:
            self.chosen_file = self.gguf.files[0]
        self._commit = self.store.commit if isinstance(self.store, Hub) else None
        self.config_source = _open_config_source(model_config)

        self.key: bytes | None = None
        self.key_file: str | None = None
        if key_file is not None:
            if self.gguf is not None:
                raise LitgenError(f"{self.name} is not encrypted, so leave out key_file.")
            self.key = read_key(key_file)
            self.key_file = absolute_path(key_file)

        self.manifest: Manifest | None = None
        if self.chosen_file in (None, MANIFEST) and MANIFEST in self.store:
            self.manifest = read_manifest(self.store, self.name)
            if self.config_source is not None:
                raise LitgenError(f"{self.name} has its own config, so leave out model_config.")
            self.store = self._text_store = store_of_files(self.store, self.manifest)

        self.adapter: Source | None = None
        self._overlay = AdapterOverlay()

    def _find_gguf(self, variant: str | None, wanted_files: Sequence[str]) -> GgufModel | None:
        file = self.chosen_file
        if file is not None:
            return GgufModel(self.store, file, self.name) if is_gguf_file(self.store, file) else None
        if variant is None and self.store.can_be_listed and any(file in self.store for file in wanted_files):
            return None
        file = gguf_in_folder(self.store, variant, self.name.removesuffix(f":{variant}"))
        return None if file is None else GgufModel(self.store, file, self.name)

    def with_adapter(self, adapter: "Source") -> "Source":
        """Return this checkpoint with a LoRA adapter to be merged into it."""
        merged = copy.copy(self)
        merged.adapter = adapter
        merged._overlay = AdapterOverlay.from_adapter(adapter)
        return merged

    # Where it is.

    @property
    def is_local(self) -> bool:
        return type(self.store) is Folder

    @property
    def on_hub(self) -> bool:
        return isinstance(self.store, Hub)

    @property
    def repo_name(self) -> str:
        """The name, without any file that was chosen on the Hub."""
        if isinstance(self.store, Hub):
            return self.store.name
        return self.name

    def input_locations(self) -> list[str]:
        """List every path, Hub id or URL that it reads: its own, and its config source's, key's and adapter's."""
        locations = [self.location]
        if self.config_source is not None:
            locations += self.config_source.input_locations()
        if self.key_file is not None:
            locations.append(self.key_file)
        if self.adapter is not None:
            locations += self.adapter.input_locations()
        return locations

    def to_json(self) -> dict[str, object]:
        """Describe it so that another process can open the same files, at the same commits on the Hub.

        The description holds a URL's password or signature, so do not log or store it.
        """
        return dict(self._describe())

    def _describe(self) -> _SourceJson:
        return _SourceJson(
            location=self.location,
            commit=self._commit,
            key_file=self.key_file,
            config_source=self.config_source._describe() if self.config_source else None,
            adapter=self.adapter._describe() if self.adapter else None,
        )

    @classmethod
    def from_json(cls, data: Mapping[str, object], *, wanted_files: Sequence[str] = ()) -> "Source":
        """Open the files that `to_json` described."""
        described = cast(_SourceJson, data)
        config_source = None
        if described["config_source"] is not None:
            config_source = cls.from_json(described["config_source"], wanted_files=_MODEL_CONFIG_FILES)
        source = cls(
            described["location"], described["commit"], config_source, described["key_file"], wanted_files=wanted_files
        )
        if described["adapter"] is None:
            return source
        return source.with_adapter(cls.from_json(described["adapter"]))

    # Its files.

    @property
    def _config_store(self) -> Folder:
        return (self.config_source or self)._text_store

    @property
    def text_gguf(self) -> GgufModel | None:
        """The GGUF model whose vocabulary is in use, if one is."""
        if any(map(is_vocabulary_file, self._overlay.files)):
            return None
        return (self.config_source or self).gguf

    def _store_of(self, file: str) -> Folder:
        if self.adapter is not None and file in self._overlay.files:
            return self.adapter.store
        if file in TEXT_FILES or is_tokenizer_file(file):
            return self._config_store
        if self.config_source is not None and file == self.config_source.chosen_file and file not in self.store:
            return self.config_source.store
        return self.store

    def __contains__(self, file: str) -> bool:
        return not self._overlay.hides(file) and file in self._store_of(file)

    def require(self, files: Sequence[str]) -> None:
        """Raise an error that names those of the files that are missing."""
        missing = [file for file in files if file not in self]
        if missing:
            raise LitgenError(f"{self.name} has no {', '.join(missing)}.")

    def path(self, file: str) -> Path:
        """Return a file's local path, fetching it if need be."""
        self.require([file])
        return self._store_of(file).paths([file])[0]

    def to_read(self, files: Sequence[str]) -> Sequence[Path | RemoteFile]:
        """Make weights files ready to read. Those on the Hub are downloaded, and those at a URL are streamed."""
        self.require(files)
        return self.store.to_read(files)

    def settings(self, file: str) -> Settings:
        """Read a JSON or YAML file. A missing one reads as empty."""
        if file not in self:
            return {}
        return self._store_of(file).settings(file)

    def digest(self, file: str) -> str:
        """Return a hash that changes when the file does."""
        return self._store_of(file).digest(file)

    def text_files(self) -> list[str]:
        """List the files that a run reads besides the weights. In GGUF, they are the first of those."""
        if (gguf := (self.config_source or self).gguf) is not None:
            return [*self._overlay.files, gguf.files[0]]
        files = [*self._overlay.files, *tokenizer_files(self._config_store), "generation_config.json", *CONFIG_FILES]
        return [file for file in dict.fromkeys(files) if file in self]

    # Its weights.

    @property
    def is_litgpt(self) -> bool:
        """Whether it is in LitGPT's format."""
        if self.chosen_file is not None:
            return LITGPT_CONFIG in self and (".pth" in self.chosen_file or "config.json" not in self)
        if LITGPT_WEIGHTS in self or LITGPT_LORA_WEIGHTS in self:
            return True
        return LITGPT_CONFIG in self and "config.json" not in self

    @property
    def is_adapter(self) -> bool:
        """Whether it names an adapter and no full weights."""
        if self.chosen_file is not None:
            return self.chosen_file in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS)
        return ADAPTER_CONFIG in self and layouts.find_entry_file(self) is None

    @property
    def adapter_weights(self) -> str | None:
        """The file with a PEFT adapter's tensors, if there is an adapter in this folder."""
        if ADAPTER_CONFIG not in self:
            return None
        return next((file for file in ADAPTER_WEIGHTS if file in self), None)

    def weight_files(self) -> list[str]:
        """List the files that hold the weights, with their index first if they have one."""
        return layouts.weight_files(self)

    def rank_files(self) -> list[list[str]]:
        """List each tensor-parallel rank's files, or nothing if another engine did not save the weights by rank."""
        return layouts.rank_files(self)

    def holds_weights(self) -> bool:
        """Tell whether there are weights whose headers can be read without a download."""
        if self.gguf is not None:
            return True
        if layouts.find_entry_file(self) is None:
            return False
        return all(map(self.store.is_cached, self.weight_files()))

    def download_bytes(self) -> int:
        """Return the size of the weights that are still to be fetched from the Hub."""
        if not isinstance(self.store, Hub) or layouts.find_entry_file(self) is None:
            return 0
        return self.store.download_size(self.weight_files())

    def download(self, *, tokenizer_only: bool = False, into: Path | None = None) -> Path:
        """Fetch all that a run needs, to the Hub's cache or to `into/org/name`, and return where it is."""
        return downloading.download(self, tokenizer_only=tokenizer_only, into=into)


def _open_config_source(model_config: Name | Source | None) -> Source | None:
    if model_config is None or isinstance(model_config, Source):
        return model_config
    source = Source(model_config, wanted_files=_MODEL_CONFIG_FILES)
    if source.gguf is None and source.chosen_file not in (None, "config.json", LITGPT_CONFIG):
        raise LitgenError(f"model_config names a Hub id or a folder, not a file such as {source.name}.")
    return source
