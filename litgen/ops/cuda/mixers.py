"""Attention and the gated delta rule on CUDA: the kernels, where they pass their self-check."""

from collections.abc import Sequence

from torch import Tensor

from litgen.ops import reference
from litgen.ops.backend import CachePool
from litgen.ops.batch import AttentionSpec, ForwardBatch, GatedDeltaSpec, page_pool, state_pool
from litgen.ops.cuda import paged, recurrent, self_check
from litgen.ops.cuda.self_check_cases import attention_agrees, recurrence_agrees


def attention(qkv: Tensor, batch: ForwardBatch, pool: CachePool | None, spec: AttentionSpec) -> Tensor:
    head_size = qkv.shape[-1] // (spec.num_heads + 2 * spec.num_kv_heads)
    num_splits = paged.splits_for(batch, spec)
    num_entries, num_groups = batch.metadata.page_tables.shape

    def agrees() -> bool:
        return attention_agrees(qkv, batch, spec, head_size=head_size, num_splits=num_splits)

    variant = (spec._replace(scale=0), head_size, qkv.dtype, batch.cos.shape[1], num_groups, min(num_splits, 2))
    if not self_check.passes("attention", variant, qkv.device, agrees):
        return reference.attention(qkv, batch, pool, spec)
    if qkv.shape[:-1].numel() != len(batch.cos) or (pool is not None and pool[1].shape[-1] != head_size):
        raise RuntimeError(f"A tensor of shape {tuple(qkv.shape)} does not suit this batch and cache.")
    pool = pool or page_pool(num_entries, spec.num_kv_heads, head_size, qkv.dtype, qkv.device)
    return paged.attention(qkv, batch, pool, spec, num_splits)


def gated_delta_rule(
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    batch: ForwardBatch,
    pool: CachePool | None,
    spec: GatedDeltaSpec,
) -> Tensor:
    qkv = inputs[0]
    if not self_check.passes("recurrence", (spec, qkv.dtype), qkv.device, lambda: recurrence_agrees(weights, spec)):
        return reference.gated_delta_rule(inputs, weights, batch, pool, spec)
    pool = pool or state_pool(len(qkv), spec, qkv.device)
    return recurrent.gated_delta_rule(inputs, weights, batch, pool, spec)
