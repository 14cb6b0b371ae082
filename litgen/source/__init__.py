"""From a checkpoint's name to its files. It is a folder, a file in one, a Hub id or a URL."""

import os
import re
from collections.abc import Sequence
from itertools import count, takewhile
from pathlib import Path
from typing import Any

from litgen.errors import LitgenError
from litgen.options import LoadOptions
from litgen.source.reading import YamlLoader, read_settings, read_text
from litgen.source.remote import Remote, is_url, without_secrets
from litgen.source.stores import Folder, Hub
from litgen.source.tokenizer_files import BPE_FILES, TOKENIZER_FILES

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
_HUB_ID, _RANK = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?"), re.compile(r"%0\dd")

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
        self.manifest = self._read_manifest()

    def _open(self, revision: str | None) -> tuple[Folder, str | None]:
        """The store, and the file in it that was named."""
        path = Path(os.path.expanduser(self._given))
        is_local = os.path.exists(path) or bool(_RANK.search(path.name) and os.path.isdir(path.parent))
        if not is_local and _HUB_ID.fullmatch(self.name):
            return Hub(self.name, revision, TEXT_FILES), None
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
        elif manifest.get("folder"):  # a copy of one that was saved over another in a bucket
            self.store = Folder(self.store.folder / Path(manifest["folder"]).name)
        return manifest

    @property
    def on_hub(self) -> bool:
        return isinstance(self.store, Hub)

    @property
    def address(self) -> list[str | None]:
        """The arguments by which another process finds the same files."""
        is_local = type(self.store) is Folder
        name, key_file = (path and os.path.abspath(os.path.expanduser(path)) for path in (self._given, self.key_file))
        commit = self.store.commit if isinstance(self.store, Hub) else None
        return [name if is_local else self._given, commit, self.companion and self.companion.address[0], key_file]  # type: ignore[list-item]

    def _store_of(self, file: str) -> Folder:
        return self.companion.store if self.companion and file in (*TEXT_FILES, *BPE_FILES) else self.store

    def __contains__(self, file: str) -> bool:
        return file in self._store_of(file)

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
        return [file for file in (*TEXT_FILES, *BPE_FILES * ("tokenizer.json" not in self)) if file in self]

    @property
    def _candidates(self) -> Sequence[str]:
        return (LITGPT_WEIGHTS, f"{LITGPT_WEIGHTS}.lora") if self.is_litgpt else _WEIGHTS

    def _first_weights(self) -> str | None:
        return self._chosen or (MANIFEST if self.manifest else next(filter(self.__contains__, self._candidates), None))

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
        if found := _RANK.search(chosen):
            self.require([chosen.replace(found[0], found[0] % 0)])
            return [[file] for file in series(lambda rank: chosen.replace(found[0], found[0] % rank))]
        return []

    def weight_files(self) -> list[str]:
        """The files that hold the weights, their index first if they have one."""
        if (chosen := self._first_weights()) is None:
            raise LitgenError(f"{self.name} holds no weights: it has none of {', '.join(self._candidates)}.")
        if self.manifest is not None:
            return list(self.manifest["files"])
        if chosen.endswith(".lora"):
            raise LitgenError(f"{chosen} in {self.name} is an unmerged LoRA. Merge it first with `litgpt merge_lora`.")
        if not chosen.endswith(".json"):
            return [file for files in self.rank_files() for file in files] or [chosen]
        if not chosen.endswith(".index.json"):
            return self._deepspeed_files(chosen)
        shards = self.settings(chosen).get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
            raise LitgenError(f"{chosen} in {self.name} has no `weight_map` from tensors to files.")
        return [chosen, *sorted(set(shards.values()))]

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
        has_weights = not tokenizer_only and (self._first_weights() or not files)
        files += [*self.text_files(), *[MANIFEST] * bool(self.manifest), *(self.weight_files() if has_weights else ())]
        if into is None:
            return self.store.paths(files)[0].parent
        self.store.fetch(files, into / self.name)
        return into / self.name


def as_source(checkpoint: Name | Source, options: LoadOptions) -> Source:
    if isinstance(checkpoint, Source):
        return checkpoint
    return Source(checkpoint, options.revision, options.model_config, options.key_file)
