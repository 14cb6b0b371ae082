"""The layers of a block. Each is a few calls to `ops`, and nothing else, so that a step can be recorded."""

import math

import torch
from torch import Tensor, nn

from litgen import ops
from litgen.model.config import Config
from litgen.ops.batch import Batch, Heads, page_pool
from litgen.ops.memory import compute_dtype


class Linear(nn.Linear):
    def reset_parameters(self) -> None:
        if not self.weight.is_meta:  # drawing on the meta device imports a second's worth of PyTorch
            super().reset_parameters()

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight, self.bias)


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        if not self.weight.is_meta:
            nn.init.normal_(self.weight, std=0.02)

    def forward(self, ids: Tensor) -> Tensor:
        return ops.lookup(self.weight, ids)


class Norm(nn.Module):
    """Layer norm or RMS norm, as the config says."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.eps, self.centre = config.norm_eps, config.norm_class_name == "LayerNorm"
        self.weight = nn.Parameter(torch.empty(config.n_embd))
        self.bias = nn.Parameter(torch.empty(config.n_embd)) if self.centre else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        if not self.weight.is_meta:
            nn.init.ones_(self.weight)
            if self.bias is not None:
                nn.init.zeros_(self.bias)

    def forward(self, x: Tensor) -> Tensor:
        return ops.norm(x, self.weight, self.bias, self.eps, self.centre)


class KVCache(nn.Module):
    """One block's pool of pages."""

    k: Tensor  # (pages, KV heads, head size, PAGE_SIZE)
    v: Tensor  # (pages, KV heads, PAGE_SIZE, head size)

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        super().__init__()
        self.register_buffer("k", keys, persistent=False)
        self.register_buffer("v", values, persistent=False)


class Attention(nn.Module):
    def __init__(self, config: Config, block_index: int) -> None:
        super().__init__()
        scale = 1 / math.sqrt(config.attention_scores_scalar or config.head_size)
        if config.scale_attention_by_layer:
            scale /= block_index + 1
        self.heads, self.head_size = Heads(config.n_head, config.n_query_groups, scale), config.head_size
        rows = (config.n_head + 2 * config.n_query_groups) * self.head_size  # all queries, then keys, then values
        self.qkv = Linear(config.n_embd, rows, bias=config.bias or config.attn_bias)
        self.proj = Linear(config.n_head * self.head_size, config.n_embd, bias=config.bias)
        self.kv_cache: KVCache | None = None

    def forward(self, x: Tensor, batch: Batch) -> Tensor:
        cache = self.kv_cache if batch.cached else None
        pool = None if cache is None else (cache.k, cache.v)
        return self.proj(ops.attention(self.qkv(x), batch, pool, self.heads))

    def build_kv_cache(self, pages: int) -> KVCache:
        weight = next(self.parameters())
        dtype = compute_dtype(weight.device, weight.dtype)
        return KVCache(*page_pool(pages, self.heads.keys, self.head_size, dtype, weight.device))


class MLP(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.activation = config.activation
        self.fc = Linear(config.n_embd, config.intermediate_size, bias=config.mlp_bias)
        self.proj = Linear(config.intermediate_size, config.n_embd, bias=config.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.proj(ops.activate(self.fc(x), self.activation))


class GatedMLP(nn.Module):
    def __init__(self, config: Config) -> None:
        super().__init__()
        self.activation = config.activation
        self.fc_1 = Linear(config.n_embd, config.intermediate_size, bias=config.mlp_bias)  # the gate
        self.fc_2 = Linear(config.n_embd, config.intermediate_size, bias=config.mlp_bias)
        self.proj = Linear(config.intermediate_size, config.n_embd, bias=config.mlp_bias)

    def forward(self, x: Tensor) -> Tensor:
        return self.proj(ops.activate(self.fc_1(x), self.activation, self.fc_2(x)))


class Block(nn.Module):
    def __init__(self, config: Config, block_index: int) -> None:
        super().__init__()
        self.parallel_residual = config.parallel_residual
        self.norm_1 = Norm(config)
        self.attn = Attention(config, block_index)
        self.norm_2 = None if config.shared_attention_norm else Norm(config)
        self.mlp = GatedMLP(config) if config.mlp_class_name == "LLaMAMLP" else MLP(config)

    def forward(self, x: Tensor, batch: Batch, *, last: bool = False) -> Tensor:
        """`(B, T, n_embd)` in and out. An engine's `last` block finishes only the rows that need logits."""
        normed = self.norm_1(x)
        attended = ops.add(x, self.attn(normed, batch))
        fed = normed if self.norm_2 is None else x if self.parallel_residual else attended
        if last:
            attended, fed = ops.keep(attended, batch), ops.keep(fed, batch)
        return ops.add(attended, self.mlp(fed if self.norm_2 is None else self.norm_2(fed)))
