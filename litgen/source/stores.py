"""A local folder of files, which is also the base of the stores on the Hub and at a URL."""

import hashlib
import os
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from litgen.errors import LitgenError
from litgen.source.reading import Settings, read_settings

if TYPE_CHECKING:
    from litgen.source.remote import RemoteFile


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


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn a failure to read a local file into a `LitgenError`."""
    try:
        yield
    except OSError as error:
        raise LitgenError(f"Cannot read {path}: {error.strerror}.") from None


class Folder:
    """The files in a local folder, by their paths relative to it."""

    can_be_listed = True  # `files` has what is in it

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

    def files_with_subfolders(self) -> set[str]:
        """List its files, and those in the folders directly in it."""
        return self.files | {path.relative_to(self.folder).as_posix() for path in self.folder.glob("[!.]*/*")}

    def paths(self, files: Sequence[str]) -> list[Path]:
        """Return the files' local paths, fetching them if need be."""
        return [self.folder / file for file in files]

    def to_read(self, files: Sequence[str]) -> Sequence["Path | RemoteFile"]:
        """Make weights files ready to read, without a copy where they can be streamed."""
        return self.paths(files)

    def settings(self, file: str) -> Settings:
        """Read a JSON or YAML file."""
        return read_settings(self.paths([file])[0])

    def size(self, file: str) -> int:
        """Return a file's length in bytes, without fetching it."""
        with reading(self.folder / file):
            return (self.folder / file).stat().st_size

    def read_range(self, file: str, start: int, count: int) -> bytes:
        """Read `count` bytes of a file, without fetching the rest."""
        with reading(self.folder / file), (self.folder / file).open("rb") as contents:
            contents.seek(start)
            return contents.read(count)

    def is_cached(self, file: str) -> bool:
        """Tell whether a file's header can be read without downloading the file."""
        return True

    def digest(self, file: str) -> str:
        """Return a hash that changes when the file does."""
        path = self.paths([file])[0]
        with reading(path), path.open("rb") as contents:
            return hashlib.file_digest(contents, "sha256").hexdigest()
