"""One tensor from the parts of it that several ranks saved."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from litgen.checkpoints.files import Rows, StoredTensor, TensorFile


class TensorShard(NamedTuple):
    """A part of a tensor, and its place in the whole. Shards may overlap."""

    read: Callable[[slice], Tensor]  # by the shard's own row numbers
    rows: np.ndarray  # the rows of the whole that it holds, ascending
    columns: np.ndarray | None = None  # likewise; None is all of them


def read_merged_rows(shards: Sequence[TensorShard], which: slice, row_shape: Sequence[int]) -> Tensor:
    """Assemble a range of the whole tensor's rows from the shards that hold them."""
    shape = (which.stop - which.start, *row_shape)
    merged = None
    for shard in shards:
        first, end = np.searchsorted(shard.rows, [which.start, which.stop]).tolist()
        if first == end:
            continue
        values = shard.read(slice(first, end))
        if values.shape == shape:  # one shard has it all
            return values
        if merged is None:
            merged = values.new_empty(shape)
        rows = torch.from_numpy(shard.rows[first:end] - which.start)
        if shard.columns is None:
            merged[rows] = values
        else:
            merged[rows[:, None], torch.from_numpy(shard.columns)] = values
    assert merged is not None
    return merged


class _MergedFile(TensorFile):
    """Presents the shards of one tensor as a file that holds it whole."""

    def __init__(self, sources: Sequence[StoredTensor], shards: Sequence[TensorShard], shape: tuple[int, ...]) -> None:
        super().__init__(sources[0].file.path)
        self._sources = sources
        self._shards = shards
        self._shape = shape

    def rows(self, name: str, which: Rows) -> Tensor:
        if not isinstance(which, slice):
            which = slice(0, self._shape[0])
        return read_merged_rows(self._shards, which, self._shape[1:])

    def close(self) -> None:
        for source in self._sources:
            source.file.close()


def merge_shards(
    sources: Sequence[StoredTensor], shards: Sequence[TensorShard], shape: tuple[int, ...]
) -> StoredTensor:
    """Return the whole tensor, which is assembled as it is read. `sources` are the tensors that the shards read."""
    return StoredTensor(sources[0].name, shape, sources[0].dtype, _MergedFile(sources, shards, shape))
