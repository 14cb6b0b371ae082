"""Rows times a plain or packed matrix, or times their experts' parts of one. For few rows, it is read at full speed."""

from collections.abc import Hashable
from pathlib import Path

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor
from triton.runtime.cache import get_cache_manager
from triton.testing import do_bench

from litgen.ops.cuda.launch import has_tensor_cores, launch
from litgen.ops.cuda.packed import buffers, describe, unpack_tile
from litgen.ops.cuda.self_check import setup_lock
from litgen.ops.packed import Packed, Weight

# the heights of a tile
FEW_ROWS = 16
MOST_ROWS = 64
_verdicts: dict[Hashable, bool] = {}


@triton.jit(do_not_specialize=["rows"])
def _gemm(
    out: tensor,
    x: tensor,
    bias: tensor,
    rows: tensor,
    starts: tensor,
    weight: tensor,
    scales: tensor,
    zeros: tensor,
    channel_scales: tensor,
    OUTPUTS: constexpr,
    INPUTS: constexpr,
    EXPERTS: constexpr,
    E: constexpr,
    M: constexpr,
    N: constexpr,
    K: constexpr,
    KIND: constexpr = None,
    PADDED: constexpr = None,
    GROUP: constexpr = None,
    BLOCK: constexpr = None,
) -> None:
    first = tl.program_id(1) * M
    end = rows
    expert = 0
    if starts is not None:  # each expert's rows make their own tiles; find whose this one is
        e = tl.arange(0, E)
        lows = tl.load(starts + e, e < EXPERTS, other=0)
        highs = tl.load(starts + e + 1, e < EXPERTS, other=0)
        padded = tl.cdiv(highs - lows, M) * M
        before = tl.cumsum(padded, 0) - padded
        is_mine = (before <= first) & (first < before + padded)
        expert = tl.sum(tl.where(is_mine, e, 0))
        end = tl.sum(tl.where(is_mine, highs, 0))
        first = tl.sum(tl.where(is_mine, lows + first - before, 0))
    if first < end:
        m = first + tl.arange(0, M)
        column = tl.program_id(0) * N + tl.arange(0, N)
        n = expert * OUTPUTS + tl.minimum(column, OUTPUTS - 1)
        live = (m < end)[None, :]
        if OUTPUTS % N == 0:  # which lets the compiler see that the rows are consecutive
            n = expert * OUTPUTS + column
        sums = tl.zeros((N, M), tl.float32)
        for start in range(0, INPUTS, K):
            k = start + tl.arange(0, K)
            if KIND is None:
                weights = tl.load(
                    weight + n.to(tl.int64)[:, None] * INPUTS + k[None, :], (k < INPUTS)[None, :], other=0.0
                )
            else:
                weights = unpack_tile(
                    weight, scales, zeros, channel_scales, n, start, INPUTS, KIND, PADDED, GROUP, BLOCK, N, K
                )
            values = tl.load(x + m.to(tl.int64)[None, :] * INPUTS + k[:, None], live & (k < INPUTS)[:, None], other=0.0)
            sums = tl.dot(weights.to(values.dtype), values, sums, input_precision="ieee")
        if bias is not None:
            sums += tl.load(bias + n).to(tl.float32)[:, None]
        tl.store(out + m.to(tl.int64)[None, :] * OUTPUTS + column[:, None], sums, live & (column < OUTPUTS)[:, None])


def height_for(x: Tensor, rows: int) -> int:
    """Choose how many rows of `x` a tile takes."""
    return MOST_ROWS if rows > FEW_ROWS and has_tensor_cores(x) else FEW_ROWS


def _in_stored_order(x: Tensor, weight: Packed, starts: Tensor | None) -> Tensor:
    """Permute each row's inputs to match the columns of the matrix, or of its own expert."""
    if weight.order is None:
        return x
    if weight.quant_config.num_orders == 1:
        return x.index_select(-1, weight.order)
    assert starts is not None
    row_ids = torch.arange(len(x), dtype=starts.dtype, device=x.device)
    expert_ids = torch.searchsorted(starts[1:], row_ids, right=True)  # (rows,)
    return x.gather(-1, weight.order.index_select(0, expert_ids))


def gemm(
    x: Tensor, weight: Weight, bias: Tensor | None, height: int = FEW_ROWS, starts: Tensor | None = None
) -> Tensor:
    """Compute `x @ weight.T`. With `starts`, the matrix stacks the experts, and each one's rows of `x` start there."""
    experts = 1 if starts is None else len(starts) - 1
    rows = x.shape[:-1].numel()
    outputs = len(weight) // experts
    is_packed = isinstance(weight, Packed)
    out = x.new_empty(*x.shape[:-1], outputs)
    # Narrow tiles give every multiprocessor work; deep ones keep enough bytes in flight.
    if height > FEW_ROWS and experts > 1:
        width = 64
    elif outputs <= 4096 or is_packed:
        width = 16
    else:
        width = 32
    depth = 8192 // height // x.itemsize
    matrix: tuple[Tensor | None, ...]
    tile: dict[str, int | str]
    if isinstance(weight, Packed):
        x = _in_stored_order(x, weight, starts)
        matrix = buffers(weight)
        tile = describe(weight, depth)
    else:
        matrix = (weight, None, None, None)
        tile = {"INPUTS": x.shape[-1], "K": depth}
    tile |= {"M": height, "N": width, "num_warps": 2 if width == 16 and not is_packed else 4, "num_stages": 4}
    stack = {"OUTPUTS": outputs, "EXPERTS": experts, "E": triton.next_power_of_2(experts)}
    grid = (triton.cdiv(outputs, width), min(rows, triton.cdiv(rows, height) + experts - 1))
    launch(_gemm, grid, out, x, bias, rows, starts, *matrix, **stack, **tile)
    return out


def beats_cublas(x: Tensor, weight: Tensor) -> bool:
    """Say whether `gemm` is faster for this shape on this model of card.

    It is timed once, and the verdict is kept on disk so that later runs give the same bits.
    """
    case = (*weight.shape, x.dtype, x.shape[:-1].numel() > 1)
    if (x.device, case) not in _verdicts:
        with setup_lock, torch.cuda.device(x.device):
            store = get_cache_manager(_gemm.cache_key)
            file = f"{torch.cuda.get_device_name()} {case}".replace("/", " ")
            if store.get_file(file) is None:
                ours = do_bench(lambda: gemm(x, weight, None), 1, 5, return_mode="median")
                theirs = do_bench(lambda: F.linear(x, weight), 1, 5, return_mode="median")
                store.put(str(ours < theirs), file)
            _verdicts[x.device, case] = Path(store.get_file(file)).read_text() == "True"
    return _verdicts[x.device, case]
