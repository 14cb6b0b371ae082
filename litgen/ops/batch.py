"""Where the tokens of one step stand: in their sequences, and in the paged cache."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from litgen.ops.memory import zeros
from litgen.ops.transfer import transfer, upload

PAGE_SIZE = 32  # tokens

Array = TypeVar("Array", np.ndarray, Tensor)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def page_pool(
    pages: int, heads: int, head_size: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Keys and values. A page of keys is stored transposed, which is how attention multiplies by it."""
    return (
        zeros((pages, heads, head_size, PAGE_SIZE), dtype, device),
        zeros((pages, heads, PAGE_SIZE, head_size), dtype, device),
    )


class Heads(NamedTuple):
    """How a block attends."""

    queries: int
    keys: int  # and values
    scale: float
    window: int = 0  # a token sees this many keys, its own included; 0 sees all
    slopes: tuple[float, ...] = ()  # for each query head, what a key's score loses per token of distance
    group: int = 0  # the block's column of the page tables


class Layout(NamedTuple, Generic[Array]):
    """Flat tokens, as int32 arrays. The tokens of a sequence lie together and have consecutive positions."""

    positions: Array  # (N,) -1 marks padding
    tables: Array  # (N,) the entry of `pages` at which the token's sequence begins
    kept: Array  # (K,) the rows that need logits
    pages: Array  # (entries, cache groups) all the sequences' page tables, end to end


def pack(layout: Layout[np.ndarray]) -> np.ndarray:
    """One array, so that one copy takes it to a device. Each part starts on 16 bytes, as Triton would have it."""
    starts = _starts(layout)
    packed = np.empty(starts[-1], np.int32)
    for array, start in zip(layout, starts, strict=False):
        packed[start : start + array.size] = array.ravel()
    return packed


def unpack(packed: Tensor, like: Layout[np.ndarray]) -> Layout[Tensor]:
    views = (packed[start : start + a.size].view(a.shape) for a, start in zip(like, _starts(like), strict=False))
    return Layout(*views)


def _starts(arrays: Sequence[np.ndarray]) -> list[int]:
    return list(accumulate((-(-array.size // 4) * 4 for array in arrays), initial=0))


class Span(NamedTuple):
    """The tokens of one sequence in a step."""

    table: int
    rows: np.ndarray
    start: int  # the position of the first


def spans_of(layout: Layout[np.ndarray]) -> list[Span]:
    live = np.flatnonzero(layout.positions >= 0)
    runs = np.split(live, np.flatnonzero(np.diff(layout.tables[live])) + 1) if len(live) else []
    return [Span(int(layout.tables[rows[0]]), rows, int(layout.positions[rows[0]])) for rows in runs]


@dataclass
class Batch:
    """A layout as one device needs it."""

    layout: Layout[np.ndarray]
    indices: Layout[Tensor]  # the same, on the device
    cos: Tensor = None  # type: ignore[assignment]  # (N, rotary pairs), set by `ops.with_rotary`
    sin: Tensor = None  # type: ignore[assignment]
    cached: bool = True  # if not, every sequence starts at 0 and the blocks' caches stay untouched
    derived: dict[object, object] = field(default_factory=dict, repr=False)  # what one block works out for all

    @classmethod
    def on(cls, device: torch.device, layout: Layout[np.ndarray], *, cached: bool = True) -> "Batch":
        return cls(layout, unpack(upload(pack(layout), device), layout), cached=cached)

    def to(self, device: torch.device) -> "Batch":
        if device == self.cos.device:
            return self
        if not isinstance(copy := self.derived.get(device), Batch):
            copy = self.derived[device] = Batch.on(device, self.layout, cached=self.cached)
            copy.cos, copy.sin = transfer(self.cos, device), transfer(self.sin, device)
        return copy

    @cached_property
    def spans(self) -> list[Span]:
        return spans_of(self.layout)


Forward = Callable[[Tensor, Batch], Tensor]  # a stage's step, made of nothing but `ops` calls


class Bounds(NamedTuple):
    """The largest step that a stage will be given."""

    rows: int
    entries: int  # of page tables
    groups: int = 1

    def blank(self) -> Layout[np.ndarray]:
        shapes = (self.rows, self.rows, self.rows, (self.entries, self.groups))
        return Layout(*(np.zeros(shape, np.int32) for shape in shapes))
