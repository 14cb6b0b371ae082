"""Fold one segment of the context into the partial results of a run of queries, in float32."""

import numpy as np

from litgen.ops.batch import PAGE_SIZE
from litgen.ops.cpu.attention_tile import TILE_QUERIES, add_rows
from litgen.ops.cpu.partition import largest_within
from litgen.ops.cpu.simd import (
    WIDTH,
    Pointer,
    Vector,
    at,
    exp,
    fma,
    helper,
    inlined,
    keep_first,
    lanes,
    load,
    load_whole,
    maximum,
    reduce_sum,
    row_maxima,
    splat,
    stack_floats,
    store,
    store_whole,
    where_less,
)

# One KV head's keys and values, the page table's stride, a page's stride, the head size and the window.
type HeadCache = tuple[Pointer, Pointer, int, int, int, int]
# A run of queries that share a KV head: them, their partial results, their heads' slopes, and the heads to a token.
type Queries = tuple[Pointer, Pointer, Pointer, int]
type Tables = tuple[Pointer, Pointer]  # the page table from this segment on, and from the one to prefetch

SEGMENT = 4 * PAGE_SIZE
MOST_QUERIES = TILE_QUERIES[0]
TILE_SCORES = MOST_QUERIES * SEGMENT
TILE_LANES = MOST_QUERIES * WIDTH  # a vector for each query
assert PAGE_SIZE == WIDTH, "one vector holds a query's scores for one page"


@inlined
def partial_size(size: int) -> int:
    """Count a partial result's floats: weighted sums of values in whole vectors, then a cache line for the last two.

    Those are the highest score and the sum of the weights.
    """
    return (size + WIDTH - 1) // WIDTH * WIDTH + 16


@inlined
def write(key_page: Pointer, value_page: Pointer, slot: int, key: Pointer, value: Pointer, size: int) -> None:
    """Store one head's key and value in a slot of their pages."""
    for i in range(size):
        key_page[i * PAGE_SIZE + slot] = key[i]
    for i in range(0, size, WIDTH):
        store(at(value_page, slot * size), i, size, load(value, i, size))


@inlined
def visible_keys(first_position: int, last_position: int, window: int) -> range:
    """Return the keys of a segment that queries at these positions in it can see, from the start of a page."""
    start = max(0, first_position - window + 1) // PAGE_SIZE * PAGE_SIZE
    return range(start, min(last_position + 1, SEGMENT))


@inlined
def masked(value: Vector, first_key: int, position: int, window: int, filler: float) -> Vector:
    """Put `filler` in the lanes of a page's keys that the query at `position` cannot see."""
    if first_key + WIDTH <= position + 1 and first_key > position - window:
        return value
    ahead = lanes() + (first_key - position)
    return where_less(-window, ahead, where_less(ahead, 1.0, value, filler), filler)


@inlined
def hides_keys(tile: range, position: int, group: int, window: int) -> bool:
    """Say whether some query of a tile cannot see the whole segment."""
    return position + tile.start // group < SEGMENT - 1 or position + (tile.stop - 1) // group >= window


@inlined
def _bias_and_mask(scores: Pointer, run: Queries, tile: range, position: int, keys: range, window: int) -> None:
    _, _, slopes, group = run
    for query in range(tile.start, tile.stop):
        own = at(scores, (query - tile.start) * SEGMENT)
        token, head = divmod(query, group)
        for key in range(keys.start, keys.stop, PAGE_SIZE):
            seen = load_whole(own, key)
            if slopes[head]:
                seen = fma(lanes() + (key - position - token), slopes[head], seen)
            store_whole(own, key, masked(seen, key, position + token, window, -np.inf))


