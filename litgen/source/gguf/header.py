"""Parse the header of one GGUF file: its metadata, and where each tensor lies.

The `gguf` package's reader needs the whole file on disk, and takes 5 s over Qwen's vocabulary. This one reads from any
store, and decodes a list of strings only when it is asked for.
"""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from litgen.errors import LitgenError

MAGIC = b"GGUF"
MAX_HEADER_BYTES = 1 << 27
MAX_ENTRIES = 1 << 17  # keys, or tensors
MAX_ARRAY_LENGTH = 1 << 22
_READ_BYTES = 1 << 20  # at first; each further read doubles what has been read
_VERSIONS = (2, 3)
_DEFAULT_ALIGNMENT = 32
_MAX_DIMENSIONS = 4

# The types of metadata, by their numbers in the format.
_FLOAT32 = 6
_STRING = 8
_ARRAY = 9
_STRUCT_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", _FLOAT32: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_LENGTH = struct.Struct("<Q")


@dataclass(frozen=True)
class Strings:
    """An array of strings, still as the file has them."""

    data: bytes
    count: int

    def decode(self) -> list[str]:
        strings = []
        data = self.data
        end = 0
        for _ in range(self.count):
            start = end + _LENGTH.size
            end = start + _LENGTH.unpack_from(data, end)[0]
            strings.append(data[start:end].decode())
        return strings


@dataclass(frozen=True)
class Numbers:
    """An array of numbers or booleans, still as the file has them."""

    data: bytes
    count: int
    code: str  # `struct`'s

    def decode(self) -> list[float]:
        return list(struct.unpack(f"<{self.count}{self.code}", self.data))


type Value = bool | int | float | str | Strings | Numbers


class TensorInfo(NamedTuple):
    file: str
    shape: tuple[int, ...]  # in PyTorch's order, which is the reverse of the file's
    ggml_type: str  # such as Q4_K, or a number if the `gguf` package does not know it
    start: int  # in the file
    nbytes: int


class Header(NamedTuple):
    metadata: dict[str, Value]
    tensors: dict[str, TensorInfo]


def _shortest(value: float) -> float:
    """Return the decimal that a float32 was most likely written from, such as 1e-05 for 9.999999747e-06."""
    short = float(f"{value:.6g}")
    return short if abs(short) < 1e38 and struct.pack("f", short) == struct.pack("f", value) else value


class _Cursor:
    """Walks through the start of a file, and reads more of it as needed. What it cannot parse is a `ValueError`."""

    def __init__(self, read: Callable[[int, int], bytes], size: int) -> None:
        self._read = read
        self._size = size
        self._data = b""
        self.position = 0

    def _reach(self, end: int) -> None:
        if end > self._size:
            raise ValueError("its header runs past its end")
        if end > MAX_HEADER_BYTES:
            raise ValueError(f"its header is longer than the limit of {MAX_HEADER_BYTES} bytes")
        have = len(self._data)
        if end > have:
            self._data += self._read(have, min(max(end, 2 * have, _READ_BYTES), self._size) - have)

    def take(self, count: int) -> bytes:
        start = self.position
        self.position += count
        self._reach(self.position)
        return self._data[start : self.position]

    def integer(self, size: int) -> int:
        return int.from_bytes(self.take(size), "little")

    def count(self, what: str, limit: int) -> int:
        count = self.integer(8)
        if count > limit:
            raise ValueError(f"it has {count} {what}, which is more than the limit of {limit}")
        return count

    def string(self) -> str:
        return self.take(self.integer(8)).decode(errors="replace")

    def _strings(self, count: int) -> Strings:
        end = self.position
        for _ in range(count):
            if end + _LENGTH.size > len(self._data):
                self._reach(end + _LENGTH.size)
            end += _LENGTH.size + _LENGTH.unpack_from(self._data, end)[0]
        return Strings(self.take(end - self.position), count)

    def _numbers(self, kind: int, count: int) -> Numbers:
        if kind not in _STRUCT_CODES:
            raise ValueError(f"its metadata has a value of the unknown type {kind}")
        code = _STRUCT_CODES[kind]
        return Numbers(self.take(count * struct.calcsize(f"<{code}")), count, code)

    def value(self) -> Value:
        kind = self.integer(4)
        if kind == _STRING:
            return self.string()
        if kind != _ARRAY:
            (number,) = self._numbers(kind, 1).decode()
            return _shortest(number) if kind == _FLOAT32 else number
        kind = self.integer(4)
        count = self.count("values in an array", MAX_ARRAY_LENGTH)
        return self._strings(count) if kind == _STRING else self._numbers(kind, count)


