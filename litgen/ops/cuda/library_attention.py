"""Attend for prompts with PyTorch's own fused kernels, on a contiguous copy of a sequence's pages.

They are called through their ATen operators, which align the causal mask with the last key, as a prompt after cached
tokens needs. `scaled_dot_product_attention` aligns it with the first.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from litgen.ops.batch import PAGE_SIZE, AttentionSpec, pages_for
from litgen.ops.cuda import launch
from litgen.ops.cuda.paged import PagedAttention
from litgen.ops.runs import Run

# Takes queries, keys and values, each (tokens, heads, head size). Returns (tokens, KV heads, ratio, head size).
Kernel = Callable[[Tensor, Tensor, Tensor, AttentionSpec], Tensor]

_FEWEST_KEYS = 256  # below this, the copies and launches cost more than the kernel saves
_MOST_RUNS = 8  # in a step, since each has launches of its own
# How many keys of one head are gathered at a time, with their values, for each query head. That is the room that
# a plan's working memory leaves: two vectors for each query head and each of a step's 2,048 tokens.
_KEYS_PER_QUERY_HEAD = 2048
_MOST_PASSES = 4  # over the KV heads of a long context; with fewer heads in each, a large card would stand idle
_CAUSAL_FROM_BOTTOM_RIGHT = 2


def flash_attention(q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec) -> Tensor:
    """Call FlashAttention, which needs 16-bit values and compute capability 8.0."""
    outputs = torch.ops.aten._flash_attention_forward(
        q[None],
        k[None],
        v[None],
        cum_seq_q=None,
        cum_seq_k=None,
        max_q=len(q),
        max_k=len(k),
        dropout_p=0.0,
        is_causal=True,
        return_debug_mask=False,
        scale=spec.scale,
        window_size_left=spec.window - 1,  # not counting a token's own key; -1 sees all
        window_size_right=0,
    )
    out: Tensor = outputs[0]
    return out[0].unflatten(1, (k.shape[1], -1))


def efficient_attention(q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec) -> Tensor:
    """Call memory-efficient attention, which also runs on older cards and in float32."""
    # It has no grouped heads, so KV heads stand as the batch, each repeated for its query heads without a copy.
    q = q.unflatten(1, (k.shape[1], -1)).transpose(0, 1)  # (KV heads, tokens, ratio, head size)
    k = k.transpose(0, 1)[:, :, None].expand(-1, -1, q.shape[2], -1)
    v = v.transpose(0, 1)[:, :, None].expand(-1, -1, q.shape[2], -1)
    outputs = torch.ops.aten._efficient_attention_forward(
        q,
        k,
        v,
        bias=None,
        cu_seqlens_q=None,
        cu_seqlens_k=None,
        max_seqlen_q=None,
        max_seqlen_k=None,
        dropout_p=0.0,
        custom_mask_type=_CAUSAL_FROM_BOTTOM_RIGHT,
        scale=spec.scale,
        window_size=spec.window or None,
    )
    out: Tensor = outputs[0]
    return out.transpose(0, 1)


def kernel_for(qkv: Tensor, head_size: int, spec: AttentionSpec) -> Kernel | None:
    """Choose the kernel that suits this card and block, if any does."""
    if not qkv.is_cuda or spec.slopes or head_size % 8:  # PyTorch builds FlashAttention without ALiBi
        return None
    if launch.has_tensor_cores(qkv) and head_size <= 256 and torch.backends.cuda.is_flash_attention_available():
        return flash_attention
    if qkv.dtype == torch.bfloat16 and launch.capability(qkv.device) < (8, 0):
        return None
    return efficient_attention


def _first_visible(run: Run, spec: AttentionSpec) -> int:
    return max(run.start - spec.window + 1, 0) if spec.window else 0


def _num_keys(run: Run, spec: AttentionSpec) -> int:
    return run.end - _first_visible(run, spec)


def _kv_heads_per_pass(run: Run, spec: AttentionSpec) -> int:
    return _KEYS_PER_QUERY_HEAD * spec.num_heads // _num_keys(run, spec)


def choose_runs(prompts: tuple[Run, ...], spec: AttentionSpec) -> list[Run]:
    """Pick the costliest runs among those that are long enough to gain, and short enough to gather."""
    runs = [run for run in prompts if _num_keys(run, spec) >= _FEWEST_KEYS]
    runs = [run for run in runs if _kv_heads_per_pass(run, spec) * _MOST_PASSES >= spec.num_kv_heads]
    runs.sort(key=lambda run: run.num_rows * _num_keys(run, spec), reverse=True)
    return runs[:_MOST_RUNS]


def attend(step: PagedAttention, run: Run, kernel: Kernel) -> None:
    """Fill a run's rows of the output. The step's keys and values must have been written."""
    spec = step.spec
    first_page, first_slot = divmod(_first_visible(run, spec), PAGE_SIZE)
    page_tables = step.batch.device_metadata.page_tables
    pages = page_tables[run.table + first_page : run.table + pages_for(run.end), spec.cache_group]
    visible = slice(first_slot, first_slot + _num_keys(run, spec))
    rows = slice(run.first_row, run.end_row)
    key_pool = step.pool[0].permute(0, 3, 1, 2)  # (pages, slots, KV heads, head size)
    value_pool = step.pool[1].transpose(1, 2)

    def gather(pool: Tensor, kv_heads: slice) -> Tensor:
        return pool[:, :, kv_heads].index_select(0, pages).flatten(0, 1)[visible]

    ratio = spec.num_heads // spec.num_kv_heads
    num_kv_heads = _kv_heads_per_pass(run, spec)
    for first in range(0, spec.num_kv_heads, num_kv_heads):
        kv_heads = slice(first, first + num_kv_heads)
        heads = slice(kv_heads.start * ratio, kv_heads.stop * ratio)
        q = step.queries[rows, heads]
        out = step.out[rows, heads].unflatten(1, (-1, ratio))
        out.copy_(kernel(q, gather(key_pool, kv_heads), gather(value_pool, kv_heads), spec))
