"""Where a checkpoint's files are: in a folder, or on the Hugging Face Hub."""

import hashlib
import os
import posixpath
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from litgen.errors import LitgenError
from litgen.values import spell_size


def is_inside(name: str) -> bool:
    """Tell whether a relative path stays within the checkpoint. An index may name any path."""
    return not name.startswith("/") and ".." not in name.split("/")


def _names_in(folder: Path) -> set[str]:
    """List a folder. Broken links and unreadable files are included, so that reading one is an error."""
    try:
        return {entry.name for entry in folder.iterdir()}
    except (FileNotFoundError, NotADirectoryError):
        return set()
    except OSError as error:
        raise LitgenError(f"Cannot read the folder {folder}: {error.strerror}.") from None


class Folder:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.files = _names_in(folder)

    def __contains__(self, file: str) -> bool:
        subfolder = posixpath.dirname(file)
        return file in self.files or (bool(subfolder) and file in self.list_folder(subfolder))

    def list_folder(self, name: str) -> list[str]:
        """List the files directly in a subfolder, as paths relative to the checkpoint."""
        if not is_inside(name):
            return []
        paths = [posixpath.join(name, entry) for entry in _names_in(self.folder / name)]
        return sorted(path for path in paths if not os.path.isdir(self.folder / path))

    def paths(self, files: Sequence[str]) -> list[Path]:
        """On this machine, fetched if need be."""
        return [self.folder / file for file in files]

    def to_read(self, files: Sequence[str]) -> list[Any]:
        """Weights: each a path, or a `RemoteFile`."""
        return self.paths(files)

    def is_at_hand(self, file: str) -> bool:
        """Whether its index can be read without a download."""
        return True

    def absent_bytes(self, files: Sequence[str], folder: Path | None = None) -> int:
        return 0

    def digest(self, file: str) -> str:
        with self.paths([file])[0].open("rb") as contents:
            return hashlib.file_digest(contents, "sha256").hexdigest()


class Hub(Folder):
    """The Hub's cache, which is filled as files are asked for."""

    def __init__(self, name: str, revision: str | None, first_files: Sequence[str]) -> None:
        import huggingface_hub as hub  # slow to import, and local checkpoints do without it

        self.name = name
        self._sizes: dict[str, int] = {}
        with self._hub_errors():
            self._commit = hub.resolve_revision(self.name, revision=revision, local_files_only=hub.is_offline_mode())
            repo = "--".join(["models", *self.name.split("/")])
            self.folder = Path(hub.constants.HF_HUB_CACHE, repo, "snapshots", self._commit.resolved)
            try:
                listing = hub.get_cached_repo_tree(self.name, revision=self._commit)
            except hub.errors.CachedRepoTreeNotFoundError:
                self.fetch(first_files)  # which also caches the listing, if the Hub can be reached
                try:
                    listing = hub.get_cached_repo_tree(self.name, revision=self._commit)
                except hub.errors.CachedRepoTreeNotFoundError:  # offline, with files that another library fetched
                    cached = (path for path in self.folder.rglob("*") if not path.is_dir())
                    self.files = {path.relative_to(self.folder).as_posix() for path in cached}
                    return
        self._sizes = {entry.path: getattr(entry, "size", 0) for entry in listing}
        self.files = set(self._sizes)

    @property
    def commit(self) -> str:
        return self._commit.resolved

    def list_folder(self, name: str) -> list[str]:
        return sorted(file for file in self.files if posixpath.dirname(file) == name.rstrip("/"))

    def paths(self, files: Sequence[str]) -> list[Path]:
        if absent := [file for file in files if not self.is_at_hand(file)]:
            self.fetch(absent)
        return super().paths(files)

    def is_at_hand(self, file: str) -> bool:
        return (self.folder / file).exists()

    def absent_bytes(self, files: Sequence[str], folder: Path | None = None) -> int:
        return sum(self._sizes.get(file, 0) for file in files if not ((folder or self.folder) / file).exists())

    def digest(self, file: str) -> str:
        """The cache names large files by their SHA-256, which saves reading them."""
        name = self.paths([file])[0].resolve().name
        return name if re.fullmatch(r"[0-9a-f]{64}", name) else super().digest(file)

    def fetch(self, files: Sequence[str], into: Path | None = None) -> None:
        import huggingface_hub as hub

        folder = (into or self.folder).absolute()
        needed = self.absent_bytes(files, folder)
        free = shutil.disk_usage(next(path for path in (folder, *folder.parents) if path.exists())).free
        if needed > free:
            raise LitgenError(
                f"The download of {spell_size(needed)} does not fit on the disk at {folder}: it is "
                f"{spell_size(needed - free)} short. Free some space, or set HF_HOME to a folder on a larger disk."
            )
        with self._hub_errors():
            if into is not None and all(map(self.is_at_hand, files)):  # the library would ask the Hub all the same
                for file in files:
                    (into / file).parent.mkdir(parents=True, exist_ok=True)
                    Path(shutil.copyfile(self.folder / file, into / f"{file}.part")).replace(into / file)
                return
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
