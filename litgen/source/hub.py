"""The files of a model on the Hugging Face Hub, through its cache."""

import glob
import posixpath
import re
import shutil
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path

from litgen.errors import LitgenError
from litgen.source.retries import TRANSIENT_STATUSES, with_retries
from litgen.source.stores import Folder
from litgen.validation import format_bytes

_HUB_SECONDS = 30
_HUB_SECONDS_IF_CACHED = 5
# Some mirrors advise timeouts of years, but the HTTP client overflows if it waits 2 ** 31 ms for a connection.
_LONGEST_TIMEOUT_SECONDS = 2_000_000
# A model runs without these, but answers differently.
_OPTIONAL_FILES = ("generation_config.json", "tokenizer_config.json", "chat_template.jinja")


def _hub_is_unavailable(error: Exception) -> bool:
    """Tell a Hub that is down, slow or rate-limiting from one that has answered "no"."""
    from huggingface_hub import errors

    if isinstance(error, errors.HfHubHTTPError):
        return error.response.status_code in TRANSIENT_STATUSES or error.response.is_server_error
    return isinstance(error, errors.HTTPError)


def _describe_fault(error: BaseException) -> str:
    from huggingface_hub import errors

    if isinstance(error, errors.HfHubHTTPError):
        return f"{error.response.status_code} {error.response.reason_phrase}"
    return type(error).__name__


