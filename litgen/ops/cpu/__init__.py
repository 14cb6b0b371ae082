"""The CPU backend: Numba kernels for float32 activations. `litgen.ops.reference` defines what each computes.

Kernels read bare pointers, so every shape is checked first. Ids and page numbers are the caller's to check.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from litgen.ops import guard, quantized_kv, reference
from litgen.ops.backend import CachePool, ProcessGroup, RouterConfig, Runner
from litgen.ops.batch import (
    AttentionSpec,
    Forward,
    ForwardBatch,
    GatedDeltaSpec,
    MaxBatchShape,
    page_pool,
    page_shapes,
    state_pool,
)
from litgen.ops.cpu import adapters, gemm, mixture, packed, paged, recurrent, rowwise, runtime, segments
from litgen.ops.cpu.replay import CPUReplayRunner
from litgen.ops.cpu.runtime import empty, launch
from litgen.ops.cpu.sampling import sample as sample
from litgen.ops.cpu.shapes import check_shape, count_rows
from litgen.ops.lora import StackedLoRA
from litgen.ops.packed import Packed, Weight
from litgen.ops.transfer import constant

_WEIGHT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_NO_WINDOW = 1 << 40

fused_linear = reference.fused_linear


def supports(activations: Sequence[Tensor], weights: Sequence[Tensor]) -> bool:
    return all(x.dtype == torch.float32 for x in activations) and all(w.dtype in _WEIGHT_DTYPES for w in weights)


def make_runner(forward: Forward, example: Tensor, max_shape: MaxBatchShape) -> Runner:
    return CPUReplayRunner(forward, example, max_shape)


def _empty_indices(size: int) -> Tensor:
    return empty(size).view(torch.int32)


def embedding(table: Weight, ids: Tensor) -> Tensor:
    if not gemm.has_kernels(table):
        return reference.embedding(table, ids)
    width = table.shape[1]
    out = empty(*ids.shape, width)
    if isinstance(table, Packed):
        launch(packed.embedding, ids.numel(), out, ids.int(), width, *gemm.packed_arguments(table))
    else:
        launch(rowwise.embedding, ids.numel(), out, table, ids.int(), width)
    return out


def gather_rows(x: Tensor, batch: ForwardBatch) -> Tensor:
    if runtime.state.recorder is not None:
        runtime.state.recorder.switch_to_logit_rows()
    return embedding(x, batch.device_metadata.logits_indices)


def linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    out = gemm.multiply(x, weight)
    if bias is not None:
        check_shape((len(weight),), bias)
        bias_stride = 0
        launch(rowwise.add, count_rows(x), out, out, bias, len(weight), bias_stride)
    return out


def float32_linear(x: Tensor, weight: Tensor) -> Tensor:
    return gemm.multiply(x, weight, may_round=False)


def add(x: Tensor, y: Tensor) -> Tensor:
    if x.shape != y.shape:
        x, y = torch.broadcast_tensors(x, y)
    out = empty(*x.shape)
    launch(rowwise.add, count_rows(x), out, x, y, x.shape[-1], x.shape[-1])
    return out


def scale(x: Tensor, factor: Tensor | float) -> Tensor:
    factor_stride = 0
    if isinstance(factor, Tensor):
        check_shape((*x.shape[:-1], 1), factor)
        factor_stride = 1
    else:
        factor = float(factor)  # an int would reach the kernel by value
    out = empty(*x.shape)
    launch(rowwise.scale, count_rows(x), out, x, factor, x.shape[-1], factor_stride)
    return out


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centre: bool, offset: float) -> Tensor:
    check_shape(x.shape[-1:], weight, bias)
    out = empty(*x.shape)
    launch(rowwise.norm, count_rows(x), out, x, weight, bias, x.shape[-1], float(eps), int(centre), float(offset))
    return out


def add_norm(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centre: bool, offset: float
) -> tuple[Tensor, Tensor]:
    if x.shape != residual.shape:
        x, residual = torch.broadcast_tensors(x, residual)
    check_shape(x.shape[-1:], weight, bias)
    out = empty(*x.shape)
    total = empty(*x.shape)
    settings = (x.shape[-1], float(eps), int(centre), float(offset))
    launch(rowwise.add_norm, count_rows(x), out, total, x, residual, weight, bias, *settings)
    return out, total


def qk_norm(
    x: Tensor, q_weight: Tensor, k_weight: Tensor, num_q_heads: int, num_k_heads: int, eps: float, offset: float
) -> Tensor:
    check_shape(q_weight.shape, k_weight)
    num_heads, head_size = x.unflatten(-1, (-1, len(q_weight))).shape[-2:]
    out = empty(*x.shape)
    sizes = (num_q_heads, num_k_heads, num_heads, head_size)
    launch(rowwise.qk_norm, count_rows(x), out, x, q_weight, k_weight, *sizes, float(eps), float(offset))
    return out


def activate(x: Tensor, kind: str, times: Tensor | None) -> Tensor:
    check_shape(x.shape, times)
    out = empty(*x.shape)
    launch(rowwise.activate, count_rows(x), out, x, times, x.shape[-1], rowwise.ACTIVATIONS.index(kind))
    return out


def attention(qkv: Tensor, batch: ForwardBatch, pool: CachePool | None, spec: AttentionSpec) -> Tensor:
    metadata = batch.device_metadata
    num_rows = len(metadata.positions)
    num_entries, num_groups = metadata.page_tables.shape
    num_heads = spec.num_heads + 2 * spec.num_kv_heads
    head_size = qkv.shape[-1] // num_heads
    with guard.unchecked():
        pool = pool or page_pool(num_entries, spec.num_kv_heads, head_size, spec.cache_dtype, qkv.device)
        is_quantized = quantized_kv.is_quantized(pool)
        keys, values = pool
        if is_quantized:  # the kernels address it in 32-bit words
            keys, values = (buffer.view(torch.float32) for buffer in pool)
        slopes = constant(spec.slopes or (0.0,) * spec.num_heads, qkv.device)
    check_shape((num_rows, num_heads * head_size), qkv.flatten(0, -2))
    key_shape, _ = page_shapes(spec.num_kv_heads, head_size, pool[0].dtype)
    check_shape((len(keys), *key_shape), pool[0])
    page_tables = metadata.page_tables.view(-1)[spec.cache_group :]  # this group's entries, `num_groups` apart
    cache = (keys, values, metadata.positions, metadata.page_table_offsets, page_tables, num_groups, keys.stride(1))
    sizes = (spec.num_heads, spec.num_kv_heads, head_size)

    queries = empty(num_rows, spec.num_heads * head_size)
    rope = (batch.cos, batch.sin, batch.cos.shape[1])
    launch(paged.write, num_rows, queries, qkv, *rope, float(spec.scale), *cache, *sizes, is_quantized)

    steps = None
    if is_quantized:
        queries, steps = gemm.round_to_16_bits(queries.view(-1, head_size), head_size)

    partials = empty(paged.SPLITS, num_rows, spec.num_heads, segments.partial_size.py_func(head_size))
    window = spec.window or _NO_WINDOW
    launch(paged.attend, num_rows, partials, queries, steps, *cache, *sizes, window, slopes, parts_per_thread=6)

    out = empty(*qkv.shape[:-1], spec.num_heads * head_size)
    launch(paged.merge, num_rows, out, partials, metadata.positions, *sizes)
    return out


def gated_delta_rule(
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    batch: ForwardBatch,
    pool: CachePool | None,
    spec: GatedDeltaSpec,
) -> Tensor:
    qkv, a, b = inputs
    conv, a_log, dt_bias = weights
    num_rows = len(batch.metadata.positions)
    check_shape((num_rows, spec.channels), qkv.flatten(0, -2))
    check_shape((*qkv.shape[:-1], spec.num_value_heads), a, b)
    check_shape((spec.conv_kernel_size, spec.channels), conv)
    check_shape((spec.num_value_heads,), a_log, dt_bias)
    with guard.unchecked():
        windows, states = pool or state_pool(len(qkv), spec, qkv.device)
    metadata = (batch.device_metadata.positions, batch.device_metadata.states)

    convolved = empty(*qkv.shape)
    launch(recurrent.convolve, num_rows, convolved, qkv, conv, windows, *metadata, spec.conv_kernel_size, spec.channels)

    out = empty(*qkv.shape[:-1], spec.num_value_heads * spec.value_size)
    sizes = (spec.num_key_heads, spec.num_value_heads, spec.key_size, spec.value_size)
    launch(recurrent.delta_rule, num_rows, out, convolved, a, b, a_log, dt_bias, states, *metadata, *sizes)
    return out


def fused_moe(x: Tensor, logits: Tensor, fc_1: Weight, fc_2: Weight, proj: Weight, router: RouterConfig) -> Tensor:
    num_rows = count_rows(x)
    num_experts = logits.shape[-1]
    top_k = router.top_k
    num_pairs = num_rows * top_k  # of a token and one of its experts
    check_shape((*x.shape[:-1], num_experts), logits)

    expert_ids = _empty_indices(num_pairs)
    weights = empty(num_pairs)
    launch(mixture.choose, num_rows, expert_ids, weights, logits, num_experts, top_k, int(router.normalise))

    starts = _empty_indices(num_experts + 1)
    sorted_index = _empty_indices(num_pairs)
    sorted_tokens = _empty_indices(num_pairs)
    launch(mixture.sort, num_pairs, starts, sorted_index, sorted_tokens, expert_ids, num_experts, top_k)

    sorted_x = embedding(x.flatten(0, -2), sorted_tokens)
    gate = gemm.multiply(sorted_x, fc_1, starts, num_experts)
    hidden = activate(gate, router.activation, times=gemm.multiply(sorted_x, fc_2, starts, num_experts))
    del gate  # so that the next product can have its memory
    results = gemm.multiply(hidden, proj, starts, num_experts)

    out = empty(*x.shape[:-1], results.shape[-1])
    launch(mixture.combine, num_rows, out, results, sorted_index, weights, top_k, out.shape[-1])
    return out


def add_lora(out: Tensor, x: Tensor, lora: StackedLoRA, lora_ids: Tensor | None) -> Tensor:
    num_rows = count_rows(out)
    total_rank, out_features = lora.up.shape
    check_shape((num_rows,), lora_ids)
    check_shape((*out.shape[:-1], out_features), out)
    if lora.is_embedding:
        hidden = embedding(lora.down, x)
    else:
        check_shape((total_rank, x.shape[-1]), lora.down)
        hidden = empty(num_rows, total_rank)
        launch(adapters.shrink, num_rows, hidden, x, lora.down, lora.starts, lora_ids, total_rank, x.shape[-1])
    launch(
        adapters.expand,
        num_rows,
        out,
        hidden,
        lora.up,
        lora.reach,
        lora.starts,
        lora_ids,
        total_rank,
        out_features,
    )
    return out


def where_lora(out: Tensor, other: Tensor, lora_ids: Tensor, lora_id: int) -> Tensor:
    check_shape(out.shape, other)
    check_shape((count_rows(out),), lora_ids)
    launch(adapters.where_lora, count_rows(out), out, other, lora_ids, lora_id, out.shape[-1])
    return out


def all_reduce(x: Tensor, group: ProcessGroup) -> Tensor:
    if runtime.state.recorder is None:
        return reference.all_reduce(x, group)
    runtime.state.recorder.add_host_callback(partial(reference.all_reduce, group=group), x)
    return x
