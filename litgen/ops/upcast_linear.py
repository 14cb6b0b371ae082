"""Differentiate a product with a matrix that is stored narrower than the arithmetic, as on the CPU."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

FEWEST_WEIGHTS = 1 << 17  # a smaller matrix is widened in less time than this function takes to call
_SLAB = 7 << 20  # weights that are widened at a time: under 32 MiB, so that `malloc` uses the same memory again


def _plain(x: Tensor, weight: Tensor) -> Tensor:
    return x @ weight.to(x.dtype).T


class UpcastLinear(torch.autograd.Function):
    """Autograd would make a widened copy of every matrix, and keep it for the backward pass."""

    @staticmethod
    def forward(x: Tensor, weight: Tensor, product: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        return product(x, weight).detach()  # not a view, which could not be changed in place

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.save_for_forward(*inputs[:2])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Any, Any, None]:
        x, weight = ctx.saved_tensors
        slabs = weight.split(max(1, _SLAB // weight.shape[1]))
        parts, by_x, by_weight = gradient.split(len(slabs[0]), -1), None, None
        if ctx.needs_input_grad[0]:
            by_x = sum(part @ slab.to(x.dtype) for part, slab in zip(parts, slabs, strict=True))
        if ctx.needs_input_grad[1]:
            rows = x.reshape(-1, x.shape[-1])
            by_weight = torch.cat([(part.reshape(len(rows), -1).T @ rows).to(weight.dtype) for part in parts])
        return by_x, by_weight, None

    @staticmethod
    def jvp(ctx: Any, x_change: Tensor, weight_change: Tensor, _: None) -> Tensor:
        x, weight = ctx.saved_tensors
        return _plain(x_change, weight) + _plain(x, weight_change)

    @staticmethod
    def vmap(_: Any, axes: tuple[Any, ...], x: Tensor, weight: Tensor, __: Any) -> tuple[Tensor, int]:
        return torch.vmap(_plain, axes[:2])(x, weight), 0
