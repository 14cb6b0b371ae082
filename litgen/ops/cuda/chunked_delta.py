"""The gated delta rule for prompts, in the chunked form of Yang et al., "Gated Delta Networks" (2024).

Let S be the state before a chunk, and decay[i, j] the decay from its token j to its token i. The tokens' updates U
(what each adds to the state, beside its key) solve a triangular system whose matrix does not depend on S:

    (I + beta * decay * K K^T below the diagonal) U = beta * (V - decay from the start * K S)

So one kernel inverts every chunk's matrix at once, and the next carries S from chunk to chunk with a few matrix
products. A chunk ends wherever the step asks for a snapshot of the state.
"""

from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from litgen.ops.batch import READ, SPAN, WRITE, ForwardBatch, GatedDeltaSpec
from litgen.ops.cuda import launch
from litgen.ops.runs import split_runs
from litgen.ops.transfer import upload

CHUNK_SIZE = 32  # tokens
_LARGEST_KEY = 128
_COLUMNS_AT_ONCE = 16
_CHUNK = constexpr(CHUNK_SIZE)
_COLUMNS = constexpr(_COLUMNS_AT_ONCE)
_LOG2_CHUNK = constexpr(CHUNK_SIZE.bit_length() - 1)
# What `_prepare_chunk` works out for each token and head. The first three include the scale that normalises the vector.
_QUERY_FROM_START, _KEY_FROM_START, _KEY_TO_END, _DECAY_FROM_START, _NUM_FACTORS = map(constexpr, range(5))


class ChunkPlan(NamedTuple):
    """How a step's prompts are cut into chunks, as int32 tensors on the device."""

    chunks: Tensor  # (chunks, 4) first row, number of rows, prompt, and the slot to write the state to or -1
    prompts: Tensor  # (prompts, 4) first row, first chunk, end chunk, and the slot to read the state from or -1
    read_slots: Tensor  # (prompts,) that slot again, with 0 for none
    other_slots: Tensor | None  # `AttentionMetadata.states` without these prompts, if any sequence is left


@triton.jit
def load_chunk(chunks: tensor, index: tensor) -> tuple[tensor, tensor, tensor]:
    """Return a chunk's first row, its number of rows and its prompt."""
    entry = chunks + 4 * index
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)


@triton.jit
def load_prompt(prompts: tensor, index: tensor) -> tuple[tensor, tensor, tensor, tensor]:
    """Return a row of `ChunkPlan.prompts`."""
    entry = prompts + 4 * index
    return tl.load(entry), tl.load(entry + 1), tl.load(entry + 2), tl.load(entry + 3).to(tl.int64)


@triton.jit
def if_held(mask: tensor, slot: tensor) -> tensor:
    """Clear a mask if the slot is -1."""
    # `mask & (slot >= 0)` comes out as integers in Triton 3.9's interpreter, which refuses them as a mask.
    return tl.where(slot >= 0, mask, False)


@triton.jit
def softplus(x: tensor) -> tensor:
    return tl.where(x > 20, x, tl.log(1 + tl.exp(x)))


@triton.jit
def _load_vectors(starts: tensor, is_live: tensor, columns: tensor, SIZE: constexpr) -> tensor:
    """Load some columns of a vector for each token, with zeros for the tokens that are not live."""
    return tl.load(starts[:, None] + columns[None, :], is_live[:, None] & (columns < SIZE)[None, :], other=0.0)


@triton.jit
def _locate(
    qkv: tensor, rows: tensor, KEY_HEADS: constexpr, HEADS: constexpr, KEY_SIZE: constexpr, SIZE: constexpr
) -> tuple[tensor, tensor, tensor]:
    """Return where this program's head has its query, key and value in each of these rows."""
    head = tl.program_id(1)
    starts = qkv + rows * (2 * KEY_HEADS * KEY_SIZE + HEADS * SIZE)
    queries = starts + head // (HEADS // KEY_HEADS) * KEY_SIZE
    return queries, queries + KEY_HEADS * KEY_SIZE, starts + 2 * KEY_HEADS * KEY_SIZE + head * SIZE


