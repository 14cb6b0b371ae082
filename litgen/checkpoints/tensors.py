"""Lazy named tensors from safetensors files and PyTorch pickles."""

import pickle
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from litgen.errors import LitgenError
from litgen.source import Source

_SLICE_BYTES = 16 << 20
_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_SAFETENSORS_DTYPES = _FLOATS | {"F8_E4M3": torch.float8_e4m3fn, "I8": torch.int8, "I32": torch.int32}


class _File:
    """A memory-mapped file. Pages stay resident while it is open, so it is reopened as reading goes on."""

    def __init__(self, path: Path, bytes_per_opening: float) -> None:
        self.path, self._bytes_per_opening = path, bytes_per_opening
        self._contents: Any = None
        self._bytes_read = 0

    def _open(self) -> Any:
        raise NotImplementedError

    def tensor(self, name: str) -> Tensor:
        """A view of the mapping."""
        raise NotImplementedError

    def listing(self) -> Iterator[tuple[str, tuple[int, ...], torch.dtype | str]]:
        raise NotImplementedError

    @property
    def contents(self) -> Any:
        if self._contents is None:
            self._contents, self._bytes_read = self._open(), 0
        return self._contents

    def rows(self, name: str, which: Any) -> Tensor:
        whole = self.tensor(name)
        rows = (whole.flatten(0, 1) if whole.dim() == 3 else whole)[which]
        self._bytes_read += rows.nbytes
        if self._bytes_read >= self._bytes_per_opening:
            self._contents = None
        return rows

    def close(self) -> None:
        self._contents = None

    def _damaged(self, error: Exception) -> LitgenError:
        reason = str(error).split("\n")[0].split(". ")[0] or type(error).__name__
        return LitgenError(f"{self.path} is truncated, damaged or not a weights file ({reason}). Fetch it again.")


class _Safetensors(_File):
    def __init__(self, path: Path) -> None:
        super().__init__(path, _SLICE_BYTES)

    def _open(self) -> Any:
        try:
            return safe_open(self.path, "pt", "cpu")
        except (SafetensorError, OSError) as error:
            raise self._damaged(error) from None

    def tensor(self, name: str) -> Tensor:
        return self.contents.get_tensor(name)

    def listing(self) -> Iterator[tuple[str, tuple[int, ...], torch.dtype | str]]:
        for name in self.contents.offset_keys():
            entry = self.contents.get_slice(name)
            yield name, tuple(entry.get_shape()), _SAFETENSORS_DTYPES.get(entry.get_dtype(), entry.get_dtype())


class _Pickle(_File):
    def __init__(self, path: Path) -> None:
        self._mappable = zipfile.is_zipfile(path)  # PyTorch's format before 1.6 has to be read whole
        # Each opening unpickles the whole index, so a large file gets fewer of them.
        super().__init__(path, max(4 * _SLICE_BYTES, path.stat().st_size / 64) if self._mappable else float("inf"))

    def _open(self) -> Any:
        try:
            state = torch.load(self.path, "cpu", weights_only=True, mmap=self._mappable)
        except Exception as error:  # a cut pickle can fail in nearly any way
            if isinstance(error, pickle.UnpicklingError) and (code := re.search(r"GLOBAL (\S+)", str(error))):
                raise LitgenError(
                    f"{self.path} would run code ({code[1]}) when loaded, so it is refused. Save only its tensors."
                ) from None
            raise self._damaged(error) from None
        if isinstance(state, dict) and isinstance(state.get("model"), dict):  # saved in training, beside the optimiser
            state = state["model"]
        if not isinstance(state, dict):
            raise LitgenError(f"{self.path} holds a {type(state).__name__}, not tensors by name.")
        if others := [str(name) for name, value in state.items() if not isinstance(value, Tensor) or value.is_meta]:
            raise LitgenError(f"{self.path} has entries that are not weights: {', '.join(others[:5])}.")
        return state

    def tensor(self, name: str) -> Tensor:
        return self.contents[name].detach()

    def listing(self) -> Iterator[tuple[str, tuple[int, ...], torch.dtype | str]]:
        for name, tensor in self.contents.items():
            yield name, tuple(tensor.shape), tensor.dtype


@dataclass(frozen=True)
class StoredTensor:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype | str  # a string names a type that nothing here reads
    file: _File

    @property
    def is_float(self) -> bool:
        return self.dtype in _FLOATS.values()

    def read(self) -> Tensor:
        """All of it, as a view whose pages are read when they are touched."""
        return self.file.rows(self.name, ...)

    def rows(self, which: slice) -> Tensor:
        """A stack of matrices counts as one."""
        return self.file.rows(self.name, which)


def open_tensors(source: Source, files: list[str] | None = None) -> dict[str, StoredTensor]:
    """Every tensor of a checkpoint, by its stored name. Nothing is read but the files' indexes."""
    paths = source.paths(files or source.weight_files())
    homes = source.settings(paths.pop(0).name)["weight_map"] if paths[0].name.endswith(".index.json") else {}
    tensors = {}
    for path in paths:
        if not path.is_file():
            raise LitgenError(f"{path} is missing: it is a link to nothing. Fetch it again.")
        file = _Safetensors(path) if path.suffix == ".safetensors" else _Pickle(path)
        for name, shape, dtype in file.listing():
            if name not in tensors or homes.get(name) == path.name:
                tensors[name] = StoredTensor(name, shape, dtype, file)
        file.close()
    return tensors
