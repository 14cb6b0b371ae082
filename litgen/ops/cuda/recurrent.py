"""The gated delta rule and the convolution before it.

The programs of a sequence's first row walk all its tokens, so a launch depends on the number of rows alone and a CUDA
graph can replay it. Prompts, which are never captured, go in chunks instead.
"""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from litgen.ops.batch import READ, SPAN, WRITE, ForwardBatch, GatedDeltaSpec
from litgen.ops.cuda import chunked_delta
from litgen.ops.cuda.chunked_delta import if_held, load_chunk, load_prompt, softplus
from litgen.ops.cuda.launch import launch

_SPAN, _READ, _WRITE = map(constexpr, (SPAN, READ, WRITE))
_CHANNELS_AT_ONCE = 256
_COLUMNS_AT_ONCE = 32


@triton.jit
def _convolve_rows(
    out: tensor,
    x: tensor,
    weight: tensor,
    pool: tensor,
    positions: tensor,
    states: tensor,
    window: tensor,
    first: tensor,
    count: tensor,
    TAPS: constexpr,
    T: constexpr,
    CHANNELS: constexpr,
    C: constexpr,
) -> None:
    """Apply the causal depthwise convolution and SiLU to `C` channels of some rows, after the inputs in `window`."""
    t = tl.arange(0, T)[:, None]
    c = tl.program_id(1) * C + tl.arange(0, C)
    mask = (t < TAPS) & (c < CHANNELS)[None, :]
    for row in range(first, first + count):
        position = tl.load(positions + row)
        write_slot = tl.load(states + 3 * row + _WRITE).to(tl.int64)
        if position >= 0:
            # The input at position p lies at p % TAPS.
            here = tl.cast(row, tl.int64) * CHANNELS + c
            window = tl.where(t == position % TAPS, tl.load(x + here, c < CHANNELS).to(tl.float32)[None, :], window)
            taps = tl.load(weight + (t + TAPS - 1 - position % TAPS) % TAPS * CHANNELS + c[None, :], mask, other=0.0)
            sums = tl.sum(window * taps, 0)
            tl.store(out + here, sums * tl.sigmoid(sums), c < CHANNELS)
            tl.store(pool + (write_slot * TAPS + t) * CHANNELS + c[None, :], window, if_held(mask, write_slot))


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
    """Convolve the whole of the sequence that begins in this program's row, if one does."""
    first = tl.program_id(0)
    count = tl.load(states + 3 * first + _SPAN)
    if count > 0:
        t = tl.arange(0, T)[:, None]
        c = tl.program_id(1) * C + tl.arange(0, C)[None, :]
        slot = tl.load(states + 3 * first + _READ).to(tl.int64)
        window = tl.load(pool + (slot * TAPS + t) * CHANNELS + c, if_held((t < TAPS) & (c < CHANNELS), slot), other=0.0)
        _convolve_rows(out, x, weight, pool, positions, states, window, first, count, TAPS, T, CHANNELS, C)


@triton.jit
def _convolve_chunk(
    out: tensor,
    x: tensor,
    weight: tensor,
    pool: tensor,
    positions: tensor,
    states: tensor,
    chunks: tensor,
    prompts: tensor,
    first_windows: tensor,
    TAPS: constexpr,
    T: constexpr,
    CHANNELS: constexpr,
    C: constexpr,
) -> None:
    """Convolve one chunk of a prompt. The inputs before it are earlier rows, or else in the prompt's first window."""
    first, count, prompt = load_chunk(chunks, tl.program_id(0))
    prompt_row, _, _, slot = load_prompt(prompts, prompt)
    t = tl.arange(0, T)[:, None]
    c = tl.program_id(1) * C + tl.arange(0, C)[None, :]
    mask = (t < TAPS) & (c < CHANNELS)
    rows = first - 1 - (tl.load(positions + first) + TAPS - 1 - t) % TAPS  # whose input lies at `t`
    recent = tl.load(x + rows.to(tl.int64) * CHANNELS + c, mask & (rows >= prompt_row), other=0.0)
    older = tl.load(first_windows + (prompt * TAPS + t) * CHANNELS + c, if_held(mask, slot), other=0.0)
    window = tl.where(rows >= prompt_row, recent.to(tl.float32), older)
    _convolve_rows(out, x, weight, pool, positions, states, window, first, count, TAPS, T, CHANNELS, C)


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
        state = tl.load(pool + slot * HEADS * KEY_SIZE * SIZE + offsets, if_held(mask, slot), other=0.0)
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
                state *= tl.exp(-decay_rate * softplus(dt))
                beta = tl.sigmoid(tl.load(b + row * HEADS + head).to(tl.float32))
                state += key[:, None] * ((value - tl.sum(state * key[:, None], 0)) * beta)[None, :]
                output = tl.sum(state * query[:, None], 0)
                tl.store(out + (tl.cast(row, tl.int64) * HEADS + head) * SIZE + v, output, v < SIZE)
                tl.store(pool + write_slot * HEADS * KEY_SIZE * SIZE + offsets, state, if_held(mask, write_slot))


def gated_delta_rule(
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    batch: ForwardBatch,
    pool: tuple[Tensor, Tensor],
    spec: GatedDeltaSpec,
    *,
    in_chunks: bool = True,
) -> Tensor:
    """Compute what `reference.gated_delta_rule` does. Without `in_chunks`, prompts too go token by token."""
    x, *gates = inputs
    conv, *rates = weights
    windows, states = pool
    positions = batch.device_metadata.positions
    slots = batch.device_metadata.states
    convolved = x.new_empty(x.shape)
    out = x.new_zeros(*x.shape[:-1], spec.num_value_heads * spec.value_size)
    num_channel_blocks = triton.cdiv(spec.channels, _CHANNELS_AT_ONCE)
    conv_shape = {
        "TAPS": spec.conv_kernel_size,
        "T": triton.next_power_of_2(spec.conv_kernel_size),
        "CHANNELS": spec.channels,
        "C": _CHANNELS_AT_ONCE,
    }

    plan = chunked_delta.plan_for(batch) if in_chunks else None
    if plan is not None:
        # A copy, since a prompt's last chunk may overwrite the window that its first one reads.
        first_windows = windows.index_select(0, plan.read_slots)
        launch(
            _convolve_chunk,
            (len(plan.chunks), num_channel_blocks),
            convolved,
            x,
            conv,
            windows,
            positions,
            slots,
            plan.chunks,
            plan.prompts,
            first_windows,
            **conv_shape,
        )
        chunked_delta.delta_rule(out, [convolved, *gates], rates, states, plan, spec)
        if plan.other_slots is None:
            return out
        slots = plan.other_slots

    grid = (len(positions), num_channel_blocks)
    launch(_convolve, grid, convolved, x, conv, windows, positions, slots, **conv_shape)
    launch(
        _delta_rule,
        (len(positions), spec.num_value_heads, triton.cdiv(spec.value_size, _COLUMNS_AT_ONCE)),
        out,
        convolved,
        *gates,
        *rates,
        states,
        positions,
        slots,
        KEY_HEADS=spec.num_key_heads,
        HEADS=spec.num_value_heads,
        KEY_SIZE=spec.key_size,
        SIZE=spec.value_size,
        K=triton.next_power_of_2(spec.key_size),
        V=_COLUMNS_AT_ONCE,
    )
    return out
