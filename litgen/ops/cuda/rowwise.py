"""Kernels that treat each row on its own."""

import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from litgen.ops.cuda.launch import launch

_BLOCK = 1024


@triton.jit
def _embedding(out: tensor, table: tensor, ids: tensor, WIDTH: constexpr, BLOCK: constexpr) -> None:
    row = tl.program_id(0).to(tl.int64)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = tl.maximum(tl.load(ids + row), 0).to(tl.int64)
    tl.store(out + row * WIDTH + i, tl.load(table + source * WIDTH + i, i < WIDTH), i < WIDTH)


def embedding(table: Tensor, ids: Tensor) -> Tensor:
    width = table.shape[1]
    out = table.new_empty(*ids.shape, width)
    launch(_embedding, (ids.numel(), triton.cdiv(width, _BLOCK)), out, table, ids, WIDTH=width, BLOCK=_BLOCK)
    return out


@triton.jit
def _add_and_norm(
    out: tensor,
    x: tensor,
    y: tensor,
    total: tensor,
    weight: tensor,
    bias: tensor,
    eps: tensor,
    offset: tensor,
    CENTRE: constexpr,
    WIDTH: constexpr,
    BLOCK: constexpr,
) -> None:
    i = tl.arange(0, BLOCK)
    mask = i < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + i
    value = tl.load(x + offsets, mask, other=0.0).to(tl.float32)
    if y is not None:
        rounded = (value + tl.load(y + offsets, mask, other=0.0).to(tl.float32)).to(total.dtype.element_ty)
        tl.store(total + offsets, rounded, mask)
        value = rounded.to(tl.float32)  # so that `add` and then `norm` give the same bits
    if CENTRE:
        value = tl.where(mask, value - tl.sum(value) / WIDTH, 0.0)
    value = value * tl.rsqrt(tl.sum(value * value) / WIDTH + eps)
    value *= tl.load(weight + i, mask).to(tl.float32) + offset
    if bias is not None:
        value += tl.load(bias + i, mask).to(tl.float32)
    tl.store(out + offsets, value, mask)


def add_and_norm(
    x: Tensor,
    y: Tensor | None,
    total: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    centre: bool,
    offset: float,
) -> Tensor:
    """Return the norm of `x + y`, and write that sum to `total`. With no `y`, return the norm of `x`."""
    out = x.new_empty(x.shape)
    block = triton.next_power_of_2(x.shape[-1])
    shape = {"CENTRE": centre, "WIDTH": x.shape[-1], "BLOCK": block, "num_warps": min(max(block // 512, 1), 16)}
    launch(_add_and_norm, (x.shape[:-1].numel(),), out, x, y, total, weight, bias, eps, offset, **shape)
    return out


@triton.jit
def _qk_norm(
    out: tensor,
    x: tensor,
    q_weight: tensor,
    k_weight: tensor,
    eps: tensor,
    offset: tensor,
    NORM_VALUES: constexpr,
    Q_HEADS: constexpr,
    K_HEADS: constexpr,
    HEADS: constexpr,
    SIZE: constexpr,
    H: constexpr,
    D: constexpr,
) -> None:
    head = (tl.program_id(1) * H + tl.arange(0, H))[:, None]
    d = tl.arange(0, D)[None, :]
    mask = (head < HEADS) & (d < SIZE)
    offsets = (tl.program_id(0).to(tl.int64) * HEADS + head) * SIZE + d
    value = tl.load(x + offsets, mask, other=0.0).to(tl.float32)
    gain = (
        tl.where(head < Q_HEADS, tl.load(q_weight + d, d < SIZE), tl.load(k_weight + d, d < SIZE)).to(tl.float32)
        + offset
    )
    normed = value * tl.rsqrt(tl.sum(value * value, 1) / SIZE + eps)[:, None]
    if NORM_VALUES:
        value = normed
    tl.store(out + offsets, tl.where(head < Q_HEADS + K_HEADS, normed * gain, value), mask)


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
    out = x.new_empty(x.shape)
    heads, size = x.unflatten(-1, (-1, len(q_weight))).shape[-2:]
    shape = {
        "NORM_VALUES": norm_values,
        "Q_HEADS": num_q_heads,
        "K_HEADS": num_k_heads,
        "HEADS": heads,
        "SIZE": size,
        "D": triton.next_power_of_2(size),
    }
    launch(
        _qk_norm, (x.shape[:-1].numel(), triton.cdiv(heads, 8)), out, x, q_weight, k_weight, eps, offset, H=8, **shape
    )
    return out


@triton.jit
def apply_activation(value: tensor, KIND: constexpr) -> tensor:
    """Apply one of `reference.ACTIVATIONS` to float32 values."""
    if KIND == "silu":
        value *= tl.sigmoid(value)
    elif KIND == "gelu_tanh":  # (1 + tanh(u)) / 2 is the sigmoid of 2u
        value *= tl.sigmoid(1.5957691216057308 * value * (1 + 0.044715 * value * value))
    elif KIND == "gelu":
        value *= 0.5 + 0.5 * tl.erf(value * 0.7071067811865476)
    elif KIND == "sigmoid":
        value = tl.sigmoid(value)
    else:
        value = tl.where(value < 0, 0.0, value)
    return value


@triton.jit
def _activate(out: tensor, x: tensor, times: tensor, KIND: constexpr, WIDTH: constexpr, BLOCK: constexpr) -> None:
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    mask = i < WIDTH
    offsets = tl.program_id(0).to(tl.int64) * WIDTH + i
    value = apply_activation(tl.load(x + offsets, mask).to(tl.float32), KIND)
    if times is not None:
        value *= tl.load(times + offsets, mask).to(tl.float32)
    tl.store(out + offsets, value, mask)


def activate(x: Tensor, kind: str, times: Tensor | None) -> Tensor:
    out = x.new_empty(x.shape)
    width = x.shape[-1]
    grid = (x.shape[:-1].numel(), triton.cdiv(width, _BLOCK))
    launch(_activate, grid, out, x, times, KIND=kind, WIDTH=width, BLOCK=_BLOCK)
    return out
