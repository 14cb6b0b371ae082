"""Lazy named tensors from safetensors files and PyTorch pickles."""

import errno
import json
import math
import os
import pickle
import re
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import EllipsisType
from typing import BinaryIO

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from litgen.errors import LitgenError
from litgen.source.remote import RemoteFile

SLICE_BYTES = 16 << 20
SAFETENSORS_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_SAFETENSORS_DTYPES = {
    **SAFETENSORS_FLOATS,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I8": torch.int8,
    "U8": torch.uint8,
    "I32": torch.int32,
    "I64": torch.int64,
}
# For remote files.
_WINDOW_BYTES = 128 << 20
_NUM_WINDOWS = 4
_MAX_HEADER_BYTES = 100_000_000
# Where Fabric, Lightning, DeepSpeed and hand-written loops keep the model in a training checkpoint.
_MODEL_KEYS = ("model", "state_dict", "module", "model_state_dict", "model_state")

WeightsPath = Path | RemoteFile
Rows = slice | EllipsisType  # `...` is the whole tensor, which may be a scalar
Listing = Iterator[tuple[str, tuple[int, ...], torch.dtype | str]]  # each tensor's name, shape and dtype


def open_binary(path: WeightsPath) -> BinaryIO:
    """Open a local or remote file at its start."""
    if isinstance(path, Path):
        return path.open("rb")
    return path.reopened()


class TensorFile(ABC):
    """A file of named tensors, which are read a range of rows at a time."""

    def __init__(self, path: WeightsPath) -> None:
        self.path = path

    @abstractmethod
    def rows(self, name: str, which: Rows) -> Tensor:
        """Read rows of a tensor. A stack of matrices counts as one tall matrix."""

    def tensor(self, name: str) -> Tensor:
        """Return a whole tensor in its stored shape, without a copy. Only a `MappedFile` can."""
        raise NotImplementedError

    @abstractmethod
    def close(self) -> None:
        """Free what reading has kept in memory. The file can still be read afterwards."""

    @property
    def size(self) -> int:
        """The file's length in bytes."""
        if isinstance(self.path, Path):
            return self.path.stat().st_size
        return self.path.size

    def damaged(self, error: Exception) -> LitgenError:
        """Make the error for a file that cannot be parsed."""
        reason = str(error).split("\n")[0].split(". ")[0] or type(error).__name__
        return LitgenError(f"{self.path} is truncated, damaged or not a weights file ({reason}). Fetch it again.")


class WeightsFile(TensorFile):
    """A file in one of the formats that weights are stored in."""

    @abstractmethod
    def listing(self) -> Listing:
        """List the tensors without reading their values, where the format allows."""


class MappedFile[Contents](WeightsFile):
    """A memory-mapped file. Pages stay resident while it is open, so it is reopened every `bytes_per_opening`."""

    def __init__(self, path: WeightsPath, bytes_per_opening: float) -> None:
        super().__init__(path)
        self._bytes_per_opening = bytes_per_opening
        self._contents: Contents | None = None
        self._bytes_read = 0

    @abstractmethod
    def _open(self) -> Contents:
        """Map the file."""

    @abstractmethod
    def tensor(self, name: str) -> Tensor:
        """Return a whole tensor, as a view of the mapping."""

    @property
    def contents(self) -> Contents:
        if self._contents is None:
            self._contents = self._open()
            self._bytes_read = 0
        return self._contents

    def rows(self, name: str, which: Rows) -> Tensor:
        whole = self.tensor(name)
        if whole.dim() == 3:
            whole = whole.flatten(0, 1)
        rows = whole[which]
        self._bytes_read += rows.nbytes
        if self._bytes_read >= self._bytes_per_opening:
            self._contents = None
        return rows

    def close(self) -> None:
        self._contents = None


