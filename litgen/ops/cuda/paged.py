"""Paged causal attention in three kernels: rotate and write the cache, attend, and merge splits of the context.

A program attends for one KV head and a tile of queries, which are counted through the tokens and, within each, the
heads that share that KV head. So any ratio of heads fills a tile. In a prompt a tile spans tokens. In decoding it holds
one token, the context is split to give every multiprocessor work, and the grid depends on the number of rows alone.
"""

from itertools import pairwise
from typing import cast

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from litgen.ops.batch import PAGE_SIZE, AttentionMetadata, AttentionSpec, ForwardBatch
from litgen.ops.cuda.launch import has_tensor_cores, launch
from litgen.ops.transfer import constant, upload

MOST_SPLITS = 32
_PROGRAMS = 512  # enough to fill the largest cards
_LONGEST_DECODE = 32  # tokens of one sequence: a draft, or the end of a prompt
_HEADS_AT_ONCE = 8
_PAGE = constexpr(PAGE_SIZE)
_LOG2_E = constexpr(1.4426950408889634)


@triton.jit
def _rotate_and_write(
    queries: tensor,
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
    row = tl.program_id(0).to(tl.int64)
    position = tl.load(positions + row)
    if position >= 0:
        head = (tl.program_id(1) * H + tl.arange(0, H))[:, None]
        d = tl.arange(0, D)[None, :]
        inside = (head < HEADS + 2 * KV_HEADS) & (d < SIZE)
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
        place = position % _PAGE
        is_value = head >= HEADS + KV_HEADS
        home = (page * KV_HEADS + head - HEADS) * SIZE * _PAGE
        tl.store(queries + (row * HEADS + head) * SIZE + d, x, inside & (head < HEADS))
        tl.store(keys + home + d * _PAGE + place, x, inside & is_key)
        tl.store(values + home - KV_HEADS * SIZE * _PAGE + place * SIZE + d, x, inside & is_value)


@triton.jit(do_not_specialize=["splits"])
def _attend(
    out: tensor,
    log_sums: tensor,
    queries: tensor,
    tiles: tensor,
    slopes: tensor,
    scale: tensor,
    splits: tensor,
    keys: tensor,
    values: tensor,
    positions: tensor,
    tables: tensor,
    pages: tensor,
    WINDOW: constexpr,
    M: constexpr,
    N: constexpr,
    GROUP: constexpr,
    GROUPS: constexpr,
    HEADS: constexpr,
    KV_HEADS: constexpr,
    SIZE: constexpr,
    D: constexpr,
) -> None:
    RATIO: tl.constexpr = HEADS // KV_HEADS
    tile = tl.program_id(0)
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    if tiles is None:
        PER_TOKEN: tl.constexpr = (RATIO + M - 1) // M
        first = tile // PER_TOKEN * RATIO + tile % PER_TOKEN * M
        end = (tile // PER_TOKEN + 1) * RATIO
    else:
        first = tl.load(tiles + 2 * tile)
        end = tl.load(tiles + 2 * tile + 1)
    query = first + tl.arange(0, M)
    d = tl.arange(0, D)
    live = query < end
    head = kv_head * RATIO + query % RATIO
    own = tl.load(positions + query // RATIO, live, other=-1)
    at = (query // RATIO).to(tl.int64) * HEADS + head
    q = tl.load(queries + at[:, None] * SIZE + d[None, :], (own >= 0)[:, None] & (d < SIZE)[None, :], other=0.0)
    table = pages + tl.load(tables + first // RATIO) * GROUPS + GROUP

    # The keys from `low` to `high` are seen. This program takes its share of their blocks.
    low = 0
    high = tl.max(own) + 1
    if WINDOW > 0:
        low = tl.maximum(tl.load(positions + first // RATIO) - WINDOW + 1, 0)
    share = tl.cdiv(tl.cdiv(high, N) - low // N, splits)
    begin = low // N + split * share
    top = tl.full((M,), -1e30, tl.float32)
    total = tl.zeros((M,), tl.float32)
    sums = tl.zeros((M, D), tl.float32)
    for block in range(begin, tl.minimum(begin + share, tl.cdiv(high, N))):
        n = block * N + tl.arange(0, N)
        is_held = (n // _PAGE >= low // _PAGE) & (n // _PAGE < tl.cdiv(high, _PAGE))
        page = tl.load(table + n // _PAGE * GROUPS, is_held, other=0).to(tl.int64)
        home = (page * KV_HEADS + kv_head) * (SIZE * _PAGE)
        # Whole pages of keys load faster, and what an unused slot holds spoils only its own score.
        k = tl.load(keys + (home + n % _PAGE)[None, :] + d[:, None] * _PAGE, (d < SIZE)[:, None], other=0.0)
        scores = tl.dot(q, k, input_precision="ieee") * (scale * _LOG2_E)
        distance = own[:, None] - n[None, :]
        if slopes is not None:
            scores -= (tl.load(slopes + head) * _LOG2_E)[:, None] * distance
        seen = distance >= 0
        if WINDOW > 0:
            seen &= distance < WINDOW
        scores = tl.where(seen, scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp2(scores - new_top[:, None])
        shrink = tl.exp2(top - new_top)
        is_written = ((n >= low) & (n < high))[:, None] & (d < SIZE)[None, :]
        v = tl.load(values + (home + n % _PAGE * SIZE)[:, None] + d[None, :], is_written, other=0.0)
        sums = tl.dot(weights.to(v.dtype), v, sums * shrink[:, None], input_precision="ieee")
        top = new_top
        total = total * shrink + tl.sum(weights, 1)

    total = tl.where(total == 0, 1.0, total)  # padding, or a split with no keys
    at = at * splits + split
    tl.store(out + at[:, None] * SIZE + d[None, :], sums / total[:, None], live[:, None] & (d < SIZE)[None, :])
    if log_sums is not None:
        tl.store(log_sums + at, top + tl.log2(total), live)


@triton.jit(do_not_specialize=["splits"])
def _merge(
    out: tensor, partials: tensor, log_sums: tensor, splits: tensor, S: constexpr, SIZE: constexpr, D: constexpr
) -> None:
    query = tl.program_id(0)
    s = tl.arange(0, S)
    d = tl.arange(0, D)
    logs = tl.load(log_sums + query * splits + s, s < splits, other=-float("inf"))
    weights = tl.exp2(logs - tl.max(logs))
    inside = (s < splits)[:, None] & (d < SIZE)[None, :]
    parts = tl.load(partials + (query * splits + s)[:, None] * SIZE + d[None, :], inside, other=0.0)
    tl.store(out + query * SIZE + d, tl.sum(parts * weights[:, None], 0) / tl.sum(weights), d < SIZE)


def _run_starts(metadata: AttentionMetadata[np.ndarray]) -> np.ndarray:
    """Return where each run of one sequence's tokens, or of padding, starts; then where the last ends."""
    owners = np.where(metadata.positions < 0, -1, metadata.page_table_offsets)
    return np.concatenate([[0], np.flatnonzero(owners[1:] != owners[:-1]) + 1, [len(owners)]])


def is_decoding(metadata: AttentionMetadata[np.ndarray]) -> bool:
    """Say whether every sequence in a step has few enough tokens for the decode kernel."""
    starts = _run_starts(metadata)
    return np.diff(starts)[metadata.positions[starts[:-1]] >= 0].max(initial=0) <= _LONGEST_DECODE


def splits_for(batch: ForwardBatch, spec: AttentionSpec) -> int:
    """Choose into how many parts to split the context; 0 for tiles that span tokens."""
    if "decoding" not in batch.derived:
        batch.derived["decoding"] = is_decoding(batch.metadata)
    programs = len(batch.metadata.positions) * spec.num_kv_heads
    return min(max(_PROGRAMS // programs, 1), MOST_SPLITS) if batch.derived["decoding"] else 0


def _tiles(batch: ForwardBatch, ratio: int, height: int) -> Tensor:
    """List the first query of each tile and the end of its run, the costliest first."""
    if (ratio, height) not in batch.derived:
        starts = (_run_starts(batch.metadata) * ratio).tolist()
        tiles = [(first, end) for start, end in pairwise(starts) for first in range(start, end, height)]
        batch.derived[ratio, height] = upload(np.array(tiles[::-1], np.int32), batch.cos.device)
    return cast(Tensor, batch.derived[ratio, height])


def attention(
    qkv: Tensor, batch: ForwardBatch, pool: tuple[Tensor, Tensor], spec: AttentionSpec, splits: int
) -> Tensor:
    positions = batch.device_metadata.positions
    tables = batch.device_metadata.page_table_offsets
    pages = batch.device_metadata.page_tables
    rows = len(positions)
    all_heads = spec.num_heads + 2 * spec.num_kv_heads
    size = pool[1].shape[-1]
    paging = (*pool, positions, tables, pages)
    width = {"SIZE": size, "D": max(triton.next_power_of_2(size), 16)}
    shape = {
        "GROUP": spec.cache_group,
        "GROUPS": pages.shape[1],
        "HEADS": spec.num_heads,
        "KV_HEADS": spec.num_kv_heads,
        **width,
    }

    queries, out = (qkv.new_empty(*qkv.shape[:-1], spec.num_heads * size) for _ in range(2))
    grid = (rows, triton.cdiv(all_heads, _HEADS_AT_ONCE))
    rotary = {"PAIRS": batch.cos.shape[1], "H": _HEADS_AT_ONCE}
    launch(_rotate_and_write, grid, queries, qkv, batch.cos, batch.sin, *paging, **rotary, **shape)

    # Any card's shared memory holds such tiles.
    block = min(max(8192 // width["D"], 16), 64) if has_tensor_cores(qkv) else 16
    ratio = spec.num_heads // spec.num_kv_heads
    height = 16 if splits else block
    tiles = None if splits else _tiles(batch, ratio, height)
    count = rows * triton.cdiv(ratio, height) if tiles is None else len(tiles)
    splits = max(splits, 1)
    partials = out
    log_sums = None
    if splits > 1:
        partials = qkv.new_empty(rows, spec.num_heads, splits, size, dtype=torch.float32)
        log_sums = partials.new_empty(rows, spec.num_heads, splits)
    slopes = constant(spec.slopes, qkv.device) if spec.slopes else None
    launch(
        _attend,
        (count, spec.num_kv_heads, splits),
        partials,
        log_sums,
        queries,
        tiles,
        slopes,
        spec.scale,
        splits,
        *paging,
        WINDOW=spec.window,
        M=height,
        N=block,
        num_stages=2,
        **shape,
    )
    if splits > 1:
        launch(_merge, (rows * spec.num_heads,), out, partials, log_sums, splits, S=MOST_SPLITS, **width)
    return out
