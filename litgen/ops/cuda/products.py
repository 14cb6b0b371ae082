"""The matrix products on CUDA: choose between our kernels, where they pass their self-check, and PyTorch's."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from litgen.ops import reference
from litgen.ops.backend import NO_VECTORS, ExpertVectors, Gate, Projection, RouterConfig
from litgen.ops.cuda import adapters, matmul, mixture, packed, self_check, tiles
from litgen.ops.cuda.launch import has_tensor_cores
from litgen.ops.lora import StackedLoRA
from litgen.ops.packed import Packed, Weight

# Up to here, decoding a packed matrix once for each tile of rows moves fewer bytes than writing it out for cuBLAS.
_MOST_PACKED_ROWS = 4 * tiles.MANY_ROWS
# A fused product saves launches, so it may be this much slower than one of cuBLAS's and still win.
_FUSED_TIME_RATIO = 1.1

_dequant_gemm = self_check.checked(packed.dequant_gemm, reference.linear)


def _gemm_height(x: Tensor, weight: Weight) -> int | None:
    """Return the height of our product's tiles, or `None` if this many rows are for cuBLAS."""
    num_rows = x.shape[:-1].numel()
    if not x.numel() or x.shape[-1] != weight.shape[1]:
        return None
    if not has_tensor_cores(x):
        most_rows = tiles.MOST_SINGLE_ROWS
    elif isinstance(weight, Packed):
        most_rows = _MOST_PACKED_ROWS
    else:
        most_rows = tiles.MANY_ROWS
    return tiles.height_for(x, num_rows) if num_rows <= most_rows else None


def _gemm_applies(x: Tensor, weight: Weight, bias: Tensor | None, height: int, time_ratio: float) -> bool:
    """Say whether our product is right, and for a plain matrix takes under `time_ratio` of cuBLAS's time."""

    def agrees() -> bool:
        found = matmul.gemm(x, Projection(weight, bias), None, height)
        return self_check.agree(found, reference.linear(x, weight, bias))

    variant = (len(weight), self_check.variant_of((weight, bias)), height)
    if not self_check.passes("gemm", variant, x.device, agrees):
        return False
    return isinstance(weight, Packed) or matmul.time_over_cublas(x, weight, height) < time_ratio


def linear(x: Tensor, weight: Weight, bias: Tensor | None) -> Tensor:
    if isinstance(weight, Packed) and weight.parts:
        out = torch.cat([linear(x, part, None) for part in weight.parts], -1)
        return out if bias is None else out + bias
    height = _gemm_height(x, weight)
    if height is not None and _gemm_applies(x, weight, bias, height, time_ratio=1):
        return matmul.gemm(x, Projection(weight, bias), None, height)
    if isinstance(weight, Packed) and x.numel() and x.shape[-1] == weight.shape[1]:
        return _dequant_gemm(x, weight, bias)
    return reference.linear(x, weight, bias)


def _trial_lora_ids(lora: StackedLoRA | None, lora_ids: Tensor | None) -> Tensor | None:
    """Give every row an adapter that changes this layer, which a first real step need not have."""
    if lora is None or lora_ids is None:
        return None
    return torch.full_like(lora_ids, max(lora.updates()))


def _fused_linear_agrees(x: Tensor, projection: Projection, gate: Gate | None, height: int) -> bool:
    def for_trial(real: Projection) -> Projection:
        return real._replace(lora_ids=_trial_lora_ids(real.lora, real.lora_ids))

    def project(trial: Projection) -> Tensor:
        out = reference.linear(x, trial.weight, trial.bias)
        return out if trial.lora is None else reference.add_lora(out, x, trial.lora, trial.lora_ids)

    projection = for_trial(projection)
    expected = project(projection)
    if gate is not None:
        gate = gate._replace(projection=for_trial(gate.projection))
        expected = reference.activate(project(gate.projection), gate.activation, expected)
    return self_check.agree(matmul.gemm(x, projection, gate, height), expected)


def _can_share_tiles(weight: Weight, gate: Weight, height: int) -> bool:
    if isinstance(weight, Packed) and height == tiles.MANY_ROWS:
        return False  # alone, each has registers for larger tiles, and can split its inputs
    is_alike = weight.shape == gate.shape and isinstance(weight, Packed) == isinstance(gate, Packed)
    return is_alike and not packed.has_order(weight) and not packed.has_order(gate)


