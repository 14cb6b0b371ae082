"""From a checkpoint's name to its files. It is a folder, a file in one, a Hub id or a URL."""

import copy
import os
import re
from collections.abc import Sequence
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from litgen.errors import LitgenError
from litgen.options import LoadOptions
from litgen.source.reading import YamlLoader, read_settings, read_text
from litgen.source.remote import RANK_PATTERN, Remote, is_url, without_secrets
from litgen.source.stores import Folder, Hub
from litgen.source.tokenizer_files import BPE_FILES, MODEL_FILES, TOKENIZER_FILES, tokenizer_files

__all__ = ["Source", "YamlLoader", "read_settings", "read_text"]

MANIFEST, FORMAT = "litgen.json", 1  # of a checkpoint that litgen saved
PART, DEEPSPEED = "model-rank-{}-part-{}.safetensors", "ds_inference_config.json"
LITGPT_CONFIG, LITGPT_WEIGHTS = "model_config.yaml", "lit_model.pth"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
CONFIG_FILES = ("config.json", "quantize_config.json", "quant_config.json", "hf_quant_config.json", LITGPT_CONFIG)
TEXT_FILES = (*TOKENIZER_FILES, "generation_config.json", *CONFIG_FILES)
_WEIGHTS = (
    "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json",
    PART.format(0, 0), "model.tensors", DEEPSPEED,
)  # fmt: skip
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_HUB_FILE = re.compile(r"(\w[\w.-]*/\w[\w.-]*)/([\w.-]+\.(?:safetensors|bin|index\.json))")

Name = str | os.PathLike[str]


def read_key(path: Name) -> bytes:
    try:
        with Path(path).expanduser().open("rb") as file:
            key = file.read(33)
    except OSError as error:  # the option may hold a key by mistake, so it is not repeated
        raise LitgenError(f"Cannot read the key file: {error.strerror}.") from None
    if len(key) != 32:
        raise LitgenError(f"The key file {path} must hold exactly 32 raw bytes.")
    return key


def _is_template_file(file: str) -> bool:
    return file.endswith(".jinja") or file in ("chat_template.json", "prompt_style.yaml")


def _is_vocabulary_file(file: str) -> bool:
    return file in ("tokenizer.json", *BPE_FILES, *MODEL_FILES)


def _is_tokenizer_file(file: str) -> bool:
    return file in TOKENIZER_FILES or _is_vocabulary_file(file) or _is_template_file(file)


