"""Every tensor of a checkpoint, whatever its format."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from litgen.checkpoints.files import Pickle, RemoteSafetensors, Safetensors, StoredTensor, TensorFile
from litgen.checkpoints.tensorized import Tensorized
from litgen.errors import LitgenError
from litgen.source import Source


def open_file(path: Any, key: bytes | None, *, verify: bool = True) -> TensorFile:
    """From a path or a `RemoteFile`. `verify` says to check the hashes that a format has of its own."""
    is_local = isinstance(path, Path)
    if is_local and not path.is_file():
        raise LitgenError(f"{path} is missing: it is a link to nothing. Fetch it again.")
    if str(path).endswith(".safetensors"):
        file: TensorFile = Safetensors(path) if is_local else RemoteSafetensors(path)
    else:
        with path.open("rb") if is_local else path.reopened() as contents:
            if contents.read(5) == b"|TZR|" or str(path).endswith(".tensors"):
                return Tensorized(path, key, verify=verify)
        file = Pickle(path)
    if key is not None:
        raise LitgenError(f"{path} is not encrypted, so leave out key_file.")
    return file


def open_tensors(source: Source, files: Sequence[str] | None = None) -> dict[str, StoredTensor]:
    """By stored name. Nothing is read but the files' indexes."""
    files = list(files or source.weight_files())
    homes = source.settings(files.pop(0))["weight_map"] if files[0].endswith(".index.json") else {}
    tensors = {}
    for home, path in zip(files, source.to_read(files), strict=True):
        file = open_file(path, source.key)
        for name, shape, dtype in file.listing():
            if name not in tensors or homes.get(name) == home:
                tensors[name] = StoredTensor(name, shape, dtype, file)
        file.close()
    return tensors
