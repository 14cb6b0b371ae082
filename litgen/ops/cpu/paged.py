"""Paged causal attention in three kernels: write the cache, attend to parts of the context, and merge the parts.

The context is cut into segments that are dealt in turn to `SPLITS` partial results, so that one long sequence occupies
several threads. The cuts depend on the keys' positions alone, never on the batch.
"""

import math
from typing import TypeAlias, TypeVar

import numpy as np

from litgen.ops.batch import PAGE_SIZE
from litgen.ops.cpu.simd import (
    WIDTH,
    Pointer,
    add_rows,
    at,
    exp,
    fma,
    helper,
    lanes,
    load,
    part_range,
    reduce_max,
    reduce_sum,
    splat,
    stack_floats,
    store,
    where_less,
)

_T = TypeVar("_T")
_Three: TypeAlias = tuple[_T, _T, _T]  # one for each of the queries that are scored together
# One KV head's keys and values, the page table's stride, a page's stride, the head size and the window.
_HeadCache: TypeAlias = tuple[Pointer, Pointer, int, int, int, int]

SPLITS = 4
SEGMENT = 4 * PAGE_SIZE
_SCORES = 3 * SEGMENT  # three queries are scored at a time
_QUERIES_PER_TASK = 48  # these share each segment while it is in cache
_LOWEST = np.float32(-3e38)
assert PAGE_SIZE == WIDTH, "one vector holds a query's scores for one page"

# A partial result is `size` weighted sums of values, then the highest score and the sum of the weights.
PARTIAL_EXTRA = 2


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
            query = at(queries, (row * heads + head) * size)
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


@helper
def _online_softmax(
    scores: Pointer, own: int, start: int, end: int, window: int, slope: float, partial: Pointer, size: int
) -> None:
    """Turn the scores of the query at `own` into weights, and rescale its partial result to the highest yet."""
    highest = splat(partial[size])
    for i in range(start, end, WIDTH):
        seen = load(at(scores, i), 0, WIDTH)
        if slope or i + WIDTH > own + 1 or i <= own - window:
            ahead = lanes() + (i - own)
            seen = where_less(-window, ahead, where_less(ahead, 1.0, fma(ahead, slope, seen), -np.inf), -np.inf)
            store(at(scores, i), 0, WIDTH, seen)
        highest = where_less(highest, seen, seen, highest)
    top = reduce_max(highest)
    weights = splat(0.0)
    for i in range(start, end, WIDTH):
        weight = exp(load(at(scores, i), 0, WIDTH) - top)
        store(at(scores, i), 0, WIDTH, weight)
        weights = weights + weight
    if top > partial[size]:
        shrink = math.exp(partial[size] - top) if top - partial[size] < 69 else np.float32(0)
        for i in range(0, size, WIDTH):
            store(partial, i, size, load(partial, i, size) * shrink)
        partial[size], partial[size + 1] = top, partial[size + 1] * shrink
    partial[size + 1] += reduce_sum(weights)


