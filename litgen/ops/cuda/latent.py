"""Latent attention, in its absorbed form, which never expands the cache.

Each head's query is multiplied by that head's key matrix, so all heads attend to the latents as to one KV head. What
they gather is multiplied by the value matrices afterwards.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from litgen.ops.backend import CachePool
from litgen.ops.batch import PAGE_SIZE, AttentionSpec, ForwardBatch, LatentSpec
from litgen.ops.cuda import launch
from litgen.ops.cuda.paged import PagedAttention, padded_size

_HEADS_AT_ONCE = 8
_PAGE = constexpr(PAGE_SIZE)


@triton.jit
def _rotate(source: tensor, d: tensor, cos: tensor, sin: tensor, SIZE: constexpr, INTERLEAVED: constexpr) -> tensor:
    """Load and rotate the values `d` of a result that has the pairs' first values and then their second."""
    pair = d % (SIZE // 2)
    first = tl.load(source + (2 * pair if INTERLEAVED else pair)).to(tl.float32)
    second = tl.load(source + (2 * pair + 1 if INTERLEAVED else pair + SIZE // 2)).to(tl.float32)
    c = tl.load(cos + pair)
    s = tl.load(sin + pair)
    rotated = tl.where(d < SIZE // 2, first * c - second * s, second * c + first * s)
    return tl.where(tl.abs(rotated) < float("inf"), rotated, float("nan"))  # -inf scores would pass for padding


@triton.jit
def _rotate_and_write_latents(
    rotated_queries: tensor,
    out: tensor,
    num_finished: tensor,
    queries: tensor,
    new_keys: tensor,
    new_latents: tensor,
    cos: tensor,
    sin: tensor,
    keys: tensor,
    latents: tensor,
    positions: tensor,
    tables: tensor,
    pages: tensor,
    INTERLEAVED: constexpr,
    PLAIN_SIZE: constexpr,
    LATENT_SIZE: constexpr,
    L: constexpr,
    H: constexpr,
    GROUP: constexpr,
    GROUPS: constexpr,
    HEADS: constexpr,
    KV_HEADS: constexpr,
    SIZE: constexpr,
    D: constexpr,
) -> None:
    """Rotate `H` queries of one row, and clear their counters. The row's first program also writes the cache."""
    row = tl.program_id(0).to(tl.int64)
    head = row * HEADS + tl.minimum(tl.program_id(1) * H + tl.arange(0, H), HEADS - 1)[:, None]
    d = tl.arange(0, D)[None, :]
    e = tl.arange(0, L)[None, :]
    tl.store(num_finished + head, 0)
    position = tl.load(positions + row)
    if position < 0:
        tl.store(out + head * LATENT_SIZE + e, 0.0, e < LATENT_SIZE)
        return

    cos += row * (SIZE // 2)
    sin += row * (SIZE // 2)
    query = _rotate(queries + head * (PLAIN_SIZE + SIZE) + PLAIN_SIZE, d, cos, sin, SIZE, INTERLEAVED)
    tl.store(rotated_queries + head * SIZE + d, query, d < SIZE)
    if tl.program_id(1) == 0:
        key = _rotate(new_keys + row * SIZE, d, cos, sin, SIZE, INTERLEAVED)
        latent = tl.load(new_latents + row * LATENT_SIZE + e, e < LATENT_SIZE, other=0.0).to(tl.float32)
        # A latent that is not finite is moved into its key, which the causal mask can hide.
        is_finite = tl.abs(latent) < float("inf")
        key = tl.where(tl.min(is_finite.to(tl.int32)) == 1, key, float("nan"))
        page = tl.load(pages + (tl.load(tables + row) + position // _PAGE) * GROUPS + GROUP).to(tl.int64)
        slot = position % _PAGE
        tl.store(keys + (page * SIZE + d) * _PAGE + slot, key, d < SIZE)
        tl.store(latents + (page * _PAGE + slot) * LATENT_SIZE + e, tl.where(is_finite, latent, 0.0), e < LATENT_SIZE)


def as_one_kv_head(spec: LatentSpec) -> AttentionSpec:
    return AttentionSpec(spec.num_heads, 1, spec.scale)


def _multiply_by_head(x: Tensor, matrices: Tensor) -> Tensor:
    """Multiply `(rows, heads, inputs)` by `(heads, inputs, outputs)`, giving a contiguous `(rows, heads, outputs)`."""
    out = x.new_empty(*x.shape[:2], matrices.shape[-1])
    torch.bmm(x.transpose(0, 1), matrices, out=out.transpose(0, 1))
    return out


class LatentAttention(PagedAttention):
    """One block's latent attention in one step. The arguments are those of `ops.latent_attention`."""

    def __init__(
        self, inputs: Sequence[Tensor], up: Tensor, batch: ForwardBatch, pool: CachePool, spec: LatentSpec
    ) -> None:
        super().__init__(inputs[0], batch, pool, as_one_kv_head(spec))
        self._inputs = inputs
        self._is_interleaved = spec.interleaved
        self._plain_size = inputs[0].shape[-1] // spec.num_heads - inputs[1].shape[-1]
        self._up = up.unflatten(0, (spec.num_heads, -1))  # (heads, plain keys and then values, latent)

    def write(self) -> None:
        plain_queries = self._inputs[0].reshape(*self.queries.shape[:2], -1)[..., : self._plain_size]
        self.latent_queries = _multiply_by_head(plain_queries, self._up[:, : self._plain_size])
        launch.launch(
            _rotate_and_write_latents,
            (len(self.queries), triton.cdiv(self.spec.num_heads, _HEADS_AT_ONCE)),
            self.queries,
            self.out,
            self._num_finished,
            *self._inputs,
            self.batch.cos,
            self.batch.sin,
            *self._paging,
            INTERLEAVED=self._is_interleaved,
            PLAIN_SIZE=self._plain_size,
            LATENT_SIZE=self.out.shape[-1],
            L=padded_size(self.out.shape[-1]),
            H=_HEADS_AT_ONCE,
            **self._shape,
        )

    def result(self) -> Tensor:
        values = _multiply_by_head(self.out, self._up[:, self._plain_size :].mT)
        return values.view(*self._inputs[0].shape[:-1], values.shape[1:].numel())
