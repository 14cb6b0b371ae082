"""Multiply a few rows by a plain or packed matrix, with its bias, LoRA update and gate, reading the matrix once.

Where a matrix has too few outputs to give every multiprocessor work, its inputs are split among programs. A second
kernel adds the parts in a fixed order, so the result is the same on every run.
"""

from collections.abc import Hashable
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor
from triton.runtime.cache import get_cache_manager
from triton.testing import do_bench

from litgen.ops.backend import Gate, Projection
from litgen.ops.cuda.adapters import Update, expand_tile, shrink
from litgen.ops.cuda.launch import launch
from litgen.ops.cuda.packed import Matrix, as_matrix
from litgen.ops.cuda.rowwise import apply_activation
from litgen.ops.cuda.self_check import setup_lock
from litgen.ops.cuda.tiles import Tile, choose_tile, count_splits, product_tile, tile_outputs
from litgen.ops.packed import Packed

_PROGRAMS = 512  # about four for each multiprocessor of a large card
_MIN_STEPS_PER_SPLIT = 2
_SUM_BLOCK = 256
_time_ratios: dict[Hashable, float] = {}


class _Layer(NamedTuple):
    """A `Projection` as a kernel's argument."""

    matrix: Matrix
    bias: Tensor | None
    update: Update | None
    HAS_UPDATE: constexpr  # Triton 3.6 cannot compare a tuple with `None`


@triton.jit
def _layer_tile(
    layer: _Layer, n: tensor, x: tensor, m: tensor, is_live: tensor, OUTPUTS: constexpr, SPAN: constexpr, K: constexpr
) -> tensor:
    """Compute this split's part of a tile of a layer's output. The first split adds the bias and the LoRA update."""
    split = tl.program_id(2)
    sums = product_tile(layer.matrix, n, x, m, is_live, split * SPAN, SPAN, K)
    if layer.bias is not None:
        sums += tl.where(split == 0, tl.load(layer.bias + n).to(tl.float32), 0.0)[:, None]
    if layer.HAS_UPDATE:
        sums = expand_tile(sums, layer.update, n, m, tl.where(split == 0, is_live, False), OUTPUTS, x.dtype.element_ty)
    return sums


@triton.jit(do_not_specialize=["num_rows"])
def _gemm(
    out: tensor,  # (rows, splits, OUTPUTS)
    x: tensor,
    layer: _Layer,
    gate: _Layer,
    num_rows: tensor,
    ACTIVATION: constexpr,  # `None` if there is no gate
    OUTPUTS: constexpr,
    SPAN: constexpr,
    M: constexpr,
    N: constexpr,
    K: constexpr,
) -> None:
    n, is_real = tile_outputs(OUTPUTS, N)
    m = tl.program_id(1) * M + tl.arange(0, M)
    is_live = m < num_rows
    if ACTIVATION is not None:  # rounded, to leave registers for the second loop
        factor = _layer_tile(gate, n, x, m, is_live, OUTPUTS, SPAN, K)
        factor = apply_activation(factor, ACTIVATION).to(x.dtype.element_ty)
    sums = _layer_tile(layer, n, x, m, is_live, OUTPUTS, SPAN, K)
    if ACTIVATION is not None:
        sums *= factor
    part = m.to(tl.int64) * tl.num_programs(2) + tl.program_id(2)
    tl.store(out + part[None, :] * OUTPUTS + n[:, None], sums, is_real[:, None] & is_live[None, :])


