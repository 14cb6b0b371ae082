"""The CPU backend: Numba kernels for float32 activations. `litgen.ops.reference` defines what each computes.

Kernels read bare pointers, so every shape is checked first. Ids and page numbers are the caller's to check.
"""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from litgen.ops import guard, quantized_kv, reference
from litgen.ops.backend import (
    NO_VECTORS,
    CachePool,
    ExpertVectors,
    ProcessGroup,
    Projection,
    RouterConfig,
    Runner,
    WideNormSpec,
)
from litgen.ops.batch import (
    AttentionSpec,
    Forward,
    ForwardBatch,
    GatedDeltaSpec,
    LatentSpec,
    MaxBatchShape,
    latent_page_shapes,
    latent_pool,
    page_pool,
    page_shapes,
    state_pool,
)
from litgen.ops.cpu import adapters, gemm, latent, mixture, paged, recurrent, rowwise, runtime, segments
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
    width = table.shape[1]
    out = empty(*ids.shape, width)
    if isinstance(table, Packed):
        gemm.look_up_packed(out, table, ids)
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
    if not isinstance(factor, Tensor):
        factor = float(factor)  # an int would reach the kernel by value
    elif factor.shape != (1,):
        check_shape((*x.shape[:-1], 1), factor)
        factor_stride = 1
    out = empty(*x.shape)
    launch(rowwise.scale, count_rows(x), out, x, factor, x.shape[-1], factor_stride)
    return out


def concat(pieces: Sequence[Tensor]) -> Tensor:
    out = empty(*pieces[0].shape[:-1], sum(piece.shape[-1] for piece in pieces))
    start = 0
    for piece in pieces:
        width = piece.shape[-1]
        check_shape((*out.shape[:-1], width), piece)
        rows = piece.reshape(-1, width)
        if rows.stride(1) != 1:
            rows = rows.contiguous()
        first_value = rows.as_strided((min(len(rows), 1),), (1,))  # a kernel is given only contiguous tensors
        launch(rowwise.copy_columns, len(rows), out, first_value, width, start, out.shape[-1], rows.stride(0))
        start += width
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
    x: Tensor,
    q_weight: Tensor,
    k_weight: Tensor,
    num_q_heads: int,
    num_k_heads: int,
    eps: float,
    offset: float,
    norm_values: bool = False,
) -> Tensor:
    check_shape(q_weight.shape, k_weight)
    num_heads, head_size = x.unflatten(-1, (-1, len(q_weight))).shape[-2:]
    out = empty(*x.shape)
    sizes = (num_q_heads, num_k_heads, num_heads, head_size)
    launch(rowwise.qk_norm, count_rows(x), out, x, q_weight, k_weight, *sizes, float(eps), float(offset), norm_values)
    return out


def wide_qk_norm(x: Tensor, q_weight: Tensor, k_weight: Tensor, spec: WideNormSpec) -> Tensor:
    num_rows = count_rows(x)
    check_shape((*x.shape[:-1], len(q_weight) + 2 * len(k_weight)), x)
    widths = (x.shape[-1], len(q_weight), len(k_weight))
    mean_squares = empty(num_rows, 2)
    launch(rowwise.qk_mean_squares, num_rows, mean_squares, x, *widths, spec.q_divisor, spec.k_divisor)
    if spec.group is not None:
        mean_squares = all_reduce(mean_squares, spec.group)
    out = empty(*x.shape)
    launch(rowwise.wide_qk_norm, num_rows, out, x, mean_squares, q_weight, k_weight, *widths, float(spec.eps))
    return out


def scale_queries(qkv: Tensor, batch: ForwardBatch, width: int, beta: float, period: int) -> Tensor:
    positions = batch.device_metadata.positions
    check_shape((len(positions), width), qkv.flatten(0, -2)[:, :width])
    out = empty(*qkv.shape)
    launch(rowwise.scale_queries, len(positions), out, qkv, positions, qkv.shape[-1], width, float(beta), period)
    return out


def activate(x: Tensor, kind: str, times: Tensor | None) -> Tensor:
    check_shape(x.shape, times)
    out = empty(*x.shape)
    launch(rowwise.activate, count_rows(x), out, x, times, x.shape[-1], rowwise.ACTIVATIONS.index(kind))
    return out


def softcap(x: Tensor, cap: float) -> Tensor:
    out = empty(*x.shape)
    launch(rowwise.softcap, count_rows(x), out, x, x.shape[-1], float(cap))
    return out


def attention(
    qkv: Tensor, batch: ForwardBatch, pool: CachePool | None, spec: AttentionSpec, sinks: Tensor | None = None
) -> Tensor:
    check_shape((spec.num_heads,), sinks)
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
    launch(paged.merge, num_rows, out, partials, metadata.positions, sinks, *sizes)
    return out


def _latent_lora(up: Projection, num_rows: int) -> tuple[Tensor | None, ...]:
    if up.lora is None:
        return (None,) * 4
    check_shape((len(up.lora.up), len(up.weight)), up.lora.up)
    check_shape((len(up.lora.up), up.weight.shape[1]), up.lora.down)
    check_shape((num_rows,), up.lora_ids)
    return up.lora.down, up.lora.up, up.lora.starts, up.lora_ids


