"""The part of a block that looks back at earlier tokens: attention, or a recurrence."""

import math
from typing import Any, ClassVar

import numpy as np
from torch import Tensor, nn

from litgen import ops
from litgen.model.config import Config
from litgen.model.kv_cache import FullAttentionSpec, KVCache, KVCacheSpec, RecurrentStateSpec, SlidingWindowSpec
from litgen.model.modules import Linear, Weights, through
from litgen.model.tensor_parallel import ShardSpec, ShardSpecs, TPGroup, expand_indices
from litgen.model.weights import Role
from litgen.ops.batch import AttentionSpec, ForwardBatch
from litgen.ops.memory import compute_dtype


def alibi_slopes(heads: int) -> tuple[float, ...]:
    """A geometric series for the largest power of two, and every other term of the next one's for the rest."""
    even = 1 << heads.bit_length() - 1
    steps = [*range(1, even + 1), *(index + 0.5 for index in range(heads - even))]
    return tuple(2 ** (-8 * step / even) for step in steps)


class Mixer(nn.Module):
    def __init__(self, kind: str) -> None:
        super().__init__()
        self.kind = kind
        self.kv_cache: KVCache | None = None

    @property
    def kv_cache_spec(self) -> KVCacheSpec:
        raise NotImplementedError

    def build_kv_cache(self, num_pages: int) -> KVCache:
        weight = next(self.parameters())
        return self.kv_cache_spec.allocate(num_pages, compute_dtype(weight.device, weight.dtype), weight.device)

    def cut(self, shard: TPGroup) -> ShardSpecs:
        """Keep one rank's heads, and say which parts of the weights those are."""
        raise NotImplementedError

    @property
    def sizes(self) -> dict[str, Any]:
        """The fields of `Config` that a cut changes."""
        raise NotImplementedError

    def _pool(self, batch: ForwardBatch) -> tuple[Tensor, Tensor] | None:
        return (self.kv_cache.k, self.kv_cache.v) if batch.use_cache and self.kv_cache is not None else None


class Attention(Mixer):
    weight_roles: ClassVar = {"proj": Role.ATTENTION_OUTPUT}

    def __init__(self, config: Config, block_index: int) -> None:
        super().__init__(config.block_kinds[block_index])
        scale = 1 / math.sqrt(config.attention_scores_scalar or config.head_size)
        if config.scale_attention_by_layer:
            scale /= block_index + 1
        slides, width = self.kind == "sliding", config.n_head * config.head_size
        window, slopes = slides * (config.sliding_window_size or 0), alibi_slopes(config.n_head) * config.alibi
        self.heads = AttentionSpec(config.n_head, config.n_query_groups, scale, window, slopes, group=int(slides))
        self.head_size, self.eps, self.offset = config.head_size, config.norm_eps, config.norm_offset
        self.qkv = Linear(config.n_embd, sum(config.qkv_rows), bias=config.bias or config.attn_bias)
        self.norm_q, self.norm_k = (
            Weights(config.head_size, fill=1 - config.norm_offset) if config.norm_qk else None for _ in range(2)
        )
        self.gate = Linear(config.n_embd, width, bias=config.bias) if config.attention_gate else None
        self.proj = Linear(width, config.n_embd, bias=config.proj_bias)

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        heads, slots = self.heads, batch.lora_ids()
        qkv = through(self.qkv, x, slots)  # all queries, then all keys, then all values
        if self.norm_q is not None and self.norm_k is not None:
            gains = self.norm_q.weight, self.norm_k.weight
            qkv = ops.qk_norm(qkv, *gains, heads.queries, heads.keys, self.eps, self.offset)
        out = ops.attention(qkv, batch.local or batch if heads.window else batch, self._pool(batch), heads)
        if self.gate is not None:
            out = ops.activate(through(self.gate, x, slots), "sigmoid", out)
        return through(self.proj, out, slots)

    @property
    def kv_cache_spec(self) -> KVCacheSpec:
        if self.heads.window:
            return SlidingWindowSpec(self.heads.keys, self.head_size, self.heads.window)
        return FullAttentionSpec(self.heads.keys, self.head_size)

    def cut(self, shard: TPGroup) -> ShardSpecs:
        whole, size = self.heads, self.head_size
        queries, keys = shard.heads(whole.queries, whole.keys)
        self.heads = whole._replace(
            queries=len(queries), keys=len(keys), slopes=whole.slopes[queries.start : queries.stop]
        )
        own, starts = expand_indices(queries, size), (whole.queries * size, (whole.queries + whole.keys) * size)
        rows = np.concatenate([own, *(expand_indices(keys, size, start) for start in starts)])
        return shard.colwise("qkv", rows) | shard.colwise("gate", own) | shard.rowwise("proj", own)

    @property
    def sizes(self) -> dict[str, Any]:
        return {"n_head": self.heads.queries, "n_query_groups": self.heads.keys}