@triton.jit
def _sum_parts(
    out: tensor, parts: tensor, weights: tensor, PARTS: constexpr, WIDTH: constexpr, BLOCK: constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sums = tl.zeros((BLOCK,), tl.float32)
    total_weight = 0.0
    for index in tl.static_range(PARTS):
        sums += tl.load(parts + (row * PARTS + index) * WIDTH + i, i < WIDTH, other=0.0).to(tl.float32)
        if weights is not None:
            total_weight += tl.load(weights + row * PARTS + index)
    if weights is not None:
        sums /= total_weight + 1e-20  # sigmoids may all be zero
    tl.store(out + row * WIDTH + i, sums, i < WIDTH)


def sum_parts(parts: Tensor, dtype: torch.dtype, weights: Tensor | None = None) -> Tensor:
    """Add up `(rows, parts, width)` over its parts, in order. With `(rows, parts)` weights, divide by their sum."""
    num_rows, num_parts, width = parts.shape
    out = parts.new_empty(num_rows, width, dtype=dtype)
    grid = (num_rows, triton.cdiv(width, _SUM_BLOCK))
    launch(_sum_parts, grid, out, parts, weights, PARTS=num_parts, WIDTH=width, BLOCK=_SUM_BLOCK)
    return out


def _as_layer(x: Tensor, projection: Projection, height: int) -> _Layer:
    """Describe a projection for the kernel, and start its LoRA update."""
    bias = None if projection.bias is None else projection.bias.contiguous()
    update = None
    if projection.lora is not None:
        update = shrink(x, projection.lora, projection.lora_ids, height)
    return _Layer(as_matrix(projection.weight), bias, update, constexpr(update is not None))


def _choose_splits(tile: Tile, num_outputs: int, num_steps: int) -> int:
    most = _PROGRAMS // triton.cdiv(num_outputs, tile.N)
    return count_splits(num_steps, min(most, num_steps // _MIN_STEPS_PER_SPLIT, 8))


def gemm(x: Tensor, projection: Projection, gate: Gate | None, height: int) -> Tensor:
    """Compute `ops.fused_linear` in tiles of `height` rows. With a gate, neither matrix may have an `order`."""
    weight = projection.weight
    num_rows = x.shape[:-1].numel()
    num_outputs = len(weight)
    tile = choose_tile(x, weight, height)
    num_steps = triton.cdiv(x.shape[-1], tile.K)
    layer = _as_layer(x, projection, height)
    gate_layer = None
    activation = None
    num_splits = 1  # a plain matrix has narrow tiles instead, and an activation needs whole sums
    if gate is not None:
        gate_layer = _as_layer(x, gate.projection, height)
        activation = gate.activation
    elif isinstance(weight, Packed):
        num_splits = _choose_splits(tile, num_outputs, num_steps)
        if weight.order is not None:
            x = x.index_select(-1, weight.order)

    out = x.new_empty(num_rows, num_splits, num_outputs, dtype=x.dtype if num_splits == 1 else torch.float32)
    grid = (triton.cdiv(num_outputs, tile.N), triton.cdiv(num_rows, height), num_splits)
    constants = {"ACTIVATION": activation, "OUTPUTS": num_outputs, "SPAN": num_steps // num_splits * tile.K}
    launch(_gemm, grid, out, x, layer, gate_layer, num_rows, **constants, **tile._asdict())
    if num_splits > 1:
        out = sum_parts(out, x.dtype)
    return out.view(*x.shape[:-1], num_outputs)


def time_over_cublas(x: Tensor, weight: Tensor, height: int) -> float:
    """Return the time that `gemm` takes for this shape on this model of card, as a multiple of cuBLAS's.

    It is timed once, and kept on disk so that later runs choose alike and give the same bits.
    """
    case = (*weight.shape, x.dtype, height, x.shape[:-1].numel() > 1)
    if (x.device, case) not in _time_ratios:
        with setup_lock, torch.cuda.device(x.device):
            store = get_cache_manager(_gemm.cache_key)
            file = f"{torch.cuda.get_device_name()} {case}".replace("/", " ")
            if store.get_file(file) is None:
                ours = do_bench(lambda: gemm(x, Projection(weight), None, height), 1, 5, return_mode="median")
                theirs = do_bench(lambda: F.linear(x, weight), 1, 5, return_mode="median")
                store.put(str(ours / theirs), file)
            _time_ratios[x.device, case] = float(Path(store.get_file(file)).read_text())
    return _time_ratios[x.device, case]
