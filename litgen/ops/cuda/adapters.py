"""Kernels that apply each row's own LoRA adapter. With no `lora_ids`, every row has the first.

Both halves are tiled products over the stacked ranks. A tile skips the ranks that none of its rows use, so a prompt,
which is a run of one adapter, costs a GEMM of that adapter's rank.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from litgen.ops.cuda.launch import has_tensor_cores, launch
from litgen.ops.cuda.packed import Matrix, as_matrix
from litgen.ops.cuda.rowwise import embedding
from litgen.ops.cuda.tiles import MANY_ROWS, count_splits, multiply_add, product_tile, tile_outputs
from litgen.ops.lora import StackedLoRA

_RANKS_PER_TILE = constexpr(16)
_MAX_SPLITS = 8


class Update(NamedTuple):
    """A LoRA update that is half done, as a kernel's argument."""

    hidden: Tensor  # (rows, SPLITS, total rank) the parts of `x @ down.T`, written only at a row's own ranks
    up: Tensor
    starts: Tensor
    lora_ids: Tensor | None
    total_rank: Tensor
    SPLITS: constexpr


@triton.jit
def _rank_ranges(starts: tensor, lora_ids: tensor, m: tensor, is_live: tensor) -> tuple:
    """Return the start and end of each row's adapter in the stacked ranks."""
    ids = is_live.to(tl.int32)
    if lora_ids is not None:
        ids = tl.load(lora_ids + m, is_live, other=0)
    return tl.load(starts + ids), tl.load(starts + ids + 1)


@triton.jit(do_not_specialize=["num_rows", "total_rank"])
def _shrink(
    hidden: tensor,
    x: tensor,
    down: Matrix,
    starts: tensor,
    lora_ids: tensor,
    num_rows: tensor,
    total_rank: tensor,
    SPAN: constexpr,
    M: constexpr,
    K: constexpr,
) -> None:
    """Compute a tile of `x @ down.T`, over one split of the inputs."""
    rank = tl.program_id(1) * _RANKS_PER_TILE + tl.arange(0, _RANKS_PER_TILE)
    m = tl.program_id(0) * M + tl.arange(0, M)
    split = tl.program_id(2)
    is_live = m < num_rows
    first, end = _rank_ranges(starts, lora_ids, m, is_live)
    is_own = (first[None, :] <= rank[:, None]) & (rank[:, None] < end[None, :])
    if tl.max(is_own.to(tl.int32)) > 0:
        sums = product_tile(down, tl.minimum(rank, total_rank - 1), x, m, is_live, split * SPAN, SPAN, K)
        part = m.to(tl.int64) * tl.num_programs(2) + split
        tl.store(hidden + part[None, :] * total_rank + rank[:, None], sums, is_own)


def shrink(x: Tensor, lora: StackedLoRA, lora_ids: Tensor | None, height: int) -> Update:
    """Start an update by taking each row down to its adapter's ranks."""
    total_rank = len(lora.up)
    if lora_ids is not None:
        lora_ids = lora_ids.contiguous()
    if lora.is_embedding:
        return Update(embedding(lora.down, x), lora.up, lora.starts, lora_ids, lora.total_rank, constexpr(1))

    num_rows = x.shape[:-1].numel()
    depth = 128 if has_tensor_cores(x) else 64
    num_steps = triton.cdiv(x.shape[-1], depth)
    num_splits = count_splits(num_steps, _MAX_SPLITS if height < MANY_ROWS else _MAX_SPLITS // 2)
    hidden = x.new_empty(num_rows, num_splits, total_rank, dtype=torch.float32)
    grid = (triton.cdiv(num_rows, height), triton.cdiv(total_rank, _RANKS_PER_TILE.value), num_splits)
    arguments = (x, as_matrix(lora.down.to(x.dtype)), lora.starts, lora_ids, num_rows, total_rank)
    launch(_shrink, grid, hidden, *arguments, SPAN=num_steps // num_splits * depth, M=height, K=depth)
    return Update(hidden, lora.up, lora.starts, lora_ids, lora.total_rank, constexpr(num_splits))


@triton.jit
def expand_tile(
    sums: tensor, update: Update, n: tensor, m: tensor, is_live: tensor, OUTPUTS: constexpr, DTYPE: constexpr
) -> tensor:
    """Add `hidden @ up` to the tile of outputs `n` and rows `m`, multiplying in `DTYPE`."""
    first, end = _rank_ranges(update.starts, update.lora_ids, m, is_live)
    total_rank = tl.load(update.total_rank)
    tile_first = tl.min(tl.where(first < end, first, total_rank))
    tile_end = tl.max(end)
    hidden_rows = update.hidden + m.to(tl.int64)[None, :] * (update.SPLITS * total_rank)
    for start in tl.range(tile_first, tile_end, _RANKS_PER_TILE, num_stages=1):
        rank = start + tl.arange(0, _RANKS_PER_TILE)
        is_own = (first[None, :] <= rank[:, None]) & (rank[:, None] < end[None, :])
        hidden = tl.zeros(is_own.shape, tl.float32)
        for split in tl.static_range(update.SPLITS):
            hidden += tl.load(hidden_rows + split * total_rank + rank[:, None], is_own, other=0.0)
        up = tl.load(
            update.up + rank.to(tl.int64)[None, :] * OUTPUTS + n[:, None], (rank < tile_end)[None, :], other=0.0
        )
        sums = multiply_add(sums, up, hidden.to(DTYPE))
    return sums


@triton.jit(do_not_specialize=["num_rows"])
def _expand(
    out: tensor, base: tensor, update: Update, num_rows: tensor, OUTPUTS: constexpr, M: constexpr, N: constexpr
) -> None:
    """Compute a tile of `base + hidden @ up`."""
    n, is_real = tile_outputs(OUTPUTS, N)
    m = tl.program_id(1) * M + tl.arange(0, M)
    is_live = m < num_rows
    offsets = m.to(tl.int64)[None, :] * OUTPUTS + n[:, None]
    is_inside = is_real[:, None] & is_live[None, :]
    sums = tl.load(base + offsets, is_inside, other=0.0).to(tl.float32)
    sums = expand_tile(sums, update, n, m, is_live, OUTPUTS, out.dtype.element_ty)
    tl.store(out + offsets, sums, is_inside)


def add_lora(base: Tensor, x: Tensor, lora: StackedLoRA, lora_ids: Tensor | None, height: int) -> Tensor:
    """Add the update to an output that is already computed, in tiles of `height` rows."""
    num_rows = base.shape[:-1].numel()
    num_outputs = base.shape[-1]
    update = shrink(x, lora, lora_ids, height)
    out = base.new_empty(base.shape)
    width = 64
    grid = (triton.cdiv(num_outputs, width), triton.cdiv(num_rows, height))
    launch(_expand, grid, out, base, update, num_rows, OUTPUTS=num_outputs, M=height, N=width)
    return out