@helper
def _attend_segment(
    queries: _Three[Pointer],
    partials: _Three[Pointer],
    own: _Three[int],
    slopes: _Three[float],
    live: int,
    cache: _HeadCache,
    pages: Pointer,
) -> None:
    """Fold one segment into the partial results of three queries. Those past `live` repeat the last."""
    keys, values, groups, stride, size, window = cache
    scratch = stack_floats(_SCORES)
    zero = splat(0.0)
    scores = (scratch, at(scratch, min(1, live - 1) * SEGMENT), at(scratch, (live - 1) * SEGMENT))
    start = max(0, own[0] - window + 1) // PAGE_SIZE * PAGE_SIZE
    end = min(own[2] + 1, SEGMENT)
    for first in range(start, end, PAGE_SIZE):
        page = pages[first // PAGE_SIZE * groups] * stride
        sums = add_rows((zero, zero, zero), queries, 0, size, at(keys, page), PAGE_SIZE, at(values, page))
        store(at(scores[0], first), 0, WIDTH, sums[0])
        store(at(scores[1], first), 0, WIDTH, sums[1])
        store(at(scores[2], first), 0, WIDTH, sums[2])
    for query in range(live):
        _online_softmax(scores[query], own[query], start, end, window, slopes[query], partials[query], size)
    # A weight of zero does not hide a NaN, so a query must not touch a later token's value: other requests may share
    # the query's page and not that token.
    shared_end = min(own[0] + 1, end)
    for i in range(0, size, WIDTH):
        sums = (load(partials[0], i, size), load(partials[1], i, size), load(partials[2], i, size))
        for first in range(start, shared_end, PAGE_SIZE):
            count = min(PAGE_SIZE, shared_end - first)
            strip = at(values, pages[first // PAGE_SIZE * groups] * stride + i)
            if size - i >= WIDTH:
                sums = add_rows(sums, scores, first, count, strip, size, strip)
                continue
            for key in range(first, first + count):
                row = load(at(strip, (key - first) * size), 0, size - i)
                sums = (
                    fma(row, scores[0][key], sums[0]),
                    fma(row, scores[1][key], sums[1]),
                    fma(row, scores[2][key], sums[2]),
                )
        for key in range(shared_end, end):
            row = load(at(values, pages[key // PAGE_SIZE * groups] * stride + key % PAGE_SIZE * size), i, size)
            second = fma(row, scores[1][key], sums[1]) if key <= own[1] else sums[1]
            sums = (sums[0], second, fma(row, scores[2][key], sums[2]))
        store(partials[0], i, size, sums[0])
        store(partials[1], i, size, sums[1])
        store(partials[2], i, size, sums[2])


@helper
def _attend_split(
    partials: Pointer,
    queries: Pointer,
    slopes: Pointer,
    cache: _HeadCache,
    pages: Pointer,
    position: int,
    tokens: int,
    split: int,
    heads: int,
    group: int,
) -> None:
    """Attend to one split of the context, for the queries of consecutive tokens that share a KV head."""
    _, _, groups, _, size, window = cache
    count = tokens * group
    pitch = SPLITS * (size + PARTIAL_EXTRA)
    for query in range(count):
        partial = at(partials, (query // group * heads + query % group) * pitch)
        for i in range(size + PARTIAL_EXTRA):
            partial[i] = 0
        partial[size] = _LOWEST
    for start in range(split * SEGMENT, position + tokens, SPLITS * SEGMENT):
        if start + SEGMENT <= position - window:
            continue
        for first in range(max(0, start - position) * group, count, 3):
            second = min(first + 1, count - 1)
            third = min(first + 2, count - 1)
            # tokens
            t = first // group
            u = second // group
            v = third // group
            a = first + t * (heads - group)
            b = second + u * (heads - group)
            c = third + v * (heads - group)
            own = position - start
            _attend_segment(
                (at(queries, a * size), at(queries, b * size), at(queries, c * size)),
                (at(partials, a * pitch), at(partials, b * pitch), at(partials, c * pitch)),
                (own + t, own + u, own + v),
                (slopes[first - t * group], slopes[second - u * group], slopes[third - v * group]),
                third - first + 1,
                cache,
                at(pages, start // PAGE_SIZE * groups),
            )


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
                    query = row * heads + head * group
                    base = head * size * PAGE_SIZE
                    _attend_split(
                        at(partials, (query * SPLITS + split) * (size + PARTIAL_EXTRA)),
                        at(queries, query * size),
                        at(slopes, head * group),
                        (at(keys, base), at(values, base), groups, kv_heads * size * PAGE_SIZE, size, window),
                        at(pages, table_offsets[row] * groups),
                        position,
                        tokens,
                        split,
                        heads,
                        group,
                    )
                task += 1
        row += tokens


def merge(
    part: int, parts: int, rows: int, out: Pointer, partials: Pointer, positions: Pointer, heads: int, size: int
) -> None:
    """Combine each query's partial results, weighted by their softmax denominators."""
    pitch = size + PARTIAL_EXTRA
    for query in range(*part_range(rows * heads, part, parts)):
        first = at(partials, query * SPLITS * pitch)
        target = at(out, query * size)
        splits = min(SPLITS, positions[query // heads] // SEGMENT + 1)
        top = _LOWEST
        weights = np.float32(0)
        for split in range(splits):
            top = max(top, first[split * pitch + size])
        for split in range(splits):
            first[split * pitch + size] = math.exp(first[split * pitch + size] - top)
            weights += first[split * pitch + size] * first[split * pitch + size + 1]
        for i in range(0, size, WIDTH):
            sums = splat(0.0)
            for split in range(splits):
                sums = fma(load(at(first, split * pitch), i, size), first[split * pitch + size] / weights, sums)
            store(target, i, size, sums)
