"""Paged causal attention in three kernels: write the cache, attend to parts of the context, and merge the parts.

The context is cut into segments that are dealt in turn to `SPLITS` partial results, so that one long sequence occupies
several threads. The cuts depend on the keys' positions alone, never on the batch.
"""

import math
from typing import TypeAlias

import numpy as np

from litgen.ops.batch import PAGE_SIZE
from litgen.ops.cpu.attention_tile import TILE_QUERIES, add_rows
from litgen.ops.cpu.simd import (
    WIDTH,
    Pointer,
    at,
    exp,
    first_lane,
    fma,
    helper,
    inlined,
    lanes,
    largest_within,
    load,
    maximum,
    part_range,
    reduce_max,
    reduce_sum,
    splat,
    stack_floats,
    store,
    where_less,
)

# One KV head's keys and values, the page table's stride, a page's stride, the head size and the window.
_HeadCache: TypeAlias = tuple[Pointer, Pointer, int, int, int, int]
# A run of queries that share a KV head: them, their partial results, their heads' slopes, and the heads to a token.
_Queries: TypeAlias = tuple[Pointer, Pointer, Pointer, int]

SPLITS = 4
SEGMENT = 4 * PAGE_SIZE
_SCORES = TILE_QUERIES[0] * SEGMENT
_QUERIES_PER_TASK = 96  # these share each segment while it is in cache
_LOWEST = np.float32(-3e38)
assert PAGE_SIZE == WIDTH, "one vector holds a query's scores for one page"


@inlined
def partial_size(size: int) -> int:
    """Count a partial result's floats: weighted sums of values in whole vectors, then a cache line for the last two.

    Those are the highest score and the sum of the weights.
    """
    return (size + WIDTH - 1) // WIDTH * WIDTH + 16


