"""Paged attention in plain PyTorch that takes all decoding rows together, for a GPU on which Triton cannot run.

The reference launches dozens of kernels for each sequence. Shapes here follow the lengths of the sequences, so a CUDA
graph must not capture it.
"""

from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import sdpa_kernel

from litgen.ops import reference
from litgen.ops.backend import CachePool
from litgen.ops.batch import PAGE_SIZE, AttentionSpec, ForwardBatch, Span
from litgen.ops.runs import LONGEST_DECODE
from litgen.ops.transfer import constant, upload

# How many keys of one head are gathered at a time, with their values, for each query head. A plan's working memory
# has seven vectors for each query head and each of a step's 2,048 tokens.
_KEYS_PER_QUERY_HEAD = 2 * 2048


class _Group(NamedTuple):
    """Rows that attend in one call."""

    rows: Tensor
    num_keys: int  # the most that any of them sees


class _Plan(NamedTuple):
    """What the blocks that attend alike share in one step."""

    writes: Tensor  # (3, tokens) each token's row, page and slot
    groups: list[_Group]
    prompts: list[Span]


def _make_plan(batch: ForwardBatch, spec: AttentionSpec) -> _Plan:
    metadata = batch.metadata
    device = batch.cos.device
    live_rows = np.flatnonzero(metadata.positions >= 0)
    entries, slots = np.divmod(metadata.positions[live_rows], PAGE_SIZE)
    pages = metadata.page_tables[metadata.page_table_offsets[live_rows] + entries, spec.cache_group]

    prompts = [span for span in batch.spans if len(span.rows) > LONGEST_DECODE]
    is_decode = metadata.positions >= 0
    for span in prompts:
        is_decode[span.rows] = False
    # The longest come first, so that the rows of a group are about equally long.
    rows = np.flatnonzero(is_decode)
    rows = rows[np.argsort(-metadata.positions[rows], kind="stable")]
    device_rows = upload(rows, device)
    max_keys = _KEYS_PER_QUERY_HEAD * spec.num_heads // spec.num_kv_heads
    groups = []
    first = 0
    while first < len(rows):
        length = int(metadata.positions[rows[first]]) + 1
        num_keys = min(length, spec.window or length)
        num_rows = max(max_keys // num_keys, 1)
        groups.append(_Group(device_rows[first : first + num_rows], num_keys))
        first += num_rows
    return _Plan(upload(np.stack([live_rows, pages, slots]), device), groups, prompts)


def _attend(queries: Tensor, group: _Group, batch: ForwardBatch, pool: CachePool, spec: AttentionSpec) -> Tensor:
    """Attend for a group's rows, over keys that are counted backwards from each row's own."""
    key_pool, value_pool = pool
    metadata = batch.device_metadata
    distance = torch.arange(group.num_keys, device=queries.device)
    positions = metadata.positions[group.rows, None] - distance  # (rows, keys)
    is_hidden = positions < 0
    positions = positions.clamp(min=0)  # a shorter row repeats its first key, and so reads no unused slot
    entries = metadata.page_table_offsets[group.rows, None] + positions // PAGE_SIZE
    pages = metadata.page_tables[:, spec.cache_group][entries]
    slots = positions % PAGE_SIZE
    k = key_pool[pages, :, :, slots].transpose(1, 2)  # (rows, KV heads, keys, head size)
    v = value_pool[pages, :, slots].transpose(1, 2)

    # The heads that share a KV head stand where a sequence's queries would.
    q = queries[group.rows].unflatten(1, (spec.num_kv_heads, -1))
    bias = torch.where(is_hidden[:, None, None], -torch.inf, 0.0)
    if spec.slopes:
        bias = bias - constant(spec.slopes, q.device).view(spec.num_kv_heads, -1, 1) * distance
    with sdpa_kernel(reference.ATTENTION_BACKENDS):
        out = F.scaled_dot_product_attention(q, k, v, bias.to(q.dtype), scale=spec.scale)
    return out.flatten(1, 2)


def attention(qkv: Tensor, batch: ForwardBatch, pool: CachePool | None, spec: AttentionSpec) -> Tensor:
    """Compute what `reference.attention` does. Prompts are left to it."""
    if pool is None or pool[0].dtype != qkv.dtype:
        return reference.attention(qkv, batch, pool, spec)
    key = ("batched attention", spec.num_heads, spec.num_kv_heads, spec.window, spec.cache_group)
    if key not in batch.derived:
        batch.derived[key] = _make_plan(batch, spec)
    plan = cast(_Plan, batch.derived[key])
    if not plan.groups:
        return reference.attention(qkv, batch, pool, spec)

    heads = qkv.reshape(len(batch.cos), spec.num_heads + 2 * spec.num_kv_heads, -1)  # (N, all heads, head size)
    rotated = reference.apply_rope(heads[:, : -spec.num_kv_heads], batch)
    queries, keys = rotated.split([spec.num_heads, spec.num_kv_heads], 1)
    values = heads[:, -spec.num_kv_heads :]
    is_finite = heads.isfinite().flatten(1).all(1)[:, None, None]

    # Every row is written before any attends, since sequences may share pages that this step fills. An infinite key
    # could pass for a hidden one, so it is stored as NaN.
    rows, pages, slots = plan.writes
    pool[0][pages, :, :, slots] = keys.where(keys.isfinite(), torch.nan)[rows]
    pool[1][pages, :, slots] = values[rows]

    if plan.prompts:
        prompts = replace(batch)
        prompts.spans = plan.prompts
        out = reference.attention(qkv, prompts, pool, spec).view(queries.shape)
    else:
        out = queries.new_zeros(queries.shape)
    for group in plan.groups:
        # SDPA may give zeros for a query whose scores are all NaN.
        out[group.rows] = _attend(queries, group, batch, pool, spec).where(is_finite[group.rows], torch.nan)
    return out.view(*qkv.shape[:-1], -1)
