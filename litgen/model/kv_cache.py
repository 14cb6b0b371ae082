"""What each kind of layer keeps between tokens.

A layer describes its cache with a `KVCacheSpec`. The model allocates by it, the planner counts bytes by it, and the
engine picks a manager by it, so a new kind of cache is a new spec here and a manager in `engine/kv_cache_manager.py`.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import torch
from torch import Tensor, nn

from litgen.ops.batch import GatedDeltaSpec, Shape, latent_page_shapes, page_shapes, pages_for, state_shapes
from litgen.ops.memory import compute_dtype, zeros
from litgen.ops.quantized_kv import cache_dtype

_TOKENS_PER_STATE = 1024  # each time that the pool has room for so many more tokens, one more sequence gets a state


class KVCache(nn.Module):
    """One layer's pool: pages of keys and values, or slots of a convolution's inputs and a recurrent state."""

    k: Tensor
    v: Tensor

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__()
        self.register_buffer("k", keys, persistent=False)
        self.register_buffer("v", values, persistent=False)


@dataclass(frozen=True, kw_only=True)
class CacheCapacity:
    """How much an engine's cache is to hold: one whole context, and spare pages that make room for more sequences."""

    max_seq_length: int
    num_spare_pages: int
    min_sequences: int
    max_sequences: int
    max_batch_tokens: int

    @property
    def num_pages(self) -> int:
        return pages_for(self.max_seq_length) + self.num_spare_pages

    def num_sequences(self, tokens_each: int) -> int:
        """Count the sequences to provide for, if the spare pages were shared among sequences of this length."""
        num_extra = self.num_spare_pages // pages_for(min(self.max_seq_length, tokens_each))
        return min(self.max_sequences, self.min_sequences + num_extra)


class KVCacheSpec(ABC):
    """Describes one layer's cache. A page is the unit of allocation: 32 tokens, or one sequence's state."""

    group: ClassVar[str]  # layers of one group share a page table and an allocator
    page_table_column: ClassVar[int] = 0
    can_rewind: ClassVar[bool] = True  # whether a sequence can continue from an earlier position
    is_shared: bool = False  # all such layers of a group keep the same values, so one stage needs only one copy

    @abstractmethod
    def dtype(self, device: torch.device, weights: torch.dtype) -> torch.dtype:
        """Return the dtype of the buffers, for a layer whose weights have this device and dtype."""

    @abstractmethod
    def buffer_shapes(self, dtype: torch.dtype) -> tuple[Shape, Shape]:
        """Return the shape of one page in each of the layer's two buffers."""

    @abstractmethod
    def num_pages(self, capacity: CacheCapacity) -> int:
        """Count the pages that an engine needs."""

    def num_static_pages(self, batch_size: int, max_seq_length: int) -> int:
        """Count the pages for `model(token_ids, input_pos)`, in which a call may go back to any position."""
        return batch_size * pages_for(max_seq_length)

    def page_bytes(self, device: torch.device, weights: torch.dtype) -> int:
        dtype = self.dtype(device, weights)
        return sum(map(math.prod, self.buffer_shapes(dtype))) * dtype.itemsize

    def allocate(self, num_pages: int, device: torch.device, weights: torch.dtype) -> KVCache:
        dtype = self.dtype(device, weights)
        return KVCache(*(zeros((num_pages, *shape), dtype, device) for shape in self.buffer_shapes(dtype)))


@dataclass(frozen=True)
class FullAttentionSpec(KVCacheSpec):
    """Keeps every key and value."""

    group: ClassVar[str] = "full"

    num_kv_heads: int
    head_size: int
    is_shared: bool = field(default=False, kw_only=True, compare=False)

    def dtype(self, device: torch.device, weights: torch.dtype) -> torch.dtype:
        return cache_dtype(device, weights, self.head_size)

    def buffer_shapes(self, dtype: torch.dtype) -> tuple[Shape, Shape]:
        return page_shapes(self.num_kv_heads, self.head_size, dtype)

    def num_pages(self, capacity: CacheCapacity) -> int:
        return capacity.num_pages


@dataclass(frozen=True)
class LatentAttentionSpec(FullAttentionSpec):
    """Keeps each token's rotary key, and its latent as one head."""

    rotary_size: int

    def dtype(self, device: torch.device, weights: torch.dtype) -> torch.dtype:
        return compute_dtype(device, weights)

    def buffer_shapes(self, dtype: torch.dtype) -> tuple[Shape, Shape]:
        return latent_page_shapes(self.rotary_size, self.head_size)


@dataclass(frozen=True)
class SlidingWindowSpec(FullAttentionSpec):
    """Keeps the keys and values of the last `window` tokens."""

    group: ClassVar[str] = "sliding"
    page_table_column: ClassVar[int] = 1

    window: int

    def max_pages_held(self, max_length: int) -> int:
        """Count the most pages that a sequence holds, besides those for the tokens of a step."""
        return min(pages_for(self.window) + 3, pages_for(max_length))

    def num_pages(self, capacity: CacheCapacity) -> int:
        windows = capacity.num_sequences(self.window) * self.max_pages_held(capacity.max_seq_length)
        return windows + pages_for(capacity.max_batch_tokens)


@dataclass(frozen=True)
class RecurrentStateSpec(KVCacheSpec):
    """Keeps one state of a fixed size for each sequence."""

    group: ClassVar[str] = "recurrent"
    can_rewind: ClassVar[bool] = False

    shape: GatedDeltaSpec

    def buffer_shapes(self, dtype: torch.dtype) -> tuple[Shape, Shape]:
        return state_shapes(self.shape)

    def dtype(self, device: torch.device, weights: torch.dtype) -> torch.dtype:
        return torch.float32

    def num_pages(self, capacity: CacheCapacity) -> int:
        return 2 * capacity.num_sequences(_TOKENS_PER_STATE) + 3  # each has its own state and a snapshot

    def num_static_pages(self, batch_size: int, max_seq_length: int) -> int:
        return batch_size


def cache_owners(specs: Sequence[KVCacheSpec]) -> list[int]:
    """For each layer of one stage, return the index of the layer whose buffers it uses, which is most often its own."""
    first_shared: dict[str, int] = {}
    return [first_shared.setdefault(spec.group, index) if spec.is_shared else index for index, spec in enumerate(specs)]
