"""A made-up step on which to check attention, since a first real one may be a single token."""

import numpy as np
import torch
from torch import Tensor

from litgen.ops import reference
from litgen.ops.batch import PAGE_SIZE, Batch, Heads, Layout, page_pool
from litgen.ops.cuda.paged import attention
from litgen.ops.cuda.trust import agree

_PAGES = np.array([2, 0, 3, 1], np.int32)
_CACHED = 3 * PAGE_SIZE - 2  # the new tokens cross into another page
_NEW = 4


def attention_agrees(real: Tensor, real_batch: Batch, size: int, heads: Heads, splits: int) -> bool:
    generator = torch.Generator().manual_seed(0)  # the user's random stream is left alone

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").to(real.device)

    positions, zeros = np.arange(_CACHED, _CACHED + _NEW, dtype=np.int32), np.zeros(_NEW, np.int32)
    pages = _PAGES[:, None].repeat(real_batch.layout.pages.shape[1], 1)
    batch, angles = Batch.on(real.device, Layout(positions, zeros, zeros, pages)), noise(_NEW, real_batch.cos.shape[1])
    batch.cos, batch.sin = angles.cos(), angles.sin()
    keys, values = (t.copy_(noise(*t.shape)) for t in page_pool(len(pages), heads.keys, size, real.dtype, real.device))
    keys /= heads.scale * size**0.5  # scores of the usual size, which rounding does not upset
    qkv = noise(_NEW, heads.queries + 2 * heads.keys, size)
    qkv[:, heads.queries : -heads.keys] /= heads.scale * size**0.5
    qkv = qkv.flatten(1).to(real.dtype)
    found = attention(qkv, batch, (keys, values), heads, min(splits, 2))
    return agree(found, reference.attention(qkv, batch, (keys, values), heads))
