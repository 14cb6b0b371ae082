"""The CPU backend: Numba kernels for float32 activations. `litgen.ops.reference` defines what each computes.

Kernels read bare pointers, so every shape is checked here. Ids and page numbers are the caller's to check.
"""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from litgen.ops import guard, reference
from litgen.ops.backend import CachePool, ProcessGroup, RouterConfig, Runner
from litgen.ops.batch import (
    PAGE_SIZE,
    AttentionSpec,
    Forward,
    ForwardBatch,
    GatedDeltaSpec,
    MaxBatchShape,
    page_pool,
    state_pool,
)
from litgen.ops.cpu import adapters, matmul, matmul16, mixture, packed, packed_inputs, paged, recurrent, rowwise, runtime
from litgen.ops.cpu.replay import CPUReplayRunner
from litgen.ops.cpu.runtime import empty, launch
from litgen.ops.cpu.sampling import sample as sample
from litgen.ops.cpu.simd import HAS_AVX2, HAS_VNNI, WIDTH
from litgen.ops.lora import StackedLoRA
from litgen.ops.packed import Packed, Weight
from litgen.ops.transfer import constant

_CODE_DTYPES = {"int4": torch.uint8, "int8": torch.int8, "fp8": torch.float8_e4m3fn}  # which select the kernel
_BYTE_INPUT_BLOCKS = {"int8": 32, "int4": 64}  # smaller blocks are more exact, and slower
_WEIGHT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_BYTES_PER_PART = 2 << 20  # large enough to stream at full speed, small enough to even out unequal threads
_NO_WINDOW = 1 << 40

fused_linear = reference.fused_linear


def supports(activations: Sequence[Tensor], weights: Sequence[Tensor]) -> bool:
    return all(x.dtype == torch.float32 for x in activations) and all(w.dtype in _WEIGHT_DTYPES for w in weights)


def make_runner(forward: Forward, example: Tensor, max_shape: MaxBatchShape) -> Runner:
    return CPUReplayRunner(forward, example, max_shape)


def _check_shape(shape: tuple[int, ...], *tensors: Weight | None) -> None:
    for tensor in tensors:
        if tensor is not None and tensor.shape != shape:
            raise RuntimeError(f"Expected a tensor of shape {tuple(shape)}, not {tuple(tensor.shape)}.")


def _num_rows(x: Tensor) -> int:
    return x.shape[:-1].numel()


def _empty_indices(size: int) -> Tensor:
    return empty(size).view(torch.int32)


def _codes(weight: Packed) -> Tensor:
    return weight.qweight.view(_CODE_DTYPES[weight.quant_config.kind])


def _takes_byte_inputs(weight: Packed) -> bool:
    """Say whether inputs are rounded to 8 bits, which a model that is asked to run in float32 never does."""
    return HAS_VNNI and weight.dtype != torch.float32 and weight.quant_config.kind in _BYTE_INPUT_BLOCKS


def _block(weight: Packed) -> int:
    """Return how many inputs are rounded and summed together."""
    if _takes_byte_inputs(weight):
        return min(weight.block, _BYTE_INPUT_BLOCKS[weight.quant_config.kind])
    return weight.block


def _packed_arguments(weight: Packed) -> tuple[Tensor | int, ...]:
    return _codes(weight), weight.scales, weight.zeros, weight.padded_inputs, weight.quant_config.group, _block(weight)


