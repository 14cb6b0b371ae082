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
    load_one,
    reduce_sum,
    splat,
    store,
    where_less,
)

ACTIVATIONS = ("silu", "gelu_tanh", "gelu", "sigmoid", "relu")  # `activate` takes an index into this


@inlined
def _copy(target: Pointer, source: Pointer, width: int) -> None:
    for i in range(0, width, WIDTH):
        store(target, i, width, load(source, i, width))


def embedding(part: int, parts: int, rows: int, out: Pointer, table: Pointer, ids: Pointer, width: int) -> None:
    for row in range(*part_range(rows, part, parts)):
        _copy(at(out, row * width), at(table, max(ids[row], 0) * width), width)


@inlined
def _add(target: Pointer, x: Pointer, y: Pointer, width: int) -> None:
    for i in range(0, width, WIDTH):
        store(target, i, width, load(x, i, width) + load(y, i, width))


def add(part: int, parts: int, rows: int, out: Pointer, x: Pointer, y: Pointer, width: int, y_stride: int) -> None:
    """Add two matrices, or with a `y_stride` of 0 add one row to every row."""
    for row in range(*part_range(rows, part, parts)):
        _add(at(out, row * width), at(x, row * width), at(y, row * y_stride), width)


@inlined
def _scale(target: Pointer, source: Pointer, factor: float, width: int) -> None:
    for i in range(0, width, WIDTH):
        store(target, i, width, load(source, i, width) * factor)


def scale(
    part: int, parts: int, rows: int, out: Pointer, x: Pointer, factors: Pointer, width: int, stride: int
) -> None:
    """Multiply each row by its factor, or with a `stride` of 0 by the only one."""
    for row in range(*part_range(rows, part, parts)):
        _scale(at(out, row * width), at(x, row * width), load_one(factors, row * stride), width)


def scale_queries(
    part: int,
    parts: int,
    rows: int,
    out: Pointer,
    qkv: Pointer,
    positions: Pointer,
    width: int,
    query_width: int,
    beta: Pointer,
    period: int,
) -> None:
    for row in range(*part_range(rows, part, parts)):
        factor = np.float32(1 + beta[0] * math.log1p(max(positions[row], 0) // period))
        _scale(at(out, row * width), at(qkv, row * width), factor, query_width)
        rest = row * width + query_width
        _copy(at(out, rest), at(qkv, rest), width - query_width)


def copy_columns(
    part: int, parts: int, rows: int, out: Pointer, x: Pointer, width: int, start: int, out_stride: int, x_stride: int
) -> None:
    """Copy rows into the columns of a wider matrix, from column `start` on."""
    for row in range(*part_range(rows, part, parts)):
        _copy(at(out, row * out_stride + start), at(x, row * x_stride), width)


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


@inlined
def _sum_of_squares(source: Pointer, width: int) -> float:
    squares = splat(0.0)
    for i in range(0, width, WIDTH):
        squares = fma(load(source, i, width), load(source, i, width), squares)
    return reduce_sum(squares)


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
    norm_values: int,
) -> None:
    for head in range(*part_range(rows * num_heads, part, parts)):
        source = at(x, head * head_size)
        target = at(out, head * head_size)
        if head % num_heads < num_q_heads:
            _norm(target, source, q_weight, None, head_size, eps[0], 0, offset[0])
        elif head % num_heads < num_q_heads + num_k_heads:
            _norm(target, source, k_weight, None, head_size, eps[0], 0, offset[0])
        elif norm_values:
            _scale(target, source, 1 / math.sqrt(_sum_of_squares(source, head_size) / head_size + eps[0]), head_size)
        else:
            _copy(target, source, head_size)


def qk_mean_squares(
    part: int,
    parts: int,
    rows: int,
    out: Pointer,
    x: Pointer,
    width: int,
    q_width: int,
    k_width: int,
    q_divisor: int,
    k_divisor: int,
) -> None:
    """Write two numbers for each row: this rank's parts of the mean squares of its queries and of its keys."""
    for row in range(*part_range(rows, part, parts)):
        out[2 * row] = _sum_of_squares(at(x, row * width), q_width) / q_divisor
        out[2 * row + 1] = _sum_of_squares(at(x, row * width + q_width), k_width) / k_divisor


@inlined
def _scale_and_weigh(target: Pointer, source: Pointer, weight: Pointer, mean_square: float, width: int) -> None:
    factor = 1 / math.sqrt(mean_square)
    for i in range(0, width, WIDTH):
        store(target, i, width, load(source, i, width) * factor * load(weight, i, width))


def wide_qk_norm(
    part: int,
    parts: int,
    rows: int,
    out: Pointer,
    x: Pointer,
    mean_squares: Pointer,
    q_weight: Pointer,
    k_weight: Pointer,
    width: int,
    q_width: int,
    k_width: int,
    eps: Pointer,
) -> None:
    for row in range(*part_range(rows, part, parts)):
        queries = row * width
        keys = queries + q_width
        values = keys + k_width
        _scale_and_weigh(at(out, queries), at(x, queries), q_weight, mean_squares[2 * row] + eps[0], q_width)
        _scale_and_weigh(at(out, keys), at(x, keys), k_weight, mean_squares[2 * row + 1] + eps[0], k_width)
        _copy(at(out, values), at(x, values), width - q_width - k_width)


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


def softcap(part: int, parts: int, rows: int, out: Pointer, x: Pointer, width: int, cap: Pointer) -> None:
    start, end = part_range(rows * width, part, parts)
    for i in range(start, end, WIDTH):
        growth = exp(load(x, i, end) * (2 / cap[0]))
        store(out, i, end, (growth - 1.0) / (growth + 1.0) * cap[0])
