"""Files in the format of the `tensorizer` library. It only ever gets open files, so that it reaches no host itself."""

import mmap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from litgen.checkpoints.files import SLICE_BYTES, Listing, TensorFile
from litgen.errors import LitgenError, needs_extra


def library() -> Any:
    with needs_extra("tensorizer", "This format"):
        import tensorizer
    return tensorizer


def check_encryption() -> None:
    if not library()._crypt.available:
        raise LitgenError("Encryption needs libsodium. Install it with the system's package manager.")


def _dtype(name: str) -> torch.dtype:
    """NumPy's name, and after a NUL PyTorch's where NumPy has none."""
    plain, _, own = name.partition("\0")
    return getattr(torch, own.removeprefix("torch.")) if own else torch.from_numpy(np.empty(0, plain)).dtype


class Tensorized(TensorFile):
    def __init__(self, path: Any, key: bytes | None, *, verify: bool = True) -> None:
        super().__init__(path, SLICE_BYTES)
        self._key, self._verify = key, verify
        self.markers: list[str] = []  # entries that only vLLM and its forks write
        self._entries: dict[str, Any] = {}
        self._reader: Any = None
        self._last: tuple[str, Tensor] | None = None

    def _read(self, name: str | None) -> Any:
        """A tensor, or the index."""
        tensorizer = library()
        if self._key is not None:
            check_encryption()
        try:
            if self._reader is None:
                file = self.path.open("rb") if isinstance(self.path, Path) else self.path.reopened()
                options = dict(lazy_load=True, num_readers=1, verify_hash=self._verify, device="cpu")
                key = None if self._key is None else tensorizer.DecryptionParams.from_key(self._key)
                self._reader = tensorizer.TensorDeserializer(file, encryption=key, **options)  # it closes the file
            if name is None:
                return list(self._reader._metadata.values())
            tensor = self._reader[name].detach()
            # Or it would keep all that it has read, and never go back. A new reader would parse the index again.
            self._reader._cache[self._entries[name].name] = self._reader._last_yielded_key = None
            return tensor
        except tensorizer.CryptographyError:
            if self._key is None:
                raise LitgenError(f"{self.path} is encrypted. Give its key as key_file.") from None
            if name is None:
                raise LitgenError(f"{self.path} is not encrypted, so leave out key_file.") from None
            raise LitgenError(f"{self.path} cannot be decrypted: the key is wrong, or the file was altered.") from None
        except LitgenError:
            raise
        except Exception as error:  # a cut file can fail in nearly any way
            raise self.damaged(error) from None

    def _open(self) -> Any:
        with self.path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)

    def tensor(self, name: str) -> Tensor:
        if self._key is None and not self._verify and isinstance(self.path, Path):  # there is nothing to do but read
            entry = self._entries[name]
            count, dtype = torch.Size(entry.shape).numel(), _dtype(entry.dtype)
            return torch.frombuffer(self.contents, dtype=dtype, count=count, offset=entry.data_offset).view(entry.shape)
        if self._last is None or self._last[0] != name:
            self._last = None  # before the next is read
            self._last = name, self._read(name)
        return self._last[1]

    def close(self) -> None:
        super().close()
        if self._reader is not None:
            self._reader.close()
        self._reader = self._last = None

    def listing(self) -> Listing:
        for entry in self._read(None):
            name = str(entry.name.normalize_())
            if entry.data_offset + entry.data_length > self.size:
                raise self.damaged(EOFError(f"it ends before {name} does"))
            if name.endswith(("_tensorized_marker", ".cos_sin_cache")):
                self.markers.append(name)
            elif entry.type != library().TensorType.BUFFER:  # such as rotary tables, which we compute
                self._entries[name] = entry
                yield name, tuple(entry.shape), _dtype(entry.dtype)


def write_tensorized(path: Path, tensors: Iterator[tuple[str, Tensor]], key: bytes | None) -> None:
    tensorizer = library()
    with path.open("wb+") as file:
        writer = tensorizer.TensorSerializer(file, encryption=None if key is None else tensorizer.EncryptionParams(key))
        for index, (name, tensor) in enumerate(tensors):
            # It encrypts in place for a moment, which a model that is running would notice.
            writer.write_tensor(
                index, name, tensorizer.TensorType.STATE_DICT, tensor if key is None else tensor.clone()
            )
        writer.close()
