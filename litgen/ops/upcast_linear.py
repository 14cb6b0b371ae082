"""Differentiate a product with a matrix that is stored narrower than the arithmetic, as on the CPU."""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

FEWEST_WEIGHTS = 1 << 17  # a smaller matrix is upcast in less time than this function takes to call
_UPCAST_CHUNK = 7 << 20  # weights at a time: under 32 MiB, so that `malloc` uses the same memory again

_Linear = Callable[[Tensor, Tensor], Tensor]


class _Context(Protocol):
    """What `UpcastLinear` uses of autograd's context."""

    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]

    def save_for_backward(self, *tensors: Tensor) -> None: ...

    def save_for_forward(self, *tensors: Tensor) -> None: ...


def _plain_linear(x: Tensor, weight: Tensor) -> Tensor:
    return x @ weight.to(x.dtype).T


class UpcastLinear(torch.autograd.Function):
    """Computes `x @ weight.T` without the upcast copy of the matrix that autograd would keep for the backward pass."""

    @staticmethod
    def forward(x: Tensor, weight: Tensor, linear: _Linear) -> Tensor:
        return linear(x, weight).detach()  # not a view, which could not be changed in place

    @staticmethod
    def setup_context(ctx: _Context, inputs: tuple[Tensor, Tensor, _Linear], output: Tensor) -> None:
        x, weight, _ = inputs
        ctx.save_for_backward(x, weight)
        ctx.save_for_forward(x, weight)

    @staticmethod
    def backward(ctx: _Context, grad_output: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        x, weight = ctx.saved_tensors
        rows_per_chunk = max(1, _UPCAST_CHUNK // weight.shape[1])
        grad_chunks = grad_output.split(rows_per_chunk, -1)
        grad_x = None
        if ctx.needs_input_grad[0]:
            grad_x = torch.zeros_like(x)
            for grad, chunk in zip(grad_chunks, weight.split(rows_per_chunk), strict=True):
                grad_x = grad_x + grad @ chunk.to(x.dtype)
        grad_weight = None
        if ctx.needs_input_grad[1]:
            rows = x.reshape(-1, x.shape[-1])
            grad_weight = torch.cat([(grad.reshape(len(rows), -1).T @ rows).to(weight.dtype) for grad in grad_chunks])
        return grad_x, grad_weight, None

    @staticmethod
    def jvp(ctx: _Context, x_tangent: Tensor, weight_tangent: Tensor, _: None) -> Tensor:
        x, weight = ctx.saved_tensors
        return _plain_linear(x_tangent, weight) + _plain_linear(x, weight_tangent)

    @staticmethod
    def vmap(_: object, in_dims: tuple[int | None, ...], x: Tensor, weight: Tensor, __: _Linear) -> tuple[Tensor, int]:
        return torch.vmap(_plain_linear, in_dims[:2])(x, weight), 0
