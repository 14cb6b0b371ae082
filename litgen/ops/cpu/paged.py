"""Paged causal attention in three kernels: write the cache, attend to parts of the context, and merge the parts.

The context is cut into stretches that are dealt in turn to `SPLITS` partial results, so that one long sequence occupies
several threads. The cuts depend on the keys' positions alone, never on the batch.
"""

import math

import numpy as np

from litgen.ops.batch import PAGE_SIZE
from litgen.ops.cpu import segments, segments16
from litgen.ops.cpu.partition import part_range
from litgen.ops.cpu.segments import SEGMENT, HeadCache, Queries, Tables, partial_size
from litgen.ops.cpu.simd import WIDTH, Pointer, at, fma, helper, inlined, load, load_one, splat, stack_floats, store

SPLITS = 4
STRETCH = 2 * SEGMENT  # keys in a row that go to one split. With fewer, short prompts have more results to merge.
QUERIES_PER_TASK = 192  # these share each segment while it is in cache
_LOWEST = np.float32(-3e38)
NO_SINK = np.float32(-np.inf)


@inlined
def first_query(row: int, kv_head: int, rows: int, group: int) -> int:
    """Order queries by KV head, then by token, so that those which read the same keys lie together."""
    return (kv_head * rows + row) * group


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
    head_words: int,
    heads: int,
    kv_heads: int,
    size: int,
    is_quantized: int,
) -> None:
    """Rotate and scale the queries, rotate the keys, and write keys and values to their pages."""
    group = heads // kv_heads
    for row in range(*part_range(rows, part, parts)):
        position = positions[row]
        if position < 0:
            continue
        source = at(qkv, row * (heads + 2 * kv_heads) * size)
        row_cos = at(cos, row * pairs)
        row_sin = at(sin, row * pairs)
        page = pages[(table_offsets[row] + position // PAGE_SIZE) * groups]
        slot = position % PAGE_SIZE
        for kv_head in range(kv_heads):
            first = first_query(row, kv_head, rows, group)
            scratch = at(queries, first * size)  # the key passes through here before the query comes
            _apply_rope(scratch, at(source, (heads + kv_head) * size), row_cos, row_sin, pairs, size, np.float32(1))
            value = at(source, (heads + kv_heads + kv_head) * size)
            base = (page * kv_heads + kv_head) * head_words
            if is_quantized:
                segments16.write(at(keys, base), at(values, base), slot, scratch, value, size)
            else:
                segments.write(at(keys, base), at(values, base), slot, scratch, value, size)
            for head in range(group):
                query = at(queries, (first + head) * size)
                _apply_rope(query, at(source, (kv_head * group + head) * size), row_cos, row_sin, pairs, size, scale[0])


@inlined
def run_length(row: int, rows: int, positions: Pointer, table_offsets: Pointer, group: int) -> int:
    """Count the tokens from this row on that attend together. They are all of one sequence."""
    tokens = 1
    while positions[row] >= 0 and row + tokens < rows and tokens * group < QUERIES_PER_TASK:
        if table_offsets[row + tokens] != table_offsets[row] or positions[row + tokens] < 0:
            break
        tokens += 1
    return tokens


@inlined
def count_splits(num_keys: int) -> int:
    return min(SPLITS, (num_keys + STRETCH - 1) // STRETCH)


@inlined
def next_segment(start: int) -> int:
    """Return the first key of a split's segment after the one at `start`."""
    following = start + SEGMENT
    if following % STRETCH == 0:
        following += (SPLITS - 1) * STRETCH
    return following


@inlined
def tables_at(pages: Pointer, groups: int, start: int, num_keys: int) -> Tables:
    following = next_segment(start)
    ahead = following if following + SEGMENT <= num_keys else start  # the table may end there
    return at(pages, start // PAGE_SIZE * groups), at(pages, ahead // PAGE_SIZE * groups)


@inlined
def clear_partials(partials: Pointer, count: int, size: int) -> None:
    pitch = partial_size(size)
    for query in range(count):
        partial = at(partials, query * pitch)
        for i in range(0, pitch, WIDTH):
            store(partial, i, pitch, splat(0.0))
        partial[pitch - 2] = _LOWEST


@helper
def _attend_split(
    run: Queries, steps: Pointer, cache: HeadCache, pages: Pointer, position: int, tokens: int, split: int
) -> None:
    """Attend to one split of the context, for the queries of consecutive tokens that share a KV head."""
    _, partials, _, group = run
    _, _, groups, _, size, window = cache
    count = tokens * group
    clear_partials(partials, count, size)
    following = split * STRETCH
    while following < position + tokens:
        start = following
        following = next_segment(start)
        if start + SEGMENT <= position - window:
            continue
        tables = tables_at(pages, groups, start, position + tokens)
        if steps is None:
            segments.attend(run, count, position - start, cache, tables)
        else:
            segments16.attend(run, steps, count, position - start, cache, tables)


def attend(
    part: int,
    parts: int,
    rows: int,
    partials: Pointer,
    queries: Pointer,
    query_steps: Pointer,
    keys: Pointer,
    values: Pointer,
    positions: Pointer,
    table_offsets: Pointer,
    pages: Pointer,
    groups: int,
    head_words: int,
    heads: int,
    kv_heads: int,
    size: int,
    window: int,
    slopes: Pointer,
) -> None:
    """Compute the partial results. A task is one split and one KV head, for a run of one sequence's tokens.

    With `query_steps`, the queries and the cache hold 16-bit integers. A KV head takes `head_words` of a page.
    """
    group = heads // kv_heads
    row = task = 0
    while row < rows:
        position = positions[row]
        tokens = run_length(row, rows, positions, table_offsets, group)
        for split in range(count_splits(position + tokens)):
            for head in range(kv_heads):
                if task % parts == part:
                    query = first_query(row, head, rows, group)
                    own_partials = at(partials, (split * rows * heads + query) * partial_size(size))
                    query_size = size if query_steps is None else size // 2
                    run = (at(queries, query * query_size), own_partials, at(slopes, head * group), group)
                    base = head * head_words
                    cache = (at(keys, base), at(values, base), groups, kv_heads * head_words, size, window)
                    table = at(pages, table_offsets[row] * groups)
                    _attend_split(run, at(query_steps, query), cache, table, position, tokens, split)
                task += 1
        row += tokens


@inlined
def merge_query(out: Pointer, first: Pointer, splits: int, split_stride: int, size: int, sink: np.float32) -> None:
    """Combine one query's partial results. Its sink is one more score, which has no value."""
    stats = at(first, partial_size(size) - 2)
    top = max(_LOWEST, sink)
    for split in range(splits):
        top = max(top, stats[split * split_stride])
    weights = stack_floats(SPLITS)
    total = np.float32(0) if sink == NO_SINK else math.exp(sink - top)
    for split in range(splits):
        highest = stats[split * split_stride]
        weights[split] = np.float32(1) if highest == top else math.exp(highest - top)
        total += weights[split] * stats[split * split_stride + 1]
    for i in range(0, size, WIDTH):
        sums = splat(0.0)
        for split in range(splits):
            sums = fma(load(at(first, split * split_stride), i, size), weights[split] / total, sums)
        store(out, i, size, sums)


def merge(
    part: int,
    parts: int,
    rows: int,
    out: Pointer,
    partials: Pointer,
    positions: Pointer,
    sinks: Pointer,
    heads: int,
    kv_heads: int,
    size: int,
) -> None:
    """Combine each query's partial results, weighted by their softmax denominators."""
    pitch = partial_size(size)
    split_stride = rows * heads * pitch
    group = heads // kv_heads
    for run in range(*part_range(rows * kv_heads, part, parts)):
        kv_head, row = divmod(run, rows)
        splits = count_splits(positions[row] + 1)
        for head in range(group):
            target = at(out, (row * heads + kv_head * group + head) * size)
            sink = NO_SINK
            if sinks is not None:
                sink = np.float32(load_one(sinks, kv_head * group + head))
            merge_query(target, at(partials, (run * group + head) * pitch), splits, split_stride, size, sink)