class Hub(Folder):
    """One commit of a repository. Files are downloaded to the Hub's cache as they are asked for.

    Args:
        name: The repository's id.
        revision: A branch, tag or commit, or None for the default branch.
        first_files: Small files to fetch at once, if the cache does not know the commit yet.
        choice: The name as the user gave it, if that also chose a file or a variant.
    """

    def __init__(self, name: str, revision: str | None, first_files: Sequence[str], choice: str | None = None) -> None:
        from huggingface_hub import constants  # slow to import, and local checkpoints do without it

        for setting in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
            setattr(constants, setting, min(getattr(constants, setting), _LONGEST_TIMEOUT_SECONDS))
        self.name = name
        self._choice = choice or name
        self._sizes: dict[str, int] = {}
        with self._hub_errors():
            self._repo = Path(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
            is_online = self._resolve(revision)
            self.folder = self._repo / "snapshots" / self.commit
            sizes = self._cached_listing(self.commit)
            if sizes is None and is_online:
                self.fetch(first_files)  # which also caches the listing
                sizes = self._cached_listing(self.commit)
            if sizes is None:
                sizes = self._list_snapshot()
        self._sizes = sizes
        self.files = set(sizes)

    def _resolve(self, revision: str | None) -> bool:
        """Set `commit`, from the cache if the Hub is unavailable. Return whether the Hub answered."""
        import huggingface_hub as hub

        try:
            cached = hub.resolve_revision(self.name, revision=revision, local_files_only=True).resolved
        except hub.errors.RevisionResolutionError:
            cached = None
        if cached is None or not (self._repo / "snapshots" / cached).is_dir():
            if hub.is_offline_mode():
                raise self._not_cached("HF_HUB_OFFLINE is set")
            # Unlike `resolve_revision`, this has a timeout and does not hide a fault.
            with_retries(
                lambda: hub.model_info(self.name, revision=revision, timeout=_HUB_SECONDS), _hub_is_unavailable
            )
        else:
            self.commit = cached
            is_pinned = revision == cached and self._cached_listing(cached) is not None
            if is_pinned or hub.is_offline_mode():
                return False
            try:
                latest = hub.model_info(self.name, revision=revision, timeout=_HUB_SECONDS_IF_CACHED).sha
            except hub.errors.HTTPError as error:
                if not _hub_is_unavailable(error):
                    raise
                notice = f"The Hub is unavailable ({_describe_fault(error)}), so the cached {self.name} is used."
                warnings.warn(notice, stacklevel=2)
                return False
            if latest == cached:
                return True
        # This also records the commit in the cache, for use offline.
        resolved = with_retries(lambda: hub.resolve_revision(self.name, revision=revision), _hub_is_unavailable)
        self.commit = resolved.resolved
        return True

    def _cached_listing(self, commit: str) -> dict[str, int] | None:
        """Return the size of every file in the repository, if the cache has a listing of it."""
        import huggingface_hub as hub

        try:
            return {entry.path: entry.size for entry in hub.get_cached_repo_tree(self.name, revision=commit)}
        except hub.errors.CachedRepoTreeNotFoundError:
            return None

    def _list_snapshot(self) -> dict[str, int]:
        """List the files that another library cached, and name those that it may have left on the Hub."""
        from huggingface_hub import try_to_load_from_cache

        # The cache also records the files that the Hub was found not to have.
        unknown = [
            file for file in _OPTIONAL_FILES if not try_to_load_from_cache(self.name, file, revision=self.commit)
        ]
        if unknown:
            warnings.warn(
                f"The cached {self.name} has no {' or '.join(unknown)}, and the Hub cannot be asked whether it should. "
                f"Run `litgen download {self.name}` while online.",
                stacklevel=2,
            )
        paths = [path for path in self.folder.rglob("*") if not path.is_dir()]
        return {path.relative_to(self.folder).as_posix(): 0 for path in paths}

    def list_folder(self, name: str) -> list[str]:
        return sorted(file for file in self.files if posixpath.dirname(file) == name.rstrip("/"))

    def files_with_subfolders(self) -> set[str]:
        return self.files

    def size(self, file: str) -> int:
        return super().size(file) if self.is_cached(file) else self._sizes[file]

    def read_range(self, file: str, start: int, count: int) -> bytes:
        if self.is_cached(file):
            return super().read_range(file, start, count)
        with self._hub_errors():
            return with_retries(lambda: self._request_range(file, start, count), _hub_is_unavailable)

    def _request_range(self, file: str, start: int, count: int) -> bytes:
        import huggingface_hub as hub
        from huggingface_hub.utils import build_hf_headers, hf_raise_for_status

        if hub.is_offline_mode():
            raise self._not_cached("HF_HUB_OFFLINE is set")
        url = hub.hf_hub_url(self.name, file, revision=self.commit)
        headers = build_hf_headers() | {"Range": f"bytes={start}-{start + count - 1}"}
        with hub.get_session().stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=_HUB_SECONDS
        ) as response:
            hf_raise_for_status(response)
            is_as_asked = response.status_code == HTTPStatus.PARTIAL_CONTENT or count == self._sizes[file]
            data = response.read() if is_as_asked else b""
        if len(data) != count:
            raise LitgenError(
                f"The Hub did not send the range of {file} asked for. Run `litgen download {self._choice}` first."
            )
        return data

    def paths(self, files: Sequence[str]) -> list[Path]:
        absent = [file for file in files if not self.is_cached(file)]
        if absent:
            self.fetch(absent)
        return super().paths(files)

    def is_cached(self, file: str) -> bool:
        return (self.folder / file).exists()

    def download_size(self, files: Sequence[str], folder: Path | None = None) -> int:
        """Return the bytes of those files that `folder`, by default the cache, does not have yet."""
        return sum(self._sizes.get(file, 0) for file in files if not ((folder or self.folder) / file).exists())

    def digest(self, file: str) -> str:
        name = self.paths([file])[0].resolve().name
        if re.fullmatch(r"[0-9a-f]{64}", name):  # the cache names a large file by its SHA-256
            return name
        return super().digest(file)

    def fetch(self, files: Sequence[str], into: Path | None = None) -> None:
        """Download files to the cache, or to the folder `into`."""
        import huggingface_hub as hub

        folder = (into or self.folder).absolute()
        needed = self.download_size(files, folder)
        nearest_existing = next(path for path in (folder, *folder.parents) if path.exists())
        free = shutil.disk_usage(nearest_existing).free
        if needed > free:
            raise LitgenError(
                f"The download of {format_bytes(needed)} does not fit on the disk at {folder}: it is "
                f"{format_bytes(needed - free)} short. Free some space, or set HF_HOME to a folder on a larger disk."
            )
        with self._hub_errors():
            if into is not None and all(map(self.is_cached, files)):  # the library would ask the Hub all the same
                for file in files:
                    (into / file).parent.mkdir(parents=True, exist_ok=True)
                    Path(shutil.copyfile(self.folder / file, into / f"{file}.part")).replace(into / file)
                return
            patterns = [glob.escape(file) for file in files]
            hub.snapshot_download(self.name, revision=self.commit, allow_patterns=patterns, local_dir=into)
        # If the Hub fails, the library may return a folder as it found it.
        if any(file in self._sizes and not (folder / file).exists() for file in files):
            raise self._not_cached("the download is incomplete")

    def _not_cached(self, fault: str) -> LitgenError:
        return LitgenError(
            f"{self._choice} is not a local path, is not wholly cached, and the Hub cannot be reached ({fault}). "
            f"Run `litgen download {self._choice}` while online."
        )

    @contextmanager
    def _hub_errors(self) -> Iterator[None]:
        """Turn huggingface_hub's errors into ones that say what to do."""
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
        except (errors.RevisionResolutionError, errors.LocalEntryNotFoundError) as error:
            raise self._not_cached(_describe_fault(error.__cause__ or error)) from None
        except (OSError, errors.HTTPError) as error:
            if _hub_is_unavailable(error):
                raise self._not_cached(_describe_fault(error)) from None
            raise LitgenError(f"Cannot fetch {self.name}: {' '.join(str(error).split())}") from None
