"""One tensor from the parts of it that several ranks saved."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from litgen.checkpoints.files import StoredTensor, TensorFile


class TensorShard(NamedTuple):
    read: Callable[[slice], Tensor]  # its own rows
    rows: np.ndarray  # ascending: where they go. Patches may overlap
    columns: np.ndarray | None = None


def stitch(patches: Sequence[TensorShard], which: slice, width: Sequence[int]) -> Tensor:
    out = None
    for patch in patches:
        first, end = np.searchsorted(patch.rows, [which.start, which.stop]).tolist()
        if first == end:
            continue
        values = patch.read(slice(first, end))
        if values.shape == (which.stop - which.start, *width):
            return values
        out = values.new_empty(which.stop - which.start, *width) if out is None else out
        rows = torch.from_numpy(patch.rows[first:end] - which.start)
        out[rows if patch.columns is None else (rows[:, None], torch.from_numpy(patch.columns))] = values
    assert out is not None
    return out


class _Stitched(TensorFile):
    def __init__(self, sources: Sequence[StoredTensor], patches: Sequence[TensorShard], shape: tuple[int, ...]) -> None:
        super().__init__(sources[0].file.path, float("inf"))
        self._sources, self._patches, self._shape = sources, patches, shape

    def rows(self, name: str, which: Any) -> Tensor:
        return stitch(self._patches, slice(0, self._shape[0]) if which is ... else which, self._shape[1:])

    def close(self) -> None:
        for source in self._sources:
            source.file.close()


def stitched(sources: Sequence[StoredTensor], patches: Sequence[TensorShard], shape: tuple[int, ...]) -> StoredTensor:
    return StoredTensor(sources[0].name, shape, sources[0].dtype, _Stitched(sources, patches, shape))
