"""Latent attention, with the up-projection absorbed into the queries and the result.

Every head then attends to the cached latents themselves, as keys and as values. They are stored once, a token to a row,
and are transposed for the scores as they are read. Heads are dealt into groups, which `paged` takes for KV heads.

An absorbed query is its latent part, padded to whole vectors, and then its rotary part.
"""

import numpy as np

from litgen.ops.batch import PAGE_SIZE
from litgen.ops.cpu import paged, segments
from litgen.ops.cpu.adapters import add_low_rank, own_ranks
from litgen.ops.cpu.attention_tile import TILE_QUERIES, add_rows, transpose_square
from litgen.ops.cpu.matmul import multiply_part
from litgen.ops.cpu.partition import largest_within, part_range
from litgen.ops.cpu.segments import SEGMENT, HeadCache, Queries, Tables, partial_size
from litgen.ops.cpu.simd import LANES, WIDTH, Pointer, at, helper, inlined, load, prefetch, stack_floats, store

type _RotaryKeys = tuple[Pointer, int]  # their pool, and the size of one

_MOST_HEADS_IN_A_GROUP = 16
_MOST_SCORES = (paged.QUERIES_PER_TASK + _MOST_HEADS_IN_A_GROUP) * SEGMENT
_CHANNELS = 128  # of a page, that are transposed at a time
_TRANSPOSED_FLOATS = _CHANNELS * PAGE_SIZE
_BLOCK_ROWS = 16  # of the up-projection, that are widened to float32 at a time
_BLOCK_COLUMNS = 512
_BLOCK_FLOATS = _BLOCK_ROWS * _BLOCK_COLUMNS
_AHEAD = 4096  # weights


def count_groups(num_heads: int) -> int:
    """Return the fewest equal groups of heads that are small enough."""
    sizes = range(_MOST_HEADS_IN_A_GROUP, 0, -1)
    return num_heads // next(size for size in sizes if num_heads % size == 0)


@inlined
def padded(latent_size: int) -> int:
    return (latent_size + WIDTH - 1) // WIDTH * WIDTH


