"""The gated delta rule and the convolution before it. The programs of a sequence's first row walk all its tokens."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from litgen.ops.batch import READ, SPAN, WRITE, ForwardBatch, GatedDeltaSpec
from litgen.ops.cuda.launch import launch

_SPAN, _READ, _WRITE = map(constexpr, (SPAN, READ, WRITE))
_CHANNELS_AT_ONCE, _COLUMNS_AT_ONCE = 256, 32


@triton.jit
def _if_held(inside: tensor, slot: tensor) -> tensor:
    # `inside & (slot >= 0)` comes out as integers in Triton 3.9's interpreter, which refuses them as a mask.
    return tl.where(slot >= 0, inside, False)


@triton.jit
def _convolve(
    out: tensor, x: tensor, weight: tensor, pool: tensor, positions: tensor, states: tensor,
    TAPS: constexpr, T: constexpr, CHANNELS: constexpr, C: constexpr,
) -> None:  # fmt: skip
    first = tl.program_id(0)
    count = tl.load(states + 3 * first + _SPAN)
    if count > 0:
        t, c = tl.arange(0, T)[:, None], tl.program_id(1) * C + tl.arange(0, C)
        inside, at = (t < TAPS) & (c < CHANNELS)[None, :], t * CHANNELS + c[None, :]
        slot = tl.load(states + 3 * first + _READ).to(tl.int64)
        window = tl.load(
            pool + slot * TAPS * CHANNELS + at, _if_held(inside, slot), other=0.0
        )  # position p at p % TAPS
        for row in range(first, first + count):
            position, target = tl.load(positions + row), tl.load(states + 3 * row + _WRITE).to(tl.int64)
            if position >= 0:
                here = tl.cast(row, tl.int64) * CHANNELS + c
                window = tl.where(t == position % TAPS, tl.load(x + here, c < CHANNELS).to(tl.float32)[None, :], window)
                taps = tl.load(
                    weight + (t + TAPS - 1 - position % TAPS) % TAPS * CHANNELS + c[None, :], inside, other=0.0
                )
                sums = tl.sum(window * taps, 0)
                tl.store(out + here, sums * tl.sigmoid(sums), c < CHANNELS)
                tl.store(pool + target * TAPS * CHANNELS + at, window, _if_held(inside, target))


@triton.jit
def _delta_rule(
    out: tensor, qkv: tensor, forget: tensor, learn: tensor, log_rate: tensor, forget_bias: tensor,
    pool: tensor, positions: tensor, states: tensor,
    KEY_HEADS: constexpr, HEADS: constexpr, KEY_SIZE: constexpr, SIZE: constexpr, K: constexpr, V: constexpr,
) -> None:  # fmt: skip
    first, head = tl.program_id(0), tl.program_id(1)
    count = tl.load(states + 3 * first + _SPAN)
    if count > 0:
        k, v = tl.arange(0, K), tl.program_id(2) * V + tl.arange(0, V)
        inside, at = (k < KEY_SIZE)[:, None] & (v < SIZE)[None, :], (head * KEY_SIZE + k[:, None]) * SIZE + v[None, :]
        slot = tl.load(states + 3 * first + _READ).to(tl.int64)
        state = tl.load(pool + slot * HEADS * KEY_SIZE * SIZE + at, _if_held(inside, slot), other=0.0)
        speed, bias = tl.exp(tl.load(log_rate + head).to(tl.float32)), tl.load(forget_bias + head).to(tl.float32)
        for row in range(first, first + count):
            target = tl.load(states + 3 * row + _WRITE).to(tl.int64)
            if tl.load(positions + row) >= 0:
                source = qkv + tl.cast(row, tl.int64) * (2 * KEY_HEADS * KEY_SIZE + HEADS * SIZE)
                own = source + head // (HEADS // KEY_HEADS) * KEY_SIZE + k
                query = tl.load(own, k < KEY_SIZE, other=0.0).to(tl.float32)
                key = tl.load(own + KEY_HEADS * KEY_SIZE, k < KEY_SIZE, other=0.0).to(tl.float32)
                value = tl.load(source + 2 * KEY_HEADS * KEY_SIZE + head * SIZE + v, v < SIZE, other=0.0)
                query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * KEY_SIZE)
                key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
                step = tl.load(forget + row * HEADS + head).to(tl.float32) + bias
                state *= tl.exp(-speed * tl.where(step > 20, step, tl.log(1 + tl.exp(step))))
                rate = tl.sigmoid(tl.load(learn + row * HEADS + head).to(tl.float32))
                state += key[:, None] * ((value - tl.sum(state * key[:, None], 0)) * rate)[None, :]
                answer = tl.sum(state * query[:, None], 0)
                tl.store(out + (tl.cast(row, tl.int64) * HEADS + head) * SIZE + v, answer, v < SIZE)
                tl.store(pool + target * HEADS * KEY_SIZE * SIZE + at, state, _if_held(inside, target))


def gated_delta_rule(
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    batch: ForwardBatch,
    pool: tuple[Tensor, Tensor],
    shape: GatedDeltaSpec,
) -> Tensor:
    (x, *gates), (conv, *rates) = inputs, weights
    paging, rows = (batch.device_metadata.positions, batch.device_metadata.states), len(batch.metadata.positions)
    mixed, out = x.new_empty(x.shape), x.new_zeros(*x.shape[:-1], shape.value_heads * shape.value_size)
    launch(
        _convolve, (rows, triton.cdiv(shape.channels, _CHANNELS_AT_ONCE)), mixed, x, conv, pool[0], *paging,
        TAPS=shape.taps, T=triton.next_power_of_2(shape.taps), CHANNELS=shape.channels, C=_CHANNELS_AT_ONCE,
    )  # fmt: skip
    launch(
        _delta_rule, (rows, shape.value_heads, triton.cdiv(shape.value_size, _COLUMNS_AT_ONCE)),
        out, mixed, *gates, *rates, pool[1], *paging,
        KEY_HEADS=shape.key_heads, HEADS=shape.value_heads, KEY_SIZE=shape.key_size, SIZE=shape.value_size,
        K=triton.next_power_of_2(shape.key_size), V=_COLUMNS_AT_ONCE,
    )  # fmt: skip
    return out
