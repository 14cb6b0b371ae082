"""The gated delta rule and the convolution before it. A task is one sequence and one vector's width of columns."""

import math

import numpy as np

from litgen.ops.batch import MAX_CONV_KERNEL_SIZE, MAX_KEY_SIZE, READ, SPAN, WRITE
from litgen.ops.cpu.partition import part_range
from litgen.ops.cpu.simd import (
    WIDTH,
    Pointer,
    Vector,
    at,
    exp,
    fma,
    inlined,
    load,
    reduce_sum,
    splat,
    stack_floats,
    store,
)

_WINDOW = MAX_CONV_KERNEL_SIZE * WIDTH
_STRIP = MAX_KEY_SIZE * WIDTH


@inlined
def _load_state(local: Pointer, pool: Pointer, slot: int, slot_size: int, count: int, pitch: int, width: int) -> None:
    """Copy a strip of a slot, or zeros if there is no slot."""
    if slot < 0:
        width = 0  # so `load` reads nothing and gives zeros
    for i in range(count):
        store(at(local, i * WIDTH), 0, WIDTH, load(at(pool, slot * slot_size + i * pitch), 0, width))


@inlined
def _store_state(local: Pointer, pool: Pointer, slot: int, slot_size: int, count: int, pitch: int, width: int) -> None:
    """Copy a strip back to a slot, if there is one."""
    if slot < 0:
        return
    for i in range(count):
        store(at(pool, slot * slot_size + i * pitch), 0, width, load(at(local, i * WIDTH), 0, WIDTH))


def convolve(
    part: int,
    parts: int,
    rows: int,
    out: Pointer,
    x: Pointer,
    weight: Pointer,
    pool: Pointer,
    positions: Pointer,
    states: Pointer,
    taps: int,
    channels: int,
) -> None:
    """Apply the causal depthwise convolution and SiLU, carrying each sequence's last inputs in the pool."""
    window = stack_floats(_WINDOW)  # the input at position p lies at p % taps
    for first in range(rows):
        if not states[3 * first + SPAN]:  # not a sequence's first row
            continue
        for strip in range(*part_range((channels + WIDTH - 1) // WIDTH, part, parts)):
            column = strip * WIDTH
            width = min(WIDTH, channels - column)
            slots = at(pool, column)
            _load_state(window, slots, states[3 * first + READ], taps * channels, taps, channels, width)
            for row in range(first, first + states[3 * first + SPAN]):
                if positions[row] < 0:
                    continue
                store(
                    at(window, positions[row] % taps * WIDTH), 0, WIDTH, load(at(x, row * channels + column), 0, width)
                )
                sums = splat(0.0)
                for tap in range(taps):
                    past = load(at(window, (positions[row] + 1 + tap) % taps * WIDTH), 0, WIDTH)
                    sums = fma(past, load(at(weight, tap * channels + column), 0, width), sums)
                store(at(out, row * channels + column), 0, width, sums / (1.0 + exp(0.0 - sums)))
                _store_state(window, slots, states[3 * row + WRITE], taps * channels, taps, channels, width)


@inlined
def _inverse_length(x: Pointer, size: int) -> float:
    squares = splat(0.0)
    for i in range(0, size, WIDTH):
        squares = fma(load(x, i, size), load(x, i, size), squares)
    return 1 / math.sqrt(reduce_sum(squares) + 1e-6)


@inlined
def _advance(
    state: Pointer, query: Pointer, key: Pointer, value: Vector, decay: float, beta: float, size: int
) -> Vector:
    """Take one token into a strip of a head's state, and return that strip of the token's output."""
    recalled = splat(0.0)
    output = splat(0.0)
    for i in range(size):
        recalled = fma(load(at(state, i * WIDTH), 0, WIDTH), key[i], recalled)
    unit = _inverse_length(key, size)
    delta = (value - recalled * (decay * unit)) * (beta * unit)
    for i in range(size):
        row = fma(delta, key[i], load(at(state, i * WIDTH), 0, WIDTH) * decay)
        store(at(state, i * WIDTH), 0, WIDTH, row)
        output = fma(row, query[i], output)
    return output * (_inverse_length(query, size) / math.sqrt(size))


def delta_rule(
    part: int,
    parts: int,
    rows: int,
    out: Pointer,
    qkv: Pointer,
    a: Pointer,
    b: Pointer,
    a_log: Pointer,
    dt_bias: Pointer,
    pool: Pointer,
    positions: Pointer,
    states: Pointer,
    key_heads: int,
    heads: int,
    key_size: int,
    size: int,
) -> None:
    """Run the gated delta rule through each sequence's tokens, carrying its state in the pool."""
    state = stack_floats(_STRIP)
    strips = (size + WIDTH - 1) // WIDTH
    keys_at = key_heads * key_size
    channels = 2 * key_heads * key_size + heads * size
    for row in range(*part_range(rows, part, parts)):
        if positions[row] < 0:  # padding gives zeros
            for i in range(0, heads * size, WIDTH):
                store(at(out, row * heads * size), i, heads * size, splat(0.0))
    for first in range(rows):
        if not states[3 * first + SPAN]:  # not a sequence's first row
            continue
        for task in range(*part_range(heads * strips, part, parts)):
            head = task // strips
            column = task % strips * WIDTH
            width = min(WIDTH, size - column)
            slots = at(pool, head * key_size * size + column)
            decay_rate = math.exp(reduce_sum(load(a_log, head, head + 1)))
            bias = reduce_sum(load(dt_bias, head, head + 1))
            _load_state(state, slots, states[3 * first + READ], heads * key_size * size, key_size, size, width)
            for row in range(first, first + states[3 * first + SPAN]):
                if positions[row] < 0:
                    continue
                dt = a[row * heads + head] + bias
                softplus = dt if dt > 20 else math.log1p(math.exp(dt))
                decay = np.float32(math.exp(-decay_rate * softplus))
                beta = 1 / (1 + math.exp(-b[row * heads + head]))
                query = at(qkv, row * channels + head // (heads // key_heads) * key_size)
                value = load(at(qkv, row * channels + 2 * keys_at + head * size + column), 0, width)
                output = _advance(state, query, at(query, keys_at), value, decay, beta, key_size)
                store(at(out, (row * heads + head) * size + column), 0, width, output)
                _store_state(state, slots, states[3 * row + WRITE], heads * key_size * size, key_size, size, width)
