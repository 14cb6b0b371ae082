"""Where the tokens of one step stand: in their sequences, and in the paged cache."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from litgen.ops.memory import zeros
from litgen.ops.transfer import transfer, upload

PAGE_SIZE = 32  # tokens
MOST_KEY_SIZE, MOST_TAPS = 256, 8  # of a recurrence
SPAN, READ, WRITE = range(3)  # the columns of `Layout.states`

Array = TypeVar("Array", np.ndarray, Tensor)
Shape = tuple[int, ...]
Integers = Sequence[int] | np.ndarray


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)


def page_shapes(num_kv_heads: int, head_size: int) -> tuple[Shape, Shape]:
    """Return the shapes of a page of keys and one of values. Keys are transposed, which is how attention reads them."""
    return (num_kv_heads, head_size, PAGE_SIZE), (num_kv_heads, PAGE_SIZE, head_size)


def page_pool(
    pages: int, heads: int, head_size: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Allocate keys and values for a call that has no cache."""
    keys, values = page_shapes(heads, head_size)
    return zeros((pages, *keys), dtype, device), zeros((pages, *values), dtype, device)


class AttentionSpec(NamedTuple):
    """How a block attends."""

    queries: int
    keys: int  # and values
    scale: float
    window: int = 0  # a token sees this many keys, its own included; 0 sees all
    slopes: tuple[float, ...] = ()  # for each query head, what a key's score loses per token of distance
    group: int = 0  # the block's column of the page tables


class GatedDeltaSpec(NamedTuple):
    """The shape of a recurrent block."""

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    taps: int  # of the convolution

    @property
    def channels(self) -> int:
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size


def state_shapes(spec: GatedDeltaSpec) -> tuple[Shape, Shape]:
    """Return the shapes of the convolution's last inputs, each at its position modulo the taps, and of the state."""
    return (1, spec.taps, spec.channels), (spec.value_heads, spec.key_size, spec.value_size)


def state_pool(slots: int, shape: GatedDeltaSpec, device: torch.device) -> tuple[Tensor, Tensor]:
    """Allocate recurrent states for a call that has no cache."""
    window, state = state_shapes(shape)
    return zeros((slots, *window), torch.float32, device), zeros((slots, *state), torch.float32, device)


class AttentionMetadata(NamedTuple, Generic[Array]):
    """Describes N flat tokens, as int32 arrays. A sequence's tokens lie together and have consecutive positions."""

    positions: Array  # (N,) -1 marks padding
    page_table_offsets: Array  # (N,) the entry of `page_tables` at which the token's sequence begins
    rope_indices: Array  # (N,) rows of the rotary tables
    # (N, 3) For recurrent blocks: in a sequence's first row, how many rows it spans (else 0) and the slot of its state
    # (-1 for none yet); and in any row, a slot to write the state to, or -1.
    states: Array
    lora_ids: Array  # (N,) each token's adapter; 0 for none
    logits_indices: Array  # (K,) the rows that need logits
    logits_lora_ids: Array  # (K,)
    page_tables: Array  # (entries, cache groups) all the sequences' page tables, end to end


def build_metadata(
    positions: Integers,
    page_table_offsets: Integers,
    page_tables: ArrayLike,
    logits_indices: ArrayLike | None = None,
    rope_indices: ArrayLike | None = None,
    states: ArrayLike | None = None,
    lora_ids: ArrayLike | None = None,
) -> AttentionMetadata[np.ndarray]:
    """Build it from lists or arrays. By default a row gets logits, turns by its position, and has no state or LoRA."""
    num_tokens = len(positions)

    def array(values: ArrayLike | None, default: ArrayLike = ()) -> np.ndarray:
        return np.array(default if values is None else values, np.int32, order="C")

    rows = array(logits_indices, range(num_tokens))
    loras = array(lora_ids, [0] * num_tokens)
    return AttentionMetadata(
        positions=array(positions),
        page_table_offsets=array(page_table_offsets),
        rope_indices=array(rope_indices, positions),
        states=array(states, np.zeros((num_tokens, 3))),
        lora_ids=loras,
        logits_indices=rows,
        logits_lora_ids=loras[rows],
        page_tables=array(page_tables),
    )