def fused_linear(x: Tensor, projection: Projection, gate: Gate | None) -> Tensor | None:
    weight = projection.weight
    if packed.is_mixed(weight) or (gate is not None and packed.is_mixed(gate.projection.weight)):
        return None
    height = _gemm_height(x, weight)
    if height is None or (gate is not None and not _can_share_tiles(weight, gate.projection.weight, height)):
        return None
    if not isinstance(weight, Packed) and not _gemm_applies(x, weight, None, height, _FUSED_TIME_RATIO):
        return None
    # The count of LoRA ids is left out, since it is the count of rows.
    projections = [projection] if gate is None else [projection, gate.projection]
    layers = tuple((each.weight, each.bias, each.lora, each.lora_ids is None) for each in projections)
    variant = (len(weight), self_check.variant_of(layers), gate and gate.activation, height)
    agrees = partial(_fused_linear_agrees, x, projection, gate, height)
    if not self_check.passes("fused_linear", variant, x.device, agrees):
        return None
    return matmul.gemm(x, projection, gate, height)


def add_lora(out: Tensor, x: Tensor, lora: StackedLoRA, lora_ids: Tensor | None) -> Tensor:
    height = tiles.height_for(out, out.shape[:-1].numel())

    def agrees() -> bool:
        ids = _trial_lora_ids(lora, lora_ids)
        zeros = torch.zeros_like(out)
        return self_check.agree(adapters.add_lora(zeros, x, lora, ids, height), reference.add_lora(zeros, x, lora, ids))

    num_inputs = None if lora.is_embedding else x.shape[-1]
    variant = (self_check.variant_of((out, lora)), num_inputs, lora_ids is None, height)
    if out.numel() and self_check.passes("add_lora", variant, out.device, agrees):
        return adapters.add_lora(out, x, lora, lora_ids, height)
    return reference.add_lora(out, x, lora, lora_ids)


def _untied_logits(logits: Tensor) -> Tensor:
    """Make up router logits that spread the tokens evenly. Real ones tie, and PyTorch breaks a tie as it likes."""
    num_experts = logits.shape[-1]
    tokens = torch.arange(logits.shape[:-1].numel(), device=logits.device)
    places = (tokens[:, None] + torch.arange(num_experts, device=logits.device)) % num_experts
    return (places / -32).to(logits.dtype).view(logits.shape)


def _with_untied_bias(vectors: ExpertVectors) -> ExpertVectors:
    """Make up a choice bias that lifts one expert far above the rest, and so makes no near tie."""
    if vectors.choice_bias is None:
        return vectors
    is_last = torch.arange(len(vectors.choice_bias), device=vectors.choice_bias.device) == len(vectors.choice_bias) - 1
    return vectors._replace(choice_bias=2 * is_last.float())


def fused_moe(
    x: Tensor,
    logits: Tensor,
    fc_1: Weight,
    fc_2: Weight,
    proj: Weight,
    router: RouterConfig,
    vectors: ExpertVectors = NO_VECTORS,
) -> Tensor:
    if not x.numel():
        return x
    matrices = (fc_1, fc_2, proj)
    num_pairs = x.shape[:-1].numel() * router.top_k
    height = tiles.height_for(x, 2 * num_pairs // logits.shape[-1])  # the busier experts get twice the mean

    def agrees(kernel: Callable[..., Tensor]) -> bool:
        arguments = (x, _untied_logits(logits), *matrices, router, _with_untied_bias(vectors))
        return self_check.agree(kernel(*arguments), reference.fused_moe(*arguments))

    kernels: dict[str, Callable[..., Tensor]] = {}  # in order of preference
    if mixture.suits_grouped_mm(x, logits, matrices, vectors):
        kernels["grouped_moe"] = mixture.grouped_moe
    kernels["fused_moe"] = partial(mixture.fused_moe, height=height)
    variant = (self_check.variant_of((logits, *matrices, *vectors)), router, height)
    for name, kernel in kernels.items():
        if self_check.passes(name, variant, x.device, partial(agrees, kernel)):
            return kernel(x, logits, *matrices, router, vectors)
    return reference.fused_moe(x, logits, *matrices, router, vectors)
