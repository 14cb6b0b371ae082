"""The CUDA backend: Triton kernels and cuBLAS calls. `litgen.ops.reference` defines what each computes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from litgen.ops import reference
from litgen.ops.backend import Runner
from litgen.ops.batch import Forward, ForwardBatch, MaxBatchShape
from litgen.ops.cuda import mixers, packed, products, rowwise, sampling, self_check
from litgen.ops.cuda.replay import CUDAGraphRunner
from litgen.ops.packed import Packed, Weight

# PyTorch's own kernels serve for these.
float32_linear = reference.float32_linear
add = reference.add
scale = reference.scale
concat = reference.concat
softcap = reference.softcap
scale_queries = reference.scale_queries
wide_qk_norm = reference.wide_qk_norm
where_lora = reference.where_lora
all_reduce = reference.all_reduce

linear = products.linear
fused_linear = products.fused_linear
fused_moe = products.fused_moe
add_lora = products.add_lora
attention = mixers.attention
latent_attention = mixers.latent_attention
gated_delta_rule = mixers.gated_delta_rule
sample = sampling.sample

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def supports(activations: Sequence[Tensor], weights: Sequence[Tensor]) -> bool:
    first, *others = (*activations, *weights)
    is_uniform = first.dtype in _DTYPES and all(tensor.dtype == first.dtype for tensor in others)
    return is_uniform and not torch.is_autocast_enabled()


def make_runner(forward: Forward, example: Tensor, max_shape: MaxBatchShape) -> Runner:
    return CUDAGraphRunner(forward, example, max_shape)


def _reference_add_and_norm(
    x: Tensor,
    y: Tensor | None,
    total: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    centre: bool,
    offset: float,
) -> Tensor:
    if y is not None:
        x = torch.add(x, y, out=total)
    return reference.norm(x, weight, bias, eps, centre, offset)


_embedding = self_check.checked(rowwise.embedding, reference.embedding)
_packed_embedding = self_check.checked(packed.embedding, reference.embedding)
_qk_norm = self_check.checked(rowwise.qk_norm, reference.qk_norm)
_add_and_norm = self_check.checked(rowwise.add_and_norm, _reference_add_and_norm)
_activate = self_check.checked(rowwise.activate, reference.activate)


def embedding(table: Weight, ids: Tensor) -> Tensor:
    if not table.shape[1] or not ids.numel() or packed.is_mixed(table):
        return reference.embedding(table, ids)
    kernel = _packed_embedding if isinstance(table, Packed) else _embedding
    return kernel(table, ids.view(*ids.shape, 1)).squeeze(-2)  # so that the count of ids makes no new variant


def gather_rows(x: Tensor, batch: ForwardBatch) -> Tensor:
    return embedding(x, batch.device_metadata.logits_indices)


def _check_width(x: Tensor, weight: Tensor) -> None:
    if x.shape[-1:] != weight.shape:
        raise RuntimeError(f"Expected rows of {len(weight)} values, not {x.shape[-1]}.")


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centre: bool, offset: float) -> Tensor:
    _check_width(x, weight)
    return _add_and_norm(x, None, None, weight, bias, float(eps), centre, float(offset))


def add_norm(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centre: bool, offset: float
) -> tuple[Tensor, Tensor]:
    if x.shape != residual.shape:
        x, residual = torch.broadcast_tensors(x, residual)
    _check_width(x, weight)
    total = x.new_empty(x.shape)
    out = _add_and_norm(residual, x, total, weight, bias, float(eps), centre, float(offset))
    return out, total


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
    return _qk_norm(x, q_weight, k_weight, num_q_heads, num_k_heads, float(eps), float(offset), norm_values)


def activate(x: Tensor, kind: str, times: Tensor | None) -> Tensor:
    if times is not None:
        times = times.expand_as(x)
    return _activate(x, kind, times)
