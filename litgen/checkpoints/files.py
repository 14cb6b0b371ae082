"""Lazy named tensors from safetensors files and PyTorch pickles."""

import errno
import json
import math
import os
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

SLICE_BYTES = 16 << 20
SAFETENSORS_FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_SAFETENSORS_DTYPES = SAFETENSORS_FLOATS | {"F8_E4M3": torch.float8_e4m3fn, "I8": torch.int8, "I32": torch.int32}
_SAFETENSORS_DTYPES |= {"U8": torch.uint8, "I64": torch.int64}
_WINDOW_BYTES, _WINDOWS, _MOST_HEADER_BYTES = 128 << 20, 4, 100_000_000  # of a remote file
# Where Fabric, Lightning, DeepSpeed and hand-written loops keep the model in a training checkpoint.
_MODEL_KEYS = ("model", "state_dict", "module", "model_state_dict", "model_state")

Listing = Iterator[tuple[str, tuple[int, ...], torch.dtype | str]]


class TensorFile:
    """A memory-mapped file. Pages stay resident while it is open, so it is reopened as reading goes on."""

    def __init__(self, path: Any, bytes_per_opening: float) -> None:
        """`path` is a `Path` or a `RemoteFile`."""
        self.path, self._bytes_per_opening = path, bytes_per_opening
        self._contents: Any = None
        self._bytes_read = 0

    def _open(self) -> Any:
        raise NotImplementedError

    def tensor(self, name: str) -> Tensor:
        """A view of the mapping."""
        raise NotImplementedError

    def listing(self) -> Listing:
        raise NotImplementedError

    @property
    def size(self) -> int:
        return self.path.stat().st_size if isinstance(self.path, Path) else self.path.size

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

    def damaged(self, error: Exception) -> LitgenError:
        reason = str(error).split("\n")[0].split(". ")[0] or type(error).__name__
        return LitgenError(f"{self.path} is truncated, damaged or not a weights file ({reason}). Fetch it again.")


class Safetensors(TensorFile):
    def __init__(self, path: Path) -> None:
        super().__init__(path, SLICE_BYTES)

    def _open(self) -> Any:
        try:
            return safe_open(self.path, "pt", "cpu")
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


class RemoteSafetensors(TensorFile):
    """The library reads only local files. Rows are fetched in large windows, of which the last few are kept."""

    def __init__(self, path: Any) -> None:
        super().__init__(path, float("inf"))
        self._windows: dict[str, tuple[int, Tensor]] = {}
        try:
            with path.reopened() as file:
                length = int.from_bytes(file.read(8), "little")
                self._header, self._start = json.loads(file.read(min(length, _MOST_HEADER_BYTES))), 8 + length
            self._header.pop("__metadata__", None)
            if self._start + max((entry["data_offsets"][1] for entry in self._header.values()), default=0) != path.size:
                raise ValueError("its size is not what its header says")
        except LitgenError:
            raise
        except (ValueError, LookupError, AttributeError, TypeError) as error:
            raise self.damaged(error) from None

    def listing(self) -> Listing:
        for name, entry in self._header.items():
            yield name, tuple(entry["shape"]), _SAFETENSORS_DTYPES.get(entry["dtype"], entry["dtype"])

    def rows(self, name: str, which: Any) -> Tensor:
        entry = self._header[name]
        shape, dtype = entry["shape"], _SAFETENSORS_DTYPES[entry["dtype"]]
        count, *width = [shape[0] * shape[1], shape[2]] if len(shape) == 3 else shape or [1]
        first, end, _ = (slice(None) if which is ... else which).indices(count)
        start, window = self._windows.pop(name, (0, None))
        if window is None or not start <= first <= end <= start + len(window):
            row_bytes = math.prod(width) * dtype.itemsize
            start, rows = first, min(count - first, max(end - first, _WINDOW_BYTES // row_bytes))
            window = torch.empty(rows, *width, dtype=dtype, device="cpu")
            self.path.read_at(
                self._start + entry["data_offsets"][0] + start * row_bytes, window.view(torch.uint8).numpy()
            )
        self._windows = dict([*self._windows.items(), (name, (start, window))][-_WINDOWS:])
        return window[first - start : end - start] if shape else window[0]

    def close(self) -> None:
        self._windows = {}


def _model_tensors(state: dict[object, object]) -> dict[str, Tensor]:
    """Find the model's tensors in what a training loop saved, leaving out the optimiser, step counts and the like."""
    for key in _MODEL_KEYS:
        if isinstance(inner := state.get(key), dict) and (tensors := _model_tensors(inner)):
            return tensors
    return {str(name): value for name, value in state.items() if isinstance(value, Tensor)}


class Pickle(TensorFile):
    def __init__(self, path: Any) -> None:
        self._mappable = isinstance(path, Path) and zipfile.is_zipfile(path)  # others have to be read whole
        # Each opening unpickles the whole index, so a large file gets fewer of them.
        super().__init__(path, max(4 * SLICE_BYTES, path.stat().st_size / 64) if self._mappable else float("inf"))

    def _open(self) -> Any:
        try:
            file = self.path if isinstance(self.path, Path) else self.path.reopened()
            state = torch.load(file, "cpu", weights_only=True, mmap=self._mappable)
        except Exception as error:  # a cut pickle can fail in nearly any way
            if isinstance(error, pickle.UnpicklingError) and (code := re.search(r"GLOBAL (\S+)", str(error))):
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
        if empty := [name for name, tensor in tensors.items() if tensor.is_meta]:
            raise LitgenError(f"{self.path} was saved from the meta device, with no values for {', '.join(empty[:5])}.")
        return tensors

    def tensor(self, name: str) -> Tensor:
        return self.contents[name].detach()

    def listing(self) -> Listing:
        for name, tensor in self.contents.items():
            yield name, tuple(tensor.shape), tensor.dtype


@dataclass(frozen=True)
class StoredTensor:
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype | str  # a string names a type that nothing here reads
    file: TensorFile

    @property
    def is_float(self) -> bool:
        return self.dtype in SAFETENSORS_FLOATS.values()

    def read(self) -> Tensor:
        """All of it, as a view whose pages are read when they are touched."""
        return self.file.rows(self.name, ...)

    def rows(self, which: slice) -> Tensor:
        """A stack of matrices counts as one."""
        return self.file.rows(self.name, which)
