"""The operations in plain PyTorch. They define the maths, are differentiable, and run on any device."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from litgen.ops import quantized_kv
from litgen.ops.backend import (
    NO_VECTORS,
    CachePool,
    ExpertVectors,
    Gate,
    ProcessGroup,
    Projection,
    RouterConfig,
    Runner,
    SamplingMetadata,
    WideNormSpec,
)
from litgen.ops.batch import (
    PAGE_SIZE,
    READ,
    WRITE,
    AttentionMetadata,
    AttentionSpec,
    Forward,
    ForwardBatch,
    GatedDeltaSpec,
    LatentSpec,
    MaxBatchShape,
    Span,
    pages_for,
)
from litgen.ops.lora import StackedLoRA
from litgen.ops.memory import compute_dtype
from litgen.ops.packed import DEQUANT_CHUNK, Packed, Weight
from litgen.ops.transfer import constant, upload

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "sigmoid": torch.sigmoid,
    "silu": F.silu,
}

# Not cuDNN's, which plans anew for every shape.
ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def supports(activations: Sequence[Tensor], weights: Sequence[Tensor]) -> bool:
    return True


class EagerRunner:
    """Calls `forward` for every step, and records nothing."""

    def __init__(self, forward: Forward) -> None:
        self._forward = forward

    def __call__(self, x: Tensor, metadata: AttentionMetadata[np.ndarray]) -> Tensor:
        return self._forward(x, ForwardBatch.on(x.device, metadata))


def make_runner(forward: Forward, example: Tensor, max_shape: MaxBatchShape) -> Runner:
    return EagerRunner(forward)


def embedding(table: Weight, ids: Tensor) -> Tensor:
    ids = ids.clamp(min=0)
    rows = table.rows(ids.long()) if isinstance(table, Packed) else F.embedding(ids, table)
    return rows.to(compute_dtype(table.device, table.dtype))


def gather_rows(x: Tensor, batch: ForwardBatch) -> Tensor:
    return F.embedding(batch.device_metadata.logits_indices, x)


def linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    dtype = compute_dtype(weight.device, weight.dtype)
    x = x.to(dtype)
    if bias is not None:
        bias = bias.to(dtype)
    if not isinstance(weight, Packed):
        return F.linear(x, weight.to(dtype), bias)

    if weight.order is not None:
        x = x.index_select(-1, weight.order)
    rows_per_chunk = max(DEQUANT_CHUNK // 16 // weight.shape[-1], 1)
    pieces = [
        F.linear(x, part.rows(rows).to(dtype))
        for part in weight.parts or [weight]
        for rows in torch.arange(len(part), device=x.device).split(rows_per_chunk)
    ]
    out = torch.cat(pieces, -1)
    return out if bias is None else out + bias


def float32_linear(x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(x.float(), weight.float())


def fused_linear(x: Tensor, projection: Projection, gate: Gate | None) -> Tensor | None:
    return None  # `ops.fused_linear` composes it from the other ops


def add(x: Tensor, y: Tensor) -> Tensor:
    return x + y


def scale(x: Tensor, factor: Tensor | float) -> Tensor:
    return x * factor


def concat(pieces: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(pieces), -1)


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centre: bool, offset: float) -> Tensor:
    dtype = torch.promote_types(x.dtype, torch.float32)
    weight = weight.to(dtype)
    if offset:
        weight = weight + offset
    if centre:
        out = F.layer_norm(x.to(dtype), x.shape[-1:], weight, eps=eps)
    else:
        out = F.rms_norm(x.to(dtype), x.shape[-1:], weight, eps=eps)
    if bias is not None:
        out = out + bias
    return out.to(x.dtype)


def add_norm(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centre: bool, offset: float
) -> tuple[Tensor, Tensor]:
    total = residual + x
    return norm(total, weight, bias, eps, centre, offset), total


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
    heads = x.unflatten(-1, (-1, len(q_weight)))  # (..., all heads, head size)
    num_v_heads = heads.shape[-2] - num_q_heads - num_k_heads
    q, k, v = heads.split([num_q_heads, num_k_heads, num_v_heads], -2)
    q = norm(q, q_weight, bias=None, eps=eps, centre=False, offset=offset)
    k = norm(k, k_weight, bias=None, eps=eps, centre=False, offset=offset)
    if norm_values:
        v = norm(v, torch.ones_like(k_weight), bias=None, eps=eps, centre=False, offset=0)
    return torch.cat([q, k, v], -2).flatten(-2)


def wide_qk_norm(x: Tensor, q_weight: Tensor, k_weight: Tensor, spec: WideNormSpec) -> Tensor:
    widths = [len(q_weight), len(k_weight), x.shape[-1] - len(q_weight) - len(k_weight)]
    q, k, v = x.to(torch.promote_types(x.dtype, torch.float32)).split(widths, -1)
    mean_squares = torch.stack([q.square().sum(-1) / spec.q_divisor, k.square().sum(-1) / spec.k_divisor], -1)
    if spec.group is not None:
        mean_squares = all_reduce(mean_squares, spec.group)
    q_factor, k_factor = torch.rsqrt(mean_squares + spec.eps).split(1, -1)
    return torch.cat([q * q_factor * q_weight, k * k_factor * k_weight, v], -1).to(x.dtype)


def scale_queries(qkv: Tensor, batch: ForwardBatch, width: int, beta: float, period: int) -> Tensor:
    positions = batch.device_metadata.positions.clamp(min=0).view(*qkv.shape[:-1], 1)
    factors = 1 + beta * (positions // period).float().log1p()
    return torch.cat([(qkv[..., :width] * factors).to(qkv.dtype), qkv[..., width:]], -1)


def activate(x: Tensor, kind: str, times: Tensor | None) -> Tensor:
    activated = ACTIVATIONS[kind](x)
    return activated if times is None else activated * times


def softcap(x: Tensor, cap: float) -> Tensor:
    return (x / cap).tanh() * cap


def apply_rope(x: Tensor, batch: ForwardBatch) -> Tensor:
    cos = batch.cos[:, None]  # (N, 1, rotary pairs)
    sin = batch.sin[:, None]
    num_pairs = cos.shape[-1]
    x1, x2, unrotated = x.split([num_pairs, num_pairs, x.shape[-1] - 2 * num_pairs], -1)
    rotated_1 = (x1 * cos - x2 * sin).to(x.dtype)
    rotated_2 = (x2 * cos + x1 * sin).to(x.dtype)
    return torch.cat([rotated_1, rotated_2, unrotated], -1)


def _read_kv(pool: CachePool, page_table: np.ndarray, positions: range) -> tuple[Tensor, Tensor]:
    """Read a sequence's cached keys and values, each as `(KV heads, T, head size)`."""
    key_pool, value_pool = pool
    pages = page_table[positions.start // PAGE_SIZE : pages_for(positions.stop)]
    page_ids = upload(pages.astype(np.int64), key_pool.device)
    keys = key_pool[page_ids]
    values = value_pool[page_ids]
    if quantized_kv.is_quantized(pool):
        keys, values = quantized_kv.dequantize(keys, values)
    keys = keys.permute(1, 0, 3, 2).flatten(1, 2)
    values = values.transpose(0, 1).flatten(1, 2)
    start = positions.start % PAGE_SIZE
    end = start + len(positions)
    return keys[:, start:end], values[:, start:end]


def _write_kv(pool: CachePool, page_table: np.ndarray, span: Span, keys: Tensor, values: Tensor) -> None:
    key_pool, value_pool = pool
    entries, offsets = np.divmod(np.arange(len(span.rows)) + span.start, PAGE_SIZE)
    page, offset = upload(np.stack([page_table[entries], offsets]), keys.device)
    if quantized_kv.is_quantized(pool):
        quantized_kv.write(pool, page, offset, keys.detach().float(), values.detach().float())
        return
    key_pool[page, :, :, offset] = keys.detach().to(key_pool.dtype)
    value_pool[page, :, offset] = values.detach().to(value_pool.dtype)


def _attention_bias(q: Tensor, num_keys: int, spec: AttentionSpec) -> Tensor:
    """Build the causal mask, sliding window and ALiBi bias for the last queries of a sequence."""
    positions = torch.arange(num_keys, device=q.device)
    distance = positions[-q.shape[1] :, None] - positions  # (queries, keys)
    slopes = constant(spec.slopes or (0.0,), q.device)
    bias = -slopes[:, None, None] * distance
    is_hidden = (distance < 0) | (distance >= (spec.window or num_keys))
    return bias.masked_fill(is_hidden, -torch.inf).to(q.dtype)


def _attend(q: Tensor, k: Tensor, v: Tensor, spec: AttentionSpec, sinks: Tensor | None) -> Tensor:
    num_queries = q.shape[1]
    num_keys = k.shape[1]
    exceeds_window = 0 < spec.window < num_keys
    # SDPA's `is_causal` aligns the queries with the first key, which is wrong after a cached prefix.
    has_offset = 1 < num_queries < num_keys
    mask = None
    if sinks is not None:  # each is the bias of one more key, which like its value is zero
        bias = _attention_bias(q, num_keys, spec).expand(len(q), -1, -1)
        mask = torch.cat([bias, sinks.to(q.dtype)[:, None, None].expand(-1, num_queries, 1)], -1)[None]
        k = F.pad(k, (0, 0, 0, 1))
        v = F.pad(v, (0, 0, 0, 1))
    elif spec.slopes or exceeds_window or has_offset:
        mask = _attention_bias(q, num_keys, spec)[None]
    is_causal = mask is None and num_queries == num_keys
    k = k.repeat_interleave(spec.num_heads // spec.num_kv_heads, 0)
    v = v.repeat_interleave(spec.num_heads // spec.num_kv_heads, 0)
    with sdpa_kernel(ATTENTION_BACKENDS):
        return F.scaled_dot_product_attention(q[None], k[None], v[None], mask, is_causal=is_causal, scale=spec.scale)[0]


def _is_finite(x: Tensor) -> Tensor:
    """Say which rows hold only finite numbers, keeping the last dimension."""
    return x.isfinite().all(-1, keepdim=True)


def _attend_by_sequence(
    inputs: Sequence[Tensor],
    batch: ForwardBatch,
    pool: CachePool | None,
    spec: AttentionSpec,
    *,
    out: Tensor,
    attend: Callable[[Tensor, Tensor, Tensor, Span], Tensor],
) -> Tensor:
    """Cache each sequence's new keys and values, and fill its rows of `out` by calling `attend` with all that it sees.

    The inputs are rotated queries, rotated keys and values. Like `out`, each is `(N, heads, size)`.
    """
    queries, keys, values = inputs
    for span in batch.spans:
        rows = upload(span.rows, out.device)
        q, k, v = (tensor[rows].transpose(0, 1) for tensor in (queries, keys, values))  # (heads, T, head size)
        # SDPA gives zeros for a query whose scores are all NaN, and lets a masked NaN spoil earlier tokens, whose pages
        # other requests may share. So it gets finite keys and values, and the NaN is put back where it belongs.
        is_kv_finite = _is_finite(k) & _is_finite(v)  # (KV heads, T, 1)
        k = k.where(is_kv_finite, 0)
        v = v.where(is_kv_finite, 0)
        sees_only_finite = (~is_kv_finite).any(0).cumsum(0) == 0  # (T, 1)
        if pool is not None:
            page_table = batch.metadata.page_tables[span.table :, spec.cache_group]
            _write_kv(pool, page_table, span, keys[rows], values[rows])  # a later span may share these pages
            first_visible = max(0, span.start - spec.window + 1) if spec.window else 0
            if first_visible < span.start:
                cached_k, cached_v = _read_kv(pool, page_table, range(first_visible, span.start))
                k = torch.cat([cached_k.to(k.dtype), k], 1)
                v = torch.cat([cached_v.to(v.dtype), v], 1)
        attended = attend(q, k, v, span).where(_is_finite(q) & sees_only_finite, torch.nan)
        out[rows] = attended.transpose(0, 1).to(out.dtype)
    return out


def attention(
    qkv: Tensor, batch: ForwardBatch, pool: CachePool | None, spec: AttentionSpec, sinks: Tensor | None = None
) -> Tensor:
    def attend(q: Tensor, k: Tensor, v: Tensor, span: Span) -> Tensor:
        return _attend(q, k, v, spec, sinks)

    heads = qkv.reshape(len(batch.cos), spec.num_heads + 2 * spec.num_kv_heads, -1)  # (N, all heads, head size)
    queries, keys = apply_rope(heads[:, : -spec.num_kv_heads], batch).split([spec.num_heads, spec.num_kv_heads], 1)
    values = heads[:, -spec.num_kv_heads :]
    out = _attend_by_sequence((queries, keys, values), batch, pool, spec, out=torch.zeros_like(queries), attend=attend)
    return out.reshape(*qkv.shape[:-1], -1)


def apply_latent_rope(x: Tensor, batch: ForwardBatch, spec: LatentSpec) -> Tensor:
    """Rotate `(N, heads, rotary size)`. The result has the pairs' first values and then their second."""
    if spec.interleaved:
        x = torch.cat([x[..., 0::2], x[..., 1::2]], -1)
    return apply_rope(x, batch)


def latent_attention(
    inputs: Sequence[Tensor], up: Projection, batch: ForwardBatch, pool: CachePool | None, spec: LatentSpec
) -> Tensor:
    queries, keys, latents = (tensor.reshape(len(batch.cos), 1, -1) for tensor in inputs)
    queries = queries.view(len(queries), spec.num_heads, -1)
    plain_size = queries.shape[-1] - keys.shape[-1]
    value_size = len(up.weight) // spec.num_heads - plain_size
    heads = AttentionSpec(spec.num_heads, spec.num_heads, spec.scale)

    def attend(q: Tensor, rotary_keys: Tensor, seen: Tensor, span: Span) -> Tensor:
        projected = linear(seen[0], up.weight, None)  # (keys, all heads' plain keys and values)
        if up.lora is not None:
            lora_ids = None if up.lora_ids is None else up.lora_ids[int(span.rows[0])].repeat(len(projected))
            projected = add_lora(projected, seen[0], up.lora, lora_ids)
        k, v = projected.unflatten(1, (spec.num_heads, -1)).transpose(0, 1).split([plain_size, value_size], -1)
        k = torch.cat([k, rotary_keys.expand(spec.num_heads, -1, -1)], -1)
        return _attend(q, k.to(q.dtype), v.to(q.dtype), heads, None)

    queries = torch.cat([queries[..., :plain_size], apply_latent_rope(queries[..., plain_size:], batch, spec)], -1)
    keys = apply_latent_rope(keys, batch, spec)
    out = queries.new_zeros(len(queries), spec.num_heads, value_size)
    out = _attend_by_sequence((queries, keys, latents), batch, pool, heads, out=out, attend=attend)
    return out.reshape(*inputs[0].shape[:-1], -1)


def _split_recurrent_qkv(qkv: Tensor, spec: GatedDeltaSpec) -> tuple[Tensor, Tensor, Tensor]:
    """Split a token's row into unit queries and keys, `(heads, key size, 1)`, and values, `(heads, value size)`."""
    qk_width = 2 * spec.num_key_heads * spec.key_size
    qk = qkv[:qk_width].view(2, spec.num_key_heads, -1, 1)
    qk = qk.repeat_interleave(spec.num_value_heads // spec.num_key_heads, 1)
    query, key = qk * torch.rsqrt(qk.square().sum(2, keepdim=True) + 1e-6)
    return query, key, qkv[qk_width:].view(spec.num_value_heads, -1)


def gated_delta_rule(
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    batch: ForwardBatch,
    pool: CachePool | None,
    spec: GatedDeltaSpec,
) -> Tensor:
    qkv, a, b = (tensor.flatten(0, -2).float() for tensor in inputs)
    conv, a_log, dt_bias = (weight.float() for weight in weights)
    decay = torch.exp(-a_log.exp() * F.softplus(a + dt_bias))  # (N, heads)
    beta = b.sigmoid()  # (N, heads)
    out = [qkv.new_zeros(spec.num_value_heads, spec.value_size)] * len(qkv)
    for span in batch.spans:
        read_slot = int(batch.metadata.states[span.rows[0], READ])
        if pool is not None and read_slot >= 0:
            window = pool[0][read_slot, 0].roll(-span.start, 0)
            state = pool[1][read_slot].clone()
        else:
            window = torch.zeros_like(conv)
            state = qkv.new_zeros(spec.num_value_heads, spec.key_size, spec.value_size)

        for position, row in enumerate(span.rows.tolist(), span.start):
            window = torch.cat([window[1:], qkv[row : row + 1]])  # the oldest first
            query, key, value = _split_recurrent_qkv(F.silu((window * conv).sum(0)), spec)
            state = state * decay[row, :, None, None]
            delta = value - (state * key).sum(1)
            state = state + key * (delta * beta[row, :, None])[:, None]
            out[row] = (state * query).sum(1) / spec.key_size**0.5

            write_slot = int(batch.metadata.states[row, WRITE])
            if pool is not None and write_slot >= 0:
                pool[0][write_slot, 0] = window.detach().roll(position + 1, 0)
                pool[1][write_slot] = state.detach()
    return torch.stack(out).view(*inputs[0].shape[:-1], -1).to(inputs[0].dtype)


def _in_best_groups(scores: Tensor, router: RouterConfig) -> Tensor:
    """Rule out the experts that are not in a token's `top_groups`."""
    groups = scores.unflatten(1, (router.num_groups, -1))
    best = groups.topk(2).values.sum(-1).topk(router.top_groups).indices
    is_kept = torch.zeros_like(groups[..., 0], dtype=torch.bool).scatter(1, best, True)
    return groups.masked_fill(~is_kept[..., None], -torch.inf).flatten(1)


def route(logits: Tensor, router: RouterConfig, vectors: ExpertVectors = NO_VECTORS) -> tuple[Tensor, Tensor]:
    """Return each token's experts and their weights, both `(N, experts for each token)`."""
    logits = logits.flatten(0, -2).float()
    if router.scoring == "softmax":
        weights, expert_ids = logits.softmax(-1).topk(router.top_k)
    else:
        scores = logits.sigmoid()
        ranked = scores if vectors.choice_bias is None else scores + vectors.choice_bias
        if router.top_groups < router.num_groups:
            ranked = _in_best_groups(ranked, router)
        expert_ids = ranked.topk(router.top_k).indices
        weights = scores.gather(1, expert_ids).masked_fill(scores.isnan().any(-1, keepdim=True), torch.nan)
    if router.normalise:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    if vectors.scales is not None:
        weights = weights * vectors.scales.float()[expert_ids]
    return expert_ids, weights * router.scale


def activate_experts(gate: Tensor, up: Tensor, router: RouterConfig) -> Tensor:
    """Compute an expert's hidden layer from the outputs of its `fc_1` and `fc_2`."""
    if router.clamp is None:
        return activate(gate, router.activation, up)
    alpha, limit = router.clamp
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + 1)


def fused_moe(
    x: Tensor,
    logits: Tensor,
    fc_1: Weight,
    fc_2: Weight,
    proj: Weight,
    router: RouterConfig,
    vectors: ExpertVectors = NO_VECTORS,
) -> Tensor:
    def expert_linear(rows: Tensor, stacked: Weight, bias: Tensor | None, expert: int) -> Tensor:
        order = stacked.order_of(expert) if isinstance(stacked, Packed) else None
        if order is not None:
            rows = rows.index_select(-1, order)
        size = len(stacked) // logits.shape[-1]
        weight = embedding(stacked, torch.arange(expert * size, (expert + 1) * size, device=x.device))
        if bias is not None:
            bias = bias[expert * size : (expert + 1) * size].to(weight.dtype)
        return F.linear(rows, weight, bias)

    expert_ids, weights = route(logits, router, vectors)
    host_ids = expert_ids.cpu().numpy()
    flat = x.flatten(0, -2).to(compute_dtype(x.device, proj.dtype))
    out = torch.zeros_like(flat, dtype=weights.dtype)
    for expert in np.unique(host_ids).tolist():
        tokens, choices = upload(np.stack(np.nonzero(host_ids == expert)), x.device)
        gate = expert_linear(flat[tokens], fc_1, vectors.fc_1_bias, expert)
        up = expert_linear(flat[tokens], fc_2, vectors.fc_2_bias, expert)
        down = expert_linear(activate_experts(gate, up, router), proj, vectors.proj_bias, expert)
        out = out.index_add(0, tokens, down * weights[tokens, choices, None])
    return out.view(x.shape).to(x.dtype)


def add_lora(out: Tensor, x: Tensor, lora: StackedLoRA, lora_ids: Tensor | None) -> Tensor:
    down = lora.down.to(out.dtype)
    up = lora.up.to(out.dtype)
    hidden = embedding(down, x) if lora.is_embedding else F.linear(x.to(out.dtype), down)
    if lora_ids is not None:
        lora_ids = lora_ids.view(*out.shape[:-1], 1).long()
        ranks = torch.arange(len(up), device=out.device)
        is_own_rank = (lora.starts[lora_ids] <= ranks) & (ranks < lora.starts[lora_ids + 1])
        hidden = torch.where(is_own_rank, hidden, 0)
    return out + hidden.to(out.dtype) @ up


def where_lora(out: Tensor, other: Tensor, lora_ids: Tensor, lora_id: int) -> Tensor:
    return torch.where(lora_ids.view(*out.shape[:-1], 1) == lora_id, other, out)


def all_reduce(x: Tensor, group: ProcessGroup) -> Tensor:
    if x.numel():
        group.allreduce([x]).wait()
    return x


def _truncate(weights: Tensor, *, top_k: Tensor, top_p: Tensor, min_p: Tensor) -> Tensor:
    """Zero the weights that top-k, top-p and min-p drop. Each row's largest weight is 1."""
    vocab_size = weights.shape[1]
    ranked = weights.sort(-1, descending=True).values
    last_kept = torch.where(top_k > 0, top_k.clamp(max=vocab_size), vocab_size).long() - 1
    ranked = ranked.masked_fill(ranked < ranked.gather(1, last_kept), 0)
    mass = ranked.cumsum(-1)
    last_in_top_p = (mass < top_p * mass[:, -1:]).sum(-1, keepdim=True)
    last_kept = torch.where(top_p < 1, torch.minimum(last_in_top_p, last_kept), last_kept)
    threshold = torch.maximum(ranked.gather(1, last_kept), min_p)
    return weights.masked_fill(weights < threshold, 0)


def sample(logits: Tensor, sampling: Sequence[SamplingMetadata]) -> Tensor:
    logits = logits.float()
    max_logits, tokens = logits.max(-1)
    if any(row.temperature for row in sampling):
        settings = upload(np.array(sampling, np.float32), logits.device)
        temperature, top_k, top_p, min_p, uniform = settings.T[:, :, None]  # each (rows, 1)
        weights = ((logits - max_logits[:, None]) / temperature.clamp(min=1e-30)).exp()
        weights = _truncate(weights, top_k=top_k, top_p=top_p, min_p=min_p)
        mass = weights.cumsum(-1)
        # A parallel sum need not rise evenly, so only survivors may be picked, and the likeliest if none is reached.
        reached, sampled = ((mass > uniform * mass[:, -1:]) & (weights > 0)).max(-1)
        tokens = torch.where(reached & (temperature[:, 0] > 0), sampled, tokens)
    return torch.where(max_logits.isfinite(), tokens, -1).int()
