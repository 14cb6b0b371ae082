"""The operations as Triton kernels and cuBLAS calls. `litgen.ops.reference` says what each computes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from litgen.ops import reference
from litgen.ops.batch import Batch, Heads, Recurrence, page_pool, state_pool
from litgen.ops.cuda import adapters, fusion, matmul, mixture, packed, paged, recurrent, rowwise, trust
from litgen.ops.cuda.fusion import add
from litgen.ops.cuda.probe import attention_agrees, recurrence_agrees
from litgen.ops.cuda.replay import Replay
from litgen.ops.low_rank import LowRank
from litgen.ops.packed import Packed, Weight
from litgen.ops.reference import Choice, sample

__all__ = ["Replay", "add", "sample"]  # besides those defined here

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def takes(activations: Sequence[Tensor], weights: Sequence[Tensor]) -> bool:
    first, *others = (*activations, *weights)
    is_uniform = first.dtype in _DTYPES and all(tensor.dtype == first.dtype for tensor in others)
    if is_uniform and trust.is_trusted(first.device) and not torch.is_autocast_enabled():
        return True
    fusion.settle()
    return False


def _plain_add_and_norm(x: Tensor, y: Tensor | None, total: Tensor | None, *norming: object) -> Tensor:
    return reference.norm(x if y is None else torch.add(x, y, out=total), *norming)  # type: ignore[arg-type]


_lookup = trust.checked(rowwise.lookup, reference.lookup)
_packed_lookup = trust.checked(packed.lookup, reference.lookup)
_packed_product = trust.checked(matmul.product, lambda x, weight, bias, _: reference.linear(x, weight, bias))
_by_slabs = trust.checked(packed.by_slabs, reference.linear)
_experts = trust.checked(mixture.experts, lambda *arguments: reference.experts(*arguments[:-1]))
_norm_heads = trust.checked(rowwise.norm_heads, reference.norm_heads)
_add_and_norm = trust.checked(rowwise.add_and_norm, _plain_add_and_norm)
_activate = trust.checked(rowwise.activate, reference.activate)


def lookup(table: Weight, ids: Tensor) -> Tensor:
    fusion.settle()
    if not table.shape[1] or not ids.numel():
        return reference.lookup(table, ids)
    kernel = _packed_lookup if isinstance(table, Packed) else _lookup
    return kernel(table, ids.view(*ids.shape, 1)).squeeze(-2)  # so that the count of ids makes no new variant


def keep(x: Tensor, batch: Batch) -> Tensor:
    return lookup(x, batch.indices.kept)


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


def norm_heads(
    x: Tensor, first: Tensor, second: Tensor, firsts: int, seconds: int, eps: float, offset: float
) -> Tensor:
    fusion.settle()
    return _norm_heads(x, first, second, firsts, seconds, float(eps), float(offset))


def scale(x: Tensor, factor: Tensor | float) -> Tensor:
    fusion.settle()
    return x * factor


def activate(x: Tensor, kind: str, times: Tensor | None) -> Tensor:
    fusion.settle()
    return _activate(x, kind, None if times is None else times.expand_as(x))


def attention(qkv: Tensor, batch: Batch, pool: tuple[Tensor, Tensor] | None, heads: Heads) -> Tensor:
    fusion.settle()
    size, splits = qkv.shape[-1] // (heads.queries + 2 * heads.keys), paged.splits_for(batch, heads)
    variant = (
        heads._replace(scale=0),
        size,
        qkv.dtype,
        batch.cos.shape[1],
        batch.layout.pages.shape[1],
        min(splits, 2),
    )
    if not trust.passes("attention", variant, qkv.device, lambda: attention_agrees(qkv, batch, size, heads, splits)):
        return reference.attention(qkv, batch, pool, heads)
    if qkv.shape[:-1].numel() != len(batch.cos) or (pool is not None and pool[1].shape[-1] != size):
        raise RuntimeError(f"A tensor of shape {tuple(qkv.shape)} does not suit this batch and cache.")
    pool = pool or page_pool(len(batch.layout.pages), heads.keys, size, qkv.dtype, qkv.device)
    return paged.attention(qkv, batch, pool, heads, splits)


def recur(
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    batch: Batch,
    pool: tuple[Tensor, Tensor] | None,
    shape: Recurrence,
) -> Tensor:
    fusion.settle()
    x = inputs[0]
    if not trust.passes("recurrence", (shape, x.dtype), x.device, lambda: recurrence_agrees(weights, shape)):
        return reference.recur(inputs, weights, batch, pool, shape)
    return recurrent.recur(inputs, weights, batch, pool or state_pool(len(x), shape, x.device), shape)


def experts(x: Tensor, logits: Tensor, fc_1: Weight, fc_2: Weight, proj: Weight, choice: Choice) -> Tensor:
    fusion.settle()
    if not x.numel():
        return x
    rows_each = 2 * x.shape[:-1].numel() * choice.chosen // logits.shape[-1]  # the busier experts get twice the mean
    return _experts(x, logits, fc_1, fc_2, proj, choice, matmul.height_for(x, rows_each))


def adapt(out: Tensor, x: Tensor, updates: LowRank, slots: Tensor | None) -> Tensor:
    fusion.settle()

    def agrees() -> bool:  # with a slot that has an update, which a first real step need not
        whose = None if slots is None else torch.full_like(slots, max(updates.updates()))
        return trust.agree(*(ops.adapt(out * 0, x, updates, whose) for ops in (adapters, reference)))

    variant = (out.dtype, out.shape[-1], updates.down.shape[1], updates.up.dtype, updates.looks_up, slots is None)
    is_right = out.numel() and trust.passes("adapter", variant, out.device, agrees)
    return (adapters if is_right else reference).adapt(out, x, updates, slots)


def select(out: Tensor, other: Tensor, slots: Tensor, slot: int) -> Tensor:
    fusion.settle()
    return reference.select(out, other, slots, slot)


def all_reduce(x: Tensor, group: object) -> Tensor:
    fusion.settle()
    return reference.all_reduce(x, group)
