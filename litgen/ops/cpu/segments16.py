"""Fold one segment of the context into the partial results of a run of queries, multiplying 16-bit integers.

The cache holds float32. A segment is rounded once for the whole run, each key and each value with a step of its own, so
that nothing depends on the tokens around it. As in `rounding16`, the norms of the two sides bound every sum.
"""

import math

import numpy as np

from litgen.ops.batch import PAGE_SIZE
from litgen.ops.cpu.attention_tile import TILE_QUERIES, add_row_pairs
from litgen.ops.cpu.partition import largest_within
from litgen.ops.cpu.rounding16 import MAX_BLOCK
from litgen.ops.cpu.segments import (
    SEGMENT,
    TILE_SCORES,
    HeadCache,
    Queries,
    Tables,
    masked,
    online_softmax,
    partial_size,
    visible_keys,
)
from litgen.ops.cpu.simd import (
    ROUNDER,
    WIDTH,
    Pointer,
    at,
    fma,
    helper,
    inlined,
    largest_magnitude,
    load_integers,
    load_whole,
    prefetch,
    reduce_sum,
    splat,
    sqrt,
    stack_floats,
    store_pairs,
    store_shorts,
    store_whole,
)

type _Rounded = tuple[Pointer, Pointer]  # words of two integers, and a step for each token

MAX_HEAD_SIZE = MAX_BLOCK
_SEGMENT_WORDS = SEGMENT * MAX_HEAD_SIZE // 2
_MOST_QUERIES = TILE_QUERIES[0]
_TILE_SUMS = _MOST_QUERIES * WIDTH
_KEY_NORM = np.float32(32700)
_LARGEST_VALUE = np.float32(8191)
_WEIGHT_NORM = np.float32(23000)  # times the largest norm of a segment's values in one channel, it is under 2**31
_TINY = np.float32(1e-30)


