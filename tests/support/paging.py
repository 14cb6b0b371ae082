"""Inputs for attention kernels: scattered pages, with NaN in every slot that holds no token."""

from dataclasses import dataclass

import torch

from litgen.ops.batch import (
    PAGE_SIZE,
    AttentionMetadata,
    AttentionSpec,
    ForwardBatch,
    GatedDeltaSpec,
    build_metadata,
    page_pool,
    pages_for,
    state_pool,
)


@dataclass
class AttentionCase:
    qkv: torch.Tensor
    layout: AttentionMetadata
    angles: torch.Tensor
    pool: tuple
    heads: AttentionSpec

    def run(self, attention, dtype=torch.float32, device="cpu"):
        """The output, and the pool afterwards."""
        pool = tuple(tensor.to(device, dtype, copy=True) for tensor in self.pool)
        batch = ForwardBatch.on(torch.device(device), self.layout)
        batch.cos = self.angles.cos().to(device)
        batch.sin = self.angles.sin().to(device)
        out = attention(self.qkv.to(device, dtype), batch, pool, self.heads)
        return out.float().cpu(), [tensor.float().cpu() for tensor in pool]


def attention_case(heads, kv_heads, size, pairs, spans, window=0, sloped=False):
    """`spans` gives each sequence's cached and new tokens. One row of padding comes last."""
    columns = max(pages_for(cached + new) for cached, new in spans)
    table = torch.randperm(len(spans) * columns).view(len(spans), columns)
    keys, values = (t.fill_(torch.nan) for t in page_pool(table.numel(), kv_heads, size, torch.float32, table.device))
    positions = []
    sequences = []
    for sequence, (cached, new) in enumerate(spans):
        old = torch.arange(cached)
        if window:  # pages behind the window have been given away
            old = old[old // PAGE_SIZE >= (cached - window + 1) // PAGE_SIZE]
        pages = table[sequence, old // PAGE_SIZE]
        places = old % PAGE_SIZE
        keys[pages, :, :, places], values[pages, :, places] = (
            torch.randn(2, len(old), kv_heads, size).bfloat16().float()
        )
        positions += range(cached, cached + new)
        sequences += [sequence * columns] * new
    pages = torch.stack([table.flatten() * 0, table.flatten()], 1).int().numpy()
    layout = build_metadata([*positions, -1], [*sequences, 0], pages)
    spec = AttentionSpec(
        heads, kv_heads, 0.17, window, tuple(0.5**head for head in range(heads)) if sloped else (), cache_group=1
    )
    qkv = torch.randn(len(positions) + 1, (heads + 2 * kv_heads) * size).bfloat16().float()
    return AttentionCase(qkv, layout, torch.rand(len(qkv), pairs) * 6, (keys, values), spec)


def assert_nan_is_causal(attend):
    """A key or value that is NaN reaches its own token and the later ones, and changes no bit of the earlier ones."""
    case = attention_case(1, 1, 8, 0, [(0, 36)])
    clean_qkv = case.qkv
    clean = attend(case)
    for row, column in [(0, 8), (1, 16), (32, 8), (32, 16)]:
        case.qkv = clean_qkv.clone()
        case.qkv[row, column] = torch.nan
        out = attend(case)
        assert torch.equal(out[:row], clean[:row])
        assert out[row:36].isnan().any(-1).all()


def recurrence_case(gated_delta_rule, dtype=torch.float32, device="cpu"):
    """The output and the pool, for a fresh sequence, one that goes on and one with a hole that writes a snapshot."""
    shape = GatedDeltaSpec(2, 4, 12, 40, 3)
    generator = torch.Generator().manual_seed(0)

    def noise(*size):
        return torch.randn(size, generator=generator).bfloat16().to(device, dtype)

    positions = [0, 1, 7, 30, 31, -1, 32, 33, -1]
    states = [(2, -1, -1), (0, -1, 0), (1, 1, 1), (5, 2, -1), (0, -1, 4), *[(0, -1, -1)] * 2, (0, -1, 3), (0, -1, -1)]
    batch = ForwardBatch.on(
        torch.device(device), build_metadata(positions, [0, 0, 1, 2, 2, 2, 2, 2, 0], [[0]], states=states)
    )
    pool = tuple(tensor.fill_(torch.nan) for tensor in state_pool(6, shape, torch.device(device)))
    for tensor in pool:
        tensor[1:3] = noise(2, *tensor.shape[1:])
    inputs = [noise(9, size) for size in (shape.channels, 4, 4)]
    return gated_delta_rule(inputs, [noise(3, shape.channels), noise(4) - 2, noise(4)], batch, pool, shape), *pool
