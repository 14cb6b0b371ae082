"""The operations as Numba kernels, for float32 activations. `litgen.ops.reference` says what each computes.

Kernels read bare pointers, so every shape is checked here. Ids and page numbers are the caller's to check.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from litgen.ops.batch import PAGE_SIZE, AttentionSpec, ForwardBatch, GatedDeltaSpec, page_pool, state_pool
from litgen.ops.cpu import adapters, matmul, mixture, packed, paged, recurrent, rowwise
from litgen.ops.cpu.program import empty, launch
from litgen.ops.cpu.replay import Replay, narrow, on_host
from litgen.ops.cpu.sampling import sample
from litgen.ops.cpu.simd import WIDTH
from litgen.ops.lora import StackedLoRA
from litgen.ops.packed import Packed, Weight
from litgen.ops.reference import RouterConfig
from litgen.ops.reference import all_reduce as _all_reduce
from litgen.ops.transfer import constant

__all__ = ["Replay", "sample"]  # besides those defined here

_WORDS = {"int4": torch.uint8, "int8": torch.int8, "fp8": torch.float8_e4m3fn}
_WEIGHTS = (torch.float32, torch.bfloat16, torch.float16)
_BYTES_PER_PART = 2 << 20  # large enough to stream at full speed, small enough to even out unequal threads


def supports(activations: Sequence[Tensor], weights: Sequence[Tensor]) -> bool:
    return all(t.dtype == torch.float32 for t in activations) and all(t.dtype in _WEIGHTS for t in weights)


def _expect(shape: tuple[int, ...], *tensors: Weight | None) -> None:
    for tensor in tensors:
        if tensor is not None and tensor.shape != shape:
            raise RuntimeError(f"Expected a tensor of shape {tuple(shape)}, not {tuple(tensor.shape)}.")


def _rows(x: Tensor) -> int:
    return x.shape[:-1].numel()


def _matrix(weight: Packed) -> tuple[Tensor | int, ...]:
    words = weight.qweight.view(_WORDS[weight.quant_config.kind])
    return words, weight.scales, weight.zeros, weight.padded_inputs, weight.quant_config.group, weight.block


def _inputs_for(weight: Packed, x: Tensor, starts: Tensor | None, experts: int) -> Tensor:
    """Lay out rows as the packed product reads them."""
    rows, padded, is_float = _rows(x), weight.padded_inputs, weight.quant_config.kind == "fp8"
    if weight.quant_config.num_orders > 1:
        inputs = x.shape[-1]
        _expect((experts, inputs), weight.order)
        reordered = empty(rows, padded)
        launch(packed.copy_expert_inputs, rows, reordered, x, weight.order, starts, experts, inputs, padded)
        x = reordered
    elif weight.order is not None or (is_float and x.shape[-1] < padded):
        given, x = x, empty(rows, padded)
        launch(packed.copy_inputs, rows, x, given, weight.order, given.shape[-1], padded)
    if is_float:
        return x
    out = empty(rows, padded // 2 + WIDTH + 2 * padded // weight.block)
    sizes = (x.shape[-1], padded, weight.block, out.shape[1])
    launch(packed.round_inputs, rows, out, x, weight.channel_scales, _matrix(weight)[0], *sizes)
    return out


def embedding(table: Weight, ids: Tensor) -> Tensor:
    out = empty(*ids.shape, table.shape[1])
    if isinstance(table, Packed):
        launch(packed.embedding, ids.numel(), out, ids.int(), table.shape[1], *_matrix(table))
    else:
        launch(rowwise.embedding, ids.numel(), out, table, ids.int(), table.shape[1])
    return out


def gather_rows(x: Tensor, batch: ForwardBatch) -> Tensor:
    narrow()
    return embedding(x, batch.device_metadata.logits_indices)


def _product(x: Tensor, weight: Weight, starts: Tensor | None = None, experts: int = 1) -> Tensor:
    outputs, inputs = len(weight) // experts, x.shape[-1]
    _expect((experts * outputs, inputs), weight)
    out = empty(*x.shape[:-1], outputs)
    parts = max(1, weight.nbytes // experts // _BYTES_PER_PART // torch.get_num_threads())
    if isinstance(weight, Packed):
        x = _inputs_for(weight, x, starts, experts)
        kernel, matrix = packed.matmul, (x.shape[-1], outputs, *_matrix(weight))
    else:
        kernel, matrix = matmul.matmul, (weight, outputs, inputs)  # type: ignore[assignment]
    launch(kernel, _rows(x), out, x, starts, experts, *matrix, parts_per_thread=parts)
    return out


def linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    out, outputs = _product(x, weight), len(weight)
    _expect((outputs,), bias)
    if bias is not None:
        launch(rowwise.add, _rows(x), out, out, bias, outputs, 0)
    return out


def add(x: Tensor, y: Tensor) -> Tensor:
    x, y = (x, y) if x.shape == y.shape else torch.broadcast_tensors(x, y)
    out = empty(*x.shape)
    launch(rowwise.add, _rows(x), out, x, y, x.shape[-1], x.shape[-1])
    return out


def scale(x: Tensor, factor: Tensor | float) -> Tensor:
    out, is_each = empty(*x.shape), isinstance(factor, Tensor)
    _expect((*x.shape[:-1], 1), factor if isinstance(factor, Tensor) else None)
    launch(rowwise.scale, _rows(x), out, x, factor, x.shape[-1], int(is_each))
    return out


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centre: bool, offset: float) -> Tensor:
    _expect(x.shape[-1:], weight, bias)
    out = empty(*x.shape)
    launch(rowwise.norm, _rows(x), out, x, weight, bias, x.shape[-1], float(eps), int(centre), float(offset))
    return out


def qk_norm(x: Tensor, first: Tensor, second: Tensor, firsts: int, seconds: int, eps: float, offset: float) -> Tensor:
    _expect(first.shape, second)
    out, heads = empty(*x.shape), x.unflatten(-1, (-1, len(first))).shape[-2:]
    launch(rowwise.qk_norm, _rows(x), out, x, first, second, firsts, seconds, *heads, float(eps), float(offset))
    return out


def activate(x: Tensor, kind: str, times: Tensor | None) -> Tensor:
    _expect(x.shape, times)
    out = empty(*x.shape)
    launch(rowwise.activate, _rows(x), out, x, times, x.shape[-1], rowwise.ACTIVATIONS.index(kind))
    return out


def attention(qkv: Tensor, batch: ForwardBatch, pool: tuple[Tensor, Tensor] | None, heads: AttentionSpec) -> Tensor:
    positions, tables, pages = (
        batch.device_metadata.positions,
        batch.device_metadata.page_table_offsets,
        batch.device_metadata.page_tables,
    )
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


def gated_delta_rule(
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    batch: ForwardBatch,
    pool: tuple[Tensor, Tensor] | None,
    shape: GatedDeltaSpec,
) -> Tensor:
    (x, *gates), (conv, *rates) = inputs, weights
    paging, rows = (batch.device_metadata.positions, batch.device_metadata.states), len(batch.metadata.positions)
    windows, states = pool or state_pool(len(x), shape, x.device)
    _expect((rows, shape.channels), x.flatten(0, -2))
    _expect((*x.shape[:-1], shape.value_heads), *gates)
    _expect((shape.taps, shape.channels), conv)
    _expect((shape.value_heads,), *rates)
    mixed, out = empty(*x.shape), empty(*x.shape[:-1], shape.value_heads * shape.value_size)
    launch(recurrent.convolve, rows, mixed, x, conv, windows, *paging, shape.taps, shape.channels)
    launch(recurrent.delta_rule, rows, out, mixed, *gates, *rates, states, *paging, *shape[:4])
    return out


def fused_moe(x: Tensor, logits: Tensor, fc_1: Weight, fc_2: Weight, proj: Weight, choice: RouterConfig) -> Tensor:
    rows, count, k = _rows(x), logits.shape[-1], choice.chosen
    _expect((*x.shape[:-1], count), logits)
    starts, chosen, places, tokens = (empty(size).view(torch.int32) for size in (count + 1, *[rows * k] * 3))
    weights, out = empty(rows * k), empty(*x.shape[:-1], len(proj) // count)
    launch(mixture.choose, rows, chosen, weights, logits, count, k, int(choice.normalise))
    launch(mixture.sort, rows * k, starts, places, tokens, chosen, count, k)
    x = embedding(x.flatten(0, -2), tokens)
    hidden = activate(_product(x, fc_1, starts, count), choice.activation, _product(x, fc_2, starts, count))
    launch(mixture.combine, rows, out, _product(hidden, proj, starts, count), places, weights, k, out.shape[-1])
    return out


def add_lora(out: Tensor, x: Tensor, updates: StackedLoRA, slots: Tensor | None) -> Tensor:
    rows, (ranks, outputs), whose = _rows(out), updates.up.shape, (updates.starts, slots)
    _expect((rows,), slots)
    _expect((*out.shape[:-1], outputs), out)
    if updates.looks_up:
        hidden = embedding(updates.down, x)
    else:
        _expect((ranks, x.shape[-1]), updates.down)
        hidden = empty(rows, ranks)
        launch(adapters.shrink, rows, hidden, x, updates.down, *whose, ranks, x.shape[-1])
    launch(adapters.expand, rows, out, hidden, updates.up, updates.reach, *whose, ranks, outputs)
    return out


def where_lora(out: Tensor, other: Tensor, slots: Tensor, slot: int) -> Tensor:
    _expect(out.shape, other)
    _expect((_rows(out),), slots)
    launch(adapters.where_lora, _rows(out), out, other, slots, slot, out.shape[-1])
    return out


def all_reduce(x: Tensor, group: object) -> Tensor:
    on_host(partial(_all_reduce, group=group), x)
    return x