@inlined
def _prefetch_vector(pointer: Pointer, start: int) -> None:
    prefetch(at(pointer, start))
    prefetch(at(pointer, start + WIDTH // 2))


@helper
def _round_keys(out: Pointer, steps: Pointer, page: Pointer, size: int, ahead: Pointer) -> None:
    """Round a page of keys to (size / 2, PAGE_SIZE) pairs of channels. Each pass prefetches half a page."""
    even = splat(_TINY)
    odd = splat(0.0)
    for i in range(0, size * WIDTH, 2 * WIDTH):
        _prefetch_vector(ahead, i // 2)
        even = fma(load_whole(page, i), load_whole(page, i), even)
        odd = fma(load_whole(page, i + WIDTH), load_whole(page, i + WIDTH), odd)
    step = sqrt(even + odd) * (np.float32(1) / _KEY_NORM)
    store_whole(steps, 0, step)
    inverse = 1.0 / step
    for i in range(0, size * WIDTH, 2 * WIDTH):
        _prefetch_vector(ahead, (size * WIDTH + i) // 2)
        low = fma(load_whole(page, i), inverse, ROUNDER)
        high = fma(load_whole(page, i + WIDTH), inverse, ROUNDER)
        store_pairs(at(out, i // 2), low, high)


@helper
def _round_values(out: Pointer, largest: Pointer, page: Pointer, size: int, ahead: Pointer) -> None:
    """Round a page of values to (PAGE_SIZE / 2, size) pairs of tokens. Each pass prefetches half a page."""
    inverses = stack_floats(PAGE_SIZE)
    for token in range(PAGE_SIZE):
        for i in range(0, size // 2, WIDTH // 2):
            prefetch(at(ahead, token * size // 2 + i))
        largest[token] = largest_magnitude(at(page, token * size), size)
    store_whole(inverses, 0, _LARGEST_VALUE / (load_whole(largest, 0) + _TINY))
    for token in range(0, PAGE_SIZE, 2):
        for i in range(0, size, WIDTH):
            _prefetch_vector(ahead, (PAGE_SIZE + token) * size // 2 + i)
            low = fma(load_whole(page, token * size + i), inverses[token], ROUNDER)
            high = fma(load_whole(page, (token + 1) * size + i), inverses[token + 1], ROUNDER)
            store_pairs(at(out, token // 2 * size + i), low, high)


@helper
def _round_weights(
    weights: Pointer, steps: Pointer, largest: Pointer, positions: tuple[range, int, int], keys: range, window: int
) -> None:
    """Scale a tile's weights by their values' sizes, and round each query's to 16 bits in place."""
    tile, position, group = positions
    for query in range(tile.stop - tile.start):
        own = at(weights, query * SEGMENT)
        own_position = position + (tile.start + query) // group
        squares = splat(_TINY)
        for key in range(keys.start, keys.stop, PAGE_SIZE):  # a value that the query cannot see may be NaN
            weight = masked(load_whole(own, key) * load_whole(largest, key), key, own_position, window, 0.0)
            store_whole(own, key, weight)
            squares = fma(weight, weight, squares)
        steps[query] = math.sqrt(reduce_sum(squares)) * (np.float32(1) / _WEIGHT_NORM)
    for query in range(tile.stop - tile.start):
        own = at(weights, query * SEGMENT)
        inverse = np.float32(1) / steps[query]
        for key in range(keys.start, keys.stop, PAGE_SIZE):
            store_shorts(at(own, key // 2), fma(load_whole(own, key), inverse, ROUNDER))


@helper
def _attend_tile(
    run: Queries, query_steps: Pointer, tile: range, position: int, cache: HeadCache, segment: tuple[_Rounded, _Rounded]
) -> None:
    queries, partials, _, group = run
    _, _, _, _, size, window = cache
    (key_words, key_steps), (value_words, largest_values) = segment
    num_pairs = size // 2
    keys = visible_keys(position + tile.start // group, position + (tile.stop - 1) // group, window)
    scores = stack_floats(TILE_SCORES)
    for key in range(keys.start, keys.stop, PAGE_SIZE):
        factors = (at(queries, tile.start * num_pairs), num_pairs)
        rows = at(key_words, key * num_pairs)
        add_row_pairs(
            tile.stop - tile.start, (at(scores, key), SEGMENT, False, *factors, rows, WIDTH, num_pairs, WIDTH, None)
        )
    for query in range(tile.start, tile.stop):
        own = at(scores, (query - tile.start) * SEGMENT)
        for key in range(keys.start, keys.stop, PAGE_SIZE):
            store_whole(own, key, load_integers(at(own, key)) * load_whole(key_steps, key) * query_steps[query])
    online_softmax(scores, run, tile, position, keys, cache)

    weight_steps = stack_floats(_MOST_QUERIES)
    _round_weights(scores, weight_steps, largest_values, (tile, position, group), keys, window)
    sums = stack_floats(_TILE_SUMS)
    first_pair = keys.start // 2
    num_key_pairs = (keys.stop + 1) // 2 - first_pair
    for i in range(0, size, WIDTH):
        factors = (at(scores, first_pair), SEGMENT)
        rows = at(value_words, first_pair * size + i)
        add_row_pairs(tile.stop - tile.start, (sums, WIDTH, False, *factors, rows, size, num_key_pairs, WIDTH, None))
        for query in range(tile.stop - tile.start):
            partial = at(partials, (tile.start + query) * partial_size(size))
            step = weight_steps[query] * (np.float32(1) / _LARGEST_VALUE)
            store_whole(partial, i, fma(load_integers(at(sums, query * WIDTH)), step, load_whole(partial, i)))


@helper
def attend(run: Queries, query_steps: Pointer, count: int, position: int, cache: HeadCache, tables: Tables) -> None:
    """Attend to a segment with `count` queries. `position` is the first's, counted from the segment's start."""
    keys, values, groups, stride, size, window = cache
    group = run[3]
    key_words = stack_floats(_SEGMENT_WORDS)
    key_steps = stack_floats(SEGMENT)
    value_words = stack_floats(_SEGMENT_WORDS)
    largest_values = stack_floats(SEGMENT)
    visible = visible_keys(position, position + count // group - 1, window)
    for key in range(visible.start, visible.stop, PAGE_SIZE):
        entry = key // PAGE_SIZE * groups
        page = tables[0][entry] * stride
        next_page = tables[0][entry + groups] if key + PAGE_SIZE < visible.stop else tables[1][0]
        _round_keys(at(key_words, key * size // 2), at(key_steps, key), at(keys, page), size, at(values, page))
        _round_values(
            at(value_words, key * size // 2),
            at(largest_values, key),
            at(values, page),
            size,
            at(keys, next_page * stride),
        )

    segment = ((key_words, key_steps), (value_words, largest_values))
    first = max(0, -position) * group
    while first < count:
        tile = range(first, first + largest_within(TILE_QUERIES, count - first))
        _attend_tile(run, query_steps, tile, position, cache, segment)
        first = tile.stop