def latent_attention(
    inputs: Sequence[Tensor], up: Projection, batch: ForwardBatch, pool: CachePool | None, spec: LatentSpec
) -> Tensor:
    queries, new_keys, new_latents = inputs
    metadata = batch.device_metadata
    num_rows = len(metadata.positions)
    num_entries, num_groups = metadata.page_tables.shape
    num_heads = spec.num_heads
    rotary_size = 2 * batch.cos.shape[1]
    size = new_latents.shape[-1]
    plain_size = queries.shape[-1] // num_heads - rotary_size
    value_size = len(up.weight) // num_heads - plain_size
    group = num_heads // latent.count_groups(num_heads)
    with guard.unchecked():
        pool = pool or latent_pool(num_entries, rotary_size, size, torch.float32, queries.device)
        no_slopes = constant((0.0,) * group, queries.device)
    for tensor, width in zip(inputs, (num_heads * (plain_size + rotary_size), rotary_size, size), strict=True):
        check_shape((num_rows, width), tensor.flatten(0, -2))
    for buffer, shape in zip(pool, latent_page_shapes(rotary_size, size), strict=True):
        check_shape((len(pool[0]), *shape), buffer)
    check_shape((num_heads * (plain_size + value_size), size), up.weight)
    assert isinstance(up.weight, Tensor)
    weights = (up.weight, *_latent_lora(up, num_rows))
    rope = (batch.cos, batch.sin, rotary_size // 2, spec.interleaved)
    paging = (metadata.positions, metadata.page_table_offsets, metadata.page_tables, num_groups)
    heads = (num_heads, group, size)

    launch(latent.write, num_rows, *pool, new_keys, new_latents, *rope, *paging, size)

    absorbed = empty(num_rows, num_heads, latent.padded.py_func(size) + rotary_size)
    launch(
        latent.absorb, num_rows, absorbed, queries, *weights, *rope, float(spec.scale), *heads, plain_size, value_size
    )

    partials = empty(paged.SPLITS, num_rows, num_heads, segments.partial_size.py_func(size))
    settings = (rotary_size, _NO_WINDOW, no_slopes)
    launch(latent.attend, num_rows, partials, absorbed, *pool, *paging, *heads, *settings, parts_per_thread=6)

    out = empty(*queries.shape[:-1], num_heads * value_size)
    scratch = (absorbed, empty(*out.shape))
    launch(
        latent.expand, num_rows, out, *scratch, partials, metadata.positions, *weights, *heads, plain_size, value_size
    )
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


def _route(logits: Tensor, router: RouterConfig, vectors: ExpertVectors) -> tuple[Tensor, Tensor]:
    """Return the expert and the weight of each pair."""
    num_rows = count_rows(logits)
    num_experts = logits.shape[-1]
    check_shape((num_experts,), vectors.choice_bias, vectors.scales)
    expert_ids = _empty_indices(num_rows * router.top_k)
    weights = empty(num_rows * router.top_k)
    choice = (num_experts, router.top_k, router.normalise)
    if router.scoring == "softmax":
        launch(mixture.choose, num_rows, expert_ids, weights, logits, *choice)
    else:
        outputs = (expert_ids, weights, empty(num_rows, num_experts + router.num_groups))
        groups = (router.num_groups, router.top_groups)
        launch(mixture.choose_by_sigmoid, num_rows, *outputs, logits, vectors.choice_bias, *choice, *groups)
    if router.scale != 1 or vectors.scales is not None:
        launch(mixture.scale_weights, len(weights), weights, expert_ids, vectors.scales, float(router.scale))
    return expert_ids, weights


def _activate_experts(gate: Tensor, up: Tensor, router: RouterConfig) -> Tensor:
    if router.clamp is None:
        return activate(gate, router.activation, up)
    check_shape(gate.shape, up)
    out = empty(*gate.shape)
    launch(mixture.clamped_swiglu, len(gate), out, gate, up, gate.shape[-1], *map(float, router.clamp))
    return out


def fused_moe(
    x: Tensor,
    logits: Tensor,
    fc_1: Weight,
    fc_2: Weight,
    proj: Weight,
    router: RouterConfig,
    vectors: ExpertVectors = NO_VECTORS,
) -> Tensor:
    num_rows = count_rows(x)
    num_experts = logits.shape[-1]
    top_k = router.top_k
    num_pairs = num_rows * top_k  # of a token and one of its experts
    check_shape((*x.shape[:-1], num_experts), logits)
    expert_ids, weights = _route(logits, router, vectors)

    starts = _empty_indices(num_experts + 1)
    sorted_index = _empty_indices(num_pairs)
    sorted_tokens = _empty_indices(num_pairs)
    launch(mixture.sort, num_pairs, starts, sorted_index, sorted_tokens, expert_ids, num_experts, top_k)

    def expert_linear(rows: Tensor, stacked: Weight, bias: Tensor | None) -> Tensor:
        product = gemm.multiply(rows, stacked, starts, num_experts)
        if bias is not None:
            check_shape((len(stacked),), bias)
            launch(mixture.add_bias, num_pairs, product, bias, expert_ids, sorted_index, product.shape[-1])
        return product

    sorted_x = embedding(x.flatten(0, -2), sorted_tokens)
    gate = expert_linear(sorted_x, fc_1, vectors.fc_1_bias)
    hidden = _activate_experts(gate, expert_linear(sorted_x, fc_2, vectors.fc_2_bias), router)
    del gate  # so that the next product can have its memory
    results = expert_linear(hidden, proj, vectors.proj_bias)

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
