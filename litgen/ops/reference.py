"""The operations in plain PyTorch. They define the maths, are differentiable, and run on any device."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from litgen.ops.batch import (
    PAGE_SIZE,
    READ,
    WRITE,
    AttentionMetadata,
    AttentionSpec,
    Forward,
    ForwardBatch,
    GatedDeltaSpec,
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
_ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class SamplingMetadata(NamedTuple):
    """How to pick a token from one row of logits."""

    temperature: float  # 0 takes the likeliest
    top_k: int  # 0 keeps all
    top_p: float
    min_p: float
    uniform: float  # in [0, 1)


class RouterConfig(NamedTuple):
    """How tokens go through a mixture of experts."""

    chosen: int  # experts for each token
    normalise: bool  # their weights add up to one
    activation: str


def embedding(table: Weight, ids: Tensor) -> Tensor:
    """Rows of the table. A negative id is padding, and takes the first."""
    ids = ids.clamp(min=0)
    rows = table.rows(ids.long()) if isinstance(table, Packed) else F.embedding(ids, table)
    return rows.to(compute_dtype(table.device, table.dtype))


def gather_rows(x: Tensor, batch: ForwardBatch) -> Tensor:
    """The rows that need logits. The rest of the step works on these alone."""
    return F.embedding(batch.device_metadata.logits_indices, x)


def linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    dtype = compute_dtype(weight.device, weight.dtype)
    x, bias = x.to(dtype), None if bias is None else bias.to(dtype)
    if not isinstance(weight, Packed):
        return F.linear(x, weight.to(dtype), bias)
    x = x if weight.order is None else x.index_select(-1, weight.order)
    slabs = torch.arange(len(weight), device=x.device).split(max(DEQUANT_CHUNK // 16 // weight.shape[-1], 1))
    out = torch.cat([F.linear(x, weight.rows(rows).to(dtype)) for rows in slabs], -1)
    return out if bias is None else out + bias


def add(x: Tensor, y: Tensor) -> Tensor:
    return x + y


def scale(x: Tensor, factor: Tensor | float) -> Tensor:
    """By a number, or by one for each row."""
    return x * factor


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centre: bool, offset: float) -> Tensor:
    """Layer norm if `centre`, else RMS norm; in at least float32. `offset` is added to the weight."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    gain, shape = weight.to(wide.dtype) + offset if offset else weight.to(wide.dtype), x.shape[-1:]
    wide = F.layer_norm(wide, shape, gain, None, eps) if centre else F.rms_norm(wide, shape, gain, eps)
    return (wide if bias is None else wide + bias).to(x.dtype)


def qk_norm(x: Tensor, first: Tensor, second: Tensor, firsts: int, seconds: int, eps: float, offset: float) -> Tensor:
    """An RMS norm of each of a row's first heads by one weight, and of the next by another. The rest are left."""
    heads = x.unflatten(-1, (-1, len(first)))
    *normed, rest = heads.split([firsts, seconds, heads.shape[-2] - firsts - seconds], -2)
    normed = [
        norm(part, weight, None, eps, False, offset) for part, weight in zip(normed, (first, second), strict=True)
    ]
    return torch.cat([*normed, rest], -2).flatten(-2)


def activate(x: Tensor, kind: str, times: Tensor | None) -> Tensor:
    activated = ACTIVATIONS[kind](x)
    return activated if times is None else activated * times


def _rotate(x: Tensor, batch: ForwardBatch) -> Tensor:
    cos, sin, pairs = batch.cos[:, None], batch.sin[:, None], batch.cos.shape[-1]
    first, second, rest = x.split([pairs, pairs, x.shape[-1] - 2 * pairs], -1)
    return torch.cat([(first * cos - second * sin).to(x.dtype), (second * cos + first * sin).to(x.dtype), rest], -1)


