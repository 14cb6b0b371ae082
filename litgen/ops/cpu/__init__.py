"""The operations as Numba kernels, for float32 activations. `litgen.ops.reference` says what each computes.

Kernels read bare pointers, so every shape is checked here. Ids and page numbers are the caller's to check.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from litgen.ops.batch import PAGE_SIZE, Batch, Heads, page_pool
from litgen.ops.cpu import matmul, paged, rowwise
from litgen.ops.cpu.program import empty, launch
from litgen.ops.cpu.replay import Replay, narrow
from litgen.ops.cpu.sampling import sample
from litgen.ops.transfer import constant

__all__ = ["Replay", "activate", "add", "attention", "keep", "linear", "lookup", "norm", "sample", "takes"]

_WEIGHTS = (torch.float32, torch.bfloat16, torch.float16)
_BYTES_PER_PART = 2 << 20  # large enough to stream at full speed, small enough to even out unequal threads


def takes(activations: Sequence[Tensor], weights: Sequence[Tensor]) -> bool:
    return all(t.dtype == torch.float32 for t in activations) and all(t.dtype in _WEIGHTS for t in weights)


def _expect(shape: tuple[int, ...], *tensors: Tensor | None) -> None:
    for tensor in tensors:
        if tensor is not None and tensor.shape != shape:
            raise RuntimeError(f"Expected a tensor of shape {tuple(shape)}, not {tuple(tensor.shape)}.")


def _rows(x: Tensor) -> int:
    return x.shape[:-1].numel()


def lookup(table: Tensor, ids: Tensor) -> Tensor:
    out = empty(*ids.shape, table.shape[1])
    launch(rowwise.lookup, ids.numel(), out, table, ids.int(), table.shape[1])
    return out


def keep(x: Tensor, batch: Batch) -> Tensor:
    narrow()
    return lookup(x, batch.indices.kept)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs, inputs = len(weight), x.shape[-1]
    _expect((outputs, inputs), weight)
    _expect((outputs,), bias)
    out = empty(*x.shape[:-1], outputs)
    parts = max(1, weight.nbytes // _BYTES_PER_PART // torch.get_num_threads())
    launch(matmul.matmul, _rows(x), out, x, weight, outputs, inputs, parts_per_thread=parts)
    if bias is not None:
        launch(rowwise.add, _rows(x), out, out, bias, outputs, 0)
    return out


def add(x: Tensor, y: Tensor) -> Tensor:
    x, y = (x, y) if x.shape == y.shape else torch.broadcast_tensors(x, y)
    out = empty(*x.shape)
    launch(rowwise.add, _rows(x), out, x, y, x.shape[-1], x.shape[-1])
    return out


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centre: bool) -> Tensor:
    _expect(x.shape[-1:], weight, bias)
    out = empty(*x.shape)
    launch(rowwise.norm, _rows(x), out, x, weight, bias, x.shape[-1], float(eps), int(centre))
    return out


def activate(x: Tensor, kind: str, times: Tensor | None) -> Tensor:
    _expect(x.shape, times)
    out = empty(*x.shape)
    launch(rowwise.activate, _rows(x), out, x, times, x.shape[-1], rowwise.ACTIVATIONS.index(kind))
    return out


def attention(qkv: Tensor, batch: Batch, pool: tuple[Tensor, Tensor] | None, heads: Heads) -> Tensor:
    positions, tables, pages = batch.indices.positions, batch.indices.tables, batch.indices.pages
    rows, count, all_heads = len(positions), heads.queries, heads.queries + 2 * heads.keys
    size = qkv.shape[-1] // all_heads
    keys, values = pool or page_pool(len(pages), heads.keys, size, torch.float32, qkv.device)
    _expect((rows, all_heads * size), qkv.flatten(0, -2))
    _expect((len(keys), heads.keys, size, PAGE_SIZE), keys)
    paging = (keys, values, positions, tables, pages.view(-1)[heads.group :], pages.shape[1], count, heads.keys, size)

    queries, rotary = empty(rows, count * size), (batch.cos, batch.sin, batch.cos.shape[1])
    launch(paged.write, rows, queries, qkv, *rotary, float(heads.scale), *paging)
    partials = empty(rows, count, paged.SPLITS, size + paged.PARTIAL_EXTRA)
    reach = (heads.window or 1 << 40, constant(heads.slopes or (0.0,) * count, qkv.device))
    launch(paged.attend, rows, partials, queries, *paging, *reach, parts_per_thread=6)
    out = empty(*qkv.shape[:-1], count * size)
    launch(paged.merge, rows, out, partials, positions, count, size)
    return out
