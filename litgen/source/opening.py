"""Find the store that a checkpoint's name means: a local path first, then the Hub, then a URL."""

import os
import re
from pathlib import Path

from litgen.errors import LitgenError
from litgen.source.file_names import TEXT_FILES
from litgen.source.hub import Hub
from litgen.source.remote import RANK_PATTERN, Remote, is_url, without_secrets
from litgen.source.stores import Folder

Name = str | os.PathLike[str]

KEY_BYTES = 32
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_HUB_FILE = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)/(?P<file>[\w.-]+\.(?:safetensors|bin|index\.json))")


def absolute_path(path: Name) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _is_local(path: Path) -> bool:
    if os.path.exists(path):
        return True
    return bool(RANK_PATTERN.search(path.name)) and os.path.isdir(path.parent)


def open_store(given: str, revision: str | None) -> tuple[Folder, str | None]:
    """Return the store that a name means, and the file in it if the name is a file's."""
    name = without_secrets(given)
    path = Path(os.path.expanduser(given))
    is_local = _is_local(path)
    if not is_local:
        if _HUB_ID.fullmatch(name):
            return Hub(name, revision, TEXT_FILES), None
        hub_file = _HUB_FILE.fullmatch(name)
        if hub_file and not os.path.isdir(path.parts[0]):
            return Hub(hub_file["repo"], revision, TEXT_FILES), hub_file["file"]

    if revision is not None:
        raise LitgenError(f"`revision` is for models on the Hub, which {name} is not.")
    if is_local and path.is_dir():
        return Folder(path), None
    if is_local:
        return Folder(path.parent), path.name
    if is_url(given):
        remote = Remote(given)
        return remote, remote.chosen
    raise LitgenError(f"There is no checkpoint at {name}.")


def read_key(path: Name) -> bytes:
    """Read the key of an encrypted checkpoint."""
    try:
        with Path(path).expanduser().open("rb") as file:
            key = file.read(KEY_BYTES + 1)
    except OSError as error:  # the option may hold a key by mistake, so it is not repeated
        raise LitgenError(f"Cannot read the key file: {error.strerror}.") from None
    if len(key) != KEY_BYTES:
        raise LitgenError(f"The key file {path} must hold exactly {KEY_BYTES} raw bytes.")
    return key
