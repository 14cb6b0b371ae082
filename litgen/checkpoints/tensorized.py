"""Files in the format of the `tensorizer` library. It only ever gets open files, so that it reaches no host itself."""

import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from litgen.checkpoints.files import SLICE_BYTES, Listing, MappedFile, WeightsPath, open_binary
from litgen.errors import LitgenError, needs_extra

if TYPE_CHECKING:
    from tensorizer.serialization import TensorDeserializer, TensorEntry


def library() -> ModuleType:
    """Import tensorizer, or say which extra installs it."""
    with needs_extra("tensorizer", "This format"):
        import tensorizer
    return tensorizer


# These three are our only uses of tensorizer's private attributes. tests/checkpoints/test_tensorizer.py checks them.


def _has_libsodium() -> bool:
    return library()._crypt.available


def _index_entries(reader: "TensorDeserializer") -> list["TensorEntry"]:
    return list(reader._metadata.values())


def _forget(reader: "TensorDeserializer", entry: "TensorEntry") -> None:
    """Make a reader drop a tensor and allow going back. A new reader would parse the whole index again."""
    reader._cache[entry.name] = None
    reader._last_yielded_key = None


def check_encryption() -> None:
    """Raise an error unless files can be encrypted and decrypted here."""
    if not _has_libsodium():
        raise LitgenError("Encryption needs libsodium. Install it with the system's package manager.")


def _dtype(name: str) -> torch.dtype:
    """Parse a stored dtype: NumPy's name, and after a NUL PyTorch's where NumPy has none."""
    numpy_name, _, torch_name = name.partition("\0")
    if torch_name:
        return getattr(torch, torch_name.removeprefix("torch."))
    return torch.from_numpy(np.empty(0, numpy_name)).dtype


class Tensorized(MappedFile[mmap.mmap]):
    """A local or remote file in tensorizer's format, decrypted with `key` if there is one."""

    def __init__(self, path: WeightsPath, key: bytes | None, *, verify: bool = True) -> None:
        super().__init__(path, SLICE_BYTES)
        self._key = key
        self._verify = verify
        self.markers: list[str] = []  # entries that only vLLM and its forks write
        self._entries: dict[str, TensorEntry] = {}
        self._reader: TensorDeserializer | None = None
        self._last: tuple[str, Tensor] | None = None

    @contextmanager
    def _reading(self, *, is_index: bool) -> Iterator["TensorDeserializer"]:
        """Give the library's reader, and turn its errors into ours."""
        tensorizer = library()
        if self._key is not None:
            check_encryption()
        try:
            if self._reader is None:
                self._reader = tensorizer.TensorDeserializer(
                    open_binary(self.path),  # the reader closes it
                    encryption=None if self._key is None else tensorizer.DecryptionParams.from_key(self._key),
                    lazy_load=True,
                    num_readers=1,
                    verify_hash=self._verify,
                    device="cpu",
                )
            yield self._reader
        except tensorizer.CryptographyError:
            if self._key is None:
                raise LitgenError(f"{self.path} is encrypted. Give its key as key_file.") from None
            if is_index:
                raise LitgenError(f"{self.path} is not encrypted, so leave out key_file.") from None
            raise LitgenError(f"{self.path} cannot be decrypted: the key is wrong, or the file was altered.") from None
        except LitgenError:
            raise
        except Exception as error:  # a cut file can fail in nearly any way
            raise self.damaged(error) from None

    def _open(self) -> mmap.mmap:
        with open_binary(self.path) as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)

    def tensor(self, name: str) -> Tensor:
        entry = self._entries[name]
        if self._key is None and not self._verify and isinstance(self.path, Path):  # there is nothing to do but read
            count = torch.Size(entry.shape).numel()
            values = torch.frombuffer(self.contents, dtype=_dtype(entry.dtype), count=count, offset=entry.data_offset)
            return values.view(entry.shape)
        if self._last is None or self._last[0] != name:
            self._last = None  # free it before the next is read
            with self._reading(is_index=False) as reader:
                tensor = reader[name].detach()
                _forget(reader, entry)
            self._last = (name, tensor)
        return self._last[1]

    def close(self) -> None:
        super().close()
        if self._reader is not None:
            self._reader.close()
        self._reader = None
        self._last = None

    def listing(self) -> Listing:
        with self._reading(is_index=True) as reader:
            entries = _index_entries(reader)
        for entry in entries:
            name = str(entry.name.normalize_())
            if entry.data_offset + entry.data_length > self.size:
                raise self.damaged(EOFError(f"it ends before {name} does"))
            if name.endswith(("_tensorized_marker", ".cos_sin_cache")):
                self.markers.append(name)
            elif entry.type != library().TensorType.BUFFER:  # such as rotary tables, which we compute
                self._entries[name] = entry
                yield name, tuple(entry.shape), _dtype(entry.dtype)


def write_tensorized(path: Path, tensors: Iterator[tuple[str, Tensor]], key: bytes | None) -> None:
    """Write named tensors to a file, encrypted if there is a key."""
    tensorizer = library()
    with path.open("wb+") as file:
        writer = tensorizer.TensorSerializer(file, encryption=None if key is None else tensorizer.EncryptionParams(key))
        for index, (name, tensor) in enumerate(tensors):
            # It encrypts in place for a moment, which a model that is running would notice.
            writer.write_tensor(
                index, name, tensorizer.TensorType.STATE_DICT, tensor if key is None else tensor.clone()
            )
        writer.close()