def pack(layout: AttentionMetadata[np.ndarray]) -> np.ndarray:
    """One array, so that one copy takes it to a device. Each part starts on 16 bytes, as Triton would have it."""
    starts = _starts(shapes_of(layout))
    packed = np.zeros(starts[-1], np.int32)
    for array, start in zip(layout, starts, strict=False):
        packed[start : start + array.size] = array.ravel()
    return packed


def shapes_of(layout: AttentionMetadata[np.ndarray]) -> list[tuple[int, ...]]:
    return [array.shape for array in layout]


def unpack(packed: Tensor, shapes: Sequence[Sequence[int]]) -> AttentionMetadata[Tensor]:
    places = zip(shapes, _starts(shapes), strict=False)
    return AttentionMetadata(*(packed[start : start + math.prod(shape)].view(*shape) for shape, start in places))


def _starts(shapes: Sequence[Sequence[int]]) -> list[int]:
    return list(accumulate((-(-math.prod(shape) // 4) * 4 for shape in shapes), initial=0))


class Span(NamedTuple):
    """The tokens of one sequence in a step."""

    table: int
    rows: np.ndarray
    start: int  # the position of the first


def spans_of(layout: AttentionMetadata[np.ndarray]) -> list[Span]:
    live = np.flatnonzero(layout.positions >= 0)
    runs = np.split(live, np.flatnonzero(np.diff(layout.page_table_offsets[live])) + 1) if len(live) else []
    return [Span(int(layout.page_table_offsets[rows[0]]), rows, int(layout.positions[rows[0]])) for rows in runs]


@dataclass
class ForwardBatch:
    """A layout as one device needs it."""

    metadata: AttentionMetadata[np.ndarray]
    device_metadata: AttentionMetadata[Tensor]  # the same, on the device
    cos: Tensor = None  # type: ignore[assignment]  # (N, rotary pairs), set by `ops.with_rotary`
    sin: Tensor = None  # type: ignore[assignment]
    local: "ForwardBatch | None" = None  # the same with the rotary rows of sliding blocks, if they have their own
    use_cache: bool = True  # if not, every sequence starts at 0 and the blocks' caches stay untouched
    has_lora: bool = False  # whether the layout's adapters are applied
    derived: dict[object, object] = field(default_factory=dict, repr=False)  # what one block works out for all

    @classmethod
    def on(
        cls, device: torch.device, layout: AttentionMetadata[np.ndarray], *, use_cache: bool = True
    ) -> "ForwardBatch":
        return cls(layout, unpack(upload(pack(layout), device), shapes_of(layout)), use_cache=use_cache)

    def to(self, device: torch.device) -> "ForwardBatch":
        if device == self.cos.device:
            return self
        if not isinstance(copy := self.derived.get(device), ForwardBatch):
            copy = self.derived[device] = ForwardBatch.on(device, self.metadata, use_cache=self.use_cache)
            copy.has_lora = self.has_lora
            rows = [self.cos, self.sin, *([self.local.cos, self.local.sin] if self.local else [])]
            copy.set_rotary([transfer(tensor, device) for tensor in rows])
        return copy

    def set_rotary(self, rows: Sequence[Tensor]) -> None:
        self.cos, self.sin, *local = rows
        if local:
            self.local = ForwardBatch(self.metadata, self.device_metadata, local[0], local[1], use_cache=self.use_cache)

    def lora_ids(self, *, logits_only: bool = False) -> Tensor | None:
        """The adapter of each row, or of each that is kept."""
        return (
            None
            if not self.has_lora
            else self.device_metadata.logits_lora_ids
            if logits_only
            else self.device_metadata.lora_ids
        )

    @cached_property
    def spans(self) -> list[Span]:
        return spans_of(self.metadata)


Forward = Callable[[Tensor, ForwardBatch], Tensor]  # a stage's step, made of nothing but `ops` calls


class MaxBatchShape(NamedTuple):
    """The largest step that a stage will be given."""

    num_tokens: int
    num_page_entries: int
    num_cache_groups: int = 1

    def blank(self) -> AttentionMetadata[np.ndarray]:
        rows = np.zeros(self.num_tokens)
        return build_metadata(rows, rows, np.zeros((self.num_page_entries, self.num_cache_groups)))