@inlined
def _query_index(row: int, head: int, rows: int, group: int) -> int:
    return paged.first_query(row, head // group, rows, group) + head % group


@helper
def _rotate(
    out: Pointer, stride: int, x: Pointer, cos: Pointer, sin: Pointer, pairs: int, interleaved: int, scale: float
) -> None:
    """Write the pairs' first values and then their second, `stride` apart."""
    for pair in range(pairs):
        first = x[2 * pair] if interleaved else x[pair]
        second = x[2 * pair + 1] if interleaved else x[pairs + pair]
        out[pair * stride] = (first * cos[pair] - second * sin[pair]) * scale
        out[(pairs + pair) * stride] = (second * cos[pair] + first * sin[pair]) * scale


def write(
    part: int,
    parts: int,
    rows: int,
    keys: Pointer,
    latents: Pointer,
    new_keys: Pointer,
    new_latents: Pointer,
    cos: Pointer,
    sin: Pointer,
    pairs: int,
    interleaved: int,
    positions: Pointer,
    table_offsets: Pointer,
    pages: Pointer,
    groups: int,
    size: int,
) -> None:
    """Write each token's rotated key and its latent to their pages."""
    for row in range(*part_range(rows, part, parts)):
        position = positions[row]
        if position < 0:
            continue
        page = pages[(table_offsets[row] + position // PAGE_SIZE) * groups]
        slot = position % PAGE_SIZE
        key = at(keys, page * 2 * pairs * PAGE_SIZE + slot)
        angles = (at(cos, row * pairs), at(sin, row * pairs), pairs, interleaved)
        _rotate(key, np.int64(PAGE_SIZE), at(new_keys, row * 2 * pairs), *angles, np.float32(1))
        latent = at(latents, (page * PAGE_SIZE + slot) * size)
        for i in range(0, size, WIDTH):
            store(latent, i, size, load(at(new_latents, row * size), i, size))


@helper
def _absorb_head(
    out: tuple[Pointer, int], x: tuple[Pointer, int], rows: int, weight: Pointer, inputs: int, size: int, scale: float
) -> None:
    """Compute `x @ weight * scale`, where `out` and `x` each come with the stride of their rows."""
    sums, sums_stride = out
    factors, factors_stride = x
    block = stack_floats(_BLOCK_FLOATS)
    for first in range(0, inputs, _BLOCK_ROWS):
        count = min(_BLOCK_ROWS, inputs - first)
        for column in range(0, size, _BLOCK_COLUMNS):
            width = min(_BLOCK_COLUMNS, size - column)
            for index in range(count):
                source = at(weight, (first + index) * size + column)
                for i in range(0, width, WIDTH):
                    prefetch(at(source, i + _AHEAD))
                    store(at(block, index * _BLOCK_COLUMNS), i, width, load(source, i, width) * scale)
            row = 0
            while row < rows:
                tile_rows = largest_within(TILE_QUERIES, rows - row)
                own = (at(factors, row * factors_stride + first), factors_stride)
                for i in range(0, width, WIDTH):
                    target = (at(sums, row * sums_stride + column + i), sums_stride, first > 0)
                    add_rows(tile_rows, (*target, *own, at(block, i), _BLOCK_COLUMNS, count, width - i, block))
                row += tile_rows


def absorb(
    part: int,
    parts: int,
    rows: int,
    out: Pointer,
    queries: Pointer,
    weight: Pointer,
    lora_down: Pointer,
    lora_up: Pointer,
    lora_starts: Pointer,
    lora_ids: Pointer,
    cos: Pointer,
    sin: Pointer,
    pairs: int,
    interleaved: int,
    scale: Pointer,
    heads: int,
    group: int,
    size: int,
    plain_size: int,
    value_size: int,
) -> None:
    """Take each head's queries into the latent space, rotate their rotary parts, and scale both."""
    head_size = plain_size + 2 * pairs
    pitch = padded(size) + 2 * pairs
    outputs = plain_size + value_size  # of the up-projection, for each head
    for head in range(*part_range(heads, part, parts)):
        targets = (at(out, _query_index(0, head, rows, group) * pitch), group * pitch)
        sources = (at(queries, head * head_size), heads * head_size)
        _absorb_head(targets, sources, rows, at(weight, head * outputs * size), plain_size, size, scale[0])
        for row in range(rows):
            target = at(out, _query_index(row, head, rows, group) * pitch)
            query = at(queries, (row * heads + head) * head_size)
            angles = (at(cos, row * pairs), at(sin, row * pairs), pairs, interleaved)
            _rotate(at(target, padded(size)), np.int64(1), at(query, plain_size), *angles, scale[0])
            if lora_starts is not None:
                first = (at(lora_up, head * outputs), heads * outputs, plain_size)
                ranks = own_ranks(lora_starts, lora_ids, row)
                add_low_rank(target, query, first, (lora_down, size, size), ranks, scale[0])


@inlined
def _transpose(target: Pointer, page: Pointer, channels: int, size: int) -> None:
    """Lay some channels of a page of latents out as a page of keys."""
    whole = channels - channels % LANES
    for token in range(0, PAGE_SIZE, LANES):
        for channel in range(0, whole, LANES):
            transpose_square(at(target, channel * PAGE_SIZE + token), PAGE_SIZE, at(page, token * size + channel), size)
    for channel in range(whole, channels):
        for token in range(PAGE_SIZE):
            target[channel * PAGE_SIZE + token] = page[token * size + channel]


@helper
def _add_scores(
    scores: Pointer, accumulate: bool, queries: Pointer, pitch: int, which: range, keys: Pointer, channels: int
) -> None:
    first = which.start
    while first < which.stop:
        count = largest_within(TILE_QUERIES, which.stop - first)
        sums = (at(scores, first * SEGMENT), SEGMENT, accumulate)
        add_rows(count, (*sums, at(queries, first * pitch), pitch, keys, WIDTH, channels, WIDTH, keys))
        first += count


@helper
def _attend_segment(
    run: Queries, count: int, position: int, rotary: _RotaryKeys, cache: HeadCache, tables: Tables
) -> None:
    """Attend to a segment with `count` queries. `position` is the first's, counted from the segment's start."""
    queries, _, _, group = run
    keys, rotary_size = rotary
    _, latents, groups, stride, size, window = cache
    pitch = padded(size) + rotary_size
    scores = stack_floats(_MOST_SCORES)
    transposed = stack_floats(_TRANSPOSED_FLOATS)
    first = max(0, -position) * group
    which = range(first, count)
    for key in range(0, min(position + count // group, SEGMENT), PAGE_SIZE):
        page = tables[0][key // PAGE_SIZE * groups]
        rotary_keys = at(keys, page * rotary_size * PAGE_SIZE)
        _add_scores(at(scores, key), np.bool_(False), at(queries, padded(size)), pitch, which, rotary_keys, rotary_size)
        for channel in range(0, size, _CHANNELS):
            channels = min(_CHANNELS, size - channel)
            _transpose(transposed, at(latents, page * stride + channel), channels, size)
            _add_scores(at(scores, key), np.bool_(True), at(queries, channel), pitch, which, transposed, channels)
    while first < count:
        tile = range(first, first + largest_within(TILE_QUERIES, count - first))
        visible = segments.visible_keys(position + tile.start // group, position + (tile.stop - 1) // group, window)
        segments.fold_scores(at(scores, first * SEGMENT), run, tile, position, visible, cache, tables)
        first = tile.stop


def attend(
    part: int,
    parts: int,
    rows: int,
    partials: Pointer,
    queries: Pointer,
    keys: Pointer,
    latents: Pointer,
    positions: Pointer,
    table_offsets: Pointer,
    pages: Pointer,
    groups: int,
    heads: int,
    group: int,
    size: int,
    rotary_size: int,
    window: int,
    slopes: Pointer,
) -> None:
    """Compute the partial results. A task is one split and one group of heads, for a run of one sequence's tokens."""
    cache = (latents, latents, groups, PAGE_SIZE * size, size, window)
    row = task = 0
    while row < rows:
        position = positions[row]
        tokens = paged.run_length(row, rows, positions, table_offsets, group)
        end = position + tokens
        table = at(pages, table_offsets[row] * groups)
        for split in range(paged.count_splits(end)):
            for head in range(0, heads, group):
                if task % parts == part:
                    query = _query_index(row, head, rows, group)
                    own_partials = at(partials, (split * rows * heads + query) * partial_size(size))
                    run = (at(queries, query * (padded(size) + rotary_size)), own_partials, slopes, group)
                    paged.clear_partials(own_partials, tokens * group, size)
                    start = split * paged.STRETCH
                    while start < end:
                        tables = paged.tables_at(table, groups, start, end)
                        _attend_segment(run, tokens * group, position - start, (keys, rotary_size), cache, tables)
                        start = paged.next_segment(start)
                task += 1
        row += tokens


def expand(
    part: int,
    parts: int,
    rows: int,
    out: Pointer,
    merged: Pointer,
    by_head: Pointer,
    partials: Pointer,
    positions: Pointer,
    weight: Pointer,
    lora_down: Pointer,
    lora_up: Pointer,
    lora_starts: Pointer,
    lora_ids: Pointer,
    heads: int,
    group: int,
    size: int,
    plain_size: int,
    value_size: int,
) -> None:
    """Merge each head's partial results, and project them up to values. `merged` and `by_head` are scratch."""
    outputs = plain_size + value_size
    split_stride = rows * heads * partial_size(size)
    for head in range(*part_range(heads, part, parts)):
        latents = at(merged, head * rows * size)
        values = at(by_head, head * rows * value_size)
        for row in range(rows):
            partial = at(partials, _query_index(row, head, rows, group) * partial_size(size))
            splits = paged.count_splits(positions[row] + 1)
            paged.merge_query(at(latents, row * size), partial, splits, split_stride, size, paged.NO_SINK)
        first_output = head * outputs + plain_size
        multiply_part(
            np.int64(0), np.int64(1), rows, values, latents, at(weight, first_output * size), value_size, size
        )
        for row in range(rows):
            target = at(out, (row * heads + head) * value_size)
            for i in range(0, value_size, WIDTH):
                store(target, i, value_size, load(at(values, row * value_size), i, value_size))
            if lora_starts is not None:
                second = (at(lora_up, first_output), heads * outputs, value_size)
                ranks = own_ranks(lora_starts, lora_ids, row)
                add_low_rank(target, at(latents, row * size), (lora_down, size, size), second, ranks, np.float32(1))
