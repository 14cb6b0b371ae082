"""The half of a block that mixes in earlier tokens: attention, or a recurrence."""

import math
from typing import ClassVar

import numpy as np
from torch import Tensor, nn

from litgen import ops
from litgen.model.config import Config
from litgen.model.kv_cache import FullAttentionSpec, KVCache, KVCacheSpec, RecurrentStateSpec, SlidingWindowSpec
from litgen.model.modules import Linear, ParameterHolder
from litgen.model.tensor_parallel import ShardSpec, ShardSpecs, TPGroup, expand_indices
from litgen.model.weights import Role
from litgen.ops.batch import AttentionSpec, ForwardBatch


def alibi_slopes(num_heads: int) -> tuple[float, ...]:
    """Return each head's ALiBi slope.

    They are a geometric series for the largest power of two, and every other term of the next one's for the rest.
    """
    power_of_two = 1 << (num_heads.bit_length() - 1)
    steps: list[float] = list(range(1, power_of_two + 1))
    steps += [index + 0.5 for index in range(num_heads - power_of_two)]
    return tuple(2 ** (-8 * step / power_of_two) for step in steps)


class Mixer(nn.Module):
    """A layer that keeps a cache between tokens. A block calls it as `mixer(x, batch)`."""

    def __init__(self) -> None:
        super().__init__()
        self.kv_cache: KVCache | None = None

    @property
    def kv_cache_spec(self) -> KVCacheSpec:
        """What this layer keeps."""
        raise NotImplementedError

    def build_kv_cache(self, num_pages: int) -> KVCache:
        """Allocate an empty cache beside the layer's weights."""
        weight = next(self.parameters())
        return self.kv_cache_spec.allocate(num_pages, weight.device, weight.dtype)

    def shard(self, tp: TPGroup) -> ShardSpecs:
        """Keep one tensor-parallel rank's heads, and return the part of each weight that they take."""
        raise NotImplementedError

    def _cache_buffers(self, batch: ForwardBatch) -> tuple[Tensor, Tensor] | None:
        if not batch.use_cache or self.kv_cache is None:
            return None
        return self.kv_cache.k, self.kv_cache.v


class Attention(Mixer):
    """Causal grouped-query attention, over all earlier tokens or a sliding window of them."""

    weight_roles: ClassVar = {"proj": Role.ATTENTION_OUTPUT}

    def __init__(self, config: Config, block_index: int) -> None:
        super().__init__()
        self.heads = _attention_spec(config, block_index)
        self.head_size = config.head_size
        self.eps = config.norm_eps
        self.offset = config.norm_offset
        width = config.n_head * config.head_size
        self.qkv = Linear(config.n_embd, sum(config.qkv_rows), bias=config.bias or config.attn_bias)
        self.norm_q: ParameterHolder | None = None
        self.norm_k: ParameterHolder | None = None
        if config.norm_qk:
            self.norm_q = ParameterHolder(config.head_size, fill=1 - config.norm_offset)
            self.norm_k = ParameterHolder(config.head_size, fill=1 - config.norm_offset)
        self.gate = Linear(config.n_embd, width, bias=config.bias) if config.attention_gate else None
        self.proj = Linear(width, config.n_embd, bias=config.proj_bias)

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        weight = next(self.parameters())
        heads = self.heads._replace(cache_dtype=self.kv_cache_spec.dtype(weight.device, weight.dtype))
        qkv = self.qkv(x)  # all queries, then all keys, then all values
        if self.norm_q is not None and self.norm_k is not None:
            weights = (self.norm_q.weight, self.norm_k.weight)
            qkv = ops.qk_norm(qkv, *weights, heads.num_heads, heads.num_kv_heads, self.eps, self.offset)
        if heads.window and batch.local is not None:
            batch = batch.local  # sliding blocks have rotary tables of their own
        out = ops.attention(qkv, batch, self._cache_buffers(batch), heads)  # rotates, caches and attends
        if self.gate is not None:
            out = ops.activate(self.gate(x), "sigmoid", out)
        return self.proj(out)

    @property
    def kv_cache_spec(self) -> KVCacheSpec:
        if self.heads.cache_group == SlidingWindowSpec.page_table_column:
            return SlidingWindowSpec(self.heads.num_kv_heads, self.head_size, self.heads.window)
        return FullAttentionSpec(self.heads.num_kv_heads, self.head_size)

    def shard(self, tp: TPGroup) -> ShardSpecs:
        whole = self.heads
        query_heads, kv_heads = tp.heads(whole.num_heads, whole.num_kv_heads)
        slopes = whole.slopes[query_heads.start : query_heads.stop]
        self.heads = whole._replace(num_heads=len(query_heads), num_kv_heads=len(kv_heads), slopes=slopes)
        query_rows = expand_indices(query_heads, self.head_size)
        key_rows = expand_indices(kv_heads, self.head_size, start=whole.num_heads * self.head_size)
        value_rows = key_rows + whole.num_kv_heads * self.head_size
        qkv_rows = np.concatenate([query_rows, key_rows, value_rows])
        return tp.colwise("qkv", qkv_rows) | tp.colwise("gate", query_rows) | tp.rowwise("proj", query_rows)


