"""The few operations that a model is made of. Each goes to a tuned kernel if one applies, else to the reference."""

import importlib
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from litgen.ops import reference
from litgen.ops.batch import Batch
from litgen.ops.reference import Draw

_CPU_WEIGHTS = (torch.float32, torch.bfloat16, torch.float16)


@cache
def _cpu() -> Any:
    return importlib.import_module("litgen.ops.cpu")  # Numba takes a while to import


def backend(activations: Sequence[Tensor | None], weights: Sequence[Tensor | None] = ()) -> Any:
    """The module whose operations suit these tensors."""
    if torch.is_grad_enabled() or torch.compiler.is_compiling() or torch.jit.is_tracing():
        return reference
    for tensors, dtypes in ((activations, (torch.float32,)), (weights, _CPU_WEIGHTS)):
        for t in tensors:
            if t is not None and not (type(t) in (Tensor, nn.Parameter) and t.is_cpu and t.dtype in dtypes):
                return reference
    return _cpu()


def lookup(table: Tensor, ids: Tensor) -> Tensor:
    return backend((), (table,)).lookup(table, ids)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return backend((x,), (weight, bias)).linear(x, weight, bias)


def add(x: Tensor, y: Tensor) -> Tensor:
    return backend((x, y)).add(x, y)


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centre: bool) -> Tensor:
    return backend((x,), (weight, bias)).norm(x, weight, bias, eps, centre)


def activate(x: Tensor, kind: str, times: Tensor | None = None) -> Tensor:
    return backend((x, times)).activate(x, kind, times)


def attention(
    qkv: Tensor, batch: Batch, pool: tuple[Tensor, Tensor] | None, heads: int, kv_heads: int, scale: float
) -> Tensor:
    return backend((qkv, batch.cos, *(pool or ()))).attention(qkv, batch, pool, heads, kv_heads, scale)


def sample(logits: Tensor, draws: Sequence[Draw]) -> list[int]:
    return backend((logits,)).sample(logits, draws)