@helper
def update_maxima(scores: Pointer, run: Queries, tile: range, position: int, keys: range, cache: HeadCache) -> None:
    """Bias and mask a tile's scores, and rescale its queries' partial results to the highest score yet."""
    _, partials, slopes, group = run
    _, _, _, _, size, window = cache
    has_slopes = False
    for head in range(group):
        has_slopes |= slopes[head] != 0
    if has_slopes or hides_keys(tile, position, group, window):
        _bias_and_mask(scores, run, tile, position, keys, window)
    pitch = partial_size(size)
    count = tile.stop - tile.start
    highest = stack_floats(TILE_LANES)
    tops = stack_floats(WIDTH)
    shrinks = stack_floats(WIDTH)
    for index in range(count):
        tops[index] = partials[(tile.start + index + 1) * pitch - 2]
        own_highest = splat(tops[index])
        for key in range(keys.start, keys.stop, PAGE_SIZE):
            own_highest = maximum(own_highest, load_whole(scores, index * SEGMENT + key))
        store_whole(highest, index * WIDTH, own_highest)
    new_tops = keep_first(row_maxima(highest, MOST_QUERIES), count, 0.0)
    store_whole(shrinks, 0, exp(load(tops, 0, count) - new_tops))  # exactly 1 where the highest is unchanged
    store_whole(tops, 0, new_tops)
    for index in range(count):
        partial = at(partials, (tile.start + index) * pitch)
        for i in range(0, size, WIDTH):
            store_whole(partial, i, load_whole(partial, i) * shrinks[index])
        partial[pitch - 2] = tops[index]
        partial[pitch - 1] *= shrinks[index]


@inlined
def _to_weights(scores: Pointer, partials: Pointer, tile: range, keys: range, pitch: int) -> None:
    """Turn a tile's scores into softmax weights, and add those to its queries' denominators."""
    for query in range(tile.start, tile.stop):
        own = at(scores, (query - tile.start) * SEGMENT)
        stats = at(partials, (query + 1) * pitch - 2)
        top = stats[0]
        total = splat(0.0)
        for key in range(keys.start, keys.stop, PAGE_SIZE):
            weight = exp(load_whole(own, key) - top)
            store_whole(own, key, weight)
            total = total + weight
        stats[1] += reduce_sum(total)


@helper
def _add_values(
    num_queries: int, partials: Pointer, weights: Pointer, keys: range, cache: HeadCache, tables: Tables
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
def fold_scores(
    scores: Pointer, run: Queries, tile: range, position: int, keys: range, cache: HeadCache, tables: Tables
) -> None:
    """Add a segment's values to a tile's partial results, weighted by its scores, which are overwritten."""
    _, partials, _, group = run
    _, _, _, _, size, _ = cache
    pitch = partial_size(size)
    update_maxima(scores, run, tile, position, keys, cache)
    _to_weights(scores, partials, tile, keys, pitch)

    # A weight of zero does not hide a NaN, so a query must not touch a later token's value: other requests may share
    # the query's page and not that token.
    shared_end = min(position + tile.start // group + 1, keys.stop)
    _add_values(
        tile.stop - tile.start, at(partials, tile.start * pitch), scores, range(keys.start, shared_end), cache, tables
    )
    if shared_end < keys.stop:
        for query in range(tile.start, tile.stop):
            later = range(shared_end, min(position + query // group + 1, keys.stop))
            weights = at(scores, (query - tile.start) * SEGMENT)
            _add_values(np.int64(1), at(partials, query * pitch), weights, later, cache, tables)


@helper
def _attend_tile(run: Queries, tile: range, position: int, cache: HeadCache, tables: Tables) -> None:
    queries, _, _, group = run
    all_keys, values, groups, stride, size, window = cache
    scores = stack_floats(TILE_SCORES)
    keys = visible_keys(position + tile.start // group, position + (tile.stop - 1) // group, window)
    for key in range(keys.start, keys.stop, PAGE_SIZE):
        page = tables[0][key // PAGE_SIZE * groups] * stride
        sums = (at(scores, key), SEGMENT, False)
        rows = (at(all_keys, page), WIDTH, size, WIDTH)
        add_rows(tile.stop - tile.start, (*sums, at(queries, tile.start * size), size, *rows, at(values, page)))
    fold_scores(scores, run, tile, position, keys, cache, tables)


@helper
def attend(run: Queries, count: int, position: int, cache: HeadCache, tables: Tables) -> None:
    """Attend to a segment with `count` queries. `position` is the first's, counted from the segment's start."""
    first = max(0, -position) * run[3]
    while first < count:
        tile = range(first, first + largest_within(TILE_QUERIES, count - first))
        _attend_tile(run, tile, position, cache, tables)
        first = tile.stop
