"""The operations as Triton kernels and cuBLAS calls. `litgen.ops.reference` says what each computes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from litgen.ops import reference
from litgen.ops.batch import AttentionSpec, ForwardBatch, GatedDeltaSpec, page_pool, state_pool
from litgen.ops.cuda import adapters, fusion, matmul, mixture, packed, paged, recurrent, rowwise, trust
from litgen.ops.cuda.fusion import add
from litgen.ops.cuda.probe import attention_agrees, recurrence_agrees
from litgen.ops.cuda.replay import Replay
from litgen.ops.lora import StackedLoRA
from litgen.ops.packed import Packed, Weight
from litgen.ops.reference import RouterConfig, sample

__all__ = ["Replay", "add", "sample"]  # besides those defined here

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def supports(activations: Sequence[Tensor], weights: Sequence[Tensor]) -> bool:
    first, *others = (*activations, *weights)
    is_uniform = first.dtype in _DTYPES and all(tensor.dtype == first.dtype for tensor in others)
    if is_uniform and trust.is_trusted(first.device) and not torch.is_autocast_enabled():
        return True
    fusion.settle()
    return False


def _plain_add_and_norm(x: Tensor, y: Tensor | None, total: Tensor | None, *norming: object) -> Tensor:
    return reference.norm(x if y is None else torch.add(x, y, out=total), *norming)  # type: ignore[arg-type]


_lookup = trust.checked(rowwise.embedding, reference.embedding)
_packed_lookup = trust.checked(packed.embedding, reference.embedding)
_packed_product = trust.checked(matmul.product, lambda x, weight, bias, _: reference.linear(x, weight, bias))
_by_slabs = trust.checked(packed.by_slabs, reference.linear)
_experts = trust.checked(mixture.fused_moe, lambda *arguments: reference.fused_moe(*arguments[:-1]))
_norm_heads = trust.checked(rowwise.qk_norm, reference.qk_norm)
_add_and_norm = trust.checked(rowwise.add_and_norm, _plain_add_and_norm)
_activate = trust.checked(rowwise.activate, reference.activate)


def embedding(table: Weight, ids: Tensor) -> Tensor:
    fusion.settle()
    if not table.shape[1] or not ids.numel():
        return reference.embedding(table, ids)
    kernel = _packed_lookup if isinstance(table, Packed) else _lookup
    return kernel(table, ids.view(*ids.shape, 1)).squeeze(-2)  # so that the count of ids makes no new variant


def gather_rows(x: Tensor, batch: ForwardBatch) -> Tensor:
    return embedding(x, batch.device_metadata.logits_indices)


def linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    fusion.settle()
    if not x.numel() or x.shape[-1] != weight.shape[1]:
        return reference.linear(x, weight, bias)
    rows = x.shape[:-1].numel()
    if isinstance(weight, Packed):
        is_few = rows <= matmul.MOST_ROWS
        return _packed_product(x, weight, bias, matmul.height_for(x, rows)) if is_few else _by_slabs(x, weight, bias)
    if rows <= matmul.FEW_ROWS:

        def agrees() -> bool:
            return trust.agree(matmul.product(x, weight, bias), reference.linear(x, weight, bias))

        variant = (weight.shape, x.dtype, bias is None)
        if trust.passes("product", variant, x.device, agrees) and matmul.beats_cublas(x, weight):
            return matmul.product(x, weight, bias)
    return reference.linear(x, weight, bias)


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centre: bool, offset: float) -> Tensor:
    if x.shape[-1:] != weight.shape:
        raise RuntimeError(f"Expected rows of {len(weight)} values, not {x.shape[-1]}.")
    return _add_and_norm(*fusion.terms(x), weight, bias, float(eps), centre, float(offset))


def qk_norm(x: Tensor, first: Tensor, second: Tensor, firsts: int, seconds: int, eps: float, offset: float) -> Tensor:
    fusion.settle()
    return _norm_heads(x, first, second, firsts, seconds, float(eps), float(offset))


def scale(x: Tensor, factor: Tensor | float) -> Tensor:
    fusion.settle()
    return x * factor


def activate(x: Tensor, kind: str, times: Tensor | None) -> Tensor:
    fusion.settle()
    return _activate(x, kind, None if times is None else times.expand_as(x))


def attention(qkv: Tensor, batch: ForwardBatch, pool: tuple[Tensor, Tensor] | None, heads: AttentionSpec) -> Tensor:
    fusion.settle()
    size, splits = qkv.shape[-1] // (heads.queries + 2 * heads.keys), paged.splits_for(batch, heads)
    variant = (
        heads._replace(scale=0),
        size,
        qkv.dtype,
        batch.cos.shape[1],
        batch.metadata.page_tables.shape[1],
        min(splits, 2),
    )
    if not trust.passes("attention", variant, qkv.device, lambda: attention_agrees(qkv, batch, size, heads, splits)):
        return reference.attention(qkv, batch, pool, heads)
    if qkv.shape[:-1].numel() != len(batch.cos) or (pool is not None and pool[1].shape[-1] != size):
        raise RuntimeError(f"A tensor of shape {tuple(qkv.shape)} does not suit this batch and cache.")
    pool = pool or page_pool(len(batch.metadata.page_tables), heads.keys, size, qkv.dtype, qkv.device)
    return paged.attention(qkv, batch, pool, heads, splits)


def gated_delta_rule(
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    batch: ForwardBatch,
    pool: tuple[Tensor, Tensor] | None,
    shape: GatedDeltaSpec,
) -> Tensor:
    fusion.settle()
    x = inputs[0]
    if not trust.passes("recurrence", (shape, x.dtype), x.device, lambda: recurrence_agrees(weights, shape)):
        return reference.gated_delta_rule(inputs, weights, batch, pool, shape)
    return recurrent.gated_delta_rule(inputs, weights, batch, pool or state_pool(len(x), shape, x.device), shape)


def fused_moe(x: Tensor, logits: Tensor, fc_1: Weight, fc_2: Weight, proj: Weight, choice: RouterConfig) -> Tensor:
    fusion.settle()
    if not x.numel():
        return x
    rows_each = 2 * x.shape[:-1].numel() * choice.chosen // logits.shape[-1]  # the busier experts get twice the mean
    return _experts(x, logits, fc_1, fc_2, proj, choice, matmul.height_for(x, rows_each))


def add_lora(out: Tensor, x: Tensor, updates: StackedLoRA, slots: Tensor | None) -> Tensor:
    fusion.settle()

    def agrees() -> bool:  # with a slot that has an update, which a first real step need not
        whose = None if slots is None else torch.full_like(slots, max(updates.updates()))
        return trust.agree(*(ops.add_lora(out * 0, x, updates, whose) for ops in (adapters, reference)))

    variant = (out.dtype, out.shape[-1], updates.down.shape[1], updates.up.dtype, updates.looks_up, slots is None)
    is_right = out.numel() and trust.passes("adapter", variant, out.device, agrees)
    return (adapters if is_right else reference).add_lora(out, x, updates, slots)


def where_lora(out: Tensor, other: Tensor, slots: Tensor, slot: int) -> Tensor:
    fusion.settle()
    return reference.where_lora(out, other, slots, slot)


def all_reduce(x: Tensor, group: object) -> Tensor:
    fusion.settle()
    return reference.all_reduce(x, group)
