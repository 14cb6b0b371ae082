"""Read a GGUF file's tensors a range of rows at a time, as floats or as `QuantizedRows`."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from litgen.checkpoints.files import Rows, StoredTensor, TensorFile, WeightsPath
from litgen.checkpoints.ggml_types import GGML_TYPES
from litgen.checkpoints.quantised import StoredQuantized
from litgen.checkpoints.weight_names import format_names
from litgen.errors import LitgenError
from litgen.ops.packed import RUN, QuantizedRows, dequantise_rows
from litgen.source.gguf.header import TensorInfo
from litgen.source.gguf.model import GgufModel
from litgen.source.stores import Folder, reading

FLOAT_TYPES = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# What a model with quantised weights runs in. Its small tensors are always float32, so they show nothing of that.
PACKED_DTYPE = torch.bfloat16
_WINDOW_BYTES = 128 << 20  # what one read of a remote file fetches, within a tensor


class GgufFile:
    """One file's bytes. Nothing is mapped, so what has been read takes no memory. It is fetched on the first read."""

    def __init__(self, store: Folder, file: str) -> None:
        self.path: WeightsPath = store.to_read([file])[0] if store.is_cached(file) else store.folder / file
        self._fetch = lambda: store.to_read([file])
        self._window_start = 0
        self._window = torch.empty(0, dtype=torch.uint8, device="cpu")

    def read(self, start: int, count: int, *, tensor_end: int) -> Tensor:
        if isinstance(self.path, Path):
            return self._read_local(self.path, start, count)
        if not self._window_start <= start <= self._window_start + len(self._window) - count:
            size = min(max(count, _WINDOW_BYTES), tensor_end - start)
            self._window = torch.empty(size, dtype=torch.uint8, device="cpu")
            self._window_start = start
            self.path.read_at(start, self._window.numpy().data)
        return self._window[start - self._window_start :][:count]

    def _read_local(self, path: Path, start: int, count: int) -> Tensor:
        self._fetch()
        data = torch.empty(count, dtype=torch.uint8, device="cpu")
        with reading(path), path.open("rb") as file:
            file.seek(start)
            if file.readinto(data.numpy().data) != count:
                raise LitgenError(f"{path} became shorter while it was being read.")
        return data

    def close(self) -> None:
        self._window = self._window.new_empty(0)


