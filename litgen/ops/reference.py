"""The operations in plain PyTorch. They define the maths, are differentiable, and run on any device."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from litgen.ops.batch import Batch, pages_for
from litgen.ops.memory import compute_dtype

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "silu": F.silu,
}


class Draw(NamedTuple):
    """How to pick a token from one row of logits."""

    temperature: float  # 0 takes the likeliest
    top_k: int  # 0 keeps all
    top_p: float
    min_p: float
    uniform: float  # in [0, 1)


def lookup(table: Tensor, ids: Tensor) -> Tensor:
    return F.embedding(ids, table).to(compute_dtype(table.device, table.dtype))


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    dtype = compute_dtype(weight.device, weight.dtype)
    return F.linear(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))


def add(x: Tensor, y: Tensor) -> Tensor:
    return x + y


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centre: bool) -> Tensor:
    """Layer norm if `centre`, else RMS norm; in at least float32."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    if centre:
        wide = wide - wide.mean(-1, keepdim=True)
    wide = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps) * weight
    return (wide if bias is None else wide + bias).to(x.dtype)


def activate(x: Tensor, kind: str, times: Tensor | None) -> Tensor:
    activated = ACTIVATIONS[kind](x)
    return activated if times is None else activated * times


def _rotate(x: Tensor, batch: Batch) -> Tensor:
    cos, sin, pairs = batch.cos[:, None], batch.sin[:, None], batch.cos.shape[-1]
    first, second, rest = x.split([pairs, pairs, x.shape[-1] - 2 * pairs], -1)
    return torch.cat([(first * cos - second * sin).to(x.dtype), (second * cos + first * sin).to(x.dtype), rest], -1)


def attention(
    qkv: Tensor, batch: Batch, pool: tuple[Tensor, Tensor] | None, heads: int, kv_heads: int, scale: float
) -> Tensor:
    """Rotate queries and keys, write keys and values to the pool, and attend causally. Padding gives zeros."""
    flat = qkv.reshape(len(batch.cos), heads + 2 * kv_heads, -1)  # (N, all heads, head size)
    queries, keys = _rotate(flat[:, : heads + kv_heads], batch).split([heads, kv_heads], 1)
    values = flat[:, heads + kv_heads :]
    if pool is not None:
        rows, pages, places = batch.slots
        pool[0][pages, :, :, places] = keys.detach()[rows].to(pool[0].dtype)
        pool[1][pages, :, places] = values.detach()[rows].to(pool[1].dtype)

    out = torch.zeros_like(queries)
    for sequence, rows, start in batch.spans:
        q, k, v = (tensor[rows].transpose(0, 1) for tensor in (queries, keys, values))  # (heads, T, head size)
        mask = None
        if pool is not None and start:
            pages = batch.tensors[2][sequence, : pages_for(start)]
            k = torch.cat([pool[0][pages].permute(1, 0, 3, 2).flatten(1, 2)[:, :start].to(k.dtype), k], 1)
            v = torch.cat([pool[1][pages].transpose(0, 1).flatten(1, 2)[:, :start].to(v.dtype), v], 1)
            if len(rows) > 1:  # `is_causal` would align the queries with the first key
                mask = q.new_ones((len(rows), k.shape[1]), dtype=torch.bool).tril(start)
        k, v = (tensor.repeat_interleave(heads // kv_heads, 0)[None] for tensor in (k, v))
        attended = F.scaled_dot_product_attention(q[None], k, v, mask, is_causal=not start, scale=scale)
        out[rows] = attended[0].transpose(0, 1).to(out.dtype)
    return out.reshape(*qkv.shape[:-1], -1)


def sample(logits: Tensor, draws: Sequence[Draw]) -> list[int]:
    """A token for each row, or -1 where the logits are not numbers.

    After the temperature, top-k, top-p and min-p each cut the candidates in turn, keeping ties. The token is where
    `uniform` falls in the survivors' cumulative distribution, in order of id.
    """
    logits = logits.float()
    best, tokens = logits.max(-1)
    if any(draw.temperature for draw in draws):
        settings = torch.tensor(draws, dtype=torch.float32, device="cpu").to(logits.device)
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
    return torch.where(best.isfinite(), tokens, -1).tolist()
