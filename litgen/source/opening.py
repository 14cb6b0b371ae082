"""Find the store that a checkpoint's name means: a local path first, then the Hub, then a URL."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from litgen.errors import LitgenError
from litgen.source.file_names import MANIFEST, TEXT_FILES
from litgen.source.gguf.names import is_gguf_name
from litgen.source.hub import Hub
from litgen.source.remote import RANK_PATTERN, Remote, is_url, without_secrets
from litgen.source.stores import Folder

Name = str | os.PathLike[str]

KEY_BYTES = 32
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_HUB_FILE = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)/(?P<file>[\w.-]+\.(?:safetensors|bin|index\.json)|.+\.gguf)")
_WITH_VARIANT = re.compile(r"(?P<folder>.+):(?P<variant>[\w.-]+)")  # as in org/repo:Q4_K_M


class Opened(NamedTuple):
    store: Folder
    file: str | None = None  # if the name is a file's
    variant: str | None = None  # if the name chooses among GGUF files


def absolute_path(path: Name) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _is_local(path: Path) -> bool:
    if os.path.exists(path):
        return True
    return bool(RANK_PATTERN.search(path.name)) and os.path.isdir(path.parent)


def _open_on_hub(name: str, variant: str | None, revision: str | None) -> Opened | None:
    """Open a name that is no local path, if it has the form of a Hub id or of a file under one."""
    only_gguf = [MANIFEST]  # a GGUF file needs nothing that is beside it
    if _HUB_ID.fullmatch(name) and not name.endswith(".gguf"):
        if variant is None:
            return Opened(Hub(name, revision, TEXT_FILES))
        return Opened(Hub(name, revision, only_gguf, f"{name}:{variant}"), variant=variant)
    match = _HUB_FILE.fullmatch(name)
    if match is None or variant is not None or os.path.isdir(Path(name).parts[0]):
        return None
    first_files = only_gguf if is_gguf_name(name) else TEXT_FILES
    return Opened(Hub(match["repo"], revision, first_files, name), match["file"])


def open_store(given: str, revision: str | None) -> Opened:
    """Return the store that a name means, and what the name chooses in it."""
    name = without_secrets(given)
    variant = None
    match = _WITH_VARIANT.fullmatch(given)
    if match and not is_url(given) and not _is_local(Path(os.path.expanduser(given))):
        given, variant = match["folder"], match["variant"]
    path = Path(os.path.expanduser(given))
    is_local = _is_local(path)
    if not is_local and (opened := _open_on_hub(without_secrets(given), variant, revision)):
        return opened

    if revision is not None:
        raise LitgenError(f"`revision` is for models on the Hub, which {name} is not.")
    if is_local and path.is_dir():
        return Opened(Folder(path), variant=variant)
    if is_local and variant is not None:
        raise LitgenError(f"{given} is a file, so leave out :{variant}.")
    if is_local:
        return Opened(Folder(path.parent), path.name)
    if is_url(given):
        remote = Remote(given)
        return Opened(remote, remote.chosen)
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
