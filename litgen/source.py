"""From a checkpoint's name to its files: a folder, a weights file in one, or a model on the Hugging Face Hub."""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import yaml

from litgen.errors import LitgenError
from litgen.options import spell_size

LITGPT_CONFIG, LITGPT_WEIGHTS = "model_config.yaml", "lit_model.pth"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
TEXT_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "prompt_style.yaml",
    "generation_config.json",
    "config.json",
    "quantize_config.json",
    "quant_config.json",
    LITGPT_CONFIG,
)
_WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
BPE_FILES = ("vocab.json", "merges.txt")  # read only where there is no tokenizer.json
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


class YamlLoader(yaml.SafeLoader):
    """Reads `1e-5` as a number, as YAML 1.2 does."""


YamlLoader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?[\d.]+[eE][-+]?\d+$"), "+-.0123456789")


def read_text(path: Path, max_characters: int = 1 << 28) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(max_characters + 1)
    except UnicodeDecodeError as error:
        raise LitgenError(
            f"{path} is not UTF-8 text ({error.reason} at byte {error.start}). Save it as UTF-8."
        ) from None
    except OSError as error:
        raise LitgenError(f"Cannot read {path}: {error.strerror}.") from None
    if len(text) > max_characters:
        raise LitgenError(f"{path} is longer than the limit of {max_characters} characters.")
    return text


def read_settings(path: Path) -> dict[str, Any]:
    """A JSON or YAML file that holds a mapping."""
    text = read_text(path)
    try:
        settings = json.loads(text) if path.suffix == ".json" else yaml.load(text, YamlLoader)
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise LitgenError(f"Cannot parse {path}: {' '.join(str(error).split())}") from None
    if not isinstance(settings, dict):
        raise LitgenError(f"{path} should hold names with their values.")
    return settings