@triton.jit
def _invert_unit_lower(below: tensor, PRECISION: constexpr) -> tensor:
    """Invert the identity plus a strictly lower triangle, doubling the size of the inverted diagonal blocks."""
    i = tl.arange(0, _CHUNK)[:, None]
    j = tl.arange(0, _CHUNK)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -below, 0.0))
    for level in range(1, _LOG2_CHUNK):
        corners = tl.where((i ^ j) >> level == 1, below, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners, input_precision=PRECISION), inverse, input_precision=PRECISION)
    return inverse


@triton.jit
def _prepare_chunk(
    inverses: tensor,
    scores: tensor,
    factors: tensor,
    num_finite: tensor,
    qkv: tensor,
    a: tensor,
    b: tensor,
    a_log: tensor,
    dt_bias: tensor,
    chunks: tensor,
    KEY_HEADS: constexpr,
    HEADS: constexpr,
    KEY_SIZE: constexpr,
    SIZE: constexpr,
    V: constexpr,
    PRECISION: constexpr,
) -> None:
    """Work out all that does not depend on the state, for one chunk and head."""
    head = tl.program_id(1)
    first, count, _ = load_chunk(chunks, tl.program_id(0))
    t = tl.arange(0, _CHUNK)
    rows = (first + t).to(tl.int64)
    index = rows * HEADS + head
    queries, keys, values = _locate(qkv, rows, KEY_HEADS, HEADS, KEY_SIZE, SIZE)
    query_keys = tl.zeros((_CHUNK, _CHUNK), tl.float32)
    key_keys = tl.zeros((_CHUNK, _CHUNK), tl.float32)
    query_squares = tl.zeros((_CHUNK,), tl.float32)
    key_squares = tl.zeros((_CHUNK,), tl.float32)
    for column in range(0, KEY_SIZE, _COLUMNS):
        q = _load_vectors(queries, t < count, column + tl.arange(0, _COLUMNS), KEY_SIZE)
        k = _load_vectors(keys, t < count, column + tl.arange(0, _COLUMNS), KEY_SIZE)
        query_keys = tl.dot(q, tl.trans(k), query_keys, input_precision=PRECISION)
        key_keys = tl.dot(k, tl.trans(k), key_keys, input_precision=PRECISION)
        query_squares += tl.sum(q.to(tl.float32) * q.to(tl.float32), 1)
        key_squares += tl.sum(k.to(tl.float32) * k.to(tl.float32), 1)
    v = _load_vectors(values, t < count, tl.arange(0, V), SIZE).to(tl.float32)
    dt = tl.load(a + index, t < count, other=0.0).to(tl.float32) + tl.load(dt_bias + head).to(tl.float32)
    log_decay = -tl.exp(tl.load(a_log + head).to(tl.float32)) * softplus(dt)
    beta = tl.sigmoid(tl.load(b + index, t < count, other=0.0).to(tl.float32))

    # A matrix product would carry a NaN back to earlier tokens, whose pages other requests may share. So the chunk is
    # computed up to its first token that is not finite, and the next kernel fills the rest with NaN.
    is_finite = (key_squares + tl.sum(tl.abs(v), 1) + beta < float("inf")) & (log_decay <= 0)
    finite_count = tl.min(tl.where(is_finite & (t < count), _CHUNK, t))
    tl.store(num_finite + tl.program_id(0) * HEADS + head, finite_count)
    is_live = t < finite_count
    log_decay = tl.where(is_live, log_decay, 0.0)
    query_scale = tl.rsqrt((query_squares + 1e-6) * KEY_SIZE)
    key_scale = tl.rsqrt(key_squares + 1e-6)

    # Each pair's decay is summed on its own: a difference of two running sums would lose its digits.
    is_below = t[:, None] > t[None, :]
    log_decays = tl.where(is_below, log_decay[:, None], 0.0)
    decayed_scale = tl.exp(tl.cumsum(log_decays, 0)) * key_scale[None, :]
    query_keys *= query_scale[:, None] * decayed_scale
    key_keys *= (beta * key_scale)[:, None] * decayed_scale
    inverse = _invert_unit_lower(tl.where(is_below & is_live[:, None], key_keys, 0.0), PRECISION)
    offsets = index[:, None] * _CHUNK + t[None, :]
    tl.store(inverses + offsets, tl.where(is_live[None, :], inverse * beta[None, :], 0.0), is_live[:, None])
    tl.store(scores + offsets, tl.where(t[:, None] >= t[None, :], query_keys, 0.0), is_live[:, None])

    from_start = tl.exp(tl.cumsum(log_decay, 0))
    to_end = tl.exp(tl.sum(log_decays, 0))
    own_factors = factors + index * _NUM_FACTORS
    tl.store(own_factors + _QUERY_FROM_START, query_scale * from_start, is_live)
    tl.store(own_factors + _KEY_FROM_START, key_scale * from_start, is_live)
    tl.store(own_factors + _KEY_TO_END, key_scale * to_end, is_live)
    tl.store(own_factors + _DECAY_FROM_START, from_start, is_live)


