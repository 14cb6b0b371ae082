"""Paged causal attention in two kernels: one rotates and writes the cache, and the next attends.

All of a step's keys are written before any is read, so its sequences may share pages that the step itself fills.

A program attends for one KV head and a tile of queries, which are counted through the tokens and, within each, the
heads that share that KV head. So any ratio of heads fills a tile. In decoding the context is split to give every
multiprocessor work, and the last of a tile's programs to finish merges the splits. No program ever waits for another.
"""

from typing import cast

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from litgen.ops.backend import CachePool
from litgen.ops.batch import PAGE_SIZE, AttentionSpec, ForwardBatch
from litgen.ops.cuda import launch
from litgen.ops.runs import Run
from litgen.ops.runs import is_decoding as is_decoding
from litgen.ops.transfer import constant, upload

MOST_SPLITS = 32
_PROGRAMS = 512  # enough to fill the largest cards
_HEADS_AT_ONCE = 8
_SMALLEST_TILE = 16  # that `tl.dot` takes
_PROMPT_TILES = {16: 64, 32: 64, 64: 64, 128: 128, 256: 32}  # queries in a tile, by head size
_PAGE = constexpr(PAGE_SIZE)
_MOST_SPLITS = constexpr(MOST_SPLITS)
_LOG2_E = constexpr(1.4426950408889634)


