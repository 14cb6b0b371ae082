"""The few operations that a model is made of. Each goes to a tuned kernel if one applies, else to the reference."""

import importlib
import warnings
from collections.abc import Sequence
from functools import cache
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from litgen.ops import reference, upcast_linear
from litgen.ops.batch import AttentionMetadata, AttentionSpec, Forward, ForwardBatch, GatedDeltaSpec, MaxBatchShape
from litgen.ops.forking import kernel_setup_lock
from litgen.ops.lora import StackedLoRA
from litgen.ops.packed import Weight, like
from litgen.ops.reference import RouterConfig, SamplingMetadata

TUNED = {"cpu": "litgen.ops.cpu", "cuda": "litgen.ops.cuda"}  # by kind of device
PLAIN_TENSORS = {Tensor, nn.Parameter}  # a subclass may do anything


@cache
def _tuned(kind: str) -> Any:
    try:
        with kernel_setup_lock:
            return importlib.import_module(TUNED[kind])  # on first use, since Numba and Triton take a while
    except ImportError as error:
        warnings.warn(f"The {kind} kernels cannot be loaded ({error}), so slower PyTorch ones run.", stacklevel=2)
        return reference


def _is_traced() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def backend(activations: Sequence[Tensor | None], weights: Sequence[Tensor | None] = ()) -> Any:
    """The module whose operations suit these tensors."""
    if torch.is_grad_enabled() or _is_traced():
        return reference
    activations, weights = [t for t in activations if t is not None], [t for t in weights if t is not None]
    tensors: list[Any] = [*activations, *weights]
    device = tensors[0].device
    if device.type not in TUNED or not all(type(t) in PLAIN_TENSORS and t.device == device for t in tensors):
        return reference
    tuned = _tuned(device.type)
    return tuned if tuned is reference or tuned.supports(activations, weights) else reference


class Runner(Protocol):
    """Runs one stage's steps, from a recording where the backend has one."""

    def __call__(self, x: Tensor, metadata: AttentionMetadata[np.ndarray], /) -> Tensor:
        """Run a step. The result may have spare rows at its end, and the next call may overwrite it."""


class NotRecordableError(Exception):
    """A step does something that its recording would skip. The message is a sentence that says what."""


def make_runner(forward: Forward, weights: Sequence[Tensor], example: Tensor, max_shape: MaxBatchShape) -> Runner:
    """Prepare to run `forward` again and again. `example` is one row of its input, on the weights' device."""
    return backend((), weights).Replay(forward, example, max_shape)


def replays_in_place(weights: Sequence[Tensor]) -> bool:
    """Whether a step with these weights can be recorded with no stream or thread of its own."""
    return weights[0].is_cpu and backend((), weights) is not reference


def embedding(table: Weight, ids: Tensor) -> Tensor:
    return backend((), (like(table),)).embedding(table, ids)


def gather_rows(x: Tensor, batch: ForwardBatch) -> Tensor:
    return backend((x,)).gather_rows(x, batch)


def _widens(x: Tensor, weight: Weight) -> bool:
    is_plain = type(weight) in PLAIN_TENSORS and not _is_traced() and not torch.is_autocast_enabled("cpu")
    is_narrow = is_plain and x.is_cpu and (x.dtype.itemsize, weight.dtype.itemsize) == (4, 2)
    return is_narrow and weight.shape.numel() >= upcast_linear.FEWEST_WEIGHTS


def linear(x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    if torch.is_grad_enabled() and _widens(x, weight):
        out = upcast_linear.UpcastLinear.apply(x, weight, linear)
        return out if bias is None else out + bias
    return backend((x,), (like(weight), bias)).linear(x, weight, bias)


def add(x: Tensor, y: Tensor) -> Tensor:
    return backend((x, y)).add(x, y)


def scale(x: Tensor, factor: Tensor | float) -> Tensor:
    return backend((x, factor if isinstance(factor, Tensor) else None)).scale(x, factor)


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centre: bool, offset: float) -> Tensor:
    return backend((x,), (weight, bias)).norm(x, weight, bias, eps, centre, offset)


def add_norm(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centre: bool, offset: float
) -> tuple[Tensor, Tensor]:
    """Return the norm of `x + residual`, and that sum."""
    total = add(residual, x)
    return norm(total, weight, bias, eps, centre, offset), total


def qk_norm(x: Tensor, first: Tensor, second: Tensor, firsts: int, seconds: int, eps: float, offset: float) -> Tensor:
    return backend((x,), (first, second)).qk_norm(x, first, second, firsts, seconds, eps, offset)


def activate(x: Tensor, kind: str, times: Tensor | None = None) -> Tensor:
    return backend((x, times)).activate(x, kind, times)


def attention(qkv: Tensor, batch: ForwardBatch, pool: tuple[Tensor, Tensor] | None, heads: AttentionSpec) -> Tensor:
    return backend((qkv, *(pool or ()))).attention(qkv, batch, pool, heads)


def gated_delta_rule(
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    batch: ForwardBatch,
    pool: tuple[Tensor, Tensor] | None,
    shape: GatedDeltaSpec,
) -> Tensor:
    return backend(inputs, weights).gated_delta_rule(inputs, weights, batch, pool, shape)


def fused_moe(x: Tensor, logits: Tensor, matrices: Sequence[Any], choice: RouterConfig) -> Tensor:
    return backend((x, logits), [like(matrix) for matrix in matrices]).fused_moe(x, logits, *matrices, choice)


def add_lora(out: Tensor, x: Tensor, updates: StackedLoRA, slots: Tensor | None) -> Tensor:
    return backend((out, None if updates.looks_up else x)).add_lora(out, x, updates, slots)


def where_lora(out: Tensor, other: Tensor, slots: Tensor, slot: int) -> Tensor:
    return backend((out, other)).where_lora(out, other, slots, slot)


def all_reduce(x: Tensor, group: Any) -> Tensor:
    return backend((x,)).all_reduce(x, group)


def sample(logits: Tensor, draws: Sequence[SamplingMetadata]) -> Tensor:
    return backend((logits,)).sample(logits, draws)


def with_rotary(batch: ForwardBatch, tables: Sequence[Tensor]) -> ForwardBatch:
    """Give a batch its tokens' rows of the rotary tables."""
    batch.set_rotary([embedding(table, batch.device_metadata.rope_indices) for table in tables])
    return batch
