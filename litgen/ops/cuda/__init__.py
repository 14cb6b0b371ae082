"""The operations as Triton kernels and cuBLAS calls. `litgen.ops.reference` says what each computes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from litgen.ops import reference
from litgen.ops.batch import Batch, Heads, page_pool
from litgen.ops.cuda import fusion, matmul, packed, paged, rowwise, trust
from litgen.ops.cuda.fusion import add
from litgen.ops.cuda.probe import attention_agrees
from litgen.ops.cuda.replay import Replay
from litgen.ops.packed import Packed, Weight
from litgen.ops.reference import sample

__all__ = ["Replay", "activate", "add", "attention", "keep", "linear", "lookup", "norm", "sample", "takes"]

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
_packed_linear = trust.checked(packed.linear, lambda x, weight, bias, _: reference.linear(x, weight, bias))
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
    if isinstance(weight, Packed):
        return _packed_linear(x, weight, bias, packed.tile_rows(x))
    if x.shape[:-1].numel() <= matmul.FEW_ROWS:

        def agrees() -> bool:
            return trust.agree(matmul.product(x, weight, bias), reference.linear(x, weight, bias))

        variant = (weight.shape, x.dtype, bias is None)
        if trust.passes("product", variant, x.device, agrees) and matmul.beats_cublas(x, weight):
            return matmul.product(x, weight, bias)
    return reference.linear(x, weight, bias)


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centre: bool) -> Tensor:
    if x.shape[-1:] != weight.shape:
        raise RuntimeError(f"Expected rows of {len(weight)} values, not {x.shape[-1]}.")
    return _add_and_norm(*fusion.terms(x), weight, bias, eps, centre)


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
