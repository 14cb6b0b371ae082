"""Files at a URL, through fsspec. Weights are read in parallel ranges and never stored."""

import hashlib
import io
import re
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

from litgen.errors import LitgenError, needs_extra
from litgen.source.file_names import ADAPTER_CONFIG, LITGPT_CONFIG, LITGPT_WEIGHTS, MANIFEST, WEIGHT_FILES
from litgen.source.lookup import FileInfo, Refusal, is_transient, look_up
from litgen.source.retries import with_retries
from litgen.source.stores import Folder, is_inside

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer
    from fsspec import AbstractFileSystem

_RANGE_BYTES = 8 << 20
_RANGES_AT_ONCE = 16
_MAX_TEXT_BYTES = 1 << 28
_FILE_ENDINGS = (".safetensors", ".tensors", ".bin", ".pt", ".pth", ".json", ".gguf")
RANK_PATTERN = re.compile(r"%0\dd")
_CONNECT_SECONDS = 10
_SILENCE_SECONDS = 30
_NO_SUCH_FILE = "litgen-no-such-file.json"
# Every checkpoint's folder has at least one of these.
_USUAL_FILES = ("config.json", MANIFEST, ADAPTER_CONFIG, LITGPT_CONFIG, *WEIGHT_FILES, LITGPT_WEIGHTS, "tokenizer.json")


def is_url(name: object) -> bool:
    return isinstance(name, str) and "://" in name


def without_secrets(text: str) -> str:
    """Remove the password and the query, which may be a signature, from every URL in a text."""
    text = re.sub(r"(?<=://)[^/\s]*@", "", text)
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]*", r"\1", text)


@contextmanager
def remote_errors(doing: str) -> Iterator[None]:
    """Turn any error into a `LitgenError` that starts "Cannot {doing}" and shows no secrets."""
    try:
        yield
    except LitgenError:
        raise
    except Exception as error:  # aiohttp, botocore and fsspec each have their own
        raise LitgenError(
            without_secrets(f"Cannot {doing} ({type(error).__name__}: {' '.join(str(error).split())})")
        ) from None


def file_system(url: str, *, writing: bool = False) -> "AbstractFileSystem":
    """Return the fsspec file system for an HTTP or S3 URL."""
    import fsspec

    scheme = urlsplit(url).scheme
    if writing and scheme != "s3":
        raise LitgenError(f"litgen cannot write to {scheme}:// URLs.")
    if scheme not in ("s3", "https", "http"):
        raise LitgenError(f"litgen cannot read from {scheme}:// URLs.")
    if scheme != "s3":
        import aiohttp

        timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=_SILENCE_SECONDS)
        # Its own retries would multiply ours, and log a signed URL in full.
        return fsspec.filesystem("http", retries=0, client_kwargs={"trust_env": True, "timeout": timeout})
    if "@" in urlsplit(url).netloc or "?" in url:
        raise LitgenError("An s3:// URL takes no credentials. Use AWS's usual settings for them.")
    with needs_extra("s3", "An s3:// URL"):
        import botocore.session
        import s3fs
    with remote_errors("read the AWS settings"):
        is_anonymous = botocore.session.get_session().get_credentials() is None  # which a public bucket allows
    return s3fs.S3FileSystem(anon=is_anonymous, skip_instance_cache=True, use_listings_cache=False)


class RemoteFile(io.RawIOBase):
    """A seekable file at a URL, read with range requests."""

    mode = "rb"

    def __init__(self, system: "AbstractFileSystem", url: str, size: int) -> None:
        self._system = system
        self._url = url
        self._position = 0
        self.size = size
        self.name = without_secrets(url)

    def __str__(self) -> str:
        return self.name

    def reopened(self) -> io.BufferedReader:
        """Return a buffered reader with a position of its own."""
        return io.BufferedReader(RemoteFile(self._system, self._url, self.size), 1 << 18)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self.size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: "WriteableBuffer") -> int:
        count = self.read_at(self._position, buffer)
        self._position += count
        return count

    def read_at(self, start: int, buffer: "WriteableBuffer") -> int:
        """Fill a buffer from byte `start` on, with parallel requests, and return the number of bytes read."""
        # The view is released at once, or a failed attempt's traceback would stop the caller from resizing its buffer.
        with memoryview(buffer).cast("B") as target:
            end = start + min(len(target), max(self.size - start, 0))
            positions = range(start, end, _RANGE_BYTES)
            for index in range(0, len(positions), _RANGES_AT_ONCE):
                batch = positions[index : index + _RANGES_AT_ONCE]
                pending = {first: min(first + _RANGE_BYTES, end) for first in batch}
                with remote_errors(f"read {self.name}"):
                    with_retries(partial(self._read_ranges, pending, target, start), is_transient)
        return end - start

    def _read_ranges(self, pending: dict[int, int], target: memoryview, origin: int) -> None:
        """Read ranges, given as start and end, into a target that begins at `origin`. Failed ones stay in `pending`."""
        starts = list(pending)
        pieces = self._system.cat_ranges([self._url] * len(starts), starts, list(pending.values()))
        errors = []
        for start, piece in zip(starts, pieces, strict=True):
            if isinstance(piece, Exception):
                errors.append(piece)
            elif len(piece) != pending[start] - start:
                raise LitgenError(f"The server of {self.name} does not answer range requests.")
            else:
                target[start - origin : pending.pop(start) - origin] = piece
        if errors:
            raise errors[0]


