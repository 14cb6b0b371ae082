"""The gated delta rule and the convolution before it. A task is one sequence and one vector's width of columns."""

import math
from typing import Any

import numpy as np

from litgen.ops.batch import MOST_KEY_SIZE, MOST_TAPS, READ, SPAN, WRITE
from litgen.ops.cpu.simd import WIDTH, at, exp, fma, inlined, load, share, splat, stack_floats, store, total

_WINDOW, _STRIP = MOST_TAPS * WIDTH, MOST_KEY_SIZE * WIDTH


@inlined
def _fetch(local: Any, pool: Any, slot: int, slot_size: int, count: int, pitch: int, width: int) -> None:
    """Copy a strip of a slot, or zeros if there is no slot."""
    for i in range(count):
        store(at(local, i * WIDTH), 0, WIDTH, load(at(pool, slot * slot_size + i * pitch), 0, width * (slot >= 0)))


@inlined
def _save(local: Any, pool: Any, slot: int, slot_size: int, count: int, pitch: int, width: int) -> None:
    for i in range(count if slot >= 0 else 0):
        store(at(pool, slot * slot_size + i * pitch), 0, width, load(at(local, i * WIDTH), 0, WIDTH))


def convolve(
    part: int, parts: int, rows: int, out: Any, x: Any, weight: Any, pool: Any, positions: Any, states: Any,
    taps: int, channels: int,
) -> None:  # fmt: skip
    window = stack_floats(_WINDOW)  # the input at position p lies at p % taps
    for first in range(rows):
        for strip in range(*share((channels + WIDTH - 1) // WIDTH if states[3 * first + SPAN] else 0, part, parts)):
            column = strip * WIDTH
            width, slots = min(WIDTH, channels - column), at(pool, column)
            _fetch(window, slots, states[3 * first + READ], taps * channels, taps, channels, width)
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
                _save(window, slots, states[3 * row + WRITE], taps * channels, taps, channels, width)


@inlined
def _inverse_length(x: Any, size: int) -> Any:
    squares = splat(0.0)
    for i in range(0, size, WIDTH):
        squares = fma(load(x, i, size), load(x, i, size), squares)
    return 1 / math.sqrt(total(squares) + 1e-6)


@inlined
def _advance(state: Any, query: Any, key: Any, value: Any, decay: float, rate: float, size: int) -> Any:
    """Take one token into a strip of a head's state, and return that strip of the answer to its query."""
    recalled = answer = splat(0.0)
    for i in range(size):
        recalled = fma(load(at(state, i * WIDTH), 0, WIDTH), key[i], recalled)
    unit = _inverse_length(key, size)
    correction = (value - recalled * (decay * unit)) * (rate * unit)
    for i in range(size):
        row = fma(correction, key[i], load(at(state, i * WIDTH), 0, WIDTH) * decay)
        store(at(state, i * WIDTH), 0, WIDTH, row)
        answer = fma(row, query[i], answer)
    return answer * (_inverse_length(query, size) / math.sqrt(size))


def delta_rule(
    part: int, parts: int, rows: int, out: Any, qkv: Any, forget: Any, learn: Any, log_rate: Any, forget_bias: Any,
    pool: Any, positions: Any, states: Any, key_heads: int, heads: int, key_size: int, size: int,
) -> None:  # fmt: skip
    state, strips = stack_floats(_STRIP), (size + WIDTH - 1) // WIDTH
    keys_at, channels = key_heads * key_size, 2 * key_heads * key_size + heads * size
    for row in range(*share(rows, part, parts)):
        for i in range(0, heads * size * (positions[row] < 0), WIDTH):
            store(at(out, row * heads * size), i, heads * size, splat(0.0))
    for first in range(rows):
        for task in range(*share(heads * strips if states[3 * first + SPAN] else 0, part, parts)):
            head, column = task // strips, task % strips * WIDTH
            width, slots = min(WIDTH, size - column), at(pool, head * key_size * size + column)
            speed, bias = math.exp(total(load(log_rate, head, head + 1))), total(load(forget_bias, head, head + 1))
            _fetch(state, slots, states[3 * first + READ], heads * key_size * size, key_size, size, width)
            for row in range(first, first + states[3 * first + SPAN]):
                if positions[row] < 0:
                    continue
                step = forget[row * heads + head] + bias
                decay = np.float32(math.exp(-speed * (step if step > 20 else math.log1p(math.exp(step)))))
                rate = 1 / (1 + math.exp(-learn[row * heads + head]))
                query = at(qkv, row * channels + head // (heads // key_heads) * key_size)
                value = load(at(qkv, row * channels + 2 * keys_at + head * size + column), 0, width)
                answer = _advance(state, query, at(query, keys_at), value, decay, rate, key_size)
                store(at(out, (row * heads + head) * size + column), 0, width, answer)
                _save(state, slots, states[3 * row + WRITE], heads * key_size * size, key_size, size, width)
