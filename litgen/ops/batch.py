"""Where the tokens of one step stand: in their sequences, and in the paged cache."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from litgen.ops.memory import zeros

PAGE_SIZE = 32  # tokens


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


class Layout(NamedTuple):
    """Flat tokens as int32 arrays on the host. The tokens of a sequence have consecutive positions."""

    positions: np.ndarray  # (N,) -1 marks padding
    sequences: np.ndarray  # (N,) rows of the page table
    page_table: np.ndarray  # (S, pages)


class Span(NamedTuple):
    """The tokens of one sequence in a step."""

    sequence: int
    rows: Tensor
    start: int  # the position of the first


@dataclass
class Batch:
    """A layout as one device needs it."""

    layout: Layout
    cos: Tensor  # (N, rotary pairs)
    sin: Tensor
    cached: bool = True  # if not, every sequence starts at 0 and the blocks' caches stay untouched
    _copies: dict[torch.device, "Batch"] = field(default_factory=dict, repr=False)

    def to(self, device: torch.device) -> "Batch":
        if device == self.cos.device:
            return self
        if device not in self._copies:
            self._copies[device] = Batch(self.layout, self.cos.to(device), self.sin.to(device), self.cached)
        return self._copies[device]

    def _upload(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self.cos.device)

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        """The layout's arrays on this device."""
        return tuple(map(self._upload, self.layout))

    @cached_property
    def slots(self) -> tuple[Tensor, ...]:
        """The rows that are not padding, with the page of each and its place in that page."""
        positions, sequences, page_table = self.layout
        rows = np.flatnonzero(positions >= 0)
        columns, places = np.divmod(positions[rows], PAGE_SIZE)
        return tuple(map(self._upload, (rows, page_table[sequences[rows], columns], places)))

    @cached_property
    def spans(self) -> list[Span]:
        positions, sequences, _ = self.layout
        owners = np.where(positions >= 0, sequences, -1)
        found = ((sequence, np.flatnonzero(owners == sequence)) for sequence in sorted(set(owners.tolist()) - {-1}))
        return [Span(sequence, self._upload(rows), int(positions[rows[0]])) for sequence, rows in found]
