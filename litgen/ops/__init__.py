"""The few operations that a model is made of. Each goes to a tuned kernel if one applies, else to the reference."""

import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import cast

import torch
from torch import Tensor, nn

from litgen.ops import guard, quantized_kv, reference, upcast_linear
from litgen.ops.backend import (
    NO_VECTORS,
    Backend,
    CachePool,
    ExpertVectors,
    Gate,
    ProcessGroup,
    Projection,
    RouterConfig,
    Runner,
    SamplingMetadata,
    WideNormSpec,
)
from litgen.ops.batch import AttentionSpec, Forward, ForwardBatch, GatedDeltaSpec, LatentSpec, MaxBatchShape
from litgen.ops.forking import kernel_setup_lock
from litgen.ops.guard import NotRecordableError as NotRecordableError
from litgen.ops.lora import StackedLoRA
from litgen.ops.modes import runs_under_a_mode
from litgen.ops.packed import Weight, like

_PLAIN_TENSORS = {Tensor, nn.Parameter}  # a subclass may do anything


def _import_cpu() -> Backend:
    from litgen.ops import cpu

    return cpu


def _import_cuda() -> Backend:
    from litgen.ops import cuda

    return cuda


# By device type. They are imported on first use, since Numba and Triton take a while.
_TUNED_BACKENDS: dict[str, Callable[[], Backend]] = {"cpu": _import_cpu, "cuda": _import_cuda}


@cache
def _tuned_backend(device_type: str) -> Backend:
    try:
        with kernel_setup_lock, guard.unchecked():
            return _TUNED_BACKENDS[device_type]()
    except ImportError as error:
        message = f"The {device_type} kernels cannot be loaded ({error}), so slower PyTorch ones run."
        warnings.warn(message, stacklevel=2)
        return reference


def _is_traced() -> bool:
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def _backend_for(activations: Sequence[Tensor], weights: Sequence[Tensor]) -> Backend:
    tensors = [*activations, *weights]
    device = tensors[0].device
    if device.type not in _TUNED_BACKENDS:
        return reference
    if not all(type(tensor) in _PLAIN_TENSORS and tensor.device == device for tensor in tensors):
        return reference
    if runs_under_a_mode(tensors):
        return reference
    tuned = _tuned_backend(device.type)
    return tuned if tuned.supports(activations, weights) else reference


def get_backend(activations: Sequence[Tensor | None], weights: Sequence[Tensor | None] = ()) -> Backend:
    """Choose the backend for these tensors. Only the reference can be differentiated, traced or seen by a mode."""
    if torch.is_grad_enabled() or _is_traced():
        return reference
    chosen = _backend_for([x for x in activations if x is not None], [w for w in weights if w is not None])
    if guard.trusts_backends():
        return cast(Backend, guard.UncheckedBackend(chosen))
    return chosen


def make_runner(forward: Forward, weights: Sequence[Tensor], example: Tensor, max_shape: MaxBatchShape) -> Runner:
    """Prepare to run `forward` again and again.

    Args:
        forward: A stage's step.
        weights: The parameters that it reads, which decide the backend.
        example: One row of its input, on the weights' device.
        max_shape: The largest step that the runner will be given.

    Raises:
        NotRecordableError: `forward` does more than call `ops` and take views. On the CPU this function raises it,
            and nothing has run. On a GPU a call of the runner does, and may have written part of its step to the cache.
    """
    return get_backend((), weights).make_runner(forward, example, max_shape)


def replays_in_place(weights: Sequence[Tensor]) -> bool:
    """Say whether a step with these weights can be recorded with no stream or thread of its own."""
    return weights[0].is_cpu and get_backend((), weights) is not reference


def embedding(table: Weight, ids: Tensor) -> Tensor:
    """Look up rows of a table. A negative id is padding, and takes the first row."""
    return get_backend((), (like(table),)).embedding(table, ids)


def gather_rows(x: Tensor, batch: ForwardBatch) -> Tensor:
    """Select the rows that need logits. The rest of the step must work on these alone."""
    return get_backend((x,)).gather_rows(x, batch)


def _needs_upcast(x: Tensor, weight: Weight) -> bool:
    """Say whether autograd would keep a float32 copy of a large 16-bit matrix."""
    if type(weight) not in _PLAIN_TENSORS or _is_traced() or torch.is_autocast_enabled("cpu"):
        return False
    is_narrower = x.is_cpu and x.dtype.itemsize == 4 and weight.dtype.itemsize == 2
    return is_narrower and weight.shape.numel() >= upcast_linear.FEWEST_WEIGHTS


