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
from litgen.ops.backend import WideNormSpec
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

    def first_matrix(self) -> Tensor:
        """Return a tensor with the device and dtype of the layer's matrices. Its vectors may be more precise."""
        return next(
            weight for weight in self.parameters() if weight.dim() > 1 or not weight.numel()
        )  # or `Packed.like`

    def build_kv_cache(self, num_pages: int) -> KVCache:
        """Allocate an empty cache beside the layer's weights."""
        weight = self.first_matrix()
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
        self.head_size = config.head_size_of(block_index)
        self.eps = config.norm_eps
        self.offset = config.norm_offset
        self.norm_values = config.norm_v
        self.query_scale = (config.query_scale_beta, config.query_scale_period) if config.query_scale_beta else None
        self.norm_q: ParameterHolder | None = None
        self.norm_k: ParameterHolder | None = None
        self._build_inputs(config, block_index)
        width = config.n_head * self.head_size
        self.sinks = ParameterHolder(config.n_head, fill=0) if config.attention_sinks else None
        self.gate = Linear(config.n_embd, width, bias=config.bias) if config.attention_gate else None
        self.proj = Linear(width, config.n_embd, bias=config.proj_bias)

    def _build_inputs(self, config: Config, block_index: int) -> None:
        self.qkv = Linear(config.n_embd, sum(config.qkv_rows_of(block_index)), bias=config.bias or config.attn_bias)
        if config.norm_qk:
            self.norm_q = ParameterHolder(self.head_size, fill=1 - config.norm_offset)
            self.norm_k = ParameterHolder(self.head_size, fill=1 - config.norm_offset)

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        weight = self.first_matrix()
        heads = self.heads._replace(cache_dtype=self.kv_cache_spec.dtype(weight.device, weight.dtype))
        qkv = self._project(x, batch)
        if self.query_scale is not None:
            qkv = ops.scale_queries(qkv, batch, heads.num_heads * self.head_size, *self.query_scale)
        if heads.window and batch.local is not None:
            batch = batch.local  # sliding blocks have rotary tables of their own
        sinks = None if self.sinks is None else self.sinks.weight
        out = ops.attention(qkv, batch, self._cache_buffers(batch), heads, sinks)  # rotates, caches and attends
        if self.gate is not None:
            out = ops.activate(self.gate(x), "sigmoid", out)
        return self.proj(out)

    def _project(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        """Return all queries, then all keys, then all values."""
        return self._norm_heads(self.qkv(x), self.heads.num_kv_heads)

    def _norm_heads(self, qkv: Tensor, num_kv_heads: int) -> Tensor:
        if self.norm_q is None or self.norm_k is None:
            return qkv
        weights = (self.norm_q.weight, self.norm_k.weight)
        return ops.qk_norm(qkv, *weights, self.heads.num_heads, num_kv_heads, self.eps, self.offset, self.norm_values)

    @property
    def kv_cache_spec(self) -> FullAttentionSpec:
        if self.heads.cache_group == SlidingWindowSpec.page_table_column:
            return SlidingWindowSpec(self.heads.num_kv_heads, self.head_size, self.heads.window)
        return FullAttentionSpec(self.heads.num_kv_heads, self.head_size)

    def shard(self, tp: TPGroup) -> ShardSpecs:
        whole = self.heads
        query_heads, kv_heads = tp.heads(whole.num_heads, whole.num_kv_heads)
        query_rows = expand_indices(query_heads, self.head_size)
        specs = self._shard_inputs(tp, query_rows, kv_heads)
        specs["sinks.weight"] = ShardSpec(rows=expand_indices(query_heads, 1))
        slopes = whole.slopes[query_heads.start : query_heads.stop]
        self.heads = whole._replace(num_heads=len(query_heads), num_kv_heads=len(kv_heads), slopes=slopes)
        return specs | tp.colwise("gate", query_rows) | tp.rowwise("proj", query_rows)

    def _shard_inputs(self, tp: TPGroup, query_rows: np.ndarray, kv_heads: range) -> ShardSpecs:
        """Split what `_build_inputs` made. `self.heads` is still the whole layer's."""
        key_rows = expand_indices(kv_heads, self.head_size, start=self.heads.num_heads * self.head_size)
        value_rows = key_rows + self.heads.num_kv_heads * self.head_size
        return tp.colwise("qkv", np.concatenate([query_rows, key_rows, value_rows]))


class WideNormAttention(Attention):
    """Norms all of a token's queries together, and all its keys, as in MiniMax M2."""

    norm_q: ParameterHolder
    norm_k: ParameterHolder

    def _build_inputs(self, config: Config, block_index: int) -> None:
        super()._build_inputs(config, block_index)
        query_width, key_width, _ = config.qkv_rows_of(block_index)
        self.norm_q = ParameterHolder(query_width, fill=1)
        self.norm_k = ParameterHolder(key_width, fill=1)
        self.norm_spec = WideNormSpec(config.norm_eps, query_width, key_width)

    def _project(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        return ops.wide_qk_norm(self.qkv(x), self.norm_q.weight, self.norm_k.weight, self.norm_spec)

    def _shard_inputs(self, tp: TPGroup, query_rows: np.ndarray, kv_heads: range) -> ShardSpecs:
        shares = [
            TPGroup(rank, tp.ranks).heads(self.heads.num_heads, self.heads.num_kv_heads) for rank in range(tp.ranks)
        ]
        num_holders = sum(held == kv_heads for _, held in shares)  # each of which adds these keys' squares
        self.norm_spec = self.norm_spec._replace(k_divisor=self.norm_spec.k_divisor * num_holders, group=tp.group)
        specs = super()._shard_inputs(tp, query_rows, kv_heads)
        specs["norm_q.weight"] = ShardSpec(rows=query_rows)
        specs["norm_k.weight"] = ShardSpec(rows=expand_indices(kv_heads, self.head_size))
        return specs


def _attention_spec(config: Config, block_index: int) -> AttentionSpec:
    scale = 1 / math.sqrt(config.attention_scores_scalar or config.head_size_of(block_index))
    if config.scale_attention_by_layer:
        scale /= block_index + 1
    spec = AttentionSpec(config.n_head, config.kv_heads_of(block_index), scale)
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