def _attention_spec(config: Config, block_index: int) -> AttentionSpec:
    scale = 1 / math.sqrt(config.attention_scores_scalar or config.head_size)
    if config.scale_attention_by_layer:
        scale /= block_index + 1
    spec = AttentionSpec(config.n_head, config.n_query_groups, scale)
    if config.alibi:
        spec = spec._replace(slopes=alibi_slopes(config.n_head))
    if window := config.window_of(block_index):
        spec = spec._replace(window=window, cache_group=SlidingWindowSpec.page_table_column)
    return spec


class DeltaNet(Mixer):
    """Gated DeltaNet: each head keeps a matrix from keys to values, which every token decays and corrects."""

    weight_roles: ClassVar = dict.fromkeys(("conv", "in_proj_a", "in_proj_b"), Role.RECURRENT_GATE)

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.shape = config.recurrence
        self.eps = config.norm_eps
        num_heads = self.shape.num_value_heads
        width = num_heads * self.shape.value_size
        self.in_proj_qkv = Linear(config.n_embd, self.shape.channels, bias=False)
        self.conv = ParameterHolder(self.shape.conv_kernel_size, self.shape.channels)
        self.in_proj_a = Linear(config.n_embd, num_heads, bias=False)  # how fast the state decays
        self.in_proj_b = Linear(config.n_embd, num_heads, bias=False)  # how far a token corrects it
        self.A_log = ParameterHolder(num_heads, fill=0)
        self.dt_bias = ParameterHolder(num_heads, fill=0)
        self.norm = ParameterHolder(self.shape.value_size, fill=1)
        self.in_proj_z = Linear(config.n_embd, width, bias=False)  # the output's gate
        self.out_proj = Linear(width, config.n_embd, bias=False)

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        inputs = (self.in_proj_qkv(x), self.in_proj_a(x), self.in_proj_b(x))
        gate = self.in_proj_z(x)
        weights = (self.conv.weight, self.A_log.weight, self.dt_bias.weight)
        out = ops.gated_delta_rule(inputs, weights, batch, self._cache_buffers(batch), self.shape)
        # An RMS norm of each head: to `qk_norm` they are all queries, and there are no keys.
        out = ops.qk_norm(out, self.norm.weight, self.norm.weight, self.shape.num_value_heads, 0, self.eps, 0.0)
        return self.out_proj(ops.activate(gate, "silu", out))

    @property
    def kv_cache_spec(self) -> KVCacheSpec:
        return RecurrentStateSpec(self.shape)

    def shard(self, tp: TPGroup) -> ShardSpecs:
        whole = self.shape
        value_heads, key_heads = tp.heads(whole.num_value_heads, whole.num_key_heads)
        self.shape = whole._replace(num_key_heads=len(key_heads), num_value_heads=len(value_heads))
        key_width = whole.num_key_heads * whole.key_size
        keys = expand_indices(key_heads, whole.key_size)
        values = expand_indices(value_heads, whole.value_size)
        channels = np.concatenate([keys, keys + key_width, values + 2 * key_width])  # queries, keys, values
        specs = tp.colwise("in_proj_qkv", channels) | tp.colwise("in_proj_z", values)
        for name in ("in_proj_a", "in_proj_b", "A_log", "dt_bias"):
            specs[f"{name}.weight"] = ShardSpec(rows=expand_indices(value_heads, 1))
        specs["conv.weight"] = ShardSpec(columns=channels)
        return specs | tp.rowwise("out_proj", values)


def build_mixer(config: Config, block_index: int) -> Mixer:
    """Build the kind of mixer that the config gives this block."""
    if config.is_recurrent(block_index):
        return DeltaNet(config)
    return Attention(config, block_index)
