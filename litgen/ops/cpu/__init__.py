"""The operations as Numba kernels, for float32 activations. `litgen.ops.reference` says what each computes.

Kernels read bare pointers, so every shape is checked here. Ids and page numbers are the caller's to check.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from litgen.ops.batch import PAGE_SIZE, Batch, Heads, page_pool
from litgen.ops.cpu import matmul, packed, paged, rowwise
from litgen.ops.cpu.program import empty, launch
from litgen.ops.cpu.replay import Replay, narrow
from litgen.ops.cpu.sampling import sample
from litgen.ops.cpu.simd import WIDTH
from litgen.ops.packed import Packed, Weight
from litgen.ops.transfer import constant

__all__ = ["Replay", "activate", "add", "attention", "keep", "linear", "lookup", "norm", "sample", "takes"]

_WORDS = {"int4": torch.uint8, "int8": torch.int8, "fp8": torch.float8_e4m3fn}
_WEIGHTS = (torch.float32, torch.bfloat16, torch.float16)
_BYTES_PER_PART = 2 << 20  # large enough to stream at full speed, small enough to even out unequal threads


def takes(activations: Sequence[Tensor], weights: Sequence[Tensor]) -> bool:
    return all(t.dtype == torch.float32 for t in activations) and all(t.dtype in _WEIGHTS for t in weights)


def _expect(shape: tuple[int, ...], *tensors: Weight | None) -> None:
    for tensor in tensors:
        if tensor is not None and tensor.shape != shape:
            raise RuntimeError(f"Expected a tensor of shape {tuple(shape)}, not {tuple(tensor.shape)}.")


def _rows(x: Tensor) -> int:
    return x.shape[:-1].numel()


def _matrix(weight: Packed) -> tuple[Tensor | int, ...]:
    words = weight.words.view(_WORDS[weight.packing.kind])
    return words, weight.scales, weight.zeros, weight.padded_inputs, weight.packing.group, weight.block


def _inputs_for(weight: Packed, x: Tensor) -> Tensor:
    """Rows as the packed product reads them."""
    rows, padded, is_float = _rows(x), weight.padded_inputs, weight.packing.kind == "fp8"
    if weight.order is not None or (is_float and x.shape[-1] < padded):
        given, x = x, empty(rows, padded)
        launch(packed.copy_inputs, rows, x, given, weight.order, given.shape[-1], padded)
    if is_float:
        return x
    out = empty(rows, padded // 2 + WIDTH + 2 * padded // weight.block)
    sizes = (x.shape[-1], padded, weight.block, out.shape[1])
    launch(packed.round_inputs, rows, out, x, weight.gains, _matrix(weight)[0], *sizes)
    return out


def lookup(table: Weight, ids: Tensor) -> Tensor:
    out = empty(*ids.shape, table.shape[1])
    if isinstance(table, Packed):
        launch(packed.lookup, ids.numel(), out, ids.int(), table.shape[1], *_matrix(table))
    else:
        launch(rowwise.lookup, ids.numel(), out, table, ids.int(), table.shape[1])
    return out


def keep(x: Tensor, batch: Batch) -> Tensor:
    narrow()
    return lookup(x, batch.indices.kept)


def linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    outputs, inputs = len(weight), x.shape[-1]
    _expect((outputs, inputs), weight)
    _expect((outputs,), bias)
    out = empty(*x.shape[:-1], outputs)
    parts = max(1, weight.nbytes // _BYTES_PER_PART // torch.get_num_threads())
    if isinstance(weight, Packed):
        ready = _inputs_for(weight, x)
        launch(packed.matmul, _rows(x), out, ready, ready.shape[-1], outputs, *_matrix(weight), parts_per_thread=parts)
    else:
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
