"""`GgufModel`: the metadata and the list of tensors of a GGUF file or a split set. Only headers are read."""

import struct
from functools import cached_property, partial

from litgen.errors import LitgenError
from litgen.source.gguf.header import Header, Numbers, Strings, TensorInfo, Value, read_header
from litgen.source.gguf.names import parts_of
from litgen.source.stores import Folder

_KIND_NAMES = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


class GgufModel:
    """A model in GGUF files.

    Args:
        store: Where they are.
        file: Any one of them.
        name: What errors call the model.
    """

    def __init__(self, store: Folder, file: str, name: str) -> None:
        self.store = store
        self.files = parts_of(file)
        self.name = name

    def _read_header(self, file: str) -> Header:
        is_split = len(self.files) > 1
        if file not in self.store:
            problem = f"is a split set, and lacks {file}" if is_split else "does not exist"
            raise LitgenError(f"{self.name} {problem}.")
        where = f"{file} of {self.name}" if is_split else self.name
        header = read_header(partial(self.store.read_range, file), self.store.size(file), file=file, where=where)
        number = header.metadata.get("split.no", 0)
        count = header.metadata.get("split.count") or 1
        if (number, count) != (self.files.index(file), len(self.files)):
            raise LitgenError(
                f"{where} has split.no {number} and split.count {count}, which its name does not show. The parts of a "
                "split set need the names that llama.cpp gave them, such as model-00001-of-00002.gguf."
            )
        return header

    @cached_property
    def _first_header(self) -> Header:
        return self._read_header(self.files[0])

    @property
    def metadata(self) -> dict[str, Value]:
        return self._first_header.metadata

    @cached_property
    def tensors(self) -> dict[str, TensorInfo]:
        """The tensors of all the files."""
        headers = [self._first_header, *map(self._read_header, self.files[1:])]
        tensors = {name: info for header in headers for name, info in header.tensors.items()}
        num_listed = sum(len(header.tensors) for header in headers)
        if not num_listed == len(tensors) == self.get("split.tensors.count", num_listed):
            raise LitgenError(f"The parts of {self.name} are not all from one split of one model. Fetch them again.")
        return tensors

    def find[T: (bool, int, float, str)](self, key: str, kind: type[T]) -> T | None:
        """Return a single value of the metadata, or None if it is absent."""
        value = self.metadata.get(key)
        if value is None:
            return None
        if kind is float and type(value) is int:
            return kind(value)
        if type(value) is not kind:
            found = "a list" if isinstance(value, Strings | Numbers) else f"{value!r:.40}"
            raise LitgenError(f"{key} in {self.name} is {found}, where litgen needs {_KIND_NAMES[kind]}.")
        return kind(value)

    def get[T: (bool, int, float, str)](self, key: str, default: T) -> T:
        """Return a single value of the same type as its default."""
        value = self.find(key, type(default))
        return default if value is None else value

    def require[T: (bool, int, float, str)](self, key: str, kind: type[T]) -> T:
        value = self.find(key, kind)
        if value is None:
            raise LitgenError(f"{self.name} has no {key} in its metadata.")
        return value

    def strings(self, key: str) -> list[str]:
        """Return a list of strings, which is empty if it is absent."""
        value = self.metadata.get(key, Strings(b"", 0))
        if not isinstance(value, Strings):
            raise LitgenError(f"{key} in {self.name} must be a list of strings.")
        try:
            return value.decode()
        except UnicodeDecodeError as error:
            raise LitgenError(f"{key} in {self.name} has {error.object!r:.40}, which is not UTF-8.") from None

    def numbers(self, key: str) -> list[float]:
        """Return a list of numbers, which is empty if it is absent."""
        value = self.metadata.get(key, Numbers(b"", 0, "f"))
        if not isinstance(value, Numbers):
            raise LitgenError(f"{key} in {self.name} must be a list of numbers.")
        return value.decode()

    def vector(self, name: str) -> list[float]:
        """Read a small float32 tensor that is really a setting, such as rotary factors. It needs no download."""
        info = self.tensors[name]
        if info.ggml_type != "F32" or len(info.shape) != 1:
            raise LitgenError(f"{name} in {self.name} is {info.ggml_type} of shape {info.shape}, not a vector of F32.")
        return list(struct.unpack(f"<{info.shape[0]}f", self.store.read_range(info.file, info.start, info.nbytes)))

    @property
    def architecture(self) -> str:
        return self.require("general.architecture", str)
