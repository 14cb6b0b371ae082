"""Where the tokens of one step stand: in their sequences, and in the paged cache."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from litgen.ops.memory import zeros
from litgen.ops.transfer import transfer, upload

PAGE_SIZE = 32  # tokens
MOST_KEY_SIZE, MOST_TAPS = 256, 8  # of a recurrence
SPAN, READ, WRITE = range(3)  # the columns of `Layout.states`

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


class Recurrence(NamedTuple):
    """The shape of a recurrent block."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # of the convolution

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size


def state_pool(slots: int, shape: Recurrence, device: torch.device) -> tuple[Tensor, Tensor]:
    """The convolution's last inputs, each at its position modulo the taps, and each head's state."""
    return (
        zeros((slots, 1, shape.taps, shape.channels), torch.float32, device),
        zeros((slots, shape.value_heads, shape.key_size, shape.value_size), torch.float32, device),
    )


class Layout(NamedTuple, Generic[Array]):
    """Flat tokens, as int32 arrays. The tokens of a sequence lie together and have consecutive positions."""

    positions: Array  # (N,) -1 marks padding
    tables: Array  # (N,) the entry of `pages` at which the token's sequence begins
    angles: Array  # (N,) rows of the rotary tables
    # (N, 3) For recurrent blocks: in a sequence's first row, how many rows it spans (else 0) and the slot of its state
    # (-1 for none yet); and in any row, a slot to write the state to, or -1.
    states: Array
    adapters: Array  # (N,) the slot of each token's adapter; 0 for none
    kept: Array  # (K,) the rows that need logits
    kept_adapters: Array  # (K,)
    pages: Array  # (entries, cache groups) all the sequences' page tables, end to end


def lay_out(
    positions: Any,
    tables: Any,
    pages: Any,
    kept: Any = None,
    angles: Any = None,
    states: Any = None,
    adapters: Any = None,
) -> Layout[np.ndarray]:
    """From lists or arrays. By default a row is kept, turns by its position, and has no state or adapter."""
    rows = len(positions)

    def array(values: Any, otherwise: Any = None) -> np.ndarray:
        return np.array(otherwise if values is None else values, np.int32, order="C")

    kept, adapters = array(kept, range(rows)), array(adapters, [0] * rows)
    by_row = array(positions), array(tables), array(angles, positions), array(states, np.zeros((rows, 3)))
    return Layout(*by_row, adapters, kept, adapters[kept], array(pages))


def pack(layout: Layout[np.ndarray]) -> np.ndarray:
    """One array, so that one copy takes it to a device. Each part starts on 16 bytes, as Triton would have it."""
    starts = _starts(shapes_of(layout))
    packed = np.zeros(starts[-1], np.int32)
    for array, start in zip(layout, starts, strict=False):
        packed[start : start + array.size] = array.ravel()
    return packed


def shapes_of(layout: Layout[np.ndarray]) -> list[tuple[int, ...]]:
    return [array.shape for array in layout]


def unpack(packed: Tensor, shapes: Sequence[Sequence[int]]) -> Layout[Tensor]:
    places = zip(shapes, _starts(shapes), strict=False)
    return Layout(*(packed[start : start + math.prod(shape)].view(*shape) for shape, start in places))


def _starts(shapes: Sequence[Sequence[int]]) -> list[int]:
    return list(accumulate((-(-math.prod(shape) // 4) * 4 for shape in shapes), initial=0))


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
    local: "Batch | None" = None  # the same with the rotary rows of sliding blocks, if they have their own
    cached: bool = True  # if not, every sequence starts at 0 and the blocks' caches stay untouched
    adapted: bool = False  # whether the layout's adapters are applied
    derived: dict[object, object] = field(default_factory=dict, repr=False)  # what one block works out for all

    @classmethod
    def on(cls, device: torch.device, layout: Layout[np.ndarray], *, cached: bool = True) -> "Batch":
        return cls(layout, unpack(upload(pack(layout), device), shapes_of(layout)), cached=cached)

    def to(self, device: torch.device) -> "Batch":
        if device == self.cos.device:
            return self
        if not isinstance(copy := self.derived.get(device), Batch):
            copy = self.derived[device] = Batch.on(device, self.layout, cached=self.cached)
            copy.adapted = self.adapted
            rows = [self.cos, self.sin, *([self.local.cos, self.local.sin] if self.local else [])]
            copy.set_rotary([transfer(tensor, device) for tensor in rows])
        return copy

    def set_rotary(self, rows: Sequence[Tensor]) -> None:
        self.cos, self.sin, *local = rows
        if local:
            self.local = Batch(self.layout, self.indices, local[0], local[1], cached=self.cached)

    def slots(self, *, kept: bool = False) -> Tensor | None:
        """The adapter of each row, or of each that is kept."""
        return None if not self.adapted else self.indices.kept_adapters if kept else self.indices.adapters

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
        rows = np.zeros(self.rows)
        return lay_out(rows, rows, np.zeros((self.entries, self.groups)))
