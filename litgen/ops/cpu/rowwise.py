"""Kernels that treat each row on its own. `runtime` explains their first three arguments."""

import math

import numpy as np

from litgen.ops.cpu.partition import part_range
from litgen.ops.cpu.simd import (
    WIDTH,
    Pointer,
    Vector,
    at,
    exp,
    fma,
    inlined,
    keep_first,
    load,
    reduce_sum,
    splat,
    store,
    where_less,
)

ACTIVATIONS = ("silu", "gelu_tanh", "gelu", "sigmoid", "relu")  # `activate` takes an index into this


def embedding(part: int, parts: int, rows: int, out: Pointer, table: Pointer, ids: Pointer, width: int) -> None:
    for row in range(*part_range(rows, part, parts)):
        source = at(table, max(ids[row], 0) * width)
        target = at(out, row * width)
        for i in range(0, width, WIDTH):
            store(target, i, width, load(source, i, width))


@inlined
def _add(target: Pointer, x: Pointer, y: Pointer, width: int) -> None:
    for i in range(0, width, WIDTH):
        store(target, i, width, load(x, i, width) + load(y, i, width))


def add(part: int, parts: int, rows: int, out: Pointer, x: Pointer, y: Pointer, width: int, y_stride: int) -> None:
    """Add two matrices, or with a `y_stride` of 0 add one row to every row."""
    for row in range(*part_range(rows, part, parts)):
        _add(at(out, row * width), at(x, row * width), at(y, row * y_stride), width)


def scale(
    part: int, parts: int, rows: int, out: Pointer, x: Pointer, factors: Pointer, width: int, stride: int
) -> None:
    """Multiply each row by its factor, or with a `stride` of 0 by the only one."""
    for row in range(*part_range(rows, part, parts)):
        for i in range(0, width, WIDTH):
            store(at(out, row * width), i, width, load(at(x, row * width), i, width) * factors[row * stride])


@inlined
def _norm(
    target: Pointer, source: Pointer, weight: Pointer, bias: Pointer, width: int, eps: float, centre: int, offset: float
) -> None:
    sums = splat(0.0)
    squares = splat(0.0)
    if centre:
        for i in range(0, width, WIDTH):
            sums = sums + load(source, i, width)
    mean = reduce_sum(sums) / width
    for i in range(0, width, WIDTH):
        centred = keep_first(load(source, i, width) - mean, width - i, np.float32(0))
        squares = fma(centred, centred, squares)
    factor = 1 / math.sqrt(reduce_sum(squares) / width + eps)
    for i in range(0, width, WIDTH):
        value = (load(source, i, width) - mean) * factor * (load(weight, i, width) + offset)
        if bias is not None:
            value = value + load(bias, i, width)
        store(target, i, width, value)


def norm(
    part: int,
    parts: int,
    rows: int,
    out: Pointer,
    x: Pointer,
    weight: Pointer,
    bias: Pointer,
    width: int,
    eps: Pointer,
    centre: int,
    offset: Pointer,
) -> None:
    for row in range(*part_range(rows, part, parts)):
        _norm(at(out, row * width), at(x, row * width), weight, bias, width, eps[0], centre, offset[0])


def add_norm(
    part: int,
    parts: int,
    rows: int,
    out: Pointer,
    summed: Pointer,
    x: Pointer,
    residual: Pointer,
    weight: Pointer,
    bias: Pointer,
    width: int,
    eps: Pointer,
    centre: int,
    offset: Pointer,
) -> None:
    """Write `residual + x` to `summed`, and its norm to `out`."""
    for row in range(*part_range(rows, part, parts)):
        start = row * width
        _add(at(summed, start), at(residual, start), at(x, start), width)
        _norm(at(out, start), at(summed, start), weight, bias, width, eps[0], centre, offset[0])


def qk_norm(
    part: int,
    parts: int,
    rows: int,
    out: Pointer,
    x: Pointer,
    q_weight: Pointer,
    k_weight: Pointer,
    num_q_heads: int,
    num_k_heads: int,
    num_heads: int,
    head_size: int,
    eps: Pointer,
    offset: Pointer,
) -> None:
    for head in range(*part_range(rows * num_heads, part, parts)):
        source = at(x, head * head_size)
        target = at(out, head * head_size)
        if head % num_heads < num_q_heads:
            _norm(target, source, q_weight, None, head_size, eps[0], 0, offset[0])
        elif head % num_heads < num_q_heads + num_k_heads:
            _norm(target, source, k_weight, None, head_size, eps[0], 0, offset[0])
        else:
            for i in range(0, head_size, WIDTH):
                store(target, i, head_size, load(source, i, head_size))


@inlined
def _normal_cdf(x: Vector) -> Vector:
    # Abramowitz and Stegun's formula 7.1.26 for erfc; the error is below 1.5e-7.
    z = where_less(x, 0.0, 0.0 - x, x) * math.sqrt(0.5)
    t = 1.0 / fma(z, 0.3275911, 1.0)
    series = fma(fma(fma(fma(t, 1.061405429, -1.453152027), t, 1.421413741), t, -0.284496736), t, 0.254829592)
    tail = series * t * exp(0.0 - z * z) * 0.5
    return where_less(x, 0.0, tail, 1.0 - tail)


def activate(part: int, parts: int, rows: int, out: Pointer, x: Pointer, times: Pointer, width: int, kind: int) -> None:
    start, end = part_range(rows * width, part, parts)
    for i in range(start, end, WIDTH):
        value = load(x, i, end)
        if kind == 0:
            value = value / (1.0 + exp(0.0 - value))
        elif kind == 1:  # (1 + tanh(u)) / 2 is the sigmoid of 2u
            value = value / (1.0 + exp(value * fma(value * value, 0.044715, 1.0) * -math.sqrt(8 / math.pi)))
        elif kind == 2:
            value = value * _normal_cdf(value)
        elif kind == 3:
            value = 1.0 / (1.0 + exp(0.0 - value))
        else:
            value = where_less(value, 0.0, 0.0, value)
        if times is not None:
            value = value * load(times, i, end)
        store(out, i, end, value)