class Safetensors(MappedFile[safe_open]):
    """A local safetensors file."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, SLICE_BYTES)

    def _open(self) -> safe_open:
        try:
            return safe_open(str(self.path), "pt", "cpu")
        except (SafetensorError, OSError) as error:
            if os.strerror(errno.ENOMEM) in str(error):
                raise LitgenError(f"There is not enough memory or address space to map {self.path}.") from None
            raise self.damaged(error) from None

    def tensor(self, name: str) -> Tensor:
        return self.contents.get_tensor(name)

    def listing(self) -> Listing:
        for name in self.contents.offset_keys():
            entry = self.contents.get_slice(name)
            yield name, tuple(entry.get_shape()), _SAFETENSORS_DTYPES.get(entry.get_dtype(), entry.get_dtype())


class RemoteSafetensors(WeightsFile):
    """A safetensors file at a URL, which the library cannot read.

    Rows are fetched in large windows, of which the last few are kept.
    """

    def __init__(self, path: RemoteFile) -> None:
        super().__init__(path)
        self._remote = path
        self._windows: dict[str, tuple[int, Tensor]] = {}  # each with its first row; the last used comes last
        try:
            with path.reopened() as file:
                header_bytes = int.from_bytes(file.read(8), "little")
                self._header = json.loads(file.read(min(header_bytes, _MAX_HEADER_BYTES)))
            self._header.pop("__metadata__", None)
            self._data_start = 8 + header_bytes
            data_bytes = max((entry["data_offsets"][1] for entry in self._header.values()), default=0)
            if self._data_start + data_bytes != path.size:
                raise ValueError("its size is not what its header says")
        except LitgenError:
            raise
        except (ValueError, LookupError, AttributeError, TypeError) as error:
            raise self.damaged(error) from None

    def listing(self) -> Listing:
        for name, entry in self._header.items():
            yield name, tuple(entry["shape"]), _SAFETENSORS_DTYPES.get(entry["dtype"], entry["dtype"])

    def rows(self, name: str, which: Rows) -> Tensor:
        entry = self._header[name]
        dtype = _SAFETENSORS_DTYPES[entry["dtype"]]
        shape = entry["shape"]
        if len(shape) == 3:
            shape = [shape[0] * shape[1], shape[2]]
        num_rows, *row_shape = shape or [1]
        if not isinstance(which, slice):
            which = slice(None)
        first, end, _ = which.indices(num_rows)

        start, window = self._windows.pop(name, (0, None))
        if window is None or not start <= first <= end <= start + len(window):
            start = first
            row_bytes = math.prod(row_shape) * dtype.itemsize
            window_rows = min(num_rows - first, max(end - first, _WINDOW_BYTES // row_bytes))
            window = torch.empty(window_rows, *row_shape, dtype=dtype, device="cpu")
            position = self._data_start + entry["data_offsets"][0] + start * row_bytes
            self._remote.read_at(position, window.view(torch.uint8).numpy().data)
        self._windows[name] = (start, window)
        if len(self._windows) > _NUM_WINDOWS:
            del self._windows[next(iter(self._windows))]

        if not shape:
            return window[0]
        return window[first - start : end - start]

    def close(self) -> None:
        self._windows = {}


def _model_tensors(state: dict[object, object]) -> dict[str, Tensor]:
    """Find the model's tensors in what a training loop saved, leaving out the optimiser, step counts and the like."""
    for key in _MODEL_KEYS:
        inner = state.get(key)
        if isinstance(inner, dict):
            tensors = _model_tensors(inner)
            if tensors:
                return tensors
    return {str(name): value for name, value in state.items() if isinstance(value, Tensor)}


class Pickle(MappedFile[dict[str, Tensor]]):
    """A file from `torch.save`, loaded without running any code in it."""

    def __init__(self, path: WeightsPath) -> None:
        super().__init__(path, math.inf)
        self._mappable = isinstance(path, Path) and zipfile.is_zipfile(path)  # others have to be read whole
        if self._mappable:
            # Each opening unpickles the whole index, so a large file gets fewer of them.
            self._bytes_per_opening = max(4 * SLICE_BYTES, self.size / 64)

    def _open(self) -> dict[str, Tensor]:
        try:
            file = self.path if isinstance(self.path, Path) else self.path.reopened()
            state = torch.load(file, "cpu", weights_only=True, mmap=self._mappable)
        except Exception as error:  # a cut pickle can fail in nearly any way
            code = re.search(r"GLOBAL (\S+)", str(error))
            if isinstance(error, pickle.UnpicklingError) and code:
                raise LitgenError(
                    f"{self.path} would run code ({code[1]}) when loaded, so it is refused. Save only its tensors."
                ) from None
            raise self.damaged(error) from None
        if not isinstance(state, dict):
            raise LitgenError(f"{self.path} holds a {type(state).__name__}, not tensors by name.")
        tensors = _model_tensors(state)
        if not tensors:
            keys = ", ".join(map(str, list(state)[:5]))
            raise LitgenError(
                f"{self.path} has no weights, at its top or under {', '.join(_MODEL_KEYS)}. It has {keys}."
            )
        empty = [name for name, tensor in tensors.items() if tensor.is_meta]
        if empty:
            raise LitgenError(f"{self.path} was saved from the meta device, with no values for {', '.join(empty[:5])}.")
        return tensors

    def tensor(self, name: str) -> Tensor:
        return self.contents[name].detach()

    def listing(self) -> Listing:
        for name, tensor in self.contents.items():
            yield name, tuple(tensor.shape), tensor.dtype


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a checkpoint, which is not read until it is asked for."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype | str  # a string names a type that nothing here reads
    file: TensorFile

    @property
    def is_float(self) -> bool:
        return self.dtype in SAFETENSORS_FLOATS.values()

    def read(self) -> Tensor:
        """Return all of it, as a view whose pages are read when they are touched."""
        return self.file.rows(self.name, ...)

    def rows(self, which: slice) -> Tensor:
        """Read a range of rows. A stack of matrices counts as one tall matrix."""
        return self.file.rows(self.name, which)