def float32_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Compute `x @ weight.T` in float32 for a 16-bit matrix, rounding neither side nor the result."""
    return get_backend((x,), (weight,)).float32_linear(x, weight)


def linear(x: Tensor, weight: Weight, bias: Tensor | None = None) -> Tensor:
    """Compute `x @ weight.T + bias`, where the weight may be quantised."""
    if torch.is_grad_enabled() and _needs_upcast(x, weight):
        out = upcast_linear.UpcastLinear.apply(x, weight, float32_linear)
        return out if bias is None else out + bias
    return get_backend((x,), (like(weight), bias)).linear(x, weight, bias)


def _project(x: Tensor, projection: Projection) -> Tensor:
    out = linear(x, projection.weight, projection.bias)
    if projection.lora is None:
        return out
    return add_lora(out, x, projection.lora, projection.lora_ids)


def fused_linear(x: Tensor, projection: Projection, gate: Gate | None = None) -> Tensor:
    """Apply a linear layer with its LoRA update, and multiply by the gate if there is one.

    A backend may do this in fewer kernels than the separate ops take.
    """
    weights = [like(projection.weight), projection.bias]
    if gate is not None:
        weights += [like(gate.projection.weight), gate.projection.bias]
    out = get_backend((x,), weights).fused_linear(x, projection, gate)
    if out is not None:
        return out
    if gate is None:
        return _project(x, projection)
    return activate(_project(x, gate.projection), gate.activation, _project(x, projection))


def add(x: Tensor, y: Tensor) -> Tensor:
    """Compute `x + y`."""
    return get_backend((x, y)).add(x, y)


def scale(x: Tensor, factor: Tensor | float) -> Tensor:
    """Multiply by a number, by a weight of shape `(1,)`, or by a `(..., 1)` tensor with a factor for each row."""
    if not isinstance(factor, Tensor):
        return get_backend((x,)).scale(x, factor)
    if factor.dim() == 1:
        return get_backend((x,), (factor,)).scale(x, factor)
    return get_backend((x, factor)).scale(x, factor)


def concat(pieces: Sequence[Tensor]) -> Tensor:
    """Join tensors along their last dimension. This op alone takes slices of columns, so it also makes one whole."""
    return get_backend(pieces).concat(pieces)


def norm(x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centre: bool, offset: float) -> Tensor:
    """Apply LayerNorm if `centre`, else RMSNorm, in at least float32. `offset` is added to the weight."""
    return get_backend((x,), (weight, bias)).norm(x, weight, bias, eps, centre, offset)


def add_norm(
    x: Tensor, residual: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centre: bool, offset: float
) -> tuple[Tensor, Tensor]:
    """Return the norm of `x + residual`, and that sum. One kernel gives the same bits as `add` and then `norm`."""
    return get_backend((x, residual), (weight, bias)).add_norm(x, residual, weight, bias, eps, centre, offset)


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
    """Apply RMSNorm to each query head and each key head of a fused QKV row.

    The heads after them are copied, or with `norm_values` normed with no weight.
    """
    backend = get_backend((x,), (q_weight, k_weight))
    return backend.qk_norm(x, q_weight, k_weight, num_q_heads, num_k_heads, eps, offset, norm_values)


def wide_qk_norm(x: Tensor, q_weight: Tensor, k_weight: Tensor, spec: WideNormSpec) -> Tensor:
    """Apply one RMSNorm to all the queries of a fused QKV row, and one to all its keys. The values are copied."""
    return get_backend((x,), (q_weight, k_weight)).wide_qk_norm(x, q_weight, k_weight, spec)


def scale_queries(qkv: Tensor, batch: ForwardBatch, width: int, beta: float, period: int) -> Tensor:
    """Multiply each row's first `width` values by `1 + beta * log(1 + position // period)`."""
    return get_backend((qkv,)).scale_queries(qkv, batch, width, beta, period)


def activate(x: Tensor, kind: str, times: Tensor | None = None) -> Tensor:
    """Apply the activation that `kind` names in `reference.ACTIVATIONS`, and multiply by `times` if it is given."""
    return get_backend((x, times)).activate(x, kind, times)