def _tensor_info(cursor: _Cursor, name: str, file: str) -> TensorInfo:
    """Read a tensor's entry. Its `start` counts from the end of the header."""
    import gguf  # with NumPy, which `litgen -h` does without

    num_dimensions = cursor.integer(4)
    if not 1 <= num_dimensions <= _MAX_DIMENSIONS:
        raise ValueError(f"{name} has {num_dimensions} dimensions")
    shape = tuple(reversed([cursor.integer(8) for _ in range(num_dimensions)]))
    number = cursor.integer(4)
    start = cursor.integer(8)
    if number not in gguf.GGML_QUANT_SIZES:
        return TensorInfo(file, shape, str(number), start, 0)
    ggml_type = gguf.GGMLQuantizationType(number)
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    if shape[-1] % block_size or 0 in shape:
        raise ValueError(f"{name} has shape {shape}, which is not whole blocks of {ggml_type.name}")
    return TensorInfo(file, shape, ggml_type.name, start, math.prod(shape) // block_size * block_bytes)


def _check_version(cursor: _Cursor, where: str) -> None:
    start = cursor.take(len(MAGIC))
    if start != MAGIC:
        hint = " It is a pointer of Git LFS: run `git lfs pull`." if start == b"vers" else ""
        raise LitgenError(f"{where} is not a GGUF file: it starts with {start!r}.{hint}")
    version = cursor.take(4)
    if int.from_bytes(version, "big") in _VERSIONS:
        raise LitgenError(f"{where} is a big-endian GGUF file, which is not supported.")
    number = int.from_bytes(version, "little")
    if number not in _VERSIONS:
        raise LitgenError(f"{where} has version {number} of GGUF, and litgen reads versions 2 and 3.")


def _parse(cursor: _Cursor, file: str, size: int) -> Header:
    num_tensors = cursor.count("tensors", MAX_ENTRIES)
    num_keys = cursor.count("keys", MAX_ENTRIES)
    metadata = {cursor.string(): cursor.value() for _ in range(num_keys)}
    entries = {}
    for _ in range(num_tensors):
        name = cursor.string()
        entries[name] = _tensor_info(cursor, name, file)
    if len(metadata) < num_keys or len(entries) < num_tensors:
        raise ValueError("it has two keys or two tensors with one name")

    alignment = metadata.get("general.alignment", _DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment <= 0:
        raise ValueError(f"its alignment is {alignment!r:.30}")
    data_start = cursor.position + -cursor.position % alignment
    tensors = {}
    end = 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].start):
        tensors[name] = entry._replace(start=data_start + entry.start)
        if tensors[name].start < end or entry.start % alignment:
            raise ValueError(f"{name} does not start where a tensor can")
        end = tensors[name].start + entry.nbytes
    if end > size:
        raise ValueError(f"it has {size} bytes, and its tensors need {end}")
    return Header(metadata, tensors)


def read_header(read: Callable[[int, int], bytes], size: int, *, file: str, where: str) -> Header:
    """Parse a file's header.

    Args:
        read: Returns the file's bytes, given the position of the first and their number.
        size: The file's length.
        file: Its name in its store.
        where: Its name in errors.
    """
    cursor = _Cursor(read, size)
    try:
        _check_version(cursor, where)
        return _parse(cursor, file, size)
    except LitgenError:
        raise
    except ValueError as error:
        raise LitgenError(f"{where} is truncated or damaged: {error}. Fetch it again.") from None
