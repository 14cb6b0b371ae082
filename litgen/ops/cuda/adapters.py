"""Kernels that apply each row's own adapter. With no `lora_ids`, every row has the first."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from litgen.ops.cuda.launch import launch
from litgen.ops.cuda.rowwise import embedding
from litgen.ops.lora import StackedLoRA


@triton.jit
def _ranks(starts: tensor, lora_ids: tensor) -> tuple:
    """Return the start and end of this row's adapter in the stacked ranks."""
    lora_id = 1
    if lora_ids is not None:
        lora_id = tl.load(lora_ids + tl.program_id(0))
    return tl.load(starts + lora_id), tl.load(starts + lora_id + 1)


@triton.jit(do_not_specialize=["ranks"])
def _shrink(
    hidden: tensor,
    x: tensor,
    down: tensor,
    starts: tensor,
    lora_ids: tensor,
    ranks: tensor,
    INPUTS: constexpr,
    R: constexpr,
    K: constexpr,
) -> None:
    """Compute `x @ down.T` for one row and `R` of its ranks."""
    first, end = _ranks(starts, lora_ids)
    row = tl.program_id(0).to(tl.int64)
    rank = first + tl.program_id(1) * R + tl.arange(0, R)
    if first + tl.program_id(1) * R < end:
        sums = tl.zeros((R, K), tl.float32)
        for start in range(0, INPUTS, K):
            k = start + tl.arange(0, K)[None, :]
            weights = tl.load(down + rank[:, None] * INPUTS + k, (rank < end)[:, None] & (k < INPUTS), other=0.0)
            sums += weights.to(tl.float32) * tl.load(x + row * INPUTS + k, k < INPUTS, other=0.0)
        tl.store(hidden + row * ranks + rank, tl.sum(sums, 1), rank < end)


@triton.jit(do_not_specialize=["ranks"])
def _expand(
    out: tensor,
    base: tensor,
    hidden: tensor,
    up: tensor,
    starts: tensor,
    lora_ids: tensor,
    ranks: tensor,
    OUTPUTS: constexpr,
    R: constexpr,
    N: constexpr,
) -> None:
    """Compute `base + hidden @ up` for one row and `N` outputs."""
    first, end = _ranks(starts, lora_ids)
    row = tl.program_id(0).to(tl.int64)
    n = tl.program_id(1) * N + tl.arange(0, N)
    sums = tl.load(base + row * OUTPUTS + n, n < OUTPUTS).to(tl.float32)
    for start in range(first, end, R):
        rank = start + tl.arange(0, R)[:, None]
        weights = tl.load(
            up + rank.to(tl.int64) * OUTPUTS + n[None, :], (rank < end) & (n < OUTPUTS)[None, :], other=0.0
        )
        sums += tl.sum(weights.to(tl.float32) * tl.load(hidden + row * ranks + rank, rank < end, other=0.0), 0)
    tl.store(out + row * OUTPUTS + n, sums, n < OUTPUTS)


def add_lora(base: Tensor, x: Tensor, lora: StackedLoRA, lora_ids: Tensor | None) -> Tensor:
    rows = base.shape[:-1].numel()
    ranks, outputs = lora.up.shape
    selection = (lora.starts, lora_ids)
    if lora.is_embedding:
        hidden = embedding(lora.down, x)
    else:
        hidden = base.new_empty(rows, ranks, dtype=torch.float32)
        grid = (rows, triton.cdiv(lora.max_rank, 4))
        launch(_shrink, grid, hidden, x, lora.down, *selection, ranks, INPUTS=x.shape[-1], R=4, K=1024)
    out = base.new_empty(base.shape)
    grid = (rows, triton.cdiv(outputs, 256))
    launch(_expand, grid, out, base, hidden, lora.up, *selection, ranks, OUTPUTS=outputs, R=16, N=256)
    return out