@triton.jit
def _rotate_and_write(
    queries: tensor,
    out: tensor,
    num_finished: tensor,
    qkv: tensor,
    cos: tensor,
    sin: tensor,
    keys: tensor,
    values: tensor,
    positions: tensor,
    tables: tensor,
    pages: tensor,
    PAIRS: constexpr,
    H: constexpr,
    GROUP: constexpr,
    GROUPS: constexpr,
    HEADS: constexpr,
    KV_HEADS: constexpr,
    SIZE: constexpr,
    D: constexpr,
) -> None:
    """Rotate and store `H` heads of one row. Also clear the row's counters, and its output if it is padding."""
    row = tl.program_id(0).to(tl.int64)
    head = (tl.program_id(1) * H + tl.arange(0, H))[:, None]
    d = tl.arange(0, D)[None, :]
    inside = (head < HEADS + 2 * KV_HEADS) & (d < SIZE)
    is_query = inside & (head < HEADS)
    query_offsets = (row * HEADS + head) * SIZE + d
    tl.store(num_finished + row * HEADS + head, 0, head < HEADS)
    position = tl.load(positions + row)
    if position < 0:
        tl.store(out + query_offsets, 0.0, is_query)
        return

    source = qkv + (row * (HEADS + 2 * KV_HEADS) + head) * SIZE
    x = tl.load(source + d, inside, other=0.0).to(tl.float32)
    if PAIRS > 0:
        turns = (head < HEADS + KV_HEADS) & (d < 2 * PAIRS)
        partner = tl.load(source + (d + PAIRS) % (2 * PAIRS), turns, other=0.0).to(tl.float32)
        c = tl.load(cos + row * PAIRS + d % PAIRS)
        s = tl.load(sin + row * PAIRS + d % PAIRS)
        x = tl.where(turns, x * c + partner * tl.where(d < PAIRS, -s, s), x)
    # Infinite queries and keys become NaN, since scores that are all -inf would pass for padding. A value that is
    # not finite is moved into its key: the mask hides a key from earlier tokens, but a weight of 0 hides no NaN.
    is_key = (head >= HEADS) & (head < HEADS + KV_HEADS)
    value = tl.load(source + KV_HEADS * SIZE + d, inside & is_key, other=0.0).to(tl.float32)
    is_finite = (tl.abs(x) < float("inf")) & (tl.abs(value) < float("inf"))
    x = tl.where(is_finite, x, tl.where(head < HEADS + KV_HEADS, float("nan"), 0.0))
    page = tl.load(pages + (tl.load(tables + row) + position // _PAGE) * GROUPS + GROUP).to(tl.int64)
    slot = position % _PAGE
    is_value = head >= HEADS + KV_HEADS
    page_start = (page * KV_HEADS + head - HEADS) * SIZE * _PAGE
    tl.store(queries + query_offsets, x, is_query)
    tl.store(keys + page_start + d * _PAGE + slot, x, inside & is_key)
    tl.store(values + page_start - KV_HEADS * SIZE * _PAGE + slot * SIZE + d, x, inside & is_value)


@triton.jit
def _find_tile(positions: tensor, tables: tensor, RATIO: constexpr, M: constexpr) -> tuple[tensor, tensor]:
    """Return this program's first query and the end of its queries, on a grid that has programs for every row.

    Rows are taken in groups that fill a tile. A sequence's first row in a group attends for its others there too, so
    draft tokens share their reads. Those others, and padding, get an empty tile.
    """
    TILES_PER_ROW: tl.constexpr = (RATIO + M - 1) // M
    ROWS_PER_TILE: tl.constexpr = M * TILES_PER_ROW // RATIO
    row = tl.program_id(0) // TILES_PER_ROW
    num_rows = tl.num_programs(0) // TILES_PER_ROW
    others = row - row % ROWS_PER_TILE + tl.arange(0, M)
    in_group = (tl.arange(0, M) < ROWS_PER_TILE) & (others < num_rows)
    other_positions = tl.load(positions + others, in_group, other=-1)
    other_tables = tl.load(tables + others, in_group, other=-1)
    is_consecutive = other_positions - others == tl.load(positions + row) - row
    in_run = (other_positions >= 0) & is_consecutive & (other_tables == tl.load(tables + row))
    is_first = tl.min(tl.where(in_run, others, num_rows)) == row
    end_row = tl.where(is_first, row + tl.sum(in_run.to(tl.int32)), row)
    first = row * RATIO + tl.program_id(0) % TILES_PER_ROW * M
    return first, tl.minimum(first + M, end_row * RATIO)


@triton.jit
def _index_of(query: tensor, HEADS: constexpr, RATIO: constexpr) -> tensor:
    """Turn a query of this program's KV head into an index over all rows and heads."""
    return (query // RATIO).to(tl.int64) * HEADS + tl.program_id(1) * RATIO + query % RATIO


@triton.jit
def _merge_splits(
    out: tensor,
    partials: tensor,
    log_sums: tensor,
    first: tensor,
    end: tensor,
    num_splits: tensor,
    M: constexpr,
    HEADS: constexpr,
    RATIO: constexpr,
    SIZE: constexpr,
    D: constexpr,
) -> None:
    """Average a tile's partial results, each weighted by its split's share of the softmax."""
    Q: tl.constexpr = (256 + D - 1) // D  # queries at a time, which registers hold
    splits = tl.arange(0, _MOST_SPLITS)[None, :]
    d = tl.arange(0, D)
    for offset in tl.range(0, end - first, Q, num_stages=1):
        query = first + offset + tl.arange(0, Q)
        index = splits * M + tl.minimum(query, end - 1)[:, None] - first  # (Q, splits)
        # Other multiprocessors wrote these, so the loads go past this one's own cache.
        logs = tl.load(log_sums + index, splits < num_splits, other=-float("inf"), cache_modifier=".cg")
        mask = (splits < num_splits)[:, :, None] & (d < SIZE)[None, None, :]
        parts = tl.load(partials + index[:, :, None] * SIZE + d[None, None, :], mask, other=0.0, cache_modifier=".cg")
        weights = tl.exp2(logs - tl.max(logs, 1)[:, None])
        merged = tl.sum(parts * weights[:, :, None], 1) / tl.sum(weights, 1)[:, None]
        offsets = _index_of(query, HEADS, RATIO)[:, None] * SIZE + d[None, :]
        tl.store(out + offsets, merged, (query < end)[:, None] & (d < SIZE)[None, :])


@triton.jit
def _attend(
    out: tensor,
    partials: tensor,
    log_sums: tensor,
    num_finished: tensor,
    queries: tensor,
    latent_queries: tensor,  # if the values are latents, they are also part of the keys
    tiles: tensor,
    slopes: tensor,
    sinks: tensor,
    scale: tensor,
    keys: tensor,
    values: tensor,
    positions: tensor,
    tables: tensor,
    pages: tensor,
    MASK_ALL: constexpr,
    WINDOW: constexpr,
    M: constexpr,
    N: constexpr,
    GROUP: constexpr,
    GROUPS: constexpr,
    HEADS: constexpr,
    KV_HEADS: constexpr,
    SIZE: constexpr,
    D: constexpr,
    VALUE_SIZE: constexpr,
    V: constexpr,
) -> None:
    """Attend for a tile of `M` queries, one KV head and one split of the context, in blocks of `N` keys of a page."""
    RATIO: tl.constexpr = HEADS // KV_HEADS
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    if tiles is None:
        first, end = _find_tile(positions, tables, RATIO, M)
    else:
        first = tl.load(tiles + 2 * tl.program_id(0))
        end = tl.load(tiles + 2 * tl.program_id(0) + 1)
    if first >= end:
        return

    # The tile sees the keys from `low` to `high`. This program takes its share of their blocks.
    first_row = first // RATIO
    first_position = tl.load(positions + first_row)
    high = first_position + (end - 1) // RATIO - first_row + 1
    low = 0
    if WINDOW > 0:
        low = tl.maximum(first_position - WINDOW + 1, 0)
    num_blocks = tl.cdiv(high, N) - low // N
    share = tl.cdiv(num_blocks, tl.num_programs(2))
    first_block = low // N + split * share
    end_block = tl.minimum(first_block + share, tl.cdiv(high, N))
    if first_block >= end_block:
        return

    query = first + tl.arange(0, M)
    d = tl.arange(0, D)
    query_positions = first_position + query // RATIO - first_row
    query_index = _index_of(query, HEADS, RATIO)[:, None]
    q = tl.load(queries + query_index * SIZE + d[None, :], (query < end)[:, None] & (d < SIZE)[None, :], other=0.0)
    e = tl.arange(0, V)[None, :]
    out_offsets = query_index * VALUE_SIZE + e
    out_mask = (query < end)[:, None] & (e < VALUE_SIZE)
    if latent_queries is not None:
        latent_q = tl.load(latent_queries + out_offsets, out_mask, other=0.0)
    if slopes is not None:
        slope = tl.load(slopes + kv_head * RATIO + query % RATIO) * _LOG2_E

    table = pages + tl.load(tables + first_row) * GROUPS + GROUP
    page = tl.load(table + first_block * N // _PAGE * GROUPS)
    row_max = tl.full((M,), -1e30, tl.float32)
    row_sum = tl.zeros((M,), tl.float32)
    if sinks is not None:  # each is the score of one more key, in the first split, whose value is zero
        sink = tl.load(sinks + kv_head * RATIO + query % RATIO).to(tl.float32) * _LOG2_E
        sink = tl.where(split == 0, sink, -float("inf"))
        row_max = tl.maximum(row_max, sink)
        row_sum = tl.exp2(sink - row_max)
    sums = tl.zeros((M, V), tl.float32)
    # A prompt's blocks below the diagonal have a loop with no causal mask. In decoding, memory sets the pace, and one
    # masked loop keeps its loads flowing.
    FIRST_LOOP: tl.constexpr = 1 if MASK_ALL else 0
    for IS_MASKED in tl.static_range(FIRST_LOOP, 2):
        stop = end_block if IS_MASKED else (first_position + 1) // N
        for block in range(first_block, stop):
            first_slot = (page.to(tl.int64) * KV_HEADS + kv_head) * _PAGE
            # The next page's id is read a block ahead, so that its keys can be fetched during this block's arithmetic.
            page = tl.load(table + tl.minimum(block + 1, end_block - 1) * N // _PAGE * GROUPS)
            key_positions = block * N + tl.arange(0, N)
            slots = key_positions % _PAGE
            # Whole blocks of keys load faster, and what an unused slot holds spoils only its own score.
            key_offsets = d[:, None] * _PAGE + slots[None, :]
            k = tl.load(keys + first_slot * SIZE + key_offsets, (d < SIZE)[:, None], other=0.0)
            is_written = ((key_positions >= low) & (key_positions < high))[:, None] & (e < VALUE_SIZE)
            v = tl.load(values + first_slot * VALUE_SIZE + (slots[:, None] * VALUE_SIZE + e), is_written, other=0.0)

            scores = tl.dot(q, k, input_precision="ieee")
            if latent_queries is not None:
                scores = tl.dot(latent_q, tl.trans(v), scores, input_precision="ieee")
            scores *= scale * _LOG2_E
            distance = query_positions[:, None] - key_positions[None, :]
            if slopes is not None:
                scores -= slope[:, None] * distance
            if IS_MASKED:
                scores = tl.where(distance >= 0, scores, -float("inf"))
            if WINDOW > 0:
                scores = tl.where(distance < WINDOW, scores, -float("inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            weights = tl.exp2(scores - new_max[:, None])
            rescale = tl.exp2(row_max - new_max)
            sums = tl.dot(weights.to(v.dtype), v, sums * rescale[:, None], input_precision="ieee")
            row_max = new_max
            row_sum = row_sum * rescale + tl.sum(weights, 1)
        first_block = stop

    row_sum = tl.where(row_sum == 0, 1.0, row_sum)  # a query that sees none of this split's keys
    result = sums / row_sum[:, None]
    if partials is None:
        tl.store(out + out_offsets, result, out_mask)
    else:
        tile_start = (tl.program_id(0) * KV_HEADS + kv_head) * tl.num_programs(2) * M
        index = tile_start + split * M + tl.arange(0, M)
        tl.store(partials + index[:, None] * VALUE_SIZE + e, result, out_mask)
        tl.store(log_sums + index, row_max + tl.log2(row_sum), query < end)
        # One thread counts the program as finished. The barrier puts every thread's stores before its release.
        tl.debug_barrier()
        num_earlier = tl.atomic_add(num_finished + _index_of(first, HEADS, RATIO), 1, sem="acq_rel", scope="gpu")
        num_splits = tl.cdiv(num_blocks, share)  # those that have keys
        if num_earlier == num_splits - 1:
            parts = partials + tile_start * VALUE_SIZE
            _merge_splits(out, parts, log_sums + tile_start, first, end, num_splits, M, HEADS, RATIO, VALUE_SIZE, V)


def padded_size(size: int) -> int:
    """Round a head's size up to one that a tile can have."""
    return max(triton.next_power_of_2(size), _SMALLEST_TILE)


def splits_for(num_rows: int, spec: AttentionSpec) -> int:
    """Choose into how many parts to split the context."""
    num_tiles = num_rows * triton.cdiv(spec.num_heads // spec.num_kv_heads, _SMALLEST_TILE)
    num_programs = max(num_tiles * spec.num_kv_heads, 1)
    return min(max(_PROGRAMS // num_programs, 1), MOST_SPLITS)


class PagedAttention:
    """One block's attention in one step. Call `write`, and then attend once for each run of rows."""

    latent_queries: Tensor | None = None

    def __init__(
        self, qkv: Tensor, batch: ForwardBatch, pool: CachePool, spec: AttentionSpec, sinks: Tensor | None = None
    ) -> None:
        metadata = batch.device_metadata
        head_size = pool[0].shape[-2]
        self.batch = batch
        self.pool = pool
        self.spec = spec
        self.queries = qkv.new_empty(len(metadata.positions), spec.num_heads, head_size)  # rotated
        self.out = qkv.new_empty(len(metadata.positions), spec.num_heads, pool[1].shape[-1])
        self._sinks = sinks
        self._qkv = qkv
        # How many splits have finished, for the tile that begins at each query.
        self._num_finished = qkv.new_empty(self.queries.shape[:2], dtype=torch.int32)
        self._ratio = spec.num_heads // spec.num_kv_heads
        self._width = padded_size(max(head_size, self.out.shape[-1]))
        self._paging = (*pool, metadata.positions, metadata.page_table_offsets, metadata.page_tables)
        self._shape = {
            "GROUP": spec.cache_group,
            "GROUPS": metadata.page_tables.shape[1],
            "HEADS": spec.num_heads,
            "KV_HEADS": spec.num_kv_heads,
            "SIZE": head_size,
            "D": padded_size(head_size),
        }

    def write(self) -> None:
        """Rotate the queries and keys, write the keys and values to the pool, and zero the output of padding."""
        num_all_heads = self.spec.num_heads + 2 * self.spec.num_kv_heads
        launch.launch(
            _rotate_and_write,
            (len(self.queries), triton.cdiv(num_all_heads, _HEADS_AT_ONCE)),
            self.queries,
            self.out,
            self._num_finished,
            self._qkv,
            self.batch.cos,
            self.batch.sin,
            *self._paging,
            PAIRS=self.batch.cos.shape[1],
            H=_HEADS_AT_ONCE,
            **self._shape,
        )

    def attend_all(self, num_splits: int) -> None:
        """Decode every row. The launch depends on the number of rows alone, so a CUDA graph can replay it."""
        num_tiles = len(self.queries) * triton.cdiv(self._ratio, _SMALLEST_TILE)
        self._attend(None, num_tiles=num_tiles, height=_SMALLEST_TILE, num_splits=num_splits)

    def attend_decodes(self, runs: tuple[Run, ...], num_splits: int) -> None:
        """Attend for the short runs of a step that also holds prompts."""
        tiles = self._tiles(runs, _SMALLEST_TILE)
        self._attend(tiles, num_tiles=len(tiles), height=_SMALLEST_TILE, num_splits=num_splits)

    def attend_prompts(self, runs: tuple[Run, ...]) -> None:
        """Attend for long runs, in the tallest tiles that registers hold."""
        height = _SMALLEST_TILE
        if launch.has_tensor_cores(self.queries):
            height = _PROMPT_TILES.get(self._width, _SMALLEST_TILE)
        tiles = self._tiles(runs, height)
        self._attend(tiles, num_tiles=len(tiles), height=height, num_splits=1)

    def result(self) -> Tensor:
        """Return the output, with the input's leading dimensions."""
        return self.out.view(*self._qkv.shape[:-1], self.out.shape[1:].numel())

    def _tiles(self, runs: tuple[Run, ...], height: int) -> Tensor:
        """List each tile's first query and the end of its queries, the costliest of a run first."""
        key = ("tiles", runs, self._ratio, height)
        if key not in self.batch.derived:
            tiles = []
            for run in runs:
                end = run.end_row * self._ratio
                tiles += [
                    (first, min(first + height, end)) for first in range(run.first_row * self._ratio, end, height)
                ]
            self.batch.derived[key] = upload(np.array(tiles[::-1], np.int32), self.out.device)
        return cast(Tensor, self.batch.derived[key])

    def _tuning(self, height: int) -> dict[str, int]:
        """Choose a block of keys and compiler options that fit in any card's shared memory and registers."""
        width = self._width
        tuning = {"N": PAGE_SIZE, "num_stages": 3, "num_warps": 4}
        if not launch.has_tensor_cores(self.queries) or width > 256:
            tuning.update(N=_SMALLEST_TILE, num_stages=2)
        if width > 128 or height > 64:
            tuning.update(num_warps=8, maxnreg=255)  # left alone, ptxas spills to stay at 128 registers
        if height > 64 and launch.capability(self.out.device) >= (12, 0):
            tuning.update(N=_SMALLEST_TILE)
        return tuning

    def _attend(self, tiles: Tensor | None, *, num_tiles: int, height: int, num_splits: int) -> None:
        grid = (num_tiles, self.spec.num_kv_heads, num_splits)
        partials = None
        log_sums = None
        if num_splits > 1:
            partials = self.out.new_empty(*grid, height, self.out.shape[-1], dtype=torch.float32)
            log_sums = partials.new_empty(*grid, height)
        slopes = constant(self.spec.slopes, self.out.device) if self.spec.slopes else None
        launch.launch(
            _attend,
            grid,
            self.out,
            partials,
            log_sums,
            self._num_finished,
            self.queries,
            self.latent_queries,
            tiles,
            slopes,
            self._sinks,
            self.spec.scale,
            *self._paging,
            MASK_ALL=height == _SMALLEST_TILE,
            WINDOW=self.spec.window,
            M=height,
            VALUE_SIZE=self.out.shape[-1],
            V=padded_size(self.out.shape[-1]),
            **self._tuning(height),
            **self._shape,
        )