def _cached(pool: tuple[Tensor, Tensor], pages: np.ndarray, first: int, end: int) -> tuple[Tensor, Tensor]:
    """A sequence's keys and values from position `first` to `end`, each `(heads, T, head size)`."""
    held = upload(pages[first // PAGE_SIZE : pages_for(end)].astype(np.int64), pool[0].device)
    wanted = slice(first % PAGE_SIZE, first % PAGE_SIZE + end - first)
    keys, values = pool[0][held].permute(1, 0, 3, 2), pool[1][held].transpose(0, 1)
    return keys.flatten(1, 2)[:, wanted], values.flatten(1, 2)[:, wanted]


def _bias(q: Tensor, keys: int, heads: AttentionSpec) -> Tensor:
    """What is added to the scores of the last queries of a sequence."""
    places = torch.arange(keys, device=q.device)
    distance = places[-q.shape[1] :, None] - places
    bias = -constant(heads.slopes or (0.0,), q.device)[:, None, None] * distance
    return bias.masked_fill((distance < 0) | (distance >= (heads.window or keys)), -torch.inf).to(q.dtype)


def _attend(q: Tensor, k: Tensor, v: Tensor, heads: AttentionSpec) -> Tensor:
    is_plain = not heads.slopes and k.shape[1] <= (heads.window or k.shape[1])
    is_whole = q.shape[1] == k.shape[1]  # `is_causal` aligns the queries with the first key
    mask = None if is_plain and (is_whole or q.shape[1] == 1) else _bias(q, k.shape[1], heads)[None]
    k, v = (tensor.repeat_interleave(heads.queries // heads.keys, 0)[None] for tensor in (k, v))
    with sdpa_kernel(_ATTENTION_BACKENDS):
        causal = mask is None and is_whole
        return F.scaled_dot_product_attention(q[None], k, v, mask, is_causal=causal, scale=heads.scale)[0]


def _is_finite(x: Tensor) -> Tensor:
    """Say which rows hold only finite numbers, keeping the last dimension."""
    return x.isfinite().all(-1, keepdim=True)


def _write(pool: tuple[Tensor, Tensor], pages: np.ndarray, span: Span, keys: Tensor, values: Tensor) -> None:
    columns, places = np.divmod(np.arange(len(span.rows)) + span.start, PAGE_SIZE)
    page, place = upload(np.stack([pages[columns], places]), keys.device)
    pool[0][page, :, :, place] = keys.detach().to(pool[0].dtype)
    pool[1][page, :, place] = values.detach().to(pool[1].dtype)


def attention(qkv: Tensor, batch: ForwardBatch, pool: tuple[Tensor, Tensor] | None, heads: AttentionSpec) -> Tensor:
    """Rotate queries and keys, write keys and values to the pool, and attend causally. Padding gives zeros."""
    flat = qkv.reshape(len(batch.cos), heads.queries + 2 * heads.keys, -1)  # (N, all heads, head size)
    queries, keys = _rotate(flat[:, : -heads.keys], batch).split([heads.queries, heads.keys], 1)
    values, out = flat[:, -heads.keys :], torch.zeros_like(queries)
    for span in batch.spans:
        rows, pages = upload(span.rows, qkv.device), batch.metadata.page_tables[span.table :, heads.group]
        q, k, v = (tensor[rows].transpose(0, 1) for tensor in (queries, keys, values))  # (heads, T, head size)
        # SDPA gives zeros for a query whose scores are all NaN, and lets a masked NaN spoil earlier tokens, whose pages
        # other requests may share. So it gets finite keys and values, and the NaN is put back where it belongs.
        is_kv_finite = _is_finite(k) & _is_finite(v)  # (KV heads, T, 1)
        k = k.where(is_kv_finite, 0)
        v = v.where(is_kv_finite, 0)
        sees_only_finite = (~is_kv_finite).any(0).cumsum(0) == 0  # (T, 1)
        if pool is not None:
            _write(pool, pages, span, keys[rows], values[rows])  # a later span may share these pages
            first = max(0, span.start - heads.window + 1) if heads.window else 0
            if first < span.start:
                old_k, old_v = _cached(pool, pages, first, span.start)
                k, v = torch.cat([old_k.to(k.dtype), k], 1), torch.cat([old_v.to(v.dtype), v], 1)
        attended = _attend(q, k, v, heads).where(_is_finite(q) & sees_only_finite, torch.nan)
        out[rows] = attended.transpose(0, 1).to(out.dtype)
    return out.reshape(*qkv.shape[:-1], -1)


def gated_delta_rule(
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    batch: ForwardBatch,
    pool: tuple[Tensor, Tensor] | None,
    shape: GatedDeltaSpec,
) -> Tensor:
    """A causal convolution with SiLU, then the gated delta rule. Padding gives zeros."""
    x, forget, learn = (tensor.flatten(0, -2).float() for tensor in inputs)
    conv, log_rate, forget_bias = (weight.float() for weight in weights)
    decays, rates = torch.exp(-log_rate.exp() * F.softplus(forget + forget_bias)), learn.sigmoid()  # (N, heads)
    keys, ratio = shape.key_heads * shape.key_size, shape.value_heads // shape.key_heads
    out = [x.new_zeros(shape.value_heads, shape.value_size)] * len(x)
    for span in batch.spans:
        window, state = torch.zeros_like(conv), x.new_zeros(shape.value_heads, shape.key_size, shape.value_size)
        if pool is not None and (slot := int(batch.metadata.states[span.rows[0], READ])) >= 0:
            window, state = pool[0][slot, 0].roll(-span.start, 0), pool[1][slot].clone()
        for position, row in enumerate(span.rows.tolist(), span.start):
            window = torch.cat([window[1:], x[row : row + 1]])  # the oldest first
            mixed = F.silu((window * conv).sum(0))
            pair = mixed[: 2 * keys].view(2, shape.key_heads, -1, 1).repeat_interleave(ratio, 1)
            query, key = pair * torch.rsqrt(pair.square().sum(2, keepdim=True) + 1e-6)  # (heads, key size, 1)
            state = state * decays[row, :, None, None]
            error = mixed[2 * keys :].view(shape.value_heads, -1) - (state * key).sum(1)
            state = state + key * (error * rates[row, :, None])[:, None]
            out[row] = (state * query).sum(1) / shape.key_size**0.5
            if pool is not None and (slot := int(batch.metadata.states[row, WRITE])) >= 0:
                pool[0][slot, 0], pool[1][slot] = window.detach().roll(position + 1, 0), state.detach()
    return torch.stack(out).view(*inputs[0].shape[:-1], -1).to(inputs[0].dtype)


def route(logits: Tensor, choice: RouterConfig) -> tuple[Tensor, Tensor]:
    """Each token's experts and their weights, both `(N, chosen)`."""
    weights, chosen = logits.flatten(0, -2).float().softmax(-1).topk(choice.chosen)
    return chosen, weights / weights.sum(-1, keepdim=True) if choice.normalise else weights


def fused_moe(x: Tensor, logits: Tensor, fc_1: Weight, fc_2: Weight, proj: Weight, choice: RouterConfig) -> Tensor:
    """The weighted sum of the gated MLPs that each token's logits choose."""

    def product(rows: Tensor, matrix: Weight, expert: int) -> Tensor:
        size = len(matrix) // logits.shape[-1]
        if isinstance(matrix, Packed) and (order := matrix.order_of(expert)) is not None:
            rows = rows.index_select(-1, order)
        return F.linear(rows, embedding(matrix, torch.arange(expert * size, (expert + 1) * size, device=x.device)))

    (chosen, weights), flat = route(logits, choice), x.flatten(0, -2).to(compute_dtype(x.device, proj.dtype))
    out, on_host = torch.zeros_like(flat, dtype=weights.dtype), chosen.cpu().numpy()
    for expert in np.unique(on_host).tolist():
        tokens, ranks = upload(np.stack(np.nonzero(on_host == expert)), x.device)
        hidden = activate(product(flat[tokens], fc_1, expert), choice.activation, product(flat[tokens], fc_2, expert))
        out = out.index_add(0, tokens, product(hidden, proj, expert) * weights[tokens, ranks, None])
    return out.view(x.shape).to(x.dtype)


def add_lora(out: Tensor, x: Tensor, updates: StackedLoRA, slots: Tensor | None) -> Tensor:
    """Add to each row of a layer's output the update of that row's adapter, or of the first. `out` may be changed."""
    down, up = updates.down.to(out.dtype), updates.up.to(out.dtype)
    hidden = embedding(down, x) if updates.looks_up else F.linear(x.to(out.dtype), down)
    if slots is not None:
        ranks, slots = torch.arange(len(up), device=out.device), slots.view(*out.shape[:-1], 1).long()
        hidden = torch.where((updates.starts[slots] <= ranks) & (ranks < updates.starts[slots + 1]), hidden, 0)
    return out + hidden.to(out.dtype) @ up


def where_lora(out: Tensor, other: Tensor, slots: Tensor, slot: int) -> Tensor:
    """`other` in the rows of this slot, and `out`, which may be changed, in the rest."""
    return torch.where(slots.view(*out.shape[:-1], 1) == slot, other, out)


def all_reduce(x: Tensor, group: Any) -> Tensor:
    """The sum over a process group's ranks, in place."""
    if x.numel():
        group.allreduce([x]).wait()
    return x


def sample(logits: Tensor, draws: Sequence[SamplingMetadata]) -> Tensor:
    """A token for each row, or -1 where the logits are not numbers.

    After the temperature, top-k, top-p and min-p each cut the candidates in turn, keeping ties. The token is where
    `uniform` falls in the survivors' cumulative distribution, in order of id.
    """
    logits = logits.float()
    best, tokens = logits.max(-1)
    if any(draw.temperature for draw in draws):
        settings = upload(np.array(draws, np.float32), logits.device)
        temperature, top_k, top_p, min_p, uniform = settings.T[:, :, None]
        weights = ((logits - best[:, None]) / temperature.clamp(min=1e-30)).exp()
        ranked = weights.sort(-1, descending=True).values
        last = torch.where(top_k > 0, top_k.clamp(max=ranked.shape[1]), ranked.shape[1]).long() - 1
        ranked = ranked * (ranked >= ranked.gather(1, last))
        mass = ranked.cumsum(-1)
        needed = (mass < top_p * mass[:, -1:]).sum(-1, keepdim=True)
        last = torch.where(top_p < 1, torch.minimum(needed, last), last)
        weights = weights * (weights >= torch.maximum(ranked.gather(1, last), min_p))
        mass = weights.cumsum(-1)
        # A parallel sum need not rise evenly, so only survivors may be picked, and the likeliest if none is reached.
        reached, drawn = ((mass > uniform * mass[:, -1:]) & (weights > 0)).max(-1)
        tokens = torch.where(reached & (temperature[:, 0] > 0), drawn, tokens)
    return torch.where(best.isfinite(), tokens, -1).int()


class Replay:
    """Runs a stage's steps. The tuned versions record a step once and replay it; this one just calls it."""

    def __init__(self, forward: Forward, example: Tensor, bounds: MaxBatchShape) -> None:
        """`example` is one row of input, on the stage's device."""
        self._forward = forward

    def __call__(self, x: Tensor, layout: AttentionMetadata[np.ndarray]) -> Tensor:
        """The result may have spare rows at its end, and the next call may overwrite it."""
        return self._forward(x, ForwardBatch.on(x.device, layout))