@triton.jit
def _scan_chunks(
    out: tensor,
    pool: tensor,
    inverses: tensor,
    scores: tensor,
    factors: tensor,
    num_finite: tensor,
    qkv: tensor,
    chunks: tensor,
    prompts: tensor,
    KEY_HEADS: constexpr,
    HEADS: constexpr,
    KEY_SIZE: constexpr,
    SIZE: constexpr,
    K: constexpr,
    V: constexpr,
    PRECISION: constexpr,
) -> None:
    """Carry `V` columns of one head's state through a prompt's chunks."""
    head = tl.program_id(1)
    _, first_chunk, end_chunk, read_slot = load_prompt(prompts, tl.program_id(0))
    t = tl.arange(0, _CHUNK)
    key_columns = tl.arange(0, K)
    columns = tl.program_id(2) * V + tl.arange(0, V)
    state_mask = (key_columns < KEY_SIZE)[:, None] & (columns < SIZE)[None, :]
    state_offsets = (head * KEY_SIZE + key_columns[:, None]) * SIZE + columns[None, :]
    state = tl.load(pool + read_slot * HEADS * KEY_SIZE * SIZE + state_offsets, if_held(state_mask, read_slot), 0.0)
    for chunk in range(first_chunk, end_chunk):
        first, count, _prompt = load_chunk(chunks, chunk)
        finite_count = tl.load(num_finite + chunk * HEADS + head)
        is_live = t < finite_count
        rows = (first + t).to(tl.int64)
        index = rows * HEADS + head
        own_factors = factors + index * _NUM_FACTORS
        queries, keys, values = _locate(qkv, rows, KEY_HEADS, HEADS, KEY_SIZE, SIZE)

        k = _load_vectors(keys, is_live, key_columns, KEY_SIZE).to(tl.float32)
        v = _load_vectors(values, is_live, columns, SIZE).to(tl.float32)
        key_from_start = tl.load(own_factors + _KEY_FROM_START, is_live, other=0.0)
        errors = v - tl.dot(k, state, input_precision=PRECISION) * key_from_start[:, None]
        inverse = _load_vectors(inverses + index * _CHUNK, is_live, t, _CHUNK)
        updates = tl.dot(inverse, errors, input_precision=PRECISION)  # (tokens, V)

        q = _load_vectors(queries, is_live, key_columns, KEY_SIZE).to(tl.float32)
        query_from_start = tl.load(own_factors + _QUERY_FROM_START, is_live, other=0.0)
        output = tl.dot(q, state, input_precision=PRECISION) * query_from_start[:, None]
        own_scores = _load_vectors(scores + index * _CHUNK, is_live, t, _CHUNK)
        output = tl.dot(own_scores, updates, output, input_precision=PRECISION)
        output = tl.where(is_live[:, None], output, float("nan"))
        out_mask = (t < count)[:, None] & (columns < SIZE)[None, :]
        tl.store(out + index[:, None] * SIZE + columns[None, :], output, out_mask)

        last_factors = factors + ((first + count - 1).to(tl.int64) * HEADS + head) * _NUM_FACTORS
        state *= tl.load(last_factors + _DECAY_FROM_START, finite_count == count, other=float("nan"))
        key_to_end = tl.load(own_factors + _KEY_TO_END, is_live, other=0.0)
        state = tl.dot(tl.trans(k), updates * key_to_end[:, None], state, input_precision=PRECISION)
        write_slot = tl.load(chunks + 4 * chunk + 3).to(tl.int64)
        tl.store(pool + write_slot * HEADS * KEY_SIZE * SIZE + state_offsets, state, if_held(state_mask, write_slot))