class Source:
    """A checkpoint's files. Those on the Hub are fetched when they are first asked for."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None = None) -> None:
        if not isinstance(name, str | os.PathLike) or not os.fspath(name):
            raise LitgenError(f"A checkpoint is a Hub id or a path, not {name!r}.")
        self.name = os.fspath(name)
        self.on_hub = False
        self._sizes: dict[str, int] = {}  # of files on the Hub
        self._chosen_weights: str | None = None
        path = Path(os.path.expanduser(self.name))
        if os.path.exists(path):
            if revision is not None:
                raise LitgenError(f"`revision` is for models on the Hub, but {self.name} is a local path.")
            self._folder, self._chosen_weights = (path, None) if path.is_dir() else (path.parent, path.name)
            self._files = {entry.name for entry in self._folder.iterdir()}
        elif "://" in self.name:
            raise LitgenError(f"Cannot load {self.name}: URLs are not supported. Give a Hub id or a local path.")
        elif _HUB_ID.fullmatch(self.name):
            self._open_on_hub(revision)
        else:
            raise LitgenError(f"There is no checkpoint at {self.name}.")

    @property
    def address(self) -> list[str | None]:
        """The name and revision by which another process finds the same files."""
        return (
            [self.name, self._commit.resolved]
            if self.on_hub
            else [os.path.abspath(os.path.expanduser(self.name)), None]
        )

    def __contains__(self, file: str) -> bool:
        return file in self._files

    def path(self, file: str) -> Path:
        return self.paths([file])[0]

    def paths(self, files: Sequence[str]) -> list[Path]:
        if missing := [file for file in files if file not in self]:
            raise LitgenError(f"{self.name} has no {', '.join(missing)}.")
        if self.on_hub and (absent := [file for file in files if not (self._folder / file).exists()]):
            self._fetch(absent)
        return [self._folder / file for file in files]

    def settings(self, file: str) -> dict[str, Any]:
        """What a JSON or YAML file holds, or nothing if there is no such file."""
        return read_settings(self.path(file)) if file in self else {}

    @property
    def is_litgpt(self) -> bool:
        if self._chosen_weights is not None:
            return LITGPT_CONFIG in self and (".pth" in self._chosen_weights or "config.json" not in self)
        has_weights = LITGPT_WEIGHTS in self or f"{LITGPT_WEIGHTS}.lora" in self
        return has_weights or (LITGPT_CONFIG in self and "config.json" not in self)

    def text_files(self) -> list[str]:
        """All that a run reads besides the weights."""
        return [file for file in (*TEXT_FILES, *BPE_FILES * ("tokenizer.json" not in self)) if file in self]

    @property
    def _candidates(self) -> Sequence[str]:
        return (LITGPT_WEIGHTS, f"{LITGPT_WEIGHTS}.lora") if self.is_litgpt else _WEIGHTS

    def _first_weights(self) -> str | None:
        return self._chosen_weights or next((file for file in self._candidates if file in self), None)

    def holds_weights(self) -> bool:
        """Whether all the weights are on this machine."""
        return bool(self._first_weights()) and all((self._folder / file).exists() for file in self.weight_files())

    def download_bytes(self) -> int:
        """What is still to be fetched of the weights."""
        return self._absent_bytes(self.weight_files(), self._folder) if self._first_weights() else 0

    def _absent_bytes(self, files: Sequence[str], folder: Path) -> int:
        return sum(self._sizes.get(file, 0) for file in files if not (folder / file).exists())

    def weight_files(self) -> list[str]:
        """The files that hold the weights, their index first if they have one."""
        if (chosen := self._first_weights()) is None:
            raise LitgenError(f"{self.name} holds no weights: it has none of {', '.join(self._candidates)}.")
        if chosen.endswith(".lora"):
            raise LitgenError(f"{chosen} in {self.name} is an unmerged LoRA. Merge it first with `litgpt merge_lora`.")
        if not chosen.endswith(".index.json"):
            return [chosen]
        shards = self.settings(chosen).get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
            raise LitgenError(f"{chosen} in {self.name} has no `weight_map` from tensors to files.")
        return [chosen, *sorted(set(shards.values()))]

    def digest(self, file: str) -> str:
        """The SHA-256 of a file. The Hub's cache names large files by theirs, which saves reading them."""
        path = self.path(file).resolve()
        if self.on_hub and re.fullmatch(r"[0-9a-f]{64}", path.name):
            return path.name
        with path.open("rb") as contents:
            return hashlib.file_digest(contents, "sha256").hexdigest()

    def download(self, *, tokenizer_only: bool = False, into: Path | None = None) -> Path:
        """Fetch all that a run needs, to the Hub's cache or to `into/org/name`, and return the folder."""
        if not self.on_hub:
            raise LitgenError(f"{self.name} is a local path, so there is nothing to download.")
        files = [file for file in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS) if file in self and not tokenizer_only][:2]
        files += self.text_files() + (
            [] if tokenizer_only or (files and not self._first_weights()) else self.weight_files()
        )
        if into is None:
            self.paths(files)
            return self._folder
        self._fetch(files, into / self.name)
        return into / self.name

    def _open_on_hub(self, revision: str | None) -> None:
        import huggingface_hub as hub  # slow to import, and local checkpoints do without it

        self.on_hub = True
        with self._hub_errors():
            self._commit = hub.resolve_revision(self.name, revision=revision, local_files_only=hub.is_offline_mode())
            repo = "--".join(["models", *self.name.split("/")])
            self._folder = Path(hub.constants.HF_HUB_CACHE, repo, "snapshots", self._commit.resolved)
            try:
                listing = hub.get_cached_repo_tree(self.name, revision=self._commit)
            except hub.errors.CachedRepoTreeNotFoundError:
                self._fetch(TEXT_FILES)  # which also caches the listing, if the Hub can be reached
                try:
                    listing = hub.get_cached_repo_tree(self.name, revision=self._commit)
                except hub.errors.CachedRepoTreeNotFoundError:  # offline, with files that another library fetched
                    self._files = {entry.name for entry in self._folder.iterdir()}
                    return
        self._sizes = {entry.path: getattr(entry, "size", 0) for entry in listing}
        self._files = set(self._sizes)

    def _fetch(self, files: Sequence[str], into: Path | None = None) -> None:
        import huggingface_hub as hub

        folder = (into or self._folder).absolute()
        needed = self._absent_bytes(files, folder)
        free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
        if needed > free:
            raise LitgenError(
                f"The download of {spell_size(needed)} does not fit on the disk at {folder}: it is "
                f"{spell_size(needed - free)} short. Free some space, or set HF_HOME to a folder on a larger disk."
            )
        with self._hub_errors():
            hub.snapshot_download(self.name, revision=self._commit, allow_patterns=list(files), local_dir=into)

    @contextmanager
    def _hub_errors(self) -> Iterator[None]:
        from huggingface_hub import errors, get_token

        try:
            yield
        except errors.GatedRepoError as error:
            page = f"https://huggingface.co/{self.name}"
            if error.response.status_code == 403:
                raise LitgenError(
                    f"{self.name} is gated, and your account has not accepted its licence: {page}"
                ) from None
            problem = "the Hub rejected your token" if get_token() else "no Hugging Face token is set"
            raise LitgenError(f"{self.name} is gated, and {problem}. Run `hf auth login` or set HF_TOKEN.") from None
        except errors.RevisionNotFoundError:
            raise LitgenError(f"{self.name} has no such revision on the Hub.") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise LitgenError(
                f"{self.name} is neither a local path nor a model on the Hub. If it is private, run `hf auth login`."
            ) from None
        except (errors.RevisionResolutionError, errors.LocalEntryNotFoundError):
            raise LitgenError(
                f"{self.name} is not a local path, is not wholly cached, and the Hub cannot be reached. "
                f"Run `litgen download {self.name}` while online."
            ) from None
        except (OSError, errors.HTTPError) as error:
            raise LitgenError(f"Cannot fetch {self.name}: {' '.join(str(error).split())}") from None


def as_source(checkpoint: "str | os.PathLike[str] | Source", revision: str | None = None) -> Source:
    return checkpoint if isinstance(checkpoint, Source) else Source(checkpoint, revision)
