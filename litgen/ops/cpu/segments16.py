"""Write a cache of 16-bit integers, and fold one segment of it into the partial results of a run of queries.

`litgen.ops.quantized_kv` defines the format. Here its pages are addressed in words of two integers. Queries and softmax
weights are rounded too, and as in `rounding16`, the norms of the two sides bound every sum.
"""

import math

import numpy as np

from litgen.ops.batch import PAGE_SIZE
from litgen.ops.cpu.attention_tile import TILE_QUERIES, add_row_pairs
from litgen.ops.cpu.partition import largest_within
from litgen.ops.cpu.segments import (
    MOST_QUERIES,
    SEGMENT,
    TILE_LANES,
    TILE_SCORES,
    HeadCache,
    Queries,
    Tables,
    hides_keys,
    masked,
    partial_size,
    update_maxima,
    visible_keys,
)
from litgen.ops.cpu.simd import (
    ROUNDER,
    WIDTH,
    Pointer,
    at,
    fast_exp,
    fma,
    helper,
    inlined,
    keep_first,
    largest_magnitude,
    load_whole,
    prefetch,
    reduce_sum,
    row_sums,
    splat,
    sqrt,
    stack_floats,
    store_alternate_shorts,
    store_shorts,
    store_whole,
)
from litgen.ops.quantized_kv import KEY_NORM, LARGEST_VALUE, TINY

_WEIGHT_NORM = 23000  # times the largest norm of a segment's values in one channel, it is under 2**31
_TINY = np.float32(TINY)
_PAIRS_PER_PAGE = PAGE_SIZE // 2


@inlined
def _steps(page: Pointer, size: int) -> Pointer:
    """Find the steps in one head's part of a page."""
    return at(page, size * _PAIRS_PER_PAGE)