def _make_plan(batch: ForwardBatch) -> ChunkPlan | None:
    slots = batch.metadata.states
    other_slots = slots.copy()
    chunks: list[tuple[int, int, int, int]] = []
    prompts: list[tuple[int, int, int, int]] = []
    _, runs = split_runs(batch)
    for run in runs:
        if slots[run.first_row, SPAN] != run.num_rows:  # a sequence with padding inside goes token by token
            continue
        other_slots[run.first_row, SPAN] = 0
        first_chunk = len(chunks)
        first = run.first_row
        while first < run.end_row:
            write_slots = slots[first : min(first + CHUNK_SIZE, run.end_row), WRITE]
            snapshots = np.flatnonzero(write_slots >= 0)
            count = int(snapshots[0]) + 1 if len(snapshots) else len(write_slots)
            chunks.append((first, count, len(prompts), write_slots[count - 1]))
            first += count
        prompts.append((run.first_row, first_chunk, len(chunks), slots[run.first_row, READ]))
    if not prompts:
        return None

    device = batch.device_metadata.states.device
    prompt_table = np.array(prompts, np.int32)
    return ChunkPlan(
        chunks=upload(np.array(chunks, np.int32), device),
        prompts=upload(prompt_table, device),
        read_slots=upload(prompt_table[:, -1].clip(min=0), device),
        other_slots=upload(other_slots, device) if other_slots[:, SPAN].any() else None,
    )


def pays_off(spec: GatedDeltaSpec, device: torch.device) -> bool:
    """Say whether the card has tensor cores for float32, and registers for this layer's tiles."""
    return launch.capability(device) >= (8, 0) and spec.key_size <= _LARGEST_KEY


def plan_for(batch: ForwardBatch) -> ChunkPlan | None:
    """Cut a step's prompts into chunks. `None` means that every sequence goes token by token."""
    if "chunk plan" not in batch.derived:
        batch.derived["chunk plan"] = _make_plan(batch)
    return cast(ChunkPlan | None, batch.derived["chunk plan"])


def delta_rule(
    out: Tensor,
    inputs: Sequence[Tensor],
    rates: Sequence[Tensor],
    pool: Tensor,
    plan: ChunkPlan,
    spec: GatedDeltaSpec,
) -> None:
    """Fill the prompts' rows of `out`, and write their states.

    Args:
        out: The step's output.
        inputs: The convolved queries, keys and values, and the outputs of `in_proj_a` and `in_proj_b`.
        rates: `A_log` and `dt_bias`.
        pool: The states.
        plan: The prompts and their chunks.
        spec: The layer's shape.
    """
    qkv = inputs[0]
    num_rows = out.shape[:-1].numel()
    num_heads = spec.num_value_heads
    inverses = qkv.new_empty(num_rows, num_heads, CHUNK_SIZE, dtype=torch.float32)
    scores = inverses.new_empty(inverses.shape)
    factors = inverses.new_empty(num_rows, num_heads, _NUM_FACTORS.value)
    num_finite = qkv.new_empty(len(plan.chunks), num_heads, dtype=torch.int32)
    shape: dict[str, object] = {
        "KEY_HEADS": spec.num_key_heads,
        "HEADS": num_heads,
        "KEY_SIZE": spec.key_size,
        "SIZE": spec.value_size,
        # TF32 has more digits than bfloat16. Other dtypes take three products of it, for nearly float32's digits.
        "PRECISION": "tf32" if qkv.dtype == torch.bfloat16 else "tf32x3",
    }
    launch.launch(
        _prepare_chunk,
        (len(plan.chunks), num_heads),
        inverses,
        scores,
        factors,
        num_finite,
        *inputs,
        *rates,
        plan.chunks,
        V=triton.next_power_of_2(spec.value_size),
        **shape,
    )
    launch.launch(
        _scan_chunks,
        (len(plan.prompts), num_heads, triton.cdiv(spec.value_size, _COLUMNS_AT_ONCE)),
        out,
        pool,
        inverses,
        scores,
        factors,
        num_finite,
        qkv,
        plan.chunks,
        plan.prompts,
        K=max(triton.next_power_of_2(spec.key_size), 16),
        V=_COLUMNS_AT_ONCE,
        num_stages=1,
        **shape,
    )
