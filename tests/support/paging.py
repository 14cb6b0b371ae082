"""Inputs for attention kernels: scattered pages, with NaN in every slot that holds no token."""

from dataclasses import dataclass

import numpy as np
import torch

from litgen.ops.batch import PAGE_SIZE, Batch, Heads, Layout, page_pool, pages_for


@dataclass
class AttentionCase:
    qkv: torch.Tensor
    layout: Layout
    angles: torch.Tensor
    pool: tuple
    heads: Heads

    def run(self, attention, dtype=torch.float32, device="cpu"):
        """The output, and the pool afterwards."""
        pool = tuple(tensor.to(device, dtype, copy=True) for tensor in self.pool)
        batch = Batch.on(torch.device(device), self.layout)
        batch.cos, batch.sin = self.angles.cos().to(device), self.angles.sin().to(device)
        out = attention(self.qkv.to(device, dtype), batch, pool, self.heads)
        return out.float().cpu(), [tensor.float().cpu() for tensor in pool]


def attention_case(heads, kv_heads, size, pairs, spans, window=0, sloped=False):
    """`spans` gives each sequence's cached and new tokens. One row of padding comes last."""
    columns = max(pages_for(cached + new) for cached, new in spans)
    table = torch.randperm(len(spans) * columns).view(len(spans), columns)
    keys, values = (t.fill_(torch.nan) for t in page_pool(table.numel(), kv_heads, size, torch.float32, table.device))
    positions, sequences = [], []
    for sequence, (cached, new) in enumerate(spans):
        old = torch.arange(cached)
        if window:  # pages behind the window have been given away
            old = old[old // PAGE_SIZE >= (cached - window + 1) // PAGE_SIZE]
        pages, places = table[sequence, old // PAGE_SIZE], old % PAGE_SIZE
        keys[pages, :, :, places], values[pages, :, places] = (
            torch.randn(2, len(old), kv_heads, size).bfloat16().float()
        )
        positions += range(cached, cached + new)
        sequences += [sequence * columns] * new
    pages = torch.stack([table.flatten() * 0, table.flatten()], 1).int().numpy()
    layout = Layout(np.int32([*positions, -1]), np.int32([*sequences, 0]), np.int32([0]), pages)
    spec = Heads(heads, kv_heads, 0.17, window, tuple(0.5**head for head in range(heads)) if sloped else (), group=1)
    qkv = torch.randn(len(positions) + 1, (heads + 2 * kv_heads) * size).bfloat16().float()
    return AttentionCase(qkv, layout, torch.rand(len(qkv), pairs) * 6, (keys, values), spec)