@inlined
def write(key_page: Pointer, value_page: Pointer, slot: int, key: Pointer, value: Pointer, size: int) -> None:
    """Round one head's key and value, and store them in a slot of their pages. The key is overwritten."""
    squares = splat(0.0)
    for i in range(0, size, WIDTH):
        squares = fma(load_whole(key, i), load_whole(key, i), squares)
    step = math.sqrt(reduce_sum(squares) + _TINY) * np.float32(1 / KEY_NORM)
    _steps(key_page, size)[slot] = step
    for i in range(0, size, WIDTH):
        store_shorts(at(key, i // 2), fma(load_whole(key, i), np.float32(1) / step, ROUNDER))
    for pair in range(size // 2):
        key_page[pair * PAGE_SIZE + slot] = key[pair]

    step = (largest_magnitude(value, size) + _TINY) * np.float32(1 / LARGEST_VALUE)
    _steps(value_page, size)[slot] = step
    for i in range(0, size, WIDTH):
        rounded = fma(load_whole(value, i), np.float32(1) / step, ROUNDER)
        store_alternate_shorts(at(value_page, slot // 2 * size + i), slot % 2, rounded)


@inlined
def _prefetch_steps(page: Pointer, size: int) -> None:
    prefetch(_steps(page, size))
    prefetch(at(_steps(page, size), PAGE_SIZE // 2))


@inlined
def _round_weights(
    scores: Pointer,
    steps: Pointer,
    run: Queries,
    tile: range,
    position: int,
    keys: range,
    cache: HeadCache,
    pages: Pointer,
) -> None:
    """Turn a tile's scores into softmax weights times their values' steps, and round each query's in place."""
    _, partials, _, group = run
    _, values, groups, stride, size, window = cache
    pitch = partial_size(size)
    count = tile.stop - tile.start
    value_steps = stack_floats(SEGMENT)
    for key in range(keys.start, keys.stop, PAGE_SIZE):
        page = at(values, pages[key // PAGE_SIZE * groups] * stride)
        magnitudes = load_whole(_steps(page, size), 0) * LARGEST_VALUE  # a step's square could underflow
        store_whole(value_steps, key, magnitudes)
    totals = stack_floats(TILE_LANES)
    all_squares = stack_floats(TILE_LANES)
    is_masked = hides_keys(tile, position, group, window)
    for index in range(count):
        own = at(scores, index * SEGMENT)
        top = partials[(tile.start + index + 1) * pitch - 2]
        total = splat(0.0)
        squares = splat(_TINY)
        for key in range(keys.start, keys.stop, PAGE_SIZE):
            weight = fast_exp(load_whole(own, key) - top)
            total = total + weight
            weight = weight * load_whole(value_steps, key)
            if is_masked:  # a value that the query cannot see may be NaN
                weight = masked(weight, key, position + (tile.start + index) // group, window, 0.0)
            store_whole(own, key, weight)
            squares = fma(weight, weight, squares)
        store_whole(totals, index * WIDTH, total)
        store_whole(all_squares, index * WIDTH, squares)
    store_whole(totals, 0, row_sums(totals, MOST_QUERIES))
    norms = sqrt(keep_first(row_sums(all_squares, MOST_QUERIES), count, 1.0))  # spare lanes may be denormal, and slow
    store_whole(steps, 0, norms * (1 / _WEIGHT_NORM / LARGEST_VALUE))
    inverses = stack_floats(WIDTH)
    store_whole(inverses, 0, _WEIGHT_NORM / norms)
    for index in range(count):
        partials[(tile.start + index + 1) * pitch - 1] += totals[index]
        own = at(scores, index * SEGMENT)
        inverse = inverses[index]
        for key in range(keys.start, keys.stop, PAGE_SIZE):
            store_shorts(at(own, key // 2), fma(load_whole(own, key), inverse, ROUNDER))


@helper
def _attend_tile(
    run: Queries, query_steps: Pointer, tile: range, position: int, cache: HeadCache, tables: Tables
) -> None:
    queries, partials, _, group = run
    all_keys, values, groups, stride, size, window = cache
    pages, next_pages = tables
    count = tile.stop - tile.start
    num_pairs = size // 2
    keys = visible_keys(position + tile.start // group, position + (tile.stop - 1) // group, window)

    scores = stack_floats(TILE_SCORES)
    for key in range(keys.start, keys.stop, PAGE_SIZE):
        entry = key // PAGE_SIZE * groups
        page = pages[entry] * stride
        _prefetch_steps(at(values, page), size)
        _prefetch_steps(at(all_keys, next_pages[entry] * stride), size)
        sums = (at(scores, key), SEGMENT, False)
        factors = (at(queries, tile.start * num_pairs), num_pairs)
        rows = (all_keys, WIDTH, num_pairs, WIDTH, values)
        paging = (at(pages, entry), at(pages, entry), groups, 1, stride)
        steps = (at(query_steps, tile.start), _steps(at(all_keys, page), size))
        add_row_pairs(count, (*sums, *factors, *rows), paging, *steps)
    update_maxima(scores, run, tile, position, keys, cache)

    weight_steps = stack_floats(WIDTH)
    _round_weights(scores, weight_steps, run, tile, position, keys, cache, pages)
    first_page = keys.start // PAGE_SIZE
    num_pages = (keys.stop + PAGE_SIZE - 1) // PAGE_SIZE - first_page
    paging = (at(pages, first_page * groups), at(next_pages, first_page * groups), groups, num_pages, stride)
    for i in range(0, size, WIDTH):
        sums = (at(partials, tile.start * partial_size(size) + i), partial_size(size), True)
        factors = (at(scores, keys.start // 2), SEGMENT)
        rows = (at(values, i), size, _PAIRS_PER_PAGE, WIDTH, at(all_keys, i * _PAIRS_PER_PAGE))
        add_row_pairs(count, (*sums, *factors, *rows), paging, weight_steps, None)


@helper
def attend(run: Queries, query_steps: Pointer, count: int, position: int, cache: HeadCache, tables: Tables) -> None:
    """Attend to a segment with `count` queries. `position` is the first's, counted from the segment's start."""
    first = max(0, -position) * run[3]
    while first < count:
        tile = range(first, first + largest_within(TILE_QUERIES, count - first))
        _attend_tile(run, query_steps, tile, position, cache, tables)
        first = tile.stop