@inlined
def _query_index(row: int, head: int, rows: int, group: int) -> int:
    """Order queries by KV head, then by token, so that those which read the same keys lie together."""
    return (head // group * rows + row) * group + head % group


@helper
def _apply_rope(out: Pointer, x: Pointer, cos: Pointer, sin: Pointer, pairs: int, size: int, scale: float) -> None:
    for i in range(0, pairs, WIDTH):
        first = load(x, i, pairs)
        second = load(at(x, pairs), i, pairs)
        cosines = load(cos, i, pairs)
        sines = load(sin, i, pairs)
        store(out, i, pairs, (first * cosines - second * sines) * scale)
        store(at(out, pairs), i, pairs, (second * cosines + first * sines) * scale)
    for i in range(2 * pairs, size, WIDTH):
        store(out, i, size, load(x, i, size) * scale)


def write(
    part: int,
    parts: int,
    rows: int,
    queries: Pointer,
    qkv: Pointer,
    cos: Pointer,
    sin: Pointer,
    pairs: int,
    scale: Pointer,
    keys: Pointer,
    values: Pointer,
    positions: Pointer,
    table_offsets: Pointer,
    pages: Pointer,
    groups: int,
    heads: int,
    kv_heads: int,
    size: int,
) -> None:
    """Rotate and scale the queries, rotate the keys, and write keys and values to their pages."""
    for row in range(*part_range(rows, part, parts)):
        position = positions[row]
        if position < 0:
            continue
        source = at(qkv, row * (heads + 2 * kv_heads) * size)
        row_cos = at(cos, row * pairs)
        row_sin = at(sin, row * pairs)
        for head in range(heads):
            query = at(queries, _query_index(row, head, rows, heads // kv_heads) * size)
            _apply_rope(query, at(source, head * size), row_cos, row_sin, pairs, size, scale[0])
        page = pages[(table_offsets[row] + position // PAGE_SIZE) * groups]
        slot = position % PAGE_SIZE
        for head in range(kv_heads):
            base = (page * kv_heads + head) * size * PAGE_SIZE
            key = at(source, (heads + head) * size)
            value = at(source, (heads + kv_heads + head) * size)
            scratch = at(values, base + slot * size)  # the key passes through here on its way to a column
            _apply_rope(scratch, key, row_cos, row_sin, pairs, size, np.float32(1))
            for i in range(size):
                keys[base + slot + i * PAGE_SIZE] = scratch[i]
            for i in range(0, size, WIDTH):
                store(scratch, i, size, load(value, i, size))


@inlined
def _online_softmax(
    scores: Pointer, own: int, start: int, end: int, window: int, slope: float, partial: Pointer, size: int
) -> None:
    """Turn the scores of the query at `own` into weights, and rescale its partial result to the highest yet."""
    stats = at(partial, partial_size(size) - 2)
    highest = splat(stats[0])
    for i in range(start, end, WIDTH):
        seen = load(at(scores, i), 0, WIDTH)
        if slope or i + WIDTH > own + 1 or i <= own - window:
            ahead = lanes() + (i - own)
            seen = where_less(-window, ahead, where_less(ahead, 1.0, fma(ahead, slope, seen), -np.inf), -np.inf)
            store(at(scores, i), 0, WIDTH, seen)
        highest = maximum(highest, seen)
    top = reduce_max(highest)
    weights = splat(0.0)
    for i in range(start, end, WIDTH):
        weight = exp(load(at(scores, i), 0, WIDTH) - top)
        store(at(scores, i), 0, WIDTH, weight)
        weights = weights + weight
    shrink = exp(splat(stats[0] - top))  # exactly 1 if the highest is unchanged; a branch would be hard to predict
    for i in range(0, size, WIDTH):
        store(at(partial, i), 0, WIDTH, load(at(partial, i), 0, WIDTH) * shrink)
    stats[0] = top
    stats[1] = stats[1] * first_lane(shrink) + reduce_sum(weights)


@helper
def _add_values(
    num_queries: int,
    partials: Pointer,
    weights: Pointer,
    keys: range,
    cache: _HeadCache,
    tables: tuple[Pointer, Pointer],
) -> None:
    """Add some values of a segment to the queries' partial results, and prefetch the keys of the second table."""
    all_keys, values, groups, stride, size, _ = cache
    pages, next_pages = tables
    first = keys.start
    while first < keys.stop:
        entry = first // PAGE_SIZE * groups
        count = min(PAGE_SIZE - first % PAGE_SIZE, keys.stop - first)
        rows = at(values, pages[entry] * stride + first % PAGE_SIZE * size)
        for i in range(0, size, WIDTH):
            sums = (at(partials, i), partial_size(size), True)
            ahead = at(all_keys, next_pages[entry] * stride + i * PAGE_SIZE)
            add_rows(num_queries, (*sums, at(weights, first), SEGMENT, at(rows, i), size, count, size - i, ahead))
        first += count


@helper
def _attend_segment(
    run: _Queries, first: int, count: int, position: int, cache: _HeadCache, tables: tuple[Pointer, Pointer]
) -> None:
    """Fold a segment into the results of `count` of a run's queries. `position` is the run's, within the segment."""
    queries, partials, slopes, group = run
    keys, values, groups, stride, size, window = cache
    pitch = partial_size(size)
    partials = at(partials, first * pitch)
    scores = stack_floats(_SCORES)
    start = max(0, position + first // group - window + 1) // PAGE_SIZE * PAGE_SIZE
    end = min(position + (first + count - 1) // group + 1, SEGMENT)
    for key in range(start, end, PAGE_SIZE):
        page = tables[0][key // PAGE_SIZE * groups] * stride
        factors = (at(queries, first * size), size)
        add_rows(
            count, (at(scores, key), SEGMENT, False, *factors, at(keys, page), WIDTH, size, WIDTH, at(values, page))
        )

    own = position + first // group
    head = first % group
    for query in range(count):
        _online_softmax(
            at(scores, query * SEGMENT), own, start, end, window, slopes[head], at(partials, query * pitch), size
        )
        head += 1
        if head == group:
            head = 0
            own += 1

    # A weight of zero does not hide a NaN, so a query must not touch a later token's value: other requests may share
    # the query's page and not that token.
    shared_end = min(position + first // group + 1, end)
    _add_values(count, partials, scores, range(start, shared_end), cache, tables)
    for query in range(count if shared_end < end else 0):
        later = range(shared_end, min(position + (first + query) // group + 1, end))
        _add_values(1 + 0 * count, at(partials, query * pitch), at(scores, query * SEGMENT), later, cache, tables)


@helper
def _attend_split(run: _Queries, cache: _HeadCache, pages: Pointer, position: int, tokens: int, split: int) -> None:
    """Attend to one split of the context, for the queries of consecutive tokens that share a KV head."""
    _, partials, _, group = run
    _, _, groups, _, size, window = cache
    count = tokens * group
    pitch = partial_size(size)
    for query in range(count):
        partial = at(partials, query * pitch)
        for i in range(0, pitch, WIDTH):
            store(partial, i, pitch, splat(0.0))
        partial[pitch - 2] = _LOWEST
    for start in range(split * SEGMENT, position + tokens, SPLITS * SEGMENT):
        if start + SEGMENT <= position - window:
            continue
        following = start + SPLITS * SEGMENT
        if following + SEGMENT > position + tokens:  # the table may end there
            following = start
        tables = (at(pages, start // PAGE_SIZE * groups), at(pages, following // PAGE_SIZE * groups))
        first = max(0, start - position) * group
        while first < count:
            num_queries = largest_within(TILE_QUERIES, count - first)
            _attend_segment(run, first, num_queries, position - start, cache, tables)
            first += num_queries


def attend(
    part: int,
    parts: int,
    rows: int,
    partials: Pointer,
    queries: Pointer,
    keys: Pointer,
    values: Pointer,
    positions: Pointer,
    table_offsets: Pointer,
    pages: Pointer,
    groups: int,
    heads: int,
    kv_heads: int,
    size: int,
    window: int,
    slopes: Pointer,
) -> None:
    """Compute the partial results. A task is one split and one KV head, for a run of one sequence's tokens."""
    group = heads // kv_heads
    row = task = 0
    while row < rows:
        position = positions[row]
        tokens = 1
        while position >= 0 and row + tokens < rows and tokens * group < _QUERIES_PER_TASK:
            if table_offsets[row + tokens] != table_offsets[row] or positions[row + tokens] < 0:
                break
            tokens += 1
        for split in range(min(SPLITS, (position + tokens + SEGMENT - 1) // SEGMENT)):
            for head in range(kv_heads):
                if task % parts == part:
                    query = _query_index(row, head * group, rows, group)
                    own_partials = at(partials, (split * rows * heads + query) * partial_size(size))
                    run = (at(queries, query * size), own_partials, at(slopes, head * group), group)
                    base = head * size * PAGE_SIZE
                    cache = (at(keys, base), at(values, base), groups, kv_heads * size * PAGE_SIZE, size, window)
                    _attend_split(run, cache, at(pages, table_offsets[row] * groups), position, tokens, split)
                task += 1
        row += tokens


def merge(
    part: int,
    parts: int,
    rows: int,
    out: Pointer,
    partials: Pointer,
    positions: Pointer,
    heads: int,
    kv_heads: int,
    size: int,
) -> None:
    """Combine each query's partial results, weighted by their softmax denominators."""
    pitch = partial_size(size)
    split_stride = rows * heads * pitch
    for query in range(*part_range(rows * heads, part, parts)):
        row = query // heads
        first = at(partials, _query_index(row, query % heads, rows, heads // kv_heads) * pitch)
        stats = at(first, pitch - 2)
        splits = min(SPLITS, positions[row] // SEGMENT + 1)
        top = _LOWEST
        for split in range(splits):
            top = max(top, stats[split * split_stride])
        total = np.float32(0)
        for split in range(splits):
            own = at(stats, split * split_stride)
            own[0] = math.exp(own[0] - top)
            total += own[0] * own[1]
        for i in range(0, size, WIDTH):
            sums = splat(0.0)
            for split in range(splits):
                sums = fma(load(at(first, split * split_stride), i, size), stats[split * split_stride] / total, sums)
            store(at(out, query * size), i, size, sums)
