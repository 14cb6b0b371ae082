"""The bookkeeping behind `model(token_ids, input_pos)`: from a `(B, T)` rectangle of tokens to flat tokens on pages.

No scheduler is involved. Row r owns a fixed run of pages and recurrent state r, and padding takes no room in them.
"""

import copy
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from litgen.errors import LitgenError
from litgen.model.inputs import read_attention_mask, read_start_positions
from litgen.model.kv_cache import KVCacheSpec
from litgen.ops.batch import READ, SPAN, WRITE, AttentionMetadata, build_metadata, pages_for

# What a position of a row holds.
_EMPTY = 0
_TOKEN = 1
_PADDING = 2


class StaticCacheState:
    """Records what each position of each row holds. It never changes: a call that succeeds adopts a new state."""

    def __init__(
        self, specs: Sequence[KVCacheSpec], *, batch_size: int, max_seq_length: int, longrope_threshold: int
    ) -> None:
        self._specs = {spec.group: spec for spec in specs}
        self._longrope_threshold = longrope_threshold
        self._max_seq_length = max_seq_length
        self._contents = np.full((batch_size, max_seq_length), _EMPTY, np.int8)

    @property
    def batch_size(self) -> int:
        return len(self._contents)

    @property
    def is_empty(self) -> bool:
        return not self._contents.any()

    @property
    def num_pages(self) -> dict[str, int]:
        """The pages that each cache group needs."""
        return {
            group: spec.num_static_pages(self.batch_size, self._max_seq_length) for group, spec in self._specs.items()
        }

    def with_batch_size(self, batch_size: int) -> "StaticCacheState":
        """Return a copy, with empty rows added up to `batch_size`."""
        grown = copy.copy(self)
        grown._contents = np.full((batch_size, self._max_seq_length), _EMPTY, np.int8)
        grown._contents[: self.batch_size] = self._contents
        return grown

    def build_metadata(
        self, shape: tuple[int, int], input_pos: Tensor | None, attention_mask: Tensor | None
    ) -> tuple[AttentionMetadata[np.ndarray], "StaticCacheState"]:
        """Lay out new tokens of this shape. Also return the state to adopt once they are written."""
        batch_size, num_tokens = shape
        starts = read_start_positions(input_pos, shape, self._max_seq_length)
        is_token = read_attention_mask(attention_mask, shape, end=int(starts.max()) + num_tokens)
        contents = np.where(is_token, _TOKEN, _PADDING)
        after = self.with_batch_size(self.batch_size)
        positions = np.empty(shape, np.int32)
        rope_indices = np.empty(shape, np.int32)
        for row, start in enumerate(starts):
            self._check_start(row, start)
            is_real = after._write_row(row, range(start, start + num_tokens), contents[row])
            positions[row] = np.where(is_real, is_real.cumsum() - 1, -1)[start:]
            rope_indices[row] = positions[row] + self._rope_offset(is_real, start)

        pages_per_row = pages_for(self._max_seq_length)
        num_columns = 1 + max((spec.page_table_column for spec in self._specs.values()), default=0)
        page_tables = np.arange(self.batch_size * pages_per_row)[:, None].repeat(num_columns, 1)
        page_table_offsets = np.arange(batch_size).repeat(num_tokens) * pages_per_row
        metadata = build_metadata(
            positions.ravel(),
            page_table_offsets,
            page_tables,
            rope_indices=rope_indices.ravel(),
            states=_recurrent_states(positions),
        )
        return metadata, after

    def _check_start(self, row: int, start: int) -> None:
        num_cached = np.count_nonzero(self._contents[row])
        if 0 < start < num_cached and not all(spec.can_rewind for spec in self._specs.values()):
            raise LitgenError(f"A recurrent state cannot go back to position {start}. Start again from 0.")
        if start > num_cached:
            raise LitgenError(
                f"input_pos starts at {start}, but the cache holds only {num_cached} positions of row {row}."
            )

    def _write_row(self, row: int, new: range, contents: np.ndarray) -> np.ndarray:
        """Record a row's new positions and forget any after them. Return which of its positions hold real tokens."""
        cached = self._contents[row]
        if len(contents) > len(new):  # the mask covers the cached positions too
            if (contents[: new.start] != cached[: new.start]).any():
                raise LitgenError(f"attention_mask changes which cached positions of row {row} are padding.")
            contents = contents[new.start : new.stop]
        cached[new.start : new.stop] = contents
        cached[new.stop :] = _EMPTY
        return cached[: new.stop] == _TOKEN

    def _rope_offset(self, is_real: np.ndarray, start: int) -> int:
        """Return where a row's angles begin in the rotary tables, in which LongRoPE's long ones follow its short."""
        threshold = self._longrope_threshold
        if not threshold or is_real.sum() <= threshold:
            return 0
        if 0 < is_real[:start].sum() <= threshold:
            raise LitgenError(f"This model's angles change past {threshold} tokens. Start again from position 0.")
        return threshold


def _recurrent_states(positions: np.ndarray) -> np.ndarray:
    """Build `AttentionMetadata.states`: row r reads state r, unless it starts from position 0, and writes it back."""
    states = np.full((*positions.shape, 3), -1)
    states[..., SPAN] = 0
    for row, row_positions in enumerate(positions):
        real = np.flatnonzero(row_positions >= 0)
        if not len(real):
            continue
        first = real[0]
        last = real[-1]
        states[row, first, SPAN] = last + 1 - first
        if row_positions[first] > 0:
            states[row, first, READ] = row
        states[row, last, WRITE] = row
    return states.reshape(-1, 3)
