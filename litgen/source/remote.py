"""Files at a URL, through fsspec. Weights are read in parallel ranges and never stored."""

import hashlib
import io
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from litgen.errors import LitgenError, needs_extra
from litgen.source.stores import Folder, is_inside

_RANGE_BYTES, _RANGES_AT_ONCE = 8 << 20, 16
_MOST_TEXT_BYTES = 1 << 28
_FILE_ENDINGS = (".safetensors", ".tensors", ".bin", ".pt", ".pth", ".json")


def is_url(name: object) -> bool:
    return isinstance(name, str) and "://" in name


def without_secrets(text: str) -> str:
    """A URL may carry a password, or a signature in its query."""
    return re.sub(r"(://[^\s?]*)\?[^\s'\"]*", r"\1", re.sub(r"(?<=://)[^/\s]*@", "", text))


@contextmanager
def remote_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except LitgenError:
        raise
    except Exception as error:  # aiohttp, botocore and fsspec each have their own
        raise LitgenError(
            without_secrets(f"Cannot {doing} ({type(error).__name__}: {' '.join(str(error).split())})")
        ) from None


def file_system(url: str, *, writing: bool = False) -> Any:
    import fsspec

    scheme = urlsplit(url).scheme
    if scheme not in ("s3", *(() if writing else ("https", "http"))):
        raise LitgenError(f"litgen cannot {'write to' if writing else 'read from'} {scheme}:// URLs.")
    if scheme != "s3":
        return fsspec.filesystem("http", client_kwargs={"trust_env": True})
    if "@" in urlsplit(url).netloc or "?" in url:
        raise LitgenError("An s3:// URL takes no credentials. Use AWS's usual settings for them.")
    with needs_extra("s3", "An s3:// URL"):
        import botocore.session
        import s3fs
    with remote_errors("read the AWS settings"):
        is_anonymous = botocore.session.get_session().get_credentials() is None  # which a public bucket allows
    return s3fs.S3FileSystem(anon=is_anonymous, skip_instance_cache=True, use_listings_cache=False)


class RemoteFile(io.RawIOBase):
    mode = "rb"

    def __init__(self, system: Any, url: str, size: int) -> None:
        self._system, self._url, self.size, self._position = system, url, size, 0
        self.name = without_secrets(url)

    def __str__(self) -> str:
        return self.name

    def reopened(self) -> io.BufferedReader:
        return io.BufferedReader(RemoteFile(self._system, self._url, self.size), 1 << 18)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        count = self.read_at(self._position, buffer)
        self._position += count
        return count

    def read_at(self, start: int, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")[: max(self.size - start, 0)]
        ranges = [(first, min(first + _RANGE_BYTES, len(target))) for first in range(0, len(target), _RANGE_BYTES)]
        for index in range(0, len(ranges), _RANGES_AT_ONCE):
            lot = ranges[index : index + _RANGES_AT_ONCE]
            with remote_errors(f"read {self.name}"):
                starts, ends = ([start + bounds[side] for bounds in lot] for side in (0, 1))
                pieces = self._system.cat_ranges([self._url] * len(lot), starts, ends)
                for (first, end), piece in zip(lot, pieces, strict=True):
                    if isinstance(piece, Exception):
                        raise piece
                    if len(piece) != end - first:
                        raise LitgenError(f"The server of {self.name} does not answer range requests.")
                    target[first:end] = piece
        return len(target)


class Remote(Folder):
    """A prefix, or one file and its neighbours. Only configs and tokenizers are copied, to a temporary folder."""

    def __init__(self, url: str) -> None:
        self._system, (address, mark, query) = file_system(url), url.partition("?")
        self._base, self._query, self.chosen = address.rstrip("/"), mark + query, None
        if self._base.endswith(_FILE_ENDINGS):
            self._base, _, self.chosen = self._base.rpartition("/")
        self._copies = tempfile.TemporaryDirectory(prefix="litgen-")
        self.folder, self._facts = Path(self._copies.name), cache(self._look_up)

    def within(self, folder: str) -> "Remote":
        return Remote(f"{self._base}/{folder}{self._query}")

    def _url(self, file: str) -> str:
        return f"{self._base}/{file}{self._query}"

    def _look_up(self, file: str) -> dict[str, Any] | None:
        with remote_errors(f"reach {self._url(file)} "):
            try:
                facts = self._system.info(self._url(file))
            except PermissionError:
                if self.chosen in (None, file):
                    raise
                return None  # leave to read one file need not cover its neighbours
            except FileNotFoundError as error:
                if isinstance(error.__cause__, OSError):  # fsspec's word for a server that it cannot reach
                    raise error.__cause__ from None
                return None
        return facts if facts["type"] == "file" else None

    def __contains__(self, file: str) -> bool:
        return is_inside(file) and self._facts(file) is not None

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

    def to_read(self, files: Sequence[str]) -> list[Any]:
        sizes = [(self._facts(file) or {}).get("size") for file in files]
        if None in sizes:
            raise LitgenError(f"The server of {without_secrets(self._base)} does not give the sizes of its files.")
        return [RemoteFile(self._system, self._url(file), size or 0) for file, size in zip(files, sizes, strict=True)]

    def paths(self, files: Sequence[str]) -> list[Path]:
        for file in (file for file in files if not (self.folder / file).exists()):
            if ((self._facts(file) or {}).get("size") or 0) > _MOST_TEXT_BYTES:
                raise LitgenError(
                    f"{file} is larger than the limit of {_MOST_TEXT_BYTES} bytes for a file that is copied."
                )
            with remote_errors(f"read {self._url(file)} "):
                (self.folder / file).parent.mkdir(parents=True, exist_ok=True)
                (self.folder / file).write_bytes(self._system.cat_file(self._url(file)))
        return super().paths(files)

    def digest(self, file: str) -> str:
        """What the server says of it, in place of reading it all."""
        facts = self._facts(file) or {}
        known = [facts.get(name) for name in ("size", "ETag", "Last-Modified")]
        return hashlib.sha256(repr(known).encode()).hexdigest()
