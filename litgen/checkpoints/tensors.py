"""Every tensor of a checkpoint, whatever its format."""

from collections.abc import Sequence
from pathlib import Path

from litgen.checkpoints.files import (
    Pickle,
    RemoteSafetensors,
    Safetensors,
    StoredTensor,
    WeightsFile,
    WeightsPath,
    open_binary,
)
from litgen.checkpoints.tensorized import Tensorized
from litgen.errors import LitgenError
from litgen.source import Source


def _is_tensorized(path: WeightsPath) -> bool:
    with open_binary(path) as contents:
        return contents.read(5) == b"|TZR|" or str(path).endswith(".tensors")


def open_file(path: WeightsPath, key: bytes | None, *, verify: bool = True) -> WeightsFile:
    """Open a weights file in any format. `verify` says to check the hashes that the format has of its own."""
    if isinstance(path, Path) and not path.is_file():
        raise LitgenError(f"{path} is missing: it is a link to nothing. Fetch it again.")
    file: WeightsFile
    if str(path).endswith(".safetensors"):
        file = Safetensors(path) if isinstance(path, Path) else RemoteSafetensors(path)
    elif _is_tensorized(path):
        return Tensorized(path, key, verify=verify)
    else:
        file = Pickle(path)
    if key is not None:
        raise LitgenError(f"{path} is not encrypted, so leave out key_file.")
    return file


def open_tensors(source: Source, files: Sequence[str] | None = None) -> dict[str, StoredTensor]:
    """Return the tensors of `files`, by default all the weights, by stored name. Only headers are read."""
    if source.gguf is not None:
        raise LitgenError(f"{source.name} is in GGUF, which loads only into litgen.GPT and not through transformers.")
    files = list(files or source.weight_files())
    weight_map = {}  # it decides between files that hold the same name
    if files[0].endswith(".index.json"):
        weight_map = source.settings(files.pop(0))["weight_map"]
    tensors = {}
    for file_name, path in zip(files, source.to_read(files), strict=True):
        file = open_file(path, source.key)
        for name, shape, dtype in file.listing():
            if name not in tensors or weight_map.get(name) == file_name:
                tensors[name] = StoredTensor(name, shape, dtype, file)
        file.close()
    return tensors
