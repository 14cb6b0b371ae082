"""The CUDA backend: Triton kernels and cuBLAS calls. `litgen.ops.reference` defines what each computes."""

from collections.abc import Sequence

import torch
from torch import Tensor

from litgen.ops import reference
from litgen.ops.backend import RouterConfig, Runner
from litgen.ops.batch import Forward, ForwardBatch, MaxBatchShape
from litgen.ops.cuda import adapters, matmul, mixers, mixture, packed, rowwise, self_check
from litgen.ops.cuda.replay import CUDAGraphRunner
from litgen.ops.lora import StackedLoRA
from litgen.ops.packed import Packed, Weight

# PyTorch's own kernels serve for these.
add = reference.add
scale = reference.scale
where_lora = reference.where_lora
all_reduce = reference.all_reduce
sample = reference.sample

attention = mixers.attention
gated_delta_rule = mixers.gated_delta_rule

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def supports(activations: Sequence[Tensor], weights: Sequence[Tensor]) -> bool:
    first, *others = (*activations, *weights)
    is_uniform = first.dtype in _DTYPES and all(tensor.dtype == first.dtype for tensor in others)
    return is_uniform and self_check.is_trusted(first.device) and not torch.is_autocast_enabled()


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


# The references ignore a kernel's last argument where it is a tile's height.
_embedding = self_check.checked(rowwise.embedding, reference.embedding)
_packed_embedding = self_check.checked(packed.embedding, reference.embedding)
_packed_gemm = self_check.checked(matmul.gemm, lambda *arguments: reference.linear(*arguments[:-1]))
_dequant_gemm = self_check.checked(packed.dequant_gemm, reference.linear)
_fused_moe = self_check.checked(mixture.fused_moe, lambda *arguments: reference.fused_moe(*arguments[:-1]))
_qk_norm = self_check.checked(rowwise.qk_norm, reference.qk_norm)
_add_and_norm = self_check.checked(rowwise.add_and_norm, _reference_add_and_norm)
_activate = self_check.checked(rowwise.activate, reference.activate)


def embedding(table: Weight, ids: Tensor) -> Tensor:
    if not table.shape[1] or not ids.numel():
        return reference.embedding(table, ids)
    kernel = _packed_embedding if isinstance(table, Packed) else _embedding
    return kernel(table, ids.view(*ids.shape, 1)).squeeze(-2)  # so that the count of ids makes no new variant


def gather_rows(x: Tensor, batch: ForwardBatch) -> Tensor:
    return embedding(x, batch.device_metadata.logits_indices)


def linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    if not x.numel() or x.shape[-1] != weight.shape[1]:
        return reference.linear(x, weight, bias)
    num_rows = x.shape[:-1].numel()
    if isinstance(weight, Packed):
        if num_rows > matmul.MOST_ROWS:
            return _dequant_gemm(x, weight, bias)
        return _packed_gemm(x, weight, bias, matmul.height_for(x, num_rows))
    if num_rows <= matmul.FEW_ROWS:

        def agrees() -> bool:
            return self_check.agree(matmul.gemm(x, weight, bias), reference.linear(x, weight, bias))

        variant = (weight.shape, x.dtype, bias is None)
        if self_check.passes("gemm", variant, x.device, agrees) and matmul.beats_cublas(x, weight):
            return matmul.gemm(x, weight, bias)
    return reference.linear(x, weight, bias)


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
    x: Tensor, q_weight: Tensor, k_weight: Tensor, num_q_heads: int, num_k_heads: int, eps: float, offset: float
) -> Tensor:
    return _qk_norm(x, q_weight, k_weight, num_q_heads, num_k_heads, float(eps), float(offset))


def activate(x: Tensor, kind: str, times: Tensor | None) -> Tensor:
    if times is not None:
        times = times.expand_as(x)
    return _activate(x, kind, times)


def fused_moe(x: Tensor, logits: Tensor, fc_1: Weight, fc_2: Weight, proj: Weight, router: RouterConfig) -> Tensor:
    if not x.numel():
        return x
    num_pairs = x.shape[:-1].numel() * router.top_k
    rows_per_expert = 2 * num_pairs // logits.shape[-1]  # the busier experts get twice the mean
    return _fused_moe(x, logits, fc_1, fc_2, proj, router, matmul.height_for(x, rows_per_expert))


def add_lora(out: Tensor, x: Tensor, lora: StackedLoRA, lora_ids: Tensor | None) -> Tensor:
    def agrees() -> bool:
        ids = None
        if lora_ids is not None:  # an adapter that changes this layer, which a first real step need not have
            ids = torch.full_like(lora_ids, max(lora.updates()))
        return self_check.agree(adapters.add_lora(out * 0, x, lora, ids), reference.add_lora(out * 0, x, lora, ids))

    variant = (out.dtype, out.shape[-1], lora.down.shape[1], lora.up.dtype, lora.is_embedding, lora_ids is None)
    if out.numel() and self_check.passes("adapter", variant, out.device, agrees):
        return adapters.add_lora(out, x, lora, lora_ids)
    return reference.add_lora(out, x, lora, lora_ids)