def _prepare_packed_inputs(x: Tensor, weight: Packed, expert_starts: Tensor | None, num_experts: int) -> Tensor:
    """Reorder, pad and round rows as the quantised product reads them."""
    num_rows = _num_rows(x)
    width = x.shape[-1]
    padded = weight.padded_inputs
    is_fp8 = weight.quant_config.kind == "fp8"
    if weight.quant_config.num_orders > 1:
        _check_shape((num_experts, width), weight.order)
        copy = empty(num_rows, padded)
        launch(packed_inputs.copy_expert_inputs, num_rows, copy, x, weight.order, expert_starts, num_experts, width, padded)
        x = copy
    elif weight.order is not None or (is_fp8 and width < padded):
        copy = empty(num_rows, padded)
        launch(packed_inputs.copy_inputs, num_rows, copy, x, weight.order, width, padded)
        x = copy
    if is_fp8:
        return x
    block = _block(weight)
    stats_words = WIDTH + 2 * padded // block
    if _takes_byte_inputs(weight):
        rounded = empty(num_rows, padded // 4 + stats_words).view(torch.int32)
    else:
        rounded = empty(num_rows, padded // 2 + stats_words)
    sizes = (x.shape[-1], padded, block, rounded.shape[1])
    launch(packed_inputs.round_inputs, num_rows, rounded, x, weight.channel_scales, _codes(weight), *sizes)
    return rounded


def _round_to_16_bits(x: Tensor, block: int) -> tuple[Tensor, Tensor]:
    """Return the rows as `matmul16` reads them, and each block's step."""
    num_rows = _num_rows(x)
    num_blocks = math.ceil(x.shape[-1] / block)
    rounded = empty(num_blocks, num_rows, block // 2)
    steps = empty(num_blocks, num_rows)
    launch(matmul16.round_inputs, num_rows, rounded, steps, x, x.shape[-1], block)
    return rounded, steps


def embedding(table: Weight, ids: Tensor) -> Tensor:
    width = table.shape[1]
    out = empty(*ids.shape, width)
    if isinstance(table, Packed):
        launch(packed.embedding, ids.numel(), out, ids.int(), width, *_packed_arguments(table))
    else:
        launch(rowwise.embedding, ids.numel(), out, table, ids.int(), width)
    return out


def gather_rows(x: Tensor, batch: ForwardBatch) -> Tensor:
    if runtime.state.recorder is not None:
        runtime.state.recorder.switch_to_logit_rows()
    return embedding(x, batch.device_metadata.logits_indices)


def _gemm(x: Tensor, weight: Weight, expert_starts: Tensor | None = None, num_experts: int = 1) -> Tensor:
    """Compute `x @ weight.T`. With `expert_starts`, the rows are sorted by expert and the weight stacks the experts."""
    in_features = x.shape[-1]
    out_features = len(weight) // num_experts
    _check_shape((num_experts * out_features, in_features), weight)
    num_rows = _num_rows(x)
    out = empty(*x.shape[:-1], out_features)
    kernel: runtime.Kernel
    matrix: tuple[runtime.Argument, ...]
    if isinstance(weight, Packed):
        x = _prepare_packed_inputs(x, weight, expert_starts, num_experts)
        kernel = packed.matmul
        matrix = (x.shape[-1], out_features, *_packed_arguments(weight))
    elif HAS_AVX2 and weight.dtype != torch.float32 and in_features and in_features % WIDTH == 0:
        block = matmul16.block_size(in_features)
        x, steps = _round_to_16_bits(x, block)
        kernel = matmul16.matmul
        matrix = (steps, weight, out_features, in_features, block)
    else:
        kernel = matmul.matmul
        matrix = (weight, out_features, in_features)
    parts = max(1, weight.nbytes // num_experts // _BYTES_PER_PART // torch.get_num_threads())
    launch(kernel, num_rows, out, x, expert_starts, num_experts, *matrix, parts_per_thread=parts)
    return out


def linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    out = _gemm(x, weight)
    if bias is not None:
        _check_shape((len(weight),), bias)
        bias_stride = 0
        launch(rowwise.add, _num_rows(x), out, out, bias, len(weight), bias_stride)
    return out


def add(x: Tensor, y: Tensor) -> Tensor:
    if x.shape != y.shape:
        x, y = torch.broadcast_tensors(x, y)
    out = empty(*x.shape)
    launch(rowwise.add, _num_rows(x), out, x, y, x.shape[-1], x.shape[-1])
    return out


def scale(x: Tensor, factor: Tensor | float) -> Tensor:
    factor_stride = 0
    if isinstance(factor, Tensor):
        _check_shape((*x.shape[:-1], 1), factor)
        factor_stride = 1
    else:
        factor = float(factor)  # an int would reach the kernel by value
    out = empty(*x.shape)
    launch(rowwise.scale, _num_rows(x), out, x, factor, x.shape[-1], factor_stride)
    return out


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centre: bool, offset: float) -> Tensor:
    _check_shape(x.shape[-1:], weight, bias)
    out = empty(*x.shape)
    launch(rowwise.norm, _num_rows(x), out, x, weight, bias, x.shape[-1], float(eps), int(centre), float(offset))
    return out


def add_norm(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centre: bool, offset: float
) -> tuple[Tensor, Tensor]:
    if x.shape != residual.shape:
        x, residual = torch.broadcast_tensors(x, residual)
    _check_shape(x.shape[-1:], weight, bias)
    out = empty(*x.shape)
    total = empty(*x.shape)
    settings = (x.shape[-1], float(eps), int(centre), float(offset))
    launch(rowwise.add_norm, _num_rows(x), out, total, x, residual, weight, bias, *settings)
    return out, total


def qk_norm(
    x: Tensor, q_weight: Tensor, k_weight: Tensor, num_q_heads: int, num_k_heads: int, eps: float, offset: float
) -> Tensor:
    _check_shape(q_weight.shape, k_weight)
    num_heads, head_size = x.unflatten(-1, (-1, len(q_weight))).shape[-2:]
    out = empty(*x.shape)
    sizes = (num_q_heads, num_k_heads, num_heads, head_size)
    launch(rowwise.qk_norm, _num_rows(x), out, x, q_weight, k_weight, *sizes, float(eps), float(offset))
    return out


def activate(x: Tensor, kind: str, times: Tensor | None) -> Tensor:
    _check_shape(x.shape, times)
    out = empty(*x.shape)
    launch(rowwise.activate, _num_rows(x), out, x, times, x.shape[-1], rowwise.ACTIVATIONS.index(kind))
    return out


def attention(qkv: Tensor, batch: ForwardBatch, pool: CachePool | None, spec: AttentionSpec) -> Tensor:
    metadata = batch.device_metadata
    num_rows = len(metadata.positions)
    num_entries, num_groups = metadata.page_tables.shape
    num_heads = spec.num_heads + 2 * spec.num_kv_heads
    head_size = qkv.shape[-1] // num_heads
    with guard.unchecked():
        keys, values = pool or page_pool(num_entries, spec.num_kv_heads, head_size, torch.float32, qkv.device)
        slopes = constant(spec.slopes or (0.0,) * spec.num_heads, qkv.device)
    _check_shape((num_rows, num_heads * head_size), qkv.flatten(0, -2))
    _check_shape((len(keys), spec.num_kv_heads, head_size, PAGE_SIZE), keys)
    page_tables = metadata.page_tables.view(-1)[spec.cache_group :]  # this group's entries, `num_groups` apart
    cache = (keys, values, metadata.positions, metadata.page_table_offsets, page_tables, num_groups)
    sizes = (spec.num_heads, spec.num_kv_heads, head_size)

    queries = empty(num_rows, spec.num_heads * head_size)
    rope = (batch.cos, batch.sin, batch.cos.shape[1])
    launch(paged.write, num_rows, queries, qkv, *rope, float(spec.scale), *cache, *sizes)

    partials = empty(paged.SPLITS, num_rows, spec.num_heads, paged.partial_size.py_func(head_size))
    window = spec.window or _NO_WINDOW
    launch(paged.attend, num_rows, partials, queries, *cache, *sizes, window, slopes, parts_per_thread=6)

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
    _check_shape((num_rows, spec.channels), qkv.flatten(0, -2))
    _check_shape((*qkv.shape[:-1], spec.num_value_heads), a, b)
    _check_shape((spec.conv_kernel_size, spec.channels), conv)
    _check_shape((spec.num_value_heads,), a_log, dt_bias)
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
    num_rows = _num_rows(x)
    num_experts = logits.shape[-1]
    top_k = router.top_k
    num_pairs = num_rows * top_k  # of a token and one of its experts
    _check_shape((*x.shape[:-1], num_experts), logits)

    expert_ids = _empty_indices(num_pairs)
    weights = empty(num_pairs)
    launch(mixture.choose, num_rows, expert_ids, weights, logits, num_experts, top_k, int(router.normalise))

    starts = _empty_indices(num_experts + 1)
    sorted_index = _empty_indices(num_pairs)
    sorted_tokens = _empty_indices(num_pairs)
    launch(mixture.sort, num_pairs, starts, sorted_index, sorted_tokens, expert_ids, num_experts, top_k)

    sorted_x = embedding(x.flatten(0, -2), sorted_tokens)
    gate = _gemm(sorted_x, fc_1, starts, num_experts)
    hidden = activate(gate, router.activation, times=_gemm(sorted_x, fc_2, starts, num_experts))
    del gate  # so that the next product can have its memory
    results = _gemm(hidden, proj, starts, num_experts)

    out = empty(*x.shape[:-1], results.shape[-1])
    launch(mixture.combine, num_rows, out, results, sorted_index, weights, top_k, out.shape[-1])
    return out


def add_lora(out: Tensor, x: Tensor, lora: StackedLoRA, lora_ids: Tensor | None) -> Tensor:
    num_rows = _num_rows(out)
    total_rank, out_features = lora.up.shape
    _check_shape((num_rows,), lora_ids)
    _check_shape((*out.shape[:-1], out_features), out)
    if lora.is_embedding:
        hidden = embedding(lora.down, x)
    else:
        _check_shape((total_rank, x.shape[-1]), lora.down)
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
    _check_shape(out.shape, other)
    _check_shape((_num_rows(out),), lora_ids)
    launch(adapters.where_lora, _num_rows(out), out, other, lora_ids, lora_id, out.shape[-1])
    return out


def all_reduce(x: Tensor, group: ProcessGroup) -> Tensor:
    if runtime.state.recorder is None:
        return reference.all_reduce(x, group)
    runtime.state.recorder.add_host_callback(partial(reference.all_reduce, group=group), x)
    return x
