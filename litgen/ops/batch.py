"""The metadata of one step: where each token stands in its sequence and in the paged cache."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from litgen.ops.memory import zeros
from litgen.ops.transfer import transfer, upload

PAGE_SIZE = 32  # tokens
WORD_BYTES = 4  # of a step in a quantised cache, and of the integers that are multiplied together
MAX_KEY_SIZE = 256  # the largest key head that the recurrent kernels take
MAX_CONV_KERNEL_SIZE = 8  # and the longest convolution
SPAN, READ, WRITE = range(3)  # the columns of `AttentionMetadata.states`

Shape = tuple[int, ...]
Integers = Sequence[int] | np.ndarray


def pages_for(num_tokens: int) -> int:
    """Return how many pages hold this many tokens."""
    return (num_tokens + PAGE_SIZE - 1) // PAGE_SIZE


def page_shapes(num_kv_heads: int, head_size: int, dtype: torch.dtype) -> tuple[Shape, Shape]:
    """Return the shapes of a page of keys and one of values. Keys are transposed, which is how attention reads them.

    Pages of integers also hold a step for each token and head, as `quantized_kv` lays them out.
    """
    if not dtype.is_floating_point:
        shape = (num_kv_heads, PAGE_SIZE * (head_size + WORD_BYTES // dtype.itemsize))
        return shape, shape
    return (num_kv_heads, head_size, PAGE_SIZE), (num_kv_heads, PAGE_SIZE, head_size)


def page_pool(
    num_pages: int, num_kv_heads: int, head_size: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Allocate keys and values for a call that has no cache."""
    keys, values = page_shapes(num_kv_heads, head_size, dtype)
    return zeros((num_pages, *keys), dtype, device), zeros((num_pages, *values), dtype, device)


class AttentionSpec(NamedTuple):
    """How a block attends."""

    num_heads: int  # query heads
    num_kv_heads: int
    scale: float
    window: int = 0  # a token sees this many keys, its own included; 0 sees all
    slopes: tuple[float, ...] = ()  # for each query head, what a key's score loses per token of distance
    cache_group: int = 0  # the block's column of the page tables
    cache_dtype: torch.dtype = torch.float32  # of the block's cache, so that a call without it can round alike


class LatentSpec(NamedTuple):
    """How a block attends to a cache of latents. The tensors' shapes give the other sizes."""

    num_heads: int
    scale: float
    interleaved: bool  # rotary pairs are neighbours, and not half the rotary size apart


def latent_page_shapes(rotary_size: int, latent_size: int) -> tuple[Shape, Shape]:
    """Return the shapes of a page of rotary keys and one of latents, which lie as one head's keys and values do."""
    return (1, rotary_size, PAGE_SIZE), (1, PAGE_SIZE, latent_size)