def _first_rank(name: str) -> str:
    """Return the file of rank 0 if the name is a pattern such as `model-%03d.tensors`, and else the name."""
    return RANK_PATTERN.sub(lambda found: found[0] % 0, name)


class Remote(Folder):
    """A prefix, or one file and its neighbours. Only configs and tokenizers are copied, to a temporary folder."""

    can_be_listed = False

    def __init__(self, url: str) -> None:
        self._system = file_system(url)
        address, question_mark, query = url.partition("?")
        self._base = address.rstrip("/")
        self._query = question_mark + query
        self.chosen: str | None = None  # the file that the URL names
        if self._base.endswith(_FILE_ENDINGS):
            self._base, _, self.chosen = self._base.rpartition("/")
        self._copies = tempfile.TemporaryDirectory(prefix="litgen-")
        self.folder = Path(self._copies.name)
        self._answer = cache(self._ask)
        self._has_access = False  # whether the server has let us see any file
        self._has_warned = False

    def within(self, folder: str) -> "Remote":
        """Return the store of a subfolder."""
        inner = Remote(f"{self._base}/{folder}{self._query}")
        inner._has_access = self._has_access
        inner._has_warned = self._has_warned
        return inner

    def _url(self, file: str) -> str:
        return f"{self._base}/{file}{self._query}"

    def _ask(self, file: str) -> FileInfo | Refusal | None:
        with remote_errors(f"reach {self._url(file)} "):
            answer = look_up(self._system, self._url(file))
        if isinstance(answer, FileInfo):
            self._has_access = True
        return answer

    def _info(self, file: str) -> FileInfo | None:
        """Return a file's metadata, or None if it is absent."""
        answer = self._answer(file)
        if not isinstance(answer, Refusal):
            return answer
        if file == self.chosen or answer != self._answer(_NO_SUCH_FILE):
            raise self._refused(self._url(file), answer)
        # The server refuses a missing file in the same words, as S3 does without permission to list, and as any store
        # does for a signed URL's neighbours. That is its "not found", unless it refuses everything.
        if not self._can_read_something():
            raise self._refused(f"{self._base}/{self.chosen or ''}", answer)
        if not self._has_warned and not self._query:
            self._has_warned = True
            warnings.warn(
                f"The server of {without_secrets(self._base)} refuses access to files that do not exist, "
                "so any file there that you may not read is taken to be absent.",
                stacklevel=2,
            )
        return None

    def _can_read_something(self) -> bool:
        if self._has_access:
            return True
        files = _USUAL_FILES if self.chosen is None else [_first_rank(self.chosen)]
        return any(isinstance(self._answer(file), FileInfo) for file in files)

    @staticmethod
    def _refused(url: str, refusal: Refusal) -> LitgenError:
        message = f"Access to {url} is refused ({refusal.message}). Check the URL, your credentials and permissions."
        return LitgenError(without_secrets(message))

    def __contains__(self, file: str) -> bool:
        return is_inside(file) and self._info(file) is not None

    def list_folder(self, name: str) -> list[str]:
        if not self._base.startswith("s3://") or not is_inside(name):
            return []
        with remote_errors(f"list {self._url(name)} "):
            try:
                entries = self._system.ls(self._url(name), detail=True)
            except (FileNotFoundError, PermissionError):
                return []
        names = [entry["name"].rpartition("/")[2] for entry in entries if entry["type"] == "file"]
        return sorted(f"{name.rstrip('/')}/{file}" for file in names if file)

    def _size(self, file: str) -> int | None:
        info = self._info(file)
        return None if info is None else info.size

    def to_read(self, files: Sequence[str]) -> list[RemoteFile]:
        sizes = [self._size(file) for file in files]
        if None in sizes:
            raise LitgenError(f"The server of {without_secrets(self._base)} does not give the sizes of its files.")
        return [RemoteFile(self._system, self._url(file), size or 0) for file, size in zip(files, sizes, strict=True)]

    def size(self, file: str) -> int:
        return self.to_read([file])[0].size

    def read_range(self, file: str, start: int, count: int) -> bytes:
        buffer = bytearray(count)
        self.to_read([file])[0].read_at(start, buffer)
        return bytes(buffer)

    def paths(self, files: Sequence[str]) -> list[Path]:
        for file in files:
            if (self.folder / file).exists():
                continue
            if (self._size(file) or 0) > _MAX_TEXT_BYTES:
                raise LitgenError(
                    f"{file} is larger than the limit of {_MAX_TEXT_BYTES} bytes for a file that is copied."
                )
            with remote_errors(f"read {self._url(file)} "):
                (self.folder / file).parent.mkdir(parents=True, exist_ok=True)
                contents = with_retries(partial(self._system.cat_file, self._url(file)), is_transient)
                (self.folder / file).write_bytes(contents)
        return super().paths(files)

    def digest(self, file: str) -> str:
        """Hash the size, ETag and date that the server gives, in place of reading the file."""
        info = self._info(file) or FileInfo(None, None, None)
        known = [info.size, info.etag, info.last_modified]
        return hashlib.sha256(repr(known).encode()).hexdigest()