class DeltaNet(Mixer):
    """Gated DeltaNet: each head keeps a matrix from keys to values, which every token fades and corrects."""

    weight_roles: ClassVar = dict.fromkeys(("conv", "in_proj_a", "in_proj_b"), Role.RECURRENT_GATE)

    def __init__(self, config: Config) -> None:
        super().__init__("recurrent")
        self.shape, self.eps = config.recurrence, config.norm_eps
        heads, width = self.shape.value_heads, self.shape.value_heads * self.shape.value_size
        self.in_proj_qkv = Linear(config.n_embd, self.shape.channels, bias=False)  # queries, keys and values
        self.conv = Weights(self.shape.taps, self.shape.channels)
        self.in_proj_a, self.in_proj_b = (Linear(config.n_embd, heads, bias=False) for _ in range(2))
        self.A_log, self.dt_bias = Weights(heads, fill=0), Weights(heads, fill=0)
        self.norm = Weights(self.shape.value_size, fill=1)
        self.in_proj_z, self.out_proj = (
            Linear(config.n_embd, width, bias=False),
            Linear(width, config.n_embd, bias=False),
        )

    def forward(self, x: Tensor, batch: ForwardBatch) -> Tensor:
        shape, slots = self.shape, batch.lora_ids()
        *inputs, gate = (
            through(layer, x, slots) for layer in (self.in_proj_qkv, self.in_proj_a, self.in_proj_b, self.in_proj_z)
        )
        weights = self.conv.weight, self.A_log.weight, self.dt_bias.weight
        out = ops.gated_delta_rule(inputs, weights, batch, self._pool(batch), shape)
        out = ops.qk_norm(out, self.norm.weight, self.norm.weight, shape.value_heads, 0, self.eps, 0.0)
        return through(self.out_proj, ops.activate(gate, "silu", out), slots)

    @property
    def kv_cache_spec(self) -> KVCacheSpec:
        return RecurrentStateSpec(self.shape)

    def cut(self, shard: TPGroup) -> ShardSpecs:
        whole = self.shape
        values, keys = shard.heads(whole.value_heads, whole.key_heads)
        self.shape = whole._replace(key_heads=len(keys), value_heads=len(values))
        width = whole.key_heads * whole.key_size
        own = expand_indices(values, whole.value_size)
        channels = np.concatenate(
            [*(expand_indices(keys, whole.key_size, start) for start in (0, width)), own + 2 * width]
        )
        by_head = {
            f"{name}.weight": ShardSpec(expand_indices(values, 1))
            for name in ("in_proj_a", "in_proj_b", "A_log", "dt_bias")
        }
        inputs = shard.colwise("in_proj_qkv", channels) | shard.colwise("in_proj_z", own)
        return inputs | by_head | {"conv.weight": ShardSpec(columns=channels)} | shard.rowwise("out_proj", own)

    @property
    def sizes(self) -> dict[str, Any]:
        return {"recurrent_key_heads": self.shape.key_heads, "recurrent_value_heads": self.shape.value_heads}
