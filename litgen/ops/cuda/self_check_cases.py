"""Made-up steps on which to check the kernels that use the cache, since a first real one may be a single token."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from litgen.ops import reference
from litgen.ops.batch import (
    PAGE_SIZE,
    AttentionSpec,
    ForwardBatch,
    GatedDeltaSpec,
    build_metadata,
    page_pool,
    state_pool,
)
from litgen.ops.cuda.paged import attention
from litgen.ops.cuda.recurrent import gated_delta_rule
from litgen.ops.cuda.self_check import agree

_PAGE_TABLE = np.array([2, 0, 3, 1], np.int32)
_NUM_CACHED = 3 * PAGE_SIZE - 2  # the new tokens cross into another page
_NUM_NEW = 4


def _seeded_randn(device: torch.device) -> Callable[..., Tensor]:
    generator = torch.Generator().manual_seed(0)  # the user's random stream is left alone
    return lambda *shape: torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)


def _batch(device: torch.device, num_cache_groups: int) -> ForwardBatch:
    """Make a step of one sequence, which reads recurrent state 0 and writes state 1."""
    states = [(_NUM_NEW, 0, -1), *[(0, -1, -1)] * (_NUM_NEW - 2), (0, -1, 1)]
    page_tables = _PAGE_TABLE[:, None].repeat(num_cache_groups, 1)
    positions = range(_NUM_CACHED, _NUM_CACHED + _NUM_NEW)
    return ForwardBatch.on(device, build_metadata(positions, [0] * _NUM_NEW, page_tables, states=states))


def recurrence_agrees(weights: Sequence[Tensor], spec: GatedDeltaSpec) -> bool:
    """Compare the gated delta rule's output, and the state that it writes, with the reference's."""
    device = weights[0].device
    dtype = weights[0].dtype

    def run(operation: Callable[..., Tensor]) -> list[Tensor]:
        randn = _seeded_randn(device)
        windows, states = (tensor.copy_(randn(*tensor.shape)) for tensor in state_pool(2, spec, device))
        inputs = [
            randn(_NUM_NEW, width).to(dtype) for width in (spec.channels, spec.num_value_heads, spec.num_value_heads)
        ]
        out = operation(inputs, weights, _batch(device, 1), (windows, states), spec)
        return [out, windows[1].flatten().to(dtype), states[1].flatten().to(dtype)]

    return all(map(agree, run(gated_delta_rule), run(reference.gated_delta_rule)))


def attention_agrees(
    real_qkv: Tensor, real_batch: ForwardBatch, spec: AttentionSpec, *, head_size: int, num_splits: int
) -> bool:
    """Compare attention with the reference, on random values that take the same kernel as the real step."""
    device = real_qkv.device
    randn = _seeded_randn(device)
    batch = _batch(device, real_batch.metadata.page_tables.shape[1])
    angles = randn(_NUM_NEW, real_batch.cos.shape[1])
    batch.set_rotary([angles.cos(), angles.sin()])
    pool = page_pool(len(_PAGE_TABLE), spec.num_kv_heads, head_size, real_qkv.dtype, device)
    keys, values = (tensor.copy_(randn(*tensor.shape)) for tensor in pool)
    qkv = randn(_NUM_NEW, spec.num_heads + 2 * spec.num_kv_heads, head_size)

    key_divisor = spec.scale * head_size**0.5  # for scores of the usual size, which rounding does not upset
    keys /= key_divisor
    qkv[:, spec.num_heads : -spec.num_kv_heads] /= key_divisor
    qkv = qkv.flatten(1).to(real_qkv.dtype)
    found = attention(qkv, batch, (keys, values), spec, min(num_splits, 2))
    return agree(found, reference.attention(qkv, batch, (keys, values), spec))