def latent_pool(
    num_pages: int, rotary_size: int, latent_size: int, dtype: torch.dtype, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Allocate rotary keys and latents for a call that has no cache."""
    keys, latents = latent_page_shapes(rotary_size, latent_size)
    return zeros((num_pages, *keys), dtype, device), zeros((num_pages, *latents), dtype, device)


class GatedDeltaSpec(NamedTuple):
    """The shape of a recurrent block."""

    num_key_heads: int
    num_value_heads: int
    key_size: int
    value_size: int
    conv_kernel_size: int

    @property
    def channels(self) -> int:
        """The width of a token's queries, keys and values together, which the convolution covers."""
        return 2 * self.num_key_heads * self.key_size + self.num_value_heads * self.value_size


def state_shapes(spec: GatedDeltaSpec) -> tuple[Shape, Shape]:
    """Return the shapes of the convolution's last inputs, each at its position modulo its size, and of the state."""
    return (1, spec.conv_kernel_size, spec.channels), (spec.num_value_heads, spec.key_size, spec.value_size)


def state_pool(num_slots: int, spec: GatedDeltaSpec, device: torch.device) -> tuple[Tensor, Tensor]:
    """Allocate recurrent states for a call that has no cache."""
    window, state = state_shapes(spec)
    return zeros((num_slots, *window), torch.float32, device), zeros((num_slots, *state), torch.float32, device)


class AttentionMetadata[Array: (np.ndarray, Tensor)](NamedTuple):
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
    """Build a step's metadata. By default a row gets logits, is rotated by its position, and has no state or LoRA."""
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


def pack(metadata: AttentionMetadata[np.ndarray]) -> np.ndarray:
    """Join the metadata's arrays, so that one copy takes them to a device."""
    offsets = _offsets(shapes_of(metadata))
    packed = np.zeros(offsets[-1], np.int32)
    for array, start in zip(metadata, offsets, strict=False):
        packed[start : start + array.size] = array.ravel()
    return packed


def shapes_of(metadata: AttentionMetadata[np.ndarray]) -> list[Shape]:
    return [array.shape for array in metadata]


def unpack(packed: Tensor, shapes: Sequence[Sequence[int]]) -> AttentionMetadata[Tensor]:
    """Undo `pack`, as views of `packed`."""
    views = []
    for shape, start in zip(shapes, _offsets(shapes), strict=False):
        views.append(packed[start : start + math.prod(shape)].view(*shape))
    return AttentionMetadata(*views)


def _offsets(shapes: Sequence[Sequence[int]]) -> list[int]:
    """Return where each packed array starts, and then the total size. Triton wants each aligned to 16 bytes."""
    padded_sizes = [(math.prod(shape) + 3) // 4 * 4 for shape in shapes]
    return list(accumulate(padded_sizes, initial=0))


class Span(NamedTuple):
    """The tokens of one sequence in a step."""

    table: int  # where its page table begins
    rows: np.ndarray
    start: int  # the position of the first


def spans_of(metadata: AttentionMetadata[np.ndarray]) -> list[Span]:
    """Group a step's rows by sequence, leaving out the padding."""
    live_rows = np.flatnonzero(metadata.positions >= 0)
    if not len(live_rows):
        return []
    boundaries = np.flatnonzero(np.diff(metadata.page_table_offsets[live_rows])) + 1
    return [
        Span(table=int(metadata.page_table_offsets[rows[0]]), rows=rows, start=int(metadata.positions[rows[0]]))
        for rows in np.split(live_rows, boundaries)
    ]


@dataclass
class ForwardBatch:
    """What the layers on one device need to know about a step, besides its hidden states."""

    metadata: AttentionMetadata[np.ndarray]
    device_metadata: AttentionMetadata[Tensor]  # the same, on the device
    cos: Tensor = None  # type: ignore[assignment]  # (N, rotary pairs), set by `ops.with_rotary`
    sin: Tensor = None  # type: ignore[assignment]
    local: "ForwardBatch | None" = None  # the same with the rotary rows of sliding blocks, if they have their own
    use_cache: bool = True  # if not, every sequence starts at 0 and the blocks' caches stay untouched
    has_lora: bool = False  # whether the metadata's adapters are applied
    derived: dict[object, object] = field(default_factory=dict, repr=False)  # what one block works out for all
    carried: dict[str, Tensor] = field(default_factory=dict, repr=False)  # see `model/carried.py`

    @classmethod
    def on(
        cls, device: torch.device, metadata: AttentionMetadata[np.ndarray], *, use_cache: bool = True
    ) -> "ForwardBatch":
        """Upload a step's metadata to a device."""
        device_metadata = unpack(upload(pack(metadata), device), shapes_of(metadata))
        return cls(metadata, device_metadata, use_cache=use_cache)

    def to(self, device: torch.device) -> "ForwardBatch":
        """Return this batch on another device, copying it there only once."""
        if device == self.cos.device:
            return self
        cached = self.derived.get(device)
        if isinstance(cached, ForwardBatch):
            return cached
        rotary = [self.cos, self.sin]
        if self.local is not None:
            rotary += [self.local.cos, self.local.sin]
        copy = ForwardBatch.on(device, self.metadata, use_cache=self.use_cache)
        copy.has_lora = self.has_lora
        copy.carried = self.carried
        copy.set_rotary([transfer(tensor, device) for tensor in rotary])
        self.derived[device] = copy
        return copy

    def set_rotary(self, rows: Sequence[Tensor]) -> None:
        """Take the tokens' cosines and sines, followed by those of sliding blocks if they have their own."""
        self.cos, self.sin, *local = rows
        if local:
            cos, sin = local
            self.local = ForwardBatch(self.metadata, self.device_metadata, cos, sin, use_cache=self.use_cache)

    def lora_ids(self, *, logits_only: bool = False) -> Tensor | None:
        """Return the adapter of each row, or of each row that needs logits. `None` means that no row has one."""
        if not self.has_lora:
            return None
        if logits_only:
            return self.device_metadata.logits_lora_ids
        return self.device_metadata.lora_ids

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
        """Return metadata of this size, to serve as a runner's fixed buffers."""
        rows = np.zeros(self.num_tokens)
        return build_metadata(rows, rows, np.zeros((self.num_page_entries, self.num_cache_groups)))
