"""The operations as Numba kernels, for float32 activations. `litgen.ops.reference` says what each computes.

Kernels read bare pointers, so every shape is checked here. Ids and page numbers are the caller's to check.
"""

import torch
from torch import Tensor

from litgen.ops.batch import PAGE_SIZE, Batch, page_pool
from litgen.ops.cpu import attention as attention_kernels
from litgen.ops.cpu import matmul, rowwise
from litgen.ops.cpu.program import Program, empty, launch
from litgen.ops.cpu.sampling import sample

__all__ = ["Program", "activate", "add", "attention", "linear", "lookup", "norm", "sample"]

_BYTES_PER_PART = 2 << 20  # large enough to stream at full speed, small enough to even out unequal threads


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


def attention(
    qkv: Tensor, batch: Batch, pool: tuple[Tensor, Tensor] | None, heads: int, kv_heads: int, scale: float
) -> Tensor:
    positions, sequences, table = batch.tensors
    rows, size = len(positions), qkv.shape[-1] // (heads + 2 * kv_heads)
    keys, values = pool or page_pool(table.numel(), kv_heads, size, torch.float32, qkv.device)
    _expect((rows, (heads + 2 * kv_heads) * size), qkv.flatten(0, -2))
    _expect((len(keys), kv_heads, size, PAGE_SIZE), keys)
    paging = (keys, values, positions, sequences, table, table.shape[1], heads, kv_heads, size)

    queries = empty(rows, heads * size)
    launch(attention_kernels.write, rows, queries, qkv, batch.cos, batch.sin, batch.cos.shape[1], float(scale), *paging)
    partials = empty(rows, heads, attention_kernels.SPLITS, size + attention_kernels.PARTIAL_EXTRA)
    launch(attention_kernels.attend, rows, partials, queries, *paging, parts_per_thread=6)
    out = empty(*qkv.shape[:-1], heads * size)
    launch(attention_kernels.merge, rows, out, partials, positions, heads, size)
    return out
