"""Kernels that treat each row on its own."""

import math
from typing import Any

import numpy as np

from litgen.ops.cpu.simd import WIDTH, at, exp, fma, inlined, keep, load, share, splat, store, total, where_less

ACTIVATIONS = ("silu", "gelu_tanh", "gelu", "sigmoid", "relu")  # `activate` takes an index into this


def embedding(part: int, parts: int, rows: int, out: Any, table: Any, ids: Any, width: int) -> None:
    for row in range(*share(rows, part, parts)):
        source, target = at(table, max(ids[row], 0) * width), at(out, row * width)
        for i in range(0, width, WIDTH):
            store(target, i, width, load(source, i, width))


@inlined
def _add(target: Any, x: Any, y: Any, width: int) -> None:
    for i in range(0, width, WIDTH):
        store(target, i, width, load(x, i, width) + load(y, i, width))


def add(part: int, parts: int, rows: int, out: Any, x: Any, y: Any, width: int, y_stride: int) -> None:
    for row in range(*share(rows, part, parts)):
        _add(at(out, row * width), at(x, row * width), at(y, row * y_stride), width)


def scale(part: int, parts: int, rows: int, out: Any, x: Any, factors: Any, width: int, stride: int) -> None:
    for row in range(*share(rows, part, parts)):
        for i in range(0, width, WIDTH):
            store(at(out, row * width), i, width, load(at(x, row * width), i, width) * factors[row * stride])


@inlined
def _norm(target: Any, source: Any, weight: Any, bias: Any, width: int, eps: float, centre: int, offset: float) -> None:
    sums = squares = splat(0.0)
    if centre:
        for i in range(0, width, WIDTH):
            sums = sums + load(source, i, width)
    mean = total(sums) / width
    for i in range(0, width, WIDTH):
        centred = keep(load(source, i, width) - mean, width - i, np.float32(0))
        squares = fma(centred, centred, squares)
    factor = 1 / math.sqrt(total(squares) / width + eps)
    for i in range(0, width, WIDTH):
        value = (load(source, i, width) - mean) * factor * (load(weight, i, width) + offset)
        if bias is not None:
            value = value + load(bias, i, width)
        store(target, i, width, value)


def norm(
    part: int, parts: int, rows: int, out: Any, x: Any, weight: Any, bias: Any,
    width: int, eps: Any, centre: int, offset: Any,
) -> None:  # fmt: skip
    for row in range(*share(rows, part, parts)):
        _norm(at(out, row * width), at(x, row * width), weight, bias, width, eps[0], centre, offset[0])


def add_norm(
    part: int,
    parts: int,
    rows: int,
    out: Any,
    summed: Any,
    x: Any,
    residual: Any,
    weight: Any,
    bias: Any,
    width: int,
    eps: Any,
    centre: int,
    offset: Any,
) -> None:
    """Write `residual + x` to `summed`, and its norm to `out`."""
    for row in range(*share(rows, part, parts)):
        start = row * width
        _add(at(summed, start), at(residual, start), at(x, start), width)
        _norm(at(out, start), at(summed, start), weight, bias, width, eps[0], centre, offset[0])


def qk_norm(
    part: int, parts: int, rows: int, out: Any, x: Any, first: Any, second: Any,
    firsts: int, seconds: int, heads: int, size: int, eps: Any, offset: Any,
) -> None:  # fmt: skip
    for head in range(*share(rows * heads, part, parts)):
        source, target = at(x, head * size), at(out, head * size)
        if head % heads < firsts:
            _norm(target, source, first, None, size, eps[0], 0, offset[0])
        elif head % heads < firsts + seconds:
            _norm(target, source, second, None, size, eps[0], 0, offset[0])
        else:
            for i in range(0, size, WIDTH):
                store(target, i, size, load(source, i, size))


@inlined
def _normal_cdf(x: Any) -> Any:
    # Abramowitz and Stegun's formula 7.1.26 for erfc; the error is below 1.5e-7.
    z = where_less(x, 0.0, 0.0 - x, x) * math.sqrt(0.5)
    t = 1.0 / fma(z, 0.3275911, 1.0)
    series = fma(fma(fma(fma(t, 1.061405429, -1.453152027), t, 1.421413741), t, -0.284496736), t, 0.254829592)
    tail = series * t * exp(0.0 - z * z) * 0.5
    return where_less(x, 0.0, tail, 1.0 - tail)


def activate(part: int, parts: int, rows: int, out: Any, x: Any, times: Any, width: int, kind: int) -> None:
    start, end = share(rows * width, part, parts)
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