@dataclass(frozen=True)
class GgufTensor:
    """A view of a stored tensor. A stack of matrices counts as one tall matrix, and a vector as a column."""

    name: str
    info: TensorInfo
    file: GgufFile
    shape: tuple[int, ...]
    rows: np.ndarray | None = None  # the stored row that each of its rows is
    columns: np.ndarray | None = None  # likewise
    change: Callable[[Tensor], Tensor] | None = None  # applied to each value, in float32

    def _check_size(self, dimension: int, size: int) -> None:
        if self.shape[dimension] != size:
            what = "columns" if dimension else "rows"
            raise LitgenError(
                f"{self.name} in {self.file.path} has shape {self.info.shape}, but the config needs {size} {what}."
            )

    def take(self, rows: np.ndarray, *, out_of: int | None = None) -> "GgufTensor":
        """Select or reorder rows. It must have `out_of` rows, by default as many as are taken."""
        self._check_size(0, out_of or len(rows))
        return replace(self, rows=rows if self.rows is None else self.rows[rows], shape=(len(rows), *self.shape[1:]))

    def split(self, sizes: list[int]) -> list["GgufTensor"]:
        """Divide its rows into runs of these sizes."""
        runs = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
        return [self.take(rows, out_of=sum(sizes)) for rows in runs]

    def reorder_columns(self, columns: np.ndarray) -> "GgufTensor":
        self._check_size(-1, len(columns))
        return replace(self, columns=columns)

    def read_bytes(self, which: slice) -> Tensor:
        """Read rows as they are stored, as a `(rows, bytes in a row)` tensor."""
        info = self.info
        row_bytes = info.nbytes * math.prod(self.shape[1:]) // math.prod(info.shape)
        wanted = np.arange(*which.indices(self.shape[0])) if self.rows is None else self.rows[which]
        first = int(wanted.min())
        num_rows = int(wanted.max()) + 1 - first
        data = self.file.read(info.start + first * row_bytes, num_rows * row_bytes, tensor_end=info.start + info.nbytes)
        span = data.view(num_rows, row_bytes)
        if (np.diff(wanted) == 1).all():
            return span
        return span.index_select(0, torch.from_numpy(wanted - first))

    def read_floats(self, which: slice) -> Tensor:
        data = self.read_bytes(which)
        if self.info.ggml_type in FLOAT_TYPES:
            values = data.view(FLOAT_TYPES[self.info.ggml_type])
        else:
            ggml_type = GGML_TYPES[self.info.ggml_type]
            values = dequantise_rows(ggml_type.rows(data), ggml_type.quant_config)
        values = values.reshape(-1, *self.shape[1:])
        if self.columns is not None:
            values = values[:, torch.from_numpy(self.columns)]
        return values if self.change is None else self.change(values.float())

    def as_stored(self) -> StoredTensor | StoredQuantized:
        """Present it as the loader reads any checkpoint's. A quantised matrix stays quantised."""
        file = FloatsFile(self)
        ggml_type = GGML_TYPES.get(self.info.ggml_type)
        if ggml_type is None or self.change is not None or self._run_length() % RUN:
            dtype = FLOAT_TYPES.get(self.info.ggml_type, torch.float32) if self.change is None else torch.float32
            return StoredTensor(self.name, self.shape, dtype, file)
        # Columns that move in parts of a block make smaller groups, which repeat its scales.
        stored_config = ggml_type.quant_config
        config = stored_config._replace(group=math.gcd(stored_config.group, self._run_length()))

        def read(which: slice) -> QuantizedRows:
            rows = ggml_type.rows(self.read_bytes(which))
            return rows if self.columns is None else rows.take_columns(self.columns, stored_config, config.group)

        return StoredQuantized(self.name, self.shape, file, config, order=None, rows=read, dtype=PACKED_DTYPE)

    def _run_length(self) -> int:
        """Return how many columns stay together, at the least."""
        if self.columns is None:
            return self.shape[-1]
        run_starts = np.flatnonzero(np.diff(self.columns) != 1) + 1
        return math.gcd(len(self.columns), *run_starts.tolist())


class FloatsFile(TensorFile):
    """Presents one tensor as a file that holds it in floats."""

    def __init__(self, tensor: GgufTensor) -> None:
        super().__init__(tensor.file.path)
        self._tensor = tensor

    def rows(self, name: str, which: Rows) -> Tensor:
        return self._tensor.read_floats(which if isinstance(which, slice) else slice(None))

    def close(self) -> None:
        self._tensor.file.close()


def is_quantised(model: GgufModel) -> bool:
    return any(info.ggml_type not in FLOAT_TYPES for info in model.tensors.values())


def _check_types(tensors: dict[str, TensorInfo], where: str) -> None:
    refused = defaultdict(list)
    for name, info in tensors.items():
        is_packable = info.ggml_type in GGML_TYPES and len(info.shape) > 1
        if not is_packable and info.ggml_type not in FLOAT_TYPES:
            refused[info.ggml_type].append(name)
    if refused:
        found = "; ".join(f"{ggml_type} ({format_names(names)})" for ggml_type, names in refused.items())
        raise LitgenError(
            f"{where} has tensors of a type that is not supported: {found}. "
            f"litgen reads {', '.join(FLOAT_TYPES)}, and matrices in {', '.join(GGML_TYPES)}. Choose another variant."
        )


def open_tensors(model: GgufModel, is_used: Callable[[str], bool]) -> dict[str, GgufTensor]:
    """Return those of a model's tensors that are used, by their stored names. None is fetched or read."""
    used = {name: info for name, info in model.tensors.items() if is_used(name)}
    _check_types(used, model.name)
    files = {file: GgufFile(model.store, file) for file in model.files}
    tensors = {}
    for name, info in used.items():
        shape = info.shape if len(info.shape) == 1 else (math.prod(info.shape[:-1]), info.shape[-1])
        tensors[name] = GgufTensor(name, info, files[info.file], shape)
    return tensors