def softcap(x: Tensor, cap: float) -> Tensor:
    """Compute `cap * tanh(x / cap)`."""
    return get_backend((x,)).softcap(x, cap)


def attention(
    qkv: Tensor, batch: ForwardBatch, pool: CachePool | None, spec: AttentionSpec, sinks: Tensor | None = None
) -> Tensor:
    """Rotate queries and keys, write keys and values to the pool, and attend causally. Padding gives zeros.

    `sinks` has a score for each query head, which joins the softmax and has no value.
    """
    plain_buffers = () if pool is None or quantized_kv.is_quantized(pool) else pool  # their dtype must suit the kernels
    return get_backend((qkv, *plain_buffers), (sinks,)).attention(qkv, batch, pool, spec, sinks)


def latent_attention(
    inputs: Sequence[Tensor], up: Projection, batch: ForwardBatch, pool: CachePool | None, spec: LatentSpec
) -> Tensor:
    """Attend causally to keys and values that are projected up from cached latents. Padding gives zeros.

    Args:
        inputs: The queries, each a plain part and then a rotary one; the rotary key that all heads share; the latent.
        up: Makes each head's plain key and then its value from a latent. It is not quantised, and has no bias.
        batch: Where the tokens stand.
        pool: The rotated keys and the latents, or `None` to start every sequence afresh.
        spec: The layer's settings.
    """
    return get_backend((*inputs, *(pool or ())), (like(up.weight),)).latent_attention(inputs, up, batch, pool, spec)


def gated_delta_rule(
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    batch: ForwardBatch,
    pool: CachePool | None,
    spec: GatedDeltaSpec,
) -> Tensor:
    """Apply a causal convolution with SiLU, then the gated delta rule. Padding gives zeros.

    Args:
        inputs: The outputs of `in_proj_qkv`, `in_proj_a` and `in_proj_b`.
        weights: The convolution's weight, `A_log` and `dt_bias`.
        batch: Says which state each sequence reads and writes.
        pool: The states, or `None` to start every sequence afresh.
        spec: The layer's shape.
    """
    return get_backend(inputs, weights).gated_delta_rule(inputs, weights, batch, pool, spec)


def fused_moe(
    x: Tensor, logits: Tensor, matrices: Sequence[Weight], router: RouterConfig, vectors: ExpertVectors = NO_VECTORS
) -> Tensor:
    """Sum the gated MLPs that each token's router logits choose. Each matrix stacks the experts' rows."""
    fc_1, fc_2, proj = matrices
    weights = [*map(like, matrices), *vectors._replace(choice_bias=None)]  # which is float32 in any model
    activations = (x,) if logits.dtype == torch.float32 else (x, logits)  # and so may the logits be
    return get_backend(activations, weights).fused_moe(x, logits, fc_1, fc_2, proj, router, vectors)


def add_lora(out: Tensor, x: Tensor, lora: StackedLoRA, lora_ids: Tensor | None) -> Tensor:
    """Add each row's LoRA update to a layer's output, which may be changed. With no ids, every row has adapter 1."""
    activations = (out,) if lora.is_embedding else (out, x)  # an embedding's `x` is token ids
    return get_backend(activations).add_lora(out, x, lora, lora_ids)


def where_lora(out: Tensor, other: Tensor, lora_ids: Tensor, lora_id: int) -> Tensor:
    """Take `other` in the rows of one adapter, and `out`, which may be changed, in the rest."""
    return get_backend((out, other)).where_lora(out, other, lora_ids, lora_id)


def all_reduce(x: Tensor, group: ProcessGroup) -> Tensor:
    """Sum `x` over a process group's ranks, in place."""
    return get_backend((x,)).all_reduce(x, group)


def sample(logits: Tensor, sampling: Sequence[SamplingMetadata]) -> Tensor:
    """Pick a token for each row, or -1 where the logits are not numbers.

    After the temperature, top-k, top-p and min-p each drop candidates in turn, keeping ties. The token is where
    `uniform` falls in the survivors' cumulative distribution, in order of id.
    """
    return get_backend((logits,)).sample(logits, sampling)


def with_rotary(batch: ForwardBatch, tables: Sequence[Tensor]) -> ForwardBatch:
    """Give a batch its tokens' rows of the rotary tables."""
    batch.set_rotary([embedding(table, batch.device_metadata.rope_indices) for table in tables])
    return batch