class Source:
    def __init__(
        self, name: Name, revision: str | None = None, model_config: Name | None = None, key_file: Name | None = None
    ) -> None:
        """`model_config` is another checkpoint, whose config and tokenizer go with this one's weights."""
        if not isinstance(name, str | os.PathLike) or not os.fspath(name):
            raise LitgenError(f"A checkpoint is a Hub id, a path or a URL, not {name!r}.")
        self._given, self.name = os.fspath(name), without_secrets(os.fspath(name))
        self.store, self._chosen = self._open(revision)
        self.companion = None if model_config is None else Source(model_config)
        if self.companion and self.companion._chosen not in (None, "config.json", LITGPT_CONFIG):
            raise LitgenError(f"model_config names a Hub id or a folder, not a file such as {self.companion.name}.")
        self.key_file, self.key = key_file, None if key_file is None else read_key(key_file)
        self._adapter_files: list[str] = []
        self._adapter_has_template = False
        self.manifest = self._read_manifest()
        self.adapter: Source | None = None  # to merge; its tokenizer, templates and generation config win
        self.vocab_size_override: int | None = None  # the embedding's rows, if that adapter resized it

    def _open(self, revision: str | None) -> tuple[Folder, str | None]:
        """The store, and the file in it that was named."""
        path = Path(os.path.expanduser(self._given))
        is_local = os.path.exists(path) or bool(RANK_PATTERN.search(path.name) and os.path.isdir(path.parent))
        if not is_local and _HUB_ID.fullmatch(self.name):
            return Hub(self.name, revision, TEXT_FILES), None
        if not is_local and (found := _HUB_FILE.fullmatch(self.name)) and not os.path.isdir(path.parts[0]):
            return Hub(found[1], revision, TEXT_FILES), found[2]
        if revision is not None:
            raise LitgenError(f"`revision` is for models on the Hub, which {self.name} is not.")
        if is_local:
            return (Folder(path), None) if path.is_dir() else (Folder(path.parent), path.name)
        if is_url(self._given):
            return (remote := Remote(self._given)), remote.chosen
        raise LitgenError(f"There is no checkpoint at {self.name}.")

    def _read_manifest(self) -> dict[str, Any] | None:
        if self._chosen not in (None, MANIFEST) or MANIFEST not in self.store:
            return None
        manifest = read_settings(self.store.paths([MANIFEST])[0])
        if manifest.get("format") != FORMAT:
            raise LitgenError(
                f"{self.name} has format {manifest.get('format')}, and this litgen reads {FORMAT}. Upgrade litgen."
            )
        if not all(isinstance(manifest.get(key), dict) for key in ("config", "weights", "files")):
            raise LitgenError(f"{MANIFEST} in {self.name} is damaged.")
        if self.companion is not None:
            raise LitgenError(f"{self.name} has its own config, so leave out model_config.")
        if manifest.get("folder") and isinstance(self.store, Remote):
            self.store = self.store.within(manifest["folder"])
        elif manifest.get("folder"):  # saved in place, or copied from a bucket
            self.store = Folder(self.store.folder / Path(manifest["folder"]).name)
        return manifest

    @property
    def on_hub(self) -> bool:
        return isinstance(self.store, Hub)

    @property
    def repo_name(self) -> str:
        """The name, without any file that was chosen on the Hub."""
        return self.store.name if isinstance(self.store, Hub) else self.name

    @property
    def address(self) -> list[str | None]:
        """The arguments by which another process finds the same files."""
        is_local = type(self.store) is Folder
        name, key_file = (path and os.path.abspath(os.path.expanduser(path)) for path in (self._given, self.key_file))
        commit = self.store.commit if isinstance(self.store, Hub) else None
        return [name if is_local else self._given, commit, self.companion and self.companion.address[0], key_file]  # type: ignore[list-item]

    def _store_of(self, file: str) -> Folder:
        if file in self._adapter_files:
            return self.adapter.store  # type: ignore[union-attr]
        if file in TEXT_FILES or _is_tokenizer_file(file):
            return self._config_store
        return self.store

    @property
    def _config_store(self) -> Folder:
        return (self.companion or self).store

    def __contains__(self, file: str) -> bool:
        return not self._is_superseded(file) and file in self._store_of(file)

    def _is_superseded(self, file: str) -> bool:
        """Tell whether the adapter has something in place of a file of the base's, under another name."""
        if file in self._adapter_files:
            return False
        if _is_template_file(file):
            return self._adapter_has_template
        return _is_tokenizer_file(file) and any(map(_is_vocabulary_file, self._adapter_files))

    def with_adapter(self, adapter: "Source") -> "Source":
        """Return this checkpoint with a LoRA adapter to be merged into it."""
        merged = copy.copy(self)
        merged.adapter = adapter
        merged._adapter_files = [file for file in adapter.text_files() if file not in CONFIG_FILES]
        merged._adapter_has_template = any(map(_is_template_file, merged._adapter_files)) or bool(
            adapter.settings("tokenizer_config.json").get("chat_template")
        )
        return merged

    @property
    def adapter_weights(self) -> str | None:
        """The file with a PEFT adapter's tensors, if there is an adapter in this folder."""
        if ADAPTER_CONFIG not in self:
            return None
        return next((file for file in ADAPTER_WEIGHTS if file in self), None)

    @property
    def is_adapter(self) -> bool:
        """Whether it names an adapter and no full weights."""
        if self._chosen is not None:
            return self._chosen in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS)
        return ADAPTER_CONFIG in self and self._first_weights() is None

    def open_base(self, model_config: Name | None, key_file: Name | None) -> "Source":
        """Open the model that this adapter was trained on."""
        settings = self.settings(ADAPTER_CONFIG)
        name = settings.get("base_model_name_or_path")
        cure = f"Give its base model as the checkpoint, and {self.name} as merge_adapter."
        if not name or not isinstance(name, str):
            raise LitgenError(f"{self.name} is an adapter that does not name its base model. {cure}")
        if is_url(name):  # a downloaded file must not choose which hosts are contacted
            raise LitgenError(f"{self.name} is an adapter whose base model is at a URL. {cure}")
        revision = None if os.path.exists(name) else settings.get("revision")
        try:
            base = Source(name, revision, model_config, key_file)
        except LitgenError as error:
            raise LitgenError(f"{self.name} is an adapter whose base model cannot be opened: {error} {cure}") from None
        if base.is_adapter:
            raise LitgenError(f"{self.name} is an adapter for {base.name}, which is an adapter too. {cure}")
        return base

    def require(self, files: Sequence[str]) -> None:
        if missing := [file for file in files if file not in self]:
            raise LitgenError(f"{self.name} has no {', '.join(missing)}.")

    def path(self, file: str) -> Path:
        self.require([file])
        return self._store_of(file).paths([file])[0]

    def to_read(self, files: Sequence[str]) -> list[Any]:
        self.require(files)
        return self.store.to_read(files)

    def settings(self, file: str) -> dict[str, Any]:
        """What a JSON or YAML file holds, or nothing if there is no such file."""
        return read_settings(self.path(file)) if file in self else {}

    def digest(self, file: str) -> str:
        return self._store_of(file).digest(file)

    @property
    def is_litgpt(self) -> bool:
        if self._chosen is not None:
            return LITGPT_CONFIG in self and (".pth" in self._chosen or "config.json" not in self)
        has_weights = LITGPT_WEIGHTS in self or f"{LITGPT_WEIGHTS}.lora" in self
        return has_weights or (LITGPT_CONFIG in self and "config.json" not in self)

    def text_files(self) -> list[str]:
        """All that a run reads besides the weights."""
        files = [*self._adapter_files, *tokenizer_files(self._config_store), "generation_config.json", *CONFIG_FILES]
        return [file for file in dict.fromkeys(files) if file in self]

    @property
    def _candidates(self) -> Sequence[str]:
        return (LITGPT_WEIGHTS, f"{LITGPT_WEIGHTS}.lora") if self.is_litgpt else _WEIGHTS

    def _first_weights(self) -> str | None:
        if self._chosen is not None:
            return self._chosen
        if self.manifest is not None:
            return MANIFEST
        stale_index = None
        for file in filter(self.__contains__, self._candidates):
            if not file.endswith(".index.json") or any(shard in self for shard in self._shards(file)):
                return file
            stale_index = stale_index or file  # tools that write other weights copy it along with the config
        if stale_index and ADAPTER_CONFIG in self:
            return None
        return stale_index

    def _shards(self, index: str) -> list[str]:
        shards = self.settings(index).get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
            raise LitgenError(f"{index} in {self.name} has no `weight_map` from tensors to files.")
        return sorted(set(shards.values()))

    def _check_unambiguous(self, weights: str) -> None:
        """Refuse a folder that holds two models, unless the user has said which is meant."""
        if self._chosen is not None or self.manifest is not None:
            return
        folder = self.name.rstrip("/")
        index = f"{weights}.index.json"
        if index in self:
            shards = self._shards(index)
            if weights not in shards and all(shard in self for shard in shards):
                raise LitgenError(
                    f"{self.name} holds both {weights} and a complete {index}, which may be different models. "
                    f"Give the one that you mean as the checkpoint: {folder}/{weights} or {folder}/{index}."
                )
        merges_own_adapter = self.adapter is not None and self.adapter.address[0] == self.address[0]
        if self.adapter_weights and not merges_own_adapter:
            raise LitgenError(
                f"{self.name} holds both full weights and an adapter, which they may or may not include already. "
                f"For the weights alone, give {folder}/{weights} as the checkpoint. "
                f"To apply the adapter to them, set merge_adapter to {self.name}."
            )

    def holds_weights(self) -> bool:
        return bool(self._first_weights()) and all(map(self.store.is_at_hand, self.weight_files()))

    def download_bytes(self) -> int:
        """What is still to be fetched of the weights."""
        return self.store.absent_bytes(self.weight_files()) if self.on_hub and self._first_weights() else 0

    def rank_files(self) -> list[list[str]]:
        """The files of each rank, if another engine wrote them so."""
        chosen = self._first_weights() or ""

        def series(name: Any) -> list[str]:
            return list(takewhile(self.__contains__, map(name, count())))

        if chosen == PART.format(0, 0):
            return list(takewhile(bool, (series(lambda part: PART.format(rank, part)) for rank in count())))  # noqa: B023
        if found := RANK_PATTERN.search(chosen):
            self.require([chosen.replace(found[0], found[0] % 0)])
            return [[file] for file in series(lambda rank: chosen.replace(found[0], found[0] % rank))]
        return []

    def weight_files(self) -> list[str]:
        """The files that hold the weights, their index first if they have one."""
        if (chosen := self._first_weights()) is None:
            raise LitgenError(f"{self.name} holds no weights: it has none of {', '.join(self._candidates)}.")
        self._check_unambiguous(chosen)
        if self.manifest is not None:
            return list(self.manifest["files"])
        if chosen.endswith(".lora"):
            raise LitgenError(f"{chosen} in {self.name} is an unmerged LoRA. Merge it first with `litgpt merge_lora`.")
        if not chosen.endswith(".json"):
            return [file for files in self.rank_files() for file in files] or [chosen]
        if not chosen.endswith(".index.json"):
            return self._deepspeed_files(chosen)
        return [chosen, *self._shards(chosen)]

    def _deepspeed_files(self, index: str) -> list[str]:
        settings = self.settings(index)
        listed, kind = settings.get("checkpoints"), str(settings.get("type"))
        if listed is None:
            raise LitgenError(f"{self.name} lists no checkpoints. Give the folder of the model, or a weights file.")
        if (
            isinstance(listed, dict)
            or settings.get("parallelization") == "tp"
            or kind.lower() not in ("ds_model", "bloom")
        ):
            what = "kernel-injected shards" if kind.lower() in ("ds_model", "bloom") else f"shards of type {kind}"
            raise LitgenError(f"{self.name} lists DeepSpeed's {what}, which are not supported. Use `litgen save`.")
        files = []
        for entry in map(str, listed if isinstance(listed, list) else [listed]):
            elsewhere = os.path.join(settings.get("base_dir") or "", entry)  # where it was when the list was written
            if (
                Path(entry).name not in self
                and type(self.store) is Folder
                and (self.store.folder / elsewhere).is_file()
            ):
                self.store.files.add(elsewhere)
            files.append(Path(entry).name if Path(entry).name in self else elsewhere)
        return files

    def download(self, *, tokenizer_only: bool = False, into: Path | None = None) -> Path:
        """Fetch all that a run needs, to the Hub's cache or to `into/org/name`, and return the folder."""
        if not isinstance(self.store, Hub):
            raise LitgenError(f"{self.name} is not a model on the Hub, so there is nothing to download.")
        files = [file for file in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS) if file in self and not tokenizer_only][:2]
        if not tokenizer_only and not self.is_adapter:
            files += self.with_adapter(self).weight_files()  # an adapter beside them is fetched too
        files += self.text_files()
        if self.manifest:
            files.append(MANIFEST)
        if into is None:
            return self.store.paths(files)[0].parent
        self.store.fetch(files, into / self.store.name)
        return into / self.store.name


def as_source(checkpoint: Name | Source, options: LoadOptions) -> Source:
    """Open a checkpoint with the adapter to merge into it. An adapter's folder stands for its base and itself."""
    if isinstance(checkpoint, Source):
        source = checkpoint
    else:
        source = Source(checkpoint, options.revision, options.model_config, options.key_file)
        if source.is_adapter:
            if options.merge_adapter is not None:
                raise LitgenError(
                    f"{source.name} is an adapter, and only one can be merged. Use adapters for the other."
                )
            return source.open_base(options.model_config, options.key_file).with_adapter(source)
    if options.merge_adapter is not None and source.adapter is None:
        return source.with_adapter(Source(options.merge_adapter))
    return source


def tokenizer_source(checkpoint: Name | Source, revision: str | None) -> Source:
    """Open a checkpoint for its tokenizer. An adapter that has a vocabulary of its own needs no base for that."""
    if isinstance(checkpoint, Source):
        return checkpoint
    source = Source(checkpoint, revision)
    if source.is_adapter and not any(map(_is_vocabulary_file, source.text_files())):
        return source.open_base(None, None).with_adapter(source)
    return source
