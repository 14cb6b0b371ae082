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
from litgen.ops.cuda.trust import agree

_PAGES = np.array([2, 0, 3, 1], np.int32)
_CACHED = 3 * PAGE_SIZE - 2  # the new tokens cross into another page
_NEW = 4


def _noise_on(device: torch.device) -> Callable[..., Tensor]:
    generator = torch.Generator().manual_seed(0)  # the user's random stream is left alone
    return lambda *shape: torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(device)


def _batch(device: torch.device, groups: int) -> ForwardBatch:
    states = [(_NEW, 0, -1), *[(0, -1, -1)] * (_NEW - 2), (0, -1, 1)]
    pages = _PAGES[:, None].repeat(groups, 1)
    return ForwardBatch.on(device, build_metadata(range(_CACHED, _CACHED + _NEW), [0] * _NEW, pages, states=states))


def recurrence_agrees(weights: Sequence[Tensor], shape: GatedDeltaSpec) -> bool:
    device, results = weights[0].device, []
    for operation in (gated_delta_rule, reference.gated_delta_rule):
        noise = _noise_on(device)
        windows, states = (t.copy_(noise(*t.shape)) for t in state_pool(2, shape, device))
        inputs = [noise(_NEW, size).to(weights[0].dtype) for size in (shape.channels, *[shape.value_heads] * 2)]
        out = operation(inputs, weights, _batch(device, 1), (windows, states), shape)
        results.append([out, *(tensor[1].flatten().to(out.dtype) for tensor in (windows, states))])
    return all(map(agree, *results))


def attention_agrees(real: Tensor, real_batch: ForwardBatch, size: int, heads: AttentionSpec, splits: int) -> bool:
    noise, batch = _noise_on(real.device), _batch(real.device, real_batch.metadata.page_tables.shape[1])
    angles = noise(_NEW, real_batch.cos.shape[1])
    batch.cos, batch.sin = angles.cos(), angles.sin()
    keys, values = (t.copy_(noise(*t.shape)) for t in page_pool(len(_PAGES), heads.keys, size, real.dtype, real.device))
    keys /= heads.scale * size**0.5  # scores of the usual size, which rounding does not upset
    qkv = noise(_NEW, heads.queries + 2 * heads.keys, size)
    qkv[:, heads.queries : -heads.keys] /= heads.scale * size**0.5
    qkv = qkv.flatten(1).to(real.dtype)
    found = attention(qkv, batch, (keys, values), heads, min(splits, 2))
    return agree(found, reference.attention(qkv, batch, (keys, values), heads))
