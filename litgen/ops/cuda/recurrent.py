"""The gated delta rule and the convolution before it. The programs of a sequence's first row walk all its tokens."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from litgen.ops.batch import READ, SPAN, WRITE, ForwardBatch, GatedDeltaSpec
from litgen.ops.cuda.launch import launch

_SPAN, _READ, _WRITE = map(constexpr, (SPAN, READ, WRITE))
_CHANNELS_AT_ONCE = 256
_COLUMNS_AT_ONCE = 32


@triton.jit
def _if_held(mask: tensor, slot: tensor) -> tensor:
    # `mask & (slot >= 0)` comes out as integers in Triton 3.9's interpreter, which refuses them as a mask.
    return tl.where(slot >= 0, mask, False)


@triton.jit
def _convolve(
    out: tensor,
    x: tensor,
    weight: tensor,
    pool: tensor,
    positions: tensor,
    states: tensor,
    TAPS: constexpr,
    T: constexpr,
    CHANNELS: constexpr,
    C: constexpr,
) -> None:
    """Apply the causal depthwise convolution and SiLU to `C` channels of one sequence."""
    first = tl.program_id(0)
    count = tl.load(states + 3 * first + _SPAN)
    if count > 0:
        t = tl.arange(0, T)[:, None]
        c = tl.program_id(1) * C + tl.arange(0, C)
        mask = (t < TAPS) & (c < CHANNELS)[None, :]
        offsets = t * CHANNELS + c[None, :]
        slot = tl.load(states + 3 * first + _READ).to(tl.int64)
        # The input at position p lies at p % TAPS.
        window = tl.load(pool + slot * TAPS * CHANNELS + offsets, _if_held(mask, slot), other=0.0)
        for row in range(first, first + count):
            position = tl.load(positions + row)
            write_slot = tl.load(states + 3 * row + _WRITE).to(tl.int64)
            if position >= 0:
                here = tl.cast(row, tl.int64) * CHANNELS + c
                window = tl.where(t == position % TAPS, tl.load(x + here, c < CHANNELS).to(tl.float32)[None, :], window)
                taps = tl.load(
                    weight + (t + TAPS - 1 - position % TAPS) % TAPS * CHANNELS + c[None, :], mask, other=0.0
                )
                sums = tl.sum(window * taps, 0)
                tl.store(out + here, sums * tl.sigmoid(sums), c < CHANNELS)
                tl.store(pool + write_slot * TAPS * CHANNELS + offsets, window, _if_held(mask, write_slot))


@triton.jit
def _delta_rule(
    out: tensor,
    qkv: tensor,
    a: tensor,
    b: tensor,
    a_log: tensor,
    dt_bias: tensor,
    pool: tensor,
    positions: tensor,
    states: tensor,
    KEY_HEADS: constexpr,
    HEADS: constexpr,
    KEY_SIZE: constexpr,
    SIZE: constexpr,
    K: constexpr,
    V: constexpr,
) -> None:
    """Run the gated delta rule through one sequence, for `V` columns of one head's state."""
    first = tl.program_id(0)
    head = tl.program_id(1)
    count = tl.load(states + 3 * first + _SPAN)
    if count > 0:
        k = tl.arange(0, K)
        v = tl.program_id(2) * V + tl.arange(0, V)
        mask = (k < KEY_SIZE)[:, None] & (v < SIZE)[None, :]
        offsets = (head * KEY_SIZE + k[:, None]) * SIZE + v[None, :]
        slot = tl.load(states + 3 * first + _READ).to(tl.int64)
        state = tl.load(pool + slot * HEADS * KEY_SIZE * SIZE + offsets, _if_held(mask, slot), other=0.0)
        decay_rate = tl.exp(tl.load(a_log + head).to(tl.float32))
        bias = tl.load(dt_bias + head).to(tl.float32)
        for row in range(first, first + count):
            write_slot = tl.load(states + 3 * row + _WRITE).to(tl.int64)
            if tl.load(positions + row) >= 0:
                source = qkv + tl.cast(row, tl.int64) * (2 * KEY_HEADS * KEY_SIZE + HEADS * SIZE)
                own = source + head // (HEADS // KEY_HEADS) * KEY_SIZE + k
                query = tl.load(own, k < KEY_SIZE, other=0.0).to(tl.float32)
                key = tl.load(own + KEY_HEADS * KEY_SIZE, k < KEY_SIZE, other=0.0).to(tl.float32)
                value = tl.load(source + 2 * KEY_HEADS * KEY_SIZE + head * SIZE + v, v < SIZE, other=0.0)
                query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * KEY_SIZE)
                key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
                dt = tl.load(a + row * HEADS + head).to(tl.float32) + bias
                state *= tl.exp(-decay_rate * tl.where(dt > 20, dt, tl.log(1 + tl.exp(dt))))
                beta = tl.sigmoid(tl.load(b + row * HEADS + head).to(tl.float32))
                state += key[:, None] * ((value - tl.sum(state * key[:, None], 0)) * beta)[None, :]
                output = tl.sum(state * query[:, None], 0)
                tl.store(out + (tl.cast(row, tl.int64) * HEADS + head) * SIZE + v, output, v < SIZE)
                tl.store(pool + write_slot * HEADS * KEY_SIZE * SIZE + offsets, state, _if_held(mask, write_slot))


def gated_delta_rule(
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    batch: ForwardBatch,
    pool: tuple[Tensor, Tensor],
    spec: GatedDeltaSpec,
) -> Tensor:
    x, *gates = inputs
    conv, *rates = weights
    metadata = (batch.device_metadata.positions, batch.device_metadata.states)
    rows = len(batch.metadata.positions)
    convolved = x.new_empty(x.shape)
    out = x.new_zeros(*x.shape[:-1], spec.num_value_heads * spec.value_size)
    launch(
        _convolve,
        (rows, triton.cdiv(spec.channels, _CHANNELS_AT_ONCE)),
        convolved,
        x,
        conv,
        pool[0],
        *metadata,
        TAPS=spec.conv_kernel_size,
        T=triton.next_power_of_2(spec.conv_kernel_size),
        CHANNELS=spec.channels,
        C=_CHANNELS_AT_ONCE,
    )
    launch(
        _delta_rule,
        (rows, spec.num_value_heads, triton.cdiv(spec.value_size, _COLUMNS_AT_ONCE)),
        out,
        convolved,
        *gates,
        *rates,
        pool[1],
        *metadata,
        KEY_HEADS=spec.num_key_heads,
        HEADS=spec.num_value_heads,
        KEY_SIZE=spec.key_size,
        SIZE=spec.value_size,
        K=triton.next_power_of_2(spec.key_size),
        V=_COLUMNS_AT_ONCE,
    )
    return out
